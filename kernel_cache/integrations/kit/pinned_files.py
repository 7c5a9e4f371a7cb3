"""Paths to an entry's files, for a runtime that wants paths and opens them when it likes.

They are hard links, or else copies, in a temporary folder of this process's own, so that they outlast an eviction
or a repair. The folder goes when the process ends. Its owner holds a lock on it, and a later process deletes the
folders that nobody holds. Inside it, files that belong together share a subfolder, and only the latest are kept.

If TMPDIR is read-only or forbids executables, `/tmp`, `/var/tmp`, `/dev/shm` and the cache's `.kcache` are tried.
"""

import atexit
import fcntl
import os
import shutil
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial

from xxhash import xxh3_64_hexdigest

from kernel_cache.errors import ArgumentError
from kernel_cache.forks import PerProcess, at_worker_exit
from kernel_cache.pack.files import read_start, temporary_parent
from kernel_cache.pack.names import FILES_SUFFIX, is_file_name
from kernel_cache.pack.pack import KernelPack
from kernel_cache.store.state_folder import STATE_FOLDER

# A folder is not locked in the moment that it is made.
_GRACE_SECONDS = 10.0
_MOST_SUBFOLDERS = 128

_own: PerProcess["PinnedFiles"] = PerProcess()


class Subfolder:
    """Holds files under their own names. One that is there already is replaced in one step."""

    def __init__(self, path: str) -> None:
        self.path = path

    def pin(self, pack: KernelPack, files: Mapping[str, bytes]) -> dict[str, str]:
        """Return a path for each of the pack's files."""
        if pack.source.is_on_disk and pack.path is not None:
            with suppress(OSError):
                sources = paths_in_place(pack, files)
                links = {name: self._place(name, partial(os.link, source)) for name, source in sources.items()}
                # Files are never changed in place, so under the same JSON these are the ones that were hashed.
                if read_start(pack.path, len(pack.raw) + 1) == pack.raw:
                    return links
        return self.write(files)

    def write(self, files: Mapping[str, bytes]) -> dict[str, str]:
        return {name: self._place(name, partial(_write_new, data)) for name, data in files.items()}

    def _place(self, name: str, make: Callable[[str], None]) -> str:
        if not is_file_name(name):
            raise ArgumentError(f"{name!r} is not a plain file name")
        path = f"{self.path}/{name}"
        try:
            make(path)
        except FileExistsError:
            make(aside := f"{self.path}/.{os.urandom(8).hex()}")
            os.replace(aside, path)
            with suppress(FileNotFoundError):  # a rename onto another link to the same file does nothing
                os.unlink(aside)
        return path


class PinnedFiles:
    """The temporary folder of one process."""

    def __init__(self, cache_path: str | None) -> None:
        self._pid = os.getpid()
        parent = temporary_parent(cache_path and f"{cache_path}/{STATE_FOLDER}")
        self._parent = os.path.join(parent, f".kcache-loans-{os.getuid()}-")
        self._folder = ""
        self._descriptor = -1
        self._lock = threading.Lock()
        self._subfolders: dict[str, None] = {}  # the last used comes last
        self._in_use: weakref.WeakValueDictionary[str, Subfolder] = weakref.WeakValueDictionary()
        _sweep(self._parent)
        self._make_folder()
        atexit.register(self.close)
        at_worker_exit(self.close)

    def subfolder(self, name: str) -> Subfolder:
        """Return the subfolder of this name. It stays for as long as that object does, and until many newer exist."""
        with self._lock:
            if not os.path.isdir(self._folder):  # something cleans the temporary directory
                self._make_folder()
            path = f"{self._folder}/{xxh3_64_hexdigest(os.fsencode(name))}"
            subfolder = self._in_use.setdefault(path, Subfolder(path))
            os.makedirs(path, exist_ok=True)
            self._subfolders.pop(path, None)
            self._subfolders[path] = None
            for old in list(self._subfolders)[:-_MOST_SUBFOLDERS]:
                if old not in self._in_use:
                    del self._subfolders[old]
                    shutil.rmtree(old, ignore_errors=True)
        return subfolder

    def close(self) -> None:
        if os.getpid() == self._pid:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _make_folder(self) -> None:
        folder, prefix = os.path.split(self._parent)
        self._folder = tempfile.mkdtemp(prefix=prefix, dir=folder)
        self._descriptor = os.open(self._folder, os.O_RDONLY)
        with suppress(OSError):
            fcntl.flock(self._descriptor, fcntl.LOCK_SH)


def paths_in_place(pack: KernelPack, names: Mapping[str, bytes]) -> dict[str, str]:
    base = str(pack.path).removesuffix(".json")
    return {name: f"{base}{FILES_SUFFIX}/{name}" if name in pack.files else base + pack.suffix for name in names}


def pinned_files(cache_path: str | None = None) -> PinnedFiles:
    """Return this process's folder, which is made on first use."""
    return _own.get(lambda: PinnedFiles(cache_path))


def _write_new(data: bytes, path: str) -> None:
    with open(path, "xb") as file:
        file.write(data)


def _sweep(start: str) -> None:
    parent, prefix = os.path.split(start)
    for name in os.listdir(parent):
        if name.startswith(prefix):
            with suppress(OSError):
                descriptor = os.open(path := os.path.join(parent, name), os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
                try:
                    status = os.fstat(descriptor)
                    if status.st_uid == os.getuid() and time.time() - status.st_mtime > _GRACE_SECONDS:
                        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                        shutil.rmtree(path)
                finally:
                    os.close(descriptor)
