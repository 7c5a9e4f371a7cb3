"""CUDA, through NVIDIA's cuda-bindings, on the primary context that PyTorch and CuPy use too.

A binary for another architecture is refused; for a fatbin that kcache did not build, the driver judges. The limit of 48
KiB on shared memory is raised as needed. With no local size, a block is the largest divisor of the global size, up to
256. The driver may wait when it frees what kcache allocated.
"""

import ctypes
import struct
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import accumulate
from typing import TYPE_CHECKING, Any

from kernel_cache.errors import ArgumentError, DeviceError, LoadError, brief, install_advice
from kernel_cache.loader import dlpack
from kernel_cache.loader.context import DeviceContext, Launcher
from kernel_cache.loader.launch_options import LaunchOptions
from kernel_cache.loader.scalars import argument_formats, slot_format
from kernel_cache.loader.stub import Stub
from kernel_cache.pack.binary.cuda import check_binary
from kernel_cache.pack.binary.symbols import describe_missing_function, functions_of
from kernel_cache.pack.enums import Processor
from kernel_cache.pack.pack import KernelPack
from kernel_cache.pack.signature import Signature

try:
    from cuda.bindings import driver
except ImportError as error:
    raise DeviceError(install_advice("cuda-bindings", "cuda")) from error

if TYPE_CHECKING:
    from kernel_cache.loader.device_array import DeviceView

_LEGACY_STREAM = 1  # the default stream as the array protocols spell it, and a valid handle too
_LOG_BYTES = 1 << 13
_MEMSETS = {1: "cuMemsetD8Async", 2: "cuMemsetD16Async", 4: "cuMemsetD32Async"}


@dataclass(frozen=True, slots=True)
class _Module:
    """A module that the driver has loaded."""

    handle: Any
    functions: frozenset[str] | None


class _Parameters:
    """The memory in which a function's arguments lie until the driver has copied them."""

    def __init__(self, codes: Sequence[str], expected_sizes: list[int] | None) -> None:
        sizes = list(map(struct.calcsize, codes))
        if expected_sizes not in (None, sizes):
            raise ArgumentError(f"its function takes arguments of {expected_sizes} bytes, and is given {sizes}")
        layout = struct.Struct(slot_format(codes))
        slots = (ctypes.c_uint64 * (layout.size // 8))()
        starts = accumulate((-(-size // 8) * 8 for size in sizes), initial=ctypes.addressof(slots))
        self._starts = (ctypes.c_void_p * (len(sizes) + 1))(*starts)
        self.pointers = ctypes.addressof(self._starts) if sizes else 0
        self.pack = partial(layout.pack_into, slots, 0)
        self.lock = threading.Lock()


class CudaContext(DeviceContext):
    """An NVIDIA GPU, through the CUDA driver's API."""

    processor = Processor.CUDA
    dlpack_devices: tuple[int, ...] = (dlpack.CUDA, dlpack.CUDA_MANAGED)

    @classmethod
    def list_devices(cls) -> list[str]:
        devices = [_call("cuDeviceGet", number) for number in range(_count_devices())]
        names = [_call("cuDeviceGetName", 256, device).partition(b"\0")[0] for device in devices]
        return [
            f"{name.decode(errors='replace')}, {_architecture(at)}" for name, at in zip(names, devices, strict=True)
        ]

    def open_device(self) -> None:
        number = self._pick(_count_devices())
        self._device = _call("cuDeviceGet", number)
        self._held: deque[tuple[Any, object]] = deque()  # each with the event after which it is not needed
        self._captured: list[object] = []
        self._architecture = _architecture(self._device)
        if self.given_context is None:
            self.context = int(_call("cuDevicePrimaryCtxRetain", self._device))
            return
        self.context = _handle(self.given_context, "context", "handle")
        with self._current():
            if int(owner := _call("cuCtxGetDevice")) != int(self._device):
                raise ArgumentError(f"the context is one of cuda:{int(owner)}, not of {self.key}")

    def close_device(self) -> None:
        if self.given_context is None:
            _call("cuDevicePrimaryCtxRelease", self._device)

    @property
    def architecture(self) -> str:
        self.initialize()
        return self._architecture

    def convert_stream(self, stream: Any) -> int:
        if type(stream) is int and 0 <= stream < 1 << 64:
            return stream or _LEGACY_STREAM
        if hasattr(stream, "__cuda_stream__"):
            protocol = stream.__cuda_stream__
            stream = (protocol() if callable(protocol) else protocol)[1]
        return (0 if stream is None else _handle(stream, "stream", "cuda_stream", "ptr")) or _LEGACY_STREAM

    def open_stream(self) -> int:
        return int(self._run("cuStreamCreate", 0))

    def close_stream(self, stream: int) -> None:
        self._run("cuStreamDestroy", stream)

    def wait_for_stream(self, stream: int) -> None:
        self._run("cuStreamSynchronize", stream)

    def wait_for_device(self) -> None:
        self._run("cuCtxSynchronize")
        self._let_go_of_the_done()

    def order_streams(self, earlier: int, later: int) -> None:
        if earlier != later:
            event = self._mark(earlier)
            try:
                self._run("cuStreamWaitEvent", later, event, 0)
            finally:
                self._run("cuEventDestroy", event)

    def hold_until_done(self, stream: int, held: object) -> None:
        if self._run("cuStreamIsCapturing", stream):
            self._captured.append(held)  # a graph may be replayed at any time
            return
        self._let_go_of_the_done()
        self._held.append((self._mark(stream), held))

    def allocate_memory(self, size: int) -> int:
        return int(self._run("cuMemAlloc", size))

    def free_memory(self, addr: int) -> None:
        self._run("cuMemFree", addr)

    def write_memory(self, addr: int, source: memoryview, stream: int) -> None:
        self._run("cuMemcpyHtoDAsync", addr, source, source.nbytes, stream)
        self.wait_for_stream(stream)

    def read_memory(self, target: memoryview, addr: int, stream: int) -> None:
        self._run("cuMemcpyDtoHAsync", target, addr, target.nbytes, stream)
        self.wait_for_stream(stream)

    def copy_memory(self, target: int, source: int, size: int, stream: int) -> None:
        self._run("cuMemcpyDtoDAsync", target, source, size, stream)

    def fill_memory(self, addr: int, size: int, pattern: bytes, stream: int) -> None:
        if len(pattern) in _MEMSETS and addr % len(pattern) == 0:
            self._run(_MEMSETS[len(pattern)], addr, int.from_bytes(pattern, "little"), size // len(pattern), stream)
        else:
            super().fill_memory(addr, size, pattern, stream)

    def view_of(self, array: Any, stream: int) -> "DeviceView | None":
        import numpy as np  # noqa: PLC0415 (slow to import, and only arrays need it)

        from kernel_cache.loader.device_array import DeviceArray, DeviceView, view_of  # noqa: PLC0415

        # DLPack comes first: it names the device, orders the streams without a wait, and knows bfloat16.
        if isinstance(array, DeviceArray) or hasattr(array, "__dlpack_device__"):
            return view_of(self, array, stream, stream)
        interface = getattr(array, "__cuda_array_interface__", None)
        if interface is None:
            return None
        if interface.get("mask") is not None:
            raise ArgumentError("has a mask, which a kernel would not see")
        addr, is_read_only = interface["data"]
        if addr:
            attribute = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
            owner = self._run("cuPointerGetAttribute", attribute, addr)
            if owner != self.key.device_id:
                raise ArgumentError(f"is on cuda:{owner}, not {self.key}")
        if interface.get("stream") not in (None, stream):
            self.wait_for_stream(interface["stream"])
        dtype, strides = str(np.dtype(interface["typestr"])), interface.get("strides")
        shape = tuple(interface["shape"])
        return DeviceView(
            array, addr, shape, dtype, strides and tuple(strides), 0, not (is_read_only or dlpack.is_immutable(array))
        )

    def check(self, pack: KernelPack) -> None:
        super().check(pack)
        check_binary(pack.binary, pack.json_info.needs.gpu_archs, self.architecture)

    def load_binary(self, pack: KernelPack) -> _Module:
        log = bytearray(_LOG_BYTES)
        options = [driver.CUjit_option.CU_JIT_ERROR_LOG_BUFFER, driver.CUjit_option.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES]
        try:
            # PTX is read up to a NUL.
            handle = self._run("cuModuleLoadDataEx", pack.binary + b"\0", len(options), options, [log, len(log)])
        except DeviceError as error:
            words = " ".join(log.partition(b"\0")[0].decode(errors="replace").split())
            raise LoadError(f"{error}; {words}" if words else str(error)) from None
        return _Module(handle, functions_of(pack.binary, pack.suffix))

    def unload_binary(self, handle: _Module) -> None:
        self._run("cuModuleUnload", handle.handle)

    def find_function(self, handle: _Module, name: str) -> int:
        try:
            return int(self._run("cuModuleGetFunction", handle.handle, name.encode(errors="surrogatepass")))
        except DeviceError as error:
            if handle.functions is None or name in handle.functions:
                raise LoadError(f"the function {name!r}: {error}") from None
            raise LoadError(describe_missing_function(name, handle.functions)) from None

    def make_launcher(self, stub: Stub, signature: Signature | None) -> Launcher:
        function, handle = stub.handle, driver.CUfunction(stub.handle)
        sizes = self._parameter_sizes(function)

        by_count: dict[int, _Parameters] = {}  # one, unless the kernel has no args

        def launch(values: Sequence[Any], options: LaunchOptions) -> None:
            parameters = by_count.get(len(values))
            if parameters is None:
                formats = argument_formats(signature, len(values), self.processor)
                parameters = by_count[len(values)] = _Parameters(formats, sizes)
            if not options.has_work():
                return
            geometry = _geometry(options.global_size, options.local_size, options.shared_memory)
            _call("cuCtxPushCurrent", self.context)
            try:
                if options.shared_memory:
                    with self._lock:
                        _allow_shared_memory(function, options.shared_memory)
                with parameters.lock:
                    parameters.pack(*values)
                    _call("cuLaunchKernel", handle, *geometry, options.stream, parameters.pointers, 0)
            finally:
                driver.cuCtxPopCurrent()

        return launch

    def _mark(self, stream: int) -> Any:
        event = self._run("cuEventCreate", driver.CUevent_flags.CU_EVENT_DISABLE_TIMING)
        self._run("cuEventRecord", event, stream)
        return event

    def _let_go_of_the_done(self) -> None:
        done = []  # dropped only after the loop, since unloading a kernel comes back here
        with self._lock, self._current():
            while self._held and driver.cuEventQuery(self._held[0][0])[0] != driver.CUresult.CUDA_ERROR_NOT_READY:
                done.append(self._held.popleft())
                driver.cuEventDestroy(done[-1][0])

    def _parameter_sizes(self, function: int) -> list[int] | None:
        """None with a driver from before CUDA 12.4, which cannot tell."""
        if _call("cuDriverGetVersion") < 12040:
            return None
        sizes: list[int] = []
        with self._current():
            while not (answer := driver.cuFuncGetParamInfo(function, len(sizes)))[0]:
                sizes.append(answer[2])
        return sizes if answer[0] == driver.CUresult.CUDA_ERROR_INVALID_VALUE else None

    def _run(self, name: str, *arguments: Any) -> Any:
        with self._current():
            return _call(name, *arguments)

    @contextmanager
    def _current(self) -> Iterator[None]:
        """Any thread may call, and finds its own context current again afterwards."""
        _call("cuCtxPushCurrent", self.context)
        try:
            yield
        finally:
            driver.cuCtxPopCurrent()


def _call(name: str, *arguments: Any) -> Any:
    status, *results = getattr(driver, name)(*arguments)
    if status:
        raise DeviceError(f"{name} failed: {getattr(status, 'name', status)}")
    return results[0] if results else None


def _count_devices() -> int:
    try:
        _call("cuInit", 0)
    except RuntimeError:  # cuda-bindings finds no library
        raise DeviceError("there is no CUDA driver (libcuda.so.1); install NVIDIA's driver for your GPU") from None
    return int(_call("cuDeviceGetCount"))


def _architecture(device: Any) -> str:
    names = [f"CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_{part}" for part in ("MAJOR", "MINOR")]
    major, minor = (_call("cuDeviceGetAttribute", getattr(driver.CUdevice_attribute, name), device) for name in names)
    return f"sm_{major}{minor}"


def _allow_shared_memory(function: int, size: int) -> None:
    """The limit starts at 48 KiB less the static memory. It is never lowered: another thread may need more."""
    limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    if _call("cuFuncGetAttribute", limit, function) < size:
        _call("cuFuncSetAttribute", function, limit, size)


@lru_cache(maxsize=1024)
def _geometry(items: tuple[int, ...], group: tuple[int, ...], shared_memory: int) -> tuple[int, ...]:
    """Return the grid, the block and the shared memory, as `cuLaunchKernel` takes them."""
    block = group or _block_for(items)
    grid = tuple(map(int.__floordiv__, items, block))
    if max(*grid, *block, shared_memory) >= 1 << 31:
        raise ArgumentError(f"{list(grid)} blocks of {list(block)} threads, or their memory, are too many")
    return *(*grid, 1, 1)[:3], *(*block, 1, 1)[:3], shared_memory


def _block_for(items: tuple[int, ...]) -> tuple[int, ...]:
    """The widest that divides the items, since a kernel with no `local_size` may not expect spare threads."""
    return (next(width for width in range(256, 0, -1) if items[0] % width == 0), *[1] * (len(items) - 1))


def _handle(value: Any, what: str, *attributes: str) -> int:
    value = next((getattr(value, name) for name in attributes if hasattr(value, name)), value)
    if not isinstance(value, (int, driver.CUstream, driver.CUcontext)) or not 0 <= int(value) < 1 << 64:
        raise ArgumentError(f"{brief(value)} is not a CUDA {what}")
    return int(value)
