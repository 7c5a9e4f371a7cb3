"""What happens on a hit and on a miss. `Tiers.reserve` has the steps, and `_Claim.store` the last three:

  1. look        in memory, in the directory and in the layers; a hit ends here, and has taken no lock
  2. lock        the entry in the directory, so that one process of those that share it goes on
  3. look again  since whoever held the lock may have stored the entry
  4. ask         the remotes; what one has is kept in the directory
  5. lease       the entry on the remote, so that one host of the fleet goes on, and ask again
  6. build       which is the caller's part
  7. store       the pack in the directory
  8. upload      it to the remote, and let go of the lease and the lock
  9. evict       only now, so that nobody waits for that

The local store and the remote store know nothing of this order. Trouble in either is a miss and a warning here.

Under `recache`, steps 1 and 3 find only what this job has built, steps 4 and 5 are left out, and 7 and 8 replace.
"""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import TYPE_CHECKING, NoReturn

from kernel_cache.errors import KernelCacheError, MissError, UntrustedError, printable
from kernel_cache.forks import cached_property
from kernel_cache.log import is_debugging, logger
from kernel_cache.pack.fresh import is_surely_there
from kernel_cache.pack.names import check_new_name
from kernel_cache.pack.pack import KernelPack, why_past_limit
from kernel_cache.store.clock import Clock
from kernel_cache.store.counters import Counters
from kernel_cache.store.key import KernelKey
from kernel_cache.store.lookup import Lookup
from kernel_cache.store.outcomes import ABSENT, REMOTE, Hit, Miss
from kernel_cache.store.put import NameTakenError, Put, Stored, TooLargeError
from kernel_cache.store.query import Query
from kernel_cache.store.reservation import Reservation, checked_pack
from kernel_cache.store.settings import Settings
from kernel_cache.store.trees.open import path_on_disk
from kernel_cache.store.trouble import Trouble

if TYPE_CHECKING:
    from kernel_cache.pack.enums import Processor
    from kernel_cache.store.explain import Explainer
    from kernel_cache.store.fetch_ahead.fetcher import Fetcher
    from kernel_cache.store.fetch_ahead.use_writer import UseWriter
    from kernel_cache.store.formats.deps import Record
    from kernel_cache.store.local.locks import EntryLock
    from kernel_cache.store.local_store import LocalStore
    from kernel_cache.store.rebuilt import Rebuilt
    from kernel_cache.store.remote_chain import RemoteChain
    from kernel_cache.store.waiting import Mutex


class Tiers:
    """Finds entries, and has a missing one built once. The cache, builds, transfers and adapters are its clients."""

    def __init__(self, settings: Settings, clock: Clock) -> None:
        self.settings = settings
        self.clock = clock
        self.is_writable = settings.directory is not None and not (settings.readonly or settings.disable)
        self.has_remote = bool(settings.remote) and not settings.disable
        self.counters = Counters(settings.directory, self.is_writable, clock, partial(_create, settings))
        self.trouble = Trouble(settings.directory or "the cache", settings.strict, self.counters, clock)
        self._rebuilt: Rebuilt | None = None
        if settings.recache:
            from kernel_cache.store import rebuilt  # noqa: PLC0415 (few jobs ask for it)

            self._rebuilt = rebuilt.Rebuilt(settings)
        self.lookup = Lookup(settings, self._rebuilt)
        weakref.finalize(self, self.counters.flush_quietly)
        self._use_writer: UseWriter | None = None
        self._fetcher: Fetcher | None = None
        if settings.job is not None and self.has_remote:
            self._start_job(settings.job)

    @cached_property
    def local(self) -> LocalStore:
        from kernel_cache.store.local_store import LocalStore  # noqa: PLC0415 (a hit writes nothing)

        return LocalStore(self.settings, self.counters, self.trouble, self.clock)

    @cached_property
    def remote(self) -> RemoteChain:
        from kernel_cache.store.remote_chain import RemoteChain  # noqa: PLC0415 (a hit asks no remote)
        from kernel_cache.store.remote_store import RemoteStore  # noqa: PLC0415

        shared = (self.settings, self.lookup.is_usable, self.counters, self.trouble, self.clock)
        return RemoteChain(RemoteStore(url, *shared) for url in self.settings.remote)

    def reserve(self, query: Query, *, replace: bool = False) -> Reservation:
        """Return the entry, or else the right to build it. With `replace`, nothing that is cached will do."""
        if not replace and (pack := self.find(query)) is not None:  # step 1
            return Reservation(pack)
        return self.reserve_missing(query, replace=replace)

    def reserve_missing(self, query: Query, *, replace: bool = False) -> Reservation:
        """Go on from step 2, after `find` has missed."""
        check_new_name(query.name)
        look: Callable[[], Hit | Miss] = (lambda: ABSENT) if replace else partial(self._look_again, query)
        ask: Callable[[], Hit | Miss] = (lambda: ABSENT) if replace else partial(self._ask_remote, query)
        may_compile = not self.settings.no_compile
        with ExitStack() as held:
            lock = self.local.lock(query.name) if self.is_writable and (may_compile or self.has_remote) else None
            here = look() if lock is None else self._wait(held, lock, look)  # steps 2 and 3
            if isinstance(here, Miss) and lock is not None and lock.has_waited and self._was_overlooked(query):
                here = look()
            if isinstance(here, Hit):
                return Reservation(self.count_hit(query, here))
            shared = ask()  # step 4
            if isinstance(shared, Miss) and may_compile and self._asks_remote(query):
                here = here.then(shared)
                if lease := self.remote.lease(query.name):
                    shared = self._wait(held, lease, ask)  # step 5
            if isinstance(shared, Miss):
                reservation = Reservation(None, _Claim(self, query, held.pop_all(), lock, here.then(shared), replace))
                held.enter_context(reservation)
                why = partial(self._why_missing, query)
                self.require_compiling(query.subject, query.runtime, why)  # if it raises, the miss is still counted
                held.pop_all()
                return reservation  # the caller takes step 6
            shared = self._keep(query, shared)
        self.evict(shared.name)
        return Reservation(self.count_hit(query, shared))

    def find(self, query: Query) -> KernelPack | None:
        """Take step 1 alone. A miss is not counted, since the caller will go on to `reserve`."""
        found = query.find_local(self.lookup)
        if isinstance(found, Miss) and self._has_waited_for_fetcher(query):
            found = query.find_local(self.lookup)
        if isinstance(found, Hit):
            return self.count_hit(query, found)
        self._report(found.faults)
        return None

    def search(self, query: Query, processor: Processor | None = None) -> KernelPack | None:
        """Take steps 1 and 4, for a caller who will not build. A kernel for another `processor` is a miss."""
        found = query.find_local(self.lookup)
        if isinstance(found, Hit) and processor is None:
            return self.count_hit(query, found)
        found = self._look_once_more(query, found)
        if isinstance(found, Miss):
            self._report(found.faults)
            shared = self._ask_remote(query)
            found = found.then(shared) if isinstance(shared, Miss) else self._keep(query, shared)
            if isinstance(found, Hit):
                self.evict(found.name)
        if isinstance(found, Hit):
            if processor is None or processor.admits(found.pack.json_info.processor):
                return self.count_hit(query, found)
            self._report(found.faults)
            found = Miss("other_processor")
        self.count_miss(query.name, found.reason, query.runtime)
        return None

    def peek(self, query: Query) -> KernelPack | None:
        """Return what `search` would, but count nothing and keep nothing."""
        found = self._look_once_more(query, query.find_local(self.lookup))
        if isinstance(found, Miss):
            found = self._ask_remote(query)
        return found.pack if isinstance(found, Hit) else None

    def store(
        self,
        query: Query,
        pack: KernelPack,
        *,
        replace: bool = False,
        build_ms: int | None = None,
        is_reserved: bool = False,
    ) -> KernelPack:
        """Take steps 7 and 8, and return the pack that won. `build_ms` marks a build that the cache asked for."""
        name = query.entry_name
        checked_pack(pack, name)
        self.lookup.forget(name)
        is_recached = self._is_still_to_recache(name)
        put = Put(name, query.key, pack, replace, build_ms, is_reserved, self.clock.time(), is_recached)
        stored = self._put_or_go_on(put)
        if self.lookup.is_rejected(stored) and stored != pack:
            stored = put.sealed(None)  # the rejected entry could not be deleted, and it must not win
        self.lookup.accept(stored)
        if why_past_limit(stored):
            return stored  # no reader would take it, here or on a remote
        if self._rebuilt is not None:
            self._rebuilt.add(name, stored)
        # What came from elsewhere is not signed or passed on unasked.
        if query.key is not None and self.has_remote and not stored.is_imported:
            self.remote.upload(query.key, stored, replace=replace or self.settings.recache)
        # The record follows its entry, so that it never leads to one that is still to come.
        if query.record is not None:
            self._save_record(query.record, is_entry_here=stored.path is not None)
        self._note_use(query, name, stored)
        return stored

    def put(self, put: Put) -> Stored:
        """Take step 7 alone, for a caller who asked for this write. So a failure is an error."""
        self.lookup.forget(put.name)
        return self.local.put(put, self.lookup.trust)

    def evict(self, newest: str, *, may_wait: bool = False) -> None:
        """Take step 9, sparing the entry `newest`. With `may_wait`, a quick run of inserts takes it now and then."""
        if self.is_writable:
            self.local.enforce_limits(newest, may_wait=may_wait)

    def count_hit(self, query: Query, hit: Hit) -> KernelPack:
        self.counters.count_hit(hit, query.key)
        if self._use_writer is not None:
            self._note_use(query, hit.name, hit.pack)
        if is_debugging():
            logger().debug("kcache: %s: hit, %s", printable(hit.name), hit.tier)
        if hit.faults:
            self._report(hit.faults)
        return hit.pack

    def count_miss(self, name: str, reason: str, runtime: str | None = None) -> None:
        self.counters.count_miss(name, reason, runtime)
        if is_debugging():
            logger().debug("kcache: %s: miss, %s", printable(name), reason)

    def require_compiling(self, subject: str, runtime: str | None = None, why: Callable[[], str] = str) -> None:
        """Raise MissError if compiling is forbidden. `why` says how the kernel differs from what is there."""
        # An absent layer is reported only when it costs a build, since it may be listed for hosts that have it.
        for layer in self.settings.layers:
            if not self.settings.disable and not os.path.exists(path_on_disk(layer)):
                self.trouble.report(KernelCacheError(f"{layer}: there is no such layer"), "going on without it")
        if self.settings.no_compile:
            if self.settings.recache:
                self.refuse(subject, runtime, f"{subject}: recache asks for it again")
            self.refuse(subject, runtime, f"{subject}: is not in the cache at {self.settings.directory}", why)

    def refuse(self, subject: str, runtime: str | None, situation: str, why: Callable[[], str] = str) -> NoReturn:
        """Count a compile that `no_compile` forbids, and raise MissError."""
        self.counters.count_refusal(subject, runtime)
        source = self.settings.sources.get("no_compile", "")
        setting = source if source.startswith("KCACHE") else "no_compile"
        raise MissError(f"{situation}, and {setting} forbids compiling it{why()}")

    def require_compiling_key(self, key: KernelKey) -> None:
        self.require_compiling(key.name, key.runtime, partial(self._why_missing, Query(key)))

    @property
    def explainer(self) -> Explainer:
        from kernel_cache.store.explain import Explainer  # noqa: PLC0415 (only a miss is explained)

        return Explainer(self.lookup, self.remote if self.has_remote else None)

    def require_writable(self) -> None:
        if not self.is_writable:
            setting = "readonly" if self.settings.readonly else "disable"
            raise KernelCacheError(f"{self.settings.require_directory()}: is not changed while {setting} is set")

    def flush(self) -> None:
        self.counters.flush_quietly()
        if self._use_writer is not None:
            self._use_writer.flush()

    def close(self) -> None:
        if self._fetcher is not None:
            self._fetcher.close()
        self.flush()
        self.lookup.close()
        if "remote" in vars(self):
            self.remote.close()

    def when_fetched(self, action: Callable[[], object]) -> None:
        """Call `action`, from any thread, once nothing more is being fetched ahead."""
        if self._fetcher is None:
            action()
        else:
            self._fetcher.when_ended(action)

    def add_to_job(self, entry: str, record: str | None, size: int) -> None:
        if self._use_writer is not None:
            self._use_writer.note(entry, record, size)

    def _start_job(self, name: str) -> None:
        from kernel_cache.store.fetch_ahead.fetcher import Fetcher  # noqa: PLC0415 (most processes have no job's name)
        from kernel_cache.store.fetch_ahead.use_writer import UseWriter  # noqa: PLC0415

        self._use_writer = UseWriter(name, self.remote, self.trouble, self.clock)
        weakref.finalize(self, self._use_writer.flush)
        if self.settings.recache:
            return  # none of the remote's entries would be used
        self._fetcher = Fetcher(name, self.remote, self.lookup, self.local if self.is_writable else None, self.counters)
        weakref.finalize(self, self._fetcher.close)

    def _is_still_to_recache(self, name: str) -> bool:
        """Of the job's own builds of one entry the first wins, as it does in any job."""
        return self.settings.recache and isinstance(self.lookup.find(name, None), Miss)

    def _save_record(self, record: Record, *, is_entry_here: bool) -> None:
        """Under `recache`, the results of earlier jobs go, since they lead to entries that were not built again."""
        replace = self._rebuilt is not None and self._rebuilt.add_record(record.name)
        if is_entry_here:
            self.local.add_results(record, replace=replace)
        if self.has_remote:
            self.remote.upload_results(record, replace=replace)

    def _note_use(self, query: Query, name: str, pack: KernelPack) -> None:
        if query.key is not None:
            self.add_to_job(name, query.record.name if query.record else None, pack.total_size)

    def _has_waited_for_fetcher(self, query: Query) -> bool:
        return self._fetcher is not None and self._fetcher.wait_for(query.name)

    def _look_again(self, query: Query) -> Hit | Miss:
        """On a network file system, the first look may have had an old answer."""
        self.lookup.refresh(query.name)
        return query.find_local(self.lookup)

    def _was_overlooked(self, query: Query) -> bool:
        """A waiter looks just while the holder publishes, which is when a client of NFS 3 can be misled."""
        return is_surely_there(self.local.directory.base(query.name) + query.first_suffix)

    def _look_once_more(self, query: Query, found: Hit | Miss) -> Hit | Miss:
        if isinstance(found, Hit):
            return found
        self._has_waited_for_fetcher(query)
        return self._look_again(query)

    def _why_missing(self, query: Query) -> str:
        with suppress(OSError, KernelCacheError):
            if (explained := query.explain(self.explainer)) is not None:
                return explained.as_clause()
        return ""

    def _wait(self, held: ExitStack, mutex: Mutex, look: Callable[[], Hit | Miss]) -> Hit | Miss:
        from kernel_cache.store.waiting import wait_for  # noqa: PLC0415 (a hit waits for nobody)

        held.callback(mutex.release)
        return wait_for(mutex, look, self.settings.lock_timeout, self.clock, self.trouble)

    def _asks_remote(self, query: Query) -> bool:
        """A plain name says nothing of content, so its entry stays on this host. Under `recache`, none would do."""
        return self.has_remote and query.key is not None and not self.settings.recache

    def _ask_remote(self, query: Query) -> Hit | Miss:
        return query.find_remote(self.lookup, self.remote) if self._asks_remote(query) else ABSENT

    def _keep(self, query: Query, hit: Hit) -> Hit:
        """Keep what the remote had. Whatever has its name here was of no use, and is replaced."""
        if self.is_writable:
            if hit.tier is REMOTE and (stored := self._put_or_go_on(Put(hit.name, None, hit.pack, replace=True))).path:
                hit = Hit(REMOTE, hit.name, stored, hit.faults)
            if query.record is not None:
                self.local.add_results(query.record)
        return hit

    def _put_or_go_on(self, put: Put) -> KernelPack:
        """Trouble costs the store, and not the pack."""
        try:
            if self.is_writable:
                return self.put(put).pack
        except (OSError, KernelCacheError) as error:
            if isinstance(error, NameTakenError) and not put.owns_name:
                raise
            subject = TooLargeError if isinstance(error, TooLargeError) else None
            self.trouble.report(error, "the kernel is not cached", subject, counter="not_stored")
        return put.sealed(None)

    def _report(self, faults: tuple[Exception, ...]) -> None:
        for fault in faults:
            # A bundle that lacks one signature usually lacks them all, and one warning will do.
            subject = "UntrustedError" if isinstance(fault, UntrustedError) else None
            self.trouble.report(fault, "treating it as a miss", subject)


class _Claim:
    """The right to build one entry: the lock and the lease that are `held` for it, and the miss that led to it."""

    def __init__(
        self, tiers: Tiers, query: Query, held: ExitStack, lock: EntryLock | None, miss: Miss, replace: bool
    ) -> None:
        self._lock = lock
        self._is_stored = False
        self._tiers, self._query, self._held, self._miss, self._replace = tiers, query, held, miss, replace
        self._started = tiers.clock.monotonic()
        self._unended = {os.getpid()}  # a forked child has its parent's claim, and must not end it

    @property
    def is_held(self) -> bool:
        return bool(self._unended)

    def store(self, pack: KernelPack, donor: KernelPack | None = None) -> KernelPack:
        tiers, query = self._tiers, self._query
        checked_pack(pack, query.name)
        try:
            build_ms = self.count_build() if donor is None else 0
            if query.compile_seconds is not None:
                build_ms = round(query.compile_seconds * 1000)
            pack = tiers.store(query, pack, replace=self._replace, build_ms=build_ms, is_reserved=True)
            self._is_stored = pack.path is not None
            if donor is not None and self._is_stored and tiers.is_writable:
                tiers.counters.grow(-tiers.local.directory.link_binary(donor.name, pack.name, pack), 0)
        finally:
            self.end()
        tiers.evict(query.entry_name)
        return pack

    def count_build(self) -> int:
        seconds = self._tiers.clock.monotonic() - self._started
        return self._tiers.counters.count_build(self._query.name, seconds, self._query.runtime)

    def end(self, reason: str | None = None) -> None:
        with suppress(KeyError):
            self._unended.remove(os.getpid())  # in one step, since any thread may come here
            if self._lock is not None and not self._is_stored:
                self._lock.admit_failure()
            self._held.close()
            self._tiers.count_miss(self._query.name, reason or self._miss.reason, self._query.runtime)


def _create(settings: Settings) -> None:
    if not os.path.isdir(settings.require_directory()):
        from kernel_cache.store.local.directory import Directory  # noqa: PLC0415 (a hit writes nothing)

        Directory.of(settings).create()
