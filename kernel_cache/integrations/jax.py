"""JAX: every program that it compiles, however quickly, and with no cache folder set."""

import threading
from functools import partial
from typing import Any

from kernel_cache import KernelKey, RuntimeCache, RuntimeHook, describe_cpu, host_target

HOOK = RuntimeHook("jax", oldest="0.10", newest="0.10")

_cache = RuntimeCache("jax")


class _Handover(threading.local):
    """Stands in for JAX's file cache, and passes one program's bytes between JAX and the functions below.

    JAX turns an error in its cache into a warning, so a MissError must be raised outside it.
    """

    data: bytes | None = None

    def get(self, _key: str) -> bytes | None:
        data, self.data = self.data, None
        return data

    def put(self, _key: str, value: bytes) -> None:
        self.data = value


_handover = _Handover()


def hook_compiler(compiler: Any) -> None:
    files = compiler.compilation_cache
    reading = "module_name cache_key compile_options backend executable_devices"
    writing = "cache_key compile_time_secs module_name backend executable host_callbacks"
    HOOK.replace(compiler, "_cache_read", reading, partial(_read, compiler))
    HOOK.replace(compiler, "_cache_write", writing, partial(_write, compiler))
    HOOK.replace(compiler, "backend_compile_and_load", None, _count_what_is_not_cached)
    HOOK.replace(files, "_get_cache", "backend", lambda _original, _backend: _handover)
    HOOK.replace(
        files, "get_cache_key", "module devices compile_options backend ignore_callbacks", _key_without_folders
    )


def _read(compiler: Any, original: Any, name: str, cache_key: str, options: Any, backend: Any, devices: Any) -> Any:
    frame = HOOK.caller(lambda frame: frame.f_code.co_name == "compile_or_get_cached")
    if frame is None:
        raise LookupError("its cache is read from an unknown place")
    if frame.f_locals["host_callbacks"]:
        _cache.uncacheable(name, "JAX keeps no program that calls back into Python")
        return None, None
    # The processes of one distributed job may compile together, and only the first of them writes.
    key, may_wait = _key(name, cache_key, backend), compiler.distributed.global_state.client is None
    if pack := _cache.get(key, building_in=frame if may_wait else None):
        _handover.data = pack.binary
        return original(name, cache_key, options, backend, devices)
    if not may_wait:
        _cache.build_alone(key)
    return None, None


def _write(compiler: Any, original: Any, cache_key: str, seconds: float, name: str, backend: Any, *more: Any) -> None:
    # JAX keeps only what was slow to compile, and a new node would compile all the rest.
    threshold = compiler.config.persistent_cache_min_compile_time_secs.value
    original(cache_key, max(seconds, threshold), name, backend, *more)
    if data := _handover.get(cache_key):
        _cache.put(_key(name, cache_key, backend), data, seconds=seconds, target=_target(backend))
    else:
        _cache.skip(_key(name, cache_key, backend))


def _count_what_is_not_cached(original: Any, *arguments: Any, **options: Any) -> Any:
    if not HOOK.caller(lambda frame: frame.f_code.co_name in ("_compile_and_write_cache", "_compile_and_share_module")):
        _cache.uncacheable("a JAX program", "JAX compiles it without asking its cache")
    return original(*arguments, **options)


def _key_without_folders(
    original: Any, module: Any, devices: Any, compile_options: Any, *more: Any, **options: Any
) -> Any:
    """With a cache folder set, JAX hashes the path of XLA's autotuning cache in it, which no other node has."""
    debug = compile_options.executable_build_options.debug_options
    folder, debug.xla_gpu_per_fusion_autotune_cache_dir = debug.xla_gpu_per_fusion_autotune_cache_dir, ""
    try:
        return original(module, devices, compile_options, *more, **options)
    finally:
        debug.xla_gpu_per_fusion_autotune_cache_dir = folder


def _target(backend: Any) -> str:
    capability = str(getattr(backend.local_devices()[0], "compute_capability", ""))  # as "9.0", or "gfx942"
    return f"sm_{capability.replace('.', '')}" if "." in capability else capability or str(backend.platform)


def _key(name: str, cache_key: str, backend: Any) -> KernelKey:
    host = {"cpu": describe_cpu(), "host": host_target()} if backend.platform == "cpu" else {}
    return _cache.key(name, {"jax": cache_key, **host})
