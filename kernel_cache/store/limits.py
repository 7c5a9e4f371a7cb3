"""Keeping a cache within its limits without a scan per insert.

Writers add what they store to a shared tally. The one that takes it past a limit scans once, corrects the
tally, and evicts to well below the limit, so that the next scan is a fixed share of the cache away.
"""

import time
from collections.abc import Mapping
from math import inf

from kernel_cache.store.counters import Counters
from kernel_cache.store.directory import Directory
from kernel_cache.store.entry_files import Author
from kernel_cache.store.inventory import Item, remove_if_unchanged, take_inventory, trim
from kernel_cache.store.locks import EntryLock
from kernel_cache.store.settings import DEFAULT_MAX_SIZE, Settings
from kernel_cache.store.sweep import sweep

_EVICT_DOWN_TO = 0.8
# While one writer evicts, the others go on until the cache is this far over, and then wait for it.
_TOLERATED = 1.04
_EVICTOR_WAIT_SECONDS = 10.0
_RECOUNT_SECONDS = 86400  # finds entries that were copied in or deleted by hand
_PUBLISH_EVERY = 256
_EVICTION_LOCK = ".eviction"  # no entry has a hidden name


def limits_of(settings: Settings, directory: Directory) -> tuple[float, float]:
    """The most bytes and entries that the directory may hold; infinite where there is no limit."""
    max_size = settings.max_size
    if max_size is None:
        max_size = DEFAULT_MAX_SIZE if settings.file_error is None and directory.is_ours() else 0
    return max_size or inf, settings.max_entries or inf


class Limiter:
    def __init__(self, directory: Directory, settings: Settings, counters: Counters) -> None:
        self._directory = directory
        self._settings = settings
        self._counters = counters
        # What the last eviction could not delete. Without this, each insert would scan again.
        self._stuck = (0.0, 0.0)

    def limits(self) -> tuple[float, float]:
        # Read each time, so that a running process does not trim a cache whose limits were just raised.
        return limits_of(self._settings.refreshed(), self._directory)

    def enforce(self, limits: tuple[float, float], newest: str) -> None:
        """Publish this process's counts and evict if that is due, sparing the entry `newest`."""
        totals = self._counters.flush()
        if limits == (inf, inf) or not self._is_due(totals, limits):
            return

        def is_tolerable(_waited: float) -> bool:
            return not _exceeds(self._counters.totals(), limits, _TOLERATED)

        with EntryLock.of(self._directory, _EVICTION_LOCK) as lock:
            try:
                if not lock.acquire(_EVICTOR_WAIT_SECONDS, is_tolerable) and is_tolerable(0):
                    return
            except OSError:
                pass  # without locks, several writers may scan at once
            totals = self._counters.totals()
            if self._is_due(totals, limits):
                self._evict(totals, limits, newest)

    def _is_due(self, totals: Mapping[str, int], limits: tuple[float, float]) -> bool:
        if abs(time.time() - totals.get("counted_at", 0)) > _RECOUNT_SECONDS:
            return True
        return _exceeds(totals, (max(limits[0], self._stuck[0]), max(limits[1], self._stuck[1])))

    def _evict(self, totals: Mapping[str, int], limits: tuple[float, float], newest: str) -> None:
        sweep(self._directory)
        items = [item for item in take_inventory(self._directory) if item.author is Author.KCACHE]
        counted = {"bytes": sum(item.size for item in items), "entries": len(items)}
        # A correction, not an assignment: other writers have been adding to the tally during the scan.
        for name, amount in counted.items():
            self._counters.add(name, amount - totals.get(name, 0))
        failures: list[OSError] = []

        def evict(item: Item) -> bool:
            try:
                return item.name != newest and remove_if_unchanged(self._directory, item)
            except OSError as error:
                failures[:] = [error]
                return False

        # If the tally overstated the cache, evict all the same: the next scan would be due at once.
        if _exceeds(counted, limits) or ("counted_at" in totals and _exceeds(totals, limits)):
            targets = (limit * _EVICT_DOWN_TO for limit in limits)
            for done, item in enumerate(trim(items, next(targets), next(targets), evict), 1):
                self._counters.add("evictions")
                for name, amount in (("bytes", item.size), ("entries", 1)):
                    self._counters.add(name, -amount)
                    counted[name] -= amount
                if done % _PUBLISH_EVERY == 0:
                    self._counters.flush()
        self._stuck = (0.0, 0.0)
        if failures and _exceeds(counted, limits):
            room = 1 - _EVICT_DOWN_TO
            self._stuck = (counted["bytes"] + room * limits[0], counted["entries"] + room * limits[1])
        self._counters.flush({"counted_at": int(time.time())})
        if failures:
            raise failures[0]


def _exceeds(totals: Mapping[str, int], limits: tuple[float, float], factor: float = 1.0) -> bool:
    return totals.get("bytes", 0) > limits[0] * factor or totals.get("entries", 0) > limits[1] * factor
