"""Adding the entries that this process uses to its job's list."""

import os
from contextlib import suppress
from operator import methodcaller

from kernel_cache.errors import DamagedError, KernelCacheError
from kernel_cache.forks import PerProcess, ProcessLock, at_worker_exit
from kernel_cache.store.clock import Clock, attempts
from kernel_cache.store.delayed import Delayed
from kernel_cache.store.formats.job_list import MOST_USES, Use, is_list, list_name, merged_list, parse_uses
from kernel_cache.store.formats.portable import can_travel
from kernel_cache.store.remote_chain import RemoteChain
from kernel_cache.store.remotes.connection import Connection
from kernel_cache.store.remotes.lease import new_token
from kernel_cache.store.remotes.remote import LeasingRemote
from kernel_cache.store.trouble import Trouble

_DELAY_SECONDS = 5.0
_LEASE_WAIT_SECONDS = 5.0
_DAY_SECONDS = 86400


def read_list(connection: Connection, name: str) -> list[Use]:
    with suppress(DamagedError):
        return parse_uses(connection.call_briefly(lambda remote: remote.get(name)))
    return []


class UseWriter:
    """Notes uses in memory, and writes them within seconds, or at the end, to the first remote that takes uploads."""

    def __init__(self, job: str, remotes: RemoteChain, trouble: Trouble, clock: Clock) -> None:
        self._name = list_name(job)
        self._remotes = remotes
        self._trouble = trouble
        self._clock = clock
        self._noted: set[str] = set()
        self._pending: PerProcess[list[Use]] = PerProcess()
        self._writing = ProcessLock()
        self._delayed = Delayed(_DELAY_SECONDS)

    def note(self, entry: str, record: str | None, size: int) -> None:
        if entry in self._noted or len(self._noted) >= MOST_USES or not can_travel(entry):
            return
        self._noted.add(entry)
        if self._pending.existing() is None:
            at_worker_exit(self.flush)
        self._pending.get(list).append(Use(entry, record, size, self._today()))
        if any(store.may_write() for store in self._remotes.stores):
            self._delayed.schedule(self.flush)

    def flush(self) -> None:
        """Write what is pending. A list is only a hint, so failing to is a warning even in strict mode."""
        self._delayed.cancel()
        with self._writing:
            pending = self._pending.existing() or []
            store = next((store for store in self._remotes.stores if store.may_write()), None)
            if store is None or not (uses := pending[:]):
                return
            del pending[: len(uses)]
            try:
                self._add(store.connection, uses)
            except KernelCacheError as error:
                self._trouble.warn_once(UseWriter, f"{error}; the job's list is not brought up to date")

    def _add(self, connection: Connection, uses: list[Use]) -> None:
        """The ranks of a job end together. They take turns by a lease, and most find that another has said it all."""
        name, token, holders = self._name, new_token(), set()
        has_leases = issubclass(connection.kind, LeasingRemote)
        for _ in attempts(self._clock, _LEASE_WAIT_SECONDS, 0.01 + os.getpid() % 20 / 1000, 0.2):
            listed = {(use.entry, use.day) for use in read_list(connection, name)}
            if all((use.entry, use.day) in listed for use in uses):
                return
            if not has_leases:
                break
            holders.add(holder := connection.call_briefly(methodcaller("acquire", name, token)))
            if holder == token:
                break
        else:
            if len(holders) == 1:  # it has died, and its lease would make every later process wait too
                token = holders.pop()
        try:
            old = connection.call_briefly(lambda remote: remote.get(name))
            if not is_list(old or b""):
                raise KernelCacheError(f"{connection.url}/{name}: is not a job's list, so it is not overwritten")
            text = merged_list(parse_uses(old), uses, self._today())
            connection.call_briefly(lambda remote: remote.put(name, text, replace=True))
        finally:
            if has_leases:
                connection.call_briefly(lambda remote: remote.release(name, token))

    def _today(self) -> int:
        return int(self._clock.time() // _DAY_SECONDS)
