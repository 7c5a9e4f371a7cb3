"""One build per fleet: a lease on the remote, which its holder renews and which runs out if the holder dies.

Like a lock, it only saves work. A holder that loses it goes on, and both results are good.
"""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from kernel_cache.errors import KernelCacheError
from kernel_cache.store.remotes.connection import Connection

# (process, thread, remote, name) of each lease held, because a build may itself ask for the key being built.
_held: set[tuple[int, threading.Thread, str, str]] = set()


def new_token() -> str:
    return f"process {os.getpid()} on {os.uname().nodename} #{os.urandom(8).hex()}"


class Lease:
    """The lease on one name. `write` makes a call to the remote, or returns None if that has been given up on."""

    kind = "lease"
    pauses = (0.02, 1.0)
    look_every = 0.0
    successes_seen = 0

    def __init__(
        self,
        connection: Connection,
        name: str,
        write: Callable[[Callable[[Any], str]], str | None],
        is_answering: Callable[[], bool],
        warn: Callable[[str], object],
    ) -> None:
        self.name = name
        self._connection = connection
        self._write = write
        self._is_answering = is_answering
        self._warn = warn
        self._owner = (os.getpid(), threading.current_thread(), str(connection.url), name)
        self._token = new_token()
        self._holder: str | None = None
        self._done = threading.Event()

    def try_acquire(self) -> bool:
        if self._owner in _held:
            return True
        self._holder = self._write(lambda remote: remote.acquire(self.name, self._token))
        if self._holder == self._token:
            _held.add(self._owner)
            with suppress(RuntimeError):  # with no thread, it runs out as a dead holder's would
                threading.Thread(target=self._keep, name="kcache-lease", daemon=True).start()
        return self._holder in (None, self._token)

    def holder(self) -> tuple[str, str] | None:
        return (self._holder.partition(" #")[0][:200], self._holder) if self._holder else None

    def release(self) -> None:
        if self._holder != self._token or os.getpid() != self._owner[0]:
            return
        self._done.set()
        _held.discard(self._owner)
        if self._is_answering():  # otherwise it runs out, and the job does not wait for the remote again
            with suppress(KernelCacheError):
                self._connection.call_briefly(lambda remote: remote.release(self.name, self._token))

    def _keep(self) -> None:
        while not self._done.wait(self._connection.call(lambda remote: remote.lease_seconds) / 3):
            try:
                if not self._connection.call_briefly(lambda remote: remote.renew(self.name, self._token)):
                    return
            except KernelCacheError as error:
                if not self._done.is_set() and self._is_answering():  # or the outage has been reported
                    self._warn(f"{error}; the lease is not renewed, so other hosts may build the same kernel")
