"""Remembering on this host what a runtime works out from its own files at each start."""

import os
from collections.abc import Callable, Iterator

from xxhash import xxh3_128_hexdigest

from kernel_cache.compiler.hashes import COARSEST_TICK_NS, FileHashes
from kernel_cache.store.local.directory import Directory
from kernel_cache.store.tiers import Tiers

_FOLDERS_WITHOUT_CODE = ("__pycache__", "include", "share")


def remembered(tiers: Tiers, name: str, folder: str, work_out: Callable[[], str]) -> str:
    """Return what `work_out` last gave, if each file in the folder is the very same, and else call it."""
    if not tiers.is_writable:
        return work_out()
    directory = Directory.of(tiers.settings, tiers.clock)
    memo, stamps = FileHashes(directory, tiers.clock), sorted(_stamps(folder))
    token = f"{name} {xxh3_128_hexdigest(repr(stamps).encode(errors='backslashreplace'))}"
    if (answer := memo.noted(token)) is None:
        began_ns = tiers.clock.time() * 1e9
        answer = work_out()
        is_settled = all(began_ns - stamp[-1] > COARSEST_TICK_NS for stamp in stamps)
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
