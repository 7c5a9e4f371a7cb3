"""A cache and loader for compiled compute kernels.

Names are imported on first use, so a program that only reads a cache never loads NumPy or a device library.
"""

TYPE_CHECKING = False  # `typing` is slow to import, and type checkers go by the name
if TYPE_CHECKING:
    from kernel_cache.compiler.manifest import read_manifest as read_manifest
    from kernel_cache.errors import (
        ArgumentError as ArgumentError,
        CompileError as CompileError,
        DamagedError as DamagedError,
        DeviceError as DeviceError,
        KernelCacheError as KernelCacheError,
        LoadError as LoadError,
        MissError as MissError,
        RemoteError as RemoteError,
        SelectionError as SelectionError,
        UncacheableError as UncacheableError,
        UntrustedError as UntrustedError,
    )
    from kernel_cache.graph.graph import KernelGraph as KernelGraph
    from kernel_cache.graph.steps import GraphSteps as GraphSteps
    from kernel_cache.hardware.cpu import describe_cpu as describe_cpu, host_target as host_target
    from kernel_cache.integrations.kit.foreign_code import ForeignCode as ForeignCode
    from kernel_cache.integrations.kit.included_files import included_files as included_files
    from kernel_cache.integrations.kit.runtime_cache import RuntimeCache as RuntimeCache
    from kernel_cache.integrations.kit.runtime_hook import RuntimeHook as RuntimeHook
    from kernel_cache.integrations.kit.scope import Scope as Scope
    from kernel_cache.integrations.start.activation import activate as activate
    from kernel_cache.loader.context import DeviceContext as DeviceContext, DeviceContextKey as DeviceContextKey
    from kernel_cache.loader.device_array import DeviceArray as DeviceArray
    from kernel_cache.loader.devices.registry import get_device as get_device
    from kernel_cache.loader.launch.kernel_mod import KernelMod as KernelMod
    from kernel_cache.loader.launch.launch_kernel import LaunchKernel as LaunchKernel
    from kernel_cache.loader.launch_options import LaunchOptions as LaunchOptions
    from kernel_cache.loader.memory import Address as Address
    from kernel_cache.loader.stub import Stub as Stub
    from kernel_cache.manager import KernelManager as KernelManager
    from kernel_cache.pack.enums import (
        Dialect as Dialect,
        FusionType as FusionType,
        KernelType as KernelType,
        OpPattern as OpPattern,
        Processor as Processor,
    )
    from kernel_cache.pack.json_info import KernelJsonInfo as KernelJsonInfo
    from kernel_cache.pack.pack import KernelPack as KernelPack
    from kernel_cache.source.kernel import Kernel as Kernel
    from kernel_cache.source.operands import (
        KernelArgument as KernelArgument,
        ScalarOperand as ScalarOperand,
        TensorOperand as TensorOperand,
        TileOperand as TileOperand,
    )
    from kernel_cache.store.cache import KernelCache as KernelCache
    from kernel_cache.store.key import KernelKey as KernelKey
    from kernel_cache.store.meta import KernelMeta as KernelMeta
    from kernel_cache.store.remotes.remote import (
        DeletingRemote as DeletingRemote,
        LeasingRemote as LeasingRemote,
        ListableRemote as ListableRemote,
        Remote as Remote,
        StoredObject as StoredObject,
        WritableRemote as WritableRemote,
    )
    from kernel_cache.store.remotes.url import RemoteUrl as RemoteUrl
    from kernel_cache.store.reservation import Reservation as Reservation

__version__ = "0.3.0"

_EXPORTS = {
    "compiler.manifest": "read_manifest",
    "errors": "ArgumentError CompileError DamagedError DeviceError KernelCacheError LoadError MissError "
    "RemoteError SelectionError UncacheableError UntrustedError",
    "graph.graph": "KernelGraph",
    "graph.steps": "GraphSteps",
    "hardware.cpu": "describe_cpu host_target",
    "integrations.start.activation": "activate",
    "integrations.kit.runtime_hook": "RuntimeHook",
    "integrations.kit.foreign_code": "ForeignCode",
    "integrations.kit.included_files": "included_files",
    "integrations.kit.runtime_cache": "RuntimeCache",
    "integrations.kit.scope": "Scope",
    "manager": "KernelManager",
    "pack.enums": "Dialect FusionType KernelType OpPattern Processor",
    "pack.json_info": "KernelJsonInfo",
    "pack.pack": "KernelPack",
    "loader.context": "DeviceContext DeviceContextKey",
    "loader.device_array": "DeviceArray",
    "loader.devices.registry": "get_device",
    "loader.launch.kernel_mod": "KernelMod",
    "loader.launch.launch_kernel": "LaunchKernel",
    "loader.launch_options": "LaunchOptions",
    "loader.memory": "Address",
    "loader.stub": "Stub",
    "source.kernel": "Kernel",
    "source.operands": "KernelArgument ScalarOperand TensorOperand TileOperand",
    "store.cache": "KernelCache",
    "store.key": "KernelKey",
    "store.meta": "KernelMeta",
    "store.remotes.remote": "DeletingRemote LeasingRemote ListableRemote Remote StoredObject WritableRemote",
    "store.remotes.url": "RemoteUrl",
    "store.reservation": "Reservation",
}

if not TYPE_CHECKING:  # hidden from type checkers, so that they still catch a misspelt name
    _MODULES = {name: module for module, names in _EXPORTS.items() for name in names.split()}
    __all__ = sorted(_MODULES)

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        __import__(f"{__name__}.interrupted_imports")  # before any import that a fork could interrupt
        value = globals()[name] = getattr(__import__(f"{__name__}.{_MODULES[name]}", fromlist=[name]), name)
        return value

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
