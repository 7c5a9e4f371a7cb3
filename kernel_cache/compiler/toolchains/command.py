"""Any other compiler, run from a template. It writes a binary, or a JSON and binary pair as TBE and AKG do."""

import os
import re
from typing import Any

from kernel_cache.compiler.flags import anchor, include_folders
from kernel_cache.compiler.host import Host
from kernel_cache.compiler.includes import reachable
from kernel_cache.compiler.program import identify
from kernel_cache.compiler.scratch import Scratch, in_project
from kernel_cache.compiler.toolchains.base import DEPFILE, Output, Toolchain
from kernel_cache.errors import KernelCacheError
from kernel_cache.pack.names import REQUEST_LABEL
from kernel_cache.pack.pack import KernelPack
from kernel_cache.pack.request import read_info_bytes
from kernel_cache.source.kernel import Kernel
from kernel_cache.source.template import expand, placeholders
from kernel_cache.store.meta import KernelMeta


class CommandToolchain(Toolchain):
    def __init__(self, kernel: Kernel, host: Host) -> None:
        super().__init__(kernel, host, identify(host, kernel.command or (), "check the first word of 'command'"))

    def fields(self) -> dict[str, Any]:
        own = {"command": self.program.command[1:], "outputs": self.kernel.outputs, "flags": self.kernel.flags}
        return super().fields() | own

    def version(self, scratch: Scratch) -> str:
        return os.path.basename(self.program.command[0])

    def compile(self, scratch: Scratch) -> Output:
        kernel = self.kernel
        program, *given = self.program.command
        anchored, command_files = anchor(given, self.root)
        # Placeholders bring their own paths, and an old output in the project must not be written over.
        is_kept = [bool(placeholders([word])) or word.endswith(kernel.outputs) for word in given]
        template = [old if kept else new for old, new, kept in zip(given, anchored, is_kept, strict=True)]
        flags, flag_files = self.flags()
        for output in kernel.outputs:
            os.makedirs(os.path.join(scratch.path, os.path.dirname(output)), exist_ok=True)
        values: dict[str, str | list[str]] = {
            "name": kernel.name,
            "entry": kernel.entry,
            "source": in_project(kernel.source),
            "output": kernel.outputs[0] if kernel.outputs else "",
            "outdir": ".",
            "depfile": DEPFILE,
            "inputs": list(map(in_project, kernel.inputs)),
            "flags": flags,
            "defines": [f"{name}={value}" for name, value in kernel.defines],
            "include_dirs": list(map(in_project, kernel.include_dirs)),
            "arch": list(kernel.arch),
        }
        _, warnings = scratch.run([program, *expand(template, values)])
        folders = [os.path.dirname(in_project(kernel.source)), *map(in_project, kernel.include_dirs)]
        folders += include_folders([*template, *flags])
        has_depfile = "depfile" in placeholders(template)
        reads = self.reads(scratch, folders, command_files + flag_files, depfile=has_depfile)
        if not has_depfile:  # then whatever `#include` lines can reach is the best that can be known
            reads.headers, missing = reachable(reads.headers[0], folders, self.dependencies.scanned)
            reads.optional += missing
        reads.headers += self._also_in_project(reads.headers)
        return Output(self._collect(scratch), warnings, reads)

    def _also_in_project(self, headers: list[str]) -> list[str]:
        """A compiler may list real paths, which say nothing of whether another checkout has its own copy."""
        folders = [os.path.realpath(os.path.join(self.root, each)) for each in (".", *self.kernel.include_dirs)]
        relative = tuple(
            os.path.join(real, "")
            for real, given in zip(folders, (".", *self.kernel.include_dirs), strict=True)
            if not os.path.isabs(given)
        )
        return [in_project(os.path.relpath(path, self.root)) for path in headers if path.startswith(relative)]

    def _collect(self, scratch: Scratch) -> KernelPack:
        kernel = self.kernel
        first, *further = kernel.outputs or [self._find_pair(scratch)]
        files = {os.path.basename(output): scratch.read(output) for output in further}
        needs = {"gpu_archs": [arch for arch in kernel.arch if re.match("sm_|compute_", arch)]}
        if not first.endswith(".json"):
            return self.pack(scratch, scratch.read(first), os.path.splitext(first)[1], needs, files=files)
        try:
            pair = KernelPack.load(os.path.join(scratch.path, first))
        except KernelCacheError as error:
            raise scratch.failure(scratch.tidy(str(error))) from None
        if (request := read_info_bytes(pair.path)) is not None:
            files[REQUEST_LABEL] = request
        args = pair.json_info.args if kernel.args is None else kernel.args
        pack = KernelPack.create(
            self.name, pair.binary, pair.suffix, {**pair.metadata, **self.clearing()}, files, args=args
        )
        return self.with_launch_sizes(pack, needs | {"cpu_features": list(pair.json_info.needs.cpu_features)})

    def _find_pair(self, scratch: Scratch) -> str:
        names = list(KernelMeta(scratch.path))
        if len(names) != 1:
            found = f"several: {', '.join(names)}" if names else "none"
            raise scratch.failure(
                f"the command should write one JSON and binary pair, and wrote {found}; set 'outputs'"
            )
        return names[0] + ".json"
