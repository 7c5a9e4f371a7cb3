"""JAX: every program that it compiles, however quickly, and with no cache folder set.

These hooks hand each step of JAX's `compile_or_get_cached` to a `Program`, in place of JAX's own cache.
"""

from contextlib import closing
from contextvars import ContextVar
from functools import partial
from typing import Any

from kernel_cache import RuntimeHook
from kernel_cache.integrations.jax_key import XLA_CACHES, extensions
from kernel_cache.integrations.jax_program import Program, cache

HOOK = RuntimeHook("jax", oldest="0.10", newest="0.10")

_program: ContextVar[Program | None] = ContextVar("program", default=None)


def hook_compiler(compiler: Any) -> None:
    compiling = "backend computation devices compile_options host_callbacks executable_devices pgle_profiler"
    reading = "module_name cache_key compile_options backend executable_devices"
    writing = "cache_key compile_time_secs module_name backend executable host_callbacks"
    hashing = "module devices compile_options backend ignore_callbacks"
    HOOK.replace(compiler, "compile_or_get_cached", compiling, partial(_compile_or_get_cached, compiler))
    HOOK.replace(compiler, "_is_executable_in_cache", "backend cache_key", _is_cached)
    HOOK.replace(compiler, "_cache_read", reading, _read)
    HOOK.replace(compiler, "_cache_write", writing, partial(_write, compiler))
    HOOK.replace(compiler, "backend_compile_and_load", None, _count_what_is_not_cached)
    HOOK.replace(compiler.compilation_cache, "get_cache_key", hashing, _key_without_folders)
    extensions.watch(compiler.lib._xla, compiler.xc)  # noqa: SLF001 (jaxlib has no public name for it)


def _compile_or_get_cached(
    compiler: Any,
    original: Any,
    backend: Any,
    computation: Any,
    devices: Any,
    compile_options: Any,
    host_callbacks: Any,
    executable_devices: Any,
    pgle_profiler: Any = None,
) -> Any:
    with closing(Program(compiler, backend, computation, devices, compile_options, executable_devices)) as program:
        program.prepare(has_callbacks=bool(host_callbacks))
        token = _program.set(program)
        try:
            executable = original(
                backend, computation, devices, compile_options, host_callbacks, executable_devices, pgle_profiler
            )
        finally:
            _program.reset(token)
        program.finish(executable)
    return executable


def _current() -> Program:
    program = _program.get()
    if program is None:
        raise LookupError("its cache is read from an unknown place")
    return program


def _is_cached(_original: Any, _backend: Any, cache_key: str) -> bool:
    return _current().is_cached(cache_key)


def _read(_original: Any, _name: str, cache_key: str, options: Any, _backend: Any, _devices: Any) -> tuple[Any, int]:
    return _current().load(cache_key, options)


def _write(compiler: Any, original: Any, *arguments: Any) -> None:
    """`Program.finish` does the storing. JAX's own step is also where it compares a compile with its own cache."""
    if compiler.config.compilation_cache_check_contents.value:
        original(*arguments)


def _count_what_is_not_cached(original: Any, *arguments: Any, **options: Any) -> Any:
    program = _program.get()
    if program is None or not program.note_compile():
        cache.uncacheable("a JAX program", "JAX compiles it without asking its cache")
    return original(*arguments, **options)


def _key_without_folders(
    original: Any, module: Any, devices: Any, compile_options: Any, *more: Any, **options: Any
) -> Any:
    """With a cache folder set, JAX hashes the paths of XLA's own caches in it, which no other node has."""
    debug = compile_options.executable_build_options.debug_options
    paths = {name: getattr(debug, name) for name in XLA_CACHES}
    try:
        for name in paths:
            setattr(debug, name, "")
        return original(module, devices, compile_options, *more, **options)
    finally:
        for name, path in paths.items():
            setattr(debug, name, path)
