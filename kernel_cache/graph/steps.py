"""The four steps that prepare a graph. A device overrides any of them in a subclass, named in its `graph_steps`."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from kernel_cache.errors import ArgumentError
from kernel_cache.forks import cached_property
from kernel_cache.graph.memory_plan import Lifetime, plan_offsets
from kernel_cache.graph.nodes import Node, TensorType
from kernel_cache.loader.launch.kernel_mod import KernelMod
from kernel_cache.manager import KernelManager
from kernel_cache.pack.operator import Operator, from_args
from kernel_cache.pack.pack import KernelPack
from kernel_cache.pack.signature import Signature, parse_signature
from kernel_cache.source.kernel import Kernel
from kernel_cache.source.options import items
from kernel_cache.store.meta import KernelMeta
from kernel_cache.store.trees.selection import Candidate, Criteria, Index, Wanted

Kernels = KernelMeta | Iterable[Kernel | KernelPack]


@dataclass(frozen=True, slots=True)
class Choice:
    """A node's kernel, with what is known of it before it is compiled or loaded."""

    kernel: Kernel | KernelPack
    entry: str | int | None
    signature: Signature | None
    operator: Operator | None
    workspace_sizes: tuple[int, ...] = ()


class GraphSteps:
    """Drops unused nodes, selects each node's kernel, plans the memory, and creates the kernels."""

    def __init__(self, manager: KernelManager, kernels: Kernels, soc: str | None) -> None:
        self.manager = manager
        self.soc = soc
        self._kernels = kernels if isinstance(kernels, KernelMeta) else items(kernels, "kernels")

    def drop_unused(self, nodes: Sequence[Node], lasting: Sequence[str]) -> list[Node]:
        """Return the nodes whose results are used. A tensor that a node updates in place is one of its results.

        `lasting` names the tensors that outlive a run: the outputs, inputs and constants.
        """
        needed, kept = set(lasting), []
        for node in reversed(nodes):
            if needed.intersection([*node.outputs, *self.updated_by(node)]):
                kept.append(node)
                needed.update(filter(None, node.inputs))
        return kept[::-1]

    def select_kernel(self, node: Node, types: Mapping[str, TensorType]) -> Choice:
        """`types` has the node's inputs, and any outputs that were stated."""
        if not isinstance(node.op, str):
            return self._choice(node.op, node.entry)

        def wanted(name: str | None) -> Wanted | None:
            return None if name is None else Wanted(types[name].dtype, types[name].format, types[name].shape)

        outputs = list(map(wanted, node.outputs)) if node.outputs and types.keys() >= set(node.outputs) else None
        context = self.manager.context
        inputs = list(map(wanted, node.inputs))
        query = Criteria(node.op, inputs, outputs, self.soc, node.attrs, processor=context.processor)
        if isinstance(self._kernels, KernelMeta):
            return self._choice(self._kernels.select_by(query), node.entry)
        chosen = self._index.select(query)
        return self._choice(self._by_name[chosen.name], chosen.operator.entry or node.entry)

    def plan_memory(self, buffers: Mapping[Hashable, Lifetime]) -> dict[Hashable, int]:
        """Each buffer's offset in the graph's one allocation."""
        return plan_offsets(buffers)

    def create_kernel(self, node: Node, choice: Choice) -> KernelMod:
        return self.manager.load(choice.kernel, choice.entry).with_options(**node.options)

    def updated_by(self, node: Node) -> set[str | None]:
        """The inputs that the node may change in place. Its kernel is not chosen yet, so any of the operator's."""
        if not isinstance(node.op, str):
            operators = [self._choice(node.op, node.entry).operator]
        else:
            index = self._kernels.index() if isinstance(self._kernels, KernelMeta) else self._index
            operators = [each.operator for each in index.candidates(node.op)]
        if not operators and not node.outputs:  # kept, so that selecting it says what is wrong
            return set(node.inputs)
        tensors = (pair for each in operators if each for pair in zip(node.inputs, each.inputs, strict=False))
        return {name for name, tensor in tensors if tensor.direction == "inout"}

    @cached_property
    def _by_name(self) -> dict[str, Kernel | KernelPack]:
        named = {}
        for number, kernel in enumerate(self._kernels, 1):
            if not isinstance(kernel, (Kernel, KernelPack)):
                kind = type(kernel).__name__
                raise ArgumentError(f"kernels: expected a KernelMeta, or Kernels and KernelPacks, not {kind}")
            named[f"{kernel.name} (number {number})"] = kernel
        return named

    @cached_property
    def _index(self) -> Index:
        candidates = [
            Candidate(name, operator, (kernel if isinstance(kernel, KernelPack) else id(kernel), operator.entry))
            for name, kernel in self._by_name.items()
            for operator in _operators(kernel)
        ]
        return Index(candidates, "kernels")

    def _choice(self, kernel: Kernel | KernelPack, entry: str | int | None) -> Choice:
        operators = [each for each in _operators(kernel) if each.entry is None or entry in (None, each.entry)]
        operator = operators[0] if len(operators) == 1 else None
        sizes: tuple[int, ...]
        if isinstance(kernel, Kernel):
            args, sizes = kernel.for_device(self.manager.context.processor).args, ()
        else:
            point = kernel.json_info.entry(entry)
            args, sizes = kernel.json_info.args if point.args is None else point.args, kernel.json_info.workspaces
        return Choice(kernel, entry, None if args is None else parse_signature(args), operator, sizes)


def _operators(kernel: Kernel | KernelPack) -> list[Operator]:
    if isinstance(kernel, KernelPack):
        return kernel.operators
    if kernel.args is None:
        return []
    operator = from_args(kernel.name, kernel.args, kernel.describe_operator())
    return [replace(operator, processor=kernel.processor, socs=kernel.arch)]
