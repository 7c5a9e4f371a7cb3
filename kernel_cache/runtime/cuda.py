"""CUDA, through NVIDIA's cuda-bindings, on the primary context that PyTorch and CuPy use too."""

import ctypes
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from kernel_cache.errors import ArgumentError, DeviceError, LoadError, brief, install_advice
from kernel_cache.pack.enums import Processor
from kernel_cache.pack.pack import KernelPack
from kernel_cache.pack.signature import Signature
from kernel_cache.pack.symbols import describe_missing_function, functions_of
from kernel_cache.runtime import dlpack
from kernel_cache.runtime.context import DeviceContext, Launcher
from kernel_cache.runtime.cuda_binary import check_binary
from kernel_cache.runtime.launch_options import LaunchOptions
from kernel_cache.runtime.scalars import argument_formats
from kernel_cache.runtime.stub import Stub

try:
    from cuda.bindings import driver
except ImportError as error:
    raise DeviceError(install_advice("cuda-bindings", "cuda")) from error

if TYPE_CHECKING:
    from kernel_cache.runtime.device_array import DeviceView

_LEGACY_STREAM = 1  # the default stream as the array protocols spell it, and a valid handle too
_LOG_BYTES = 1 << 13
_MEMSETS = {1: "cuMemsetD8Async", 2: "cuMemsetD16Async", 4: "cuMemsetD32Async"}


@dataclass(frozen=True, slots=True)
class _Module:
    handle: Any
    functions: frozenset[str] | None


class CudaContext(DeviceContext):
    processor = Processor.CUDA
    dlpack_devices = (dlpack.CUDA, dlpack.CUDA_MANAGED)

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
        import numpy as np

        from kernel_cache.runtime.device_array import DeviceArray, DeviceView, view_of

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
            owner = self._run(
                "cuPointerGetAttribute", driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, addr
            )
            if owner != self.key.device_id:
                raise ArgumentError(f"is on cuda:{owner}, not {self.key}")
        if interface.get("stream") not in (None, stream):
            self.wait_for_stream(interface["stream"])
        dtype, strides = str(np.dtype(interface["typestr"])), interface.get("strides")
        return DeviceView(
            array, addr, tuple(interface["shape"]), dtype, strides and tuple(strides), 0, not is_read_only
        )

    def check(self, pack: KernelPack) -> None:
        super().check(pack)
        check_binary(pack, self.architecture)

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
        function = stub.handle
        sizes = self._parameter_sizes(function)

        def launch(values: Sequence[Any], options: LaunchOptions) -> None:
            packed = list(map(struct.pack, argument_formats(signature, len(values)), values))
            if sizes is not None and (given := list(map(len, packed))) != sizes:
                raise ArgumentError(f"its function takes arguments of {sizes} bytes, and is given {given}")
            if not options.has_work():
                return
            block = options.local_size or _block_for(options.global_size)
            grid = tuple(map(int.__floordiv__, options.global_size, block))
            if max(*grid, *block, options.shared_memory) >= 1 << 31:
                raise ArgumentError(f"{list(grid)} blocks of {list(block)} threads, or their memory, are too many")
            slots = (ctypes.c_uint64 * len(packed))(*[int.from_bytes(value, "little") for value in packed])
            start = ctypes.addressof(slots)
            pointers = (ctypes.c_void_p * len(packed))(*range(start, start + 8 * len(packed), 8))
            with self._current():
                if options.shared_memory:
                    with self._lock:
                        _allow_shared_memory(function, options.shared_memory)
                sizes_and_stream = (*(*grid, 1, 1)[:3], *(*block, 1, 1)[:3], options.shared_memory, options.stream)
                _call("cuLaunchKernel", function, *sizes_and_stream, ctypes.addressof(pointers) if packed else 0, 0)

        return launch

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


def _block_for(items: tuple[int, ...]) -> tuple[int, ...]:
    """The widest that divides the items, since a kernel with no `local_size` may not expect spare threads."""
    return (next(width for width in range(256, 0, -1) if items[0] % width == 0), *[1] * (len(items) - 1))


def _handle(value: Any, what: str, *attributes: str) -> int:
    value = next((getattr(value, name) for name in attributes if hasattr(value, name)), value)
    if not isinstance(value, (int, driver.CUstream, driver.CUcontext)) or not 0 <= int(value) < 1 << 64:
        raise ArgumentError(f"{brief(value)} is not a CUDA {what}")
    return int(value)
