"""Arrays in the host's memory, and the checks that keep native code from misreading one."""

import operator
from collections.abc import Iterable, Sequence
from contextlib import suppress
from ctypes import addressof, c_char
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kernel_cache.errors import ArgumentError, brief
from kernel_cache.pack.signature import ITEM_SIZES, Argument
from kernel_cache.runtime.host_cpu import ALIGNMENT

Array = NDArray[Any]

# The quickest way to an array's address, five times faster than `array.ctypes.data`. It takes only what is
# writable and C-contiguous.
_start_of = (c_char * 0).from_buffer
_ndarray, _empty, _BYTE = np.ndarray, np.empty, np.dtype(np.uint8)
_DTYPES = {name: np.dtype(name) for name in ITEM_SIZES if name != "bfloat16"}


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
        known = numpy_dtype(dtype) if dtype == "bfloat16" else np.dtype(dtype)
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


class HostArrays:
    """Hands a kernel the host's arrays where they lie."""

    def take(self, argument: Argument, value: Any) -> tuple[Array, int]:
        """The checked array, and its address."""
        array = value if type(value) is _ndarray else _view_as_array(argument, value)
        if array.dtype is not _DTYPES.get(argument.dtype) and array.dtype != numpy_dtype(argument.dtype):
            raise ArgumentError(f"argument {argument.name!r} has dtype {array.dtype}, expected {argument.dtype}")
        flags = array.flags
        if flags.carray and argument.dtype in _DTYPES:
            return array, addressof(_start_of(array))  # type: ignore[arg-type, unused-ignore]
        check_memory(argument, argument.takes_layout(array.shape, array.strides), flags.aligned, flags.writeable)
        return array, array.ctypes.data

    def make(self, argument: Argument, shape: tuple[int, ...]) -> tuple[Array, int]:
        dtype = _DTYPES.get(argument.dtype)
        return aligned_empty(shape, numpy_dtype(argument.dtype) if dtype is None else dtype)


def check_memory(argument: Argument, is_contiguous: bool, is_aligned: bool, is_writable: bool) -> None:
    name = argument.name
    if not is_contiguous:
        wanted = "dense in the axes whose strides its kernel does not use" if argument.free_axes else "C-contiguous"
        raise ArgumentError(f"argument {name!r} is not {wanted}; pass a contiguous copy")
    if not is_aligned:
        raise ArgumentError(f"argument {name!r} is not aligned for {argument.dtype}; pass a copy")
    if argument.direction != "in" and not is_writable:
        raise ArgumentError(f"argument {name!r} is read-only, and the kernel writes to it")


def _view_as_array(argument: Argument, value: Any) -> Array:
    """The same memory as an array. Never a copy, which would lose what the kernel writes."""
    if isinstance(value, np.ndarray):
        return np.asarray(value)
    try:
        return np.from_dlpack(value) if hasattr(value, "__dlpack__") else np.asarray(memoryview(value))
    except (TypeError, ValueError, BufferError, RuntimeError) as error:
        cause = f": {error}" if hasattr(value, "__dlpack__") else ""
        raise ArgumentError(
            f"argument {argument.name!r} must be an array of {argument.dtype} on this device or the host, "
            f"not {type(value).__name__}{cause}"
        ) from None
