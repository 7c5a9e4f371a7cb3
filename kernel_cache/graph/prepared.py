"""A graph that is ready on a device: its kernels are bound to their buffers, so a run looks nothing up."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from kernel_cache.closing import Closing
from kernel_cache.errors import ArgumentError, KernelCacheError, blaming, suggestion
from kernel_cache.forks import ProcessLock
from kernel_cache.graph.memory_plan import Lifetime
from kernel_cache.graph.nodes import Node, Parts, TensorType
from kernel_cache.graph.steps import Choice, GraphSteps
from kernel_cache.loader.device_array import start_of
from kernel_cache.loader.host_arrays import numpy_dtype
from kernel_cache.loader.launch.binder import check_shape
from kernel_cache.loader.memory import Address
from kernel_cache.loader.scalars import bind_scalars
from kernel_cache.pack.pack import KernelPack
from kernel_cache.pack.sizes import evaluate, names_in

_ABSENT = Address(0, 0)


@dataclass(frozen=True, slots=True)
class _Step:
    """A node with its kernel, and the sizes that its inputs gave."""

    node: Node
    choice: Choice
    scalars: dict[str, int | float]
    workspace_sizes: Sequence[int]


class PreparedGraph(Closing):
    """Call it with the inputs, in order or by name. It returns host arrays: one bare, several as a tuple."""

    def __init__(self, graph: Parts, outputs: Sequence[str], steps: GraphSteps, stream: Any) -> None:
        self.context = context = steps.manager.context
        self.inputs, self.outputs = list(graph.inputs), list(outputs)
        self.nodes = steps.drop_unused(graph.nodes, [*outputs, *graph.inputs, *graph.constants])
        self.types = dict(graph.types)
        self._stream = stream
        self._lock = ProcessLock()
        plan = []
        for node in self.nodes:
            with blaming(node, KernelCacheError):
                plan.append(self._infer(node, steps.select_kernel(node, self.types)))
        sizes, lifetimes = self._lifetimes(plan, graph.constants)
        offsets = steps.plan_memory(lifetimes)
        self.memory_size = max(offsets[name] + lifetimes[name].size for name in lifetimes)
        self.tensor_size = sum(sizes.values())
        buffers = context.allocate_continuous(sizes.values(), [offsets[name] for name in sizes])
        self._buffers = dict(zip(sizes, buffers, strict=True))
        self._launches: list[Callable[[], object]] = []
        context.release_with(self, partial(_free, context, buffers))
        try:
            for number, step in enumerate(plan):
                with blaming(step.node, KernelCacheError):
                    self._launches.append(self._bind(number, step, steps))
            for name in graph.constants.keys() & self._buffers.keys():
                context.copy_to_device(self._buffers[name], graph.constants[name], stream)
        except BaseException:
            self.close()
            raise

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        given = dict(zip(self.inputs, args, strict=False))
        if len(args) > len(self.inputs) or given.keys() & keywords.keys() or {*given, *keywords} != set(self.inputs):
            raise ArgumentError(f"the graph takes each of ({', '.join(self.inputs)}) once")
        with self._lock:
            for name, array in (given | keywords).items():
                self.write(name, array)
            self.launch()
            results = tuple(map(self.read, self.outputs))
        return results[0] if len(results) == 1 else results

    def launch(self) -> None:
        """Queue every kernel, on the inputs as they were last written."""
        self._buffer(self.outputs[0])
        for launch in self._launches:
            launch()

    def write(self, name: str, array: Any) -> None:
        """Copy an array on the host or the device to an input."""
        if name not in self.inputs:
            raise ArgumentError(f"the graph has no input {name!r}{suggestion(name, self.inputs)}")
        context, buffer, expected = self.context, self._buffer(name), self.types[name]
        try:
            view = context.view_of(array, context.native_stream(self._stream))
            if view is None:
                is_dlpack_array = hasattr(array, "__dlpack__") and not isinstance(array, np.ndarray)
                array = np.from_dlpack(array) if is_dlpack_array else np.asarray(array)
            dtype, shape = view.dtype if view else str(array.dtype), view.shape if view else array.shape
            if (dtype, shape) != (expected.dtype, expected.shape):
                raise ArgumentError(f"is {dtype}{list(shape)}, expected {expected}")
            if view is None:
                return context.copy_to_device(buffer, np.ascontiguousarray(array), self._stream)
            if not view.is_contiguous:
                raise ArgumentError("is not C-contiguous")
            addr, _alive = start_of(context, view)
        except ArgumentError as error:
            raise ArgumentError(f"the input {name!r} {error}") from None
        context.copy_on_device(buffer, Address(addr, view.nbytes), self._stream)
        return context.sync_stream(self._stream)  # the caller may now drop its array

    def read(self, name: str) -> Any:
        """A host copy of an input or an output, once the queued work is done."""
        buffer = self.address(name)
        array = np.empty(self.types[name].shape, numpy_dtype(self.types[name].dtype))
        self.context.sync_stream(self._stream)
        self.context.copy_into(array, buffer, self._stream)
        return array

    def address(self, name: str) -> Address:
        """Where an input or an output lies. The other tensors share their room."""
        if name not in self.inputs + self.outputs:
            hint = suggestion(name, self.inputs + self.outputs)
            raise ArgumentError(f"the graph has no input or output {name!r}{hint}")
        return self._buffer(name)

    def close(self) -> None:
        with self._lock:
            _free(self.context, list(self._buffers.values()))
            self._buffers, self._launches = {}, []

    def _buffer(self, name: str) -> Address:
        buffer = self._buffers.get(name)
        if buffer is None or buffer.is_freed:
            raise KernelCacheError("the graph, or its device, is closed")
        return buffer

    def _infer(self, node: Node, choice: Choice) -> _Step:
        """Work out the types of the node's outputs."""
        signature, described = choice.signature, choice.operator.outputs if choice.operator else None
        symbols: dict[str, int] = {}
        workspaces = choice.workspace_sizes
        if signature is not None:
            for kind, names, arguments in (
                ("inputs", node.inputs, signature.inputs),
                ("outputs", node.outputs, signature.outputs),
            ):
                if len(names) != len(arguments) or None in names:
                    raise ArgumentError(f"its kernel's {kind} are ({', '.join(each.name for each in arguments)})")
            for name, argument in zip(map(str, node.inputs), signature.inputs, strict=True):
                if self.types[name].dtype != argument.dtype:
                    raise ArgumentError(f"{name} is {self.types[name]}, and its kernel takes '{argument}'")
                check_shape(argument, self.types[name].shape, symbols)
            if any(each.storage == "image" for each in signature.arguments):
                raise ArgumentError("its kernel takes an image, and a graph's tensors are buffers")
            for name in node.scalars.keys() & symbols.keys():
                if node.scalars[name] != symbols[name]:
                    stated = node.scalars[name]
                    raise ArgumentError(f"{name!r} is {stated}, but the inputs' shapes give {symbols[name]}")
            bind_scalars(signature, node.scalars, symbols)
            workspaces = tuple(each.bytes_for(symbols) for each in signature.workspaces)
        for given, taken in zip(node.inputs, choice.operator.inputs if choice.operator else (), strict=False):
            if given is not None and self.types[given].format != taken.format and not taken.is_format_agnostic:
                layout = self.types[given].format
                raise ArgumentError(f"{given} has the format {layout}, and its kernel takes {taken.format}")
        for number, name in enumerate(node.outputs):
            tensor = described[number] if described and number < len(described) else None
            sizes = tensor.shape or () if tensor else ()
            shape: list[Any] = [evaluate(size, symbols) if names_in(size) <= symbols.keys() else size for size in sizes]
            if tensor is None or tensor.shape is None or any(not isinstance(size, int) or size < 0 for size in shape):
                if name not in self.types:
                    example = f"{{{name!r}: (dtype, shape)}}"
                    raise ArgumentError(f"its kernel does not give the type of {name}; pass {example}")
                continue
            source = next(filter(None, node.inputs), None)
            layout = self.types[source].format if tensor.is_format_agnostic and source else str(tensor.format)
            made = TensorType.of(tensor.dtype, shape, layout)
            if str(self.types.setdefault(name, made)) != str(made):
                raise ArgumentError(f"{name} is said to be {self.types[name]}, and its kernel makes {made}")
        workspaces = workspaces if node.workspace_sizes is None else node.workspace_sizes
        if -1 in workspaces:
            raise ArgumentError("its kernel leaves its workspace size to the caller, so pass workspace_sizes")
        if isinstance(choice.kernel, KernelPack):
            workspaces = tuple(choice.kernel.json_info.ascend.with_debug_buffer(workspaces))
        return _Step(node, choice, {**symbols, **node.scalars}, workspaces)

    def _lifetimes(
        self, plan: Sequence[_Step], constants: Mapping[str, object]
    ) -> tuple[dict[Hashable, int], dict[Hashable, Lifetime]]:
        """Inputs and constants live throughout, so that a launch can be repeated."""
        sizes: dict[Hashable, int] = {}
        uses: dict[Hashable, list[int]] = {}
        for number, step in enumerate(plan):
            for name in filter(None, (*step.node.inputs, *step.node.outputs)):
                uses.setdefault(name, []).append(number)
            for place, size in enumerate(step.workspace_sizes):
                sizes[number, place], uses[number, place] = size, [number]
        for name in self.outputs:
            uses.setdefault(name, []).append(len(plan))
        uses |= {name: [-1, len(plan)] for name in (*self.inputs, *(constants.keys() & uses.keys()))}
        sizes |= {name: self.types[name].nbytes for name in uses if isinstance(name, str)}
        aligned = self.context.aligned_size
        return sizes, {name: Lifetime(aligned(size), min(uses[name]), max(uses[name])) for name, size in sizes.items()}

    def _bind(self, number: int, step: _Step, steps: GraphSteps) -> Callable[[], object]:
        node, buffers = step.node, self._buffers
        return steps.create_kernel(node, step.choice).bind_addresses(
            [_ABSENT if name is None else buffers[name] for name in node.inputs],
            [buffers[number, place] for place in range(len(step.workspace_sizes))],
            [buffers[name] for name in node.outputs],
            self._stream,
            scalars=step.scalars,
        )


def _free(context: Any, buffers: list[Address]) -> None:
    for buffer in buffers:
        if not buffer.is_freed:
            context.free(buffer)
