"""The launch metadata in a kernel's JSON, the same for every dialect."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from kernel_cache.errors import ArgumentError, DamagedError, brief
from kernel_cache.pack.ascend import AscendLaunch, parse_ascend_launch
from kernel_cache.pack.enums import Dialect, KernelType, Processor
from kernel_cache.pack.member import covered, member_of
from kernel_cache.pack.names import is_suffix
from kernel_cache.pack.signature import parse_signature

_NOT_ASCEND = AscendLaunch()
_DEFAULT_SUFFIXES = {Dialect.AKG_CPU: ".so", Dialect.AKG_CUDA: ".ptx"}
_DIALECT_KINDS = {
    Dialect.TBE: (Processor.AICORE, KernelType.TBE),
    Dialect.ASCENDC: (Processor.AICORE, KernelType.ASCENDC),
    Dialect.AKG_CPU: (Processor.CPU, KernelType.AKG),
    Dialect.AKG_CUDA: (Processor.CUDA, KernelType.AKG),
}
_GPUS = (Processor.CUDA, Processor.OPENCL, Processor.ROCM)
_GENERIC_TYPES = {Processor.CPU: KernelType.CPU, Processor.AICPU: KernelType.AICPU}
_GENERIC_TYPES |= dict.fromkeys(_GPUS, KernelType.GPU)
_SUFFIX_PROCESSORS = {".so": Processor.CPU, ".clbin": Processor.OPENCL}
_SUFFIX_PROCESSORS |= dict.fromkeys((".ptx", ".cubin", ".fatbin"), Processor.CUDA)


class EntryPoint(NamedTuple):
    """One function of a binary. Only in a linked library does each have `args` and `parameters` of its own."""

    name: str
    tiling_key: int | None = None
    args: tuple[str, ...] | None = None
    parameters: "tuple[InitialValue | None, ...]" = ()


@dataclass(frozen=True, slots=True)
class Needs:
    """What must be there for a binary to run, as far as it is known."""

    machine: str | None = None
    cpu_features: tuple[str, ...] = ()
    gpu_archs: tuple[str, ...] = ()
    device: str | None = None


class InitialValue(NamedTuple):
    """What a buffer is filled with before a launch. Without a dtype, its bytes are zeroed."""

    value: float = 0
    dtype: str | None = None


@dataclass(frozen=True, slots=True)
class KernelJsonInfo:
    """A kernel's JSON as typed values. A `block_dim` or workspace size of -1 means the caller supplies it."""

    dialect: Dialect
    processor: Processor
    kernel_type: KernelType
    kernel_name: str
    entries: tuple[EntryPoint, ...]
    bin_file_name: str | None
    bin_file_suffix: str
    sha256: str
    obj_sha256: str | None
    magic: str | None
    core_type: str | None
    block_dim: int
    grid: tuple[int, ...] | None
    block: tuple[int, ...] | None
    parameters: tuple[InitialValue | None, ...]
    workspaces: tuple[int, ...]
    op_para_size: int
    overflow_size: int
    intercore_sync: bool
    args: tuple[str, ...] | None
    global_size: tuple[int | str, ...]
    local_size: tuple[int | str, ...]
    shared_memory: int | str
    needs: Needs
    ascend: AscendLaunch = _NOT_ASCEND
    source_name: str | None = None  # the function's name in C++, where `kernel_name` is a mangled one

    @property
    def launch_sizes(self) -> tuple[tuple[int | str, ...], tuple[int | str, ...]]:
        """The global and local sizes in work-items, from whichever keys give them."""
        if not (self.grid and self.block) or -1 in self.block:
            return self.global_size, self.local_size
        items = () if -1 in self.grid else tuple(map(int.__mul__, self.grid, self.block))
        return self.global_size or items, self.local_size or self.block

    def entry(self, entry: str | int | None = None) -> EntryPoint:
        """The function of this name or tiling key; by default the only one."""
        points = self.entries
        if isinstance(entry, str) and entry == self.source_name:
            return points[0]
        if isinstance(entry, str):
            return next((point for point in points if point.name == entry), EntryPoint(entry))
        if entry is None:
            if len(points) > 1:
                listed = _first_few([point.name for point in points])
                raise ArgumentError(f"has {len(points)} entries, so choose one of: {listed}")
            return points[0]
        if not hasattr(entry, "__index__"):
            raise ArgumentError(f"entry must be a function's name or a tiling key, not {type(entry).__name__}")
        for point in points:
            if point.tiling_key == int(entry):
                return point
        listed = _first_few([str(point.tiling_key) for point in points if point.tiling_key is not None])
        raise ArgumentError(f"has no tiling key {entry}; it has {listed or 'none'}")

    @classmethod
    def parse(cls, metadata: Mapping[str, Any], path: str = "metadata") -> "KernelJsonInfo":
        """Read any dialect. `path` is the file to blame in a DamagedError."""
        try:
            return _parse(covered(metadata))
        except (_BadValueError, ArgumentError) as error:
            raise DamagedError(f"{path}: {error}") from None


_new_tuple = tuple.__new__  # a third of the cost of a NamedTuple's own


class _BadValueError(Exception):
    """A value in the JSON is wrong. `parse` adds the name of the file."""


def _first_few(names: list[str]) -> str:
    return ", ".join(names[:5]) + (", …" if len(names) > 5 else "")


def _parse(document: Mapping[str, Any]) -> KernelJsonInfo:
    member = member_of(document)
    dialect = _dialect(document)
    sha256 = _sha256(document, "sha256")
    suffix = member.get("suffix") or document.get("binFileSuffix") or _DEFAULT_SUFFIXES.get(dialect, ".o")
    if not is_suffix(suffix):
        raise _BadValueError(f"binFileSuffix is {brief(suffix)}, not a binary's suffix such as '.o'")
    bin_file_name = _text(document, "binFileName")
    kernel_name = _text(document, "kernelName")
    entries = _entries(document, kernel_name)
    magic = _text(document, "magic")
    processor, kernel_type = _kinds(dialect, magic, member.get("processor"), suffix)
    needs = _typed(member, "needs", dict) or {}
    is_grid = dialect is Dialect.AKG_CUDA
    overflow = _typed(document, "globalworkspace_spec_workspace", dict) or {}
    features, archs = _items(needs, "cpu_features", str), _items(needs, "gpu_archs", str)
    block_dim = _integer(document.get("blockDim"), "blockDim", default=1, least=-1)
    return KernelJsonInfo(
        dialect=dialect,
        processor=processor,
        kernel_type=kernel_type,
        kernel_name=kernel_name or entries[0].name,
        entries=entries,
        bin_file_name=bin_file_name,
        bin_file_suffix=suffix,
        sha256=sha256,
        obj_sha256=_sha256(document, "objSha256") if "objSha256" in document else None,
        magic=magic,
        core_type=_text(document, "coreType") or _text(document, "core_type"),
        block_dim=block_dim,
        grid=_extent(document, "blockIdx") if is_grid else None,
        block=_extent(document, "threadIdx") if is_grid else None,
        parameters=_parameters(document),
        workspaces=_workspaces(document),
        op_para_size=_integer(document.get("opParaSize"), "opParaSize", default=0),
        overflow_size=_integer(overflow.get("size"), "globalworkspace_spec_workspace.size", default=0),
        intercore_sync=bool(_flag(document.get("intercoreSync"), "intercoreSync")),
        args=_args(member),
        global_size=_items(member, "global_size", (int, str)),
        local_size=_items(member, "local_size", (int, str)),
        shared_memory=_items({"shared_memory": [member.get("shared_memory", 0)]}, "shared_memory", (int, str))[0],
        needs=Needs(_text(needs, "machine"), features, archs, _text(needs, "device")),
        ascend=parse_ascend_launch(document, block_dim) if magic else _NOT_ASCEND,
        source_name=_text(member, "source_name"),
    )


def _sha256(document: Mapping[str, Any], key: str) -> str:
    value = document.get(key)
    if value is None or value == "":
        raise _BadValueError(f"has no {key}, so its binary cannot be verified")
    if not isinstance(value, str) or len(value.strip()) != 64 or value.strip().strip("0123456789abcdefABCDEF"):
        raise _BadValueError(f"{key} is {brief(value)}, not 64 hex digits")
    return value.strip().lower()


def _dialect(document: Mapping[str, Any]) -> Dialect:
    if "supportInfo" in document:
        return Dialect.ASCENDC
    if "magic" in document:
        return Dialect.TBE
    if "blockIdx.x" in document:
        return Dialect.AKG_CUDA
    if "objSha256" in document or "threadNumber" in document:
        return Dialect.AKG_CPU
    return Dialect.GENERIC


def _kinds(dialect: Dialect, magic: str | None, recorded: object, suffix: str) -> tuple[Processor, KernelType]:
    if magic and magic.endswith("_AICPU"):
        return Processor.AICPU, KernelType.AICPU
    if dialect is not Dialect.GENERIC:
        return _DIALECT_KINDS[dialect]
    if recorded is None:
        processor = _SUFFIX_PROCESSORS.get(suffix, Processor.UNKNOWN)
    else:  # a later version may record a processor that this one has not heard of
        processor = next((known for known in Processor if known == recorded), Processor.UNKNOWN)
    return processor, _GENERIC_TYPES.get(processor, KernelType.UNKNOWN)


def _entries(document: Mapping[str, Any], kernel_name: str | None) -> tuple[EntryPoint, ...]:
    own: dict[str, tuple[Any, ...]] = {}
    for signature in _items(member_of(document), "signatures", dict):
        own |= dict.fromkeys(_items(signature, "entries", str), (None, _args(signature), _parameters(signature)))
    prefix = f"{kernel_name}_"
    entries = []
    for item in _typed(document, "kernelList", list) or ():
        name = item.get("kernelName") if isinstance(item, dict) else None
        if not name or not isinstance(name, str):
            raise _BadValueError(f"kernelList holds {brief(item)}, which has no kernelName")
        if name in own and len(item) == 1:
            entries.append(_new_tuple(EntryPoint, (name, *own[name])))
            continue
        key = item.get("tilingKey")
        if key is None and name.startswith(prefix):
            tail = name.removeprefix(prefix)
            key = tail if re.fullmatch(r"[0-9]{1,20}", tail) else None
        tiling_key = None if key is None else _integer(key, "tilingKey", default=0)
        entries.append(EntryPoint(name, tiling_key, *own.get(name, ())[1:]))
    if entries:
        return tuple(entries)
    if kernel_name is None:
        raise _BadValueError("has no kernelName")
    return (EntryPoint(kernel_name),)


def _parameters(owner: Mapping[str, Any]) -> tuple[InitialValue | None, ...]:
    return tuple(map(_initial_value, _typed(owner, "parameters", list) or ()))


def _args(owner: Mapping[str, Any]) -> tuple[str, ...] | None:
    return tuple(parse_signature(owner["args"]).texts) if "args" in owner else None


def _items(document: Mapping[str, Any], key: str, kind: type | tuple[type, ...]) -> tuple[Any, ...]:
    items = tuple(_typed(document, key, list) or ())
    for item in items:
        if not isinstance(item, kind):
            raise _BadValueError(f"{key} cannot hold {brief(item)}")
    return items


def _workspaces(document: Mapping[str, Any]) -> tuple[int, ...]:
    workspace = _typed(document, "workspace", dict) or {}
    sizes = workspace.get("size")
    if not isinstance(sizes, list):
        sizes = [] if sizes is None else [sizes]
    return tuple(_integer(size, "workspace.size", default=-1, least=-1) for size in sizes)


def _extent(document: Mapping[str, Any], prefix: str) -> tuple[int, ...]:
    keys = [f"{prefix}.{axis}" for axis in "xyz"]
    return tuple(_integer(document.get(key), key, default=1, least=-1) for key in keys)


def _initial_value(item: object) -> InitialValue | None:
    if isinstance(item, dict):
        value = item.get("init_value", 0)
        try:
            number = value if isinstance(value, int) else float(value)
        except (TypeError, ValueError):
            raise _BadValueError(f"init_value is {brief(value)}, not a number") from None
        return InitialValue(number, _text(item, "dtype"))
    return InitialValue() if item != [] and _flag(item, "an item of parameters") == 1 else None


def _flag(value: object, key: str) -> int:
    return value if isinstance(value, bool) else _integer(value, key, default=0, least=-1)


def _integer(value: object, key: str, *, default: int, least: int = 0) -> int:
    if value is None:
        return default
    number = value
    if isinstance(value, str) and (match := re.fullmatch(r"\s*([+-]?[0-9]{1,20})(\.0*)?\s*", value)):
        number = int(match[1])
    elif isinstance(value, float) and value.is_integer() and abs(value) < 1 << 53:
        number = int(value)
    if type(number) is not int or not least <= number < 1 << 64:
        raise _BadValueError(f"{key} is {brief(value)}, not a whole number from {least} to 2^64 - 1")
    return number


def _text(document: Mapping[str, Any], key: str) -> str | None:
    return _typed(document, key, str) or None


def _typed(document: Mapping[str, Any], key: str, kind: type) -> Any:
    value = document.get(key)
    if value is not None and not isinstance(value, kind):
        expected = {"str": "text", "list": "a list", "dict": "an object"}[kind.__name__]
        raise _BadValueError(f"{key} is {brief(value)}, not {expected}")
    return value
