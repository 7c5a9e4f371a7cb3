"""DeviceContext: what a device must do, and the modules and stubs that are built on it."""

import re
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Final, Self

from kernel_cache.errors import ArgumentError, LoadError, brief
from kernel_cache.pack.enums import Processor
from kernel_cache.pack.json_info import KernelJsonInfo
from kernel_cache.pack.pack import KernelPack
from kernel_cache.pack.signature import Signature

# Takes a kernel's arguments in order, as addresses and scalars, and a stream.
Launcher = Callable[[Sequence[int | float], Any], None]


@dataclass(frozen=True, slots=True)
class Address:
    """A buffer in a device's memory."""

    addr: int
    size: int


@dataclass(frozen=True, slots=True)
class DeviceContextKey:
    device_name: str
    device_id: int = 0

    @classmethod
    def parse(cls, text: str) -> "DeviceContextKey":
        match = re.fullmatch(r"([a-z][a-z0-9_]*)(?::([0-9]{1,6}))?", str(text).strip().lower())
        if match is None:
            raise ArgumentError(f"{brief(text)} is not a device such as 'cpu' or 'cpu:0'")
        return cls(match[1], int(match[2] or 0))

    def __str__(self) -> str:
        return f"{self.device_name}:{self.device_id}"


class Module:
    """A binary loaded on a device. It is unloaded when the last reference to it goes."""

    __slots__ = ("__weakref__", "handle")

    def __init__(self, context: "DeviceContext", handle: Any) -> None:
        self.handle = handle
        # Not at exit: a daemon thread may still be running the code.
        weakref.finalize(self, _unload, context, handle).atexit = False


def _unload(context: "DeviceContext", handle: Any) -> None:
    context.synchronize()
    context.unload_binary(handle)


class Stub:
    """One registered function. Its `handle`, on the CPU its address, is valid while the Stub is alive."""

    __slots__ = ("__weakref__", "args", "handle", "id", "json_info", "module", "name")

    def __init__(
        self, id: int, name: str, handle: int, args: tuple[str, ...] | None, json_info: KernelJsonInfo, module: Module
    ) -> None:
        self.id: Final = id
        self.name: Final = name
        self.handle: Final = handle
        self.args: Final = args
        self.json_info: Final = json_info
        self.module: Final = module

    @property
    def block_dim(self) -> int:
        return self.json_info.block_dim

    def __repr__(self) -> str:
        return f"<Stub {self.id}: {self.name!r} at {self.handle:#x}>"


class DeviceContext(ABC):
    """Memory, streams and binaries of one device. A stream of None is the device's default one."""

    processor = Processor.UNKNOWN
    # Whether a kernel can use a host array where it lies.
    shares_host_memory = False

    def __init__(self, key: DeviceContextKey) -> None:
        self.key = key
        self._modules: weakref.WeakValueDictionary[str, Module] = weakref.WeakValueDictionary()
        self._modules_lock = threading.Lock()

    @abstractmethod
    def allocate(self, size: int) -> Address:
        """A buffer of `size` bytes, aligned as the device needs."""

    @abstractmethod
    def free(self, address: Address) -> None: ...

    @abstractmethod
    def copy_to_device(self, address: Address, data: Any) -> None:
        """Copy a contiguous host buffer to the start of `address`."""

    @abstractmethod
    def copy_to_host(self, address: Address) -> bytes: ...

    @abstractmethod
    def fill(self, address: Address, pattern: bytes, stream: Any = None) -> None:
        """Repeat `pattern` over the buffer."""

    @abstractmethod
    def sync_stream(self, stream: Any = None) -> None:
        """Wait until all work on the stream is done."""

    @abstractmethod
    def load_binary(self, pack: KernelPack) -> Any:
        """Load `pack.binary`, those very bytes, and return a handle; or raise LoadError."""

    @abstractmethod
    def unload_binary(self, handle: Any) -> None: ...

    @abstractmethod
    def find_function(self, handle: Any, name: str) -> int:
        """The native handle of a function of a loaded binary; or raise LoadError."""

    @abstractmethod
    def make_launcher(self, stub: Stub, signature: Signature | None) -> Launcher: ...

    def check(self, pack: KernelPack) -> None:
        """Raise LoadError, with the reason, if the pack is not for this device."""
        processor = pack.json_info.processor
        if not self.processor.admits(processor):
            raise LoadError(f"is a kernel for {processor}, and this device is {self.key}")

    def needs_linking(self, pack: KernelPack) -> bool:
        """Whether the binary is a host object file, which must become a library before it can load."""
        return False

    def synchronize(self) -> None:
        """Wait until every stream is idle."""
        self.sync_stream()

    def close(self) -> None:  # noqa: B027
        """Free the memory that is still allocated. The context can be used again."""

    def module(self, pack: KernelPack, *, reload: bool = False) -> Module:
        """The loaded binary, shared by everything on this device that has the same bytes."""
        with self._modules_lock:
            module = None if reload else self._modules.get(pack.sha256)
            if module is None:
                module = self._modules[pack.sha256] = Module(self, self.load_binary(pack))
            return module

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.key}>"
