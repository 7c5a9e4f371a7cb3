"""`get_or_build` in steps, for a build whose key is known only once the compiler has said what it read."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext

from kernel_cache.errors import MissError
from kernel_cache.pack.pack import KernelPack
from kernel_cache.store.cache import KernelCache
from kernel_cache.store.counters import TIER_REMOTE
from kernel_cache.store.key import KernelKey
from kernel_cache.store.lookup import ABSENT, Miss
from kernel_cache.store.records import RECORD_SUFFIX, Group, Result, entry_name, is_well_formed, read_results


class RecordedBuilds:
    def __init__(self, cache: KernelCache) -> None:
        self._cache = cache
        self._groups: dict[str, Group] = {}
        # Why a base key's entry could not be used, kept until its build counts the miss.
        self._miss_reasons: dict[str, str] = {}
        # No signature covers a record, so with trusted keys each result must be checked against its entry.
        self.is_wary = cache._settings.trusted_keys is not None

    def results(self, base: KernelKey) -> Iterator[Result]:
        """The recorded results, newest first, tier by tier."""
        for tree in self._cache._lookup.trees:
            results = read_results(tree, base, {} if self.is_wary else self._groups)
            yield from filter(is_well_formed, results) if self.is_wary else results

    def remote_results(self, base: KernelKey) -> list[Result]:
        return self._cache._fleet.results(base) if self._cache._has_remote else []

    def entry(self, base: KernelKey, digest: str, *, is_remote: bool) -> tuple[str, KernelPack | None, Miss | None]:
        name = entry_name(base.name, digest)
        tier, pack, miss = self._cache._lookup.find(name, digest)
        if pack is None and is_remote:
            tier, miss = TIER_REMOTE, miss or Miss()
            pack = self._cache._fleet.fetch(name, digest, miss)
        return tier, pack, miss

    def note_miss(self, base: KernelKey, miss: Miss | None) -> None:
        if miss is not None and miss.reason != ABSENT:
            self._miss_reasons[base.digest] = miss.reason
            self._cache._report_faults(miss)

    def take(
        self, base: KernelKey, result: Result, found: tuple[str, KernelPack, Miss | None], *, is_remote: bool
    ) -> KernelPack:
        """Count a hit, and keep what came from the remote."""
        cache, name = self._cache, entry_name(base.name, result[0])
        tier, pack, miss = found
        cache._record(name, tier, pack, miss)
        if tier is TIER_REMOTE:
            pack = cache._arrivals.keep(name, pack)
        if is_remote and cache._writable:
            cache._writer.add_results(base.name + RECORD_SUFFIX, base.digest, [result])
        return pack

    def turn(self, base: KernelKey, has_arrived: Callable[[], bool]) -> AbstractContextManager[None]:
        """Wait until nobody else in this directory is building or fetching under this base key."""
        return self._cache._arrivals.local_turn(base.name, has_arrived)

    def fleet_turn(self, base: KernelKey, has_arrived: Callable[[], bool]) -> AbstractContextManager[None]:
        """Wait until no other host is building under this base key."""
        try:
            self._cache._arrivals.require_compiling(base.label)
        except MissError:
            self._count_miss(base)
            raise
        return self._cache._fleet.turn_to_build(base.name, has_arrived) if self._cache._has_remote else nullcontext()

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
        cache, result = self._cache, (key.digest, dict(groups))
        self._count_miss(base)
        stored = cache._arrivals.store_built(key, pack, seconds, replace=replace)
        if stored.path is not None:
            cache._writer.add_results(base.name + RECORD_SUFFIX, base.digest, [result])
        if cache._has_remote:
            cache._fleet.upload_result(base, result)
        return stored

    def count_uncacheable(self, seconds: float) -> None:
        self._cache._counters.add("misses.uncacheable")
        self._cache._arrivals.count_build(seconds)

    def settle(self, pack: KernelPack) -> None:
        """Call it after a store, once the turn is over."""
        if pack.path is not None and self._cache._writable:
            self._cache._writer.settle(pack.name)

    def _count_miss(self, base: KernelKey) -> None:
        self._cache._counters.add(f"misses.{self._miss_reasons.pop(base.digest, ABSENT)}")
