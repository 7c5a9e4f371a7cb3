"""The entries in a directory with their sizes and ages, and deleting one that is still as it was found."""

import os
from collections import Counter
from contextlib import suppress
from typing import NamedTuple

from kernel_cache.errors import DamagedError, NewerFormatError, NotAKernelError
from kernel_cache.pack.files import MAX_JSON_BYTES, read_file
from kernel_cache.pack.fresh import refresh, refresh_folder_of
from kernel_cache.pack.names import RECORD_SUFFIX
from kernel_cache.store.formats.deps import entry_name, parse_record
from kernel_cache.store.local.directory import Directory
from kernel_cache.store.local.entry_files import Author, entry_files, measure, size_on_disk
from kernel_cache.store.local.locks import EntryLock
from kernel_cache.store.sharing import CountedOnce
from kernel_cache.store.trees.listing import Listing, list_tree

# No file is marked as used later than this after a scan has read the clock, unless a clock is wrong.
_FUTURE_SECONDS = 30


class Item(NamedTuple):
    """An entry or a dependency record as a scan found it. `inode` and `mtime_ns` show whether it has changed since."""

    name: str
    author: Author
    size: int
    used_ns: int
    inode: int
    mtime_ns: int
    is_record: bool = False
    # A binary that has other names too. It is not part of `size` until `survey` has chosen whose it is.
    shared_size: int = 0
    shared_inode: int = 0


def list_cache(directory: Directory) -> Listing:
    """List the directory, without the layers and other caches inside it."""
    return list_tree(directory.root, directory.is_another_cache)


def survey(directory: Directory, listing: Listing, now: float) -> list[Item]:
    """Return every listed entry that can be read, least recently used first. No binary is read."""
    # A record's bytes count as those of its newest entry.
    record_sizes: Counter[str] = Counter()
    for record in listing.records:
        with suppress(OSError):
            for name in (_live_entries(directory, record) or [])[:1]:
                record_sizes[name] += size_on_disk([directory.base(record)])
    items = filter(None, (inspect_entry(directory, name, now) for name in listing.names))
    # A shared binary counts as its most recently used entry's, since it stays until that one goes.
    binaries, sized = CountedOnce(), []
    for item in reversed(sorted(items, key=lambda item: item.used_ns)):  # noqa: C413 (ties keep their order this way)
        size = item.size + record_sizes[item.name] + binaries.size(item.shared_inode, item.shared_size)
        sized.append(item._replace(size=size))
    return sized[::-1]


def inspect_entry(directory: Directory, name: str, now: float) -> Item | None:
    base = directory.base(name)
    try:
        files = entry_files(base)  # first, since opening the JSON brings its times up to date on NFS
        status = os.lstat(base + ".json")
        own, shared, shared_inode = measure(files.paths)
    except (OSError, NotAKernelError):
        return None
    size, used_ns = status.st_size + own, _last_use_ns(status, now)
    return Item(name, files.author, size, used_ns, status.st_ino, status.st_mtime_ns, False, shared, shared_inode)


def inspect_record(directory: Directory, record: str, now: float) -> Item | None:
    """A record was last used when the newest of its entries was. One that leads to none is deleted here."""
    with suppress(OSError):
        if names := _live_entries(directory, record):
            used_ns = max(_last_use_ns(os.lstat(directory.base(name) + ".json"), now) for name in names)
            return Item(record, Author.KCACHE, size_on_disk([directory.base(record)]), used_ns, 0, 0, is_record=True)
        remove_if_dead(directory, record)
    return None


def _last_use_ns(status: os.stat_result, now: float) -> int:
    """An entry that is dated in the future would outlast all that are in use, so that date is not believed."""
    used_ns = min(status.st_mtime_ns, status.st_ctime_ns)  # no program can choose the second
    return used_ns if 0 < used_ns <= (now + _FUTURE_SECONDS) * 1e9 else 0


def remove_if_dead(directory: Directory, record: str) -> bool:
    """Delete a dependency record if it leads to no entry."""
    if _live_entries(directory, record) == []:
        with suppress(OSError), EntryLock(directory, record.removesuffix(RECORD_SUFFIX)) as lock:
            if lock.try_acquire():
                refresh_folder_of(directory.base(record))
                if _live_entries(directory, record) == []:
                    os.unlink(directory.base(record))
                    return True
    return False


def _live_entries(directory: Directory, record: str) -> list[str] | None:
    """Return the entries that a record leads to. None if it cannot be read or needs a later kcache."""
    try:
        results = parse_record(read_file(directory.base(record), MAX_JSON_BYTES), record).results
    except (OSError, NewerFormatError):
        return None
    except DamagedError:
        return []
    names = (entry_name(record, str(result.digest)) for result in results)
    return [name for name in names if os.path.lexists(directory.base(name) + ".json")]


def remove_if_unchanged(directory: Directory, item: Item) -> bool:
    """Delete an entry unless it is being built, or was used or replaced since the inventory."""
    with EntryLock(directory, item.name) as lock:
        if not lock.try_acquire():
            return False
        try:
            refresh(path := directory.base(item.name) + ".json")  # another host may have marked it
            status = os.lstat(path)
            if (status.st_ino, status.st_mtime_ns) != (item.inode, item.mtime_ns):
                return False
            directory.remove(item.name)
        except FileNotFoundError:
            return False
        return True
