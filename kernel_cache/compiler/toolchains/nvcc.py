"""CUDA through nvcc: a cubin for one architecture, a fatbin for several, or PTX.

A define of one or two letters, such as `T`, takes effect after CUDA's own headers, which use such names.

With `-lineinfo` or `-G` the compiler runs in the manifest's folder, so that a profiler finds the source, and each
checkout builds its own.
"""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from kernel_cache.compiler.dependencies import variables
from kernel_cache.compiler.dependencies.movable_folders import MovableFolders
from kernel_cache.compiler.dependencies.reads import Reads
from kernel_cache.compiler.host import Host
from kernel_cache.compiler.program import identify
from kernel_cache.compiler.recording.listed import Lister
from kernel_cache.compiler.scratch import STAND_IN, Scratch
from kernel_cache.compiler.toolchains.base import Toolchain, wants_line_tables
from kernel_cache.compiler.toolchains.cpp_entries import marked_symbols, markers
from kernel_cache.compiler.toolchains.functions import Compiled, FunctionToolchain
from kernel_cache.errors import CompileError, UncacheableError
from kernel_cache.pack.binary.cuda import why_unlinked
from kernel_cache.pack.binary.symbols import functions_of
from kernel_cache.source.architectures import SETS
from kernel_cache.source.kernel import Kernel
from kernel_cache.source.languages import language_of
from kernel_cache.source.options import split_command

_KEPT = "kept"  # the folder for nvcc's intermediate files, whose PTX lists the kernels
RELOCATABLE = r"(?<!\S)--?(?:(?:rdc|relocatable-device-code)[= ]true|dc|device-c)(?!\S)"


class NvccToolchain(FunctionToolchain):
    """Builds a cubin, a fatbin or PTX with nvcc."""

    name_in_keys = "nvcc"
    lesser_variables = (*Toolchain.lesser_variables, *variables.LESSER_OF_NVCC)
    keyed_variables = variables.OF_NVCC

    def __init__(self, kernel: Kernel, host: Host) -> None:
        words = kernel.compiler or host.once("nvcc", lambda: _default_nvcc(host))
        super().__init__(kernel, host, identify(host, words, "install the CUDA toolkit, or set CUDACXX or 'compiler'"))
        self.runs_in_root = wants_line_tables([*self.words(), *" ".join(self.environment.values()).split()])
        self._sources: list[str] = []

    def fields(self, movable: MovableFolders) -> dict[str, Any]:
        relocatable = {"relocatable": True} if self._is_relocatable() else {}
        return super().fields(movable) | {"output": self.kernel.output} | relocatable

    def version(self, scratch: Scratch) -> str:
        command = [*self.command(), "--version"]
        release = re.search(r"release [\d.]+, V(\S+)", self.host.once(tuple(command), lambda: scratch.run(command)[0]))
        return f"nvcc {release[1] if release else 'of an unknown version'}"

    def question(self, flag: str) -> list[str]:
        arguments = [f"--{self.kernel.output}", *self._targets(), *self.flags()]
        sources = [f"{STAND_IN}.cu"]
        # A wrapper may treat each file in its own way. Otherwise the kernels of a batch share one question.
        if not self.is_plain_driver():
            arguments += [*self.plain_cuda_defines(), *self.include_flags()]
            if self.kernel.text is None and set(map(language_of, self.sources())) == {"cuda"}:
                sources = list(map(self.reach, self.sources()))
            if len(sources) > 1:
                arguments += ["-rdc=true", "-dlink"]
        return [*self.command(), *arguments, flag, *sources, "-o", f"{STAND_IN}.out"]

    def compile_binary(self, scratch: Scratch, names: Sequence[str]) -> Compiled:
        kernel, archs = self.kernel, self._archs()
        for path in (*kernel.sources, *kernel.include_dirs):
            if found := re.search(r'[$`"\\,]', path):
                raise scratch.failure(f"nvcc would misread the {found[0]} in the path {path}")
        if kernel.more_sources and not self._is_linked():
            raise scratch.failure("several sources need a device link, which cannot make PTX; name an sm_ in 'arch'")
        self._sources = self._sources_naming(scratch, names)
        os.makedirs(kept := f"{scratch.path}/{_KEPT}", exist_ok=True)
        for name in os.listdir(kept):  # those of an earlier attempt
            os.unlink(f"{kept}/{name}")
        linking = ["-rdc=true", "-dlink"] if self._is_linked() else []
        output = [f"--{kernel.output}", "--keep", "--keep-dir", self.own_file(scratch, _KEPT)]
        command = [*self._command_to_compile(scratch), *self._host_flags(scratch), *linking, *output]
        _, warnings = scratch.compile([*command, "-o", self.own_file(scratch, "out")])
        binary = scratch.read("out")
        is_ptx = kernel.output == "ptx"
        needs = {
            "gpu_archs": [arch.replace("sm_", "compute_") if is_ptx else arch for arch in archs if arch not in SETS]
        }
        ptx_files = (
            ["out"] if is_ptx else [f"{_KEPT}/{name}" for name in sorted(os.listdir(kept)) if name[-4:] == ".ptx"]
        )
        readable = Compiled(binary, f".{kernel.output}", needs).all_symbols()
        ptx = {file: scratch.read(file) for file in ptx_files}
        if kernel.output == "cubin" or (self._is_relocatable() and not self._is_linked()):
            for each in [binary] if kernel.output == "cubin" else ptx.values():
                refuse_unlinked(scratch, each)
        symbols = _kernels_in(ptx, names)
        unreadable = {name: symbol for name, symbol in symbols.items() if name not in readable}
        return Compiled(binary, f".{kernel.output}", needs, warnings, unreadable)

    def list_reads(self, scratch: Scratch) -> Reads:
        if self._is_linked():
            raise UncacheableError("a device link does not list what it reads")
        lister = Lister(self, scratch)
        lister.add_compile(self._command_to_compile(scratch))
        return lister.reads

    def given_flags(self) -> list[str]:
        """With nvcc's `-Ia,b` as `-Ia -Ib`."""
        flags = super().given_flags()
        return [
            each
            for flag in flags
            for each in ([f"-I{folder}" for folder in flag[2:].split(",")] if flag.startswith("-I") else [flag])
        ]

    def _is_relocatable(self) -> bool:
        words = " ".join([*self.words(), *self.environment.values()])
        return bool(self.kernel.more_sources) or re.search(RELOCATABLE, words) is not None

    def _is_linked(self) -> bool:
        """Only machine code can be linked."""
        return self._is_relocatable() and self.kernel.output != "ptx" and bool(_machine_code(self.kernel.arch))

    def _archs(self) -> Sequence[str]:
        """A device link leaves out all PTX."""
        return _machine_code(self.kernel.arch) if self._is_linked() else self.kernel.arch

    def _targets(self) -> list[str]:
        archs = self._archs()
        if self.kernel.output != "fatbin" or archs[0] in SETS:
            return [f"-arch={archs[0]}"]
        return [f"-gencode=arch={arch.replace('sm_', 'compute_')},code={arch}" for arch in archs]

    def _sources_naming(self, scratch: Scratch, names: Sequence[str]) -> list[str]:
        """nvcc goes by a file's suffix, and mixes up two files of one name, so it may be given includers."""
        sources = self.kernel.sources
        if not names and len(sources) <= 1 and language_of(self.source(scratch)) == "cuda":
            return [self.source(scratch)]
        return [
            self.write_includer(scratch, f"source{number}.cu", source, "" if number else markers(names))
            for number, source in enumerate(sources)
        ]

    def _host_flags(self, scratch: Scratch) -> list[str]:
        """gcc resolves each system header's path, a folder at a time, which is most of the cost of watching it."""
        flags = ["-Xcompiler=-fno-canonical-system-headers"]
        trial = [*self.command(), *self.flags(), *flags, "-E", "-x", "c++", os.devnull, "-o", os.devnull]

        def if_accepted() -> list[str]:
            with suppress(CompileError):
                scratch.run(trial)
                return flags
            return []

        return self.host.once((self.root, *trial), if_accepted)

    def _command_to_compile(self, scratch: Scratch) -> list[str]:
        arguments = [*self._targets(), *self.cuda_defines(scratch), *self.include_flags(), *self.flags()]
        return [*self.command(), *arguments, *self._sources]


def refuse_unlinked(scratch: Scratch, binary: bytes) -> None:
    if cause := why_unlinked(binary):
        advice = "for a device link, use nvcc with machine code in 'arch', and list every source or set -rdc=true"
        raise scratch.failure(f"no driver could load it, since {cause}; {advice}")


def _machine_code(archs: Sequence[str]) -> list[str]:
    return [arch for arch in archs if not arch.startswith("compute_")]


def _kernels_in(ptx_files: Mapping[str, bytes], names: Sequence[str]) -> dict[str, str]:
    """Return the symbol of each kernel that every architecture has, by that symbol and by any of `names`."""
    by_arch: dict[str, set[str]] = {}
    marked: dict[str, str] = {}
    for file, ptx in ptx_files.items():
        arch = "".join(re.findall(r"\.(compute_\w+)\.ptx$", file))
        by_arch.setdefault(arch, set()).update(functions_of(ptx, ".ptx") or ())
        marked |= marked_symbols(names, ptx.decode(errors="replace"))
    kernels = set.intersection(*by_arch.values()) if by_arch else set()
    symbols = {symbol: symbol for symbol in sorted(kernels)} | marked
    return {name: symbol for name, symbol in symbols.items() if symbol in kernels}


def _default_nvcc(host: Host) -> tuple[str, ...]:
    if chosen := os.environ.get("CUDACXX", "").strip():
        return split_command(chosen, ".")
    homes = (os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"))
    choices = [*(f"{home}/bin/nvcc" for home in homes if home), "nvcc", "/usr/local/cuda/bin/nvcc"]
    return (next((choice for choice in choices if host.which(choice)), "nvcc"),)
