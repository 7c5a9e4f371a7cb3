"""C and C++: gcc, clang, or whatever takes their flags.

With `-gsplit-dwarf` the debug information stays in the library, since a pack is loaded from memory.
"""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from kernel_cache.compiler.dependencies import variables
from kernel_cache.compiler.dependencies.movable_folders import MovableFolders
from kernel_cache.compiler.dependencies.reads import Reads
from kernel_cache.compiler.flags import SOURCE_SUFFIXES, TRACE_LINK, is_link_input, with_previous
from kernel_cache.compiler.host import Host
from kernel_cache.compiler.program import Program, identify
from kernel_cache.compiler.recording.listed import Lister
from kernel_cache.compiler.scratch import ROOT_LINK, STAND_IN, Scratch
from kernel_cache.compiler.toolchains.cpp_entries import forwarder_symbols, forwarders
from kernel_cache.compiler.toolchains.functions import Compiled, FunctionToolchain
from kernel_cache.compiler.toolchains.objcopy import export_only
from kernel_cache.errors import CompileError
from kernel_cache.hardware.cpu import features_of_macros, host_target
from kernel_cache.pack.binary.elf import read_header
from kernel_cache.pack.binary.symbols import functions_of, symbol_of
from kernel_cache.pack.pack import KernelPack
from kernel_cache.source.kernel import Kernel
from kernel_cache.source.languages import language_of
from kernel_cache.source.options import split_command

# -Bsymbolic: a kernel's own `step` or `error` must not lose to the C library's.
LIBRARY_FLAGS = ("-shared", "-Wl,-Bsymbolic")

_DEFAULTS = {"c": ("CC", "cc"), "c++": ("CXX", "c++")}
_TAKES_A_VALUE = re.compile(r"-(?:[BDILTUluxz]|i[a-z]+|X\w+|mllvm|target|-param|-sysroot|M[FQT])")
_LINK_ONLY = re.compile(r"-(?:[lLTz]|Wl,|Xlinker|shared|static|rdynamic|fuse-ld|-ld-path|nostdlib$|nodefaultlibs|s$)")
# What chooses the machine and the toolchain, and not how code is compiled.
CHOOSES_TARGET = r"-(?:m32$|m64$|mabi=|mfloat-abi=|B|-?target|-sysroot|-gcc-)"
_ALSO_FOR_LINKING = re.compile(rf"-(?:fopenmp|pthread|fsanitize|stdlib|-coverage|pg$)|{CHOOSES_TARGET}")


def find_compiler(host: Host, language: str, given: Sequence[str] | None) -> Program:
    variable, default = _DEFAULTS[language]
    words = given or host.once(variable, lambda: split_command(os.environ.get(variable, "").strip() or default, "."))
    return identify(host, words, f"install a {language.upper()} compiler, or name one with {variable} or 'compiler'")


def split_flags(flags: Sequence[str]) -> tuple[list[str], list[str]]:
    """The flags that compiling needs, and those that linking needs."""
    compiling: list[str] = []
    linking: list[str] = []
    words = iter(flags)
    for flag in words:
        option = [flag, next(words, "")] if _TAKES_A_VALUE.fullmatch(flag) else [flag]
        # Any other word is the value of the flag before it, such as that of `--config`.
        is_link_only = _LINK_ONLY.match(flag) or is_link_input(flag) or flag.endswith((".ld", ".lds", *SOURCE_SUFFIXES))
        if not is_link_only:
            compiling += option
        if is_link_only or _ALSO_FOR_LINKING.match(flag):
            linking += option
    return compiling, linking


class _Probe(NamedTuple):
    """What a compiler says of itself when it preprocesses nothing."""

    version: str
    macros: frozenset[str]


class CcToolchain(FunctionToolchain):
    """Builds a shared library; or with `as_object`, an object that exports only the kernel, under its name."""

    name_in_keys = "cc"
    keyed_variables = variables.OF_CC

    def __init__(self, kernel: Kernel, host: Host, *, as_object: bool = False) -> None:
        super().__init__(kernel, host, find_compiler(host, str(kernel.language), kernel.compiler))
        self._as_object = as_object
        # What the last compile ran, for `list_reads` and `preprocessed`.
        self._link_trace, self._objcopy, self._sources = "", "", list[tuple[str, str]]()

    def fields(self, movable: MovableFolders) -> dict[str, Any]:
        kind = "object" if self._as_object else "library"
        return super().fields(movable) | {"target": self.host.once("target", host_target), "output": kind}

    def version(self, scratch: Scratch) -> str:
        return self._probe(scratch).version

    def question(self, flag: str) -> list[str]:
        flags = [*split_flags(self.flags())[0], "-c"] if self._as_object else link_arguments(self.flags())
        inputs = [STAND_IN]
        # A wrapper may treat each file in its own way. Otherwise the kernels of a batch share one question.
        if not self.is_plain_driver():
            if self.kernel.text is None:
                inputs = list(map(self.reach, self.sources()))
            inputs += [*self.defines(), *self.include_flags()]
            if len(self.sources()) > 1:  # one object cannot be asked of several sources
                flags = link_arguments(self.flags())
        return [*self.command(), "-x", self._language(), *inputs, "-x", "none", *flags, flag, "-o", "out"]

    def compile_binary(self, scratch: Scratch, names: Sequence[str]) -> Compiled:
        sources = self._sources = self._sources_naming(scratch, names)
        flags, earlier_warnings = self.flags(), ""
        if len(sources) > 1 and self._language() == "c++":
            flags, (sources, earlier_warnings) = self._flags_for("c++"), self._compile_the_c(scratch, sources)
        command = self._command_to_compile(scratch, sources)
        if self._as_object:
            one_object = ["-r", "-nostdlib"] if len(sources) > 1 else ["-c"]
            command += [*split_flags(flags)[0], "-fno-lto", *one_object, "-o", "out"]
        else:
            command += ["-x", "none", *link_arguments(flags), "-o", "out"]
        tracing = [] if self._as_object else [TRACE_LINK]
        self._link_trace, warnings = scratch.compile(command, if_unwatched=tracing)
        # A pack is loaded from memory, where no debugger could find a second file beside it.
        if any(name.endswith(".dwo") for name in os.listdir(scratch.path)):
            scratch.compile([*command, "-gno-split-dwarf"])
        binary = scratch.read("out")
        header, suffix = read_header(binary), ".o" if self._as_object else ".so"
        needs = {
            "machine": header and header.machine_name,
            "cpu_features": features_of_macros(self._probe(scratch).macros),
        }
        symbols = forwarder_symbols(names, functions_of(binary, suffix) or ())
        return Compiled(binary, suffix, needs, earlier_warnings + warnings, symbols)

    def can_adopt(self, compiled: Compiled, symbol: str) -> bool:
        """In an object the function is renamed, so no other may have the kernel's name."""
        return not self._as_object or symbol == self.name or f"{self.name}\0".encode() not in compiled.binary

    def pack_function(self, scratch: Scratch, compiled: Compiled, symbol: str) -> KernelPack:
        if not self._as_object:
            return super().pack_function(scratch, compiled, symbol)
        present = compiled.all_symbols()
        found = {kernel.entry: symbol_of(kernel.entry, present) for kernel in self.companions()}
        # Another function of the source may have the kernel's name, and must make way.
        renames = {self.name: f"{self.name}.other"} if self.name in present.values() else {}
        renames[symbol] = self.name
        symbols = {entry: renames.get(each, each) for entry, each in found.items() if each}
        compiler = [*self.command(), *split_flags(self.flags())[0]]
        binary, self._objcopy = export_only(scratch, self.host, compiler, compiled.binary, renames, symbol)
        return super().pack_function(scratch, compiled._replace(binary=binary, symbols=symbols), self.name)

    def list_reads(self, scratch: Scratch) -> Reads:
        lister = Lister(self, scratch)
        for command in self._command_for_each_source(scratch):
            lister.add_compile(command)
        if self._as_object:
            (lister.reads.files if "/" in self._objcopy else lister.reads.programs).append(self._objcopy)
        if not self._as_object or len(self._sources) > 1:
            lister.add_link([*self.command()[1:], *link_arguments(self.flags())], self._link_trace)
        return lister.reads

    def preprocessed(self, scratch: Scratch) -> list[bytes] | None:
        texts = [scratch.preprocess(command) for command in self._command_for_each_source(scratch)]
        return None if None in texts else list(filter(None, texts))

    def given_flags(self) -> list[str]:
        """Without `-x`, which must stand before the source."""
        pairs = with_previous(super().given_flags())
        return [flag for flag, previous in pairs if not flag.startswith("-x") and previous != "-x"]

    def _language(self) -> str:
        chosen = re.findall(r"(?:^|\0)-x\0?([^\0]+)", "\0".join(self.kernel.flags))
        return str(chosen[-1] if chosen else self.kernel.language)

    def _command_for_each_source(self, scratch: Scratch) -> Iterator[list[str]]:
        for source in self._sources:
            flags = self._flags_for(source[0]) if len(self._sources) > 1 else self.flags()
            yield [*self._command_to_compile(scratch, [source]), "-x", "none", *flags]

    def _compile_the_c(self, scratch: Scratch, sources: list[tuple[str, str]]) -> tuple[list[tuple[str, str]], str]:
        """One command cannot give C and C++ each its standard. Return the sources with the C compiled, and warnings."""
        sources, warnings = list(sources), ""
        for number, source in enumerate(sources):
            if source[0] == "c":
                options = [*split_flags(self._flags_for("c"))[0], "-fno-lto", "-c", "-o", f"source{number}.o"]
                warnings += scratch.compile([*self._command_to_compile(scratch, [source]), *options])[1]
                sources[number] = ("none", f"source{number}.o")
        return sources, warnings

    def _flags_for(self, language: str) -> list[str]:
        """Return the flags without the standard of the other language."""
        return [flag for flag in self.flags() if not flag.startswith("-std=") or ("++" in flag) == (language != "c")]

    def _sources_naming(self, scratch: Scratch, names: Sequence[str]) -> list[tuple[str, str]]:
        """Return each source's language and path. The first is replaced by one that also names C++ entries."""
        kernel = self.kernel
        paths = [self.source(scratch), *map(self.reach, kernel.more_sources)]
        is_by_suffix = not kernel.is_language_stated and self._language() == kernel.language
        sources = [((is_by_suffix and language_of(path)) or self._language(), path) for path in paths]
        if names:
            if sources[0][0] == "c":
                raise self.entry_error(f"a C++ entry is looked for in the first source, and {kernel.source} is C")
            sources[0] = ("c++", self.write_includer(scratch, "entries.cpp", kernel.source, forwarders(names)))
        return sources

    def _command_to_compile(self, scratch: Scratch, sources: Sequence[tuple[str, str]]) -> list[str]:
        probe = self._probe(scratch)
        is_gcc = probe.version.startswith("gcc")
        return [
            *(
                *self.command(),
                "-O2",
                "-fPIC",
                f"-ffile-prefix-map={ROOT_LINK}/=",
                f"-ffile-prefix-map={scratch.path}=.",
            ),
            # gcc otherwise shares the statics of inline functions and templates between all loaded libraries.
            *(["-fno-gnu-unique"] if self._language() == "c++" and "__clang__" not in probe.macros else []),
            # It would also resolve a system header's path, which can put this checkout's into the output.
            *(["-fno-canonical-system-headers"] if is_gcc else []),
            *(*self.defines(), *self.include_flags()),
            *(word for language, path in sources for word in ("-x", language, path)),
        ]

    def _probe(self, scratch: Scratch) -> _Probe:
        flags = self._flags_for(self._language()) if self.kernel.more_sources else self.flags()
        command = [*self.command(), *self.include_flags(), *split_flags(flags)[0], "-w", "-E", "-dM"]
        nothing = ["-x", self._language(), os.devnull]

        def ask() -> _Probe:
            # Kernels share the answer, so their defines are left out unless a forced header needs them.
            for defines in ([], self.defines()):
                with suppress(CompileError):
                    macros, report = scratch.run([*command, *defines, "-v", *nothing], {"LC_ALL": "C"})
                    break
            else:
                macros, report = scratch.run([*command, *defines, *nothing])  # without -v, for a short message
            found = re.search(r"\b(gcc|clang) version (\S+)", report)
            version = f"{found[1]} {found[2]}" if found else "an unknown compiler"
            return _Probe(version, frozenset(re.findall(r"(?m)^#define (\w+)", macros)))

        return self.host.once(("probe", self.root, self._language(), *command), ask)


def link_arguments(flags: Sequence[str]) -> list[str]:
    # -z defs: a misspelt function fails the build, not the load on some other machine. But clang leaves a
    # sanitizer's runtime to the program.
    is_sanitized = any(flag.startswith("-fsanitize") for flag in flags)
    return [*LIBRARY_FLAGS, *([] if is_sanitized else ["-Wl,-z,defs"]), *flags, "-lm"]
