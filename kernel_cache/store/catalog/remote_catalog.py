"""The catalog of a remote. Listing it reads the start of each object."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial

from kernel_cache.errors import DamagedError, KernelCacheError, NewerFormatError
from kernel_cache.forks import cached_property
from kernel_cache.pack.files import OffDiskSource, absent
from kernel_cache.pack.names import is_record
from kernel_cache.store.catalog.summary import Summary, summarise
from kernel_cache.store.formats.deps import Record, parse_record, record_label
from kernel_cache.store.formats.kpack import OBJECT_SUFFIX, Outline, read_outline
from kernel_cache.store.key import label_of
from kernel_cache.store.remotes.connection import Connection
from kernel_cache.store.remotes.in_flight import in_flight
from kernel_cache.store.remotes.remote import Remote, StoredObject

_Found = Outline | KernelCacheError | None


class RemoteCatalog:
    """The entries of a remote, as it was when it was first listed. An entry's last use is when it was stored."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        prefix = connection.url.options.get("prefix")  # which tells two remotes on one Redis apart
        self.label = f"{connection.url}{f'?prefix={prefix}' if prefix else ''}"
        self._pieces: dict[str, list[str]] = {}  # of each entry whose outline has been read
        self._of_later_format: set[str] = set()

    @cached_property
    def objects(self) -> dict[str, StoredObject]:
        objects: dict[str, StoredObject] = self.connection.call(lambda remote: remote.list_objects())
        return objects

    def candidates(self) -> list[str]:
        """Return the name of each object that looks like an entry."""
        return sorted(name.removesuffix(OBJECT_SUFFIX) for name in self.objects if name.endswith(OBJECT_SUFFIX))

    def names(self) -> list[str]:
        return self._own_names

    def object_size(self, name: str) -> int:
        return self.objects[name + OBJECT_SUFFIX].size

    def sizes(self, names: Sequence[str]) -> dict[str, int]:
        """Return the bytes that each entry takes here, where a piece counts only for the first that has it."""
        uncounted, sizes = self.pieces_of(names), {}
        for name in names:
            own = uncounted.intersection(self._pieces[name])
            uncounted -= own
            sizes[name] = self.object_size(name) + sum(self.objects[piece].size for piece in own)
        return sizes

    def pieces_of(self, names: Collection[str]) -> set[str]:
        """Return those of these entries' pieces that are here."""
        if unread := [name for name in names if name not in self._pieces]:
            for _ in self._outlines(unread, False):
                pass
        return {piece for name in names for piece in self._pieces[name] if piece in self.objects}

    def may_hide_pieces(self) -> bool:
        """Whether an entry has a later format, so that it is not known which pieces it uses."""
        self.pieces_of(self.names())
        return bool(self._of_later_format)

    def stored_at(self, name: str) -> float:
        return self.objects[name + OBJECT_SUFFIX].stored_at or 0.0

    def summaries(self, names: Iterable[str], *, with_requests: bool) -> Iterator[Summary]:
        for name, found in self._outlines(names, with_requests):
            if isinstance(found, Outline):
                source = _OutlinedFiles(f"{self.label}/", found)
                summary = summarise(name, f"{self.label}/{name}.json", source, with_requests=with_requests)
                wrong = f"{self.label}/{name}{OBJECT_SUFFIX}: does not hold the entry of its name"
                summary = summary or Summary(name, wrong)
            elif found is None:
                continue
            else:
                summary = Summary.of_failure(name, found)
            summary.total_size, summary.used_at = self.sizes([name])[name], self.stored_at(name) or summary.built_at
            yield summary

    def records(self, entries: Iterable[str] | None = None) -> Iterator[Record]:
        """Fetch the dependency records: all, or those that may lead to these entries. Later formats are left out."""
        labels = None if entries is None else set(map(label_of, entries))
        wanted = (
            (name, stored.size)
            for name, stored in self.objects.items()
            if is_record(name) and (labels is None or record_label(name) in labels)
        )
        for name, raw in in_flight(self.connection, wanted, lambda remote, batch: remote.get_many(batch)):
            with suppress(NewerFormatError):
                yield parse_record(raw or b"", name)

    @cached_property
    def _own_names(self) -> list[str]:
        """The remote with the prefix `team` also lists that of `team:sub`, whose entries know their own names."""
        names, of_another = self.candidates(), set()
        for name, found in self._outlines([name for name in names if "/" in name or ":" in name], False):
            inner = next(iter(found.sizes), "") if isinstance(found, Outline) else ""
            if inner and f"{name}.json".endswith((f"/{inner}", f":{inner}")):
                of_another.add(name)
        return [name for name in names if name not in of_another]

    def _outlines(self, names: Iterable[str], with_requests: bool) -> Iterator[tuple[str, _Found]]:
        self.objects  # noqa: B018 (listed here, and not by each thread)
        read = partial(self._read_outlines, with_requests)
        for name, found in in_flight(self.connection, ((name, 0) for name in names), read):
            files = found.large_files.values() if isinstance(found, Outline) else ()
            self._pieces[name] = [piece.name for file in files for piece in file.pieces()]
            if isinstance(found, NewerFormatError):
                self._of_later_format.add(name)
            yield name, found

    def _read_outlines(self, with_requests: bool, remote: Remote, names: Sequence[str]) -> list[_Found]:
        """Each round trip takes the next range of every object that still needs one."""
        readers = {
            name: read_outline(
                f"{self.label}/{name}{OBJECT_SUFFIX}", self.object_size(name), with_requests=with_requests
            )
            for name in names
        }
        wanted = {name: next(reader) for name, reader in readers.items()}
        found: dict[str, _Found] = {}
        while wanted:
            ranges = [(name + OBJECT_SUFFIX, *span) for name, span in wanted.items() if self.object_size(name)]
            answers = dict(zip((each[0] for each in ranges), remote.get_ranges(ranges), strict=True))
            asked, wanted = wanted, {}
            for name in asked:
                try:
                    if (data := answers.get(name + OBJECT_SUFFIX, b"")) is not None:
                        wanted[name] = readers[name].send(data)
                except StopIteration as end:
                    found[name] = end.value
                except (DamagedError, NewerFormatError) as error:
                    found[name] = error
        return list(map(found.get, names))


class _OutlinedFiles(OffDiskSource):
    """As much of an entry's files as its outline has."""

    def __init__(self, prefix: str, outline: Outline) -> None:
        super().__init__()
        self._texts = {prefix + path: text for path, text in outline.texts.items()}
        self._sizes = {prefix + path: size for path, size in outline.sizes.items()}

    def read(self, path: str, limit: int) -> bytes:
        if path not in self._texts:
            raise absent(path)
        return self._texts[path]

    def size(self, path: str) -> int:
        if path not in self._sizes:
            raise absent(path)
        return self._sizes[path]
