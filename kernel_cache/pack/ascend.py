"""What an Ascend kernel's JSON says of how CANN would launch it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from kernel_cache.pack.info import as_mapping

LIST = "dynamic"
_DEBUG_BUFFER_OPTIONS = ("printf", "assert", "timestamp")


class Parameter(NamedTuple):
    """One input or output of an AscendC kernel. `kind` is its `paramType`."""

    name: str
    kind: str

    @property
    def is_optional(self) -> bool:
        return self.kind == "optional"


class AscendLaunch(NamedTuple):
    """The defaults are those of a kernel that says nothing. Only an AscendC kernel lists its `inputs` and `outputs`."""

    inputs: tuple[Parameter, ...] | None = None
    outputs: tuple[Parameter, ...] | None = None
    is_static: bool = False  # its tiling is compiled in
    folds_lists: bool = False  # a list of tensors is one descriptor
    keeps_absent_slots: bool = True
    debug_bytes: int = 0  # what the kernel takes from the start of its first workspace
    schedule_mode: int = 0
    local_memory: int = 0
    refusal: str | None = None  # why kcache cannot launch it

    def with_debug_buffer(self, workspace_sizes: Sequence[int]) -> list[int]:
        """Return the bytes to allocate for workspaces of these sizes. A size of -1 stays unknown."""
        if not self.debug_bytes:
            return list(workspace_sizes)
        first, *rest = workspace_sizes or [0]
        return [first if first < 0 else first + self.debug_bytes, *rest]


def parse_ascend_launch(document: Mapping[str, Any], block_dim: int) -> AscendLaunch:
    """Nothing here makes an entry damaged, since stored entries may have anything under these keys."""
    support = as_mapping(document.get("supportInfo"))
    settings = {**support, **document}
    is_static = bool(support) and support.get("opMode", "static" if block_dim > 0 else "dynamic") == "static"
    has_debug_buffer = any(option in str(document.get("debugOptions")) for option in _DEBUG_BUFFER_OPTIONS)
    refusal = None
    if "oom" in str(support.get("op_debug_config")).split(","):
        refusal = "it was built with the op_debug_config oom, and takes a table of sizes that kcache does not make"
    elif document.get("coreType") in ("MIX_AICORE", "MIX_VECTOR_CORE"):
        refusal = f"its coreType is {document['coreType']}, which CANN splits over two streams, and kcache does not"
    return AscendLaunch(
        _parameters(support.get("inputs")),
        _parameters(support.get("outputs")),
        is_static,
        settings.get("dynamicParamMode") == "folded_with_desc",
        not is_static and settings.get("optionalInputMode") != "no_placeholder",
        _count(document.get("debugBufSize")) if has_debug_buffer else 0,
        int(_count(document.get("schedule_mode")) == 1),
        _count(document.get("localMemorySize")),
        refusal,
    )


def _parameters(listed: object) -> tuple[Parameter, ...] | None:
    def parameter(place: int, item: object) -> Parameter:
        first = as_mapping(item[0] if isinstance(item, list) and item else item)
        kind = LIST if isinstance(item, list) else first.get("paramType", "required" if first else "optional")
        return Parameter(str(first.get("name", place)), str(kind))

    return tuple(parameter(*each) for each in enumerate(listed)) if isinstance(listed, list) else None


def _count(value: object) -> int:
    return int(text) if (text := str(value)).isascii() and text.isdigit() and len(text) < 19 else 0
