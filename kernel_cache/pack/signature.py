"""A kernel's `args`: what each parameter of its function is, in order."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from math import prod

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
_ARGUMENT = rf"(?:(\w+)\s+)?({_IDENTIFIER})\s*:\s*(\w+)\s*(?:\[([^\[\]]*)\])?"
_C_DTYPES = {"float": "float32", "double": "float64", "half": "float16", "int": "int32", "size_t": "uint64"}
_DIRECTIONS = ("in", "out", "inout", "work")


@dataclass(frozen=True, slots=True)
class Argument:
    """A tensor, whose direction is `in`, `out`, `inout` or `work`; or a scalar, whose direction is None."""

    name: str
    direction: str | None
    dtype: str
    shape: tuple[int | str, ...] = ()

    def __str__(self) -> str:
        if self.direction is None:
            return f"{self.name}: {self.dtype}"
        return f"{self.direction} {self.name}: {self.dtype}[{', '.join(map(str, self.shape))}]"

    def shape_for(self, symbols: Mapping[str, int]) -> tuple[int, ...]:
        return tuple([symbols[size] if isinstance(size, str) else size for size in self.shape])

    def bytes_for(self, symbols: Mapping[str, int]) -> int:
        return prod(self.shape_for(symbols)) * ITEM_SIZES[self.dtype]


class Signature:
    """Arguments that are known to fit together, sorted into the groups that a launch needs."""

    def __init__(self, args: Iterable[str]) -> None:
        if isinstance(args, (str, bytes, Mapping)) or not isinstance(args, Iterable):
            raise ArgumentError(f"args must be a list such as ['in a: float32[n]'], not {brief(args)}")
        self.arguments = tuple(map(_parse_argument, args))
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
        return tuple(argument for argument in self.arguments if argument.direction in directions)

    def _check(self) -> None:
        if len(self.arguments) > MAX_ARGUMENTS:
            raise ArgumentError(f"args has {len(self.arguments)} items, past the limit of {MAX_ARGUMENTS}")
        names: set[str] = set()
        for argument in self.arguments:
            if argument.name in names:
                raise ArgumentError(f"args: {argument.name!r} is declared twice")
            names.add(argument.name)
            if argument.name in self.symbols and (argument.direction or argument.dtype not in INTEGER_RANGES):
                raise ArgumentError(f"args: '{argument}' is used as a size, so it must be an integer scalar")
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


def _parse_argument(text: object) -> Argument:
    def refuse(cause: str) -> ArgumentError:
        return ArgumentError(f"args: {brief(text)}: {cause}")

    match = re.fullmatch(_ARGUMENT, text.strip()) if isinstance(text, str) and len(text) < 4096 else None
    if match is None:
        raise refuse("write a tensor as 'in a: float32[n]' and a scalar as 'n: int64'")
    direction, name, dtype, sizes = match.groups()
    if dtype not in ITEM_SIZES:
        hint = f"; write {_C_DTYPES[dtype]}" if dtype in _C_DTYPES else suggestion(dtype, ITEM_SIZES)
        raise refuse(f"unknown dtype {dtype!r}{hint}")
    if sizes is None:
        if direction is not None:
            raise refuse("a tensor needs a shape, such as [n]; a scalar takes no direction")
        if dtype not in SCALAR_DTYPES:
            raise refuse(f"a scalar cannot be {dtype}; pass it as a tensor, 'in {name}: {dtype}[]'")
        return Argument(name, None, dtype)
    if direction not in _DIRECTIONS:
        raise refuse("a tensor starts with in, out, inout or work")
    shape: list[int | str] = []
    for size in map(str.strip, sizes.split(",") if sizes.strip() else ()):
        if not re.fullmatch(rf"[0-9]{{1,18}}|{_IDENTIFIER}", size):
            raise refuse(f"a size is a whole number or a symbol, not {size!r}")
        shape.append(int(size) if size.isdigit() else size)
    if len(shape) > MAX_RANK:
        raise refuse(f"a tensor has at most {MAX_RANK} dimensions")
    return Argument(name, direction, dtype, tuple(shape))
