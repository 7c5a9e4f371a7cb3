"""The remote as a job uses it: never waited for twice, and never the cause of a failure."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

from kernel_cache.errors import DamagedError, KernelCacheError, NewerFormatError, RemoteError
from kernel_cache.pack.pack import KernelPack
from kernel_cache.store.counters import Counters
from kernel_cache.store.key import KernelKey
from kernel_cache.store.lookup import Lookup, Miss, reason_of
from kernel_cache.store.portable import OBJECT_SUFFIX, can_travel, check_info, encode_object, portable_files
from kernel_cache.store.records import RECORD_SUFFIX, Result, merged_record, parse_foreign_record
from kernel_cache.store.remotes.base import Remote
from kernel_cache.store.remotes.connection import Connection, NoAnswerError
from kernel_cache.store.remotes.lease import Lease
from kernel_cache.store.report import Reporter
from kernel_cache.store.settings import Settings

_Value = TypeVar("_Value")

PAUSE_SECONDS = 60.0
_NAME_HOLDER_AFTER_SECONDS = 10.0
_MOST_HOLDERS_AWAITED = 2


class Fleet:
    def __init__(self, settings: Settings, lookup: Lookup, counters: Counters, reporter: Reporter) -> None:
        assert settings.remote is not None
        self.connection = Connection(settings.remote, settings.remote_timeout)
        self._settings = settings
        self._lookup = lookup
        self._counters = counters
        self._reporter = reporter
        # A remote that is full, or refuses writes, can still be read.
        self._reads_resume = self._writes_resume = 0.0
        # Entries whose copy on the remote is of no use: whether a build of ours should take its place.
        self._unusable: dict[str, bool] = {}
        self._leased: set[tuple[int, str]] = set()

    def fetch(self, name: str, digest: str, miss: Miss) -> KernelPack | None:
        """The verified entry of this key. Why there is none goes in `miss`."""

        def get(remote: Remote) -> KernelPack | None:
            if (pack := remote.get_entry(name)) is not None:
                check_info(pack)
            return pack

        try:
            pack = self._read(get) if can_travel(name) else None
            if pack is not None and pack._member().get("key") != digest:
                raise DamagedError(f"{pack.path}: was built for another key")
            if pack is not None and not self._lookup.is_usable(name, pack):
                self._unusable[name] = True
                miss.note("rejected")
                return None
        except KernelCacheError as error:
            self._unusable[name] = not isinstance(error, NewerFormatError)  # that one is not ours to judge
            miss.note(reason_of(error))
            self._reporter.trouble(
                error,
                "treating it as a miss",
                type(error).__name__,
            )
            return None
        if pack is not None:
            self._touch(name + OBJECT_SUFFIX)
        return pack

    def results(self, base: KernelKey) -> list[Result]:
        """What the remote's dependency record lists. One that is damaged lists nothing."""
        name = base.name + RECORD_SUFFIX
        with suppress(NewerFormatError):
            if can_travel(name) and (raw := self._read_record(name)):
                digest, results = parse_foreign_record(raw, name)
                self._touch(name)
                return results if digest == base.digest else []
        return []

    def upload(self, name: str, pack: KernelPack, info: bytes, *, replace: bool = False) -> None:
        """Share a build. `info` stands in for the `.info` of a pack that could not be stored here."""
        if not self._may_write() or not can_travel(name) or not (replace or self._unusable.get(name, True)):
            return
        try:
            data = encode_object(portable_files(name, pack, self._settings.signing_key, fallback_info=info))
        except KernelCacheError as error:
            self._reporter.trouble(error, "the kernel is not shared")
            return
        replace = self._unusable.pop(name, False) or replace
        if self._write(lambda remote: remote.put(name + OBJECT_SUFFIX, data, replace=replace)):
            self._counters.add("uploads")

    def upload_result(self, base: KernelKey, result: Result) -> None:
        name = base.name + RECORD_SUFFIX
        if self._may_write() and can_travel(name):
            with suppress(NewerFormatError):
                text = merged_record(base.digest, [result], self._read_record(name))
                self._write(lambda remote: remote.put(name, text, replace=True))

    @contextmanager
    def turn_to_build(self, name: str, has_arrived: Callable[[], bool]) -> Iterator[None]:
        """Wait for the fleet's lease, until the deadline or until another host has shared the entry."""
        owner = (threading.get_ident(), name)  # a build may itself ask for the key being built
        if not self._may_write() or not can_travel(name) or owner in self._leased:
            yield
            return
        timeout, holders, is_pointless = self._settings.lock_timeout, set(), False

        def give_up(waited: float) -> bool:
            nonlocal is_pointless
            holders.add(lease.holder)
            # If two holders in turn have left no entry, a queue only adds their times.
            is_pointless = has_arrived() or len(holders - {""}) > _MOST_HOLDERS_AWAITED or not self._may_write()
            if not is_pointless and _NAME_HOLDER_AFTER_SECONDS <= waited < timeout:
                message = f"{name}: waiting up to {timeout:g} s for {_who(lease)}, which is building it"
                self._reporter.warn_once(("waiting", name), message)
            return is_pointless

        with Lease(self.connection, name) as lease:
            try:
                if lease.acquire(timeout, give_up):
                    has_arrived()  # the last holder may have finished since we looked
                elif not is_pointless:
                    self._counters.add("lock_timeouts")
                    late = f"{name}: {_who(lease)} still holds its lease after {timeout:g} s (KCACHE_LOCK_TIMEOUT)"
                    self._reporter.trouble(KernelCacheError(late), "building it here")
            except RemoteError as error:
                self._pause(error, reads_too=False)
            self._leased.add(owner)
            try:
                yield
            finally:
                self._leased.discard(owner)
                if time.monotonic() < self._reads_resume:
                    lease.abandon()

    def _read_record(self, name: str) -> bytes | None:
        try:
            return self._read(lambda remote: remote.get(name))
        except DamagedError:
            return None

    def _touch(self, name: str) -> None:
        if self.connection.url.expire_seconds and self._may_write():
            self._write(lambda remote: remote.touch(name))

    def _may_write(self) -> bool:
        settings = self._settings
        # Hosts that trust as this one does would wait for an unsigned build, and then refuse it.
        is_refused = settings.trusted_keys is not None and settings.signing_key is None
        is_allowed = not (settings.remote_readonly or settings.readonly or is_refused)
        return is_allowed and time.monotonic() >= self._writes_resume and self.connection.url.is_writable

    def _read(self, action: Callable[[Remote], _Value]) -> _Value | None:
        try:
            return self.connection.call_briefly(action) if time.monotonic() >= self._reads_resume else None
        except RemoteError as error:
            self._pause(error, reads_too=True)
            return None

    def _write(self, action: Callable[[Remote], _Value]) -> _Value | None:
        try:
            return self.connection.call_briefly(action) if self._may_write() else None
        except RemoteError as error:
            self._pause(error, reads_too=False)
            return None

    def _pause(self, error: RemoteError, *, reads_too: bool) -> None:
        self._writes_resume = time.monotonic() + PAUSE_SECONDS
        if reads_too or isinstance(error, NoAnswerError):
            self._reads_resume = self._writes_resume
        paused = "going on without it" if self._reads_resume == self._writes_resume else "sharing nothing"
        self._reporter.trouble(error, f"{paused} for {PAUSE_SECONDS:g} s", RemoteError)


def _who(lease: Lease) -> str:
    return lease.holder.partition(" #")[0][:200] or "another host"
