"""What a plain compiler read, where it cannot be watched: from its depfile, its linker's trace, and its sources.

A depfile does not show specs and configuration files, linker scripts, precompiled headers, profile data, modules, thin
archives, `.incbin`, a macro passed to `__has_include`, a device link, or a second source in one command. Such a build
is compiled every time. What a watching host has built still hits, unless it was built through a wrapper.
"""

import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress

from kernel_cache.compiler.dependencies.reads import InputChangedError, Reads
from kernel_cache.compiler.depfile import parse_depfile
from kernel_cache.compiler.flags import FORCED_HEADER_OPTIONS, SOURCE_SUFFIXES, include_folders, library_places
from kernel_cache.compiler.includes import Scanned, places_looked, reachable, scan
from kernel_cache.compiler.invocation import Invocation
from kernel_cache.compiler.program import is_installed
from kernel_cache.compiler.scratch import Scratch
from kernel_cache.errors import CompileError, UncacheableError
from kernel_cache.pack.files import MAX_BINARY_BYTES, read_file, read_start

# What nvcc runs and reads besides headers, from its toolkit's folder.
_OF_NVCC = (
    "bin/nvcc.profile",
    "bin/cudafe++",
    "bin/ptxas",
    "bin/fatbinary",
    "nvvm/bin/cicc",
    "nvvm/libdevice/libdevice.10.bc",
)


class Lister:
    """Adds to `reads` what an invocation's parts read. Each method raises UncacheableError where it cannot tell."""

    def __init__(self, invocation: Invocation, scratch: Scratch) -> None:
        self.reads = Reads()
        self._invocation, self._scratch = invocation, scratch

    def add_compile(self, command: Sequence[str]) -> None:
        """Add what a command reads that has all the compile's flags and its one source, but asks for no output."""
        program, scratch = self._invocation.program, self._scratch
        if len([word for word in command if word.endswith(SOURCE_SUFFIXES)]) > 1:
            raise UncacheableError("it has a second source")
        if any(word.endswith((".s", ".S", ".sx")) for word in command):
            raise UncacheableError("an assembler does not list what it reads")
        report = self._preprocess(command)
        listing = re.findall(r'(?ms)^#include "\.\.\." search starts here:$(.*?)^End of search list', report)
        if not listing:
            raise UncacheableError("its compiler does not print its include path")
        if found := re.search(r"(?m)^(?:Configuration file:|Reading specs from) (.+)", report):
            raise UncacheableError(f"its compiler reads {found[1]}")
        folders = list(dict.fromkeys(map(scratch.locate, re.findall(r"(?m)^ (.+)$", "".join(listing)))))
        headers = list(map(scratch.locate, parse_depfile(os.fsdecode(scratch.read("reads.d")))))
        self._add_headers(headers, places_looked(headers, folders, self._scanned_header, self._is_installed))
        self.reads.optional += map(scratch.locate, re.findall(r'(?m)^ignoring nonexistent directory "(.*)"$', report))
        passes = re.findall(r'(?m)^ "?(/[^"]*?)"? (?:-E -quiet|-cc1) ', report)
        drivers = [program.command[0], *re.findall(r'(?m)^#\$ "?([^\s"=]+)"? .* -E ', report)]
        self._add_programs([*drivers, *passes])
        # Either would take its options from such a file, if one appeared.
        for path in filter(None, map(self._invocation.host.which, [*drivers, *passes])):
            folder, name = os.path.split(path)
            self.reads.optional += [f"{folder}/{each}" for each in ("specs", f"{name}.cfg", "clang.cfg", "clang++.cfg")]
        if program.family == "nvcc":
            self.reads.optional += [f"{program.prefix}/{name}" for name in _OF_NVCC]
            self._add_programs(["as"])
        else:
            self._add_programs([self._helper("as")])

    def add_link(self, flags: Sequence[str], trace: str) -> None:
        """Add what the linker printed with TRACE_LINK, and each place where it would have found a library first."""
        chosen = [f"ld.{flag.partition('=')[2]}" for flag in flags if flag.startswith("-fuse-ld=")]
        self._add_programs([self._invocation.program.command[0], self._helper("ld"), *chosen])
        # Linkers write `file`, `archive(member)`, `(archive)member` or `-lname (file)`.
        words = {word for line in trace.splitlines() for word in (line, *re.split("[()]", line)) if word}
        inputs = [path for path in map(self._scratch.locate, words) if os.path.isfile(path)]
        movable = [self._scratch.locate(place) for each in library_places(flags).values() for place in each]
        for path in filter(os.path.isfile, [*inputs, *movable]):
            if not self._is_installed(path) and not read_start(path, 8).startswith((b"\x7fELF", b"!<arch>")):
                raise UncacheableError(f"{self._scratch.shown(path)} is a thin archive or a linker script")
        self.reads.files += [path for path in inputs if not self._scratch.contains(path)]
        self.reads.optional += movable

    def add_by_scanning(self, source: str, flags: Sequence[str]) -> None:
        """For a compiler that writes no depfile, add whatever `#include` lines can reach."""
        if any(flag.startswith(FORCED_HEADER_OPTIONS) for flag in flags):
            raise UncacheableError("its compiler does not say what a forced header reads")
        located = list(map(self._scratch.locate, include_folders(flags)))
        headers, missing = reachable(self._scratch.locate(source), located, self._scanned)
        for header in headers:
            if not self._is_installed(header) and self._scanned_header(header).includes_by_macro:
                raise UncacheableError(f"{self._scratch.shown(header)} includes a file through a macro")
        self._add_headers(headers, missing | places_looked(headers, located, self._scanned_header, self._is_installed))

    def _preprocess(self, command: Sequence[str]) -> str:
        start = "-Xcompiler=" if self._invocation.program.family == "nvcc" else ""
        asking = [*command, "-w", "-M", "-MF", f"{self._scratch.path}/reads.d", "-v", f"{start}-v"]
        if start:  # its preprocessed sources show what `__FILE__` became
            asking += ["--keep", "--keep-dir", self._scratch.path]
        # gcc otherwise lists a system header by its real path, which hides a link on the way. clang has no such flag.
        for flags in ([f"{start}-fno-canonical-system-headers"], []):
            with suppress(CompileError):
                return "".join(self._scratch.run([*asking, *flags], {"LC_ALL": "C"}))
        raise UncacheableError("its compiler does not list what it reads")

    def _add_headers(self, headers: list[str], movable: Iterable[str]) -> None:
        self.reads.files += [path for path in headers if not self._scratch.contains(path)]
        self.reads.optional += movable
        # A compiler's own headers mention such things in code that no kernel reaches.
        for header in (each for each in headers if not self._is_installed(each)):
            if reason := self._scanned_header(header).hidden_read:
                raise UncacheableError(f"{self._scratch.shown(header)} {reason}")
        for path in [each for each in (*headers, *movable) if not self._is_installed(each)]:
            if os.path.exists(path + ".gch"):
                raise UncacheableError(f"{self._scratch.shown(path)} has a precompiled header")
            if not self._scratch.contains(path):
                self.reads.absent.append(path + ".gch")

    def _add_programs(self, programs: Iterable[str]) -> None:
        """Add programs, each a path or a name on PATH, and the libraries that they load."""
        for program in dict.fromkeys(programs):
            path = self._invocation.host.which(program)
            if path and read_start(path, 4) != b"\x7fELF":
                raise UncacheableError(f"it runs the script {path}")
            if path and path != self._invocation.program.command[0]:
                (self.reads.files if "/" in program else self.reads.programs).append(program)
            libraries = self._libraries(path) if path else []
            self.reads.files += libraries
            self.reads.libraries += libraries

    def _libraries(self, program: str) -> list[str]:
        def ask() -> list[str]:
            with suppress(CompileError):  # a static program takes no notice, and fails for want of arguments
                return re.findall(r"=> (/.+) \(0x", self._scratch.run([program], {"LD_TRACE_LOADED_OBJECTS": "1"})[0])
            return []

        return self._invocation.host.once(("libraries", program), ask)

    def _helper(self, name: str) -> str:
        """The assembler or linker that the driver runs: a path, or a name to find on PATH."""
        choosing = [flag for flag in self._invocation.words() if flag.startswith(("-fuse-ld=", "--target="))]
        asking = [self._invocation.program.command[0], *choosing, f"-print-prog-name={name}"]
        return self._invocation.host.once(tuple(asking), lambda: self._scratch.run(asking)[0].strip() or name)

    def _is_installed(self, path: str) -> bool:
        return is_installed(path, self._invocation.program)

    def _scanned(self, path: str) -> Scanned | None:
        def read() -> Scanned | None:
            return scan(read_file(path, MAX_BINARY_BYTES)) if os.path.isfile(path) else None

        # By content, since a file of the project may change during the batch.
        return self._invocation.host.once(
            ("scan", self._invocation.host.hashes.digest(path, remember=self._is_installed(path))), read
        )

    def _scanned_header(self, path: str) -> Scanned:
        if (found := self._scanned(path)) is None:
            raise InputChangedError(f"{self._scratch.shown(path)} is in the depfile, but is not a file")
        return found
