"""What a job has built again under `recache`. Nothing else that kcache stored may hit in such a job.

Under `kcache exec` the job's processes on one host build each entry once; without it, each process builds its own.
"""

import os
from contextlib import suppress

from xxhash import xxh3_128_hexdigest

from kernel_cache.pack.canonical import encode
from kernel_cache.pack.pack import KernelPack, meaning_of
from kernel_cache.runtime_names import RUN_VARIABLE
from kernel_cache.store.settings import Settings


class Rebuilt:
    """Remembers the entries and the dependency records that have been written anew.

    Under `kcache exec`, each is also marked by an empty file in the run's folder, so that the job's other processes
    use it. A mark that is lost costs one more build.
    """

    def __init__(self, settings: Settings) -> None:
        # A job may use several caches, and each of them has to be cured.
        self._cache = [settings.directory, *(f"{url}?{url.query}" for url in settings.remote)]
        self._run_folder = os.environ.get(RUN_VARIABLE)
        self._marks: set[str] = set()

    def add(self, name: str, pack: KernelPack) -> None:
        """Note that the entry of this name now holds `pack`."""
        self._set(self._mark(name, pack))

    def add_record(self, name: str) -> bool:
        """Note that the job writes this dependency record, and return whether that is the first time."""
        mark = self._mark(name, None)
        is_first = not self._is_set(mark)
        self._set(mark)
        return is_first

    def has(self, name: str, pack: KernelPack) -> bool:
        return self._is_set(self._mark(name, pack))

    def _set(self, mark: str) -> None:
        self._marks.add(mark)
        if self._run_folder:
            with suppress(OSError), open(os.path.join(self._run_folder, mark), "wb"):
                pass

    def _is_set(self, mark: str) -> bool:
        if mark in self._marks:
            return True
        if not self._run_folder:
            return False
        return os.path.exists(os.path.join(self._run_folder, mark))

    def _mark(self, name: str, pack: KernelPack | None) -> str:
        """The contents count, since another job may put the old entry back from a remote that is not cured yet."""
        digest = repr((self._cache, name)).encode()
        if pack is not None:
            digest += pack.sha256.encode() + encode(meaning_of(pack))
        return f"rebuilt-{xxh3_128_hexdigest(digest)}"
