"""Reading the entries that are to leave the directory."""

from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from hashlib import sha256
from typing import Protocol

from kernel_cache.errors import KernelCacheError, NotAKernelError, describe
from kernel_cache.pack.names import BINARY_SUFFIXES, check_new_name
from kernel_cache.pack.read import read_checked, stated_binary
from kernel_cache.store.catalog.catalog import TreeCatalog
from kernel_cache.store.catalog.choice import Choice
from kernel_cache.store.formats.bundle_writer import write_bundle
from kernel_cache.store.formats.deps import Record, entry_name, record_label
from kernel_cache.store.formats.portable import NamedFiles, portable_files
from kernel_cache.store.key import label_of
from kernel_cache.store.sharing import LEAST_SHARED_BYTES, CountedOnce
from kernel_cache.store.tiers import Tiers
from kernel_cache.store.transfer.result import Progress, Transfer, shown
from kernel_cache.store.trees.scan import files_of
from kernel_cache.store.trees.tree import Tree


class EntryWriter(Protocol):
    """A bundle or an image's layer that is being written."""

    def add_entry(self, files: NamedFiles, shared_as: str | None) -> None:
        """Add an entry's files, its JSON and binary first. `shared_as` is the sha256 of a binary that others have."""

    def add_file(self, name: str, data: bytes) -> None: ...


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
        with write_bundle(path, compress) as bundle:
            self.write_to(bundle, path, progress)
        return self.result

    def write_to(self, writer: EntryWriter, label: str, progress: Progress | None) -> None:
        """Without build times, and with results in a fixed order, the same kernels give the same bytes."""
        result, written, once = self.result, set(), CountedOnce()
        shared = self._shared_binaries()
        for name in shown(self.names, len(self.names), progress):
            if files := self.files(name, is_timed=False):
                binary = files[1][1]
                # The entry may have been replaced since its JSON was first read.
                digest = sha256(binary).hexdigest() if name in shared else None
                writer.add_entry(files, digest)
                written.add(name)
                result.bytes += once.size_of_entry(sum(len(data) for _, data in files), digest or name, len(binary))
        if not written:
            cause = next(iter(result.problems.values()), result.unknown_operator or "no entry is chosen")
            raise KernelCacheError(f"{label}: is not written, as there is nothing to export: {cause}")
        for record in self.records(written):
            record.results.sort(key=lambda each: (each.digest, list(each.groups)))
            writer.add_file(record.name, record.text())
        result.copied = len(written)
        self.note_left_out()

    def _shared_binaries(self) -> set[str]:
        """Return the names of the chosen entries whose large binary another of them has too."""
        digests = {}
        for name in self._names_with_large_files():
            with suppress(OSError, KernelCacheError):
                path = f"{self._tree.prefix}{name}.json"
                size, digest = stated_binary(path, read_checked(path, self._tree)[2], self._tree)
                if size >= LEAST_SHARED_BYTES:
                    digests[name] = digest
        users = Counter(digests.values())
        return {name for name, digest in digests.items() if users[digest] > 1}

    def _names_with_large_files(self) -> list[str]:
        """Leave out each entry whose binary is plainly small, since parsing every JSON twice would slow an export."""
        small = set()
        for path in self._listing.namesakes:
            with suppress(OSError):
                if path.endswith(BINARY_SUFFIXES) and self._tree.size(self._tree.prefix + path) < LEAST_SHARED_BYTES:
                    small.add(path.rpartition(".")[0])
        return [name for name in self.names if name not in small]
