"""`get_or_build` in steps, for a build whose key is known only once the compiler has said what it read."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext

from kernel_cache.errors import MissError
from kernel_cache.pack.pack import KernelPack
from kernel_cache.store.cache import KernelCache
from kernel_cache.store.key import KernelKey
from kernel_cache.store.lookup import ABSENT
from kernel_cache.store.records import RECORD_SUFFIX, Group, Result, read_results, with_result


class RecordedBuilds:
    def __init__(self, cache: KernelCache) -> None:
        self._cache = cache
        self._groups: dict[str, Group] = {}
        # Why a base key's entry could not be used, kept until its build counts the miss.
        self._miss_reasons: dict[str, str] = {}

    def results(self, base: KernelKey) -> Iterator[Result]:
        """The recorded results, newest first, tier by tier."""
        for root in self._cache._lookup.roots:
            yield from read_results(root, base, self._groups)

    def entry(self, base: KernelKey, digest: str, *, counted: bool) -> KernelPack | None:
        name = f"{base.label}_{digest[:32]}"
        tier, pack, miss = self._cache._lookup.find(name, digest)
        if counted and pack is not None:
            self._cache._record(name, tier, pack, miss)
        elif counted and miss is not None:
            self._miss_reasons[base.digest] = miss.reason
            self._cache._report_faults(miss)
        return pack

    def turn(self, base: KernelKey, has_arrived: Callable[[], bool]) -> AbstractContextManager[None]:
        """Wait until nobody else is building under this base key."""
        try:
            self._cache._require_compiling(base.label)
        except MissError:
            self._count_miss(base)
            raise
        return self._cache._writer.turn_to_build(base.name, has_arrived) if self._cache._writable else nullcontext()

    def store(
        self,
        base: KernelKey,
        groups: Mapping[str, Group],
        key: KernelKey,
        pack: KernelPack,
        seconds: float,
        replace: bool,
    ) -> KernelPack:
        """The entry first, so that a record never leads to one that is still to come."""
        cache = self._cache
        self._count_miss(base)
        stored = cache._store_built(key, pack, seconds, replace=replace)
        if stored.path is not None:
            record = with_result(os.path.dirname(stored.path), base, key.digest, groups)
            cache._writer.save_record(base.name + RECORD_SUFFIX, record)
        return stored

    def count_uncacheable(self, seconds: float) -> None:
        self._cache._counters.add("misses.uncacheable")
        self._cache._count_build(seconds)

    def settle(self, pack: KernelPack) -> None:
        """Call it after a store, once the turn is over."""
        if pack.path is not None and self._cache._writable:
            self._cache._writer.settle(pack.name)

    def _count_miss(self, base: KernelKey) -> None:
        self._cache._counters.add(f"misses.{self._miss_reasons.pop(base.digest, ABSENT)}")
