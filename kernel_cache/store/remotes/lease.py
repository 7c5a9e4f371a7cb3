"""One build per fleet: a lease on the remote, which its holder renews and which runs out if the holder dies.

Like a lock, it only saves work. A holder that loses it goes on, and both results are good.
"""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from kernel_cache.errors import KernelCacheError
from kernel_cache.store.remotes.connection import Connection

_FIRST_POLL_SECONDS = 0.02
_LONGEST_POLL_SECONDS = 1.0


class Lease:
    """Leaving the `with` block gives the lease back, if `acquire` got it."""

    def __init__(self, connection: Connection, name: str) -> None:
        self._connection = connection
        self._name = name
        self._pid = os.getpid()
        self._token = f"process {self._pid} on {os.uname().nodename} #{os.urandom(8).hex()}"
        self._done = threading.Event()
        self._is_held = False
        self.holder = ""

    def acquire(self, timeout: float, give_up: Callable[[float], bool]) -> bool:
        """Wait for it until `timeout`, or until `give_up(seconds waited)`."""
        started, pause = time.monotonic(), _FIRST_POLL_SECONDS
        while True:
            self.holder = self._connection.call_briefly(lambda remote: remote.acquire(self._name, self._token))
            if self.holder == self._token:
                self._is_held = True
                with suppress(RuntimeError):  # with no thread, it runs out as a dead holder's would
                    threading.Thread(target=self._keep, name="kcache-lease", daemon=True).start()
                return True
            time.sleep(pause)
            pause = min(1.5 * pause, _LONGEST_POLL_SECONDS)
            waited = time.monotonic() - started
            if give_up(waited) or waited >= timeout:
                return False

    def abandon(self) -> None:
        """Let it run out, since the remote is not answering."""
        self._is_held = False

    def __enter__(self) -> "Lease":
        return self

    def __exit__(self, *_exception: object) -> None:
        self._done.set()
        if self._is_held and os.getpid() == self._pid:
            with suppress(KernelCacheError):
                self._connection.call_briefly(lambda remote: remote.release(self._name, self._token))

    def _keep(self) -> None:
        while not self._done.wait(self._connection.url.lease_seconds / 3):
            with suppress(KernelCacheError):
                if not self._connection.call_briefly(lambda remote: remote.renew(self._name, self._token)):
                    return
