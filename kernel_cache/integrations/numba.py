"""Numba: the functions that have `cache=True`."""

import inspect
import itertools
import os
import weakref
from contextvars import ContextVar
from importlib import import_module
from typing import Any

from kernel_cache import RuntimeHook
from kernel_cache.integrations.numba_compile import Compile, FunctionCompile, WrapperCompile, refuse

HOOK = RuntimeHook("numba", oldest="0.68", newest="0.68")

_current: ContextVar[Compile | None] = ContextVar("numba compile", default=None)
_to_compile_again: "weakref.WeakSet[Any]" = weakref.WeakSet()


def hook_cache_files(_numba: Any) -> None:
    caching = import_module("numba.core.caching")
    if not hasattr(caching, "_hash_source_file"):
        raise LookupError("it tells a source file by its time, which differs from node to node")
    # Functions without `cache=True` have a NullCache. Their code ends up in the entries of their callers.
    for numba_cache in (caching.Cache, caching.NullCache):
        HOOK.replace(numba_cache, "load_overload", "self sig target_context", _load)
        HOOK.replace(numba_cache, "save_overload", None, _save)
    HOOK.replace(caching.Cache, "flush", "self", lambda _original, self: _to_compile_again.add(self))

    HOOK.replace(import_module("numba.core.dispatcher").Dispatcher, "compile", "self sig", _compile_function)
    HOOK.replace(import_module("numba.core.ccallback").CFunc, "compile", "self", _compile_function)
    kernels = import_module("numba.np.ufunc.ufuncbuilder").UFuncDispatcher
    HOOK.replace(kernels, "_compile_core", "self sig flags locals", _compile_ufunc_kernel)
    wrappers = vars(import_module("numba.np.ufunc.wrappers"))["_GufuncWrapper"]
    HOOK.replace(wrappers, "_compile_wrapper", "self wrapper_name", _compile_gufunc_wrapper)
    HOOK.replace(import_module("numba.core.cpu").CPUContext, "compile_subroutine", None, _compile_helper)

    _number_symbols_afresh()
    os.register_at_fork(after_in_child=_number_symbols_afresh)
    generators = import_module("numba.core.generators").GeneratorDescriptor
    HOOK.replace(generators, "from_generator_fndesc", "cls func_ir fndesc gentype mangler", _number_generator)


def _number_symbols_afresh() -> None:
    """Numba counts its symbols from 1 in each process. Of two functions with one symbol, only the first would run."""
    identities = import_module("numba.core.bytecode").FunctionIdentity
    identities._unique_ids = itertools.count(int.from_bytes(os.urandom(10)))  # noqa: SLF001 (Numba has no public way)


def _number_generator(original: Any, cls: Any, func_ir: Any, fndesc: Any, gentype: Any, mangler: Any) -> Any:
    """The symbol of a generator's steps has only an address to tell it from others, and forks share addresses."""
    descriptor = original(cls, func_ir, fndesc, gentype, mangler)
    descriptor.mangled_name += f".{fndesc.uid}"
    return descriptor


def _compile_function(original: Any, self: Any, *arguments: Any, **options: Any) -> Any:
    state = vars(self)
    return _run(FunctionCompile(state["_cache"], self, state["_compiler"]), original, self, *arguments, **options)


def _compile_ufunc_kernel(original: Any, self: Any, sig: Any, flags: Any, local_types: Any) -> Any:
    this = FunctionCompile(self.cache, self, flags=flags, local_types=local_types)
    return _run(this, original, self, sig, flags, local_types)


def _compile_gufunc_wrapper(original: Any, self: Any, wrapper_name: str) -> Any:
    return _run(WrapperCompile(self), original, self, wrapper_name)


def _compile_helper(original: Any, self: Any, *arguments: Any, **options: Any) -> Any:
    """Keep Numba's own helpers, such as complex division, apart by the options that they are compiled with.

    Numba gives every caller the helper that it made for the first. So one function's `fastmath` would reach the entry
    of another, whose key cannot tell.
    """
    fastmath = frozenset(self.fastmath.flags if self.fastmath else ())
    helpers = self.cached_internal_func
    context_options = fastmath, self.enable_boundscheck, self.enable_debuginfo, self.enable_nrt
    self.cached_internal_func = helpers.setdefault(context_options, {})
    try:
        return original(self, *arguments, **options)
    finally:
        self.cached_internal_func = helpers


def _run(this: Compile, original: Any, /, *arguments: Any, **options: Any) -> Any:
    this.outer = _current.get()
    this.frame = inspect.currentframe()
    token = _current.set(this)
    try:
        return original(*arguments, **options)
    finally:
        _current.reset(token)
        this.frame = None


def _load(_original: Any, self: Any, sig: Any, target_context: Any) -> Any:
    this = _current.get()
    if this is not None and this.numba_cache is self:
        return this.load(sig, target_context, is_forced=self in _to_compile_again)
    if vars(self).get("_enabled"):
        refuse(self, "it is compiled by a kind of dispatcher that kcache does not know")
    return None


def _save(_original: Any, self: Any, sig: Any, result: Any) -> None:
    this = _current.get()
    if this is not None and this.numba_cache is self:
        this.save(sig, result)
