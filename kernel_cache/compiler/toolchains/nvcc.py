"""CUDA through nvcc: a cubin for one architecture, a fatbin for several, or PTX."""

import os
import re
from typing import Any

from kernel_cache.compiler.host import Host
from kernel_cache.compiler.program import identify
from kernel_cache.compiler.scratch import Scratch
from kernel_cache.compiler.toolchains.base import DEPFILE, HostPreprocessor, Output, Toolchain
from kernel_cache.errors import CompileError
from kernel_cache.source.kernel import Kernel
from kernel_cache.source.options import split_command

# What nvcc runs and reads besides headers, relative to its toolkit.
_TOOLKIT_FILES = (
    *("bin/nvcc", "bin/nvcc.profile", "bin/ptxas", "bin/fatbinary"),
    *("nvvm/bin/cicc", "nvvm/libdevice/libdevice.10.bc"),
)


class NvccToolchain(Toolchain):
    variables = ("NVCC_APPEND_FLAGS", "NVCC_PREPEND_FLAGS", "NVCC_CCBIN", "PTXAS_FLAGS", "CUDAFE_FLAGS", "INCLUDES")

    def __init__(self, kernel: Kernel, host: Host) -> None:
        words = kernel.compiler or host.once("nvcc", lambda: _default_nvcc(host))
        super().__init__(kernel, host, identify(host, words, "install the CUDA toolkit, or set CUDACXX or 'compiler'"))

    def fields(self) -> dict[str, Any]:
        return super().fields() | {"output": self.kernel.output}

    def version(self, scratch: Scratch) -> str:
        command = [*self.command()[0], "--version"]
        release = re.search(r"release [\d.]+, V(\S+)", self.host.once(tuple(command), lambda: scratch.run(command)[0]))
        return f"nvcc {release[1] if release else 'of an unknown version'}"

    def compile(self, scratch: Scratch) -> Output:
        kernel = self.kernel
        command, command_files = self.command()
        flags, flag_files = self.flags()
        defines = self.cuda_defines(scratch)
        for path in (kernel.source, *kernel.include_dirs):
            if found := re.search(r'[$`"\\,]', path):
                raise scratch.failure(f"nvcc would misread the {found[0]} in the path {path}")
        preprocessor, toolkit = self._probe(scratch, [*command, *self.include_flags(), *flags], defines)
        flags = [f"-Xcompiler={flag}" for flag in preprocessor.flags] + flags
        arguments = [f"--{kernel.output}", *self._targets(), *defines, *self.include_flags(), *flags]
        _, warnings = scratch.run([*command, *arguments, "-MD", "-MF", DEPFILE, self.source, "-o", "out"])
        reads = self.reads(scratch, preprocessor.folders, command_files + flag_files)
        preprocessor.add_to(reads, self)
        reads.optional += [os.path.join(toolkit, name) for name in _TOOLKIT_FILES]
        if any(flag.endswith("native") and "march" not in flag for flag in flags):
            reads.unkeyable = "a native architecture depends on this machine's GPU; set 'arch'"
        is_ptx = kernel.output == "ptx"
        needs = {"gpu_archs": [arch.replace("sm_", "compute_") if is_ptx else arch for arch in kernel.arch]}
        return Output(self.pack(scratch, scratch.read("out"), f".{kernel.output}", needs), warnings, reads)

    def given_flags(self) -> list[str]:
        """With nvcc's `-Ia,b` as `-Ia -Ib`."""
        flags = super().given_flags()
        return [
            each
            for flag in flags
            for each in ([f"-I{folder}" for folder in flag[2:].split(",")] if flag.startswith("-I") else [flag])
        ]

    def _targets(self) -> list[str]:
        if self.kernel.output != "fatbin":
            return [f"-arch={self.kernel.arch[0]}"]
        return [f"-gencode=arch={arch.replace('sm_', 'compute_')},code={arch}" for arch in self.kernel.arch]

    def _probe(self, scratch: Scratch, command: list[str], defines: list[str]) -> tuple[HostPreprocessor, str]:
        """The host compiler's include path as nvcc sets it up, and the toolkit's folder."""

        def ask() -> tuple[HostPreprocessor, str]:
            scratch.write("empty.cu", b"")
            # Kernels that force a header in have it in their flags, so they may need their defines too.
            forced = defines if {"-include", "--pre-include"} & set(command) else []
            asking = [*command, *forced, "-E", "-v", "-Xcompiler", "-v", "empty.cu", "-o", "empty.ii"]
            report = "".join(scratch.run(asking, {"LC_ALL": "C"}))
            here = re.search(r"(?m)^#\$ _HERE_=(.+)$", report)
            if here is None:
                raise CompileError(f"{self.name}: {os.path.basename(command[0])} does not behave like nvcc")
            return HostPreprocessor.parse(report), os.path.dirname(here[1])

        return self.host.once(("probe", self.root, *command), ask)


def _default_nvcc(host: Host) -> tuple[str, ...]:
    if chosen := os.environ.get("CUDACXX", "").strip():
        return split_command(chosen, ".")
    homes = (os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"))
    choices = [*(f"{home}/bin/nvcc" for home in homes if home), "nvcc", "/usr/local/cuda/bin/nvcc"]
    return (next((choice for choice in choices if host.which(choice)), "nvcc"),)
