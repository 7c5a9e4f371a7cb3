"""One lock per entry, so that it is built once. Locks only save work: nothing is wrong without them.

A holder deletes its lock file before letting go, so that lock files do not pile up. That allows this:
  1. B opens the file;
  2. A deletes it and lets go;
  3. B locks the deleted file, while C creates and locks a new one.
So whoever gets a lock checks that the path still names the file that it locked.

A waiter keeps the holder's file open, and reads there afterwards whether that turn ended well. The entry alone
cannot say so, since it may be deleted at once.

To build, replace or remove an entry, a writer holds its lock: `flock` on `.kcache/locks/HASH.lock`, where HASH is the
xxh3-128 of NAME in hex. A builder writes its process and host in the file, and `done` at the end unless it leaves no
entry.
"""

import errno
import fcntl
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from xxhash import xxh3_128_hexdigest

from kernel_cache.pack.files import READ_FLAGS
from kernel_cache.pack.fresh import refresh_folder_of
from kernel_cache.store.clock import attempts
from kernel_cache.store.local.directory import Directory

if TYPE_CHECKING:
    from filelock import BaseFileLock

# (process, thread, path) of each lock held, because a build may itself store under the key being built.
_held: set[tuple[int, threading.Thread, str]] = set()
_brief_descriptors: set[int] = set()
_STALE_TRIES = 5
_SUCCESS = b"done\n"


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
    """The lock of one entry. Leaving the `with` block lets go of it, if it was acquired.

    Only a lock `for_build` names its holder. Where locks do not work, `on_failure` is told, and the caller goes ahead.
    One that `is_plain` does without filelock, whose import would cost a short process more than all else in the lock.
    """

    kind = "lock"
    pauses = (0.001, 0.05)
    look_every = 0.5

    def __init__(
        self,
        directory: Directory,
        name: str,
        *,
        for_build: bool = False,
        is_plain: bool = False,
        on_failure: Callable[[OSError], object] = lambda _error: None,
        path: str | None = None,
    ) -> None:
        self.name = name
        self._directory = directory
        self._for_build = for_build
        self._takes_filelock = for_build and not is_plain
        self._on_failure = on_failure
        self._path = path or f"{directory.lock_folder}/{xxh3_128_hexdigest(os.fsencode(name))}.lock"
        self._owner = (os.getpid(), threading.current_thread(), self._path)
        self._lock: BaseFileLock | _BriefLock | None = None
        self._descriptor = -1
        self._text = b""  # what this holder has written in the file
        self._has_failed = False
        self._watched: int | None = None  # the file of the last holder that was seen
        self.successes_seen = 0
        self.has_waited = False

    def try_acquire(self) -> bool:
        """Return whether to go ahead: the lock is ours, or locks do not work here."""
        for tries_left in reversed(range(_STALE_TRIES)):
            try:
                return self._owner in _held or self._try()
            except OSError as error:
                self._unlock()
                # On NFS, that is what comes of a holder on another host deleting the file meanwhile.
                if error.errno != errno.ESTALE or not tries_left:
                    self._on_failure(error)
                    break
        return True

    def acquire(self, timeout: float) -> bool:
        """Like `try_acquire`, but keep trying for up to `timeout` seconds."""
        return any(self.try_acquire() for _ in attempts(self._directory.clock, timeout, *self.pauses))

    def holder(self) -> tuple[str, str] | None:
        self.has_waited = True
        with suppress(OSError):
            if self._watched is not None and os.pread(self._watched, 400, 0).endswith(_SUCCESS):
                self.successes_seen += 1
        self._stop_watching()
        with suppress(OSError):
            self._watched = os.open(self._path, READ_FLAGS)
            if (text := os.pread(self._watched, 400, 0)) and not text.endswith(_SUCCESS):
                who, _, turn = text.decode(errors="replace").partition("\n")
                return who, turn
        self._stop_watching()
        return None

    def admit_failure(self) -> None:
        """Say that this turn leaves no entry, so that those who wait do not queue for ever."""
        self._has_failed = True

    def release(self) -> None:
        self._stop_watching()
        if self._lock is None or os.getpid() != self._owner[0]:
            return  # a child forked during a build leaves the lock to its parent
        _held.discard(self._owner)
        if self._text and not self._has_failed:
            with suppress(OSError):
                os.pwrite(self._descriptor, _SUCCESS, len(self._text))
        with suppress(OSError):
            if self._is_current():
                os.unlink(self._path)
        self._unlock()

    def __enter__(self) -> "EntryLock":
        return self

    def __exit__(self, *_exception: object) -> None:
        self.release()

    def _try(self) -> bool:
        if not os.path.isdir(self._directory.lock_folder):
            # Before filelock does it, which would leave a new cache without its tag.
            self._directory.make_folder(self._directory.lock_folder)
        try:
            self._lock = self._file_lock() if self._takes_filelock else _BriefLock(self._path, self._remember)
        except (BlockingIOError, FileNotFoundError):
            return False
        except OSError:
            with suppress(OSError):
                if os.path.getsize(self._path) == 0:  # no holder has put its name in it, and nobody will sweep it
                    os.unlink(self._path)
            raise
        if not self._is_current():
            self._unlock()
            return False
        _held.add(self._owner)
        if self._for_build:
            with suppress(OSError):
                self._text = os.fsencode(f"process {os.getpid()} on {os.uname().nodename}\n{time.monotonic_ns()}\n")
                os.pwrite(self._descriptor, self._text, 0)
                self._directory.share(self._path)
        return True

    def _file_lock(self) -> "BaseFileLock":
        from filelock import FileLock, Timeout  # noqa: PLC0415 (slower to import than a whole warm build)

        # A soft lock is a marker file, which a crash leaves locked for ever.
        lock = FileLock(self._path, fallback_to_soft=False, thread_local=False, on_acquired=self._remember)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            raise BlockingIOError from None
        return lock

    def _remember(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def _stop_watching(self) -> None:
        watched, self._watched = self._watched, None
        if watched is not None:
            with suppress(OSError):
                os.close(watched)

    def _is_current(self) -> bool:
        refresh_folder_of(self._path)
        try:
            return os.path.samestat(os.fstat(self._descriptor), os.stat(self._path))
        except FileNotFoundError:
            return False

    def _unlock(self) -> None:
        lock, self._lock = self._lock, None
        if lock is not None:
            with suppress(OSError):
                lock.release()
