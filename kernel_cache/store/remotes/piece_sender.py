"""Sending the pieces of large files, apart from those that the remote has."""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from kernel_cache.store.formats.pieces import PIECE_HEADER_BYTES, LargeFile, Piece, encode_piece, uploaded_at
from kernel_cache.store.remotes.connection import Connection
from kernel_cache.store.remotes.in_flight import in_flight

_Owner = TypeVar("_Owner")


class Parcel(NamedTuple, Generic[_Owner]):
    """The large files of one entry. With `replace`, their pieces on the remote may be damaged, and are not trusted."""

    owner: _Owner
    files: Mapping[LargeFile, bytes]
    replace: bool


class _Outgoing(NamedTuple):
    """A piece of a file. `replace` is set if it is to be sent without asking whether it is there."""

    piece: Piece
    file: bytes
    replace: bool


class PieceSender:
    """Sends pieces to one remote. A file that it has overwritten once is trusted from then on, until `forget`."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._replaced: set[LargeFile] = set()

    def forget(self) -> None:
        self._replaced.clear()

    def send(self, parcels: Iterable[Parcel[_Owner]]) -> Iterator[tuple[_Owner, bool]]:
        """Yield each owner once the remote has all of its pieces, and whether any had to be sent for it."""
        overwritten: list[LargeFile] = []
        has_sent = False
        for step, _ in in_flight(self._connection, self._absent(parcels, overwritten), self._put):
            if isinstance(step, _Outgoing):
                has_sent = True
            else:
                yield step, has_sent
                has_sent = False
        self._replaced.update(overwritten)

    def _absent(
        self, parcels: Iterable[Parcel[_Owner]], overwritten: list[LargeFile]
    ) -> Iterator[tuple[_Outgoing | _Owner, int]]:
        """Yield the pieces that must be sent, with each owner after its own."""
        steps = self._steps(parcels, overwritten)
        for step, is_there in in_flight(self._connection, steps, self._look):
            if not isinstance(step, _Outgoing):
                yield step, 0
            elif not is_there:
                yield step, step.piece.size

    def _steps(
        self, parcels: Iterable[Parcel[_Owner]], overwritten: list[LargeFile]
    ) -> Iterator[tuple[_Outgoing | _Owner, int]]:
        seen: set[tuple[LargeFile, bool]] = set()
        for owner, files, replace in parcels:
            for file, data in files.items():
                overwrite = replace and file not in self._replaced
                if (file, overwrite) in seen or (file, True) in seen:
                    continue
                seen.add((file, overwrite))
                if overwrite:
                    overwritten.append(file)
                for piece in file.pieces():
                    yield _Outgoing(piece, data, overwrite), piece.size
            yield owner, 0

    def _look(self, remote: Any, steps: Sequence[object]) -> list[bool]:
        names = [step.piece.name for step in steps if isinstance(step, _Outgoing) and not step.replace]
        starts = remote.get_ranges([(name, 0, PIECE_HEADER_BYTES) for name in names]) if names else []
        present = {name for name, start in zip(names, starts, strict=True) if uploaded_at(start) is not None}
        if present and remote.expires:
            remote.touch(list(present))
        return [isinstance(step, _Outgoing) and not step.replace and step.piece.name in present for step in steps]

    def _put(self, remote: Any, steps: Sequence[object]) -> Sequence[object]:
        """A piece's name says what it holds, so overwriting one loses nothing, and mends one that is not a piece."""
        outgoing = [step for step in steps if isinstance(step, _Outgoing)]
        if outgoing:
            objects = [(each.piece.name, encode_piece(each.piece, each.file, time.time())) for each in outgoing]
            remote.put_many(objects, replace=True)
        return steps
