"""What a job waits for goes before what is fetched ahead, even if another process on the host is fetching that."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from kernel_cache.store.formats.pieces import PIECE_BYTES
from kernel_cache.store.local.directory import Directory
from kernel_cache.store.local.locks import EntryLock

_LOCK_WAIT_SECONDS = 0.01  # enough for a fetcher that only looks at the lock to let go of it


class RightOfWay:
    """Says that a job is waiting for a long download. With a directory, other processes are told by a lock there."""

    def __init__(self, directory: Directory | None) -> None:
        self._directory = directory
        self._takers: list[int] = []  # their process ids, since a forked child has none of its parent's downloads

    @contextmanager
    def taken(self, size: int) -> Iterator[None]:
        """A short download waits for round trips and not for room on the link, so it holds nothing back."""
        with ExitStack() as held:
            if size > PIECE_BYTES:
                self._takers.append(os.getpid())
                held.callback(self._takers.remove, os.getpid())
                if self._directory is not None:
                    held.enter_context(_lock(self._directory)).acquire(_LOCK_WAIT_SECONDS)
            yield

    def is_taken(self) -> bool:
        if os.getpid() in self._takers:
            return True
        if self._directory is None or not os.path.exists(_lock_path(self._directory)):
            return False
        with _lock(self._directory) as lock:
            return not lock.try_acquire()


def _lock(directory: Directory) -> EntryLock:
    return EntryLock(directory, "awaited", path=_lock_path(directory))


def _lock_path(directory: Directory) -> str:
    """Hosts that share a directory have links of their own."""
    return f"{directory.lock_folder}/awaited-{os.uname().nodename.replace('/', '-')}.lock"
