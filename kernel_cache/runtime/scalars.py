"""Checking the scalar arguments of a launch, and encoding them."""

import operator
import struct
from collections.abc import Mapping
from numbers import Real
from typing import Any

from kernel_cache.errors import ArgumentError, brief
from kernel_cache.pack.signature import INTEGER_RANGES, ITEM_SIZES, Argument, Signature, dense_strides

STRUCT_CODES = {
    **dict(zip(("int8", "int16", "int32", "int64"), "bhiq", strict=True)),
    **dict(zip(("uint8", "uint16", "uint32", "uint64"), "BHIQ", strict=True)),
    **dict(zip(("float16", "float32", "float64", "bool"), "efd?", strict=True)),
}


def bind_scalars(signature: Signature, given: Mapping[str, Any], symbols: dict[str, int]) -> dict[str, int | float]:
    """The value of each scalar, from `given` or the sizes in `symbols`. Sizes that are given are added there."""
    values: dict[str, int | float] = {}
    for argument in signature.scalars:
        name = argument.name
        if name not in given and name not in symbols:
            raise ArgumentError(f"argument {name!r} is missing")
        values[name] = value = checked_scalar(argument, given[name] if name in given else symbols[name])
        if name in signature.symbols:
            if value < 0:
                raise ArgumentError(f"argument {name!r} is a size, and cannot be {value}")
            if symbols.setdefault(name, int(value)) != value:
                raise ArgumentError(f"argument {name!r} is {value}, but the inputs' shapes give {symbols[name]}")
    return values


def component_value(
    argument: Argument,
    tensor: Argument,
    shape: tuple[int, ...],
    strides: tuple[int, ...] | None = None,
    offset: int = 0,
) -> int | float:
    """`strides` and `offset` are in bytes. With no strides, the tensor is C-contiguous."""
    assert argument.component is not None
    _, kind, axis = argument.component
    item_size = ITEM_SIZES[tensor.dtype]
    if axis is None:
        return checked_scalar(argument, offset // item_size)
    if kind == "dim":
        return checked_scalar(argument, shape[axis])
    if strides is None:
        return checked_scalar(argument, dense_strides(shape)[axis])
    return checked_scalar(argument, strides[axis] // item_size)


def checked_scalar(argument: Argument, value: Any) -> int | float:
    name, dtype = argument.name, argument.dtype
    if dtype in INTEGER_RANGES:
        try:
            number = operator.index(value)
        except TypeError:
            raise ArgumentError(f"argument {name!r} must be an integer, not {_kind(value)}") from None
        if number not in INTEGER_RANGES[dtype]:
            raise ArgumentError(f"argument {name!r} is {brief(number)}, which does not fit {dtype}")
        return number
    if dtype == "bool":
        if getattr(value, "ndim", 0) or value not in (0, 1):
            raise ArgumentError(f"argument {name!r} must be True or False, not {_kind(value)}")
        return bool(value)
    if type(value) is not float and not isinstance(value, Real):
        raise ArgumentError(f"argument {name!r} must be a number, not {_kind(value)}")
    try:
        struct.pack("<f" if dtype == "float32" else "<d", float(value))
        return float(value)
    except OverflowError:
        raise ArgumentError(f"argument {name!r} does not fit {dtype}") from None


def _kind(value: Any) -> str:
    return "an array" if getattr(value, "ndim", 0) else brief(value)


def argument_formats(signature: Signature | None, count: int) -> list[str]:
    """The `struct` code of each argument as a device takes it. Without a signature, all are addresses."""
    if signature is None:
        return ["Q"] * count
    return ["Q" if each.direction else STRUCT_CODES[each.dtype] for each in signature.arguments]
