"""What the contents of a build's inputs and outputs say that no watcher sees: the clock, and paths spelt out.

A result that spells out the path of a place is pinned to it, and another checkout compiles its own.

A result is also pinned if its input spells out the checkout, such as a generated header. A hash of a path, or under a
prefix map clang's hash of a lambda's name, is not seen.
"""

import os
import re
from collections.abc import Iterable, Iterator, Sequence

from kernel_cache.compiler.dependencies import variables
from kernel_cache.compiler.dependencies.movable_folders import ROOT, MovableFolders
from kernel_cache.compiler.includes import why_unkeyable
from kernel_cache.compiler.invocation import Invocation
from kernel_cache.compiler.program import is_installed
from kernel_cache.compiler.watch.trace import Trace
from kernel_cache.errors import UncacheableError
from kernel_cache.pack.binary.elf import has_compressed_sections
from kernel_cache.pack.files import MAX_BINARY_BYTES, read_file, read_start

_LARGEST_SEARCHED = 16 << 20
# Bitcode, precompiled headers, LTO-IR, gzip, zstd and ZIP: a path in these does not stand in plain bytes.
_OPAQUE_STARTS = (b"BC\xc0\xde", b"gpch", b"CPCH", b"\xed\x43\x4e\x7f", b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"PK\3\4")

# With no public symbol to go by, nvcc names a relocatable module by its path. Two with one name cannot be linked.
_NAMED_BY_ITS_PATH = rb"__cudaRegisterLinkedBinary_\w+_[0-9a-f]{8}_\d+\0"


class Contents:
    """The inputs of one build that are worth searching, and its outputs. Installed headers and libraries are not."""

    def __init__(
        self,
        invocation: Invocation,
        movable: MovableFolders,
        files: Sequence[str],
        binaries: Sequence[bytes],
        traces: Iterable[Trace],
    ) -> None:
        self._invocation, self._movable, self._files = invocation, movable, files
        # The first line of the program's own script may name its virtual environment, and is keyed without it.
        self._inputs = (
            {} if invocation.program.script is None else {invocation.program.command[0]: invocation.program.script}
        )
        for path in files:
            is_wanted = not is_installed(path, invocation.program) or path.endswith((".py", ".pth"))
            if is_wanted and (size := os.path.getsize(path)) <= _LARGEST_SEARCHED:
                self._inputs[path] = read_start(path, size)
        parts = [part for trace in traces for part in trace.parts if not part.endswith(".ii")]
        self._outputs = [*binaries, *(read_file(part, MAX_BINARY_BYTES) for part in parts)]

    def refuse_what_no_key_can_hold(self) -> None:
        given = [(subject, os.fsencode(text)) for subject, text in self._invocation.given_texts()]
        for subject, text in given:
            if re.fullmatch(rb"(--?(gpu-architecture|arch|offload-arch)=)?native", text):
                raise UncacheableError(f"{subject} depends on this machine's GPU; name the architecture")
        sources = [(self._movable.shown(names[0]), text) for names, text in self._own_sources()]
        for subject, text in (*given, *sources):
            if reason := why_unkeyable(text):
                raise UncacheableError(f"{subject} {reason}")
        if (
            any(data.startswith(b"CPCH") for data in self._outputs)
            and "-fno-pch-timestamp" not in self._invocation.words()
        ):
            raise UncacheableError("clang's precompiled header holds its files' times; add -Xclang -fno-pch-timestamp")

    def scripts(self) -> Iterator[tuple[str, bytes]]:
        """Yield each input that is text, with its path, except for Python's own library."""
        for path, data in self._inputs.items():
            if b"\0" not in data and ("/lib/python3" not in path or "-packages/" in path):
                yield path, data

    def places_spelt(self, values_of_variables: Iterable[str]) -> set[str]:
        """Return the places that the result is pinned to.

        An input that spells out a place leads there from any checkout, so it pins the result as an output does.
        """
        invocation, movable = self._invocation, self._movable
        given = [text for _, text in invocation.given_texts()] + [
            variables.for_key(each, movable) for each in values_of_variables
        ]
        pinned = {
            place for data in (*map(os.fsencode, given), *self._inputs.values()) for place in movable.spelt_in(data)
        }
        for data in self._outputs:
            pinned |= self._places_in_output(data)
        return pinned

    def _own_sources(self) -> Iterator[tuple[list[str], bytes]]:
        for path, data in self._inputs.items():
            if b"\0" not in data and not is_installed(path, self._invocation.program):
                yield self._movable.names_of(path), data

    def _places_in_output(self, data: bytes) -> set[str]:
        invocation, movable = self._invocation, self._movable
        spellings = (os.fsencode, _as_ptx, _as_wide, _as_profile_name)
        spelt = {place for encode in spellings for place in movable.spelt_in(data, encode)}
        # Debug information has the working folder by itself, and may give other paths from there.
        has_root = any(
            os.fsencode(path) + b"\0" in data for path in {invocation.root, os.path.realpath(invocation.root)} - {"/"}
        )
        if is_opaque(data) or (b"__cudaRegisterLinkedBinary_" in data and re.search(_NAMED_BY_ITS_PATH, data)):
            hidden = movable.movable()
        elif has_root:
            hidden = {place for path in self._files for place in movable.holding(path)}
        else:
            return spelt
        return spelt | (hidden - {ROOT}) | ({ROOT} if invocation.runs_in_root else set())


def is_opaque(output: bytes) -> bool:
    """Whether an output may hold text that does not stand in its bytes."""
    return output.startswith(_OPAQUE_STARTS) or b".gnu.lto_" in output or has_compressed_sections(output)


def _as_ptx(path: str) -> bytes:
    return ", ".join(map(str, os.fsencode(path))).encode()


def _as_wide(path: str) -> bytes:
    return path.encode("utf-32-le", errors="surrogatepass")


def _as_profile_name(path: str) -> bytes:
    return os.fsencode(path.replace("/", "#"))
