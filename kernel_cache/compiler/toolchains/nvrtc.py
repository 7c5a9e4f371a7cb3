"""CUDA through NVRTC, which needs no toolkit and no host compiler."""

import os
import re
import sys
from collections.abc import Sequence
from glob import escape, glob
from typing import Any

from kernel_cache.compiler.dependencies.movable_folders import MovableFolders
from kernel_cache.compiler.dependencies.reads import Reads
from kernel_cache.compiler.host import Host
from kernel_cache.compiler.program import Program, home_of
from kernel_cache.compiler.recording.listed import Lister
from kernel_cache.compiler.scratch import Scratch
from kernel_cache.compiler.toolchains.base import wants_line_tables
from kernel_cache.compiler.toolchains.cpp_entries import address_of_kernel
from kernel_cache.compiler.toolchains.functions import Compiled, FunctionToolchain
from kernel_cache.compiler.toolchains.nvcc import RELOCATABLE, refuse_unlinked
from kernel_cache.compiler.watch.events import START_MARK
from kernel_cache.errors import CompileError
from kernel_cache.source.kernel import Kernel

# A process of its own gives NVRTC a private working directory, and keeps its crashes from ours.
_WORKER = (sys.executable, "-I", "-S", os.path.join(os.path.dirname(__file__), "nvrtc_worker.py"))


class NvrtcToolchain(FunctionToolchain):
    """Builds a cubin or PTX with the NVRTC library."""

    name_in_keys = "nvrtc"
    may_read_any_variable = False

    def __init__(self, kernel: Kernel, host: Host) -> None:
        super().__init__(kernel, host, host.once("nvrtc", lambda: _find_library(host)))
        self.runs_in_root = wants_line_tables(kernel.flags)

    def fields(self, movable: MovableFolders) -> dict[str, Any]:
        relocatable = {"relocatable": True} if self._is_relocatable() else {}
        return super().fields(movable) | {"output": self.kernel.output} | relocatable

    def version(self, scratch: Scratch) -> str:
        command = [*_WORKER, START_MARK, *self.program.command]
        return self.host.once("nvrtc version", lambda: "NVRTC " + scratch.run(command)[0].strip())

    def compile_binary(self, scratch: Scratch, names: Sequence[str]) -> Compiled:
        kernel, library = self.kernel, self.program.command[0]
        if kernel.more_sources:
            raise scratch.failure("several sources need a device link, which NVRTC cannot do; use nvcc")
        arch = kernel.arch[0].replace("sm_", "compute_") if kernel.output == "ptx" else kernel.arch[0]
        files = [library, self.source(scratch), self.own_file(scratch, "out")]
        options = [str(kernel.output), f"-arch={arch}", *self.cuda_defines(scratch), *self._options()]
        scratch.write("out.names", "".join(f"{address_of_kernel(name)}\n" for name in names).encode())
        try:
            _, warnings = scratch.compile([*_WORKER, START_MARK, *files, *options])
        except CompileError as error:
            raise scratch.failure("NVRTC failed", str(error).partition("\n")[2]) from None
        if self._is_relocatable():
            refuse_unlinked(scratch, scratch.read("out"))
        symbols = dict(zip(names, scratch.read("out.symbols").decode().split(), strict=True))
        return Compiled(scratch.read("out"), f".{kernel.output}", {"gpu_archs": [arch]}, warnings, symbols)

    def list_reads(self, scratch: Scratch) -> Reads:
        lister = Lister(self, scratch)
        lister.add_by_scanning(self.source(scratch), self._options())
        lister.reads.files += glob(
            os.path.join(escape(os.path.dirname(self.program.command[0])), "libnvrtc-builtins.so*")
        )
        return lister.reads

    def _is_relocatable(self) -> bool:
        return re.search(RELOCATABLE, " ".join(self.kernel.flags)) is not None

    def _options(self) -> list[str]:
        # Where NVIDIA's other packages, or the toolkit, put cuda_fp16.h and the like.
        installed = [os.path.join(self.program.prefix, folder) for folder in ("include", "include/cccl")]
        return [
            *self.include_flags(),
            *self.flags(),
            *(f"-I{folder}" for folder in installed if folder != "/usr/include"),
        ]


def _find_library(host: Host) -> Program:
    homes = [home for name in ("CUDA_HOME", "CUDA_PATH") if (home := os.environ.get(name))]
    patterns = [
        *(f"{escape(folder)}/nvidia/*/lib" for folder in sys.path if folder),
        *(escape(folder) for folder in os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep) if folder),
        *(f"{escape(home)}/lib*" for home in (*homes, sys.prefix, "/usr/local/cuda")),
        "/usr/lib/*-linux-gnu",
    ]
    for pattern in patterns:
        if found := glob(f"{pattern}/libnvrtc.so.*"):
            library = os.path.realpath(max(found))
            return Program((library,), home_of(library), {"sha256": host.hashes.digest(library, remember=True)})
    raise CompileError("there is no NVRTC library; run: pip install nvidia-cuda-nvrtc")
