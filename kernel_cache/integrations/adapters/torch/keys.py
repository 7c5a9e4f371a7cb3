"""What torch's keys for graphs leave out, and which graphs they can stand for at all.

An AOTAutograd entry skips the tracing of Python code, so it is shared only for a graph in which there is nothing to
trace but torch itself. Any other graph is traced on each node, and shared from the FX graph down.

Both `_additions` functions return what to add to torch's key, by name, or raise UncacheableError.

The FX graph's key also holds each custom operator's schema and output types, and for a collective the rank.
"""

import operator
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from hashlib import sha256
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch

from kernel_cache import UncacheableError

from .additions import FOREIGN, OWN_OPERATORS, Additions, operator_name, settings_in
from .state import gpu_model

# The modules whose code runs in each step.
_OF_INDUCTOR = ("torch._inductor",)
_OF_TRACING = ("torch._functorch", "torch._decomp", "torch._refs")
_OF_FUNCTIONS = ("torch", "torch._C._nn", "torch._VF", "torch._tensor", "torch.functional", "torch.nn.functional")
# The getters of torch's switches for its back ends, such as which kernel of attention it may choose.
_BACKEND_SWITCH = r"_get_(cpu_allow|cublas|cudnn|miopen|mkldnn|onednn|nnpack|qengine|float32|\w*sdp)\w*"
_NATIVE_FUNCTIONS = r"torch(\._C(\.\w+)?)?|_operator|math|builtins"
# An operator's kernels for these run with real tensors, and so leave nothing in a graph.
_DEVICE_KERNELS = r"CPU|CUDA|XPU|MPS|MTIA|HPU|PrivateUse1|Meta"
# These notes on a node say where it came from, and differ from run to run.
_NOTES_OF_ORIGIN = ("seq_nr", "creation_timestamp")
# What the additions leave to torch's own keys.
_IN_EACH_KEY = {"gm", "example_inputs", "fx_kwargs", "inductor_config", "system_info", "torch_version"}
_IN_EACH_KEY |= {"cuda_matmul_settings", "deterministic_algorithms_settings", "user_defined_triton_source"}
_IN_AUTOGRADS_KEY = {"aot_config", "autograd_config", "grad_enabled"}


def check_own_key(original: Any, self: Any) -> None:
    """Patch the making of what torch hashes for a key, and raise LookupError if that lacks what we rely on."""
    original()
    missing = _IN_EACH_KEY - vars(self).keys()
    if "AOTAutograd" in type(self).__name__:
        missing |= _IN_AUTOGRADS_KEY - vars(self).keys()
    if missing:
        raise LookupError(f"its key no longer holds {min(missing)}")


def autograd_additions(graph: Any, inputs: Sequence[Any], config: Any, inner_compile: Any) -> dict[str, Any]:
    """Return them for the graph that Dynamo made."""
    _require_plain_graph(graph, inputs)
    if torch._functorch.config.force_autograd_cache:
        raise UncacheableError("its compiler may not be Inductor")
    if getattr(config, "precompile_backend_id", None) is not None:
        raise UncacheableError("torch's key for it holds a name that only this process has")
    for registration in torch.library._impls:
        if _may_change_tracing(*registration.split("/")):
            raise UncacheableError(f"the program has registered {registration}")

    additions = Additions(operators=())
    additions.search("the arguments of compile_fx", [config.decompositions, inner_compile])
    additions.search_modules((*_OF_INDUCTOR, *_OF_TRACING), _OF_FUNCTIONS)
    tracing = {
        "decompositions": _names_in_table(config.decompositions or {}),
        "modes": [torch.is_inference_mode_enabled(), torch.is_anomaly_enabled()],
        "autocast": {kind: _autocast_type(kind) for kind in torch._C._autocast_supported_devices()},
        "einsum": [torch.backends.opt_einsum.enabled, torch.backends.opt_einsum.strategy],
        "inputs": [_autograd_state(each) for each in inputs if isinstance(each, torch.Tensor)],
    }
    return {"tracing": tracing, **_common_additions(graph, inputs, additions)}


def graph_additions(graph: Any, inputs: Sequence[Any]) -> dict[str, Any]:
    """Return them for a graph that Inductor is given."""
    operators = {name: each for each in _arguments_in(graph) if (name := operator_name(each))}
    additions = Additions(operators)
    additions.search("the graph", [node.target for node in nodes_of(graph)])
    additions.search_modules(_OF_INDUCTOR)
    context = torch._guards.TracingContext.try_get()
    facts = {
        "schemas": [_schemas_of(operators[name]) for name in sorted(operators) if not _is_own_operator(name)],
        "rank": _rank() if any("c10d" in name for name in operators) else None,
        # A backward graph may overwrite the saved tensors that nothing else holds.
        "donated": context and context.fw_metadata and context.fw_metadata.bw_donated_idxs,
        "triton kernels": [_tuning_of(node) for node in nodes_of(graph) if "kernel_idx" in node.kwargs],
    }
    return {"graph": facts, **_common_additions(graph, inputs, additions)}


def digest_of(additions: Mapping[str, Any]) -> str:
    return sha256(repr(tuple(additions.values())).encode(errors="backslashreplace")).hexdigest()[:32]


def _common_additions(graph: Any, inputs: Sequence[Any], additions: Additions) -> dict[str, Any]:
    return {
        "the layout of its tensors": _describe_nodes(graph, inputs),
        "patches to torch": additions.replaced,
        "process": _settings(graph, inputs),
    }


def _may_change_tracing(namespace: str, name: str, dispatch_key: str) -> bool:
    """Whether a kernel that Python has registered runs while one of torch's operators is traced, and is not torch's."""
    if namespace != "aten" or re.fullmatch(_DEVICE_KERNELS, dispatch_key):
        return False
    in_torch = re.escape(os.path.join(os.path.dirname(torch.__file__), ""))
    # torch's own helpers, such as `torch.library.impl`, would hide who has called them.
    registered_by_torch = rf"(?m)^{dispatch_key}(\[alias\])?: registered at {in_torch}(?!_?library)"
    return re.search(registered_by_torch, torch._C._dispatch_dump(f"aten::{name}")) is None


def _require_plain_graph(graph: Any, inputs: Sequence[Any]) -> None:
    """Allow only plain tensors that do not alias, and torch's own operators with plain arguments."""
    if next(graph.children(), None) is not None:
        raise UncacheableError("it has a graph inside it")
    storages = _storage_numbers(inputs)
    if len(set(storages)) < len(storages):
        raise UncacheableError("its inputs share memory")
    for node in graph.graph.nodes:
        if not _is_plain_step(node):
            raise UncacheableError(f"it uses {node.target}")
        arguments = _leaves([node.args, node.kwargs, node.meta.get("example_value")])
        if not all(map(_is_plain_value, arguments)):
            raise UncacheableError(f"{node.target} takes or gives more than plain tensors and numbers")
    if not all(map(_is_plain_value, inputs)):
        raise UncacheableError("its inputs are more than plain tensors and numbers")


def _is_plain_step(node: Any) -> bool:
    if node.op in ("placeholder", "output"):
        return True
    if node.op == "call_method":
        return not FOREIGN.is_foreign(getattr(torch.Tensor, node.target, None))
    if node.op != "call_function":
        return False
    if name := operator_name(node.target):
        return _is_own_operator(name)
    if isinstance(node.target, BuiltinFunctionType):
        return re.fullmatch(_NATIVE_FUNCTIONS, str(node.target.__module__)) is not None
    if isinstance(node.target, FunctionType):
        # What torch.distributed does depends on the rank.
        module = node.target.__globals__.get("__name__", "")
        return re.match(r"torch(?!\.distributed)\b", module) is not None
    return node.target is torch.Size


def _is_plain_value(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        plain_kinds = (torch.Tensor, torch.nn.Parameter, torch._subclasses.FakeTensor)
        return type(value) in plain_kinds and value.layout is torch.strided and not value.is_nested
    of_python = (type(None), type(...), int, float, complex, str)
    of_torch = (torch.SymInt, torch.SymFloat, torch.SymBool, torch.dtype, torch.device, torch.layout)
    return isinstance(value, (*of_python, *of_torch, torch.memory_format, torch.fx.Node))


def _describe_nodes(graph: Any, inputs: Sequence[Any]) -> list[object]:
    """torch's key holds a graph's text, and of its inputs neither their offsets nor which of them share memory."""
    described: list[object] = []
    values = list(inputs)
    for node in nodes_of(graph):
        notes = {name: note for name, note in node.meta.items() if _is_a_number_note(name, note)}
        described.append([sorted(notes.items()), node.meta.get("custom")])
        # Only the program knows what any other operator gives.
        if node.target is not operator.getitem and not _is_own_operator(operator_name(node.target)):
            values += _leaves(node.meta.get("val"))
    return [described, list(map(_describe_value, values)), _storage_numbers(values)]


def _is_a_number_note(name: str, note: Any) -> bool:
    """Whether a note on a node holds only numbers, as the strides that an output must have do."""
    if name in _NOTES_OF_ORIGIN or name in ("val", "example_value"):
        return False
    return all(isinstance(each, (type(None), int, float, torch.SymInt)) for each in _leaves(note))


def _describe_value(value: Any) -> object:
    if not isinstance(value, torch.Tensor):
        return type(value).__name__, _range_of(value)
    described = [value.dtype, value.device.type, value.layout, value.shape, list(map(_range_of, value.shape))]
    if value.layout is torch.strided:
        described += [value.stride(), value.storage_offset()]
    return described


def _range_of(size: Any) -> object:
    """A graph is compiled for the range that `mark_dynamic` gave, and its guards would hold a job to that range."""
    if not isinstance(size, torch.SymInt) or getattr(size.node, "shape_env", None) is None:
        return None
    return size.node.shape_env.bound_sympy(size.node.expr)


def _names_in_table(table: Mapping[Any, Any]) -> list[tuple[str, str]]:
    """Say which function each of torch's operators has, since a program may choose among torch's own functions."""
    own = [each for each in table.items() if getattr(each[0], "namespace", None) in OWN_OPERATORS]
    named = [(str(operator), getattr(function, "__qualname__", "")) for operator, function in own]
    # An operator with no lowering gets a fallback when it is first compiled, so a fallback counts as none.
    return sorted(each for each in named if not each[1].startswith("fallback_handler."))


def _storage_numbers(values: Iterable[Any]) -> list[int]:
    """Return a number for each tensor, which is the same for those that share memory."""
    from torch.multiprocessing.reductions import StorageWeakRef  # noqa: PLC0415 (torch is still importing when we are)

    numbers: dict[object, int] = {}
    tensors = [each for each in values if isinstance(each, torch.Tensor) and each.layout is torch.strided]
    return [numbers.setdefault(StorageWeakRef(each.untyped_storage()), len(numbers)) for each in tensors]


def _autograd_state(tensor: Any) -> list[object]:
    return [tensor.is_leaf, tensor._base is None, tensor.is_leaf and getattr(tensor, "grad_dtype", None)]


def _autocast_type(kind: str) -> object:
    return torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)


def _schemas_of(operator: Any) -> list[object]:
    """All overloads count, since Inductor may call the one that writes to an `out`."""
    packet = getattr(operator, "overloadpacket", operator)
    overloads = [getattr(packet, name) for name in sorted(packet.overloads())]
    return [(str(each._schema), sorted(map(str, each.tags))) for each in overloads]


def _rank() -> object:
    """Inductor may write a rank's place in its group into the code around a collective."""
    if not torch.distributed.is_initialized():
        return None
    groups = torch.distributed.distributed_c10d._world.pg_group_ranks
    return torch.distributed.get_rank(), sorted((group.group_name, list(ranks)) for group, ranks in groups.items())


def _tuning_of(node: Any) -> list[object]:
    """Of the autotuner around the program's own Triton kernel, torch's key holds only the configurations."""
    table = sys.modules["torch._higher_order_ops.triton_kernel_wrap"].kernel_side_table
    kernel = table.get_kernel(node.kwargs["kernel_idx"])
    return [getattr(kernel, name, None) for name in ("keys", "restore_value", "reset_to_zero")]


def _settings(graph: Any, inputs: Sequence[Any]) -> dict[str, object]:
    """Return the state of the process that a compile may read."""
    settings: dict[str, object] = {
        "versions": [sys.version_info[:2], torch.version.git_version, sys.modules["sympy"].__version__],
        "default type": torch.get_default_dtype(),
        "gpu": gpu_model(),
        "lowerings": _names_in_table(sys.modules["torch._inductor.lowering"].lowerings),
        "flushes denormals": sys.float_info.min / 2 == 0,  # as `set_flush_denormal` has the processor do
    }
    for name, getter in vars(torch._C).items():
        if re.fullmatch(_BACKEND_SWITCH, name):
            with suppress(TypeError, RuntimeError):  # it takes arguments, or the program uses a newer switch for it
                settings[name] = getter()
    backends = torch.backends
    for backend in (backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul, backends.mkldnn.conv):
        settings[f"precision {len(settings)}"] = backend.fp32_precision
    for module in ("torch._dynamo.config", "torch._functorch.config", "torch.fx.experimental._config"):
        settings[module] = _switches_of(sys.modules[module])

    made = [node.meta.get("val", node.meta.get("example_value")) for node in nodes_of(graph)]
    devices = {each.device for each in _leaves([inputs, made]) if isinstance(each, torch.Tensor)}
    if any(device.type == "cpu" for device in devices):
        settings["threads"] = torch.get_num_threads() if _has_threads_in_code() else None
    if settings["gpu"] is not None:
        settings["gpus"] = sorted({str(gpu_model(device)) for device in devices if device.type not in ("cpu", "meta")})
    if settings["gpu"] is not None or sys.modules["torch._inductor.config"].cpu_backend == "triton":
        settings["triton"] = _triton_settings()
    return settings


def _switches_of(config: Any) -> dict[str, bool]:
    return {name: value for name, value in settings_in(config) if isinstance(value, bool) and name != "verbose"}


def _has_threads_in_code() -> bool:
    cpp = sys.modules["torch._inductor.config"].cpp
    return cpp.threads < 1 and not cpp.dynamic_threads


def _triton_settings() -> object:
    """A graph's entry holds compiled Triton kernels, and its key has only Triton's version."""
    from torch.utils._triton import has_triton, triton_hash_with_backend  # noqa: PLC0415 (as above)

    if not has_triton():
        return None
    from triton._C.libtriton import get_cache_invalidating_env_vars  # noqa: PLC0415 (it may not be installed)

    return triton_hash_with_backend(), sorted(get_cache_invalidating_env_vars().items())


def _is_own_operator(name: str | None) -> bool:
    return name is not None and name.partition("::")[0] in OWN_OPERATORS


def nodes_of(graph: Any) -> Iterator[Any]:
    for module in graph.modules():
        if isinstance(module, torch.fx.GraphModule):
            yield from module.graph.nodes


def _arguments_in(graph: Any) -> Iterator[Any]:
    """An operator is a node's target, or the argument of one that wraps it."""
    for node in nodes_of(graph):
        yield from _leaves([node.target, node.args, node.kwargs])


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, slice):
        value = [value.start, value.stop, value.step]
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, (list, tuple)):
        for item in value:
            yield from _leaves(item)
    else:
        yield value
