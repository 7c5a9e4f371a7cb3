"""The numbers that all users of a directory share: `.kcache/tally.json`, one flat object of integers.

It holds the counters, and the running size of the cache that spares an insert a scan. Nothing depends on
its being right: if it is lost or torn, the next insert counts the directory again.
"""

import fcntl
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

import orjson

from kernel_cache.pack.files import READ_FLAGS
from kernel_cache.store.clock import attempts
from kernel_cache.store.state_folder import STATE_FOLDER, share_like

_MAX_BYTES = 16384
_LOCK_WAIT_SECONDS = 0.25


class CountersFile:
    """Reads and updates the file, under a lock that is held for a few calls."""

    def __init__(self, directory: str) -> None:
        self._directory = directory
        self._folder = os.path.join(directory, STATE_FOLDER)
        self._path = os.path.join(self._folder, "tally.json")

    def read(self) -> dict[str, int]:
        try:
            with self._opened(READ_FLAGS, fcntl.LOCK_SH) as descriptor:
                return _parse(os.pread(descriptor, _MAX_BYTES, 0))
        except OSError:
            return {}

    def update(self, added: Mapping[str, int], assigned: Mapping[str, int]) -> dict[str, int]:
        """Change some numbers and return them all. The cache's directory must exist."""
        try:
            return self._update(added, assigned)
        except FileNotFoundError:
            with suppress(FileExistsError):
                os.mkdir(self._folder)
                share_like(self._directory, self._folder)
            return self._update(added, assigned)

    def _update(self, added: Mapping[str, int], assigned: Mapping[str, int]) -> dict[str, int]:
        with self._opened(os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK, fcntl.LOCK_EX) as descriptor:
            before = os.pread(descriptor, _MAX_BYTES, 0)
            if not before:
                share_like(self._directory, self._path)
            totals = _parse(before)
            for name, amount in added.items():
                totals[name] = totals.get(name, 0) + amount
            totals.update(assigned)
            os.pwrite(descriptor, orjson.dumps(totals).ljust(len(before)), 0)
            return totals

    @contextmanager
    def _opened(self, flags: int, lock: int) -> Iterator[int]:
        # Plain flock: a process that only had hits comes here at exit, and importing filelock would
        # cost it more than all of those hits.
        descriptor = os.open(self._path, flags, 0o666)
        try:
            _lock_briefly(descriptor, lock)
            yield descriptor
        finally:
            with suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_UN)  # a forked child may share the descriptor
            os.close(descriptor)


def _lock_briefly(descriptor: int, lock: int) -> None:
    """Go on without the lock if its holder is stopped or locks do not work; at worst an update is lost."""
    with suppress(OSError):
        for _ in attempts(time, _LOCK_WAIT_SECONDS, 0.0002, 0.0002):
            with suppress(BlockingIOError):
                fcntl.flock(descriptor, lock | fcntl.LOCK_NB)
                break


def _parse(raw: bytes) -> dict[str, int]:
    with suppress(ValueError):
        totals = orjson.loads(raw)
        if isinstance(totals, dict) and all(type(n) is int and abs(n) < 1 << 62 for n in totals.values()):
            return totals
    return {}
