"""A kernel's `args`: what each parameter of its function is, in order."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

from kernel_cache.errors import ArgumentError, brief, suggestion

INTEGER_RANGES = {
    **{f"int{bits}": range(-(1 << bits - 1), 1 << bits - 1) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": range(1 << bits) for bits in (8, 16, 32, 64)},
}
SCALAR_DTYPES = (*INTEGER_RANGES, "bool", "float32", "float64")
ITEM_SIZES = {
    "bool": 1,
    **{f"{kind}{bits}": bits // 8 for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{f"float{bits}": bits // 8 for bits in (16, 32, 64)},
    "bfloat16": 2,
    "complex64": 8,
    "complex128": 16,
}
MAX_ARGUMENTS = 512
MAX_RANK = 32

_IDENTIFIER = r"[A-Za-z_][A-Za-z0-9_]*"
_ARGUMENT = rf"(?:(\w+)\s+)?({_IDENTIFIER})\s*:\s*(\w+)\s*(?:\[([^\[\]]*)\])?(\s+image)?(?:\s*=\s*(\w+)\.(\w+))?"
_IMAGE_DTYPES = ("float32", "float16", "int32", "uint32")
_C_DTYPES = {"float": "float32", "double": "float64", "half": "float16", "int": "int32", "size_t": "uint64"}
_OTHER_DTYPES = _C_DTYPES | {"fp16": "float16", "fp32": "float32", "bf16": "bfloat16", "bool_": "bool"}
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
    """A tensor, whose direction is `in`, `out`, `inout` or `work`; or a scalar, whose direction is None."""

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
        if self.direction is None:
            return f"{self.name}: {self.dtype}" + (f" = {self.component}" if self.component else "")
        sizes = ", ".join(map(str, self.shape))
        return f"{self.direction} {self.name}: {self.dtype}[{sizes}]{' image' * (self.storage == 'image')}"

    def takes_layout(self, shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
        """Whether the kernel finds every item: each stride that it is not told must be as in C order."""
        step = item_size = ITEM_SIZES[self.dtype]
        for axis in reversed(range(len(shape))):
            if shape[axis] > 1 and (strides[axis] % item_size if axis in self.free_axes else strides[axis] != step):
                return 0 in shape
            step *= shape[axis]
        return True

    def shape_for(self, symbols: Mapping[str, int]) -> tuple[int, ...]:
        return tuple([symbols[size] if isinstance(size, str) else size for size in self.shape])

    def bytes_for(self, symbols: Mapping[str, int]) -> int:
        return prod(self.shape_for(symbols)) * ITEM_SIZES[self.dtype]


class Signature:
    """Arguments that are known to fit together, sorted into the groups that a launch needs."""

    def __init__(self, args: Iterable[str]) -> None:
        if isinstance(args, (str, bytes, Mapping)) or not isinstance(args, Iterable):
            raise ArgumentError(f"args must be a list such as ['in a: float32[n]'], not {brief(args)}")
        parsed = [parse_argument(str(each) if isinstance(each, Argument) else each) for each in args]
        self.arguments = (
            tuple(_told(each, parsed) for each in parsed) if any(each.component for each in parsed) else tuple(parsed)
        )
        self.components = tuple(each for each in self.arguments if each.component)
        self.inputs = self._having("in", "inout")
        self.outputs = self._having("out")
        self.workspaces = self._having("work")
        self.scalars = self._having(None)
        self.symbols = _symbols_of(self.arguments)
        self.input_symbols = _symbols_of(self.inputs)
        # What a caller passes: the inputs, and each scalar that their shapes do not give.
        self.passed = tuple(
            argument for argument in self._having("in", "inout", None) if argument.name not in self.input_symbols
        )
        self._texts = tuple(map(str, self.arguments))
        self._check()

    @property
    def texts(self) -> list[str]:
        """The arguments in their one canonical spelling."""
        return list(self._texts)

    def _having(self, *directions: str | None) -> tuple[Argument, ...]:
        return tuple(
            argument for argument in self.arguments if argument.direction in directions and not argument.component
        )

    def _check(self) -> None:
        if len(self.arguments) > MAX_ARGUMENTS:
            raise ArgumentError(f"args has {len(self.arguments)} items, past the limit of {MAX_ARGUMENTS}")
        names: set[str] = set()
        for argument in self.arguments:
            if argument.name in names:
                raise ArgumentError(f"args: {argument.name!r} is declared twice")
            names.add(argument.name)
            if argument.name in self.symbols and (
                argument.direction or argument.component or argument.dtype not in INTEGER_RANGES
            ):
                raise ArgumentError(f"args: '{argument}' is used as a size, so it must be an integer scalar")
        for argument in self.components:
            assert argument.component is not None
            tensor, kind, axis = argument.component
            owner = next((each for each in self.arguments if each.name == tensor and each.direction), None)
            if (
                owner is None
                or (axis or 0) >= len(owner.shape) + (axis is None)
                or (owner.storage, kind) in (("image", "offset"), ("image", "stride"))
            ):
                raise ArgumentError(f"args: '{argument}' is not a component that a tensor of the kernel has")
        if unknown := sorted(self.symbols - self.input_symbols - names):
            raise ArgumentError(
                f"args: nothing gives the size {unknown[0]!r}; "
                f"use it in an input's shape, or add a scalar such as '{unknown[0]}: int64'"
            )


def parse_signature(args: Iterable[str]) -> Signature:
    """Like `Signature(args)`, but shared: a manifest or a linked library has many kernels and few signatures."""
    if isinstance(args, (list, tuple)) and all(type(text) is str for text in args):
        return _shared_signature(tuple(args))
    return Signature(args)


_shared_signature = lru_cache(maxsize=1024)(Signature)


def _symbols_of(arguments: Iterable[Argument]) -> frozenset[str]:
    return frozenset(size for argument in arguments for size in argument.shape if isinstance(size, str))


def dense_strides(shape: tuple[int, ...]) -> list[int]:
    """In items, of a C-contiguous tensor."""
    return [prod(shape[axis + 1 :]) for axis in range(len(shape))]


def dtype_name(dtype: Any) -> str:
    """Our name for a dtype as NumPy, PyTorch, C or an Ascend compiler gives it."""
    name = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.").lower()
    return _OTHER_DTYPES.get(name, name)


def _told(argument: Argument, arguments: Iterable[Argument]) -> Argument:
    parts = [each.component for each in arguments if each.component and each.component.tensor == argument.name]
    axes = tuple(part.axis or 0 for part in parts if part.kind == "stride")
    return replace(argument, free_axes=axes, has_offset=any(part.kind == "offset" for part in parts))


def parse_argument(text: object) -> Argument:
    def refuse(cause: str) -> ArgumentError:
        return ArgumentError(f"args: {brief(text)}: {cause}")

    match = re.fullmatch(_ARGUMENT, text.strip()) if isinstance(text, str) and len(text) < 4096 else None
    if match is None:
        raise refuse("write a tensor as 'in a: float32[n]' and a scalar as 'n: int64'")
    direction, name, dtype, sizes, image, owner, part = match.groups()
    if (owner and sizes is not None) or (image and sizes is None):
        raise refuse("only a tensor can be an image, and only a scalar a component")
    if dtype not in ITEM_SIZES:
        hint = f"; write {_C_DTYPES[dtype]}" if dtype in _C_DTYPES else suggestion(dtype, ITEM_SIZES)
        raise refuse(f"unknown dtype {dtype!r}{hint}")
    if sizes is None:
        if direction is not None:
            raise refuse("a tensor needs a shape, such as [n]; a scalar takes no direction")
        if dtype not in SCALAR_DTYPES:
            raise refuse(f"a scalar cannot be {dtype}; pass it as a tensor, 'in {name}: {dtype}[]'")
        if owner is None:
            return Argument(name, None, dtype)
        found = re.fullmatch(r"offset|(stride|dim)([0-9]{1,2})", part)
        if found is None or dtype not in ("int32", "int64"):
            raise refuse("a component is an int32 or int64, and one of offset, stride0, dim0 and so on")
        return Argument(
            name, None, dtype, component=Component(owner, found[1] or "offset", int(found[2]) if found[2] else None)
        )
    if direction not in _DIRECTIONS:
        raise refuse("a tensor starts with in, out, inout or work")
    shape: list[int | str] = []
    for size in map(str.strip, sizes.split(",") if sizes.strip() else ()):
        if not size.isascii() or not (size.isidentifier() or (size.isdigit() and len(size) <= 18)):
            raise refuse(f"a size is a whole number or a symbol, not {size!r}")
        shape.append(int(size) if size.isdigit() else size)
    if len(shape) > MAX_RANK:
        raise refuse(f"a tensor has at most {MAX_RANK} dimensions")
    if image and not (
        direction in ("in", "out") and dtype in _IMAGE_DTYPES and len(shape) > 1 and shape[2:] in ([], [4])
    ):
        raise refuse(
            f"an image is 'in' or 'out', of {', '.join(_IMAGE_DTYPES)}, and [height, width] or [height, width, 4]"
        )
    return Argument(name, direction, dtype, tuple(shape), "image" if image else "buffer")
