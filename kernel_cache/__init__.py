"""A cache and loader for compiled compute kernels.

Names are imported on first use, so a program that only reads a cache never loads NumPy or a device library.
"""

TYPE_CHECKING = False  # `typing` is slow to import, and type checkers go by the name
if TYPE_CHECKING:
    from kernel_cache.compiler.manifest import read_manifest
    from kernel_cache.errors import (
        ArgumentError,
        CompileError,
        DamagedError,
        DeviceError,
        KernelCacheError,
        LoadError,
        MissError,
        RemoteError,
        SelectionError,
        UntrustedError,
    )
    from kernel_cache.graph.graph import KernelGraph
    from kernel_cache.graph.steps import GraphSteps
    from kernel_cache.manager import KernelManager
    from kernel_cache.pack.enums import Dialect, FusionType, KernelType, OpPattern, Processor
    from kernel_cache.pack.json_info import KernelJsonInfo
    from kernel_cache.pack.pack import KernelPack
    from kernel_cache.runtime.context import DeviceContext, DeviceContextKey
    from kernel_cache.runtime.device_array import DeviceArray
    from kernel_cache.runtime.devices import get_device
    from kernel_cache.runtime.kernel_mod import KernelMod
    from kernel_cache.runtime.launch_kernel import LaunchKernel
    from kernel_cache.runtime.launch_options import LaunchOptions
    from kernel_cache.runtime.memory import Address
    from kernel_cache.runtime.stub import Stub
    from kernel_cache.source.kernel import Kernel
    from kernel_cache.source.operands import KernelArgument, ScalarOperand, TensorOperand, TileOperand
    from kernel_cache.store.cache import KernelCache
    from kernel_cache.store.key import KernelKey
    from kernel_cache.store.meta import KernelMeta

__version__ = "0.1.0"

__all__ = [
    "Address",
    "ArgumentError",
    "CompileError",
    "DamagedError",
    "DeviceArray",
    "DeviceContext",
    "DeviceContextKey",
    "DeviceError",
    "Dialect",
    "FusionType",
    "GraphSteps",
    "Kernel",
    "KernelArgument",
    "KernelCache",
    "KernelCacheError",
    "KernelGraph",
    "KernelJsonInfo",
    "KernelKey",
    "KernelManager",
    "KernelMeta",
    "KernelMod",
    "KernelPack",
    "KernelType",
    "LaunchKernel",
    "LaunchOptions",
    "LoadError",
    "MissError",
    "OpPattern",
    "Processor",
    "RemoteError",
    "ScalarOperand",
    "SelectionError",
    "Stub",
    "TensorOperand",
    "TileOperand",
    "UntrustedError",
    "get_device",
    "read_manifest",
]

_EXPORTS = {
    "compiler.manifest": ("read_manifest",),
    "errors": (
        "ArgumentError",
        "CompileError",
        "DamagedError",
        "DeviceError",
        "KernelCacheError",
        "LoadError",
        "MissError",
        "RemoteError",
        "SelectionError",
        "UntrustedError",
    ),
    "graph.graph": ("KernelGraph",),
    "graph.steps": ("GraphSteps",),
    "manager": ("KernelManager",),
    "pack.enums": ("Dialect", "FusionType", "KernelType", "OpPattern", "Processor"),
    "pack.json_info": ("KernelJsonInfo",),
    "pack.pack": ("KernelPack",),
    "runtime.context": ("DeviceContext", "DeviceContextKey"),
    "runtime.device_array": ("DeviceArray",),
    "runtime.devices": ("get_device",),
    "runtime.kernel_mod": ("KernelMod",),
    "runtime.launch_kernel": ("LaunchKernel",),
    "runtime.launch_options": ("LaunchOptions",),
    "runtime.memory": ("Address",),
    "runtime.stub": ("Stub",),
    "source.kernel": ("Kernel",),
    "source.operands": ("KernelArgument", "ScalarOperand", "TensorOperand", "TileOperand"),
    "store.cache": ("KernelCache",),
    "store.key": ("KernelKey",),
    "store.meta": ("KernelMeta",),
}

if not TYPE_CHECKING:  # hidden from type checkers, so that they still catch a misspelt name

    def __getattr__(name: str) -> object:
        for module, names in _EXPORTS.items():
            if name in names:
                value = getattr(__import__(f"{__name__}.{module}", fromlist=[name]), name)
                globals()[name] = value
                return value
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
