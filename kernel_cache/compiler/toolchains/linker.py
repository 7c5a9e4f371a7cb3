"""Linking CPU kernels' objects into one library, so that loading them all opens one file."""

import os
from collections.abc import Sequence
from typing import Any

from kernel_cache.compiler.flags import anchor
from kernel_cache.compiler.host import Host, host_target
from kernel_cache.compiler.includes import Reads
from kernel_cache.compiler.scratch import Scratch
from kernel_cache.compiler.toolchains.base import RECIPE, Job, Output, keyed_environment
from kernel_cache.compiler.toolchains.cc import (
    VARIABLES,
    add_link_reads,
    find_compiler,
    library_places,
    link_arguments,
    split_flags,
)
from kernel_cache.pack.elf import read_contents
from kernel_cache.pack.pack import KernelPack
from kernel_cache.source.kernel import Kernel


class LinkJob(Job):
    def __init__(self, name: str, parts: Sequence[tuple[Kernel, KernelPack]], host: Host) -> None:
        # Only a C++ driver brings the C++ library.
        leader = next((kernel for kernel, _ in parts if kernel.language == "c++"), parts[0][0])
        super().__init__(name, leader.root, host, find_compiler(host, str(leader.language), leader.compiler))
        self._objects = [pack for _, pack in parts]
        # Whole lists, since order matters within one.
        distinct = dict.fromkeys(
            tuple(split_flags(flags)[1]) for flags in dict.fromkeys(each.flags for each, _ in parts)
        )
        self._flag_lists = list(distinct)
        self._flags = [flag for flags in distinct for flag in flags]

    def fields(self) -> dict[str, Any]:
        return {
            "recipe": RECIPE,
            "toolchain": "linker",
            "compiler": self.program.identity,
            "flags": [*self.program.command[1:], *self._flags],
            "environment": keyed_environment(self.host, VARIABLES),
            "target": host_target(),
            "kernels": [
                [pack.json_info.kernel_name, pack.sha256, *_call_of(pack), _operator_of(pack)] for pack in self._objects
            ],
            "cpu_features": self._cpu_features(),
        }

    def version(self, scratch: Scratch) -> str:
        return "linker"

    def compile(self, scratch: Scratch) -> Output:
        self._refuse_changes_of_meaning(scratch)
        for number, pack in enumerate(self._objects):
            scratch.write(f"{number}.o", pack.binary)
        scratch.write("objects", "".join(f"{number}.o\n" for number in range(len(self._objects))).encode())
        arguments, command_files = anchor(self.program.command[1:], self.root)
        flags, flag_files = anchor(self._flags, self.root)
        command = [self.program.command[0], *arguments]
        trace, warnings = scratch.run([*command, "@objects", *link_arguments(flags), "-o", "out"])
        reads = Reads(optional=command_files + flag_files)
        add_link_reads(self, scratch, reads, command, flags, trace)
        infos = [pack.json_info for pack in self._objects]
        listed = {"kernelList": [{"kernelName": info.kernel_name} for info in infos]}
        # Kernels share few signatures, and every load parses this.
        entries: dict[tuple[tuple[str, ...] | None, tuple[int, ...]], list[str]] = {}
        for each in self._objects:
            entries.setdefault(_call_of(each), []).append(each.json_info.kernel_name)
        signatures = [
            {"args": list(args), "entries": names} | ({"parameters": list(flags)} if flags else {})
            for (args, flags), names in entries.items()
            if args is not None
        ]
        operators = {each.json_info.kernel_name: own for each in self._objects if (own := _operator_of(each))}
        pack = KernelPack.create(self.name, scratch.read("out"), ".so", listed)._sealed(
            self.name,
            None,
            signatures=signatures,
            operators=operators or None,
            needs={"machine": infos[0].needs.machine, "cpu_features": self._cpu_features()},
        )
        return Output(pack, warnings, reads)

    def _refuse_changes_of_meaning(self, scratch: Scratch) -> None:
        """Linked, each kernel must call just what it would call alone."""
        names = {pack.json_info.kernel_name for pack in self._objects}
        for pack in self._objects:
            for name in sorted(names & read_contents(pack.binary).imports):
                caller = pack.json_info.kernel_name
                raise scratch.failure(
                    f"{caller} calls a function {name}, and would get the kernel of that name; rename that"
                )
        pooled = self._libraries(self._flags)
        for flags in self._flag_lists:
            for library, path in self._libraries(flags).items():
                if path != pooled[library]:
                    raise scratch.failure(
                        f"-l{library} means different files to different kernels; link them separately"
                    )

    def _libraries(self, flags: Sequence[str]) -> dict[str, str | None]:
        return {
            library: next(
                (os.path.realpath(path) for path in map(self.dependencies.locate, places) if os.path.isfile(path)), None
            )
            for library, places in library_places(flags).items()
        }

    def _cpu_features(self) -> list[str]:
        return sorted({feature for pack in self._objects for feature in pack.json_info.needs.cpu_features})


def _call_of(pack: KernelPack) -> tuple[tuple[str, ...] | None, tuple[int, ...]]:
    """Its args, and the flags that say which tensors are cleared."""
    return pack.json_info.args, tuple(pack._document.get("parameters", ()))


def _operator_of(pack: KernelPack) -> object:
    return pack._member().get("operator")
