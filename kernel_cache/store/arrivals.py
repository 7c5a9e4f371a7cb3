"""How a kernel gets into a cache after a miss: from another process, from the remote, or from a build.

A process that only hits never imports this.
"""

import os
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

from kernel_cache.errors import KernelCacheError, MissError, UntrustedError
from kernel_cache.pack.pack import KernelPack
from kernel_cache.store.cache import KernelCache, checked_pack, identify
from kernel_cache.store.counters import TIER_REMOTE
from kernel_cache.store.key import KernelKey
from kernel_cache.store.lookup import Miss
from kernel_cache.store.placement import Request
from kernel_cache.store.tree import split_archive


class Arrivals:
    def __init__(self, cache: KernelCache) -> None:
        # No cycle, so that a cache that is dropped writes its counts at once.
        self._cache: KernelCache = weakref.proxy(cache)
        self._lookup = cache._lookup

    def local_turn(self, name: str, has_arrived: Callable[[], bool]) -> AbstractContextManager[None]:
        will_store = self._cache._writable and (self._cache._has_remote or not self._cache._no_compile)
        return self._cache._writer.turn_to_build(name, has_arrived) if will_store else nullcontext()

    @contextmanager
    def turn(self, key: KernelKey | str) -> Iterator[KernelPack | None]:
        """After a miss: the pack that somebody else has made meanwhile, or None and the turn to build it."""
        name, digest = identify(key)
        with ExitStack() as turns:
            turns.enter_context(self.local_turn(name, lambda: self._lookup.find(name, digest)[1] is not None))
            tier, pack, miss = self._lookup.find(name, digest)
            if pack is None and digest is not None and self._cache._has_remote:
                tier, miss = TIER_REMOTE, miss or Miss()

                def is_shared() -> bool:
                    nonlocal pack
                    pack = pack or self._cache._fleet.fetch(name, digest, miss)
                    return pack is not None

                if not is_shared() and not self._cache._no_compile:
                    turns.enter_context(self._cache._fleet.turn_to_build(name, is_shared))
                pack = pack and self.keep(name, pack)
            self._cache._record(name, tier, pack, miss, report=False)
            yield pack
        if pack is None or tier is TIER_REMOTE:
            self.settle(name)

    def request(
        self, name: str, key: object, pack: KernelPack, replace: bool = False, build_ms: int | None = None
    ) -> Request:
        def is_trusted(present: KernelPack) -> bool:
            try:
                self._lookup.is_usable(name, present)
            except UntrustedError:
                return False
            return True

        return Request(name, key if isinstance(key, KernelKey) else None, pack, replace, build_ms, is_trusted)

    def keep(self, name: str, fetched: KernelPack) -> KernelPack:
        """Store a remote's entry. Whatever has its name here was of no use."""
        if not self._cache._writable:
            return fetched
        stored = self._cache._writer.keep(self.request(name, None, fetched, replace=True)).pack
        return fetched if stored.path is None else stored

    def share(self, key: KernelKey | str, pack: KernelPack, replace: bool) -> None:
        # What came from elsewhere is not signed or passed on without being asked for.
        if self._cache._has_remote and isinstance(key, KernelKey) and not pack._is_imported():
            self._cache._fleet.upload(key.name, pack, key._request(), replace=replace)

    def settle(self, name: str) -> None:
        if self._cache._writable:
            self._cache._writer.settle(name)

    def require_compiling(self, name: str) -> None:
        self._report_absent_layers()
        if self._cache._no_compile:
            source = self._cache._settings.sources.get("no_compile", "")
            setting = source if source.startswith("KCACHE") else "no_compile"
            raise MissError(f"{name}: is not in the cache at {self._cache.path}, and {setting} forbids compiling it")

    def build(self, key: KernelKey | str, build: Callable[[], KernelPack]) -> KernelPack:
        name, _ = identify(key)
        self.require_compiling(name)
        started = time.monotonic()
        return self.store_built(key, checked_pack(build(), name), time.monotonic() - started)

    def store_built(self, key: KernelKey | str, pack: KernelPack, seconds: float, replace: bool = False) -> KernelPack:
        name, _ = identify(key)
        request = self.request(name, key, pack, replace, self.count_build(seconds))
        self._lookup.forget(name)
        stored = self._cache._writer.store(request).pack if self._cache._writable else request.sealed(None)
        if self._lookup.is_rejected(stored) and stored != pack:
            stored = request.sealed(None)  # the rejected entry could not be deleted, and it must not win
        self._lookup.accept(stored)
        self.share(key, stored, replace)
        return stored

    def count_build(self, seconds: float) -> int:
        self._cache._counters.add("builds")
        self._cache._counters.add("build_ms", milliseconds := round(seconds * 1000))
        self._cache._counters.flush_run()
        return milliseconds

    def _report_absent_layers(self) -> None:
        """Only when one costs a build, since a layer may be listed for hosts that have it."""
        settings = self._cache._settings
        for layer in () if settings.disable else settings.layers:
            if not os.path.exists((split_archive(layer) or [layer])[0]):
                self._cache._reporter.trouble(
                    KernelCacheError(f"{layer}: there is no such layer"), "going on without it"
                )
