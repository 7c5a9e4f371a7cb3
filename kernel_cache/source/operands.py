"""A kernel's operands. A line of `args` is the short way to write a tensor or a scalar."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from math import isfinite, prod
from typing import Any

from kernel_cache.errors import ArgumentError, brief
from kernel_cache.pack.argument import Argument, parse_argument
from kernel_cache.pack.dtypes import INTEGER_RANGES, SCALAR_DTYPES
from kernel_cache.pack.signature import dtype_name
from kernel_cache.source.options import IDENTIFIER

MAX_TILE_VALUES = 1024


@dataclass(frozen=True, slots=True, init=False)
class TensorOperand(Argument):
    """`direction` is `in`, `out`, `inout` or `work`; `storage` is `buffer`, or on OpenCL `image`."""

    def __init__(
        self, name: str, dtype: Any, shape: Iterable[int | str], direction: str = "in", storage: str = "buffer"
    ) -> None:
        if storage not in ("buffer", "image"):
            raise ArgumentError(f"{_named(name)}: storage is 'buffer' or 'image', not {brief(storage)}")
        sizes = ", ".join(map(str, _shape(name, shape)))
        ending = " image" if storage == "image" else ""
        parsed = parse_argument(f"{direction} {_named(name)}: {dtype_name(dtype)}[{sizes}]{ending}")
        Argument.__init__(self, name, parsed.direction, parsed.dtype, parsed.shape, storage)


@dataclass(frozen=True, slots=True, init=False)
class ScalarOperand(Argument):
    """A number that the caller passes, unless it is named like a size of an input."""

    def __init__(self, name: str, dtype: Any) -> None:
        spelt = dtype if str(dtype).startswith("struct") else dtype_name(dtype)  # the names of fields keep their case
        Argument.__init__(self, name, None, parse_argument(f"{_named(name)}: {spelt}").dtype)


@dataclass(frozen=True, slots=True, init=False)
class TileOperand:
    """A small array that is each work-item's own. It starts at zero; with `values`, it is a constant."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    values: tuple[int | float, ...] | None

    def __init__(self, name: str, dtype: Any, shape: Iterable[int] = (), values: Any = None) -> None:
        sizes, kind = _shape(name, shape), dtype_name(dtype)
        if kind not in SCALAR_DTYPES:
            raise ArgumentError(f"{_named(name)}: a tile's dtype is one of {', '.join(SCALAR_DTYPES)}")
        if not all(hasattr(size, "__index__") and size > 0 for size in sizes) or prod(sizes) > MAX_TILE_VALUES:
            raise ArgumentError(f"{_named(name)}: a tile's shape is numbers, for 1 to {MAX_TILE_VALUES:,} values")
        numbers = None if values is None else tuple(_number(name, kind, each) for each in _flat(values))
        if numbers is not None and len(numbers) != prod(sizes):
            raise ArgumentError(f"{name}: has {len(numbers)} values for a shape of {list(sizes)}")
        for field, value in zip(self.__slots__, (_named(name), kind, tuple(map(int, sizes)), numbers), strict=True):
            object.__setattr__(self, field, value)


Operand = TensorOperand | ScalarOperand | TileOperand


@dataclass(frozen=True, slots=True)
class KernelArgument:
    """One parameter of the kernel's function.

    `kind` is a tensor's storage (`buffer` or `image`), one of its components (`offset`, `stride` or `dim`, with its
    `axis`), `scalar` or `local`. `id` numbers the tensors from 0, in the order of their registration.
    """

    name: str
    kind: str
    operand: str
    id: int | None = None
    axis: int | None = None


def operand_of(argument: Argument) -> TensorOperand | ScalarOperand:
    if argument.storage == "local":
        raise ArgumentError(f"'{argument}': local memory is no operand; a body can use a TileOperand")
    if argument.direction is None:
        return ScalarOperand(argument.name, argument.dtype)
    return TensorOperand(argument.name, argument.dtype, argument.shape, argument.direction, argument.storage)


def kernel_arguments(arguments: Iterable[Argument]) -> list[KernelArgument]:
    arguments = list(arguments)
    ids = {each.name: number for number, each in enumerate(each for each in arguments if each.direction)}
    return [
        KernelArgument(each.name, part.kind, part.tensor, ids[part.tensor], part.axis)
        if (part := each.component)
        else KernelArgument(each.name, _kind_of(each), each.name, ids.get(each.name))
        for each in arguments
    ]


def _kind_of(argument: Argument) -> str:
    return argument.storage if argument.direction or argument.storage == "local" else "scalar"


def _named(name: object) -> str:
    if not isinstance(name, str) or not IDENTIFIER.fullmatch(name):
        raise ArgumentError(f"{brief(name)} is not an operand's name: that is a C identifier")
    return name


def _shape(name: str, shape: object) -> tuple[Any, ...]:
    sizes = None if isinstance(shape, (str, bytes)) or not isinstance(shape, Iterable) else tuple(shape)
    if sizes is None or not all(hasattr(size, "__index__") or re.fullmatch(r"[^][,]+", str(size)) for size in sizes):
        raise ArgumentError(f"{_named(name)}: a shape is a list of numbers and symbols, not {brief(shape)}")
    return sizes


def _flat(values: Any) -> list[Any]:
    values = values.tolist() if hasattr(values, "tolist") else values
    return [item for each in values for item in _flat(each)] if isinstance(values, (list, tuple)) else [values]


def _number(name: str, dtype: str, value: Any) -> int | float:
    if dtype.startswith("float"):
        if (
            isinstance(value, (int, float))
            and abs(value) < (3.5e38 if dtype == "float32" else 1e308)
            and isfinite(value)
        ):
            return float(value)
    elif isinstance(value, int) and int(value) in INTEGER_RANGES.get(dtype, range(2)):
        return int(value)
    raise ArgumentError(f"{name}: {brief(value)} is not a finite {dtype}")
