"""Copying entries into the directory or out of it."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from kernel_cache.closing import Closing
from kernel_cache.errors import KernelCacheError, NotAKernelError, describe, printable
from kernel_cache.pack.names import check_new_name
from kernel_cache.pack.pack import KernelPack
from kernel_cache.store.catalog.catalog import TreeCatalog
from kernel_cache.store.catalog.choice import Choice
from kernel_cache.store.formats.bundle_writer import write_bundle
from kernel_cache.store.formats.deps import Record, entry_name, record_label
from kernel_cache.store.formats.kpack import NamedFiles, check_info, portable_files
from kernel_cache.store.key import label_of
from kernel_cache.store.put import NameTakenError, Put, key_of
from kernel_cache.store.tiers import Tiers
from kernel_cache.store.trees.compare import pack_differences
from kernel_cache.store.trees.listing import Listing
from kernel_cache.store.trees.scan import files_of
from kernel_cache.store.trees.tree import Tree

# Wraps the entries as they are done, given how many there are.
Progress = Callable[[Iterable[Any], int], Iterable[Any]]


@dataclass(slots=True)
class Transfer:
    """What became of the entries. `evicted` counts what the cache's limits cost meanwhile."""

    copied: int = 0
    present: int = 0
    skipped: int = 0
    bytes: int = 0
    evicted: int = 0
    problems: dict[str, str] = field(default_factory=dict)
    would_copy: list[str] = field(default_factory=list)  # the names, after a dry run
    left_out: list[str] = field(default_factory=list)  # the directory's files that belong to no kernel
    unknown_operator: str | None = None  # says so, with the nearest names, if the filter `op` named one

    def fail(self, name: str, reason: str) -> None:
        """Note a problem. Where several sources have one under the same name, each gets a line."""
        self.problems[name] = f"{self.problems[name]}\n{reason}" if name in self.problems else reason

    def count(self, name: str, size: int, *, dry_run: bool = False) -> None:
        self.copied += 1
        self.bytes += size
        if dry_run:
            self.would_copy.append(name)


def shown(items: Iterable[Any], count: int, progress: Progress | None) -> Iterable[Any]:
    return items if progress is None else progress(items, count)


class Exporter:
    """Reads the entries of the cache's directory that are to travel. That does not mark them as used."""

    def __init__(self, tiers: Tiers, choice: Choice) -> None:
        self._settings = tiers.settings
        self._tree = Tree(self._settings.require_directory())
        tiers.flush()  # this process's own hits count as use
        self._listing = listing = self._tree.listing().whole()
        self._files_of: dict[str, tuple[str, ...]] = {}
        ((self.names, problems),) = choice.among([TreeCatalog(self._tree, listing)])
        self.result = Transfer(problems=listing.unlisted | problems, unknown_operator=choice.unknown_operator())
        self._records = sorted(listing.records)

    def files(self, name: str, *, is_timed: bool) -> NamedFiles | None:
        """Return None if the entry cannot go. Nothing is signed that this host would not run."""
        try:
            pack = self._tree.pack(name)
            self._files_of[name] = files_of(name, pack.json_info)
            if (trust := self._settings.trusted_keys) is not None:
                trust.check(name, pack)
            return portable_files(check_new_name(name), pack, self._settings.signing_key, is_timed=is_timed)
        except NotAKernelError:
            self.result.skipped += 1
            self._files_of[name] = ()
        except (OSError, KernelCacheError) as error:
            if self._tree.exists(f"{self._tree.prefix}{name}.json"):  # else it was evicted meanwhile
                self.result.problems[name] = describe(error, name)
        return None

    def note_left_out(self) -> None:
        """Once the entries have been read, put the files that belong to none in the result."""
        other_json = [name + ".json" for name, files in self._files_of.items() if not files]
        self.result.left_out = sorted(other_json + self._listing.litter(self._files_of))

    def records(self, names: Collection[str]) -> Iterator[Record]:
        """Yield each dependency record that leads to some of `names`, with only those results."""
        labels = set(map(label_of, names))
        for name in (each for each in self._records if record_label(each) in labels):
            record = self._tree.read_record(name).well_formed()
            if wanted := [result for result in record.results if entry_name(name, result.digest) in names]:
                yield record._replace(results=wanted)

    def write_bundle(self, path: str, compress: bool, progress: Progress | None) -> Transfer:
        result, written = self.result, set()
        with write_bundle(path, compress) as bundle:
            for name in shown(self.names, len(self.names), progress):
                # Without build times, and with results in a fixed order, the same kernels give the same bundle.
                if files := self.files(name, is_timed=False):
                    bundle.add_entry(files)
                    written.add(name)
                    result.bytes += sum(len(data) for _, data in files)
            if not written:
                cause = next(iter(result.problems.values()), result.unknown_operator or "no entry is chosen")
                raise KernelCacheError(f"{path}: is not written, as there is nothing to export: {cause}")
            for record in self.records(written):
                record.results.sort(key=lambda each: (each.digest, list(each.groups)))
                bundle.add_file(record.name, record.text())
        result.copied = len(written)
        self.note_left_out()
        return result


class Importer(Closing):
    """Stores entries in the cache's directory, within a `with` block. A failure goes in `result` as a problem."""

    def __init__(self, tiers: Tiers, replace: bool, *, dry_run: bool = False) -> None:
        if not dry_run:
            tiers.require_writable()
        self.dry_run = dry_run
        self._tiers = tiers
        self._replace = replace
        self._tree = Tree(tiers.settings.require_directory())
        self._newest = ""
        self._sources: dict[str, str | None] = {}  # by name, the path of the first copy that was taken
        self._earlier_evictions = tiers.counters.own("evictions")
        self.result = Transfer()

    def close(self) -> None:
        if self._newest:
            self._tiers.local.enforce_limits(self._newest, to_the_end=True)
        self.result.evicted = self._tiers.counters.own("evictions") - self._earlier_evictions

    def add(self, name: str, read: Callable[[], KernelPack], *, may_be_other_json: bool = False) -> None:
        result = self.result
        try:
            pack = read()
            if pack.source.is_from_elsewhere:
                check_info(pack)
            if (trust := self._tiers.settings.trusted_keys) is not None:
                trust.check(name, pack)
            stored = self._tiers.put(Put(check_new_name(name), None, pack, self._replace))
        except (OSError, KernelCacheError) as error:
            if isinstance(error, NameTakenError):
                result.fail(name, self._describe_conflict(name, pack, error))
            elif isinstance(error, NotAKernelError) and may_be_other_json:
                result.skipped += 1
            else:
                result.fail(name, describe(error, name))
            return
        self._sources.setdefault(name, pack.path)
        if not stored.written:
            result.present += 1
            return
        result.count(name, pack.total_size)
        self._newest = name
        self._tiers.evict(name, may_wait=True)

    def pretend_to_add(self, name: str, size: int) -> None:
        """Count an entry for a dry run. It is not read, so one under a plain name that is taken counts as present."""
        if not self._replace and label_of(name) == name and os.path.lexists(f"{self._tree.prefix}{name}.json"):
            self.result.present += 1
        else:
            self.result.count(name, size, dry_run=True)

    def add_record(self, record: Record) -> None:
        """Store a dependency record. Add the entries that it leads to first, or their results are dropped."""
        self._tiers.local.add_results(record.well_formed())

    def add_tree(self, tree: Tree, names: Iterable[str] | None, progress: Progress | None) -> Listing:
        """Copy entries of a directory or a ZIP file, with their relative paths, and then their records."""
        listing = tree.listing().whole()
        for folder, reason in listing.unlisted.items():
            self.result.fail(folder, reason)
        (chosen,) = Choice(names, self._tiers.clock.time()).named_in([TreeCatalog(tree, listing)])
        for name in shown(chosen, len(chosen), progress):
            self.add(name, partial(tree.pack, name), may_be_other_json=True)
        for name in listing.records:
            self.add_record(tree.read_record(name))
        return listing

    def has_keyed(self, name: str) -> bool:
        """Whether a good entry of this key is here, so that another copy need not be fetched."""
        if self._replace or not os.access(f"{self._tree.prefix}{name}.json", os.F_OK):
            return False
        with suppress(OSError, KernelCacheError):
            pack = self._tree.pack(name)
            return key_of(name, pack) is not None and self._tiers.lookup.is_usable(name, pack)
        return False

    def _describe_conflict(self, name: str, pack: KernelPack, error: NameTakenError) -> str:
        """Name both kernels by where they came from, if the one in the way was also among the sources."""
        hint = "; --replace replaces it" if error.replaceable else ""
        if error.occupant is None:
            return printable(f"{pack.path}: is not copied: {error}{hint}")
        differences = "; ".join(each.reason for each in pack_differences(pack, error.occupant))
        other = self._sources.get(name) or error.occupant.path
        return printable(f"{pack.path}: conflicts with {other}, which is kept: {differences}{hint}")
