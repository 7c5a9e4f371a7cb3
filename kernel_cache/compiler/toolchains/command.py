"""Any other compiler, run from a template. It writes a binary, or a JSON and binary pair as TBE and AKG do."""

import os
import re
from typing import Any

from kernel_cache.compiler.dependencies import variables
from kernel_cache.compiler.dependencies.movable_folders import MovableFolders
from kernel_cache.compiler.dependencies.reads import Reads
from kernel_cache.compiler.depfile import parse_depfile
from kernel_cache.compiler.flags import anchor
from kernel_cache.compiler.host import Host
from kernel_cache.compiler.invocation import Output
from kernel_cache.compiler.program import identify
from kernel_cache.compiler.scratch import Scratch, in_project
from kernel_cache.compiler.toolchains.base import Toolchain
from kernel_cache.errors import KernelCacheError, UncacheableError
from kernel_cache.pack.binary.symbols import describe_missing_function, functions_of
from kernel_cache.pack.info import read_info_bytes
from kernel_cache.pack.names import REQUEST_LABEL
from kernel_cache.pack.pack import KernelPack
from kernel_cache.source.kernel import Kernel
from kernel_cache.source.template import expand, placeholders
from kernel_cache.store.meta import KernelMeta

_DEPFILE = "reads.d"


class CommandToolchain(Toolchain):
    """Runs the command that a kernel names, for any other compiler."""

    name_in_keys = "command"
    # It may run any compiler.
    lesser_variables = (*Toolchain.lesser_variables, *variables.OF_CC, *variables.OF_NVCC, *variables.LESSER_OF_NVCC)

    def __init__(self, kernel: Kernel, host: Host) -> None:
        super().__init__(kernel, host, identify(host, kernel.command or (), "check the first word of 'command'"))

    def paths(self) -> list[str]:
        return [*super().paths(), os.environ.get("PYTHONPATH", "")]

    def fields(self, movable: MovableFolders) -> dict[str, Any]:
        command, flags = movable.for_key(self.program.command[1:]), movable.for_key(self.kernel.flags)
        return super().fields(movable) | {"command": command, "outputs": self.kernel.outputs, "flags": flags}

    def given_flags(self) -> list[str]:
        return list(self.kernel.flags)

    def named_files(self, scratch: Scratch) -> list[str]:
        listed = parse_depfile(os.fsdecode(scratch.read(_DEPFILE))) if "depfile" in placeholders(self.words()) else []
        return [*super().named_files(scratch), *map(scratch.locate, listed)]

    def list_reads(self, scratch: Scratch) -> Reads:
        raise UncacheableError("a command does not list all that it reads")

    def version(self, scratch: Scratch) -> str:
        return os.path.basename(self.program.command[0])

    def compile(self, scratch: Scratch) -> Output:
        kernel = self.kernel
        program, *given = self.program.command
        anchored = anchor(given, self.root)[0]
        # Placeholders bring their own paths, and an old output in the project must not be written over.
        is_kept = [bool(placeholders([word])) or word.endswith(kernel.outputs) for word in given]
        template = [old if kept else new for old, new, kept in zip(given, anchored, is_kept, strict=True)]
        for output in kernel.outputs:
            os.makedirs(os.path.join(scratch.path, os.path.dirname(output)), exist_ok=True)
        values: dict[str, str | list[str]] = {
            "name": kernel.name,
            "entry": kernel.entry,
            "source": in_project(kernel.source),
            "output": kernel.outputs[0] if kernel.outputs else "",
            "outdir": ".",
            "depfile": _DEPFILE,
            "sources": list(map(in_project, kernel.sources)),
            "inputs": list(map(in_project, kernel.inputs)),
            "flags": self.flags(),
            "defines": [f"{name}={value}" for name, value in kernel.defines],
            "include_dirs": list(map(in_project, kernel.include_dirs)),
            "arch": list(kernel.arch),
        }
        _, warnings = scratch.compile([program, *expand(template, values)])
        return self.output(self._collect(scratch), warnings)

    def _collect(self, scratch: Scratch) -> KernelPack:
        kernel = self.kernel
        first, *extra = kernel.outputs or [self._find_pair(scratch)]
        files = {os.path.basename(output): scratch.read(output) for output in extra}
        needs = {"gpu_archs": [arch for arch in kernel.arch if re.match("sm_|compute_", arch)]}
        if not first.endswith(".json"):
            binary, suffix = scratch.read(first), os.path.splitext(first)[1]
            functions = functions_of(binary, suffix)
            if functions is not None and kernel.entry not in functions:
                raise scratch.failure(describe_missing_function(kernel.entry, functions))
            return self.pack(binary, suffix, kernel.entry, needs, files)
        try:
            pair = KernelPack.load(os.path.join(scratch.path, first))
        except KernelCacheError as error:
            raise scratch.failure(scratch.tidy(str(error))) from None
        if (request := read_info_bytes(pair.path)) is not None:
            files[REQUEST_LABEL] = request
        args = pair.json_info.args if kernel.args is None else kernel.args
        metadata = {**pair.metadata, **self.clearing()}
        pack = KernelPack.create(self.name, pair.binary, pair.suffix, metadata, files, args=args)
        return self.with_launch_sizes(pack, needs | {"cpu_features": list(pair.json_info.needs.cpu_features)})

    def _find_pair(self, scratch: Scratch) -> str:
        names = list(KernelMeta(scratch.path))
        if len(names) != 1:
            found = f"several: {', '.join(names)}" if names else "none"
            raise scratch.failure(
                f"the command should write one JSON and binary pair, and wrote {found}; set 'outputs'"
            )
        return names[0] + ".json"
