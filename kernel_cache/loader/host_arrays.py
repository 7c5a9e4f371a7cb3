"""Arrays in the host's memory, and the checks that keep native code from misreading one."""

import operator
from collections.abc import Iterable, Sequence
from contextlib import suppress
from ctypes import addressof, c_char
from math import prod
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kernel_cache.errors import ArgumentError, brief
from kernel_cache.hardware.cpu import ALIGNMENT
from kernel_cache.loader import dlpack
from kernel_cache.pack.argument import Argument
from kernel_cache.pack.dtypes import FLOAT8_DTYPES, ITEM_SIZES

Array = NDArray[Any]

# The quickest way to an array's address, five times faster than `array.ctypes.data`. It takes only what is
# writable and C-contiguous.
_start_of = (c_char * 0).from_buffer
_ndarray, _empty, _BYTE = np.ndarray, np.empty, np.dtype(np.uint8)
_DTYPES = {name: np.dtype(name) for name in ITEM_SIZES if name not in ("bfloat16", *FLOAT8_DTYPES)}


def numpy_dtype(name: str) -> np.dtype[Any]:
    if name not in _DTYPES:
        with suppress(ImportError):
            __import__("ml_dtypes")
    try:
        return np.dtype(name)
    except TypeError:
        raise ArgumentError(f"NumPy knows {name} only with ml_dtypes; run: pip install ml_dtypes") from None


def checked_layout(shape: Sequence[int], dtype: Any) -> tuple[tuple[int, ...], np.dtype[Any]]:
    try:
        sizes = tuple(map(operator.index, shape if isinstance(shape, Iterable) else [shape]))
        known = numpy_dtype(dtype) if isinstance(dtype, str) and dtype in ITEM_SIZES else np.dtype(dtype)
    except ArgumentError:
        raise
    except TypeError as error:
        raise ArgumentError(f"{brief(shape)} and {brief(dtype)} are not a shape and a dtype: {error}") from None
    if known.name not in ITEM_SIZES or not known.isnative or min(sizes, default=0) < 0:
        raise ArgumentError(f"a kernel takes no array of {known}{list(sizes)}")
    return sizes, known


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> tuple[Array, int]:
    """A new array, and its address."""
    try:
        storage = _empty(prod(shape) * dtype.itemsize + ALIGNMENT, _BYTE)
        start = addressof(_start_of(storage))  # type: ignore[arg-type, unused-ignore]
        offset = -start % ALIGNMENT
        return _ndarray(shape, dtype, storage, offset), start + offset
    except (ValueError, MemoryError):
        raise ArgumentError(f"an array of shape {list(shape)} is too large to allocate") from None


def bits_at(
    owner: object, addr: int, shape: tuple[int, ...], strides: tuple[int, ...] | None, dtype: str, is_writable: bool
) -> Array:
    """Return an array that stands for this memory, as integers if NumPy has no such dtype. It keeps `owner` alive."""
    typestr = _DTYPES[dtype].str if dtype in _DTYPES else f"u{ITEM_SIZES[dtype]}"
    if 0 in shape:
        return _empty(shape, typestr)
    interface = {"version": 3, "data": (addr, not is_writable), "shape": shape, "strides": strides, "typestr": typestr}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))


class HostArrays:
    """Hands a kernel the host's arrays where they lie."""

    def take(self, argument: Argument, value: Any) -> tuple[Array, int]:
        """The checked array, and its address."""
        array, dtype = (value, value.dtype) if type(value) is _ndarray else _view_as_array(argument, value)
        if dtype is not _DTYPES.get(argument.dtype) and str(dtype) != argument.dtype:
            raise ArgumentError(f"argument {argument.name!r} has dtype {dtype}, expected {argument.dtype}")
        flags = array.flags
        if flags.carray and argument.dtype in _DTYPES:
            return array, addressof(_start_of(array))  # type: ignore[arg-type, unused-ignore]
        check_memory(argument, argument.takes_layout(array.shape, array.strides), flags.aligned, flags.writeable)
        return array, array.ctypes.data

    def make(self, argument: Argument, shape: tuple[int, ...]) -> tuple[Array, int]:
        dtype = _DTYPES.get(argument.dtype)
        return aligned_empty(shape, numpy_dtype(argument.dtype) if dtype is None else dtype)


HOST_ARRAYS = HostArrays()


def check_memory(argument: Argument, is_contiguous: bool, is_aligned: bool, is_writable: bool) -> None:
    name = argument.name
    if not is_contiguous:
        wanted = "dense in the axes whose strides its kernel does not use" if argument.free_axes else "C-contiguous"
        raise ArgumentError(f"argument {name!r} is not {wanted}; pass a contiguous copy")
    if not is_aligned:
        raise ArgumentError(f"argument {name!r} is not aligned for {argument.dtype}; pass a copy")
    if argument.direction != "in" and not is_writable:
        raise ArgumentError(f"argument {name!r} is read-only, and the kernel writes to it")


def _view_as_array(argument: Argument, value: Any) -> tuple[Array, object]:
    """The same memory as an array, and its dtype. Never a copy, which would lose what the kernel writes."""
    try:
        if isinstance(value, np.ndarray) or not hasattr(value, "__dlpack__"):
            array = np.asarray(value if isinstance(value, np.ndarray) else memoryview(value))
            return array, array.dtype
        capsule, tensor, is_writable = dlpack.borrow(value, None)
        if tensor.device_type not in (*dlpack.HOST_DEVICES, dlpack.CUDA_MANAGED):
            raise BufferError(f"it is on a device of DLPack's type {tensor.device_type}")
        if tensor.dtype != argument.dtype:
            return _empty(0), tensor.dtype
        # As for NumPy, a producer that is too old to say whether its memory may be written is not taken to allow it.
        is_writable &= dlpack.is_versioned(capsule) or type(value).__module__.startswith("torch")
        start = tensor.data + tensor.byte_offset
        return bits_at(capsule, start, *tensor.layout(), tensor.dtype, is_writable), tensor.dtype
    except ArgumentError as error:
        raise ArgumentError(f"argument {argument.name!r} {error}") from None
    except (TypeError, ValueError, BufferError, RuntimeError) as error:
        cause = f": {error}" if hasattr(value, "__dlpack__") else ""
        raise ArgumentError(
            f"argument {argument.name!r} must be an array of {argument.dtype} on this device or the host, "
            f"not {type(value).__name__}{cause}"
        ) from None
