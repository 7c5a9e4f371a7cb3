"""Arrays in a device's memory: our own, and views of other libraries'."""

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any, NamedTuple

import numpy as np

from kernel_cache.errors import ArgumentError
from kernel_cache.pack.enums import Processor
from kernel_cache.pack.signature import ITEM_SIZES
from kernel_cache.runtime import dlpack
from kernel_cache.runtime.context import DeviceContext
from kernel_cache.runtime.host_arrays import Array, checked_layout, numpy_dtype
from kernel_cache.runtime.memory import Address


class DeviceView(NamedTuple):
    """An array's first item is `offset` bytes into the buffer `addr`. `owner` keeps that alive."""

    owner: object
    addr: int
    shape: tuple[int, ...]
    dtype: str
    strides: tuple[int, ...] | None = None  # in bytes; None if it is C-contiguous
    offset: int = 0
    is_writable: bool = True

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * ITEM_SIZES[self.dtype]

    @property
    def is_contiguous(self) -> bool:
        step = ITEM_SIZES[self.dtype]
        for size, stride in zip(self.shape[::-1], (self.strides or ())[::-1], strict=False):
            if size > 1 and stride != step:
                return 0 in self.shape
            step *= size
        return True


class DeviceArray:
    """A C-contiguous array on a device, freed when it is dropped. CuPy and PyTorch take one on CUDA as it is."""

    def __init__(self, context: DeviceContext, shape: Sequence[int], dtype: Any, stream: Any = None) -> None:
        self.context = context
        self._stream = context.native_stream(stream)
        self._is_stream_ours = self._stream in context._streams
        self.shape, self.dtype = checked_layout(shape, dtype)
        self.nbytes = prod(self.shape) * self.dtype.itemsize
        if self.nbytes >= 1 << 62:
            raise ArgumentError(f"an array of shape {list(self.shape)} is too large to allocate")
        with context._lock:
            context.initialize()
            self.address = Address(context.allocate_memory(context.aligned_size(self.nbytes)), self.nbytes)
            context._release_with(self, partial(context.free_memory, self.address.addr))

    @property
    def stream(self) -> Any:
        """Where work on it may still be queued. A stream that has been destroyed has none."""
        is_gone = self._is_stream_ours and self._stream not in self.context._streams
        return self.context.native_stream(None) if is_gone else self._stream

    def get(self) -> Array:
        """A copy on the host."""
        return to_host(self.context, self, self.stream)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if self.context.processor is not Processor.CUDA:
            raise AttributeError("__cuda_array_interface__")
        data = (self.address.addr if self.nbytes else 0, False)
        return {"version": 3, "shape": self.shape, "typestr": self.dtype.str, "data": data, "stream": self.stream}

    def __reduce__(self) -> tuple[Any, ...]:
        raise ArgumentError("a DeviceArray cannot be copied or pickled; use get()")

    def __repr__(self) -> str:
        return f"<DeviceArray {self.dtype}{list(self.shape)} on {self.context.key}>"


def view_of(context: DeviceContext, array: Any, stream: Any, dlpack_stream: int | None) -> DeviceView | None:
    if isinstance(array, DeviceArray):
        if array.context.key != context.key:
            raise ArgumentError(f"is on {array.context.key}, not {context.key}")
        if array.stream != stream:
            array.context.sync_stream(array.stream)
        return DeviceView(array, array.address.addr, array.shape, array.dtype.name)
    if isinstance(array, np.ndarray) or not hasattr(array, "__dlpack_device__"):
        return None
    kind, number = array.__dlpack_device__()
    if kind in dlpack.HOST_DEVICES:
        return None
    # Managed memory is every GPU's, and OpenCL's numbers are each library's own.
    is_here = number == context.key.device_id or kind in (dlpack.CUDA_MANAGED, dlpack.OPENCL)
    if kind not in context.dlpack_devices or not is_here:
        raise ArgumentError(f"is on device {number} of DLPack's type {int(kind)}, not on {context.key}")
    try:
        capsule, tensor, is_writable = dlpack.borrow(array, dlpack_stream)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise ArgumentError(f"cannot be shared through DLPack: {error}") from None
    strides = tuple(step * tensor.bits // 8 for step in tensor.strides[: tensor.rank]) if tensor.strides else None
    shape = tuple(tensor.shape[: tensor.rank]) if tensor.rank else ()
    return DeviceView(capsule, tensor.data, shape, tensor.dtype, strides, tensor.byte_offset, is_writable)


def start_of(context: DeviceContext, view: DeviceView) -> tuple[int, object]:
    """The address of the view's first item, and what keeps that valid."""
    return context.offset_address(view.addr, view.offset, view.nbytes) if view.offset else (view.addr, None)


def to_device(context: DeviceContext, array: Any, stream: Any) -> Any:
    source = np.asarray(array, order="C")
    copy = context.empty(source.shape, source.dtype, stream)
    view = context.view_of(copy, context.native_stream(stream))
    context.copy_to_device(Address(copy.ctypes.data if view is None else view.addr, source.nbytes), source, stream)
    return copy


def to_host(context: DeviceContext, array: Any, stream: Any) -> Array:
    try:
        view = context.view_of(array, context.native_stream(stream))
        if view is None:
            return np.array(array)
        if view.dtype not in ITEM_SIZES or not view.is_contiguous:
            raise ArgumentError("must be C-contiguous, and of a dtype that kernels take")
        addr, _alive = start_of(context, view)
    except ArgumentError as error:
        raise ArgumentError(f"the array {error}") from None
    copy = np.empty(view.shape, numpy_dtype(view.dtype))
    context.copy_into(copy, Address(addr, view.nbytes), stream)
    return copy
