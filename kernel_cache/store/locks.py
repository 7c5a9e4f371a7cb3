"""One lock per entry, so that it is built once. Locks only save work: nothing is wrong without them.

A holder deletes its lock file before letting go, so that lock files do not pile up. That allows this:
  1. B opens the file;
  2. A deletes it and lets go;
  3. B locks the deleted file, while C creates and locks a new one.
So whoever gets a lock checks that the path still names the file that it locked.
"""

import fcntl
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from xxhash import xxh3_128_hexdigest

from kernel_cache.pack.files import read_start
from kernel_cache.store.directory import Directory

if TYPE_CHECKING:
    from filelock import BaseFileLock

_FIRST_POLL_SECONDS = 0.001
_LONGEST_POLL_SECONDS = 0.05

# (process, thread, path) of each lock held, because a build may itself store under the key being built.
_held: set[tuple[int, int, str]] = set()
_brief_descriptors: set[int] = set()


def _close_inherited() -> None:
    """Or a forked child would keep the lock of a parent that is killed."""
    while _brief_descriptors:
        with suppress(OSError):
            os.close(_brief_descriptors.pop())


os.register_at_fork(after_in_child=_close_inherited)


class _BriefLock:
    """The same `flock`, for a few file calls, where filelock would cost more than a whole eviction."""

    def __init__(self, path: str, on_acquired: Callable[[int], None]) -> None:
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK, 0o666)
        _brief_descriptors.add(self._descriptor)
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BaseException:
            self._close()
            raise
        on_acquired(self._descriptor)

    def release(self) -> None:
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_UN)
        finally:
            self._close()

    def _close(self) -> None:
        _brief_descriptors.discard(self._descriptor)
        os.close(self._descriptor)


class EntryLock:
    """Leaving the `with` block lets go of the lock, if `acquire` got it. Only a lock `for_build` names its holder."""

    def __init__(self, directory: Directory, path: str, *, for_build: bool = False) -> None:
        self._for_build = for_build
        self._directory = directory
        self._path = path
        self._owner = (os.getpid(), threading.get_ident(), path)
        self._lock: BaseFileLock | _BriefLock | None = None
        self._descriptor = -1

    @classmethod
    def of(cls, directory: Directory, name: str, *, for_build: bool = False) -> "EntryLock":
        path = f"{directory.lock_folder}/{xxh3_128_hexdigest(os.fsencode(name))}.lock"
        return cls(directory, path, for_build=for_build)

    def acquire(self, timeout: float = 0, give_up: Callable[[float], bool] | None = None) -> bool:
        """Wait for the lock until `timeout`, or until `give_up(seconds waited)`. OSError: locks do not work."""
        if self._owner in _held:
            return True
        started = time.monotonic()
        pause = _FIRST_POLL_SECONDS
        while not self._try():
            waited = time.monotonic() - started
            if waited >= timeout or (give_up is not None and give_up(waited)):
                return False
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_POLL_SECONDS)
        _held.add(self._owner)
        return True

    def holder(self) -> str:
        return self.signature().partition("\n")[0] or "an unknown process"

    def signature(self) -> str:
        """What the holder wrote in the lock's file. It differs for each turn, even of one process."""
        with suppress(OSError):
            return read_start(self._path, 300).decode(errors="replace")
        return ""

    def __enter__(self) -> "EntryLock":
        return self

    def __exit__(self, *_exception: object) -> None:
        if self._lock is None or os.getpid() != self._owner[0]:
            return  # a child forked during a build leaves the lock to its parent
        _held.discard(self._owner)
        with suppress(OSError):
            if self._is_current():
                os.unlink(self._path)
        self._release()

    def _try(self) -> bool:
        if not os.path.isdir(self._directory.lock_folder):
            # Before filelock does it, which would leave a new cache without its tag.
            self._directory.make_folder(self._directory.lock_folder)
        try:
            self._lock = self._file_lock() if self._for_build else _BriefLock(self._path, self._remember)
        except (BlockingIOError, FileNotFoundError):
            return False
        except OSError:
            with suppress(OSError):
                if os.path.getsize(self._path) == 0:  # no holder has signed it, and nobody will sweep it
                    os.unlink(self._path)
            raise
        if not self._is_current():
            self._release()
            return False
        if self._for_build:
            with suppress(OSError):
                signature = f"process {os.getpid()} on {os.uname().nodename}\n{time.monotonic_ns()}\n"
                os.pwrite(self._descriptor, os.fsencode(signature), 0)
        return True

    def _file_lock(self) -> "BaseFileLock":
        from filelock import FileLock, Timeout  # slower to import than a whole warm build

        # A soft lock is a marker file, which a crash leaves locked for ever.
        lock = FileLock(self._path, fallback_to_soft=False, on_acquired=self._remember)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            raise BlockingIOError from None
        return lock

    def _remember(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def _is_current(self) -> bool:
        try:
            return os.path.samestat(os.fstat(self._descriptor), os.stat(self._path))
        except FileNotFoundError:
            return False

    def _release(self) -> None:
        lock, self._lock = self._lock, None
        if lock is not None:
            with suppress(OSError):
                lock.release()


def try_lock(lock: EntryLock, timeout: float = 0) -> bool:
    """Whether to go ahead: the lock is ours, or locks do not work here."""
    try:
        return lock.acquire(timeout)
    except OSError:
        return True
