"""Numba: the functions that have `cache=True`.

The key follows constants, arrays, types, options, signatures, callees, overloads, jitclasses and ufuncs. A function
that uses `numba.literally` always has one miss.
"""

import itertools
import os
import weakref
from importlib import import_module
from typing import Any

from kernel_cache import RuntimeHook

from .compile import Compile, FunctionCompile, WrapperCompile, compiling, refuse

HOOK = RuntimeHook("numba", feature="functions", builds_in=["numba:core.caching.Cache.load_overload"])
# Numba imports these only when it first needs them.
HOOK.on_import("numba")(lambda _numba: [import_module(f"numba.core.{name}") for name in ("ccallback", "generators")])

_to_compile_again: "weakref.WeakSet[Any]" = weakref.WeakSet()


@HOOK.around("numba:core.dispatcher.Dispatcher.compile", knows="sig")
@HOOK.around("numba:core.ccallback.CFunc.compile", knows="")
def _compile_function(original: Any, self: Any) -> Any:
    return _run(FunctionCompile(vars(self)["_cache"], self, vars(self)["_compiler"]), original)


@HOOK.around("numba:np.ufunc.ufuncbuilder.UFuncDispatcher._compile_core", knows="sig")
def _compile_ufunc_kernel(original: Any, self: Any, flags: Any, locals: Any) -> Any:
    return _run(FunctionCompile(self.cache, self, flags=flags, local_types=locals), original)


@HOOK.around("numba:np.ufunc.wrappers._GufuncWrapper._compile_wrapper", knows="wrapper_name")
def _compile_gufunc_wrapper(original: Any, self: Any) -> Any:
    return _run(WrapperCompile(self), original)


def _run(this: Compile, original: Any) -> Any:
    with compiling.enter(this):
        return original()


# Functions without `cache=True` have a NullCache. Their code ends up in the entries of their callers.
@HOOK.around("numba:core.caching.Cache.load_overload", knows="")
@HOOK.around("numba:core.caching.NullCache.load_overload", knows="")
def _load(_original: Any, self: Any, sig: Any, target_context: Any) -> Any:
    this = compiling.get()
    if this is not None and this.numba_cache is self:
        return this.load(sig, target_context, is_forced=self in _to_compile_again)
    if vars(self).get("_enabled"):
        refuse(self, "it is compiled by a kind of dispatcher that kcache does not know")
    return None


@HOOK.around("numba:core.caching.Cache.save_overload", knows="")
@HOOK.around("numba:core.caching.NullCache.save_overload", knows="")
def _save(_original: Any, self: Any, sig: Any, data: Any = None, cres: Any = None) -> None:
    """The two classes have different names for the result."""
    this = compiling.get()
    if this is not None and this.numba_cache is self:
        this.save(sig, data or cres)


@HOOK.around("numba:core.caching.Cache.flush", knows="")
def _flush(_original: Any, self: Any) -> None:
    _to_compile_again.add(self)


@HOOK.around("numba:core.cpu.CPUContext.compile_subroutine")
def _compile_helper(original: Any, self: Any) -> Any:
    """Keep Numba's own helpers, such as complex division, apart by the options that they are compiled with.

    Numba gives every caller the helper that it made for the first. So one function's `fastmath` would reach the entry
    of another, whose key cannot tell.
    """
    fastmath = frozenset(self.fastmath.flags if self.fastmath else ())
    helpers = self.cached_internal_func
    context_options = fastmath, self.enable_boundscheck, self.enable_debuginfo, self.enable_nrt
    self.cached_internal_func = helpers.setdefault(context_options, {})
    try:
        return original()
    finally:
        self.cached_internal_func = helpers


@HOOK.around("numba:core.generators.GeneratorDescriptor.from_generator_fndesc")
def _number_generator(original: Any, fndesc: Any) -> Any:
    """The symbol of a generator's steps has only an address to tell it from others, and forks share addresses."""
    descriptor = original()
    descriptor.mangled_name += f".{fndesc.uid}"
    return descriptor


@HOOK.on_import("numba")
def _number_symbols_afresh(numba: Any) -> None:
    """Numba counts its symbols from 1 in each process. Of two functions with one symbol, only the first would run."""
    identities = numba.core.bytecode.FunctionIdentity

    def begin_anywhere() -> None:
        identities._unique_ids = itertools.count(int.from_bytes(os.urandom(10)))  # noqa: SLF001 (no public way)

    if "_unique_ids" not in vars(identities):
        raise LookupError("it numbers its symbols in another way")
    begin_anywhere()
    os.register_at_fork(after_in_child=begin_anywhere)
