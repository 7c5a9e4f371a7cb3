"""A whole compile in one patch, for a runtime that has a function where source goes in and a binary comes out."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, TypeVar

from kernel_cache.errors import UncacheableError
from kernel_cache.integrations.kit.runtime_cache import Compiled, RuntimeCache
from kernel_cache.pack.pack import KernelPack

_Result = TypeVar("_Result")


def compile_once(
    cache: RuntimeCache,
    name: str,
    build: Callable[[], _Result],
    *,
    describe: Callable[[bool], Mapping[str, Any]],
    save: Callable[[_Result], Compiled],
    load: Callable[[KernelPack], _Result],
    target: str | None = None,
) -> _Result:
    """Return what `load` makes of the cached entry. If there is none, return what `build` gives, and `save` that.

    `describe(look_again)` returns the key's fields, or raises UncacheableError. After a build it is asked to look
    again, and nothing is stored if a header has changed meanwhile. `save` may raise that error too.
    """
    try:
        key = cache.key(name, describe(False))
    except UncacheableError as reason:
        with cache.uncacheable(name, str(reason)):
            return build()
    with cache.cache.reserve(key) as reservation:
        if reservation.pack is not None:
            return load(reservation.pack)
        result = build()
        with suppress(UncacheableError):
            if cache.key(name, describe(True)) == key:
                pack = cache.pack(name, save(result))
                reservation.store(pack.sealed(target=target) if target else pack)
        reservation.skip()
        return result
