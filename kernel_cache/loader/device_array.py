"""Arrays in a device's memory: our own, and views of other libraries'."""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple, Protocol

import numpy as np

from kernel_cache.errors import ArgumentError
from kernel_cache.loader import dlpack
from kernel_cache.loader.host_arrays import Array, bits_at, checked_layout, numpy_dtype
from kernel_cache.loader.memory import Address
from kernel_cache.pack.dtypes import ITEM_SIZES
from kernel_cache.pack.enums import Processor

_NO_WAIT = -1  # as DLPack spells it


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


class Device(Protocol):
    """What an array needs of its DeviceContext."""

    key: Any
    dlpack_devices: tuple[int, ...]

    def native_stream(self, stream: Any) -> Any: ...
    def owns_stream(self, stream: Any) -> bool: ...
    def allocate_for(self, holder: object, size: int) -> int: ...
    def offset_address(self, addr: int, offset: int, size: int) -> tuple[int, object]: ...
    def empty(self, shape: Sequence[int], dtype: Any, stream: Any) -> Any: ...
    def view_of(self, array: Any, stream: Any) -> DeviceView | None: ...
    def copy_to_device(self, address: Address, source: Any, stream: Any, /) -> None: ...
    def copy_into(self, target: Any, address: Address, stream: Any, /) -> None: ...


class DeviceArray:
    """A C-contiguous array on a device, freed when it is dropped. Other libraries take it through DLPack."""

    def __init__(self, context: Device, shape: Sequence[int], dtype: Any, stream: Any = None) -> None:
        self.context: Any = context
        self._stream = context.native_stream(stream)
        self._is_stream_ours = context.owns_stream(self._stream)
        self.shape, self.dtype = checked_layout(shape, dtype)
        self.nbytes = prod(self.shape) * self.dtype.itemsize
        if self.nbytes >= 1 << 62:
            raise ArgumentError(f"an array of shape {list(self.shape)} is too large to allocate")
        self.address = Address(context.allocate_for(self, self.nbytes), self.nbytes)

    @property
    def stream(self) -> Any:
        """Where work on it may still be queued. A stream that has been destroyed has none."""
        is_gone = self._is_stream_ours and not self.context.owns_stream(self._stream)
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

    def __dlpack_device__(self) -> tuple[int, int]:
        if not self.context.dlpack_devices:
            raise BufferError(f"DLPack has no name for {self.context.key}")
        return self.context.dlpack_devices[0], self.context.key.device_id

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        """Share the memory. What is queued on `stream` from now on comes after what is queued on the array's own."""
        device = self.__dlpack_device__()
        if copy or (dl_device is not None and tuple(dl_device) != device):
            raise BufferError("a DeviceArray is shared where it lies, and not copied")
        if stream != _NO_WAIT:
            self.context.order_streams(self.stream, self.context.convert_stream(stream))
        # NumPy makes the capsule, whose destructor has to be native code. It never reads the memory.
        stand_in: Any = bits_at(self, self.address.addr, self.shape, None, self.dtype.name, True)
        try:
            capsule = stand_in.__dlpack__(max_version=max_version)
        except TypeError:  # NumPy from before DLPack had versions
            capsule = stand_in.__dlpack__()
        dlpack.relabel(capsule, device, self.dtype.name)
        return capsule

    def __reduce__(self) -> tuple[Any, ...]:
        raise ArgumentError("a DeviceArray cannot be copied or pickled; use get()")

    def __repr__(self) -> str:
        return f"<DeviceArray {self.dtype}{list(self.shape)} on {self.context.key}>"


def view_of(context: Device, array: Any, stream: Any, dlpack_stream: int | None) -> DeviceView | None:
    if isinstance(array, DeviceArray):
        if array.context.key != context.key:
            raise ArgumentError(f"is on {array.context.key}, not {context.key}")
        if array.stream != stream:
            array.context.order_streams(array.stream, stream)
        return DeviceView(array, array.address.addr, array.shape, array.dtype.name)
    if isinstance(array, np.ndarray) or not hasattr(array, "__dlpack_device__"):
        return None
    dlpack.check_torch_memory(array)  # before its device is asked for, since a meta tensor has none to give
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
    shape, strides = tensor.layout()
    return DeviceView(capsule, tensor.data, shape, tensor.dtype, strides, tensor.byte_offset, is_writable)


def start_of(context: Device, view: DeviceView) -> tuple[int, object]:
    """The address of the view's first item, and what keeps that valid."""
    return context.offset_address(view.addr, view.offset, view.nbytes) if view.offset else (view.addr, None)


def to_device(context: Device, array: Any, stream: Any) -> Any:
    try:
        dlpack.check_torch_memory(array)
    except ArgumentError as error:
        raise ArgumentError(f"the array {error}") from None
    source = np.asarray(array, order="C")
    copy = context.empty(source.shape, source.dtype, stream)
    view = context.view_of(copy, context.native_stream(stream))
    context.copy_to_device(Address(copy.ctypes.data if view is None else view.addr, source.nbytes), source, stream)
    return copy


def to_host(context: Device, array: Any, stream: Any) -> Array:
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
