"""Linking CPU kernels' objects into one library, so that loading them all opens one file."""

import os
from collections.abc import Sequence
from typing import Any

from kernel_cache.compiler.dependencies import variables
from kernel_cache.compiler.dependencies.movable_folders import MovableFolders
from kernel_cache.compiler.dependencies.reads import Reads
from kernel_cache.compiler.flags import TRACE_LINK, anchor, library_places
from kernel_cache.compiler.host import Host
from kernel_cache.compiler.invocation import Invocation, Output
from kernel_cache.compiler.recording.listed import Lister
from kernel_cache.compiler.scratch import STAND_IN, Scratch
from kernel_cache.compiler.toolchains import cc
from kernel_cache.hardware.cpu import host_target
from kernel_cache.pack.binary.elf import read_contents
from kernel_cache.pack.pack import KernelPack
from kernel_cache.source.kernel import Kernel


class LinkInvocation(Invocation):
    """Links the objects of several kernels into one library."""

    keyed_variables = variables.OF_CC

    def __init__(self, name: str, parts: Sequence[tuple[Kernel, KernelPack]], host: Host) -> None:
        # Only a C++ driver brings the C++ library.
        leader = next((kernel for kernel, _ in parts if kernel.language == "c++"), parts[0][0])
        super().__init__(name, leader.root, host, cc.find_compiler(host, str(leader.language), leader.compiler))
        self._objects = [pack for _, pack in parts]
        # Whole lists, since order matters within one.
        own_flags = dict.fromkeys(kernel.flags for kernel, _ in parts)
        distinct = dict.fromkeys(tuple(cc.split_flags(flags)[1]) for flags in own_flags)
        self._flag_lists = list(distinct)
        self._flags = [flag for flags in distinct for flag in flags]
        self._trace = ""

    def words(self) -> list[str]:
        return [*self.program.command[1:], *self._flags]

    def fields(self, movable: MovableFolders) -> dict[str, Any]:
        return self.common_fields(movable, self.words()) | {
            "toolchain": "linker",
            "target": host_target(),
            "kernels": [
                [pack.json_info.kernel_name, pack.sha256, *_call_of(pack), _operator_of(pack)] for pack in self._objects
            ],
            "cpu_features": self._cpu_features(),
        }

    def version(self, scratch: Scratch) -> str:
        return "linker"

    def question(self, flag: str) -> list[str]:
        return [*self._command(f"{STAND_IN}.o"), flag]

    def compile(self, scratch: Scratch) -> Output:
        self._refuse_changes_of_meaning(scratch)
        for number, pack in enumerate(self._objects):
            scratch.write(f"{number}.o", pack.binary)
        scratch.write("objects", "".join(f"{number}.o\n" for number in range(len(self._objects))).encode())
        self._trace, warnings = scratch.compile(self._command("@objects"), if_unwatched=[TRACE_LINK])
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
        needs = {"machine": infos[0].needs.machine, "cpu_features": self._cpu_features()}
        pack = KernelPack.create(self.name, scratch.read("out"), ".so", listed)
        pack = pack.sealed(signatures=signatures, operators=operators or None, needs=needs)
        return Output(pack, warnings, [pack.binary])

    def list_reads(self, scratch: Scratch) -> Reads:
        lister = Lister(self, scratch)
        lister.add_link(self._command("@objects")[1:], self._trace)
        return lister.reads

    def _command(self, objects: str) -> list[str]:
        arguments, flags = (anchor(words, self.root)[0] for words in (self.program.command[1:], self._flags))
        return [self.program.command[0], *arguments, objects, *cc.link_arguments(flags), "-o", "out"]

    def _refuse_changes_of_meaning(self, scratch: Scratch) -> None:
        """Linked, each kernel must call just what it would call alone."""
        names = {pack.json_info.kernel_name for pack in self._objects}
        for pack in self._objects:
            if name := min(names & read_contents(pack.binary).imports, default=None):
                caller = pack.json_info.kernel_name
                clash = f"{caller} calls a function {name}, and would get the kernel of that name"
                raise scratch.failure(f"{clash}; rename that")
        pooled = self._libraries(self._flags)
        for flags in self._flag_lists:
            for library, path in self._libraries(flags).items():
                if path != pooled[library]:
                    clash = f"-l{library} means different files to different kernels"
                    raise scratch.failure(f"{clash}; link them separately")

    def _libraries(self, flags: Sequence[str]) -> dict[str, str | None]:
        def first(movable: list[str]) -> str | None:
            paths = (os.path.join(self.root, place) for place in movable)
            return next(map(os.path.realpath, filter(os.path.isfile, paths)), None)

        return {library: first(movable) for library, movable in library_places(flags).items()}

    def _cpu_features(self) -> list[str]:
        return sorted({feature for pack in self._objects for feature in pack.json_info.needs.cpu_features})


def _call_of(pack: KernelPack) -> tuple[tuple[str, ...] | None, tuple[int, ...]]:
    """Its args, and the flags that say which tensors are cleared."""
    return pack.json_info.args, tuple(pack.metadata.get("parameters", ()))


def _operator_of(pack: KernelPack) -> object:
    return pack.member.get("operator")
