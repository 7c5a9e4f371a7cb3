"""What one cache object has counted and used, kept in memory until it can be written off a hit's path."""

import os
import weakref
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache, partial
from threading import RLock
from typing import TypeVar

from kernel_cache.forks import at_worker_exit
from kernel_cache.store.clock import Clock
from kernel_cache.store.counters_file import CountersFile
from kernel_cache.store.delayed import Delayed
from kernel_cache.store.key import KernelKey
from kernel_cache.store.outcomes import DIRECTORY, MEMORY, TIERS, Hit
from kernel_cache.store.run_log import BUILD, COST, HIT, MISS, REFUSAL, UNCACHEABLE, UNHOOKED, UNKEPT_TIME, RunLog
from kernel_cache.store.runtime_counts import counter_of, runtimes_file
from kernel_cache.store.unkept import UnkeptBuild

_FRESH_SECONDS = 600.0
# A server is watched while it runs, and its workers are often killed.
_DELAY_SECONDS = 1.0
_HIT_COUNTERS = {tier: f"hits.{tier}" for tier in TIERS}

_Name = TypeVar("_Name")
_live: "weakref.WeakSet[Counters]" = weakref.WeakSet()


class Counters:
    """Counts events, and notes which entries were used. `flush` adds both to what the directory's users share.

    That happens within about a second in any case. `create_directory` is for a host that has stored nothing.
    """

    def __init__(
        self, directory: str | None, writable: bool, clock: Clock, create_directory: Callable[[], None]
    ) -> None:
        self._create_directory = create_directory
        self._delayed = Delayed(_DELAY_SECONDS)
        self._file = None if directory is None else CountersFile(directory)
        self._runtimes_file = None if directory is None else runtimes_file(directory)
        self._run_log = RunLog.of_this_job()
        self._writable = writable
        self._clock = clock
        self.start_afresh()
        _watch_forks()
        _live.add(self)

    def start_afresh(self) -> None:
        """Forget all counts, as a forked child must, since its parent will write them."""
        # Counts only grow, and a flush writes the difference, so counting needs no lock.
        self._counts: defaultdict[str, int] = defaultdict(int)
        self._flushed: dict[str, int] = {}
        self._of_runtimes: defaultdict[tuple[str, str], int] = defaultdict(int)  # by runtime and counter
        self._flushed_of_runtimes: dict[tuple[str, str], int] = {}
        self._used: dict[str, None] = {}
        self._marked_at: dict[str, float] = {}  # for preloaded packs, whose own `used_at` grows old
        self._flushing = RLock()
        self._recent_builds: deque[tuple[float, float]] = deque(maxlen=1000)  # when each ended, and its own seconds

    def add(self, name: str, amount: int = 1) -> None:
        self._counts[name] += amount
        if self._delayed.due is None:
            self._flush_soon()

    def grow(self, size: int, entries: int) -> None:
        """Note a change to the cache's contents, made other than by eviction."""
        self.add("added_bytes", size)
        self.add("added_entries", entries)

    def count_miss(self, name: str, reason: str, runtime: str | None) -> None:
        self.add(f"misses.{reason}")
        self._add_to(runtime, "misses")
        if reason == "uncacheable":
            self._add_to(runtime, "uncacheable")
        if self._run_log is not None:
            self._run_log.add(MISS, runtime, name, reason=reason)

    def count_refusal(self, name: str, runtime: str | None) -> None:
        self.add("refused")
        self._add_to(runtime, "refused")
        if self._run_log is not None:
            self._run_log.add(REFUSAL, runtime, name)
        self.flush_quietly()  # a process that is refused often dies of it

    def count_uncacheable(self, runtime: str, name: str, reason: str, *, is_a_miss: bool) -> UnkeptBuild:
        """Count a compile that has no key. If it is a miss, `count_miss` has had it too."""
        if not is_a_miss:
            self._add_to(runtime, "uncacheable")
        return self._begin_unkept(UNCACHEABLE, runtime, name, reason)

    def count_unhooked(self, runtime: str, name: str, reason: str) -> UnkeptBuild:
        """Count a compile that has gone round kcache. With no `name`, there may have been any number, or none."""
        self._add_to(runtime, "unhooked")
        return self._begin_unkept(UNHOOKED, runtime, name, reason)

    def count_build(self, name: str, seconds: float, runtime: str | None) -> int:
        """Count a build, and return its milliseconds, less those of the runtimes' builds that were inside it."""
        if self._run_log is not None:
            self._run_log.add(BUILD, runtime, name, seconds=seconds)
        if runtime is not None:
            now = self._clock.monotonic()
            inside = sum(own for ended, own in list(self._recent_builds) if ended - own >= now - seconds)
            self._recent_builds.append((now, seconds := max(seconds - inside, 0)))
        self.add("builds")
        self.add("build_ms", milliseconds := round(seconds * 1000))
        self._add_to(runtime, "builds")
        self._add_to(runtime, "build_ms", milliseconds)
        return milliseconds

    def count_hit(self, hit: Hit, key: KernelKey | None) -> None:
        tier, pack = hit.tier, hit.pack
        if self._run_log is not None:
            self._run_log.add(HIT, key.runtime if key else None, hit.name, tier=tier, seconds=pack.build_ms / 1000)
        self._counts[_HIT_COUNTERS[tier]] += 1
        if build_ms := pack.build_ms:
            self._counts["saved_ms"] += build_ms
        if key is not None and key.runtime is not None:
            self._add_to(key.runtime, "hits")
            self._add_to(key.runtime, "saved_ms", build_ms)
        is_in_directory = tier is DIRECTORY or (tier is MEMORY and not pack.source.is_from_elsewhere)
        if is_in_directory and (path := pack.path) and (key is not None or pack.is_sealed):
            # A job that is killed never flushes, so an entry that looks long unused is marked at once.
            if self._clock.time() - self._marked_at.get(path, pack.used_at) < _FRESH_SECONDS:
                self._used[path] = None
            else:
                self._touch([path])
                if tier is MEMORY:
                    self._marked_at[path] = self._clock.time()
        if self._delayed.due is None:
            self._flush_soon()

    def count_cost_of_hit(self, seconds: float, runtime: str) -> None:
        """A hit in a process of its own may take longer than the compile that it saves."""
        if self._run_log is not None:
            self._run_log.add(COST, runtime, "", seconds=seconds)
        self.add("saved_ms", -round(seconds * 1000))
        self._add_to(runtime, "saved_ms", -round(seconds * 1000))

    def unmarked_uses(self) -> list[str]:
        """Return the JSON of each entry that was hit and is not yet marked as used, in the order of the hits."""
        return list(self._used)

    def own(self, name: str) -> int:
        """Return what this object has counted, flushed or not."""
        return self._counts.get(name, 0)

    def pending(self) -> dict[str, int]:
        return _changes(self._counts.copy(), self._flushed)

    def totals(self) -> dict[str, int]:
        """Return what every process has written, plus what this one has not yet."""
        with self._flushing:
            totals = {} if self._file is None else self._file.read()
            for name, amount in self.pending().items():
                totals[name] = totals.get(name, 0) + amount
            return totals

    def totals_of_runtimes(self) -> dict[str, int]:
        """Return the counts of each runtime, in the same way."""
        with self._flushing:
            totals = Counter({} if self._runtimes_file is None else self._runtimes_file.read())
            totals.update(self._pending_of_runtimes(self._of_runtimes.copy()))
            return totals

    def zero_runtimes(self) -> None:
        if self._runtimes_file is not None and (written := self._runtimes_file.read()):
            self._runtimes_file.update({}, dict.fromkeys(written, 0))

    def flush(self, assigned: dict[str, int] | None = None) -> dict[str, int]:
        """Write what is pending, set the numbers in `assigned`, and return the shared totals."""
        self._delayed.cancel()
        used, self._used = self._used, {}
        self._touch(list(used))
        with self._flushing:
            self._flush_runtimes()
            pending = self.pending()
            if self._file is None or not self._writable or not (pending or assigned):
                return self.totals()
            if "hits.layer" in pending or "refused" in pending:
                self._create_directory()
            totals = self._file.update(pending, assigned or {})
            for name, amount in pending.items():
                self._flushed[name] = self._flushed.get(name, 0) + amount
            return totals

    def flush_quietly(self) -> None:
        """A hit needs no successful write, so failing to record it is not even a warning."""
        self._delayed.cancel()
        with suppress(OSError):
            if self._used or self.pending() or self._of_runtimes != self._flushed_of_runtimes:
                self.flush()

    def _add_to(self, runtime: str | None, counter: str, amount: int = 1) -> None:
        if runtime is not None:
            self._of_runtimes[runtime, counter] += amount
            if self._delayed.due is None:
                self._flush_soon()

    def _begin_unkept(self, event: str, runtime: str, name: str, reason: str) -> UnkeptBuild:
        if self._run_log is not None:
            self._run_log.add(event, runtime, name, reason=reason)
        return UnkeptBuild(partial(self._count_unkept_time, runtime, name, reason))

    def _count_unkept_time(self, runtime: str, name: str, reason: str, seconds: float) -> None:
        self._add_to(runtime, "not_kept_ms", round(seconds * 1000))
        if self._run_log is not None:
            self._run_log.add(UNKEPT_TIME, runtime, name, reason=reason, seconds=seconds)

    def _pending_of_runtimes(self, counts: Mapping[tuple[str, str], int]) -> dict[str, int]:
        pending: defaultdict[str, int] = defaultdict(int)
        for pair, change in _changes(counts, self._flushed_of_runtimes).items():
            pending[counter_of(*pair)] += change
        return pending

    def _flush_runtimes(self) -> None:
        counts = self._of_runtimes.copy()
        if self._runtimes_file is not None and self._writable and (pending := self._pending_of_runtimes(counts)):
            with suppress(OSError):  # an insert may be flushing, which needs only the main file
                self._create_directory()
                self._runtimes_file.update(pending, {})
                self._flushed_of_runtimes = counts

    def _flush_soon(self) -> None:
        if self._writable:
            _flush_when_worker_ends(os.getpid())
            self._delayed.schedule(self.flush_quietly)

    def _touch(self, paths: list[str]) -> None:
        """Eviction goes by the modification time of an entry's JSON."""
        for path in paths if self._writable else ():
            with suppress(OSError):
                os.utime(path)


def _changes(counts: Mapping[_Name, int], before: Mapping[_Name, int]) -> dict[_Name, int]:
    return {name: change for name, count in counts.items() if (change := count - before.get(name, 0))}


@cache
def _watch_forks() -> None:
    def forget_the_parents_counts() -> None:
        for counters in list(_live):
            counters.start_afresh()

    os.register_at_fork(after_in_child=forget_the_parents_counts)


@cache
def _flush_when_worker_ends(_pid: int) -> None:
    def flush_all() -> None:
        for counters in list(_live):
            counters.flush_quietly()

    at_worker_exit(flush_all)
