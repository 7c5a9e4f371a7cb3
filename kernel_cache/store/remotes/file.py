"""A folder on a file system that the hosts share. It takes no `flock`, so it works where locks do not."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from urllib.parse import unquote

from xxhash import xxh3_64_hexdigest

from kernel_cache.errors import ArgumentError
from kernel_cache.pack.files import MAX_OBJECT_BYTES, READ_FLAGS, PastLimitError, read_file, read_start, too_large
from kernel_cache.pack.fresh import link_unless_taken, refresh, refresh_folder_of
from kernel_cache.store.remotes.remote import DRAFT_SUFFIX, StoredObject
from kernel_cache.store.remotes.url import RemoteUrl
from kernel_cache.store.remotes.written_leases import WrittenLeases
from kernel_cache.store.state_folder import share_like

_CLOCK_TICK_SECONDS = 0.012
_CHUNK_BYTES = 1 << 20


class FileRemote(WrittenLeases):
    """Keeps each object as one file, which is written aside and then linked or renamed into place."""

    options = ("lease",)
    expires = True  # so that a hit dates its file anew, and `prune` spares it

    def __init__(self, url: RemoteUrl, timeout: float) -> None:
        super().__init__(url, timeout)
        self._root = "/" + unquote(url.path)
        self._drafts: set[str] = set()

    @classmethod
    def check_url(cls, url: RemoteUrl) -> None:
        if url.host not in ("", "localhost") or not url.path or not url.has_absolute_path:
            raise ArgumentError("needs an absolute path after file://, as in file:///shared/kernels")

    def check(self) -> None:
        """The first upload makes the folder. Where its parent is missing too, a file system is not mounted."""
        refresh(self._root)
        os.stat(self._root if os.path.lexists(self._root) else os.path.dirname(self._root))

    def get(self, name: str) -> bytes | None:
        refresh_folder_of(path := self._path(name))
        with suppress(FileNotFoundError):
            try:
                return read_file(path, _CHUNK_BYTES)
            except PastLimitError:
                return self._read_large(path)
        return None

    def get_ranges(self, ranges: Sequence[tuple[str, int, int]]) -> list[bytes | None]:
        def read(name: str, start: int, length: int) -> bytes | None:
            with suppress(FileNotFoundError):
                return read_start(self._path(name), length, start)
            return None

        return [read(*each) for each in ranges]

    def list_objects(self) -> dict[str, StoredObject]:
        def unless_absent(error: OSError) -> None:
            if not isinstance(error, FileNotFoundError):
                raise error

        self.check()
        objects = {}
        for folder, folders, files in os.walk(self._root, onerror=unless_absent):
            folders[:] = [name for name in folders if not name.startswith(".")]  # such as a file server's .snapshot
            for path in (f"{folder}/{name}" for name in files if not name.startswith(".")):
                refresh(path)
                with suppress(FileNotFoundError):
                    status = os.stat(path)
                    objects[path[len(self._root) + 1 :]] = StoredObject(status.st_size, status.st_mtime)
        return objects

    def put(self, name: str, data: bytes, *, replace: bool) -> bool:
        with self._draft(path := self._path(name), data) as draft:
            if not replace:
                return link_unless_taken(draft, path)
            os.rename(draft, path)
        return True

    def touch(self, names: Sequence[str]) -> None:
        for name in names:
            with suppress(OSError):  # another user's file keeps its date
                os.utime(self._path(name))

    def delete(self, names: Sequence[str]) -> None:
        for name in names:
            with suppress(FileNotFoundError):
                os.unlink(self._path(name))

    def get_with_version(self, name: str) -> tuple[bytes, bytes] | None:
        data = self.get(name)
        return None if data is None else (data, data)

    def put_over(self, name: str, data: bytes, version: bytes | None) -> bytes | None:
        if version is None:
            return data if self.put(name, data, replace=False) else None
        # Of all who have seen this version, only one can make the file that is named after it.
        claim = f"{name}.{xxh3_64_hexdigest(version)}{DRAFT_SUFFIX}"
        if not self.put(claim, b"", replace=False):
            self.delete([claim])  # or a claimant that has died would keep everybody out for good
            return None
        try:
            return data if self.get(name) == version and self.put(name, data, replace=True) else None
        finally:
            self.delete([claim])

    def release(self, name: str, token: str) -> None:
        # A client of NFS 3 goes by the folder's time, so this change must not fall in the same tick as the upload.
        time.sleep(_CLOCK_TICK_SECONDS)
        super().release(name, token)

    def close(self) -> None:
        for draft in list(self._drafts):  # their threads are not waited for at exit
            with suppress(OSError):
                os.unlink(draft)

    def _read_large(self, path: str) -> bytes:
        """In chunks, so that a slow file server is seen to make progress."""
        with open(os.open(path, READ_FLAGS), "rb", buffering=0) as file:
            if (size := os.fstat(file.fileno()).st_size) > MAX_OBJECT_BYTES:
                raise too_large(path, size, MAX_OBJECT_BYTES)
            return self.gather(iter(partial(file.read, _CHUNK_BYTES), b""))

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}"

    @contextmanager
    def _draft(self, path: str, data: bytes) -> Iterator[str]:
        self._make_folder(folder := os.path.dirname(path))
        self._drafts.add(draft := f"{folder}/{os.urandom(8).hex()}{DRAFT_SUFFIX}")
        try:
            with open(draft, "xb") as file:
                file.write(data)
            yield draft
        finally:
            with suppress(OSError):
                os.unlink(draft)
            self._drafts.discard(draft)

    def _make_folder(self, folder: str) -> None:
        if not os.path.isdir(folder):
            self._make_folder(os.path.dirname(folder))
            with suppress(FileExistsError):
                os.mkdir(folder)
                if folder.startswith(self._root + "/"):
                    share_like(self._root, folder)
            refresh(folder)
