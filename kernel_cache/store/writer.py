"""Everything that a cache does after a miss. A process that only hits never imports this."""

import errno
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from kernel_cache.errors import DamagedError, KernelCacheError, NotAKernelError
from kernel_cache.pack.files import MAX_JSON_BYTES, read_file
from kernel_cache.pack.pack import KernelPack
from kernel_cache.pack.reader import read_pack
from kernel_cache.store.counters import Counters
from kernel_cache.store.directory import Directory
from kernel_cache.store.entry_files import Author, entry_files
from kernel_cache.store.limits import Amount, Limiter
from kernel_cache.store.locks import EntryLock, try_lock
from kernel_cache.store.placement import NameTakenError, Placed, Request, TooLargeError, place, place_new
from kernel_cache.store.records import Result, entry_name, merged_record
from kernel_cache.store.report import Reporter
from kernel_cache.store.settings import Settings
from kernel_cache.store.sweep import sweep

# A caller who already has the kernel waits this long at most for somebody who is still building it.
_WRITE_WAIT_SECONDS = 5.0
_NAME_HOLDER_AFTER_SECONDS = 10.0
_LOOK_EVERY_SECONDS = 0.5
_MOST_HOLDERS_AWAITED = 2


class Writer:
    def __init__(self, directory: Directory, settings: Settings, counters: Counters, reporter: Reporter) -> None:
        self._directory = directory
        self._settings = settings
        self._counters = counters
        self._reporter = reporter
        self._limiter = Limiter(directory, settings, counters)
        self._has_swept = False
        self._has_seen_directory = counters.has_hit_directory()

    @contextmanager
    def turn_to_build(self, name: str, has_arrived: Callable[[], bool]) -> Iterator[None]:
        """Wait for the entry's lock, until the deadline or until somebody else has stored the entry."""
        timeout = self._settings.lock_timeout
        next_look = _LOOK_EVERY_SECONDS
        is_pointless = False
        holders: set[str] = set()

        def give_up(waited: float) -> bool:
            nonlocal next_look, is_pointless
            if waited >= next_look:
                next_look = waited + _LOOK_EVERY_SECONDS
                is_pointless = has_arrived()
                if not is_pointless and _NAME_HOLDER_AFTER_SECONDS <= waited < timeout:
                    self._reporter.warn_once(
                        ("waiting", name),
                        f"{name}: waiting up to {timeout:g} s for {lock.holder()}, which is building it",
                    )
            # If two holders in turn have left no entry, it cannot be stored, and a queue only adds their times.
            holders.add(lock.signature())
            is_pointless |= len(holders - {""}) > _MOST_HOLDERS_AWAITED
            return is_pointless

        self._notice_deletion()
        with EntryLock.of(self._directory, name, for_build=True) as lock:
            try:
                timed_out = not lock.acquire(timeout, give_up) and not is_pointless
            except OSError as error:
                timed_out = False
                self._report_lock_failure(error)
            self._notice_deletion()
            if timed_out:
                self._counters.add("lock_timeouts")
                late = f"{name}: {lock.holder()} still holds its lock after {timeout:g} s (KCACHE_LOCK_TIMEOUT)"
                self._reporter.trouble(KernelCacheError(late), "building it here")
            yield

    def insert(self, request: Request) -> Placed:
        placed = self.keep(request)
        if not self._limiter.can_wait():
            self.settle(request.name)
        return placed

    def keep(self, request: Request) -> Placed:
        """Like `put`, but trouble costs the store and not the pack."""
        return self._or_go_on(request, self.put)

    def store(self, request: Request) -> Placed:
        """Place a pack, with the entry's lock held if it could be had. Trouble costs the store, not the pack."""
        return self._or_go_on(request, lambda request, max_size: self._count(place(self._directory, request, max_size)))

    def put(self, request: Request, max_size: float) -> Placed:
        """Place a pack or raise, taking the entry's lock only if something has the name."""
        placed = place_new(self._directory, request, max_size)
        if placed is None:
            with self._turn_to_write(request.name):
                placed = place(self._directory, request, max_size)
        return self._count(placed)

    def limits(self) -> Amount:
        return self._limiter.limits()

    def settle(self, newest: str) -> None:
        """The upkeep that follows a store. It runs without the entry's lock, so that no waiter waits for it."""
        if not self._has_swept:
            self._has_swept = True
            sweep(self._directory)
        try:
            self._limiter.enforce(self._limiter.limits(), newest)
        except FileNotFoundError:
            pass  # the directory has gone, and the next store makes it again
        except OSError as error:
            self._reporter.trouble(error, "the cache's limits may not hold")

    def invalidate(self, name: str, pack: KernelPack) -> bool:
        with self._turn_to_write(name):
            try:
                with suppress(FileNotFoundError, KernelCacheError):
                    if read_pack(self._directory.base(name) + ".json") == pack:
                        self._counters.add("invalidations")
                        self._remove(name)
                        return True
            except OSError as error:
                self._reporter.trouble(error, "the rejected kernel stays in the cache")
        return False

    def remove(self, name: str) -> bool:
        with EntryLock.of(self._directory, name) as lock:
            try_lock(lock, _WRITE_WAIT_SECONDS)
            base = self._directory.base(name)
            with suppress(FileNotFoundError):
                try:
                    if entry_files(base).author is Author.NEWER:
                        raise KernelCacheError(f"{base}.json: needs a later kcache, which knows its files")
                except NotAKernelError:
                    return False
            try:
                self._remove(name)
            except FileNotFoundError:
                return False
        return True

    def save_info(self, name: str, text: bytes) -> None:
        try:
            self._directory.write_file(name + ".info", text)
        except OSError as error:
            self._reporter.trouble(error, "the compile request is not saved")

    def add_results(self, record: str, base: str, results: Sequence[Result]) -> None:
        """Put results at the front of a dependency record. Those whose entries are not here are dropped."""

        def is_live(digest: str) -> bool:
            return os.path.lexists(self._directory.base(entry_name(record, digest)) + ".json")

        if not any(is_live(digest) for digest, _ in results):
            return
        try:
            old = b""
            with suppress(FileNotFoundError, DamagedError):
                old = read_file(self._directory.base(record), MAX_JSON_BYTES)
            if (text := merged_record(base, results, old, is_live)) != old:
                self._directory.write_file(record, text)
                self._counters.grow(len(text) - len(old), 0)
        except (OSError, KernelCacheError) as error:
            self._reporter.trouble(error, "the kernel will be built again")

    def _or_go_on(self, request: Request, store: Callable[[Request, float], Placed]) -> Placed:
        self._notice_deletion()
        try:
            placed = store(request, self._limiter.limits()[0])
        except (OSError, KernelCacheError) as error:
            if isinstance(error, NameTakenError) and not request.owns_name:
                raise
            self._counters.add("not_stored")
            subject = TooLargeError if isinstance(error, TooLargeError) else None
            self._reporter.trouble(error, "the kernel is not cached", subject)
            return Placed(request.sealed(None))
        self._has_seen_directory = True
        return placed

    def _count(self, placed: Placed) -> Placed:
        self._counters.add("stores", placed.written)
        if placed.repaired:
            self._counters.add("repairs")
        self._counters.grow(placed.added_bytes, placed.added_entries)
        return placed

    def _notice_deletion(self) -> None:
        had_seen = self._has_seen_directory
        try:
            os.stat(self._directory.root)
            self._has_seen_directory = True
        except FileNotFoundError:
            self._has_seen_directory = False
            if had_seen:
                gone = KernelCacheError(f"{self._directory.root}: the cache was deleted while in use")
                self._reporter.trouble(gone, "starting it again")
        except OSError:
            pass  # the write that follows will say what is wrong

    def _report_lock_failure(self, error: OSError) -> None:
        # Any other failure to make a lock file will befall the entry's files too.
        no_locks = error.errno in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
        self._reporter.trouble(
            error, "kernels may be built more than once" if no_locks else "kernels may not be cached"
        )

    def _remove(self, name: str) -> None:
        if size := self._directory.remove(name):
            self._counters.grow(-size, -1)
        self._counters.flush_quietly()

    @contextmanager
    def _turn_to_write(self, name: str) -> Iterator[None]:
        self._notice_deletion()
        with EntryLock.of(self._directory, name) as lock:
            try:
                lock.acquire(min(self._settings.lock_timeout, _WRITE_WAIT_SECONDS))
            except OSError as error:
                self._report_lock_failure(error)
            yield
