"""The types of what a kernel takes by value, such as `float4` or `struct{scale: float32, shift: int32}`.

A vector of 2, 3 or 4 has its usual name, such as `float4`, `uchar3` or `half2`. Any vector can also be written as
`float32x8` or `bfloat16x2`, since OpenCL's `int8` and `float16` are dtypes here. Pass a tuple. `in a: float4[n]` is
short for `float32[n, 4]`.

On CUDA and OpenCL, a vector has the size and alignment that the language gives it.
"""

import re
from functools import lru_cache
from typing import NamedTuple

from kernel_cache.errors import ArgumentError, brief
from kernel_cache.pack.dtypes import ITEM_SIZES, SCALAR_DTYPES, describe_unknown
from kernel_cache.pack.enums import Processor

HALF_DTYPES = ("float16", "bfloat16")
MAX_VALUE_BYTES = 4096  # what CUDA passes to a kernel
MAX_NESTING = 8

_NUMBERS = (*SCALAR_DTYPES, *HALF_DTYPES)
_COMPLEX_PARTS = {"complex64": "float32", "complex128": "float64"}
_C_INTEGERS = {"char": "int8", "short": "int16", "int": "int32", "long": "int64", "longlong": "int64"}
_C_ITEMS = {"half": "float16", "float": "float32", "double": "float64", **_C_INTEGERS}
_C_ITEMS |= {f"u{name}": f"u{dtype}" for name, dtype in _C_INTEGERS.items()}
# Each vector's item and length. OpenCL's names for longer ones, such as `int8` and `float16`, are dtypes here.
VECTORS = {f"{name}{count}": (item, count) for name, item in _C_ITEMS.items() for count in (2, 3, 4)}
VECTORS |= {f"{item}x{count}": (item, count) for item in _NUMBERS for count in (2, 3, 4, 8, 16)}


class ValueType(NamedTuple):
    """A `number`; or a `complex`, `vector`, `array` or `struct`, which has `parts`. A struct's have `names`."""

    kind: str
    text: str
    parts: tuple["ValueType", ...] = ()
    names: tuple[str, ...] = ()

    @property
    def number_count(self) -> int:
        return sum(part.number_count for part in self.parts) or 1


class ValueLayout(NamedTuple):
    """A type's size and alignment in bytes, and the offset and dtype of each number in it."""

    size: int
    alignment: int
    numbers: tuple[tuple[int, str], ...]


@lru_cache(maxsize=1024)
def parse_value_type(text: str) -> ValueType:
    tokens = re.findall(r"\w+|\S", text)[::-1]  # so that the next one is popped
    parsed = _take_type(tokens, 0)
    if tokens:
        raise ArgumentError(f"{brief(tokens[-1])} comes after the end of the type")
    if lay_out(parsed, Processor.CPU).size > MAX_VALUE_BYTES:
        raise ArgumentError(f"a value has at most {MAX_VALUE_BYTES:,} bytes")
    return parsed


@lru_cache(maxsize=1024)
def lay_out(value: ValueType, processor: Processor) -> ValueLayout:
    """Lay a type out as C does. Only vectors differ: each language for GPUs aligns them in its own way."""
    if value.kind == "number":
        return ValueLayout(ITEM_SIZES[value.text], ITEM_SIZES[value.text], ((0, value.text),))
    size, alignment, numbers = 0, 1, list[tuple[int, str]]()
    for part in (lay_out(each, processor) for each in value.parts):
        size = _rounded_up(size, part.alignment)
        numbers += [(size + offset, dtype) for offset, dtype in part.numbers]
        size, alignment = size + part.size, max(alignment, part.alignment)
    if value.kind in ("vector", "complex"):
        if processor is Processor.OPENCL:
            alignment *= 4 if len(value.parts) == 3 else len(value.parts)
        elif processor is Processor.CUDA and len(value.parts) != 3:
            alignment = min(size, 16)
    return ValueLayout(_rounded_up(size, alignment), alignment, tuple(numbers))


def _rounded_up(size: int, step: int) -> int:
    return -(-size // step) * step


def _take_type(tokens: list[str], depth: int) -> ValueType:
    word = _take(tokens, r"\w+", "a type")
    if word == "struct":
        return _take_struct(tokens, depth + 1)
    if word in _NUMBERS:
        return ValueType("number", word)
    if word in _COMPLEX_PARTS:
        return ValueType("complex", word, (ValueType("number", _COMPLEX_PARTS[word]),) * 2)
    if word in VECTORS:
        item, count = VECTORS[word]
        return ValueType("vector", word, (ValueType("number", item),) * count)
    if word in ITEM_SIZES:
        raise ArgumentError(f"a scalar cannot be {word}; pass it as a tensor, {word}[]")
    if (long := re.fullmatch(r"([a-z]+)(8|16)", word)) and long[1] in _C_ITEMS:
        raise ArgumentError(f"unknown dtype {word!r}; write a vector of {long[2]} as {_C_ITEMS[long[1]]}x{long[2]}")
    raise ArgumentError(describe_unknown(word))


def _take_struct(tokens: list[str], depth: int) -> ValueType:
    if depth > MAX_NESTING:
        raise ArgumentError(f"structs nest at most {MAX_NESTING} deep")
    _take(tokens, r"\{", "{")
    fields: dict[str, ValueType] = {}
    while not fields or tokens[-1:] != ["}"]:
        if (name := _take(tokens, r"[A-Za-z_][A-Za-z0-9_]*", "a field's name")) in fields:
            raise ArgumentError(f"the field {name!r} is declared twice")
        _take(tokens, ":", ":")
        field = _take_type(tokens, depth)
        if tokens[-1:] == ["["]:
            tokens.pop()
            length = int(_take(tokens, r"[1-9][0-9]{0,8}", "an array's length"))
            _take(tokens, r"\]", "]")
            if length * field.number_count > MAX_VALUE_BYTES:
                raise ArgumentError(f"a value has at most {MAX_VALUE_BYTES:,} bytes")
            field = ValueType("array", f"{field.text}[{length}]", (field,) * length)
        fields[name] = field
        if tokens[-1:] != ["}"]:
            _take(tokens, ",", ", or }")
    tokens.pop()
    text = "struct{" + ", ".join(f"{name}: {field.text}" for name, field in fields.items()) + "}"
    return ValueType("struct", text, tuple(fields.values()), tuple(fields))


def _take(tokens: list[str], pattern: str, expected: str) -> str:
    if not tokens or not re.fullmatch(pattern, tokens[-1]):
        found = brief(tokens[-1]) if tokens else "the end"
        raise ArgumentError(f"expected {expected}, not {found}, as in struct{{scale: float32, shift: int32}}")
    return tokens.pop()
