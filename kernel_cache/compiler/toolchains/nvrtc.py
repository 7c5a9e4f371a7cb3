"""CUDA through NVRTC, which needs no toolkit and no host compiler."""

import os
import sys
from glob import escape, glob
from typing import Any

from kernel_cache.compiler.flags import include_folders
from kernel_cache.compiler.host import Host
from kernel_cache.compiler.program import Program, prefix_of
from kernel_cache.compiler.scratch import Scratch
from kernel_cache.compiler.toolchains.base import Output, Toolchain
from kernel_cache.errors import CompileError
from kernel_cache.source.kernel import Kernel

# A process of its own gives NVRTC a private working directory, and keeps its crashes from ours.
_WORKER = (sys.executable, "-I", "-S", os.path.join(os.path.dirname(__file__), "nvrtc_worker.py"))


class NvrtcToolchain(Toolchain):
    def __init__(self, kernel: Kernel, host: Host) -> None:
        super().__init__(kernel, host, host.once("nvrtc", lambda: _find_library(host)))

    def fields(self) -> dict[str, Any]:
        return super().fields() | {"output": self.kernel.output}

    def version(self, scratch: Scratch) -> str:
        return self.host.once(
            "nvrtc version", lambda: "NVRTC " + scratch.run([*_WORKER, *self.program.command])[0].strip()
        )

    def compile(self, scratch: Scratch) -> Output:
        kernel, library = self.kernel, self.program.command[0]
        flags, flag_files = self.flags()
        arch = kernel.arch[0].replace("sm_", "compute_") if kernel.output == "ptx" else kernel.arch[0]
        # Where NVIDIA's other packages, or the toolkit, put cuda_fp16.h and the like.
        installed = [os.path.join(self.program.prefix, folder) for folder in ("include", "include/cccl")]
        options = [*self.include_flags(), *flags, *(f"-I{folder}" for folder in installed if folder != "/usr/include")]
        source = self.source
        try:
            _, warnings = scratch.run(
                [*_WORKER, library, source, str(kernel.output), f"-arch={arch}", *self.cuda_defines(scratch), *options]
            )
        except CompileError as error:
            raise scratch.failure("NVRTC failed", str(error).partition("\n")[2]) from None
        reads = self.reads_by_scanning(scratch, include_folders(options), flag_files, "NVRTC")
        reads.optional += glob(os.path.join(escape(os.path.dirname(library)), "libnvrtc-builtins.so*"))
        pack = self.pack(scratch, scratch.read("out"), f".{kernel.output}", {"gpu_archs": [arch]})
        return Output(pack, warnings, reads)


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
            return Program((library,), prefix_of(library), {"sha256": host.hashes.digest(library, remember=True)})
    raise CompileError("there is no NVRTC library; run: pip install nvidia-cuda-nvrtc")
