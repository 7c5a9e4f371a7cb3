"""One line of a kernel's `args`, such as `in a: float32[n]`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from math import prod
from typing import NamedTuple

from kernel_cache.errors import ArgumentError, blaming, brief
from kernel_cache.pack.dtypes import ITEM_SIZES, SCALAR_DTYPES, describe_unknown
from kernel_cache.pack.sizes import Size, evaluate, names_in, parse_size
from kernel_cache.pack.value_types import VECTORS, parse_value_type

MAX_RANK = 32

_ARGUMENT = (
    r"(?s)(?:(?P<direction>\w+)\s+)?(?P<name>[A-Za-z_][A-Za-z0-9_]*)\s*:\s*(?P<dtype>struct\s*\{.*\}|\w+)"
    r"\s*(?:\[(?P<sizes>[^\[\]]*)\])?(?P<image>\s+image)?(?:\s*=\s*(?P<owner>\w+)\.(?P<part>\w+))?"
)
_IMAGE_DTYPES = ("float32", "float16", "int32", "uint32")
_DIRECTIONS = ("in", "out", "inout", "work")


class Component(NamedTuple):
    """A fact about a tensor that its kernel is told: its `offset` or a `stride`, in items, or a `dim`."""

    tensor: str
    kind: str
    axis: int | None

    def __str__(self) -> str:
        return f"{self.tensor}.{self.kind}{'' if self.axis is None else self.axis}"


@dataclass(frozen=True, slots=True)
class Argument:
    """A tensor, whose direction is `in`, `out`, `inout` or `work`; or a scalar, whose direction is None.

    OpenCL's local memory has no direction either, since a kernel is given only its size. Its storage is `local`.
    """

    name: str
    direction: str | None
    dtype: str
    shape: tuple[int | str, ...] = ()
    storage: str = "buffer"
    component: Component | None = None
    # A Signature sets these: the axes whose strides the kernel is told, and whether it is told the offset.
    free_axes: tuple[int, ...] = field(default=(), compare=False, repr=False)
    has_offset: bool = field(default=False, compare=False, repr=False)

    def __str__(self) -> str:
        sizes = ", ".join(map(str, self.shape))
        if self.storage == "local":
            return f"local {self.name}: {self.dtype}[{sizes}]"
        if self.direction is None:
            return f"{self.name}: {self.dtype}" + (f" = {self.component}" if self.component else "")
        return f"{self.direction} {self.name}: {self.dtype}[{sizes}]{' image' if self.storage == 'image' else ''}"

    @property
    def is_packed(self) -> bool:
        """Whether it is a scalar whose bytes we lay out: a struct, a vector, a complex number or a half."""
        return self.direction is None and self.storage == "buffer" and self.dtype not in SCALAR_DTYPES

    def takes_layout(self, shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
        """Whether the kernel finds every item: each stride that it is not told must be as in C order."""
        step = item_size = ITEM_SIZES[self.dtype]
        for axis in reversed(range(len(shape))):
            if shape[axis] > 1 and (strides[axis] % item_size if axis in self.free_axes else strides[axis] != step):
                return 0 in shape
            step *= shape[axis]
        return True

    def shape_for(self, symbols: Mapping[str, int]) -> tuple[int, ...]:
        shape = tuple([evaluate(size, symbols) for size in self.shape])
        for size, value in zip(self.shape, shape, strict=True):
            if isinstance(value, int) and value < 0:
                raise ArgumentError(f"argument {self.name!r} would have a size of {value}, from {size}")
        return shape

    def bytes_for(self, symbols: Mapping[str, int]) -> int:
        return prod(self.shape_for(symbols)) * ITEM_SIZES[self.dtype]


def parse_argument(text: object) -> Argument:
    with blaming(f"args: {brief(text)}"):
        match = re.fullmatch(_ARGUMENT, text.strip()) if isinstance(text, str) and len(text) < 4096 else None
        if match is None:
            raise ArgumentError("write a tensor as 'in a: float32[n]' and a scalar as 'n: int64'")
        is_scalar = match["sizes"] is None
        if (match["owner"] and not is_scalar) or (match["image"] and is_scalar):
            raise ArgumentError("only a tensor can be an image, and only a scalar a component")
        return _scalar(match) if is_scalar else _tensor(match)


def _scalar(match: re.Match[str]) -> Argument:
    if match["direction"] is not None:
        raise ArgumentError("a tensor needs a shape, such as [n]; a scalar takes no direction")
    name, dtype = match["name"], parse_value_type(match["dtype"]).text
    if match["owner"] is None:
        return Argument(name, None, dtype)
    found = re.fullmatch(r"offset|(stride|dim)([0-9]{1,2})", match["part"])
    if found is None or dtype not in ("int32", "int64"):
        raise ArgumentError("a component is an int32 or int64, and one of offset, stride0, dim0 and so on")
    component = Component(match["owner"], found[1] or "offset", int(found[2]) if found[2] else None)
    return Argument(name, None, dtype, component=component)


def _tensor(match: re.Match[str]) -> Argument:
    direction, name, dtype = match["direction"], match["name"], match["dtype"]
    shape = [_size(text.strip()) for text in match["sizes"].split(",")] if match["sizes"].strip() else []
    if dtype in VECTORS:
        dtype, count = VECTORS[dtype]
        if count == 3:
            raise ArgumentError(f"such a vector holds 3 items in CUDA and 4 in OpenCL, so write {dtype}[…, 3] or 4")
        shape.append(count)
    if dtype.startswith("struct"):
        raise ArgumentError("a tensor cannot hold structs; give their bytes, as in uint8[n, 24]")
    if dtype not in ITEM_SIZES:
        raise ArgumentError(describe_unknown(dtype))
    if len(shape) > MAX_RANK:
        raise ArgumentError(f"a tensor has at most {MAX_RANK} dimensions")
    if match["image"] and not (
        direction in ("in", "out") and dtype in _IMAGE_DTYPES and len(shape) > 1 and shape[2:] in ([], [4])
    ):
        dtypes = ", ".join(_IMAGE_DTYPES)
        raise ArgumentError(f"an image is 'in' or 'out', of {dtypes}, and [height, width] or [height, width, 4]")
    if direction == "local":
        return Argument(name, None, dtype, tuple(shape), "local")
    if direction not in _DIRECTIONS:
        raise ArgumentError("a tensor starts with in, out, inout or work, or for OpenCL's local memory with local")
    return Argument(name, direction, dtype, tuple(shape), "image" if match["image"] else "buffer")


def _size(text: str) -> Size:
    size = parse_size(text)
    if names_in(size):
        return size
    if not 0 <= (number := int(evaluate(size, {}))) < 10**18:
        raise ArgumentError(f"a size is from 0 to 10^18, not {brief(text)}")
    return number
