"""Fetching what a job's list names, in parallel and in the background, before the job asks for it.

An entry is verified and stored as any hit on the remote is, and the job then finds it by its own key. So a wrong
list cannot cause a wrong hit. Nor can it cause an eviction: what the directory has no room for waits in memory.
"""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from typing import Any

from kernel_cache.errors import DamagedError, KernelCacheError
from kernel_cache.log import logger
from kernel_cache.pack.names import RECORD_SUFFIX
from kernel_cache.store.counters import Counters
from kernel_cache.store.fetch_ahead.use_writer import read_list
from kernel_cache.store.formats.deps import parse_record
from kernel_cache.store.formats.job_list import Use, list_name
from kernel_cache.store.formats.kpack import OBJECT_SUFFIX, check_info
from kernel_cache.store.local.locks import EntryLock
from kernel_cache.store.local_store import LocalStore
from kernel_cache.store.lookup import Lookup
from kernel_cache.store.put import Put, key_of
from kernel_cache.store.remote_chain import RemoteChain
from kernel_cache.store.remote_store import RemoteStore
from kernel_cache.store.remotes.entries import entry_of
from kernel_cache.store.remotes.in_flight import call_for_all, in_flight
from kernel_cache.store.trees.tree import Tree

_MOST_BYTES_IN_MEMORY = 256 << 20
_LOCK_POLL_SECONDS = 0.05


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
        self._changed = threading.Condition()  # held while an entry is stored
        self._stopped = threading.Event()
        self._when_ended: list[Callable[[], object]] = []
        # This imports each remote's library. In the thread, that would break if the process forked or ended meanwhile.
        for store in remotes.stores:
            with suppress(KernelCacheError):
                store.connection.call(lambda _remote: None)
        with suppress(RuntimeError):  # no thread can be had
            threading.Thread(target=self._run, name="kcache-fetch-ahead", daemon=True).start()

    def wait_for(self, name: str, timeout: float) -> bool:
        """If this entry or base key is on its way, wait for it and return True. Asking again would be no quicker."""
        if name not in self._coming or self._pid != os.getpid():
            return False
        with self._changed:
            if not self._changed.wait_for(lambda: name not in self._coming, timeout):
                self._stop()
        return True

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
            while not lock.try_acquire() and not self._stopped.wait(_LOCK_POLL_SECONDS):
                pass
        return held

    def _fetch_from(self, store: RemoteStore, uses: list[Use]) -> list[Use]:
        """Return the uses that this remote had nothing for."""
        missing, found = [], []
        for use, (data, record) in in_flight(store.connection, self._asked(uses), _get_objects):
            with self._changed:
                if data and not self._stopped.is_set() and self._keep(store, use, data, record):
                    found += [use.entry + OBJECT_SUFFIX, *([use.record] if use.record else [])]
                else:
                    missing.append(use)
                self._coming -= _names_of(use)
                self._changed.notify_all()
        if store.may_write() and store.connection.call(lambda remote: remote.expires):
            call_for_all(store.connection, found, lambda remote, names: remote.touch(names))
        return missing

    def _asked(self, uses: list[Use]) -> Iterator[tuple[Use, int]]:
        for use in uses:
            if self._stopped.is_set() or self._memory_left <= 0:
                return
            if self._lacks(use):  # the job or another rank may have fetched it meanwhile
                self._coming |= _names_of(use)
                yield use, use.size

    def _lacks(self, use: Use) -> bool:
        return not any(_has(tree, use.entry + ".json") for tree in self._lookup.trees)

    def _keep(self, store: RemoteStore, use: Use, data: bytes, record: bytes | None) -> bool:
        try:
            pack = entry_of(store.connection.remote, use.entry, data)
            if pack is None or key_of(use.entry, pack) is None or not self._lookup.is_usable(use.entry, pack):
                return False
            check_info(pack)
        except KernelCacheError:
            return False
        self._counters.add("fetched_ahead")
        with suppress(OSError, KernelCacheError):
            if self._local is not None and self._local.has_room(len(data) + len(record or b"")):
                self._local.put(Put(use.entry, None, pack), self._lookup.trust)
                if use.record and record:
                    self._local.add_results(parse_record(record, use.record).well_formed())
                return True
        self._memory_left -= len(data)
        store.held[use.entry + OBJECT_SUFFIX] = data
        if use.record and record:
            store.held[use.record] = record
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
