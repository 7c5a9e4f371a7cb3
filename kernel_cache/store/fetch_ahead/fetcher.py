"""Fetching what a job's list names, in parallel and in the background, before the job asks for it.

An entry is verified and stored as any hit on the remote is, and the job then finds it by its own key. So a wrong
list cannot cause a wrong hit. Nor can it cause an eviction: what the directory has no room for waits in memory.

Of the processes that share a directory, one fetches for all. Small entries come first, and it pauses while a job on the
host waits for a download of over 1 MB. A process that ends while the remote is silent waits one `remote_timeout` for
its list.
"""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from importlib import import_module
from itertools import chain
from typing import Any

from kernel_cache.errors import DamagedError, KernelCacheError
from kernel_cache.log import logger
from kernel_cache.pack.names import RECORD_SUFFIX
from kernel_cache.store.counters import Counters
from kernel_cache.store.fetch_ahead.use_writer import read_list
from kernel_cache.store.formats.deps import parse_record
from kernel_cache.store.formats.job_list import Use, list_name
from kernel_cache.store.formats.kpack import OBJECT_SUFFIX
from kernel_cache.store.formats.portable import check_info
from kernel_cache.store.local.locks import EntryLock
from kernel_cache.store.local_store import LocalStore
from kernel_cache.store.lookup import Lookup
from kernel_cache.store.put import Put, key_of
from kernel_cache.store.remote_chain import RemoteChain
from kernel_cache.store.remote_store import RemoteStore
from kernel_cache.store.remotes.entries import MOST_WAITING_BYTES, Download, completed
from kernel_cache.store.remotes.in_flight import call_for_all, in_flight
from kernel_cache.store.trees.tree import Tree

_MOST_BYTES_IN_MEMORY = 256 << 20
_POLL_SECONDS = 0.05


class Fetcher:
    """One thread's pass over a job's list. `local` is None if the directory is not to be written."""

    def __init__(
        self, job: str, remotes: RemoteChain, lookup: Lookup, local: LocalStore | None, counters: Counters
    ) -> None:
        self._list_name = list_name(job)
        self._remotes = remotes
        self._lookup = lookup
        self._local = local
        self._counters = counters
        self._pid = os.getpid()
        self._memory_left = _MOST_BYTES_IN_MEMORY
        self._coming: set[str] = set()  # the names of the entries and records that have been asked for
        self._awaited: list[str] = []  # those of them that the job is waiting for
        self._left_to_the_job: set[str] = set()  # what the job wanted before it was coming, and so asks for itself
        self._changed = threading.Condition()  # held while an entry is stored
        self._stopped = threading.Event()
        self._when_ended: list[Callable[[], object]] = []
        # This imports the libraries. In the thread, that would break if the process forked or ended meanwhile.
        import_module("zstandard")
        for store in remotes.stores:
            with suppress(KernelCacheError):
                store.connection.call(lambda _remote: None)
        with suppress(RuntimeError):  # no thread can be had
            threading.Thread(target=self._run, name="kcache-fetch-ahead", daemon=True).start()

    def wait_for(self, name: str) -> bool:
        """If this entry or base key is on its way, wait for it. Return whether it may have arrived."""
        if self._pid != os.getpid() or self._stopped.is_set():
            return False
        with self._changed:
            self._awaited.append(name)
            try:
                self._changed.wait_for(lambda: name not in self._coming)  # the thread's own waits have timeouts
            finally:
                self._awaited.remove(name)
            self._left_to_the_job.add(name)
        return True  # even if it was not coming, since it may have arrived while this waited for the condition

    def when_ended(self, action: Callable[[], object]) -> None:
        with self._changed:
            self._when_ended.append(action)
            if self._stopped.is_set():
                self._stop()

    def close(self) -> None:
        """Store nothing more, so that the process can end and leave no draft."""
        if self._pid == os.getpid():
            with self._changed:
                self._stop()

    def _stop(self) -> None:
        self._stopped.set()
        self._coming.clear()
        while self._when_ended:
            self._when_ended.pop()()
        self._changed.notify_all()

    def _run(self) -> None:
        try:
            lists = {store: uses for store in self._remotes.stores if (uses := self._read_list(store)) is not None}
            listed = {use.entry: use for each in lists.values() for use in each}
            if uses := list(filter(self._lacks, listed.values())):
                with self._one_process_at_a_time():
                    for store in lists:
                        with suppress(KernelCacheError):  # the job's own requests will say what is wrong
                            uses = self._fetch_from(store, uses)
                        with self._changed:
                            self._coming.clear()
                            self._changed.notify_all()
        except (OSError, RuntimeError) as error:
            logger().debug("kcache: fetching ahead has stopped: %s", error)
        finally:
            self.close()

    def _read_list(self, store: RemoteStore) -> list[Use] | None:
        """Return None if the remote fails, so that it is not waited for again."""
        try:
            return read_list(store.connection, self._list_name) if store.may_read() else None
        except KernelCacheError as error:
            store.share_outage(error)
            return None

    def _one_process_at_a_time(self) -> ExitStack:
        """The ranks on a host share its directory, so the first fetches for all."""
        held = ExitStack()
        if self._local is not None:
            lock = held.enter_context(EntryLock(self._local.directory, f".{self._list_name}"))
            while not lock.try_acquire() and not self._stopped.wait(_POLL_SECONDS):
                pass
        return held

    def _fetch_from(self, store: RemoteStore, uses: list[Use]) -> list[Use]:
        """Return the uses that this remote had nothing for. Entries with large files come after the small ones."""
        connection, kept = store.connection, dict[str, list[str]]()
        waiting: dict[Download, tuple[Use, bytes | None]] = {}
        waiting_bytes = 0
        for use, (data, record) in in_flight(connection, self._asked(store, uses), _get_objects):
            download = None
            with suppress(KernelCacheError):
                download = Download(connection.url, use.entry, data) if data else None
            if download is not None and download.large_files:
                waiting[download] = (use, record)
                waiting_bytes += download.size
                download = None  # until its turn comes, a job that needs it is quicker to ask for it
            self._arrive(store, use, download, record, kept)
            if waiting_bytes > MOST_WAITING_BYTES:
                self._fetch_large_files(store, waiting, kept)
                waiting, waiting_bytes = {}, 0
        self._fetch_large_files(store, waiting, kept)
        if store.may_write() and connection.call(lambda remote: remote.expires):
            call_for_all(connection, chain(*kept.values()), lambda remote, names: remote.touch(names))
        return [use for use in uses if use.entry not in kept]

    def _fetch_large_files(
        self, store: RemoteStore, waiting: dict[Download, tuple[Use, bytes | None]], kept: dict[str, list[str]]
    ) -> None:
        """Each entry is fetched under the lock for building it, so that the host's other processes wait for it."""
        locks: dict[Download, EntryLock] = {}

        def may_start(download: Download) -> bool:
            use = waiting[download][0]
            self._give_way(store)
            if self._local is not None:
                name = use.record.removesuffix(RECORD_SUFFIX) if use.record else use.entry
                locks[download] = EntryLock(self._local.directory, name, for_build=True, is_plain=True)
            if (download not in locks or locks[download].try_acquire()) and self._take_on(use):
                return True
            release(download)
            return False

        def release(download: Download) -> None:
            if lock := locks.pop(download, None):
                lock.release()

        give_way = partial(self._give_way, store)
        try:
            for download in completed(
                store.connection, list(waiting), store.find_binary, may_start=may_start, before_each_piece=give_way
            ):
                use, record = waiting[download]
                self._arrive(store, use, download, record, kept)
                release(download)
        finally:
            for download in list(locks):
                release(download)

    def _asked(self, store: RemoteStore, uses: list[Use]) -> Iterator[tuple[Use, int]]:
        for use in uses:
            self._give_way(store)
            if self._take_on(use):
                yield use, use.size

    def _take_on(self, use: Use) -> bool:
        """Say that an entry is coming, unless the job or another rank has fetched it meanwhile, or is doing so."""
        if self._memory_left <= 0 or not self._lacks(use):
            return False
        with self._changed:
            if self._stopped.is_set() or _names_of(use) & self._left_to_the_job:
                return False
            self._coming |= _names_of(use)
        return True

    def _give_way(self, store: RemoteStore) -> None:
        """Ask for nothing more while a job waits for a download of its own, unless it also waits for one of ours."""
        while not self._awaited and store.right_of_way.is_taken() and not self._stopped.wait(_POLL_SECONDS):
            pass
        if self._stopped.is_set():
            raise KernelCacheError("fetching ahead has been stopped")

    def _lacks(self, use: Use) -> bool:
        return not any(_has(tree, use.entry + ".json") for tree in self._lookup.trees)

    def _arrive(
        self, store: RemoteStore, use: Use, download: Download | None, record: bytes | None, kept: dict[str, list[str]]
    ) -> None:
        """Keep a download if there is one, with the names of its objects in `kept`. Either way, end any wait for it."""
        with self._changed:
            if download is not None and not self._stopped.is_set() and self._keep(store, use, download, record):
                kept[use.entry] = download.object_names() + ([use.record] if use.record else [])
            self._coming -= _names_of(use)
            self._changed.notify_all()

    def _keep(self, store: RemoteStore, use: Use, download: Download, record: bytes | None) -> bool:
        try:
            pack = download.take_pack()
            if key_of(use.entry, pack) is None or not self._lookup.is_usable(use.entry, pack):
                return False
            check_info(pack)
        except KernelCacheError:
            return False
        self._counters.add("fetched_ahead")
        with suppress(OSError, KernelCacheError):
            if self._local is not None and self._local.has_room(pack, len(record or b"")):
                self._local.put(Put(use.entry, None, pack, is_reserved=bool(download.large_files)), self._lookup.trust)
                if use.record and record:
                    self._local.add_results(parse_record(record, use.record).well_formed())
                return True
        self._memory_left -= pack.total_size
        store.held_entries[use.entry] = pack
        if use.record and record:
            store.held_records[use.record] = record
        return True


def _get_objects(remote: Any, uses: Sequence[Use]) -> list[tuple[bytes | None, bytes | None]]:
    names = [use.entry + OBJECT_SUFFIX for use in uses] + [use.record for use in uses if use.record]
    objects = {}
    with suppress(DamagedError):
        objects = dict(zip(names, remote.get_many(names), strict=True))
    return [(objects.get(use.entry + OBJECT_SUFFIX), objects.get(use.record or "")) for use in uses]


def _has(tree: Tree, file: str) -> bool:
    with suppress(OSError, KernelCacheError):
        return tree.exists(tree.prefix + file)
    return False


def _names_of(use: Use) -> set[str]:
    return {use.entry, use.record.removesuffix(RECORD_SUFFIX)} if use.record else {use.entry}
