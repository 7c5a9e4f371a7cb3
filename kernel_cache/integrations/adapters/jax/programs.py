"""JAX: every program that it compiles, however quickly, and with no cache folder set.

These patches hand each step of JAX's `compile_or_get_cached` to a `Program`, in place of JAX's own cache.
"""

from typing import Any

from kernel_cache import RuntimeHook

from .key import XLA_CACHES, check_own_key, extensions, is_set
from .program import Program, cache, compiling

_COMPILER = "jax._src.compiler"
HOOK = RuntimeHook("jax", feature="programs", builds_in=[f"{_COMPILER}:compile_or_get_cached"])


@HOOK.around(f"{_COMPILER}:compile_or_get_cached", knows="devices executable_devices host_callbacks pgle_profiler")
def _compile_or_get_cached(original: Any, backend: Any, computation: Any, compile_options: Any, **more: Any) -> Any:
    """The oldest versions take only `devices`, and the newest only `executable_devices`."""
    runs_on = more.get("executable_devices")
    devices = list(more["devices"].flat if "devices" in more else more["executable_devices"])
    program = Program(backend, computation, devices, compile_options, runs_on, more["host_callbacks"])
    with compiling.enter(program):
        program.prepare()
        executable = original()
        program.finish(executable)
    return executable


@HOOK.around(f"{_COMPILER}:_is_executable_in_cache", knows="backend")
def _is_cached(_original: Any, cache_key: str) -> bool:
    return compiling.current().is_cached(cache_key)


@HOOK.around(f"{_COMPILER}:_cache_read", knows="module_name backend executable_devices host_callbacks")
def _read(_original: Any, cache_key: str, compile_options: Any) -> tuple[Any, int]:
    return compiling.current().load(cache_key, compile_options)


@HOOK.around(f"{_COMPILER}:_cache_write")
def _write(original: Any) -> None:
    """`Program.finish` does the storing. JAX's own step is also where it compares a compile with its own cache."""
    if is_set("compilation_cache_check_contents"):
        original()


@HOOK.around(f"{_COMPILER}:backend_compile_and_load|backend_compile")
def _count_what_is_not_cached(original: Any) -> Any:
    program = compiling.get()
    if program is not None and program.note_compile():
        return original()
    with cache.uncacheable("a JAX program", "JAX compiles it without asking its cache"):
        return original()


@HOOK.around(f"{_COMPILER}:compilation_cache.get_cache_key")
def _key_without_folders(original: Any, compile_options: Any) -> Any:
    """With a cache folder set, JAX hashes the paths of XLA's own caches in it, which no other node has."""
    if HOOK.is_newer_than_tested:
        check_own_key(original, compile_options)
    debug = compile_options.executable_build_options.debug_options
    paths = {name: getattr(debug, name) for name in XLA_CACHES}
    try:
        for name in paths:
            setattr(debug, name, "")
        return original()
    finally:
        for name, path in paths.items():
            setattr(debug, name, path)


# These functions are native, so their parameters have no names to go by.
@HOOK.around(f"{_COMPILER}:xc.register_custom_call_partitioner")
def _note_partitioner(original: Any) -> Any:
    extensions.partitioned.add(original.options.get("name") or original.arguments[0])
    return original()


@HOOK.around(f"{_COMPILER}:xc.register_custom_call_as_batch_partitionable")
def _note_batched(original: Any) -> Any:
    extensions.batched.add(original.options.get("target_name") or original.arguments[0])
    return original()


@HOOK.around(f"{_COMPILER}:lib._xla.register_xla_transform", since="0.11")
@HOOK.around(f"{_COMPILER}:lib._xla.register_xla_transform_c_api", since="0.11")
def _note_pass(original: Any) -> Any:
    extensions.has_passes = True
    return original()
