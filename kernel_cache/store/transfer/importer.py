"""Storing entries from elsewhere in the directory."""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial

from kernel_cache.closing import Closing
from kernel_cache.errors import KernelCacheError, NotAKernelError, describe, printable
from kernel_cache.pack.names import check_new_name
from kernel_cache.pack.pack import KernelPack
from kernel_cache.store.catalog.catalog import TreeCatalog
from kernel_cache.store.catalog.choice import Choice
from kernel_cache.store.formats.deps import Record
from kernel_cache.store.formats.portable import check_info
from kernel_cache.store.key import label_of
from kernel_cache.store.local.binary_hints import read_binary
from kernel_cache.store.put import NameTakenError, Put, key_of
from kernel_cache.store.sharing import CountedOnce
from kernel_cache.store.tiers import Tiers
from kernel_cache.store.transfer.result import Progress, Transfer, shown
from kernel_cache.store.trees.compare import pack_differences
from kernel_cache.store.trees.listing import Listing
from kernel_cache.store.trees.tree import Tree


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
        self._once = CountedOnce()
        self.find_binary = partial(read_binary, tiers.settings.directory)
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
        result.count(name, self._once.size_of_entry(pack.total_size, pack.sha256, len(pack.binary)))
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
