"""The entries of a graph's key. This is a part of the feature in `graphs.py`.

torch keeps several graphs under one key, each with guards that say which shapes it fits. They are numbered here. torch
reads them in order until one fits, and a new graph takes the first free number.
"""

import os
import sys
import threading
from collections.abc import Iterator
from functools import partial
from typing import Any

from kernel_cache import KernelKey, KernelPack, RuntimeCache, Scope

from .details import Details
from .state import inductor

# Only such a graph depends on the processor, so a fleet of GPUs shares the others whatever its CPUs are.
_CPU_CODE = (b"cpp_fused", b"cpp_pybinding", b"CppWrapperCodeCache", b"ops.mkl")
_MOST_VARIANTS = 64
_MOST_DETAILS = 256

_cache = RuntimeCache("torch")
# By key and by thread, the variant that was last looked at. If torch goes on to compile, that one was of no use.
_last_looked: dict[str, dict[int, KernelKey]] = {}
# By key, the latest last. An autograd entry is saved only after its backward pass, so they outlast a compile.
_details: dict[str, Details] = {}


def describe(key: str, details: Details) -> None:
    """Note what a key stands for, in case it is missed."""
    _details.pop(key, None)
    _details[key] = details
    for old in list(_details)[:-_MOST_DETAILS]:
        _details.pop(old, None)


def read(kind: str, key: str, building_in: Scope[Any] | None) -> Iterator[bytes]:
    """Yield the pickles that suit this processor. With `building_in`, the first free number is reserved after them."""
    for number in range(_MOST_VARIANTS):
        variant = _variant(kind, key, number)
        _last_looked.setdefault(key, {})[threading.get_ident()] = variant
        pack = _cache.get(variant, building_in=building_in, may_wait=not _has_other_ranks())
        if pack is None:
            return
        if "isa" not in pack.metadata or pack.metadata["isa"] == _instruction_set():
            yield pack.binary


def save(kind: str, key: str, content: bytes) -> None:
    variant = _variant_to_save(kind, key)
    metadata = {"isa": _instruction_set()} if any(mark in content for mark in _CPU_CODE) else {}
    _cache.put(variant, KernelPack.create(variant.label, content, ".bin", metadata), target=_target())


def skip(kind: str, key: str) -> None:
    _cache.skip(_variant_to_save(kind, key))


def _has_other_ranks() -> bool:
    """A compile may hold a collective, and a rank that waited for another's would never join it."""
    distributed = sys.modules["torch"].distributed
    return bool(distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1)


def _variant_to_save(kind: str, key: str) -> KernelKey:
    looked_at = _last_looked.get(key, {})
    if threading.get_ident() in looked_at:
        return looked_at.pop(threading.get_ident())
    if looked_at:  # a backward pass may be compiled by another thread than the one that looked
        return looked_at.popitem()[1]
    return _variant(kind, key, 0)


def _target() -> str:
    """The GPU that this process has begun to use, if any. Asking must not begin that."""
    torch = sys.modules["torch"]
    if not torch.cuda.is_initialized():
        return "cpu"
    gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
    return str(gpu.gcnArchName).partition(":")[0] if torch.version.hip else f"sm_{gpu.major}{gpu.minor}"


def _variant(kind: str, key: str, number: int) -> KernelKey:
    fields = {"the graph, its inputs or torch's settings": key, "variant": number}
    details = _details.get(key)
    return _cache.key(f"torch_{kind}", fields, None if details is None else partial(details.of_variant, number))


def _instruction_set() -> str:
    """torch's key leaves this out, though its loops are written for one width of vector."""
    return f"{os.uname().machine} {inductor('cpu_vec_isa').pick_vec_isa()}"
