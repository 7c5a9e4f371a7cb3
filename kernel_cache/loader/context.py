"""DeviceContext: what a device must do, and what is built on that once for all of them."""

# Arrays need NumPy, which is slow to import, so the methods that make them import their module.
# ruff: noqa: PLC0415

import os
import re
import threading
import weakref
from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from kernel_cache.closing import Closing
from kernel_cache.errors import ArgumentError, DeviceError, LoadError, WrongDeviceError, brief
from kernel_cache.loader.launch_options import LaunchOptions
from kernel_cache.loader.memory import DeviceMemory
from kernel_cache.loader.stub import Module, Stub
from kernel_cache.log import logger
from kernel_cache.pack.enums import Processor
from kernel_cache.pack.pack import KernelPack
from kernel_cache.pack.signature import Signature

if TYPE_CHECKING:
    from kernel_cache.loader.device_array import DeviceView

# Queues a kernel, given its arguments in order: addresses, numbers, and the bytes of structs and vectors.
Launcher = Callable[[Sequence[Any], LaunchOptions], None]

# The process that first used each kind of device, and every context.
_driver_owners: dict[type, int] = {}
_live: "weakref.WeakSet[DeviceContext]" = weakref.WeakSet()


def _renew_locks() -> None:
    """The thread that held one is not in the child."""
    for context in list(_live):
        context._lock, context._memory_lock = threading.RLock(), threading.RLock()  # noqa: SLF001 (its own file)


os.register_at_fork(after_in_child=_renew_locks)


@dataclass(frozen=True, slots=True)
class DeviceContextKey:
    """Names one device, such as `cuda:1`."""

    device_name: str
    device_id: int = 0

    @classmethod
    def parse(cls, text: str) -> "DeviceContextKey":
        match = re.fullmatch(r"([a-z][a-z0-9_]*)(?::([0-9]{1,6}))?", str(text).strip().lower())
        if match is None:
            raise ArgumentError(f"{brief(text)} is not a device such as 'cpu' or 'cuda:1'")
        return cls(match[1], int(match[2] or 0))

    def __str__(self) -> str:
        return f"{self.device_name}:{self.device_id}"


class DeviceContext(DeviceMemory, Closing):
    """Memory, streams and binaries of one device.

    A device implements the abstract methods. They are called with checked arguments, on an open device, and
    raise DeviceError. `context` and `stream` are a runtime's own, which are used and never destroyed.
    """

    processor = Processor.UNKNOWN
    # Whether a kernel can use a host array where it lies.
    shares_host_memory = False
    # The DLPack device types of arrays in this device's memory.
    dlpack_devices: tuple[int, ...] = ()
    # A subclass of GraphSteps, if this device prepares graphs in its own way.
    graph_steps: Any = None

    def __init__(self, key: DeviceContextKey, context: Any = None, stream: Any = None) -> None:
        super().__init__()
        self.key = key
        self.given_context = context
        self.given_stream = stream
        self._modules: weakref.WeakValueDictionary[str, Module] = weakref.WeakValueDictionary()
        self._streams: list[Any] = []
        self._lock = threading.RLock()
        self._opened_by: int | None = None
        self._holders = 0
        _live.add(self)

    @classmethod
    @abstractmethod
    def list_devices(cls) -> list[str]:
        """A description of each device of this kind, by number; or a DeviceError that says what to install."""

    @abstractmethod
    def open_device(self) -> None: ...

    @abstractmethod
    def close_device(self) -> None: ...

    @abstractmethod
    def convert_stream(self, stream: Any) -> Any:
        """What the other methods take for a caller's stream, or for None; or raise ArgumentError."""

    @abstractmethod
    def open_stream(self) -> Any: ...

    @abstractmethod
    def close_stream(self, stream: Any) -> None: ...

    @abstractmethod
    def wait_for_stream(self, stream: Any) -> None: ...

    def wait_for_device(self) -> None:
        for stream in (None, *self._streams):
            self.sync_stream(stream)

    def order_streams(self, earlier: Any, later: Any) -> None:
        """Have what is queued on `later` from now on come after what is on `earlier`. A device may just wait."""
        if earlier != later:
            self.wait_for_stream(earlier)

    def hold_until_done(self, stream: Any, held: object) -> None:
        """Keep an object alive until the work that is now on the stream has ended. A device may just wait."""
        self.wait_for_stream(stream)

    @abstractmethod
    def load_binary(self, pack: KernelPack) -> Any:
        """Load `pack.binary`, those very bytes, and return a handle."""

    @abstractmethod
    def unload_binary(self, handle: Any) -> None: ...

    @abstractmethod
    def find_function(self, handle: Any, name: str) -> int:
        """The native handle of a function of a loaded binary."""

    @abstractmethod
    def make_launcher(self, stub: Stub, signature: Signature | None) -> Launcher:
        """The launcher must not hold the stub or its module, which would then stay loaded for as long."""

    def bind_launch(
        self, stub: Stub, signature: Signature | None, values: Sequence[Any], options: LaunchOptions
    ) -> Callable[[], object]:
        """A launch whose arguments never change."""
        return partial(self.make_launcher(stub, signature), values, options)

    def check(self, pack: KernelPack) -> None:
        """Raise LoadError, with the reason, if the pack is not for this device."""
        processor = pack.json_info.processor
        if not self.processor.admits(processor):
            raise WrongDeviceError(f"is a kernel for {processor}, and this device is {self.key}")

    def needs_linking(self, pack: KernelPack) -> bool:
        """Whether the binary is a host object file, which must become a library before it can load."""
        return False

    @property
    def architecture(self) -> str | None:
        """What to compile for, where a kernel does not say."""
        return None

    def view_of(self, array: Any, stream: Any) -> "DeviceView | None":
        """Where an array lies in this device's memory, ready for work on `stream`. None for a host array."""
        from kernel_cache.loader.device_array import view_of

        return view_of(self, array, stream, None)

    def empty(self, shape: Sequence[int], dtype: Any, stream: Any = None) -> Any:
        """A new array in this device's memory, whose readers wait for `stream`."""
        from kernel_cache.loader.device_array import DeviceArray

        return DeviceArray(self, shape, dtype, stream)

    def to_device(self, array: Any, stream: Any = None) -> Any:
        """A copy of a host array in this device's memory."""
        from kernel_cache.loader.device_array import to_device

        return to_device(self, array, stream)

    def to_host(self, array: Any, stream: Any = None) -> Any:
        """A NumPy copy of an array in this device's memory, once the stream's work is done."""
        from kernel_cache.loader.device_array import to_host

        return to_host(self, array, stream)

    def initialize(self) -> None:
        """Open the device, unless it is open. Whatever needs it does so too."""
        if self._opened_by == os.getpid():
            return
        claim_driver(type(self))
        with self._lock:
            if self._opened_by is None:
                self.open_device()
            self._opened_by = os.getpid()

    def close(self) -> None:
        """Free the buffers and streams made here, and close the device unless a kernel or array still uses it.

        The context can be used again.
        """
        with self._lock:
            if self._opened_by is None or self._is_inherited():
                return
            with ExitStack() as steps:  # last first, and each even if the device has failed
                steps.callback(self._close_if_unused)
                for stream in self._streams:
                    steps.callback(self.destroy_stream, stream)
                steps.callback(self._free_all)
                self.synchronize()

    def native_stream(self, stream: Any) -> Any:
        self.initialize()
        return self.convert_stream(self.given_stream if stream is None else stream)

    def create_stream(self) -> Any:
        """A new stream, as the driver's own handle."""
        with self._lock:
            self.initialize()
            self._streams.append(stream := self.open_stream())
        return stream

    def destroy_stream(self, stream: Any) -> None:
        """Wait for a stream from `create_stream`, and destroy it."""
        with self._lock:
            if stream not in self._streams:
                raise ArgumentError(f"{brief(stream)} was not created by {self.key}, or is destroyed already")
            self._streams.remove(stream)
        try:
            self.sync_stream(stream)
        finally:
            self.close_stream(stream)

    def sync_stream(self, stream: Any = None) -> None:
        """Wait until all work on the stream is done."""
        self.wait_for_stream(self.native_stream(stream))

    def synchronize(self) -> None:
        """Wait until every stream is idle."""
        self.initialize()
        self.wait_for_device()

    def module(self, pack: KernelPack, *, reload: bool = False) -> Module:
        """The loaded binary, shared by everything on this device that has the same bytes."""
        with self._lock:
            self.initialize()
            module = None if reload else self._modules.get(pack.sha256)
            if module is None:
                try:
                    module = self._modules[pack.sha256] = Module(self.load_binary(pack))
                except DeviceError as error:
                    raise LoadError(str(error)) from error
                self.release_with(module, partial(self._unload, module.handle))
            return module

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.key}>"

    def __str__(self) -> str:
        return str(self.key)

    # The next three serve the rest of kcache. They are not in the manual, and so not promised.

    def owns_stream(self, stream: Any) -> bool:
        """Whether the stream came from `create_stream`, and is not destroyed."""
        return stream in self._streams

    def allocate_for(self, holder: object, size: int) -> int:
        """Return the address of memory that is freed when `holder` is dropped, and not by `close`."""
        with self._lock:
            self.initialize()
            addr = self.allocate_memory(self.aligned_size(size))
            self.release_with(holder, partial(self.free_memory, addr))
        return addr

    def release_with(self, holder: object, release: Callable[[], None]) -> None:
        """Keep the device open until `holder` is dropped, and call `release` then."""
        with self._memory_lock:
            self._holders += 1
        # Not at exit: a daemon thread may still be running the code.
        weakref.finalize(holder, self._release, release).atexit = False

    def _release(self, release: Callable[[], None]) -> None:
        try:
            if not self._is_inherited():
                release()
        except DeviceError as error:
            logger().warning("kcache: %s", error)
        finally:
            with self._memory_lock:
                self._holders -= 1

    def _unload(self, handle: Any) -> None:
        try:
            self.wait_for_device()
        finally:
            self.unload_binary(handle)

    def _is_inherited(self) -> bool:
        return not self.shares_host_memory and self._opened_by != os.getpid()

    def _close_if_unused(self) -> None:
        if not self._holders:
            self._opened_by = None
            self.close_device()

    def _pick(self, count: int) -> int:
        """This device's number, among `count`."""
        if self.key.device_id >= count:
            name = self.key.device_name
            present = {0: "none", 1: f"only {name}:0"}.get(count, f"{name}:0 to {name}:{count - 1}")
            raise DeviceError(f"there is no device {self.key}; this machine has {present}")
        return self.key.device_id


def claim_driver(kind: type[DeviceContext]) -> None:
    if not kind.shares_host_memory and _driver_owners.setdefault(kind, os.getpid()) != os.getpid():
        raise DeviceError("this device's driver was used before a fork, which drivers do not survive; use 'spawn'")
