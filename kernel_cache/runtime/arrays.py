"""Turning a call's arrays into a kernel's arguments, and refusing those that native code would misread."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kernel_cache.errors import ArgumentError, suggestion
from kernel_cache.pack.signature import Argument, Signature
from kernel_cache.runtime.cpu import ALIGNMENT
from kernel_cache.runtime.scalars import bind_scalars

Array = NDArray[Any]


class ArrayBinder:
    def __init__(self, signature: Signature) -> None:
        self._signature = signature
        self._passed = [argument.name for argument in signature.passed]
        self._names = {argument.name for argument in signature.arguments}
        self._results = signature.outputs + signature.workspaces
        self._dtypes = {each.name: numpy_dtype(each) for each in signature.inputs + self._results}

    def bind(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> tuple[list[int | float], dict[str, Array]]:
        """The kernel's arguments in order, and by name the arrays that they point into."""
        signature = self._signature
        given = self._by_name(args, keywords)
        symbols: dict[str, int] = {}
        arrays: dict[str, Array] = {}
        for argument in signature.inputs:
            arrays[argument.name] = self._checked(argument, given[argument.name], symbols)
        scalars = bind_scalars(signature, given, symbols)
        for argument in self._results:
            name = argument.name
            if given.get(name) is None:
                arrays[name] = _aligned_empty(argument, argument.shape_for(symbols), self._dtypes[name])
            else:
                arrays[name] = self._checked(argument, given[name], symbols)
        values = [
            arrays[each.name].ctypes.data if each.direction else scalars[each.name] for each in signature.arguments
        ]
        return values, arrays

    def _by_name(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
        given = dict(zip(self._passed, args, strict=False))
        if len(args) == len(self._passed) and not keywords:
            return given
        takes = f"takes {len(self._passed)} argument{'s' * (len(self._passed) != 1)} ({', '.join(self._passed)})"
        if len(args) > len(self._passed):
            raise ArgumentError(f"{takes}, not {len(args)}; outputs and sizes are filled in, or passed by name")
        for name in keywords:
            if name not in self._names:
                raise ArgumentError(f"has no argument {name!r}{suggestion(name, self._names)}")
            if name in given:
                raise ArgumentError(f"argument {name!r} is given twice")
        given.update(keywords)
        for name in self._passed:
            if name not in given:
                raise ArgumentError(f"argument {name!r} is missing; the kernel {takes}")
        return given

    def _checked(self, argument: Argument, value: Any, symbols: dict[str, int]) -> Array:
        name = argument.name
        array = value if type(value) is np.ndarray else _view_as_array(argument, value)
        if array.dtype != self._dtypes[name]:
            raise ArgumentError(f"argument {name!r} has dtype {array.dtype}, expected {argument.dtype}")
        if array.ndim != len(argument.shape):
            raise _wrong_shape(argument, array, symbols)
        for size, expected in zip(array.shape, argument.shape, strict=True):
            if size != (symbols.setdefault(expected, size) if isinstance(expected, str) else expected):
                raise _wrong_shape(argument, array, symbols)
        flags = array.flags
        if not flags.c_contiguous:
            raise ArgumentError(f"argument {name!r} is not C-contiguous; pass numpy.ascontiguousarray({name})")
        if not flags.aligned:
            raise ArgumentError(f"argument {name!r} is not aligned for {argument.dtype}; pass a copy")
        if argument.direction != "in" and not flags.writeable:
            raise ArgumentError(f"argument {name!r} is read-only, and the kernel writes to it")
        return array


def numpy_dtype(argument: Argument) -> np.dtype[Any]:
    try:
        return np.dtype(argument.dtype)
    except TypeError:
        raise ArgumentError(
            f"argument {argument.name!r} is {argument.dtype}, which NumPy knows only after 'import ml_dtypes'"
        ) from None


def _view_as_array(argument: Argument, value: Any) -> Array:
    """The same memory as an array. Never a copy, which would lose what the kernel writes."""
    if isinstance(value, np.ndarray):
        return np.asarray(value)
    try:
        return np.from_dlpack(value) if hasattr(value, "__dlpack__") else np.asarray(memoryview(value))
    except (TypeError, ValueError, BufferError, RuntimeError) as error:
        cause = f": {error}" if hasattr(value, "__dlpack__") else ""
        raise ArgumentError(
            f"argument {argument.name!r} must be a host array of {argument.dtype}, not {type(value).__name__}{cause}"
        ) from None


def _wrong_shape(argument: Argument, array: Array, symbols: Mapping[str, int]) -> ArgumentError:
    expected = ", ".join(f"{size}={symbols[str(size)]}" if size in symbols else str(size) for size in argument.shape)
    return ArgumentError(f"argument {argument.name!r} has shape {list(array.shape)}, expected [{expected}]")


def _aligned_empty(argument: Argument, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    try:
        storage = np.empty(prod(shape) * dtype.itemsize + ALIGNMENT, np.uint8)
        return np.ndarray(shape, dtype, storage, -storage.ctypes.data % ALIGNMENT)
    except (ValueError, MemoryError):
        raise ArgumentError(f"argument {argument.name!r} of shape {list(shape)} is too large to allocate") from None
