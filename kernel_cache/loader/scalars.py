"""Checking the scalar arguments of a launch, and encoding them."""

import operator
import struct
from collections.abc import Mapping, Sequence
from math import isnan
from numbers import Real
from typing import Any

from kernel_cache.errors import ArgumentError, brief
from kernel_cache.loader.by_value import CheckedValue, layout_of, numbers_in
from kernel_cache.pack.argument import Argument
from kernel_cache.pack.dtypes import INTEGER_RANGES, ITEM_SIZES, SCALAR_DTYPES
from kernel_cache.pack.enums import Processor
from kernel_cache.pack.signature import Signature, dense_strides
from kernel_cache.pack.value_types import parse_value_type

_BFLOAT16_NAN = 0x7FC0
STRUCT_CODES = {
    **dict(zip(("int8", "int16", "int32", "int64"), "bhiq", strict=True)),
    **dict(zip(("uint8", "uint16", "uint32", "uint64"), "BHIQ", strict=True)),
    **dict(zip(("float16", "float32", "float64", "bool"), "efd?", strict=True)),
}


def bind_scalars(signature: Signature, given: Mapping[str, Any], symbols: dict[str, int]) -> dict[str, Any]:
    """Return the value of each scalar, from `given` or `symbols`, and the bytes of each local memory.

    Sizes that are given are added to `symbols`.
    """
    values: dict[str, Any] = {}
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
    return values | {each.name: each.bytes_for(symbols) for each in signature.locals}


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
        value = offset // item_size
    elif kind == "dim":
        value = shape[axis]
    else:
        value = dense_strides(shape)[axis] if strides is None else strides[axis] // item_size
    return _checked_number(argument.name, argument.dtype, value)


def checked_scalar(argument: Argument, value: Any) -> Any:
    """Return a number, or for an argument that `is_packed`, a CheckedValue."""
    if argument.dtype in SCALAR_DTYPES:
        return _checked_number(argument.name, argument.dtype, value)
    if isinstance(value, CheckedValue):
        return value
    numbers = numbers_in(argument.name, parse_value_type(argument.dtype), value)
    return CheckedValue(_bytes_of(dtype, _checked_number(name, dtype, number)) for name, dtype, number in numbers)


def bfloat16_bits(number: float) -> int:
    """Return the upper half of the number as a float32, rounded to the nearest even."""
    bits: int = struct.unpack("I", struct.pack("f", number))[0]
    return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16


def _bytes_of(dtype: str, number: int | float) -> bytes:
    if dtype != "bfloat16":
        return struct.pack(STRUCT_CODES[dtype], number)
    return struct.pack("H", _BFLOAT16_NAN if isnan(number) else bfloat16_bits(number))


def _checked_number(name: str, dtype: str, value: Any) -> int | float:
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
        struct.pack("<" + STRUCT_CODES.get(dtype, "f"), float(value))
        return float(value)
    except OverflowError:
        raise ArgumentError(f"argument {name!r} does not fit {dtype}") from None


def _kind(value: Any) -> str:
    return "an array" if getattr(value, "ndim", 0) else brief(value)


def argument_formats(signature: Signature | None, count: int, processor: Processor) -> list[str]:
    """Return the `struct` format of each argument as a device takes it. Without a signature, all are addresses."""

    def format_of(argument: Argument) -> str:
        if not argument.is_packed:
            return "Q" if argument.direction or argument.storage == "local" else STRUCT_CODES[argument.dtype]
        layout = layout_of(argument, processor)
        return f"0{STRUCT_CODES[f'uint{8 * min(layout.alignment, 8)}']}{layout.size}s"  # a count of 0 only aligns

    return ["Q"] * count if signature is None else list(map(format_of, signature.arguments))


def slot_format(codes: Sequence[str]) -> str:
    """Return the `struct` format that starts each argument at a multiple of 8 bytes."""
    return "".join(f"{code}0Q" for code in codes)
