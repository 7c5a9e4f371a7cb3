"""C and C++: gcc, clang, or whatever takes their flags."""

import os
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from kernel_cache.compiler.flags import with_previous
from kernel_cache.compiler.host import Host, host_target
from kernel_cache.compiler.includes import Reads
from kernel_cache.compiler.program import Program, identify
from kernel_cache.compiler.scratch import ROOT_LINK, Scratch, search_paths
from kernel_cache.compiler.toolchains.base import DEPFILE, HostPreprocessor, Job, Output, Toolchain, add_programs
from kernel_cache.errors import CompileError
from kernel_cache.pack.elf import read_header
from kernel_cache.pack.files import read_start
from kernel_cache.runtime.host_cpu import features_of_macros
from kernel_cache.source.kernel import Kernel
from kernel_cache.source.options import split_command

# -Bsymbolic: a kernel's own `step` or `error` must not lose to the C library's.
LIBRARY_FLAGS = ("-shared", "-Wl,-Bsymbolic")
VARIABLES = ("CCC_OVERRIDE_OPTIONS", "GCC_EXEC_PREFIX", "LD_RUN_PATH")

_DEFAULTS = {"c": ("CC", "cc"), "c++": ("CXX", "c++")}
_TAKES_A_VALUE = re.compile(r"-(?:[BDILTUluxz]|i[a-z]+|X\w+|mllvm|target|-param|-sysroot|M[FQT])")
_LINK_ONLY = re.compile(r"-(?:[lLTz]|Wl,|Xlinker|shared|static|rdynamic|fuse-ld|-ld-path|nostdlib$|nodefaultlibs|s$)")
_ALSO_FOR_LINKING = re.compile(r"-(?:fopenmp|pthread|fsanitize|stdlib|m32$|m64$|B|-?target|-sysroot|-coverage|pg$)")
_SOURCE_SUFFIXES = (".c", ".C", ".cc", ".cpp", ".cxx", ".s", ".S", ".sx")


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
        is_link_only = _LINK_ONLY.match(flag) or not flag.startswith(("-", "@"))
        compiling += [] if is_link_only else option
        linking += option if is_link_only or _ALSO_FOR_LINKING.match(flag) else []
    return compiling, linking


class _Probe(NamedTuple):
    preprocessor: HostPreprocessor
    macros: frozenset[str]


class CcToolchain(Toolchain):
    """Builds a shared library; or with `as_object`, an object that exports only the kernel, under its name."""

    variables = VARIABLES

    def __init__(self, kernel: Kernel, host: Host, *, as_object: bool = False) -> None:
        super().__init__(kernel, host, find_compiler(host, str(kernel.language), kernel.compiler))
        self._as_object = as_object

    def fields(self) -> dict[str, Any]:
        kind = "object" if self._as_object else "library"
        return super().fields() | {"target": self.host.once("target", host_target), "output": kind}

    def version(self, scratch: Scratch) -> str:
        return self._probe(scratch).preprocessor.version or "an unknown compiler"

    def compile(self, scratch: Scratch) -> Output:
        kernel, probe = self.kernel, self._probe(scratch)
        command, command_files = self.command()
        flags, flag_files = self.flags()
        compiling, linking = split_flags(flags)
        is_clang = "__clang__" in probe.macros
        arguments = [
            *("-O2", "-fPIC", f"-ffile-prefix-map={ROOT_LINK}/=", f"-ffile-prefix-map={scratch.path}=."),
            # gcc otherwise shares the statics of inline functions and templates between all loaded libraries.
            *["-fno-gnu-unique"] * (self._language() == "c++" and not is_clang),
            *(*self.defines(), *self.include_flags(), *probe.preprocessor.flags, "-MD", "-MF", DEPFILE),
            *("-x", self._language(), self.source),
        ]
        if self._as_object:
            trace, warnings = scratch.run([*command, *arguments, *compiling, "-fno-lto", "-c", "-o", "out"])
            self._hide_all_but_the_kernel(scratch)
        else:
            trace, warnings = scratch.run([*command, *arguments, "-x", "none", *link_arguments(flags), "-o", "out"])
        reads = self.reads(scratch, probe.preprocessor.folders, command_files + flag_files)
        probe.preprocessor.add_to(reads, self)
        add_programs(reads, [] if is_clang else [helper_program(self, scratch, command, compiling, "as")])
        if self._as_object:
            reads.programs.append("objcopy")
        else:
            add_link_reads(self, scratch, reads, command, linking, trace)
        binary = scratch.read("out")
        header = read_header(binary)
        needs = {"machine": header and header.machine_name, "cpu_features": features_of_macros(probe.macros)}
        suffix, entry = (".o", kernel.name) if self._as_object else (".so", kernel.entry)
        return Output(self.pack(scratch, binary, suffix, needs, entry=entry), warnings, reads)

    def given_flags(self) -> list[str]:
        """Without `-x`, which must stand before the source."""
        pairs = with_previous(super().given_flags())
        return [flag for flag, previous in pairs if not flag.startswith("-x") and previous != "-x"]

    def _language(self) -> str:
        chosen = re.findall(r"(?:^|\0)-x\0?([^\0]+)", "\0".join(self.kernel.flags))
        return str(chosen[-1] if chosen else self.kernel.language)

    def _hide_all_but_the_kernel(self, scratch: Scratch) -> None:
        """Variants of one source define the same symbols, and a linker would keep one of each inline function."""
        name, entry = self.kernel.name, self.kernel.entry
        renaming = [f"--redefine-sym={entry}={name}"] * (entry != name)
        scratch.run(["objcopy", "--remove-section=.group", *renaming, f"--keep-global-symbol={name}", "out"])

    def _probe(self, scratch: Scratch) -> _Probe:
        flags = split_flags(self.flags()[0])[0]
        # A forced header may need the kernel's defines, and adds nothing to what is asked here.
        forced = {index + 1 for index, flag in enumerate(flags) if flag in ("-include", "-imacros")}
        flags = [os.devnull if index in forced else flag for index, flag in enumerate(flags)]
        command = [*self.command()[0], *self.include_flags(), *flags, "-w", "-E", "-dM", "-v"]

        def ask() -> _Probe:
            arguments = ["-x", self._language(), os.devnull]
            try:
                macros, report = scratch.run([*command, *arguments], {"LC_ALL": "C"})
            except CompileError:
                scratch.run([*command[:-1], *arguments])  # without -v, for a short message
                raise
            return _Probe(HostPreprocessor.parse(report), frozenset(re.findall(r"(?m)^#define (\w+)", macros)))

        return self.host.once(("probe", self.root, self._language(), *command), ask)


def link_arguments(flags: Sequence[str]) -> list[str]:
    # -z defs: a misspelt function fails the build, not the load on some other machine. But clang leaves a
    # sanitizer's runtime to the program. -t lists the inputs.
    is_sanitized = any(flag.startswith("-fsanitize") for flag in flags)
    return [*LIBRARY_FLAGS, "-Wl,-t" if is_sanitized else "-Wl,-z,defs,-t", *flags, "-lm"]


def helper_program(job: Job, scratch: Scratch, command: Sequence[str], flags: Sequence[str], name: str) -> str:
    """The assembler or linker that the driver runs: a path, or a name to find on PATH."""
    choosing = [flag for flag in flags if flag.startswith(("-B", "-fuse-ld", "--ld-path", "--target")) and flag != "-B"]
    asking = [*command, *choosing, f"-print-prog-name={name}"]
    return job.host.once(("helper", job.root, *asking), lambda: scratch.run(asking)[0].strip() or name)


def library_places(flags: Sequence[str]) -> dict[str, list[str]]:
    """For each `-l`, the files that the linker tries before the system's folders, in order."""
    joined = "\0".join(word for flag in flags for word in flag.split(","))
    folders = re.findall(r"(?:^|\0)-L\0?([^\0]+)", joined) + search_paths().get("LIBRARY_PATH", "").split(os.pathsep)
    places = {}
    for library in re.findall(r"(?:^|\0)-l\0?([^\0]+)", joined):
        names = [library[1:]] if library.startswith(":") else [f"lib{library}.so", f"lib{library}.a"]
        places[library] = [os.path.join(folder, name) for folder in folders if folder for name in names]
    return places


def add_link_reads(
    job: Job, scratch: Scratch, reads: Reads, command: Sequence[str], flags: Sequence[str], trace: str
) -> None:
    """Add what the linker read, and each place where it would have found a library first."""
    chosen = [f"ld.{flag[9:]}" if "/" not in flag else flag[9:] for flag in flags if flag.startswith("-fuse-ld=")]
    add_programs(reads, [helper_program(job, scratch, command, flags, "ld"), *chosen])
    # Linkers write `file`, `archive(member)`, `(archive)member` or `-lname (file)`.
    words = {word for line in trace.splitlines() for word in (line, *re.split("[()]", line))}
    inputs = [
        word for word in words if not word.startswith(scratch.path) and os.path.isfile(job.dependencies.locate(word))
    ]
    reads.others += inputs
    for places in library_places([*command[1:], *flags, "-lm"]).values():
        reads.optional += places
    for spelt in [*reads.others, *reads.optional]:
        path = job.dependencies.locate(spelt)
        if spelt in flags and spelt.endswith(_SOURCE_SUFFIXES):
            reads.unkeyable = f"its flags name a second source, {os.path.basename(path)}; #include it instead"
        elif spelt.endswith(".a") and os.path.isfile(path) and read_start(path, 7) == b"!<thin>":
            reads.unkeyable = f"{os.path.basename(path)} is a thin archive"
