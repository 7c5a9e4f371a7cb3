"""LocalStore: every change to the cache's directory. A process that only hits never imports this."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import TYPE_CHECKING

from kernel_cache.errors import DamagedError, KernelCacheError, NotAKernelError
from kernel_cache.pack.files import MAX_JSON_BYTES, read_file
from kernel_cache.pack.fresh import is_there, refresh, refresh_folder_of
from kernel_cache.pack.pack import KernelPack, read_pack
from kernel_cache.store.clock import Clock
from kernel_cache.store.counters import Counters
from kernel_cache.store.formats.deps import Record, entry_name, merged_text
from kernel_cache.store.local.binary_hints import hinted_path
from kernel_cache.store.local.conflicts import place, place_new
from kernel_cache.store.local.directory import Directory
from kernel_cache.store.local.entry_files import Author, entry_files
from kernel_cache.store.local.eviction import Evictor
from kernel_cache.store.local.leftovers import sweep
from kernel_cache.store.local.locks import EntryLock
from kernel_cache.store.local.ownership import is_safe_to_overwrite
from kernel_cache.store.put import NameTakenError, Put, Stored
from kernel_cache.store.settings import Settings
from kernel_cache.store.trouble import Trouble

if TYPE_CHECKING:
    from kernel_cache.store.formats.signing import Trust

# A caller who already has the kernel waits this long at most for somebody who is still building it.
_WRITE_WAIT_SECONDS = 5.0


class LocalStore:
    """Stores, locks, removes and evicts entries in the directory. `put` and `remove` raise, and the rest report."""

    def __init__(self, settings: Settings, counters: Counters, trouble: Trouble, clock: Clock) -> None:
        self.directory = Directory.of(settings, clock)
        self._settings = settings
        self._counters = counters
        self._trouble = trouble
        self._evictor = Evictor(self.directory, settings, counters)
        self._has_swept = False
        self._has_seen_directory = counters.own("hits.directory") > 0

    def lock(self, name: str) -> EntryLock:
        """Return the lock for building an entry, not yet acquired."""
        self._notice_deletion()
        return EntryLock(
            self.directory,
            name,
            for_build=True,
            is_plain=self._settings.is_for_one_command,
            on_failure=self._report_lock_failure,
        )

    def put(self, put: Put, trust: "Trust | None") -> Stored:
        """Store a pack unless a good entry has its name. With `trust`, one that lacks a signature is not good."""
        self._notice_deletion()
        max_size = self._evictor.limits()[0]
        stored = place_new(self.directory, put, max_size)
        if stored is None:
            with nullcontext() if put.is_reserved else self._locked_briefly(put.name):
                stored = place(self.directory, put, max_size, trust)
        self._has_seen_directory = True
        if stored.written:
            self._counters.add("stores")
        if stored.repaired:
            self._counters.add("repairs")
        self._counters.grow(stored.added_bytes, stored.added_entries)
        return stored

    def has_room(self, pack: KernelPack, record_size: int) -> bool:
        """Whether storing this pack and its dependency record would evict nothing."""
        size = pack.total_size + len(pack.read_info() or b"") + record_size
        if hinted_path(self.directory.root, pack.sha256):
            size -= len(pack.binary)
        return self._evictor.has_room(size)

    def enforce_limits(self, newest: str, *, may_wait: bool = False, to_the_end: bool = False) -> None:
        """Do the upkeep that follows a store: publish the counts, sweep once, and evict if that is due."""
        if may_wait and self._evictor.can_wait():
            return
        if not self._has_swept:
            self._has_swept = True
            sweep(self.directory)
        try:
            self._evictor.enforce(self._evictor.limits(), newest, to_the_end=to_the_end)
        except FileNotFoundError:
            pass  # the directory has gone, and the next store makes it again
        except OSError as error:
            self._trouble.report(error, "the cache's limits may not hold")

    def invalidate(self, name: str, pack: KernelPack) -> bool:
        """Delete the entry if it still is this pack, or the library that this pack was selected from."""
        self._notice_deletion()
        with self._locked_briefly(name):
            refresh_folder_of(self.directory.base(name))
            try:
                with suppress(FileNotFoundError, KernelCacheError):
                    present = read_pack(self.directory.base(name) + ".json")
                    if pack == present or pack == present.with_only(pack.json_info.entries[0].name):
                        self._counters.add("invalidations")
                        self._remove(name)
                        return True
            except OSError as error:
                self._trouble.report(error, "the rejected kernel stays in the cache")
        return False

    def remove(self, name: str) -> bool:
        if not is_there((base := self.directory.base(name)) + ".json"):
            return False
        with EntryLock(self.directory, name) as lock:
            lock.acquire(_WRITE_WAIT_SECONDS)
            refresh_folder_of(base)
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

    def save_info(self, name: str, text: bytes, *, is_keyed: bool) -> None:
        """Write an entry's `.info`, unless a file that kcache did not write has that name."""
        base = self.directory.base(name)
        try:
            if not (is_keyed or is_safe_to_overwrite(base + ".info", text) or _is_our_entry(base)):
                raise NameTakenError(f"{base}.info: is there already, and kcache did not write it")
            self.directory.write_file(name + ".info", text, is_stamped=not is_keyed)
        except (OSError, NameTakenError) as error:
            self._trouble.report(error, "the compile request is not saved")

    def add_results(self, record: Record, *, replace: bool = False) -> None:
        """Put a record's results at the front of the one that is here, or with `replace` in place of its results.

        Those whose entries are absent are dropped.
        """

        def is_live(digest: str) -> bool:
            return os.path.lexists(self.directory.base(entry_name(record.name, digest)) + ".json")

        refresh_folder_of(self.directory.base(record.name))
        if not any(is_live(result.digest) for result in record.results):
            return
        try:
            old = b""
            with suppress(FileNotFoundError, DamagedError):
                old = read_file(self.directory.base(record.name), MAX_JSON_BYTES)
            text = merged_text(record, None if replace else old, is_live)
            if text != old:
                self.directory.write_file(record.name, text)
                self._counters.grow(len(text) - len(old), 0)
        except (OSError, KernelCacheError) as error:
            self._trouble.report(error, "the kernel will be built again")

    def _notice_deletion(self) -> None:
        had_seen = self._has_seen_directory
        refresh(self.directory.root)  # also for the limits, which are read next
        try:
            os.stat(self.directory.root)
            self._has_seen_directory = True
        except FileNotFoundError:
            self._has_seen_directory = False
            if had_seen:
                gone = KernelCacheError(f"{self.directory.root}: the cache was deleted while in use")
                self._trouble.report(gone, "starting it again")
        except OSError:
            pass  # the write that follows will say what is wrong

    def _report_lock_failure(self, error: OSError) -> None:
        # Any other failure to make a lock file will befall the entry's files too.
        no_locks = error.errno in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
        self._trouble.report(error, "kernels may be built more than once" if no_locks else "kernels may not be cached")

    def _remove(self, name: str) -> None:
        if size := self.directory.remove(name):
            self._counters.grow(-size, -1)
        self._counters.flush_quietly()

    @contextmanager
    def _locked_briefly(self, name: str) -> Iterator[None]:
        with EntryLock(self.directory, name, on_failure=self._report_lock_failure) as lock:
            lock.acquire(min(self._settings.lock_timeout, _WRITE_WAIT_SECONDS))
            yield


def _is_our_entry(base: str) -> bool:
    with suppress(FileNotFoundError, NotAKernelError):
        return entry_files(base).author is Author.KCACHE
    return False
