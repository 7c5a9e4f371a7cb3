"""Finding a kernel's function in a binary that may hold those of other kernels too."""

import os
import re
from abc import abstractmethod
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from kernel_cache.compiler.host import Host
from kernel_cache.compiler.invocation import Output
from kernel_cache.compiler.program import Program
from kernel_cache.compiler.scratch import Scratch
from kernel_cache.compiler.toolchains.base import Toolchain, function_fields
from kernel_cache.errors import CompileError, printable
from kernel_cache.pack.binary.cuda import kernels_of_cubin
from kernel_cache.pack.binary.symbols import describe_missing_function, functions_of, symbol_of
from kernel_cache.pack.pack import KernelPack
from kernel_cache.source.kernel import Kernel


class EntryError(CompileError):
    """The source compiles, but does not have this kernel. So the others of that source may still be built."""


class Compiled(NamedTuple):
    """A binary, before it is any one kernel's.

    `symbols` has the functions that cannot be read from the binary, by their names in the source. `notes` is what
    else a toolchain must know of it later.
    """

    binary: bytes
    suffix: str
    needs: Mapping[str, Any]
    warnings: str = ""
    symbols: Mapping[str, str] = {}
    notes: Mapping[str, Any] = {}
    is_renamed: bool = False  # then what the binary exports is no name of the source

    def all_symbols(self) -> dict[str, str]:
        found = () if self.is_renamed else functions_of(self.binary, self.suffix) or ()
        if self.suffix == ".cubin":
            found = kernels_of_cubin(self.binary) or found
        return {symbol: symbol for symbol in found} | dict(self.symbols)


class FunctionToolchain(Toolchain):
    """Compiles a source once, with the entries of all the kernel's companions, who then adopt its binary."""

    def __init__(self, kernel: Kernel, host: Host, program: Program) -> None:
        super().__init__(kernel, host, program)
        self.may_share = kernel.body is None

    def companion_fields(self) -> Iterator[tuple[str, dict[str, Any]]]:
        return ((companion.name, function_fields(companion)) for companion in self.kernel.companions)

    @abstractmethod
    def compile_binary(self, scratch: Scratch, names: Sequence[str]) -> Compiled:
        """Run the compiler, and have it instantiate and keep the functions of these C++ names."""

    def compile(self, scratch: Scratch) -> Output:
        compiled = self._compile_with_entries(scratch)
        symbol = symbol_of(self.kernel.entry, symbols := compiled.all_symbols())
        if symbol is None and (symbols or functions_of(compiled.binary, compiled.suffix) is not None):
            raise self.entry_error(describe_missing_function(self.kernel.entry, symbols))
        return self.output(self.pack_function(scratch, compiled, symbol or self.kernel.entry), compiled.warnings)

    def adopt(self, scratch: Scratch, donor: KernelPack) -> KernelPack | None:
        notes = dict(donor.member.get("contents") or {})
        symbols, needs = notes.pop("symbols", {}), donor.member.get("needs") or {}
        compiled = Compiled(donor.binary, donor.suffix, needs, "", symbols, notes, is_renamed=donor.suffix == ".o")
        symbol = symbol_of(self.kernel.entry, compiled.all_symbols())
        if symbol is None or not self.can_adopt(compiled, symbol):
            return None
        return self.pack_function(scratch, compiled, symbol)

    def can_adopt(self, compiled: Compiled, symbol: str) -> bool:
        """Whether another kernel's binary, which has this one's function, will do."""
        return True

    def pack_function(self, scratch: Scratch, compiled: Compiled, symbol: str) -> KernelPack:
        pack = self.pack(compiled.binary, compiled.suffix, symbol, compiled.needs)
        has_companions = compiled.symbols and len(self.kernel.companions) > 1
        if has_companions or compiled.symbols.keys() - {self.kernel.entry, symbol}:
            pack = pack.sealed(contents={"symbols": dict(compiled.symbols), **compiled.notes})
        if symbol not in (self.kernel.entry, self.name):
            pack = pack.sealed(
                source_name=self.kernel.entry, operator={"op": self.name} | self.kernel.describe_operator()
            )
        return pack

    def companions(self) -> list[Kernel]:
        return [self.kernel, *self.kernel.companions]

    def entry_error(self, cause: str) -> EntryError:
        return EntryError(printable(f"{self.name}: {cause}"))

    def write_includer(self, scratch: Scratch, file: str, source: str, code: str = "") -> str:
        """Write a file that includes a source and goes on with `code`. Return its path, as the compiler needs it."""
        if found := re.search(r'["\n\r]', source):
            raise scratch.failure(f"the compiler would misread the {found[0]!r} in the path {source}")
        path = os.path.join(self.root, source) if self.runs_in_root else self.reach(source)
        scratch.write(file, f'#include "{path}"\n#line 1 "entry"\n{code}'.encode(errors="surrogateescape"))
        return self.own_file(scratch, file)

    def _compile_with_entries(self, scratch: Scratch) -> Compiled:
        """A plain name is mostly in the binary anyway. One that is not, such as a static one, costs a second run."""
        entries = sorted({kernel.entry for kernel in self.companions()})
        names = [entry for entry in entries if not entry.isidentifier()]
        compiled = self._compile_naming(scratch, names)
        symbols = compiled.all_symbols()
        is_cpp = self.kernel.language in ("c++", "cuda") and self.kernel.text is None
        absent = [entry for entry in entries if entry.isidentifier() and not symbol_of(entry, symbols)]
        if is_cpp and absent:
            names = [*(name for name in names if name in symbols), *absent]
            compile_again = self._compile_naming if self.kernel.entry in absent else self._attempt
            with suppress(CompileError):  # then a name is misspelt, and its kernel's error will suggest another
                return compile_again(scratch, names)
        return compiled

    def _compile_naming(self, scratch: Scratch, names: list[str]) -> Compiled:
        """One wrong name must not fail the other kernels, so after a failure only this kernel's half is named."""
        entry = self.kernel.entry
        try:
            return self._attempt(scratch, names)
        except CompileError as error:
            if entry not in names:
                return self._attempt(scratch, [])
            self.host.once(("compiles", self._settings()), lambda: bool(self._attempt(scratch, [])))
            if names == [entry]:
                raise EntryError(str(error)) from None
        first, second = names[: len(names) // 2], names[len(names) // 2 :]
        return self._compile_naming(scratch, first if entry in first else second)

    def _attempt(self, scratch: Scratch, names: list[str]) -> Compiled:
        """Compile, unless a companion has just failed with the same names."""
        failures: dict[tuple[str, ...], CompileError] = self.host.once(("failures", self._settings()), dict)
        if tuple(names) not in failures:
            try:
                return self.compile_binary(scratch, names)
            except CompileError as error:
                failures[tuple(names)] = error
        raise failures[tuple(names)]

    def _settings(self) -> Hashable:
        return self.kernel.compile_settings()
