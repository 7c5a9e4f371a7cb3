"""Keeping a cache within its limits without a scan per insert.

Writers add what they store to a shared tally. The one that takes it past a limit scans once, and evicts to
well below the limit, so that the next scan is a fixed share of the cache away.

The size is `base + added`. Writers only ever add to `added`, and an evictor only ever sets `base`, so
writers can go on during a scan, and two evictors that no lock kept apart do not subtract twice.
"""

import os
import time
from collections.abc import Mapping
from contextlib import suppress
from math import inf

from kernel_cache.store.counters import Counters
from kernel_cache.store.directory import Directory
from kernel_cache.store.entry_files import Author
from kernel_cache.store.inventory import Item, remove_dead_records, remove_if_unchanged, take_inventory, trim
from kernel_cache.store.locks import EntryLock
from kernel_cache.store.settings import DEFAULT_MAX_SIZE, SETTINGS_FILE, Settings
from kernel_cache.store.sweep import sweep

Amount = tuple[float, float]  # bytes and entries

_EVICT_DOWN_TO = 0.8
# While one writer evicts, the others go on until the cache is this far over, and then wait for it.
_TOLERATED = 1.02
_EVICTOR_WAIT_SECONDS = 10.0
_RECOUNT_SECONDS = 86400  # finds entries that were copied in or deleted by hand
_PUBLISH_EVERY = 256
_FRESH_SECONDS = 0.1
_RUN_STARTS_AT = 64
_UNPUBLISHED_SHARE = 0.005
_EVICTION_LOCK = ".eviction"  # no entry has a hidden name


def limits_of(settings: Settings, directory: Directory) -> Amount:
    """The most bytes and entries that the directory may hold; infinite where there is no limit."""
    max_size = settings.max_size
    if max_size is None:
        is_ours = directory.is_ours() or not os.path.lexists(directory.root)
        max_size = DEFAULT_MAX_SIZE if is_ours and settings.file_error is None else 0
    return max_size or inf, settings.max_entries or inf


class Limiter:
    def __init__(self, directory: Directory, settings: Settings, counters: Counters) -> None:
        self._directory = directory
        self._settings = settings
        self._counters = counters
        # What the last eviction could not delete. Without this, each insert would scan again.
        self._stuck = (0.0, 0.0)
        self._settings_path = os.path.join(directory.root, SETTINGS_FILE)
        self._known: tuple[object, float, Amount] | None = None
        self._inserts = 0
        self._pid = os.getpid()
        # Until when, and up to which counts of its own, this process may keep its inserts to itself.
        self._room_until = 0.0
        self._room = (0.0, 0.0)

    def limits(self) -> Amount:
        """As they are now, so that a running process does not trim a cache whose limits were just raised."""
        try:
            status = os.stat(self._settings_path)
            stamp: object = (status.st_ino, status.st_size, status.st_ctime_ns)
        except OSError as error:
            stamp = error.errno
        now = time.monotonic()
        # A file can change twice within one tick of its clock, and the directory can lose its tag.
        if self._known is None or self._known[0] != stamp or now - self._known[1] > _FRESH_SECONDS:
            self._known = (stamp, now, limits_of(self._settings.refreshed(), self._directory))
        return self._known[2]

    def can_wait(self) -> bool:
        """Whether this is a run of inserts, and those not yet in the tally are too few to matter."""
        if self._pid != os.getpid():  # a forked child counts from nothing, so its parent's room is not its own
            self._pid, self._inserts, self._room_until = os.getpid(), 0, 0.0
        self._inserts += 1
        if self._inserts < _RUN_STARTS_AT or self._known is None or time.monotonic() > self._room_until:
            return False
        own = self._counters.own
        return own("added_bytes") < self._room[0] and own("added_entries") < self._room[1]

    def enforce(self, limits: Amount, newest: str) -> None:
        """Publish this process's counts and evict if that is due, sparing the entry `newest`."""
        totals = self._counters.flush()
        own = (self._counters.own("added_bytes"), self._counters.own("added_entries"))
        size, count = (
            added + min(limit * _UNPUBLISHED_SHARE, limit - used)
            for added, limit, used in zip(own, limits, _usage(totals), strict=True)
        )
        self._room, self._room_until = (size, count), time.monotonic() + _FRESH_SECONDS
        if limits == (inf, inf) or not self._is_due(totals, limits):
            return

        left_to_the_evictor = False

        def is_tolerable(_waited: float) -> bool:
            nonlocal left_to_the_evictor
            left_to_the_evictor = not _exceeds(_usage(self._counters.totals()), limits, _TOLERATED)
            return left_to_the_evictor

        with EntryLock.of(self._directory, _EVICTION_LOCK, for_build=True) as lock:
            with suppress(OSError):  # without locks, several writers may scan at once
                lock.acquire(_EVICTOR_WAIT_SECONDS, is_tolerable)
            if not left_to_the_evictor and self._is_due(totals := self._counters.totals(), limits):
                self._evict(totals, limits, newest)

    def _is_due(self, totals: Mapping[str, int], limits: Amount) -> bool:
        if abs(time.time() - totals.get("counted_at", 0)) > _RECOUNT_SECONDS:
            return True
        return _exceeds(_usage(totals), (max(limits[0], self._stuck[0]), max(limits[1], self._stuck[1])))

    def _evict(self, before: Mapping[str, int], limits: Amount, newest: str) -> None:
        sweep(self._directory)
        items = [item for item in take_inventory(self._directory) if item.author is Author.KCACHE]
        size, count = sum(item.size for item in items), len(items)
        failures: list[OSError] = []

        def evict(item: Item) -> bool:
            try:
                if item.name != newest and remove_if_unchanged(self._directory, item):
                    self._counters.add("evictions")
                    return True
            except OSError as error:
                failures[:] = [error]
            return not os.path.lexists(self._directory.base(item.name) + ".json")

        # If the tally overstated the cache, evict all the same: the next scan could be due at once.
        if _exceeds((size, count), limits) or (before.get("counted_at") and _exceeds(_usage(before), limits)):
            for item in trim(items, limits[0] * _EVICT_DOWN_TO, limits[1] * _EVICT_DOWN_TO, evict):
                size, count = size - item.size, count - 1
                if count % _PUBLISH_EVERY == 0:
                    self._publish(before, size, count)
        remove_dead_records(self._directory)
        self._stuck = (0.0, 0.0)
        if failures and _exceeds((size, count), limits):
            room = 1 - _EVICT_DOWN_TO
            self._stuck = (size + room * limits[0], count + room * limits[1])
        self._publish(before, size, count)
        if failures:
            raise failures[0]

    def _publish(self, before: Mapping[str, int], size: int, count: int) -> None:
        """Record that the cache holds this much, plus whatever writers have added since `before`."""
        now = self._counters.totals()
        # The smaller of the two, in case the tally was deleted during the scan.
        bases = {
            f"base_{unit}": amount - min(before.get(f"added_{unit}", 0), now.get(f"added_{unit}", 0))
            for unit, amount in (("bytes", size), ("entries", count))
        }
        self._counters.flush({**bases, "counted_at": int(time.time())})


def _usage(totals: Mapping[str, int]) -> Amount:
    size, count = (totals.get(f"base_{unit}", 0) + totals.get(f"added_{unit}", 0) for unit in ("bytes", "entries"))
    return size, count


def _exceeds(usage: Amount, limits: Amount, factor: float = 1.0) -> bool:
    return usage[0] > limits[0] * factor or usage[1] > limits[1] * factor
