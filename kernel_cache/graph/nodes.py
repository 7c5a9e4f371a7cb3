"""What a graph is made of."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any

from kernel_cache.loader.host_arrays import Array, checked_layout
from kernel_cache.pack.dtypes import ITEM_SIZES
from kernel_cache.pack.operator import format_name
from kernel_cache.pack.pack import KernelPack
from kernel_cache.source.kernel import Kernel


@dataclass(frozen=True, slots=True)
class TensorType:
    """A tensor's dtype, shape and layout in memory."""

    dtype: str
    shape: tuple[int, ...]
    format: str = "ND"

    @classmethod
    def of(cls, dtype: Any, shape: Sequence[int], format: str = "ND") -> "TensorType":
        sizes, known = checked_layout(shape, dtype)
        return cls(known.name, sizes, format_name(format))

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * ITEM_SIZES[self.dtype]

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


@dataclass(frozen=True, slots=True, eq=False)
class Node:
    """One step of a graph. `op` is an operator's name, or the very kernel. An input of None is one left out."""

    op: str | Kernel | KernelPack
    inputs: tuple[str | None, ...]
    outputs: tuple[str, ...]
    scalars: Mapping[str, int | float] = field(default_factory=dict)
    attrs: Mapping[str, Any] = field(default_factory=dict)
    entry: str | int | None = None
    workspace_sizes: tuple[int, ...] | None = None
    options: Mapping[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        call = f"{self.op if isinstance(self.op, str) else self.op.name}({', '.join(map(str, self.inputs))})"
        return f"{', '.join(self.outputs)} = {call}" if self.outputs else call


class Parts:
    """A graph's nodes in order, and its tensors by name."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.inputs: list[str] = []
        self.outputs: list[str] = []
        self.constants: dict[str, Array] = {}
        # Of the inputs and constants, and of those outputs whose kernels do not say.
        self.types: dict[str, TensorType] = {}
