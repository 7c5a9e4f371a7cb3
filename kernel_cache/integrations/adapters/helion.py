"""Helion: the configuration that its search finds for a kernel. The kernel itself is Triton's or CuTe DSL's.

Helion's key has the kernel's source, its arguments and the device. The versions of the compilers are added, so that a
fleet searches again when they change.

A result that is already in Helion's folder is shared as it is. The Triton kernels that a search tries are not stored.
"""

from typing import Any

from kernel_cache import KernelKey, RuntimeCache, RuntimeHook, Scope
from kernel_cache.integrations.kit.own_folder import place_file
from kernel_cache.integrations.kit.versions import version_of

_SEARCH = "helion.autotuner.base_search:BaseSearch.autotune"
_LOCAL = "helion.autotuner.local_cache:LocalAutotuneCache"
HOOK = RuntimeHook("helion", feature="autotune", builds_in=[_SEARCH])

_cache = RuntimeCache("helion")
_tuning: Scope[bool] = Scope()


@HOOK.around("helion.autotuner.base_cache:AutotuneCacheBase.autotune")
def _tune(original: Any) -> Any:
    with _tuning.enter(True):
        return original()


@HOOK.around(f"{_LOCAL}.get", knows="")
def _get(original: Any, self: Any) -> Any:
    if _is_distributed(self):
        return original()
    pack = _cache.get(_key(self), building_in=_tuning if _tuning.get() else None)
    if pack is not None:
        place_file(self._get_local_cache_path(), pack.binary)
        return original()
    # A search takes minutes, and any of its results is a right one, so one that this node already has is shared.
    config = None if _cache.is_recaching() else original()
    if config is not None:
        _store(self)
    return config


@HOOK.around(f"{_LOCAL}.put")
def _put(original: Any, self: Any) -> None:
    original()
    if not _is_distributed(self):
        _store(self)


@HOOK.around(_SEARCH)
def _count_what_is_not_cached(original: Any, self: Any) -> Any:
    if _cache.is_reserving():
        return original()
    reason = "its ranks search together" if _is_distributed(self) else "Helion searches without asking its cache"
    with _cache.uncacheable("a search of Helion's", reason):
        return original()


def _is_distributed(tuner: Any) -> bool:
    """Such a search holds collectives, which a rank would never join if it waited here, or if it alone had a hit."""
    return getattr(getattr(tuner.kernel, "env", None), "process_group_name", None) is not None


def _store(tuner: Any) -> None:
    _cache.put(_key(tuner), tuner._get_local_cache_path().read_bytes())  # noqa: SLF001 (no public way)


def _key(tuner: Any) -> KernelKey:
    versions = {package: version_of(package) for package in ("helion", "torch", "triton")}
    return _cache.key(tuner.kernel.kernel.name, {"helion": tuner.key.stable_hash(), "versions": versions})
