"""A remote's outage, as the processes of one user on one host tell each other of it.

A build starts kcache-cc for each file, and each would otherwise wait for a dead server and warn. The note is the file
`.kcache/outages/HASH`, which holds when the pause ends, how long it is, and whether reads are paused too.
"""

import os
from contextlib import suppress
from typing import NamedTuple

from xxhash import xxh3_64_hexdigest

from kernel_cache.errors import RemoteError
from kernel_cache.pack.files import read_start
from kernel_cache.store.local.directory import Directory
from kernel_cache.store.local.locks import EntryLock
from kernel_cache.store.remotes.url import RemoteUrl, secrets_of_environment
from kernel_cache.store.state_folder import STATE_FOLDER

PAUSE_SECONDS = 60.0
_LONGEST_PAUSE_SECONDS = 960.0
_LOCK_WAIT_SECONDS = 1.0


class Outage(NamedTuple):
    """How many seconds of a pause are left, which is negative once it has ended, and how many it had."""

    left: float
    seconds: float
    stops_reads: bool


class OutageNote:
    """Reads and writes the note of one remote. Trouble with the note costs only waits, so it is never raised."""

    def __init__(self, directory: Directory, url: RemoteUrl) -> None:
        self._directory = directory
        # Whoever mends a password gets a new try. So few digits of its hash do not give it away.
        with suppress(RemoteError):
            url = url.with_password()
        credentials = [url.user, url.password, url.query, os.environ.get("AWS_PROFILE"), *secrets_of_environment()]
        who = [str(url), xxh3_64_hexdigest(ascii(credentials).encode())[:3], os.geteuid(), os.uname().nodename]
        self._name = xxh3_64_hexdigest(ascii(who).encode())
        self._path = f"{STATE_FOLDER}/outages/{self._name}"

    def read(self) -> Outage | None:
        """Return the outage, unless a minute has passed since its pause, in which nothing has failed again."""
        with suppress(OSError, ValueError):
            end, seconds, stops_reads = map(float, read_start(self._directory.base(self._path), 100).split())
            left = end - self._directory.clock.time()
            if -PAUSE_SECONDS < left <= min(seconds, _LONGEST_PAUSE_SECONDS):  # the clock may have been set back
                return Outage(left, seconds, bool(stops_reads))
        return None

    def add_failure(self, *, stops_reads: bool) -> bool:
        """Start a pause, which is twice as long as one that has just ended. Return whether the outage is news."""
        # The compiles of a parallel build fail together.
        with EntryLock(self._directory, f".outage-{self._name}") as lock:
            lock.acquire(_LOCK_WAIT_SECONDS)
            known = self.read()
            if known is None:
                seconds = PAUSE_SECONDS
            elif known.left > 0:
                seconds, stops_reads = known.seconds, stops_reads or known.stops_reads
            else:
                seconds = min(2 * known.seconds, _LONGEST_PAUSE_SECONDS)
            text = f"{self._directory.clock.time() + seconds} {seconds} {int(stops_reads)}"
            with suppress(OSError):
                self._directory.write_file(self._path, text.encode())
        return known is None
