"""The entries in a directory with their sizes and ages, and deleting the least recently used."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from kernel_cache.errors import NotAKernelError
from kernel_cache.store.directory import Directory
from kernel_cache.store.entry_files import Author, entry_files, size_on_disk
from kernel_cache.store.locks import EntryLock, try_lock
from kernel_cache.store.records import RECORD_SUFFIX, entries_of, is_record
from kernel_cache.store.scan import list_tree


class Item(NamedTuple):
    name: str
    author: Author
    size: int
    used_ns: int
    inode: int


def take_inventory(directory: Directory) -> list[Item]:
    """Every entry that can be read, least recently used first. No binary is read."""
    listing = list_tree(directory.root, directory.is_another_cache)
    # A record's bytes count as those of its newest entry.
    record_sizes: dict[str, int] = {}
    for record in listing.records:
        with suppress(OSError):
            for name in (_live_entries(directory, record) or [])[:1]:
                record_sizes[name] = record_sizes.get(name, 0) + size_on_disk([directory.base(record)])
    items = []
    for name in listing.names:
        base = directory.base(name)
        try:
            status = os.lstat(base + ".json")
            files = entry_files(base)
            size = status.st_size + size_on_disk(files.paths) + record_sizes.get(name, 0)
        except (OSError, NotAKernelError):
            continue
        items.append(Item(name, files.author, size, status.st_mtime_ns, status.st_ino))
    items.sort(key=lambda item: item.used_ns)
    return items


def remove_dead_records(directory: Directory) -> None:
    """Delete the dependency records that lead to no entry."""
    with suppress(OSError):
        for record in filter(is_record, os.listdir(directory.root)):
            if _live_entries(directory, record) == []:
                with suppress(OSError), EntryLock.of(directory, record.removesuffix(RECORD_SUFFIX)) as lock:
                    if try_lock(lock) and _live_entries(directory, record) == []:
                        os.unlink(directory.base(record))


def _live_entries(directory: Directory, record: str) -> list[str] | None:
    stems = entries_of(directory.base(record))
    names = [os.path.join(os.path.dirname(record), stem) for stem in stems or ()]
    return None if stems is None else [name for name in names if os.path.lexists(directory.base(name) + ".json")]


def remove_if_unchanged(directory: Directory, item: Item) -> bool:
    """Delete an entry unless it is being built, or was used or replaced since the inventory."""
    with EntryLock.of(directory, item.name) as lock:
        if not try_lock(lock):
            return False
        try:
            status = os.lstat(directory.base(item.name) + ".json")
            if (status.st_ino, status.st_mtime_ns) != (item.inode, item.used_ns):
                return False
            directory.remove(item.name)
        except FileNotFoundError:
            return False
        return True


def trim(items: Iterable[Item], max_size: float, max_entries: float, remove: Callable[[Item], bool]) -> Iterator[Item]:
    """Offer `items` to `remove` in order until the rest fit, yielding those that it took."""
    items = list(items)
    size, count = sum(item.size for item in items), len(items)
    for item in items:
        if size <= max_size and count <= max_entries:
            return
        if remove(item):
            size -= item.size
            count -= 1
            yield item
