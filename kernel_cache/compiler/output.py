"""Writing built kernels under their plain names, for machines that have no compiler."""

import os
from contextlib import suppress

from kernel_cache.errors import KernelCacheError, explain_os_error
from kernel_cache.pack.pack import KernelPack
from kernel_cache.store.directory import Directory
from kernel_cache.store.locks import EntryLock, try_lock
from kernel_cache.store.placement import Request, place

_LOCK_WAIT_SECONDS = 5.0


class OutputFolder:
    """A plain `kernel_meta` directory: it has no limit, no cache tag, and afterwards no `.kcache`."""

    def __init__(self, path: str) -> None:
        self._directory = Directory(os.path.abspath(path), tagged=False)

    def write(self, name: str, pack: KernelPack) -> None:
        """Leave an unchanged entry untouched, so that a build system does not take it for new."""
        # Without its build time and its place in the cache, the same library gives the same files.
        portable = pack._sealed(name, None, build_ms=None, key=None)
        present = None
        with suppress(KernelCacheError):
            present = KernelPack.load(self._directory.base(name) + ".json")
        if present == portable:
            return
        if present is not None and not present._member():
            raise KernelCacheError(f"{present.path}: is a kernel that kcache did not write, so it is not replaced")
        try:
            with EntryLock.of(self._directory, name) as lock:
                try_lock(lock, _LOCK_WAIT_SECONDS)
                place(self._directory, Request(name, None, portable, replace=True))
        except OSError as error:
            raise KernelCacheError(explain_os_error(error, self._directory.root)) from error

    def close(self) -> None:
        self._directory.tidy()
