"""Deleting entries on request: by size, count, age or damage.

A file that belongs to no kernel stays, except that in a directory which kcache created, `force` also takes a binary
that has had no JSON for a minute.
"""

import os
import shutil
from collections.abc import Callable, Collection, Container, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from glob import escape, glob
from math import inf
from operator import attrgetter
from typing import Self, TypeVar

from kernel_cache.errors import DamagedError, KernelCacheError, blaming, describe
from kernel_cache.forks import cached_property
from kernel_cache.pack.fresh import is_surely_there
from kernel_cache.pack.info import has_our_info
from kernel_cache.pack.names import BINARY_SUFFIXES
from kernel_cache.pack.pack import read_pack
from kernel_cache.pack.read import binary_names, read_checked
from kernel_cache.store.counters import Counters
from kernel_cache.store.local.directory import SET_ASIDE_PREFIX, Directory, delete_files
from kernel_cache.store.local.entry_files import Author, guess_entry_files, size_on_disk
from kernel_cache.store.local.inventory import Item, list_cache, remove_if_dead, remove_if_unchanged, survey
from kernel_cache.store.local.leftovers import GRACE_SECONDS, sweep
from kernel_cache.store.local.locks import EntryLock
from kernel_cache.store.state_folder import RECEIPTS_FOLDER
from kernel_cache.store.trees.listing import Listing
from kernel_cache.units import parse_age, parse_bound, parse_count, parse_size_to_keep

_Entry = TypeVar("_Entry")


@dataclass(slots=True)
class PruneRules:
    """What `prune` deletes. An infinite bound is no rule. With `among`, only those entries count and go."""

    max_size: float = inf
    max_entries: float = inf
    max_age: float = inf
    damaged: bool = False
    force: bool = False
    dry_run: bool = False
    among: Container[str] | None = None

    @classmethod
    def parse(
        cls,
        max_size: object,
        max_entries: object,
        max_age: object,
        damaged: bool,
        force: bool,
        dry_run: bool,
        among: Iterable[str] | None,
    ) -> Self:
        with blaming("max_size"):
            size = parse_bound(max_size, parse_size_to_keep)
        with blaming("max_entries"):
            entries = parse_bound(max_entries, parse_count)
        with blaming("max_age"):
            age = parse_bound(max_age, parse_age)
        names = None if among is None else {among} if isinstance(among, str) else set(among)
        return cls(size, entries, age, damaged, force, dry_run, names)

    def covers(self, name: str) -> bool:
        return self.among is None or name in self.among

    def trim(
        self,
        entries: Collection[_Entry],
        size_of: Callable[[_Entry], int],
        remove: Callable[[_Entry], bool] = lambda _entry: True,
    ) -> list[_Entry]:
        """Offer the entries to `remove` in order until the rest fit, and return those that it took."""
        size, count, taken = sum(map(size_of, entries)), len(entries), []
        for entry in entries:
            if size <= self.max_size and count <= self.max_entries:
                break
            if remove(entry):
                size, count = size - size_of(entry), count - 1
                taken.append(entry)
        return taken


@dataclass(slots=True)
class Pruned:
    """What went, or in a dry run would go. `foreign` counts what only `force` would have removed."""

    removed: list[str] = field(default_factory=list)
    bytes: int = 0
    foreign: int = 0
    problems: dict[str, str] = field(default_factory=dict)


def prune(directory: Directory, counters: Counters, rules: PruneRules) -> Pruned:
    had_state = os.path.isdir(os.path.dirname(directory.lock_folder))
    own_hits = counters.unmarked_uses()
    if not rules.dry_run:
        counters.flush_quietly()
        sweep(directory, grace=0)
        for folder in glob(f"{escape(directory.root)}/{SET_ASIDE_PREFIX}*"):
            shutil.rmtree(folder, ignore_errors=True)
    listing = list_cache(directory)
    result = _Pruning(directory, listing, own_hits, rules).run()
    if not rules.dry_run:
        for record in listing.records:
            remove_if_dead(directory, record)
        if result.removed:  # those of the other entries come back with their next hit
            shutil.rmtree(directory.base(RECEIPTS_FOLDER), ignore_errors=True)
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
    """One pass over a directory. This process's own hits count as the latest uses, though a dry run marks none."""

    def __init__(self, directory: Directory, listing: Listing, own_hits: list[str], rules: PruneRules) -> None:
        self._directory = directory
        self._listing = listing
        names = (path.removeprefix(directory.base("")).removesuffix(".json") for path in own_hits)
        self._own_hits = {name: order for order, name in enumerate(names, 1)}
        self._rules = rules
        self._result = Pruned()
        self._now = directory.now()
        self._damaged: dict[str, bool] = {}

    def run(self) -> Pruned:
        rules = self._rules
        if os.path.lexists(self._directory.root):
            self._result.problems |= self._listing.unlisted
        covered = self._listing._replace(names=list(filter(rules.covers, self._listing.names)))
        items = [item for item in survey(self._directory, covered, self._now) if item.author is not Author.NEWER]
        items.sort(key=lambda item: self._own_hits.get(item.name, 0))
        # In a directory that kcache created, a JSON too damaged to tell is a torn entry of its own.
        ours = {Author.KCACHE, Author.UNKNOWN} if self._directory.is_ours() else {Author.KCACHE}
        allowed = [item for item in items if rules.force or item.author in ours]
        kept = [item for item in allowed if not (self._is_due(item) and self._remove(item))]
        rules.trim(kept, attrgetter("size"), self._remove)
        if not rules.force:
            gone = set(self._result.removed)
            self._result.foreign = sum(item.author not in ours for item in self._due_among(items, gone))
        if rules.among is None and (rules.damaged or rules.max_entries == 0):
            self._remove_headless()
        return self._result

    def _due_among(self, items: list[Item], gone: set[str]) -> list[Item]:
        rest = {item.name: item for item in items if item.name not in gone}
        due = [rest.pop(name) for name, item in list(rest.items()) if self._is_due(item)]
        return due + self._rules.trim(rest.values(), attrgetter("size"))

    def _is_due(self, item: Item) -> bool:
        return self._is_old(item) or (self._rules.damaged and self._is_damaged(item))

    def _is_old(self, item: Item) -> bool:
        age = 0 if item.name in self._own_hits else self._now - item.used_ns / 1e9
        return age >= self._rules.max_age

    def _is_damaged(self, item: Item) -> bool:
        if item.name not in self._damaged:
            try:
                read_pack(self._directory.base(item.name) + ".json").json_info  # noqa: B018 (parsing it is the check)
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
        """Delete the files of each entry whose JSON was deleted."""
        for name in dict.fromkeys(os.path.splitext(stray)[0] for stray in filter(self._is_ours, self._listing.strays)):
            base = self._directory.base(name)
            paths = guess_entry_files(base, base + ".json").paths
            with suppress(OSError), EntryLock(self._directory, name) as lock:
                size = size_on_disk(paths)
                if not self._rules.dry_run:
                    if not lock.try_acquire() or is_surely_there(base + ".json"):
                        continue
                    delete_files(base, paths)
                self._result.removed.append(name)
                self._result.bytes += size

    def _is_ours(self, stray: str) -> bool:
        """A keyed entry's `.info` shows that. A lone binary takes `force`, in a directory that kcache created."""
        base, suffix = os.path.splitext(path := self._directory.base(stray))
        if suffix == ".info":
            return has_our_info(base)
        if suffix in BINARY_SUFFIXES and self._rules.force and self._directory.is_ours():
            with suppress(OSError):  # a compiler may be about to write the JSON of a new one
                return self._now - os.lstat(path).st_mtime > GRACE_SECONDS and stray not in self._binaries_in_use
        return False

    @cached_property
    def _binaries_in_use(self) -> set[str]:
        """A foreign JSON may name a binary with another stem than its own."""
        used = set()
        for name in self._listing.names:
            with suppress(OSError, KernelCacheError):
                folder, stem = os.path.split(name)
                info = read_checked(self._directory.base(name) + ".json")[2]
                used |= {os.path.join(folder, file) for file in binary_names(stem, info)}
        return used


def _remove_empty_folders(directory: Directory, names: list[str]) -> None:
    for folder in sorted({os.path.dirname(name) for name in names}, reverse=True):
        with suppress(OSError):
            while folder:
                os.rmdir(directory.base(folder))
                folder = os.path.dirname(folder)
