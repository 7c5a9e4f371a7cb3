"""A kernel's `args`: what each parameter of its function is, in order."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import lru_cache
from math import prod
from typing import Any

from kernel_cache.errors import ArgumentError, brief
from kernel_cache.pack.argument import Argument, parse_argument
from kernel_cache.pack.dtypes import C_DTYPES, INTEGER_RANGES
from kernel_cache.pack.sizes import name_given_by, names_in

MAX_ARGUMENTS = 512

_OTHER_DTYPES = C_DTYPES | {"fp16": "float16", "fp32": "float32", "bf16": "bfloat16", "bool_": "bool"}


class Signature:
    """Arguments that are known to fit together, sorted into the groups that a launch needs."""

    def __init__(self, args: Iterable[str]) -> None:
        if isinstance(args, (str, bytes, Mapping)) or not isinstance(args, Iterable):
            raise ArgumentError(f"args must be a list such as ['in a: float32[n]'], not {brief(args)}")
        parsed = [parse_argument(str(each) if isinstance(each, Argument) else each) for each in args]
        has_components = any(each.component for each in parsed)
        self.arguments = tuple(_told(each, parsed) for each in parsed) if has_components else tuple(parsed)
        self.components = tuple(each for each in self.arguments if each.component)
        self.inputs = self._having("in", "inout")
        self.outputs = self._having("out")
        self.workspaces = self._having("work")
        self.scalars = self._having(None)
        self.locals = tuple(each for each in self.arguments if each.storage == "local")
        self.symbols = frozenset(name for each in self.arguments for size in each.shape for name in names_in(size))
        self.input_symbols = frozenset(
            name for each in self.inputs for size in each.shape if (name := name_given_by(size))
        )
        # What a caller passes: the inputs, and each scalar that their shapes do not give.
        self.passed = tuple(each for each in self._having("in", "inout", None) if each.name not in self.input_symbols)
        self._texts = tuple(map(str, self.arguments))
        self._check()

    @property
    def texts(self) -> list[str]:
        """The arguments in their one canonical spelling."""
        return list(self._texts)

    def _having(self, *directions: str | None) -> tuple[Argument, ...]:
        chosen = (each for each in self.arguments if each.direction in directions)
        return tuple(each for each in chosen if not each.component and each.storage != "local")

    def _check(self) -> None:
        if len(self.arguments) > MAX_ARGUMENTS:
            raise ArgumentError(f"args has {len(self.arguments)} items, past the limit of {MAX_ARGUMENTS}")
        names: set[str] = set()
        for argument in self.arguments:
            if argument.name in names:
                raise ArgumentError(f"args: {argument.name!r} is declared twice")
            names.add(argument.name)
            if argument.name in self.symbols and (argument not in self.scalars or argument.dtype not in INTEGER_RANGES):
                raise ArgumentError(f"args: '{argument}' is used as a size, so it must be an integer scalar")
        for argument in self.components:
            assert argument.component is not None
            tensor, kind, axis = argument.component
            owner = next((each for each in self.arguments if each.name == tensor and each.direction), None)
            if (
                owner is None
                or (axis is not None and axis >= len(owner.shape))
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
