"""RemoteStore: one remote as a job uses it. A process that only hits on its own host never imports this."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from math import inf
from operator import methodcaller
from typing import Any, TypeVar

from kernel_cache.errors import DamagedError, KernelCacheError, NewerFormatError, RemoteError
from kernel_cache.pack.files import PastLimitError
from kernel_cache.pack.names import RECORD_SUFFIX
from kernel_cache.pack.pack import KernelPack
from kernel_cache.store.clock import Clock
from kernel_cache.store.counters import Counters
from kernel_cache.store.formats.deps import Record, Result, merged_text, parse_record
from kernel_cache.store.formats.kpack import OBJECT_SUFFIX, Encoded, encode_object
from kernel_cache.store.formats.pieces import MissingPieceError
from kernel_cache.store.formats.portable import can_travel, check_info, portable_files
from kernel_cache.store.key import KernelKey
from kernel_cache.store.local.binary_hints import read_binary
from kernel_cache.store.local.directory import Directory
from kernel_cache.store.outages import PAUSE_SECONDS, OutageNote
from kernel_cache.store.outcomes import ABSENT, REMOTE, Hit, Miss, reason_of
from kernel_cache.store.remotes.connection import Connection, NoAnswerError
from kernel_cache.store.remotes.entries import Download, complete, get_entry
from kernel_cache.store.remotes.lease import Lease
from kernel_cache.store.remotes.piece_sender import Parcel, PieceSender
from kernel_cache.store.remotes.remote import LeasingRemote, WritableRemote
from kernel_cache.store.remotes.url import RemoteUrl
from kernel_cache.store.right_of_way import RightOfWay
from kernel_cache.store.settings import Settings
from kernel_cache.store.trouble import Trouble

_Value = TypeVar("_Value")


class RemoteStore:
    """Fetches entries from the remote, and uploads new builds to it.

    A request that fails counts as a miss and logs one warning. The remote is then skipped for 60 seconds, so a job
    waits for a dead server at most once a minute. The commands of a build share that pause, through `outages.py`.
    """

    def __init__(
        self,
        url: RemoteUrl,
        settings: Settings,
        is_usable: Callable[[str, KernelPack], bool],
        counters: Counters,
        trouble: Trouble,
        clock: Clock,
    ) -> None:
        self.connection = Connection(url, settings.remote_timeout, is_for_a_job=True)
        self.connection_for_commands = Connection(url, settings.remote_timeout)
        # Hosts that trust as this one does would wait for an unsigned build, and then refuse it.
        is_refused = settings.trusted_keys is not None and settings.signing_key is None
        is_allowed = not (url.is_readonly or settings.remote_readonly or settings.readonly or is_refused)
        self._may_upload = is_allowed and issubclass(self.connection.kind, WritableRemote)
        self._signer = settings.signing_key
        self._is_usable = is_usable
        self._counters = counters
        self._trouble = trouble
        self._clock = clock
        # A remote that is full, or refuses writes, can still be read.
        self._reads_resume = self._writes_resume = -inf
        self._note: OutageNote | None = None
        # Under these two settings a miss is a failure, so the remote is always worth another try.
        is_patient = settings.strict or settings.no_compile
        if settings.is_for_one_command and settings.directory and not (settings.readonly or is_patient):
            self._note = OutageNote(Directory.of(settings, clock), url)
            if outage := self._note.read():
                self._resume_after(outage.left, reads_too=outage.stops_reads)
        # Entries whose copy on the remote is of no use: whether a build of ours should take its place.
        self._unusable: dict[str, bool] = {}
        # What was fetched ahead and the directory could not take. Each answers one request.
        self.held_entries: dict[str, KernelPack] = {}
        self.held_records: dict[str, bytes] = {}
        self.find_binary = partial(read_binary, settings.directory)
        may_lock = settings.job is not None and settings.directory is not None and not settings.readonly
        self.right_of_way = RightOfWay(Directory.of(settings, clock) if may_lock else None)
        self._pieces = PieceSender(self.connection)

    def fetch(self, name: str, digest: str) -> Hit | Miss:
        """Fetch and verify the entry of this key."""
        if not can_travel(name):
            return ABSENT
        try:
            found = self.held_entries.pop(name, None) or self._download(name)
            if found is None:
                return ABSENT
            pack = found.take_pack() if isinstance(found, Download) else found
            check_info(pack)
            if pack.key_digest != digest:
                raise DamagedError(f"{pack.path}: was built for another key")
            if not self._is_usable(name, pack):
                self._unusable[name] = True
                return Miss("rejected")
        except RemoteError:
            raise  # in strict mode, and reported already
        except MissingPieceError:
            self._unusable[name] = True
            return ABSENT  # as it is when the remote has let the whole entry go
        except KernelCacheError as error:
            self._pieces.forget()
            self._unusable[name] = not isinstance(error, NewerFormatError)  # that one is not ours to judge
            self._trouble.report(error, "treating it as a miss", type(error).__name__)
            return Miss(reason_of(error))
        self._touch(found.object_names() if isinstance(found, Download) else [name + OBJECT_SUFFIX])
        return Hit(REMOTE, name, pack)

    def fetch_results(self, base: KernelKey) -> list[Result]:
        """Fetch what the remote's dependency record lists. One that is damaged lists nothing."""
        name = base.name + RECORD_SUFFIX
        with suppress(NewerFormatError):
            if can_travel(name) and (raw := self._read_record(name)):
                record = parse_record(raw, name).well_formed()
                self._touch([name])
                return record.results if record.base == base.digest else []
        return []

    def upload(self, key: KernelKey, pack: KernelPack, *, replace: bool) -> None:
        """Share a build. The key's fields stand in for the `.info` of a pack that could not be stored here."""
        name = key.name
        if not self.may_write() or not can_travel(name) or not (replace or self._unusable.get(name, True)):
            return
        try:
            encoded = encode_object(portable_files(name, pack, self._signer, fallback_info=key.info_bytes()))
        except KernelCacheError as error:
            self._trouble.report(error, "the kernel is not shared")
            return
        replace = self._unusable.pop(name, False) or replace
        try:
            if self._send(name, encoded, replace):
                self._counters.add("uploads")
        except RemoteError as error:
            self._pause(error, reads_too=isinstance(error, NoAnswerError))

    def upload_results(self, record: Record, *, replace: bool) -> None:
        """Add a record's results to the remote's, or with `replace` put them in place of those."""
        if self.may_write() and can_travel(record.name):
            with suppress(NewerFormatError, PastLimitError):
                text = merged_text(record, None if replace else self._read_record(record.name))
                self._write(lambda remote: remote.put(record.name, text, replace=True))

    def lease(self, name: str) -> Lease | None:
        """Return the lease for building an entry, not yet acquired. A host that will share nothing takes none."""
        if self.may_write() and can_travel(name) and issubclass(self.connection.kind, LeasingRemote):
            return Lease(self.connection, name, self._write, self.may_read, partial(self._trouble.warn_once, Lease))
        return None

    def share_outage(self, error: KernelCacheError) -> None:
        """Tell a build's other commands of a failure on the connection, if this process is one that does so."""
        if self._note is not None and isinstance(error, NoAnswerError):
            self._pause(error, reads_too=True)

    def may_read(self) -> bool:
        return self._clock.monotonic() >= self._reads_resume

    def may_write(self) -> bool:
        return self._may_upload and self._clock.monotonic() >= self._writes_resume

    def _download(self, name: str) -> Download | KernelPack | None:
        found = self._read(partial(get_entry, name=name))
        if not isinstance(found, bytes):
            return found
        download = Download(self.connection.url, name, found)
        if download.large_files:
            try:
                with self.right_of_way.taken(sum(file.size for file in download.large_files)):
                    complete(self.connection, download, self.find_binary)
            except RemoteError as error:
                self._pause(error, reads_too=True)
                return None
        return download

    def _send(self, name: str, encoded: Encoded, replace: bool) -> bool:
        """The object follows its pieces, so that it never leads to one that is still to come."""
        if encoded.large_files:
            list(self._pieces.send([Parcel(name, encoded.large_files, replace)]))
        put = methodcaller("put", name + OBJECT_SUFFIX, encoded.data, replace=replace)
        return bool(self.connection.call_briefly(put))

    def _read_record(self, name: str) -> bytes | None:
        try:
            return self.held_records.pop(name, None) or self._read(lambda remote: remote.get(name))
        except DamagedError:
            return None

    def _touch(self, names: list[str]) -> None:
        if self.may_write() and self.connection.call(lambda remote: remote.expires):
            self._write(lambda remote: remote.touch(names))

    def _read(self, action: Callable[[Any], _Value]) -> _Value | None:
        try:
            return self.connection.call_briefly(action) if self.may_read() else None
        except RemoteError as error:
            self._pause(error, reads_too=True)
            return None

    def _write(self, action: Callable[[Any], _Value]) -> _Value | None:
        try:
            return self.connection.call_briefly(action) if self.may_write() else None
        except RemoteError as error:
            self._pause(error, reads_too=isinstance(error, NoAnswerError))
            return None

    def _pause(self, error: RemoteError, *, reads_too: bool) -> None:
        self._resume_after(PAUSE_SECONDS, reads_too=reads_too)
        if self._note is not None and not self._note.add_failure(stops_reads=reads_too):
            self._counters.add("errors")
            return
        outcome = "going on without it" if reads_too else "sharing nothing"
        self._trouble.report(error, f"{outcome} for {PAUSE_SECONDS:g} s", RemoteError)

    def _resume_after(self, seconds: float, *, reads_too: bool) -> None:
        self._writes_resume = self._clock.monotonic() + seconds
        if reads_too:
            self._reads_resume = self._writes_resume
