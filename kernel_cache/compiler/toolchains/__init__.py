"""One file per toolchain. Each says what is in a build's key, runs the compiler, and reports what it read."""

from kernel_cache.compiler.host import Host
from kernel_cache.compiler.toolchains.base import Toolchain
from kernel_cache.source.kernel import Kernel


def toolchain_for(kernel: Kernel, host: Host) -> Toolchain:
    kernel = host.prepared(kernel)
    if kernel.command is not None:
        from kernel_cache.compiler.toolchains.command import CommandToolchain

        return CommandToolchain(kernel, host)
    if kernel.language == "opencl":
        from kernel_cache.compiler.toolchains.opencl import OpenClToolchain

        return OpenClToolchain(kernel, host)
    if kernel.language == "cuda" and not kernel.arch:
        kernel = kernel._for_architecture(host.device.architecture if host.device else None)
    if kernel.compiler == ("nvrtc",):
        from kernel_cache.compiler.toolchains.nvrtc import NvrtcToolchain

        return NvrtcToolchain(kernel, host)
    if kernel.language == "cuda":
        from kernel_cache.compiler.toolchains.nvcc import NvccToolchain

        return NvccToolchain(kernel, host)
    from kernel_cache.compiler.toolchains.cc import CcToolchain

    return CcToolchain(kernel, host)
