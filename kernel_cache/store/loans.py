"""Lending an entry's files to a runtime that wants paths, and opens them when it likes.

They are hard links, or else copies, in a temporary folder of this process's own, so that they outlast an eviction
or a repair. The folder goes when the process ends. Its owner holds a lock on it, and a later process deletes the
folders that nobody holds.
"""

import atexit
import errno
import fcntl
import itertools
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress

from kernel_cache.pack.files import DISK, read_start
from kernel_cache.pack.names import FILES_SUFFIX
from kernel_cache.pack.pack import KernelPack
from kernel_cache.store.tally import STATE_FOLDER

# A folder is not locked in the moment that it is made.
_GRACE_SECONDS = 10.0

_by_process: dict[int, "Loans"] = {}


class Loans:
    def __init__(self, cache_path: str | None) -> None:
        self._pid = os.getpid()
        self._numbers = itertools.count()
        self._parent = os.path.join(_choose_parent(cache_path), f".kcache-loans-{os.getuid()}-")
        self._folder = ""
        self._descriptor = -1
        # By entry and JSON. Nobody else can have changed a copy, so it can be lent again.
        self._copies: dict[tuple[str, bytes], dict[str, str]] = {}
        self._links: dict[tuple[str, bytes], dict[str, str]] = {}
        _sweep(self._parent)
        self._make_folder()
        atexit.register(self.close)
        if workers := sys.modules.get("multiprocessing.util"):  # they leave through `os._exit`
            workers.Finalize(None, self.close, exitpriority=0)

    def lend(self, pack: KernelPack, binary_name: str) -> dict[str, str]:
        """A path for the binary and for each further file, which ends with its name."""
        if pack._beside is DISK and pack.path is not None:
            with suppress(OSError):
                return self._link(pack, binary_name)
        copies = self._copies.get((pack.name, pack._raw))
        if copies is None or not all(map(os.path.exists, copies.values())):
            copies = self._copies[pack.name, pack._raw] = self.write({binary_name: pack.binary, **pack.files})
        return dict(copies)

    def write(self, files: Mapping[str, bytes]) -> dict[str, str]:
        if not os.path.isdir(self._folder):  # something cleans the temporary directory
            self._make_folder()
        start = f"{self._folder}/{next(self._numbers)}-"
        for name, data in files.items():
            with open(start + name, "xb") as file:
                file.write(data)
        return {name: start + name for name in files}

    def close(self) -> None:
        if os.getpid() == self._pid:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _link(self, pack: KernelPack, binary_name: str) -> dict[str, str]:
        sources, links = paths_in_place(pack, binary_name), self._links.get((pack.name, pack._raw))
        with suppress(OSError):
            if links and all(os.path.samefile(links[name], source) for name, source in sources.items()):
                return dict(links)
        start = f"{self._folder}/{next(self._numbers)}-"
        for name, source in sources.items():
            os.link(source, start + name, follow_symlinks=True)
        # Files are never changed in place, so under the same JSON these are the ones that were hashed.
        if read_start(str(pack.path), len(pack._raw) + 1) != pack._raw:
            raise FileNotFoundError
        links = self._links[pack.name, pack._raw] = {name: start + name for name in sources}
        return dict(links)

    def _make_folder(self) -> None:
        folder, prefix = os.path.split(self._parent)
        self._folder = tempfile.mkdtemp(prefix=prefix, dir=folder)
        self._descriptor = os.open(self._folder, os.O_RDONLY)
        with suppress(OSError):
            fcntl.flock(self._descriptor, fcntl.LOCK_SH)


def paths_in_place(pack: KernelPack, binary_name: str) -> dict[str, str]:
    base = str(pack.path).removesuffix(".json")
    return {binary_name: base + pack.suffix} | {label: f"{base}{FILES_SUFFIX}/{label}" for label in pack.files}


def loans(cache_path: str | None = None) -> Loans:
    """This process's own."""
    if (pid := os.getpid()) not in _by_process:
        _by_process.setdefault(pid, Loans(cache_path))
    return _by_process[pid]


def _choose_parent(cache_path: str | None) -> str:
    """Where files can be written, and if possible loaded as libraries."""
    places = [os.environ.get("TMPDIR"), "/tmp", "/var/tmp", "/dev/shm", cache_path and f"{cache_path}/{STATE_FOLDER}"]
    writable = [os.path.abspath(place) for place in places if place and os.access(place, os.W_OK | os.X_OK)]
    if not writable:
        raise OSError(errno.EROFS, "there is no temporary directory that can be written; set TMPDIR to one")
    return min(writable, key=lambda place: os.statvfs(place).f_flag & os.ST_NOEXEC)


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
