"""TileLang's kernels. Its lowering takes as long as nvcc does, so the whole of a kernel's folder is one entry.

TileLang names that folder by its key, and is given ours in its place. So its own cache never holds a stale build.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from kernel_cache import KernelKey, RuntimeCache, RuntimeHook, Scope, UncacheableError
from kernel_cache.integrations.kit.own_folder import files_in, place_folder

from . import key as keys

_OWN = "tilelang.cache.kernel_cache:KernelCache"
_COMPILE = "tilelang.jit.kernel:JITKernel._compile_and_create_adapter"
_LOAD_BINARY = "tilelang.cache.cuda_binary_cache:CUDABinaryCache.load"
HOOK = RuntimeHook("tilelang", feature="kernels", builds_in=[_COMPILE, _LOAD_BINARY])
_NOT_ASKED = "TileLang compiles it without asking its cache of kernels"


class _Keyed(NamedTuple):
    """A kernel's key, and the way to work out its fields again."""

    key: KernelKey
    describe: Callable[[bool], dict[str, Any]]
    target: str | None


_cache = RuntimeCache("tilelang")
_latest: dict[str, _Keyed] = {}  # by digest
_compiling: Scope[list[str]] = Scope()  # with the reason why it is not cached, once that is known
_is_counted: Scope[bool] = Scope()
_folder_names: dict[str, str] = {}  # by digest


@HOOK.around(f"{_OWN}.cached")
def _cached(original: Any) -> Any:
    with _compiling.enter([]):
        return original()


@HOOK.around(f"{_OWN}.compile_to_disk", since="0.1.16")
def _compile_in_a_worker(original: Any, self: Any, key: str, **given: Any) -> Any:
    """The process that made the key is another, so this one looks the kernel up again, and so reserves it."""
    with _compiling.enter([]):
        self.lookup(**given)
        return original()


@HOOK.around(f"{_OWN}._generate_key")
def _generate_key(original: Any, **given: Any) -> str:
    describe = partial(keys.describe, original(compile_flags=keys.without_folders(given["compile_flags"])), given)
    try:
        key = _cache.key(keys.name_of(given["func"]), describe(False))
    except UncacheableError as reason:
        if (reasons := _compiling.get()) is not None:
            reasons.append(str(reason))
        return str(original())
    _latest[key.digest] = _Keyed(key, describe, keys.chip_of(given["target"]))
    return key.digest


@HOOK.around(f"{_OWN}._load_kernel_from_disk")
def _load(original: Any, self: Any, key: str) -> Any:
    if key not in _latest:
        return original()
    pack = _cache.get(_latest[key].key, building_in=None if _compiling.get() is None else _compiling)
    if pack is None:
        _folder_names[key] = f"{key}-{os.urandom(8).hex()}"
        return None
    _folder_names[key] = f"{key}-{pack.sha256[:16]}"
    place_folder(_folder_of(self, key), _cache.files(pack))
    return original(key=_folder_names[key])


@HOOK.around(f"{_OWN}._get_write_cache_path|KernelCache._get_cache_path")
def _name_folder(original: Any, key: str) -> Any:
    """Each build has a folder of its own, since a node that shares TileLang's cache may be loading another."""
    return original(key=_folder_names.get(key, key))


@HOOK.around(f"{_OWN}._publish_kernel_to_disk|KernelCache._save_kernel_to_disk")
def _save(original: Any, self: Any, key: str) -> Any:
    saved = original()
    if key not in _latest:
        return saved
    ours, describe, target = _latest[key]
    with suppress(UncacheableError):
        files = files_in(_folder_of(self, key))
        if files and _cache.key(ours.label, describe(True)) == ours:  # else a header changed while it was compiled
            _cache.put(ours, files, target=target)
            return saved
    _cache.skip(ours)
    return saved


@HOOK.around(_COMPILE)
def _compile(original: Any) -> Any:
    if _cache.is_reserving():
        return original()
    reasons = _compiling.get() or [_NOT_ASKED]
    with _cache.uncacheable("a TileLang kernel", reasons[0]), _is_counted.enter(True):
        return original()


@HOOK.around(_LOAD_BINARY)
def _load_binary(original: Any) -> Any:
    """This second cache of TileLang's has no header in its key. It is asked before each run of nvcc or NVRTC."""
    if _cache.is_reserving():
        return None
    binary = original()
    if binary is None and not _is_counted.get():  # as for `tilelang.lower`, or an autotuner's group of kernels
        _cache.uncacheable("a TileLang kernel", _NOT_ASKED)
    return binary


@HOOK.around("tilelang:engine.callback.tvm_ffi.core._register_global_func")
def _note_function(original: Any) -> Any:
    keys.note_function(*original.arguments)
    return original()


@HOOK.around("tilelang:tvm.ir._ffi_api.RegisterOpLowerIntrinsic")
@HOOK.around("tilelang:tvm.ir._ffi_api.RegisterOpAttr")
@HOOK.around("tilelang:tvm.ir._ffi_api.OpSetAttr")
@HOOK.around("tilelang:tvm.ir._ffi_api.OpResetAttr")
def _note_rule(original: Any) -> Any:
    keys.note_rule(*original.arguments)
    return original()


def _folder_of(own_cache: Any, key: str) -> Path:
    path_of = getattr(own_cache, "_get_write_cache_path", None) or own_cache._get_cache_path  # noqa: SLF001 (no public way)
    return Path(path_of(key))
