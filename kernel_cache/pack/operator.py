"""Which operator a kernel implements, and for which tensors: what a selection goes by.

An AscendC kernel says so in `simplifiedKey` and `supportInfo`, where a list of tensors counts as its first, and its
folder names its chip. TBE and AKG say so in the `.info`, with shapes as the device has them. kcache's own kernels have
`op`, `args`, `formats` and `arch`, and a variant's values are its `attrs`.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from kernel_cache.errors import ArgumentError
from kernel_cache.pack.enums import FusionType, OpPattern, Processor
from kernel_cache.pack.info import as_mapping
from kernel_cache.pack.json_info import KernelJsonInfo
from kernel_cache.pack.member import covered, member_of
from kernel_cache.pack.signature import dtype_name, parse_signature
from kernel_cache.pack.tensors import Tensor, descriptions, tensors_of

DEFAULT_FORMAT = "ND"
_CHIP_FOLDER = re.compile(r"(?:^|/)((?:ascend|kirin)\d\w*)(?=/)", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Operator:
    """`entry` names the function, where a binary holds several operators."""

    op: str
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    processor: Processor = Processor.UNKNOWN
    socs: tuple[str, ...] = ()
    attrs: Mapping[str, Any] = field(default_factory=dict)
    impl_mode: str | None = None
    fusion_type: FusionType = FusionType.UNKNOWN
    pattern: OpPattern = OpPattern.COMMON
    is_relocatable: bool = False
    entry: str | None = None


def operators_of(
    path: str, document: Mapping[str, Any], info: KernelJsonInfo, request: Mapping[str, Any]
) -> list[Operator]:
    """Return a kernel's operators: from its `supportInfo`, else its `.info`, else its `args`. It may have none."""
    metadata = covered(document)
    member = member_of(metadata)
    own = as_mapping(member.get("operator"))
    tensors = [_normal(tensor) for tensor in tensors_of(request, metadata)]
    if tensors or request.keys() & {"job_content", "fusion_op", "op_info"}:  # some operators take no tensor
        inputs = tuple(each for each in tensors if each.direction != "out")
        outputs = tuple(each for each in tensors if each.direction == "out")
        described = _foreign(path, info, as_mapping(metadata.get("supportInfo")), request, inputs, outputs)
        return [replace(described, op=str(own.get("op", described.op)))]
    by_entry = as_mapping(member.get("operators"))
    return [
        replace(
            from_args(point.name, args, as_mapping(by_entry.get(point.name, own))),
            processor=info.processor,
            socs=info.needs.gpu_archs,
            entry=point.name if point.args is not None else None,
        )
        for point in (info.entries if info.args is None else info.entries[:1])
        if (args := info.args if point.args is None else point.args) is not None
    ]


def from_args(name: str, args: tuple[str, ...], own: Mapping[str, Any]) -> Operator:
    signature, formats = parse_signature(args), as_mapping(own.get("formats"))
    pattern = next((each for each in OpPattern if each == own.get("pattern")), OpPattern.COMMON)
    inputs, outputs = (
        tuple(
            Tensor(
                str(each.direction),
                each.name,
                each.dtype,
                each.shape,
                format_name(formats.get(each.name)),
                False,
                pattern is OpPattern.FORMAT_AGNOSTIC,
            )
            for each in arguments
        )
        for arguments in (signature.inputs, signature.outputs)
    )
    return Operator(str(own.get("op", name)), inputs, outputs, attrs=as_mapping(own.get("attrs")), pattern=pattern)


def format_name(layout: object) -> str:
    text = str(layout or DEFAULT_FORMAT).upper()
    return DEFAULT_FORMAT if text in ("DEFAULTFORMAT", "DEFAULT") else text


def ascend_chip(path: str, support: Mapping[str, Any], request: Mapping[str, Any]) -> str | None:
    """Return the chip that an Ascend kernel was compiled for. TBE puts it in the `.info`, and AscendC in the path."""
    single = support or as_mapping(request.get("op_info"))
    chip = _chip_settings(single, request).get("socVersion") or single.get("socVersion")
    return str(chip) if chip else next(reversed(_CHIP_FOLDER.findall(path)), None)


def _chip_settings(single: Mapping[str, Any], request: Mapping[str, Any]) -> Mapping[str, Any]:
    graph = as_mapping(request.get("job_content") or request.get("fusion_op"))
    return as_mapping(graph.get("SocInfo") or request.get("SocInfo") or single.get("socInfo"))


def _normal(tensor: Tensor) -> Tensor:
    return replace(tensor, dtype=dtype_name(tensor.dtype), format=format_name(tensor.format))


def _foreign(
    path: str,
    info: KernelJsonInfo,
    support: Mapping[str, Any],
    request: Mapping[str, Any],
    inputs: tuple[Tensor, ...],
    outputs: tuple[Tensor, ...],
) -> Operator:
    graph = as_mapping(request.get("job_content") or request.get("fusion_op"))
    single = support or as_mapping(request.get("op_info"))
    nodes = [single] if single else [each for each in descriptions(graph.get("op_list")) if each.get("type") != "Data"]
    soc = ascend_chip(path, support, request)
    modes = [node.get("implMode") or node.get("op_impl_mode") for node in (*nodes, _chip_settings(single, request))]
    kinds = [_fusion_type(node.get("pattern")) for node in nodes]
    is_agnostic = bool(inputs + outputs) and all(each.is_format_agnostic for each in inputs + outputs)
    return Operator(
        op=_name(info, support, request, nodes),
        inputs=inputs,
        outputs=outputs,
        processor=info.processor,
        socs=(soc,) if soc else (),
        attrs=dict(_attributes(nodes or list(descriptions(request.get("op_desc"))))),
        impl_mode=next((str(mode) for mode in modes if mode), None),
        # Element-wise operators fuse into any other, which then says what the whole is.
        fusion_type=max(kinds, key=lambda kind: kind is not FusionType.ELEMWISE, default=FusionType.UNKNOWN),
        pattern=OpPattern.FORMAT_AGNOSTIC if is_agnostic else OpPattern.COMMON,
        is_relocatable=path.removesuffix(".json").endswith("_relocatable"),
    )


def _fusion_type(pattern: object) -> FusionType:
    try:
        return FusionType.parse(str(pattern))
    except ArgumentError:
        return FusionType.UNKNOWN


def _name(
    info: KernelJsonInfo, support: Mapping[str, Any], request: Mapping[str, Any], nodes: list[Mapping[str, Any]]
) -> str:
    keys = support.get("simplifiedKey")
    key = next(iter(keys), None) if isinstance(keys, (list, tuple)) else keys
    if support:
        return str(key).partition("/")[0] if key else info.kernel_name.partition("_")[0]
    if nodes:
        return "+".join(str(node.get("type") or node.get("Type") or node.get("name")) for node in nodes)
    return re.sub(r"(?:_\d+)+$", "", str(request.get("op") or info.kernel_name))


def _attributes(nodes: list[Mapping[str, Any]]) -> Iterator[tuple[str, Any]]:
    """In a fused kernel, a name that comes again is `axis.2`."""
    counts: dict[str, int] = {}
    for node in nodes:
        for attribute in descriptions(node.get("attrs") or node.get("attr")):
            if attribute.get("valid") is not False:
                name = str(attribute.get("name"))
                count = counts[name] = counts.get(name, 0) + 1
                yield name if count == 1 else f"{name}.{count}", attribute.get("value")
