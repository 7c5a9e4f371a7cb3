"""One round of eviction, which can stop after any step and go on in another process.

  1. Scan: count every entry, and queue the least recently used.
  2. Delete from the queue, passing over what has been used since, until the rest fit.

A small cache is through both in one go. Otherwise the round is saved as `.kcache/eviction`: a checksum, a line of
JSON, and the queue. Two processes that no lock kept apart repeat each other's steps, which does no harm.
"""

import json
import os
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Self

from xxhash import xxh3_64_hexdigest

from kernel_cache.errors import DamagedError
from kernel_cache.pack.files import read_file
from kernel_cache.store.local.directory import Directory
from kernel_cache.store.local.entry_files import Author
from kernel_cache.store.local.inventory import Item, inspect_entry, inspect_record
from kernel_cache.store.local.walk import Walk
from kernel_cache.store.state_folder import STATE_FOLDER

_PATH = f"{STATE_FOLDER}/eviction"
_MAX_BYTES = 64 << 20
# This bounds what saving a round costs. A cache of over five times as many entries is scanned more often.
_LONGEST_QUEUE = 25_000


@dataclass(slots=True)
class EvictionRound:
    """`size` and `count` are what the scan has found, less what has been deleted since."""

    # The shared counters when the round began. `counted_at` follows this round's own updates.
    counted_at: int
    added: tuple[int, int]
    was_over_limit: bool
    size: int = 0
    count: int = 0
    is_scanned: bool = False
    walk: Walk = field(default_factory=Walk)
    # By inode, how many of the counted entries have each binary that has several names.
    sharers: dict[str, int] = field(default_factory=dict)
    # Each row starts with its time of last use in a fixed width, so rows are sorted and saved without being parsed.
    queue: list[bytes] = field(default_factory=list)

    def scan_one(self, directory: Directory, now: float) -> None:
        file = self.walk.next_file(directory)
        if file is None:
            self.is_scanned = True
            self._sort()
            return
        name = file.removesuffix(".json")
        item = inspect_record(directory, file, now) if name == file else inspect_entry(directory, name, now)
        if item is not None and item.author is Author.KCACHE:
            self._count(item, 1)
            numbers = (item.size, item.inode, item.mtime_ns, item.shared_size, item.shared_inode)
            row = b"%020d %d %d %d %d %d %d %s" % (item.used_ns, item.is_record, *numbers, os.fsencode(item.name))
            self.queue.append(row)

    def note_deleted(self, item: Item) -> None:
        self._count(item, -1)

    def oldest(self) -> Item:
        *numbers, name = self.queue[-1].split(b" ", 7)
        used_ns, is_record, size, inode, mtime_ns, *shared = map(int, numbers)
        return Item(os.fsdecode(name), Author.KCACHE, size, used_ns, inode, mtime_ns, bool(is_record), *shared)

    def save(self, directory: Directory) -> None:
        self._sort()
        walk = [self.walk.folders, self.walk.offset, self.walk.files]
        state = [self.counted_at, self.added, self.was_over_limit, self.size, self.count, self.is_scanned, walk]
        text = b"\0".join([json.dumps([*state, self.sharers]).encode(), *self.queue])
        self.discard(directory)  # ext4 waits for the disk when a file is renamed over another
        directory.write_file(_PATH, xxh3_64_hexdigest(text).encode() + text)

    @classmethod
    def load(cls, directory: Directory) -> Self | None:
        with suppress(OSError, DamagedError, ValueError, TypeError):
            raw = read_file(directory.base(_PATH), _MAX_BYTES)
            if raw[:16] == xxh3_64_hexdigest(raw[16:]).encode():
                state, *queue = raw[16:].split(b"\0")
                counted_at, added, was_over, size, count, is_scanned, walk, sharers = json.loads(state)
                return cls(counted_at, tuple(added), was_over, size, count, is_scanned, Walk(*walk), sharers, queue)
        return None

    @staticmethod
    def discard(directory: Directory) -> None:
        with suppress(OSError):
            os.unlink(directory.base(_PATH))

    def _count(self, item: Item, change: int) -> None:
        """Add an item, or with -1 take it away. A shared binary comes with its first entry, and goes with its last."""
        self.size += change * item.size
        if not item.is_record:
            self.count += change
        if item.shared_size:
            before = self.sharers.get(str(item.shared_inode), 0)
            self.sharers[str(item.shared_inode)] = before + change
            if 0 in (before, before + change):
                self.size += change * item.shared_size

    def _sort(self) -> None:
        self.queue.sort(reverse=True)
        del self.queue[:-_LONGEST_QUEUE]
