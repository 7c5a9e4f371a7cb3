"""A bundle's index, which finds a member without reading the ZIP's central directory.

The member `.kcache/index` is a hash table. A name's home is its hash modulo the number of homes; it lies there
or in a later slot, with no empty slot between. The table does not wrap round, and ends with an empty slot.

    slot, 24 bytes, little-endian:
        8   xxh3-64 of the member's name, as its big-endian digest
        8   the offset of its local header, plus one; 0 in an empty slot
        4   for an entry's JSON that is stored plain and followed by its plain binary: the bytes of both;
            for a link to a shared binary: 1; else 0
        4   the low half of the xxh3-64 of the 20 bytes above, seeded with the slot's number

The ZIP's comment, and so the file's last 84 bytes, says where the table is:

    kcache index 1 TABLE HOMES FILE_SIZE F CHECK

Each number is 16 hex digits. F is `f` if no entry is in a folder, else `t`. CHECK is the xxh3-64 of all before it.

With another version or another size, the file is read as any ZIP. A reader confirms a match against the name in the
local header.
"""

import struct
from collections.abc import Iterable
from typing import NamedTuple

from xxhash import xxh3_64_digest, xxh3_64_hexdigest, xxh3_64_intdigest

INDEX_NAME = ".kcache/index"
SHARED_FOLDER = ".shared"  # holds each binary that several entries have, under its sha256
LINK_SPAN = 1
SLOT = struct.Struct("<8sQII")
TRAILER_TAG = b"kcache index "
_VERSION = b"1"


class Trailer(NamedTuple):
    """The ZIP's comment, which says where the index is."""

    table: int
    homes: int
    file_size: int
    is_flat: bool

    def text(self) -> bytes:
        start = b"%s%s %016x %016x %016x %s " % (TRAILER_TAG, _VERSION, *self[:3], b"f" if self.is_flat else b"t")
        return start + xxh3_64_hexdigest(start).encode()


TRAILER_BYTES = len(Trailer(0, 0, 0, True).text())


def parse_trailer(tail: bytes) -> Trailer | None:
    """None if the file has no index that this version knows. A ValueError means that it is damaged."""
    if not tail.startswith(TRAILER_TAG):
        return None
    if xxh3_64_hexdigest(tail[:-16]).encode() != tail[-16:]:
        raise ValueError
    version, *words = tail[len(TRAILER_TAG) :].split()
    if version != _VERSION:
        return None
    *numbers, layout, _check = words
    table, homes, file_size = (int(word, 16) for word in numbers)
    if not 0 < table < table + homes * SLOT.size < file_size:
        raise ValueError
    return Trailer(table, homes, file_size, layout == b"f")


def build_table(members: Iterable[tuple[str, int, int]]) -> tuple[bytes, int]:
    """The table of these names, offsets and spans, and its number of homes."""
    hashed = [(xxh3_64_digest(name.encode()), offset + 1, span) for name, offset, span in members]
    homes = 2 * len(hashed) + 1
    table = bytearray()

    def add(digest: bytes = bytes(8), place: int = 0, span: int = 0) -> None:
        table.extend(SLOT.pack(digest, place, span, slot_check(digest, place, span, len(table) // SLOT.size)))

    for home, member in sorted((int.from_bytes(member[0]) % homes, member) for member in hashed):
        while len(table) < home * SLOT.size:
            add()
        add(*member)
    while len(table) < homes * SLOT.size:
        add()
    add()
    return bytes(table), homes


def slot_check(digest: bytes, place: int, span: int, number: int) -> int:
    return xxh3_64_intdigest(SLOT.pack(digest, place, span, 0)[:20], number) & 0xFFFFFFFF
