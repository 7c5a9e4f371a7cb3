"""Structs, vectors, complex numbers and halves: from a caller's value to the bytes that a kernel takes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from numbers import Complex
from typing import Any

from kernel_cache.errors import ArgumentError, brief
from kernel_cache.pack.argument import Argument
from kernel_cache.pack.enums import Processor
from kernel_cache.pack.signature import Signature
from kernel_cache.pack.value_types import ValueLayout, ValueType, lay_out, parse_value_type


class CheckedValue(tuple[bytes, ...]):
    """The bytes of each number in a value. Where they lie depends on the device."""


def layout_of(argument: Argument, processor: Processor) -> ValueLayout:
    return lay_out(parse_value_type(argument.dtype), processor)


def numbers_in(name: str, expected: ValueType, value: Any) -> Iterator[tuple[str, str, Any]]:
    """Yield the name, the dtype and the value of each number, in order."""
    if getattr(getattr(value, "dtype", None), "names", None) and value.ndim == 0:  # a NumPy record
        fields = {field: value[field] for field in value.dtype.names}
        # PyOpenCL's vectors are records, and that of three has a fourth field.
        value = fields if expected.names else [each for field, each in fields.items() if field != "padding0"]
    elif hasattr(value, "tolist") and not getattr(getattr(value, "dtype", None), "names", None):
        value = value.tolist()
    if expected.kind == "number":
        yield name, expected.text, value
        return
    names = [f"{name}.{field}" for field in expected.names] or [f"{name}[{at}]" for at in range(len(expected.parts))]
    for each in zip(names, expected.parts, _parts_of(name, expected, value), strict=True):
        yield from numbers_in(*each)


def _parts_of(name: str, expected: ValueType, value: Any) -> Sequence[Any]:
    if expected.kind == "complex":
        if not isinstance(value, Complex):
            raise ArgumentError(f"argument {name!r} must be a number, not {brief(value)}")
        return value.real, value.imag
    if expected.names and hasattr(value, "_fields"):  # a named tuple, whose order may be another
        value = dict(zip(value._fields, value, strict=True))
    if expected.names and isinstance(value, Mapping):
        if value.keys() != set(expected.names):
            raise ArgumentError(f"argument {name!r} has the fields {brief(list(value))}, expected {expected.text}")
        return [value[field] for field in expected.names]
    count = len(expected.parts)
    if isinstance(value, (str, bytes, Mapping)) or not hasattr(value, "__len__") or len(value) != count:
        ways = "a tuple, a mapping or a NumPy record" if expected.names else "a tuple"
        raise ArgumentError(f"argument {name!r} is a {expected.text}: pass {ways} of {count}, not {brief(value)}")
    return list(value)


def encoder(signature: Signature | None, processor: Processor) -> Callable[[Sequence[Any]], Sequence[Any]] | None:
    """Return what turns each CheckedValue among a launch's values into its bytes. Most kernels need none."""
    arguments = enumerate(signature.arguments if signature else ())
    layouts = [(slot, layout_of(each, processor)) for slot, each in arguments if each.is_packed]

    def encode(values: Sequence[Any]) -> Sequence[Any]:
        values = list(values)
        for slot, layout in layouts:
            data = bytearray(layout.size)
            for (offset, _), number in zip(layout.numbers, values[slot], strict=True):
                data[offset : offset + len(number)] = number
            values[slot] = bytes(data)
        return values

    return encode if layouts else None


def encoded(signature: Signature | None, processor: Processor, values: Sequence[Any]) -> list[Any]:
    """Like `encoder`, for values that are encoded once."""
    encode = encoder(signature, processor)
    return list(values if encode is None else encode(values))
