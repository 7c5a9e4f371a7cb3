"""Remembering on this host what a runtime works out from its own files at each start."""

import os
from collections.abc import Callable, Iterator

from xxhash import xxh3_128_hexdigest

from kernel_cache.compiler.hashes import FileHashes
from kernel_cache.store.local.directory import Directory
from kernel_cache.store.tiers import Tiers

# A file can change again within one tick of its file system's clock and keep its times.
_SETTLED_SECONDS = 2
_FOLDERS_WITHOUT_CODE = ("__pycache__", "include", "share")


def remembered(tiers: Tiers, name: str, folder: str, work_out: Callable[[], str]) -> str:
    """Return what `work_out` last gave, if each file in the folder is the very same, and else call it."""
    if not tiers.is_writable:
        return work_out()
    directory = Directory.of(tiers.settings, tiers.clock)
    memo, stamps = FileHashes(directory, tiers.clock), sorted(_stamps(folder))
    token = f"{name} {xxh3_128_hexdigest(repr(stamps).encode(errors='backslashreplace'))}"
    if (answer := memo.noted(token)) is None:
        began = tiers.clock.time()
        answer = work_out()
        is_settled = all(began - stamp[-1] / 1e9 > _SETTLED_SECONDS for stamp in stamps)
        if stamps and is_settled and sorted(_stamps(folder)) == stamps:
            memo.note(token, answer)
            memo.save(create=True)
    return answer


def _stamps(folder: str) -> Iterator[tuple[str, int, int, int, int]]:
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_file():
                status = entry.stat()
                yield entry.path, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
            elif entry.is_dir() and entry.name not in _FOLDERS_WITHOUT_CODE:
                yield from _stamps(entry.path)
