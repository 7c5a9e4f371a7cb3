"""Moving many entries at once: into the directory, out to a bundle, and to and from the remote."""

import os
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import partial
from typing import TYPE_CHECKING, Any

from kernel_cache.errors import KernelCacheError, NotAKernelError, describe, suggestion
from kernel_cache.pack.enums import Processor
from kernel_cache.pack.files import MAX_JSON_BYTES
from kernel_cache.pack.names import check_new_name
from kernel_cache.pack.pack import KernelPack
from kernel_cache.store.key import label_of
from kernel_cache.store.placement import NameTakenError, key_of
from kernel_cache.store.portable import EntryFiles, check_info, portable_files
from kernel_cache.store.records import Result, entry_name, parse_foreign_record, record_text
from kernel_cache.store.scan import Listing
from kernel_cache.store.tree import Tree
from kernel_cache.store.units import parse_moment

if TYPE_CHECKING:
    from kernel_cache.store.cache import KernelCache

# Wraps the entries as they are done, given how many there are.
Progress = Callable[[Iterable[Any], int], Iterable[Any]]

_DEVICE_PROCESSORS = {"ascend": "aicore"}
_UNSETTLED_SHARE = 0.01
_MOST_UNSETTLED = 256


@dataclass(slots=True)
class Transfer:
    """What became of the entries. `evicted` counts what the cache's limits cost meanwhile."""

    copied: int = 0
    present: int = 0
    skipped: int = 0
    bytes: int = 0
    evicted: int = 0
    problems: dict[str, str] = field(default_factory=dict)


def choose(names: Collection[str], patterns: Iterable[str] | None, place: str) -> list[str]:
    """The names that are, have the label, lie in the folder, or match the glob of any of `patterns`."""
    if patterns is None:
        return sorted(names)
    chosen: set[str] = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        found = [pattern] if pattern in names else [name for name in names if _matches(name, pattern)]
        if not found:
            hint = suggestion(pattern, set(map(label_of, sorted(names)[:5000])))
            raise KernelCacheError(f"no entry of {place} matches {pattern!r}{hint}")
        chosen.update(found)
    return sorted(chosen)


def _matches(name: str, pattern: str) -> bool:
    is_inside = name.startswith(pattern.rstrip("/") + "/")
    return is_inside or label_of(name) == pattern or fnmatchcase(name, pattern) or fnmatchcase(label_of(name), pattern)


def shown(items: Iterable[Any], count: int, progress: Progress | None) -> Iterable[Any]:
    return items if progress is None else progress(items, count)


class Outflow:
    """The entries of the cache's directory that are to travel. Reading them does not mark them as used."""

    def __init__(
        self, cache: "KernelCache", names: Iterable[str] | None, device: str | None, used_since: object
    ) -> None:
        self._settings = cache._settings
        self._tree = Tree(root := self._settings.require_directory())
        kind = None if device is None else str(device).partition(":")[0].lower()
        self._processor = kind and Processor.parse(_DEVICE_PROCESSORS.get(kind, kind))
        self._since = 0.0 if used_since is None else parse_moment(used_since, time.time())
        cache.flush()  # this process's own hits count as use
        listing = self._tree.listing().whole()
        self.names = choose(dict.fromkeys(listing.names), names, root)
        self.result = Transfer(problems={each.name: str(each.reason) for each in listing.unlisted})
        self._records = sorted(listing.records)

    def files(self, name: str, *, is_timed: bool) -> EntryFiles | None:
        """None if the entry is not wanted or cannot go. Nothing is signed that this host would not run itself."""
        try:
            pack = self._tree.pack(name)
            if pack._used_at < self._since or (self._processor and pack.json_info.processor is not self._processor):
                return None
            if (trust := self._settings.trusted_keys) is not None:
                trust.check(name, pack)
            return portable_files(check_new_name(name), pack, self._settings.signing_key, is_timed=is_timed)
        except NotAKernelError:
            self.result.skipped += 1
        except (OSError, KernelCacheError) as error:
            if self._tree.exists(f"{self._tree.prefix}{name}.json"):  # else it was evicted meanwhile
                self.result.problems[name] = describe(error, name)
        return None

    def records(self, names: Collection[str]) -> Iterator[tuple[str, str, list[Result]]]:
        """The file's name, the base key and the results, of each record that leads to some of `names`."""
        for record in self._records:
            base, results = read_record(self._tree, record)
            if wanted := [result for result in results if entry_name(record, result[0]) in names]:
                yield record, base, wanted


class Intake:
    """Stores entries in the cache's directory. The caller asked for these writes, so a failure is a problem."""

    def __init__(self, cache: "KernelCache", replace: bool) -> None:
        cache._require_writable()
        self._cache = cache
        self._replace = replace
        self._tree = Tree(cache._directory.root)
        self._newest = ""
        self._max_size = cache._writer.limits()[0]
        self._room = (0.0, 0.0)  # the bytes and entries that may come before the limits are looked at again
        self.result = Transfer()

    def take(self, name: str, read: Callable[[], KernelPack], *, may_be_other_json: bool = False) -> None:
        cache, result = self._cache, self.result
        try:
            pack = read()
            if pack._is_brought_in:
                check_info(pack)
            if (trust := cache._settings.trusted_keys) is not None:
                trust.check(name, pack)
            placed = cache._writer.put(
                cache._arrivals.request(check_new_name(name), None, pack, self._replace), self._max_size
            )
        except (OSError, KernelCacheError) as error:
            if isinstance(error, NotAKernelError) and may_be_other_json:
                result.skipped += 1
            else:
                hint = "; --replace replaces it" if isinstance(error, NameTakenError) and error.replaceable else ""
                result.problems[name] = describe(error, name) + hint
            return
        cache._lookup.forget(name)
        if not placed.written:
            result.present += 1
            return
        result.copied += 1
        result.bytes += (size := pack._size())
        self._newest = name
        self._room = (self._room[0] - size, self._room[1] - 1)
        if min(self._room) <= 0:
            self.settle()

    def has_keyed(self, name: str) -> bool:
        """Whether a good entry of this key is here, so that another copy need not be fetched."""
        if self._replace or not os.access(f"{self._tree.prefix}{name}.json", os.F_OK):
            return False
        with suppress(OSError, KernelCacheError):
            pack = self._tree.pack(name)
            return key_of(name, pack) is not None and self._cache._lookup.is_usable(name, pack)
        return False

    def take_record(self, record: str, base: str, results: Sequence[Result]) -> None:
        """After the entries that it leads to."""
        self._cache._writer.add_results(record, base, results)

    def settle(self) -> None:
        counters = self._cache._counters
        before = counters.own("evictions")
        if self._newest:
            self._cache._writer.settle(self._newest)
        self.result.evicted += counters.own("evictions") - before
        size, count = self._cache._writer.limits()
        self._room = (size * _UNSETTLED_SHARE, min(count * _UNSETTLED_SHARE, _MOST_UNSETTLED))


@contextmanager
def intake(cache: "KernelCache", replace: bool) -> Iterator[Intake]:
    taker = Intake(cache, replace)
    try:
        yield taker
    finally:
        taker.settle()


def read_record(tree: Tree, record: str) -> tuple[str, list[Result]]:
    """A record is only a pointer, so one that cannot be read lists nothing."""
    try:
        return parse_foreign_record(tree.read(tree.prefix + record, MAX_JSON_BYTES), record)
    except (OSError, KernelCacheError):
        return "", []


def take_tree(taker: Intake, tree: Tree, names: Iterable[str] | None, progress: Progress | None) -> Listing:
    """Copy entries of a directory or a ZIP file, with their relative paths, and then their records."""
    listing = tree.listing().whole()
    taker.result.problems |= {each.name: str(each.reason) for each in listing.unlisted}
    chosen = choose(dict.fromkeys(listing.names), names, tree.prefix.rstrip("/"))
    for name in shown(chosen, len(chosen), progress):
        taker.take(name, partial(tree.pack, name), may_be_other_json=True)
    for record in listing.records:
        taker.take_record(record, *read_record(tree, record))
    return listing


def export_bundle(outflow: Outflow, path: str, compress: bool, progress: Progress | None) -> Transfer:
    from kernel_cache.store.bundles.writer import write_bundle

    result, written = outflow.result, set()
    with write_bundle(path, compress) as bundle:
        for name in shown(outflow.names, len(outflow.names), progress):
            # Without build times, and with results in a fixed order, the same kernels give the same bundle.
            if files := outflow.files(name, is_timed=False):
                bundle.add_entry(files)
                written.add(name)
                result.bytes += sum(len(data) for _, data in files)
        if not written:
            cause = next(iter(result.problems.values()), "no entry is chosen")
            raise KernelCacheError(f"{path}: is not written, as there is nothing to export: {cause}")
        for record, base, results in outflow.records(written):
            bundle.add_file(record, record_text(base, sorted(results, key=lambda each: (each[0], list(each[1])))))
    result.copied = len(written)
    return result
