"""A large file as a remote holds it: in pieces, which are named after the file's hash and so serve every entry.

The object `SHA256-N.piece` is `kcache piece 1` and a newline, the time of its upload as 8 bytes, and one zstd frame
of the file's Nth million bytes. No request is then large, so even on a slow link each one ends soon.

N counts from 0, and the time is in seconds since 1970, little-endian. Pieces are stored before their entry, and deleted
after it.
"""

import re
import struct
from typing import NamedTuple

from kernel_cache.errors import DamagedError
from kernel_cache.store.formats.compression import Decompressing, compress

PIECE_BYTES = 1_000_000  # which stays under 1 MiB even if it does not compress, and no server is known to take less
_TAG = b"kcache piece 1\n"
_HEADER = struct.Struct(f"<{len(_TAG)}sQ")
PIECE_HEADER_BYTES = _HEADER.size


class MissingPieceError(DamagedError):
    """A remote has an entry without one of its pieces, as it will if it expires or evicts objects one by one."""


class Piece(NamedTuple):
    """An object's name, and which part of the file it holds."""

    name: str
    start: int
    size: int


class LargeFile(NamedTuple):
    """A file that is stored in pieces."""

    sha256: str
    size: int

    def pieces(self) -> list[Piece]:
        return [
            Piece(f"{self.sha256}-{number}.piece", start, min(PIECE_BYTES, self.size - start))
            for number, start in enumerate(range(0, self.size, PIECE_BYTES))
        ]


def is_piece(name: str) -> bool:
    return re.fullmatch(r"[0-9a-f]{64}-[0-9]+\.piece", name) is not None


def encode_piece(piece: Piece, file: bytes, now: float) -> bytes:
    return _HEADER.pack(_TAG, int(now)) + compress(memoryview(file)[piece.start : piece.start + piece.size])


def decode_piece(shown: str, piece: Piece, data: bytes | None) -> bytes:
    if data is None:
        raise MissingPieceError(f"{shown}: its piece {piece.name} is missing")
    shown = f"{shown}: its piece {piece.name}"
    if uploaded_at(data) is None:
        raise DamagedError(f"{shown}: is not one that kcache stored")
    return Decompressing(shown, memoryview(data)[PIECE_HEADER_BYTES:], piece.size).read(piece.size)


def uploaded_at(start: bytes | None) -> int | None:
    """Return when a piece was uploaded, given its first bytes. None if there is no such object, or it is no piece."""
    if start is None or len(start) < PIECE_HEADER_BYTES or not start.startswith(_TAG):
        return None
    return int(_HEADER.unpack_from(start)[1])
