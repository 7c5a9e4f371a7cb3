"""Numba: the functions that have `cache=True`."""

import pickle
import sys
import threading
import weakref
from typing import Any

from kernel_cache import KernelKey, RuntimeCache, RuntimeHook, host_target
from kernel_cache.integrations.numba_globals import hash_of_globals

HOOK = RuntimeHook("numba", oldest="0.68", newest="0.68")
# These shape the code, and Numba's own key leaves them out.
_SETTINGS = ("BOUNDSCHECK", "OPT", "DEBUGINFO_DEFAULT", "LOOP_VECTORIZE", "SLP_VECTORIZE", "USING_SVML", "ENABLE_AVX")

_cache = RuntimeCache("numba")
_saving = threading.local()
_to_compile_again: "weakref.WeakSet[Any]" = weakref.WeakSet()


def hook_cache_files(caching: Any) -> None:
    if not hasattr(caching, "_hash_source_file"):
        raise LookupError("it tells a source file by its time, which differs from node to node")
    HOOK.replace(caching.IndexDataCacheFile, "load", "self key", _load)
    HOOK.replace(caching.IndexDataCacheFile, "save", "self key data", _save)
    HOOK.replace(caching.IndexDataCacheFile, "flush", "self", lambda _original, self: _to_compile_again.add(self))
    HOOK.replace(caching.Cache, "_save_overload", "self sig data", _count_what_is_not_saved)


def _load(_original: Any, self: Any, key: Any) -> Any:
    ours, is_forced = _key(self, key), self in _to_compile_again
    asking = HOOK.caller(lambda frame: frame.f_code.co_name == "load_overload")
    # Functions may call each other, so two processes that each held one and waited for the other would never go on.
    may_wait = not _cache.is_reserving()
    pack = _cache.get(ours, building_in=asking.f_back if asking and may_wait else None, replace=is_forced)
    if pack is None:
        if not may_wait:
            _cache.build_alone(ours)
        return None
    # Our key has the types by their names, and two types can have one name.
    stored_key, data = pickle.loads(pack.binary)
    return data if stored_key == key else None


def _save(_original: Any, self: Any, key: Any, data: Any) -> None:
    _saving.is_done = True
    pickled = sys.modules["numba.core.serialize"].dumps((key, data))
    _cache.put(_key(self, key), pickled, seconds=0, target="cpu")


def _count_what_is_not_saved(original: Any, self: Any, sig: Any, data: Any) -> None:
    _saving.is_done = False
    original(self, sig, data)
    if not _saving.is_done and vars(self)["_enabled"]:
        _cache.uncacheable(vars(self)["_py_func"].__qualname__, "Numba cannot keep it")


def _key(files: Any, key: Any) -> KernelKey:
    state, config = vars(files), sys.modules["numba.core.config"]
    owner = HOOK.caller(lambda frame: frame.f_code.co_name in ("_load_overload", "_save_overload"))
    if owner is None:
        raise LookupError("its cache is used from an unknown place")
    function = vars(owner.f_locals["self"])["_py_func"]
    signature, processor, code = key
    fields = {
        "function": state["_index_name"],
        "source": repr(state["_source_stamp"]),
        "module": function.__module__,
        "globals": hash_of_globals(function),
        "signature": str(signature),
        "processor": list(processor),
        "code": list(code),
        "versions": {name: sys.modules[name].__version__ for name in ("numba", "llvmlite", "numpy")},
        "settings": {name: str(getattr(config, name, None)) for name in _SETTINGS},
        "host": host_target(),
    }
    return _cache.key(state["_index_name"].partition("-")[0], fields)
