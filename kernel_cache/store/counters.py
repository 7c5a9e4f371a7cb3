"""What one cache object has counted and used, kept in memory until it can be written off a hit's path."""

import os
import sys
import weakref
from _thread import RLock  # `threading` takes as long to import as forty hits
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from time import time

from kernel_cache.pack.pack import KernelPack
from kernel_cache.store.tally import Tally

TIER_DIRECTORY, TIER_LAYER, TIER_MEMORY, TIER_REMOTE = "hits.directory", "hits.layer", "hits.memory", "hits.remote"
_FRESH_SECONDS = 600.0
# Names a folder where `kcache exec` gathers the counts of one program, whichever caches it may write.
RUN_VARIABLE = "KCACHE_RUN_COUNTS"

_live: "weakref.WeakSet[Counters]" = weakref.WeakSet()


class Counters:
    def __init__(self, directory: str | None, writable: bool) -> None:
        self._directory = directory
        self._tally = None if directory is None else Tally(directory)
        self._writable = writable
        self._run_tally = Tally(folder) if (folder := os.environ.get(RUN_VARIABLE)) else None
        self._start_afresh()
        _watch_forks()
        _live.add(self)

    def _start_afresh(self) -> None:
        # Counts only grow, and a flush writes the difference, so counting needs no lock.
        self._counts: defaultdict[str, int] = defaultdict(int)
        self._flushed: dict[str, int] = {}
        self._flushed_for_run: dict[str, int] = {}
        self._used: dict[str, None] = {}
        self._flushing = RLock()
        self._flushes_at_exit = False

    def add(self, name: str, amount: int = 1) -> None:
        self._counts[name] += amount
        _flush_when_worker_ends(os.getpid())

    def grow(self, size: int, entries: int) -> None:
        """Note a change to the cache's contents, made other than by eviction."""
        self.add("added_bytes", size)
        self.add("added_entries", entries)

    def hit(self, tier: str, pack: KernelPack) -> None:
        counts = self._counts
        counts[tier] += 1
        member = pack._document.get("kcache")
        if member:
            saved = member.get("build_ms")
            if type(saved) is int:
                counts["saved_ms"] += saved
            if pack._path and (tier is TIER_DIRECTORY or (tier is TIER_MEMORY and self._owns(pack._path))):
                # A job that is killed never flushes, so an entry that looks long unused is marked at once.
                if time() - pack._used_at < _FRESH_SECONDS:
                    self._used[pack._path] = None
                else:
                    pack._used_at = time()
                    self._touch([pack._path])
        if not self._flushes_at_exit:
            self._flushes_at_exit = True
            _flush_when_worker_ends(os.getpid())

    def own(self, name: str) -> int:
        """What this object has counted, flushed or not."""
        return self._counts.get(name, 0)

    def has_hit_directory(self) -> bool:
        return TIER_DIRECTORY in self._counts

    def pending(self) -> dict[str, int]:
        return _changes(self._counts.copy(), self._flushed)

    def flush_run(self) -> None:
        if self._run_tally is not None:
            with self._flushing, suppress(OSError):
                if changes := _changes(counts := self._counts.copy(), self._flushed_for_run):
                    self._run_tally.update(changes, {})
                    self._flushed_for_run = counts

    def totals(self) -> dict[str, int]:
        """What every process has written, plus what this one has not yet."""
        with self._flushing:
            totals = {} if self._tally is None else self._tally.read()
            for name, amount in self.pending().items():
                totals[name] = totals.get(name, 0) + amount
            return totals

    def flush(self, assigned: Mapping[str, int] | None = None) -> dict[str, int]:
        """Write what is pending, set the numbers in `assigned`, and return the shared totals."""
        used, self._used = self._used, {}
        self._touch(list(used))
        with self._flushing:
            pending = self.pending()
            if self._tally is None or not self._writable or not (pending or assigned):
                return self.totals()
            totals = self._tally.update(pending, assigned or {})
            for name, amount in pending.items():
                self._flushed[name] = self._flushed.get(name, 0) + amount
            return totals

    def flush_quietly(self) -> None:
        """A hit needs no successful write, so failing to record it is not even a warning."""
        self.flush_run()
        with suppress(OSError):
            if self._used or self.pending():
                self.flush()

    def _owns(self, path: str) -> bool:
        return path.startswith(f"{self._directory}/")

    def _touch(self, paths: list[str]) -> None:
        """Eviction goes by the modification time of an entry's JSON."""
        for path in paths if self._writable else ():
            with suppress(OSError):
                os.utime(path)


def _changes(counts: Mapping[str, int], before: Mapping[str, int]) -> dict[str, int]:
    return {name: change for name, count in counts.items() if (change := count - before.get(name, 0))}


@cache
def _watch_forks() -> None:
    def forget_the_parents_counts() -> None:
        for counters in list(_live):
            counters._start_afresh()

    os.register_at_fork(after_in_child=forget_the_parents_counts)


@cache
def _flush_when_worker_ends(_pid: int) -> None:
    """A `multiprocessing` worker leaves through `os._exit`, which skips `atexit`."""

    def flush_all() -> None:
        for counters in list(_live):
            counters.flush_quietly()

    if util := sys.modules.get("multiprocessing.util"):
        util.Finalize(None, flush_all, exitpriority=0)
