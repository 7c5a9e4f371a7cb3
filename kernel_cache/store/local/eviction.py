"""Keeping a cache within its limits without a scan per insert.

Writers add what they store to the shared counters. The one that takes it past a limit begins a round of eviction, which
scans once and evicts to well below the limit, so that the next scan is a fixed share of the cache away. No insert
works on that for more than a moment: the next one that finds the cache over its limit goes on with it.

The size is `base + added`. Writers only ever add to `added`, and an evictor only ever sets `base`, so
writers can go on during a scan, and two evictors that no lock kept apart do not subtract twice.

Use is recorded as the modification time of an entry's JSON, and a time in the future is not believed. The count is
redone daily and whenever `.kcache` is lost, which picks up entries that were copied in by hand, and the share of a
writer that was killed. JSON that is too damaged to tell who wrote it is neither counted nor evicted; `prune --damaged`
removes it.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from math import inf
from typing import TYPE_CHECKING

from kernel_cache.pack.fresh import is_there
from kernel_cache.store.clock import attempts
from kernel_cache.store.counters import Counters
from kernel_cache.store.local.directory import Directory
from kernel_cache.store.local.inventory import Item, remove_if_dead, remove_if_unchanged
from kernel_cache.store.local.leftovers import sweep
from kernel_cache.store.local.locks import EntryLock
from kernel_cache.store.settings import DEFAULT_MAX_SIZE, SETTINGS_FILE, Settings

if TYPE_CHECKING:
    from kernel_cache.store.local.eviction_round import EvictionRound

Amount = tuple[float, float]  # bytes and entries

_EVICT_DOWN_TO = 0.8
# While one writer evicts, the others go on until the cache is this far over, and then wait for it.
_TOLERATED = 1.02
_EVICTOR_WAIT_SECONDS = 0.1
_MOST_OVER = 1.1
# An insert's turn at a round. It takes some steps however slow they are, or eviction might not keep up.
_TURN_SECONDS, _FEWEST_STEPS = 0.1, 16
_RECOUNT_SECONDS = 86400  # finds entries that were copied in or deleted by hand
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


class Evictor:
    """Knows the limits of a directory, and evicts when an insert has passed them."""

    def __init__(self, directory: Directory, settings: Settings, counters: Counters) -> None:
        self._directory = directory
        self._clock = directory.clock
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
        now = self._clock.monotonic()
        # A file can change twice within one tick of its clock, and the directory can lose its tag.
        if self._known is None or self._known[0] != stamp or now - self._known[1] > _FRESH_SECONDS:
            self._known = (stamp, now, limits_of(self._settings.refreshed(), self._directory))
        return self._known[2]

    def has_room(self, size: int) -> bool:
        used_bytes, used_entries = _usage(self._counters.totals())
        return not _exceeds((used_bytes + size, used_entries + 1), self.limits())

    def can_wait(self) -> bool:
        """Whether this is a run of inserts, and those not yet published are too few to matter."""
        if self._pid != os.getpid():  # a forked child counts from nothing, so its parent's room is not its own
            self._pid, self._inserts, self._room_until = os.getpid(), 0, 0.0
        self._inserts += 1
        if self._inserts < _RUN_STARTS_AT or self._known is None or self._clock.monotonic() > self._room_until:
            return False
        own = self._counters.own
        return own("added_bytes") < self._room[0] and own("added_entries") < self._room[1]

    def enforce(self, limits: Amount, newest: str, *, to_the_end: bool = False) -> None:
        """Publish this process's counts and evict if that is due, sparing `newest`: for a turn, or `to_the_end`."""
        totals = self._counters.flush()
        own = (self._counters.own("added_bytes"), self._counters.own("added_entries"))
        size, count = (
            added + min(limit * _UNPUBLISHED_SHARE, limit - used)
            for added, limit, used in zip(own, limits, _usage(totals), strict=True)
        )
        self._room, self._room_until = (size, count), self._clock.monotonic() + _FRESH_SECONDS
        if limits == (inf, inf) or not self._is_due(totals, limits):
            return

        with EntryLock(self._directory, _EVICTION_LOCK, for_build=True) as lock:
            for _ in attempts(self._clock, _EVICTOR_WAIT_SECONDS, longest_pause=0.01):
                if lock.try_acquire():
                    break
                if not _exceeds(_usage(self._counters.totals()), limits, _TOLERATED):
                    return  # the holder is evicting, and the cache is not far over
            self._evict(limits, newest, 1 if to_the_end else _MOST_OVER)

    def _evict(self, limits: Amount, newest: str, most_over: float) -> None:
        """Take a turn if one is due, and more while the cache holds over `most_over` times its limits.

        Large entries can come faster than turns delete small ones, and then the limit matters more than the pause.
        """
        # A round that others began does not know what has come since, so a new one may have to follow it.
        rounds_left = 2
        totals = self._counters.totals()
        while rounds_left and self._is_due(totals, limits):
            if self._take_turn(totals, limits, newest):
                rounds_left -= 1
            totals = self._counters.totals()
            if not _exceeds(_usage(totals), limits, most_over):
                return

    def _is_due(self, totals: Mapping[str, int], limits: Amount) -> bool:
        bounds = (max(limits[0], self._stuck[0]), max(limits[1], self._stuck[1]))
        return self._is_old(totals) or _exceeds(_usage(totals), bounds)

    def _is_old(self, totals: Mapping[str, int]) -> bool:
        return abs(self._clock.time() - totals.get("counted_at", 0)) > _RECOUNT_SECONDS

    def _take_turn(self, totals: Mapping[str, int], limits: Amount, newest: str) -> bool:
        """Work on the round for a moment, and return whether it has ended."""
        steps = self._steps()
        round_ = self._current_round(totals, limits)
        now = self._directory.now()
        while not round_.is_scanned and next(steps):
            round_.scan_one(self._directory, now)
        if not round_.is_scanned:
            round_.save(self._directory)
            return False
        # If the counters overstated the cache, evict all the same: the next scan could be due at once.
        round_.was_over_limit |= _exceeds((round_.size, round_.count), limits)
        failures: list[OSError] = []
        while (item := _next_to_go(round_, limits)) and next(steps):
            round_.queue.pop()
            if item.name != newest and self._remove(item, failures):
                round_.note_deleted(item)
        self._publish(round_)
        if item is None:
            round_.discard(self._directory)
        else:
            round_.save(self._directory)
        self._stuck = (0.0, 0.0)
        if failures:
            if item is None and _exceeds((round_.size, round_.count), limits):
                room = 1 - _EVICT_DOWN_TO
                self._stuck = (round_.size + room * limits[0], round_.count + room * limits[1])
            raise failures[0]
        return item is None

    def _steps(self) -> Iterator[bool]:
        """Yield whether there is time for another step."""
        deadline = self._clock.monotonic() + _TURN_SECONDS
        yield from [True] * _FEWEST_STEPS
        while True:
            yield self._clock.monotonic() < deadline

    def _current_round(self, totals: Mapping[str, int], limits: Amount) -> EvictionRound:
        """Return the saved round, unless somebody has counted the cache since, or its count is too old."""
        from kernel_cache.store.local.eviction_round import EvictionRound  # noqa: PLC0415 (few stores evict)

        saved, counted_at = EvictionRound.load(self._directory), totals.get("counted_at", 0)
        if saved is not None and saved.counted_at == counted_at and not (saved.is_scanned and self._is_old(totals)):
            return saved
        sweep(self._directory)
        added = (totals.get("added_bytes", 0), totals.get("added_entries", 0))
        return EvictionRound(counted_at, added, bool(counted_at) and _exceeds(_usage(totals), limits))

    def _remove(self, item: Item, failures: list[OSError]) -> bool:
        """Return whether the item is gone, whoever deleted it."""
        if item.is_record:
            return remove_if_dead(self._directory, item.name)
        try:
            if remove_if_unchanged(self._directory, item):
                self._counters.add("evictions")
                return True
        except OSError as error:
            failures[:] = [error]
        return not is_there(self._directory.base(item.name) + ".json")

    def _publish(self, round_: EvictionRound) -> None:
        """Record that the cache holds what the round has counted, plus whatever writers have added since it began."""
        now = self._counters.totals()
        # The smaller of the two, in case the counters' file was deleted during the scan.
        bases = {
            f"base_{unit}": amount - min(before, now.get(f"added_{unit}", 0))
            for unit, amount, before in zip(
                ("bytes", "entries"), (round_.size, round_.count), round_.added, strict=True
            )
        }
        round_.counted_at = int(self._clock.time())
        self._counters.flush({**bases, "counted_at": round_.counted_at})


def _next_to_go(round_: EvictionRound, limits: Amount) -> Item | None:
    """A record comes just after its newest entry in the queue, and goes with it even if the rest fit by then."""
    item = round_.oldest() if round_.queue else None
    is_too_full = round_.was_over_limit and _exceeds((round_.size, round_.count), limits, _EVICT_DOWN_TO)
    return item if item is not None and (is_too_full or item.is_record) else None


def _usage(totals: Mapping[str, int]) -> Amount:
    size, count = (totals.get(f"base_{unit}", 0) + totals.get(f"added_{unit}", 0) for unit in ("bytes", "entries"))
    return size, count


def _exceeds(usage: Amount, limits: Amount, factor: float = 1.0) -> bool:
    return usage[0] > limits[0] * factor or usage[1] > limits[1] * factor
