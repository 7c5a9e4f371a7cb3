"""Deleting entries on request: by size, count, age or damage."""

import os
import time
from contextlib import suppress
from dataclasses import dataclass, field
from math import inf

from kernel_cache.errors import DamagedError, KernelCacheError, describe
from kernel_cache.pack.reader import read_pack
from kernel_cache.pack.request import has_our_info
from kernel_cache.store.counters import Counters
from kernel_cache.store.directory import Directory, delete_files
from kernel_cache.store.entry_files import Author, guess_entry_files, size_on_disk
from kernel_cache.store.inventory import Item, remove_dead_records, remove_if_unchanged, take_inventory, trim
from kernel_cache.store.locks import EntryLock, try_lock
from kernel_cache.store.scan import list_tree
from kernel_cache.store.sweep import sweep


@dataclass(frozen=True, slots=True)
class PruneRules:
    max_size: float = inf
    max_entries: float = inf
    max_age: float = inf
    damaged: bool = False
    force: bool = False
    dry_run: bool = False


@dataclass(slots=True)
class Pruned:
    """What went, or in a dry run would go. `foreign` counts what only `force` would have removed."""

    removed: list[str] = field(default_factory=list)
    bytes: int = 0
    foreign: int = 0
    problems: dict[str, str] = field(default_factory=dict)


def prune(directory: Directory, counters: Counters, rules: PruneRules) -> Pruned:
    had_state = os.path.isdir(os.path.dirname(directory.lock_folder))
    if not rules.dry_run:
        counters.flush_quietly()  # this process's own hits count as use
        sweep(directory, grace=0)
    result = _Pruning(directory, counters, rules).run()
    if not rules.dry_run:
        remove_dead_records(directory)
        if directory.is_ours():
            _remove_empty_folders(directory, result.removed)
        # What went may never have been counted, so have the next insert count again.
        if result.removed and "counted_at" in counters.totals():
            with suppress(OSError):
                counters.flush({"counted_at": 0})
        if not had_state:
            directory.tidy()
    return result


class _Pruning:
    def __init__(self, directory: Directory, counters: Counters, rules: PruneRules) -> None:
        self._directory = directory
        self._counters = counters
        self._rules = rules
        self._result = Pruned()
        self._now = time.time()
        self._listing = list_tree(directory.root, directory.is_another_cache)
        self._damaged: dict[str, bool] = {}

    def run(self) -> Pruned:
        rules = self._rules
        if os.path.lexists(self._directory.root):
            self._result.problems |= {each.name: str(each.reason) for each in self._listing.unlisted}
        items = [item for item in take_inventory(self._directory) if item.author is not Author.NEWER]
        # In a directory that kcache created, a JSON too damaged to tell is a torn entry of its own.
        ours = {Author.KCACHE, Author.UNKNOWN} if self._directory.is_ours() else {Author.KCACHE}
        allowed = [item for item in items if rules.force or item.author in ours]
        kept = [item for item in allowed if not (self._is_due(item) and self._remove(item))]
        list(trim(kept, rules.max_size, rules.max_entries, self._remove))
        if not rules.force:
            gone = set(self._result.removed)
            self._result.foreign = sum(item.author not in ours for item in self._due_among(items, gone))
        if rules.damaged or rules.max_entries == 0:
            self._remove_headless()
        return self._result

    def _due_among(self, items: list[Item], gone: set[str]) -> list[Item]:
        rest = {item.name: item for item in items if item.name not in gone}
        due = [rest.pop(name) for name, item in list(rest.items()) if self._is_due(item)]
        return due + list(trim(rest.values(), self._rules.max_size, self._rules.max_entries, lambda _: True))

    def _is_due(self, item: Item) -> bool:
        return self._is_old(item) or (self._rules.damaged and self._is_damaged(item))

    def _is_old(self, item: Item) -> bool:
        return self._now - item.used_ns / 1e9 > self._rules.max_age

    def _is_damaged(self, item: Item) -> bool:
        if item.name not in self._damaged:
            try:
                read_pack(self._directory.base(item.name) + ".json").json_info  # noqa: B018
            except (OSError, KernelCacheError) as error:
                self._damaged[item.name] = isinstance(error, DamagedError)  # what cannot be read may be good
        return self._damaged.setdefault(item.name, False)

    def _remove(self, item: Item) -> bool:
        if not self._rules.dry_run:
            try:
                if not remove_if_unchanged(self._directory, item):
                    return False
            except OSError as error:
                self._result.problems[item.name] = describe(error, item.name)
                return False
        self._result.removed.append(item.name)
        self._result.bytes += item.size
        return True

    def _remove_headless(self) -> None:
        """The files of a keyed entry whose JSON was deleted. Its `.info` shows that they are ours."""
        for stray in self._listing.strays:
            name = stray.removesuffix(".info")
            base = self._directory.base(name)
            if name == stray or not has_our_info(base):
                continue
            paths = guess_entry_files(base, base + ".json").paths
            with suppress(OSError), EntryLock.of(self._directory, name) as lock:
                size = size_on_disk(paths)
                if not self._rules.dry_run:
                    if not try_lock(lock) or os.path.lexists(base + ".json"):
                        continue
                    delete_files(base, paths)
                self._result.removed.append(name)
                self._result.bytes += size


def _remove_empty_folders(directory: Directory, names: list[str]) -> None:
    for folder in sorted({os.path.dirname(name) for name in names}, reverse=True):
        with suppress(OSError):
            while folder:
                os.rmdir(directory.base(folder))
                folder = os.path.dirname(folder)
