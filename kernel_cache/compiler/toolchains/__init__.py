"""One file per toolchain. Each says what is in a build's base key, and runs the compiler."""

from collections.abc import Callable

from kernel_cache.compiler.host import Host
from kernel_cache.compiler.toolchains.base import Toolchain
from kernel_cache.errors import CompileError, DeviceError
from kernel_cache.plugins import load_class
from kernel_cache.source.architectures import NATIVE
from kernel_cache.source.kernel import Kernel

# By language, or by compiler. Each is imported when a kernel needs it.
_TOOLCHAINS = {
    "c": "cc:CcToolchain",
    "c++": "cc:CcToolchain",
    "cuda": "nvcc:NvccToolchain",
    "nvrtc": "nvrtc:NvrtcToolchain",
    "opencl": "opencl:OpenClToolchain",
    "other": "command:CommandToolchain",
}


def toolchain_for(kernel: Kernel, host: Host) -> Toolchain:
    kernel = host.prepared(kernel)
    if kernel.language == "cuda" and (not kernel.arch or NATIVE in kernel.arch):
        arch = host.device.architecture if host.device else None
        kernel = kernel.for_architecture(arch or (_native_architecture(kernel) if kernel.arch else None))
    kind = "nvrtc" if kernel.compiler == ("nvrtc",) else str(kernel.language)
    make: Callable[..., Toolchain] = load_class(f"{__name__}.{_TOOLCHAINS[kind]}", Toolchain, CompileError)
    return make(kernel, host)


def _native_architecture(kernel: Kernel) -> str | None:
    from kernel_cache.loader.devices.registry import get_device  # noqa: PLC0415 (most builds need no device)

    try:
        return get_device("cuda").architecture
    except DeviceError as error:
        raise CompileError(f"{kernel.name}: its arch is native, and {error}") from None
