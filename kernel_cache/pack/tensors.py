"""The tensors that a kernel was compiled for, from its `.info` file or its `supportInfo`."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from kernel_cache.errors import ArgumentError
from kernel_cache.pack.info import as_mapping
from kernel_cache.pack.signature import Signature

_AKG_FEATURES = {"core-avx2": ("avx2", "fma"), "skylake-avx512": ("avx512f",), "avx": ("avx",), "avx512": ("avx512f",)}


@dataclass(frozen=True, slots=True)
class Tensor:
    """One input or output of a kernel. A size in `shape` is a number, or the name of a symbol."""

    direction: str
    name: str
    dtype: str
    shape: tuple[int | str, ...] | None
    format: str | None
    is_optional: bool = False
    is_format_agnostic: bool = False


def tensors_of(info: Mapping[str, Any], metadata: Mapping[str, Any]) -> list[Tensor]:
    """The kernel's inputs, then its outputs. An input that an AKG kernel assigns to is `inout`.

    Optional tensors that were left out are not listed.
    """
    graph = as_mapping(info.get("job_content") or info.get("fusion_op"))
    operator = as_mapping(metadata.get("supportInfo") or info.get("op_info"))
    if operator:
        inputs, outputs = operator.get("inputs"), operator.get("outputs")
    elif graph:
        inputs, outputs = _graph_edges(graph)
    else:
        inputs, outputs = info.get("input_desc"), info.get("output_desc")
    assigned = _assigned_inputs(info)
    marked = (replace(each, direction="inout") if each.name in assigned else each for each in _tensors("in", inputs))
    return [*marked, *_tensors("out", outputs)]


def akg_args(info: Mapping[str, Any], kernel_name: str, workspaces: tuple[int, ...]) -> tuple[str, ...] | None:
    """The `args` of an AKG kernel; None unless `info` is its own and describes every tensor."""
    if not kernel_name.startswith(f"{info.get('op')}_kernel"):
        return None
    tensors = tensors_of(info, {})
    described = [*descriptions(info.get("input_desc")), *descriptions(info.get("output_desc"))]
    if not tensors or len(tensors) != len(described):
        return None
    args = []
    for tensor in tensors:
        if tensor.shape is None:
            return None
        args.append(f"{tensor.direction} {tensor.name}: {tensor.dtype}{list(tensor.shape)}")
    args += [f"work workspace_{number}: uint8[{size}]" for number, size in enumerate(workspaces)]
    try:
        return tuple(Signature(args).texts)
    except ArgumentError:
        return None


def _assigned_inputs(info: Mapping[str, Any]) -> list[str]:
    return [
        target.name
        for operator in descriptions(info.get("op_desc"))
        if operator.get("name") in ("Assign", "InplaceAssign")
        for target in list(_tensors("in", operator.get("input_desc")))[:1]
    ]


def akg_cpu_features(info: Mapping[str, Any]) -> tuple[str, ...]:
    target = as_mapping(info.get("target_info"))
    return tuple(sorted({each for key in ("cpu", "feature") for each in _AKG_FEATURES.get(str(target.get(key)), ())}))


def _graph_edges(graph: Mapping[str, Any]) -> tuple[list[Any], list[Any]]:
    """A TBE graph's inputs are its `Data` nodes; its outputs are the results that no node consumes."""
    nodes = list(descriptions(graph.get("op_list")))
    operators = [node for node in nodes if node.get("type") != "Data"]
    consumed = [edge.get("name") for node in operators for edge in descriptions(node.get("input_desc"))]
    outputs = [
        edge
        for node in operators
        for edge in descriptions(node.get("output_desc"))
        if node is operators[-1] or edge.get("name") not in consumed
    ]
    return [node.get("output_desc") for node in nodes if node.get("type") == "Data"], outputs


def _tensors(direction: str, listed: object) -> Iterator[Tensor]:
    for item in descriptions(listed):
        dtype = item.get("dtype") or item.get("data_type")
        if isinstance(dtype, str) and item.get("valid") is not False:
            name = str(item.get("tensor_name") or item.get("name") or "")
            layout = item.get("format")
            # A `.info` describes one call, so a tensor that is there is not optional.
            traits = (item.get("paramType") == "optional", item.get("format_match_mode") == "FormatAgnostic")
            yield Tensor(direction, name, dtype, _shape(item.get("shape")), str(layout) if layout else None, *traits)


def _shape(value: object) -> tuple[int, ...] | None:
    if isinstance(value, list):
        with suppress(TypeError, ValueError, OverflowError):
            return tuple(map(int, value))
    return None


def descriptions(value: object) -> Iterator[Mapping[str, Any]]:
    if isinstance(value, dict):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from descriptions(item)
