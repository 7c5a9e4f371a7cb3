"""KernelGraph: an ordered list of operator nodes over named tensors."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from kernel_cache.errors import ArgumentError, brief, suggestion
from kernel_cache.graph.nodes import Node, Parts, TensorType
from kernel_cache.graph.prepared import PreparedGraph
from kernel_cache.graph.steps import GraphSteps, Kernels
from kernel_cache.loader.context import DeviceContext
from kernel_cache.loader.dlpack import check_torch_memory
from kernel_cache.manager import KernelManager
from kernel_cache.pack.pack import KernelPack
from kernel_cache.source.kernel import Kernel
from kernel_cache.source.options import items


class KernelGraph(Parts):
    """Each tensor has one source: it is an input, a constant, or the output of one node."""

    def __init__(self) -> None:
        super().__init__()
        self._names: set[str] = set()

    def add_input(self, name: str, dtype: Any, shape: Sequence[int], format: str = "ND") -> str:
        self._define({name: TensorType.of(dtype, shape, format)})
        self.inputs.append(name)
        return name

    def add_constant(self, name: str, array: Any, format: str = "ND") -> str:
        """A host array that is copied to the device once, as it is when the graph is prepared."""
        try:
            check_torch_memory(array)
        except ArgumentError as error:
            raise ArgumentError(f"the constant {name!r} {error}") from None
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
        """Add a step, and return its output's name, or a tuple of several.

        A mapping as `outputs` gives each one's dtype, shape and perhaps format.
        `attrs` choose among the operator's kernels; `options` are launch options.
        """
        if not isinstance(op, (str, Kernel, KernelPack)):
            raise ArgumentError(f"a node's op is a name, a Kernel or a KernelPack, not {type(op).__name__}")
        if "stream" in options:
            raise ArgumentError("a graph runs on one stream, which prepare() takes")
        read = (inputs,) if isinstance(inputs, str) else tuple(items(inputs, "inputs"))
        names = [outputs] if isinstance(outputs, str) else outputs
        written = tuple(names if isinstance(names, Mapping) else items(names, "outputs"))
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
        device: KernelManager | DeviceContext | str = "cpu",
        kernels: Kernels = (),
        *,
        soc: str | None = None,
        stream: Any = None,
        steps: type[GraphSteps] | None = None,
    ) -> PreparedGraph:
        """Return the graph ready to launch on a device. Operators that are named are selected from `kernels`."""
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
