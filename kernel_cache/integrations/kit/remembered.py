"""Remembering on this host what is worked out from many files at each start."""

import os
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress

from xxhash import xxh3_128_hexdigest

from kernel_cache.compiler.hashes import COARSEST_TICK_NS, FileHashes
from kernel_cache.store.clock import Clock
from kernel_cache.store.local.directory import Directory
from kernel_cache.store.tiers import Tiers

# A file's path, and its inode, size, time of modification and time of change.
Stamp = tuple[str, int, int, int, int]


def remembered(tiers: Tiers, name: str, look: Callable[[], Collection[Stamp]], work_out: Callable[[], str]) -> str:
    """Return what `work_out` last gave, if `look` finds each file to be the very same, and else call it."""
    if not tiers.is_writable:
        return work_out()
    memo = FileHashes(Directory.of(tiers.settings, tiers.clock), tiers.clock)
    stamps = look()
    token = f"{name} {xxh3_128_hexdigest(ascii(stamps).encode())}"
    answer = memo.noted(token)
    if answer is None:
        is_settled = have_settled(stamps, tiers.clock)
        answer = work_out()
        if is_settled and look() == stamps:
            memo.note(token, answer)
            memo.save(create=True)
    return answer


def have_settled(stamps: Collection[Stamp], clock: Clock) -> bool:
    """Whether there are files, and none is so new that it could change again and keep its stamp."""
    settled_ns = clock.time() * 1e9 - COARSEST_TICK_NS
    return bool(stamps) and all(stamp[-1] < settled_ns for stamp in stamps)


def stamp_of(path: str, status: os.stat_result) -> Stamp:
    return path, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def stamps_of_code(folder: str, left_out: Collection[str] = ()) -> list[Stamp]:
    return sorted(stamps_under(folder, left_out=("__pycache__", "include", "share", *left_out)))


def stamps_under(folder: str, left_out: Collection[str] = (), above: frozenset[str] = frozenset()) -> Iterator[Stamp]:
    """Yield the stamps of the files under a folder. Links are followed, but not in a circle."""
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_file():
                yield stamp_of(entry.path, entry.stat())
            elif entry.is_dir() and entry.name not in left_out:
                target = {os.path.realpath(entry.path)} if entry.is_symlink() else set()
                if above.isdisjoint(target):
                    yield from stamps_under(entry.path, left_out, above | target)
