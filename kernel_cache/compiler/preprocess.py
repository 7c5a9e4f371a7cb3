"""A hash of all the headers that a source includes, for a runtime that runs its C++ compiler by itself.

The hash is of what the preprocessor makes of the source's directives. Preprocessing takes about a second, so it is a
build like any other: its result is cached, and holds while the files that it read and looked for stay the same.
"""

import os
import re
from collections.abc import Sequence
from hashlib import sha256
from typing import Any

from kernel_cache.compiler.build import Builder, base_key
from kernel_cache.compiler.dependencies import variables
from kernel_cache.compiler.dependencies.movable_folders import MovableFolders
from kernel_cache.compiler.dependencies.reads import Reads
from kernel_cache.compiler.host import Host
from kernel_cache.compiler.includes import code_of
from kernel_cache.compiler.invocation import Invocation, Output
from kernel_cache.compiler.program import identify
from kernel_cache.compiler.scratch import STAND_IN, Scratch
from kernel_cache.compiler.toolchains.cc import split_flags
from kernel_cache.errors import CompileError
from kernel_cache.pack.pack import KernelPack
from kernel_cache.store.cache import KernelCache

_DIRECTIVE = rb"(?m)^[ \t]*#[ \t]*(?:include|define|undef|if|el|endif).*"
_SOURCE = "directives.cpp"
# The flags have absolute paths, so no file is named by its way from a project.
_NO_PROJECT = "/nonexistent"


class HeaderHashes:
    """Gives the hashes, through entries of this `name` and `runtime`, and remembers the last for each question."""

    def __init__(self, name: str, runtime: str) -> None:
        self._name, self._runtime = name, runtime
        self._last: dict[object, str] = {}

    def of(self, compiler: str, flags: Sequence[str], source: bytes, cache: KernelCache, *, look_again: bool) -> str:
        """Return the hash for a C++ source. Sources that differ only outside their directives share it.

        Checking a thousand headers takes about 50 ms, so that is done once unless the caller asks to `look_again`.
        """
        try:
            return self._of_text(compiler, flags, _directives_of(source), cache, look_again)
        except CompileError:  # a line in a raw string may look like a directive
            return self._of_text(compiler, flags, source, cache, look_again)

    def _of_text(self, compiler: str, flags: Sequence[str], text: bytes, cache: KernelCache, look_again: bool) -> str:
        question = (compiler, *flags, text, *map(os.environ.get, variables.OF_CC))
        if look_again or question not in self._last:
            with Builder(cache) as builder:
                invocation = _PreprocessInvocation(self._name, compiler, split_flags(flags)[0], text, builder.host)
                invocation.runtime = self._runtime
                self._last[question] = builder.get_or_compile(invocation, base_key(invocation)).pack.binary.decode()
        return self._last[question]


def _directives_of(source: bytes) -> bytes:
    """Return the directives, each followed by its number, which shows in the output which branches were taken."""
    directives = re.findall(_DIRECTIVE, code_of(source.replace(b"\\\n", b"")))
    return b"".join(b"%s\n%d\n" % (directive, number) for number, directive in enumerate(directives))


class _PreprocessInvocation(Invocation):
    """Preprocesses a text, and keeps only the hash of the output."""

    keyed_variables = variables.OF_CC

    def __init__(self, name: str, compiler: str, flags: list[str], text: bytes, host: Host) -> None:
        super().__init__(name, _NO_PROJECT, host, identify(host, [compiler], "install a C++ compiler"))
        self._flags = flags
        self._text = text

    def words(self) -> list[str]:
        return self._flags

    def fields(self, movable: MovableFolders) -> dict[str, Any]:
        return self.common_fields(movable, self._flags) | {"toolchain": "preprocessor", "source": self._text}

    def version(self, scratch: Scratch) -> str:
        return self.program.family or "an unknown compiler"

    def question(self, flag: str) -> list[str]:
        return [*self._command(), "-E", "-x", "c++", STAND_IN, flag]

    def prepare(self, scratch: Scratch) -> None:
        scratch.write(_SOURCE, self._text)

    def compile(self, scratch: Scratch) -> Output:
        # -dD keeps the macros, which the rest of the source may use.
        scratch.compile([*self._command(), "-w", "-E", "-P", "-dD", _SOURCE, "-o", "out"])
        digest = sha256(scratch.read("out")).hexdigest()
        return Output(KernelPack.create(self.name, digest.encode(), ".txt"), "", [])

    def preprocessed(self, scratch: Scratch) -> list[bytes]:
        return []  # the hash is wanted for what the headers mean, wherever they are

    def list_reads(self, scratch: Scratch) -> Reads:
        from kernel_cache.compiler.recording.listed import Lister  # noqa: PLC0415 (a hit needs none of it)

        lister = Lister(self, scratch)
        lister.add_compile([*self._command(), _SOURCE])
        return lister.reads

    def _command(self) -> list[str]:
        return [*self.program.command, *self._flags]
