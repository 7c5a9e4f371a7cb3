"""KernelGraph: an ordered list of operator nodes over named tensors."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np

from kernel_cache.errors import ArgumentError, brief, suggestion
from kernel_cache.pack.operator import format_name
from kernel_cache.pack.pack import KernelPack
from kernel_cache.pack.signature import ITEM_SIZES
from kernel_cache.runtime.host_arrays import Array, checked_layout
from kernel_cache.source.kernel import Kernel
from kernel_cache.source.options import items
from kernel_cache.store.meta import KernelMeta

if TYPE_CHECKING:
    from kernel_cache.graph.prepared import PreparedGraph
    from kernel_cache.graph.steps import GraphSteps
    from kernel_cache.manager import KernelManager
    from kernel_cache.runtime.context import DeviceContext

Kernels = KernelMeta | Iterable[Kernel | KernelPack]


@dataclass(frozen=True, slots=True)
class TensorType:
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
    """`op` is an operator's name, or the very kernel. An input of None is an optional one that is left out."""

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


class KernelGraph:
    """Each tensor has one source: it is an input, a constant, or the output of one node."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.inputs: list[str] = []
        self.outputs: list[str] = []
        self.constants: dict[str, Array] = {}
        # Of the inputs and constants, and of those outputs whose kernels do not say.
        self.types: dict[str, TensorType] = {}
        self._names: set[str] = set()

    def add_input(self, name: str, dtype: Any, shape: Sequence[int], format: str = "ND") -> str:
        self._define({name: TensorType.of(dtype, shape, format)})
        self.inputs.append(name)
        return name

    def add_constant(self, name: str, array: Any, format: str = "ND") -> str:
        """A host array that is copied to the device once, as it is when the graph is prepared."""
        array = np.asarray(array)
        self._define({name: TensorType.of(array.dtype, array.shape, format)})
        self.constants[name] = array
        return name

    def add_node(
        self,
        op: str | Kernel | KernelPack,
        inputs: Iterable[str | None] | str,
        outputs: Iterable[str] | str | Mapping[str, Sequence[Any]] = (),
        *,
        scalars: Mapping[str, int | float] | None = None,
        attrs: Mapping[str, Any] | None = None,
        entry: str | int | None = None,
        workspace_sizes: Iterable[int] | None = None,
        **options: Any,
    ) -> Any:
        """Returns the outputs' names, one bare. A mapping gives each output's dtype, shape and perhaps format.

        `attrs` choose among the operator's kernels; `options` are launch options.
        """
        if not isinstance(op, (str, Kernel, KernelPack)):
            raise ArgumentError(f"a node's op is a name, a Kernel or a KernelPack, not {type(op).__name__}")
        if "stream" in options:
            raise ArgumentError("a graph runs on one stream, which prepare() takes")
        read = (inputs,) if isinstance(inputs, str) else tuple(items(inputs, "inputs"))
        written = (
            (outputs,)
            if isinstance(outputs, str)
            else tuple(outputs if isinstance(outputs, Mapping) else items(outputs, "outputs"))
        )
        self._require(name for name in read if name is not None)
        if len(set(written)) < len(written):
            raise ArgumentError(f"a node's outputs must differ, and {list(written)} do not")
        stated = outputs if isinstance(outputs, Mapping) else {}
        for name, described in stated.items():
            if not isinstance(described, (tuple, list)) or len(described) not in (2, 3):
                raise ArgumentError(f"outputs: {brief(name)} is {brief(described)}, not (dtype, shape)")
        sizes = None if workspace_sizes is None else tuple(items(workspace_sizes, "workspace_sizes"))
        self._define({name: TensorType.of(*stated[name]) if name in stated else None for name in written})
        self.nodes.append(Node(op, read, written, dict(scalars or {}), dict(attrs or {}), entry, sizes, options))
        return written[0] if len(written) == 1 else written

    def set_outputs(self, *names: str) -> None:
        """What a run returns. By default, the outputs of the last node."""
        self._require(names)
        self.outputs = list(names)

    def prepare(
        self,
        device: "KernelManager | DeviceContext | str" = "cpu",
        kernels: Kernels = (),
        *,
        soc: str | None = None,
        stream: Any = None,
        steps: "type[GraphSteps] | None" = None,
    ) -> "PreparedGraph":
        """Ready to launch. Operators that are named are selected from `kernels`."""
        from kernel_cache.graph.prepared import PreparedGraph
        from kernel_cache.graph.steps import GraphSteps
        from kernel_cache.manager import KernelManager

        manager = device if isinstance(device, KernelManager) else KernelManager(device)
        outputs = self.outputs or [name for node in self.nodes[-1:] for name in node.outputs]
        if not outputs:
            raise ArgumentError("the graph has no outputs; add a node, or call set_outputs()")
        chosen = steps or manager.context.graph_steps or GraphSteps
        return PreparedGraph(self, outputs, chosen(manager, kernels, soc), stream)

    def _define(self, types: Mapping[Any, TensorType | None]) -> None:
        for name in types:
            if not isinstance(name, str) or not name:
                raise ArgumentError(f"{brief(name)} is not a tensor's name")
            if name in self._names:
                raise ArgumentError(f"the tensor {name!r} has a source already")
        self._names.update(types)
        self.types |= {name: known for name, known in types.items() if known is not None}

    def _require(self, names: Iterable[object]) -> None:
        for name in names:
            if not isinstance(name, str) or name not in self._names:
                hint = suggestion(str(name), self._names) or "; add it, or the node that makes it, first"
                raise ArgumentError(f"the graph has no tensor {brief(name)}{hint}")
