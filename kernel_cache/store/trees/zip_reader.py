"""Reading members of a ZIP file in place, through its index if it has one.

Every read is a `pread`, so threads and forked children can share the descriptor.

Members must be stored or deflated. One that points outside the archive, is a link to anything but a shared binary, or
inflates past its stated size or the limits is refused. A bundle that is replaced while it is open is opened again at
the next miss.
"""

import os
import posixpath
import re
import stat
import struct
import weakref
import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from xxhash import xxh3_64_digest

from kernel_cache.errors import DamagedError
from kernel_cache.forks import cached_property
from kernel_cache.pack.files import MAX_JSON_BYTES, READ_FLAGS, too_large
from kernel_cache.pack.jsonio import recognise_damage
from kernel_cache.store.formats.bundle_index import (
    INDEX_NAME,
    LINK_SPAN,
    SHARED_FOLDER,
    SLOT,
    TRAILER_BYTES,
    parse_trailer,
    slot_check,
)
from kernel_cache.store.formats.deflate import inflate

if TYPE_CHECKING:
    import zipfile

# The signature, flags, method, CRC, sizes as stored and as inflated, and the lengths of the name and extra field.
_HEADER = struct.Struct("<4s2xHH4xIIIHH")
_SIGNATURE = b"PK\3\4"
_STORED, _DEFLATED = 0, 8
_ENCRYPTED, _UTF8 = 1, 1 << 11
# What a hit needs of a header and of a slot.
_sizes, _place_and_span = struct.Struct("<18xI4xHH").unpack_from, struct.Struct("<8xQI").unpack_from
_HEADER_BYTES, _SLOT_BYTES = _HEADER.size, SLOT.size
# The index is read and kept a page at a time, with the slots that its last names may have spilt into.
_HOMES_PER_PAGE, _SPILT_SLOTS, _MOST_PAGES = 128, 16, 512
_SMALL_PAIR_BYTES = 1 << 16
_CHUNK_BYTES = 1 << 20
_BEST_DEFLATE_RATIO = 1032
_LONGEST_LINK = 512


class ZipMember(NamedTuple):
    """Where a member of a ZIP file is, and how it is stored."""

    offset: int
    flags: int
    method: int
    crc: int
    stored_size: int
    size: int
    is_link: bool = False


class ZipReader:
    """Reads a ZIP file as it was when it was opened. The file is closed when the last reference goes."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._descriptor = os.open(path, READ_FLAGS)
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        status = os.fstat(self._descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise DamagedError(f"{path}: is neither a directory nor a regular file")
        self.stamp = stamp_of(status)
        self._size = status.st_size
        try:
            trailer = parse_trailer(self._read(max(self._size - TRAILER_BYTES, 0), TRAILER_BYTES))
        except ValueError:
            raise self._bad_index() from None
        # Another tool has changed the file and kept its comment.
        self.trailer = trailer if trailer and trailer.file_size == self._size else None
        self._table, self._homes = self.trailer[:2] if self.trailer else (0, 0)
        self._pages: dict[int, bytes] = {}

    def pair(self, name: bytes) -> tuple[bytes, bytes] | None:
        """Return a JSON and the member after it, in one read, which makes a hit three times as quick.

        None says nothing: ask `find`. The caller checks both.
        """
        if not self._homes:
            return None
        digest = xxh3_64_digest(name)
        page, home = divmod(int.from_bytes(digest) % self._homes, _HOMES_PER_PAGE)
        slots = self._pages.get(page) or self._page(page)
        try:
            place, span = _place_and_span(slots, slots.index(digest, home * _SLOT_BYTES))
            data = os.pread(self._descriptor, span if span < _SMALL_PAIR_BYTES else 1 << 13, place - 1)
            json_size, name_size, extra_size = _sizes(data)
            end = (start := _HEADER_BYTES + name_size + extra_size) + json_size
            size, name_size, extra_size = _sizes(data, end)
            binary = end + _HEADER_BYTES + name_size + extra_size
            if data[_HEADER_BYTES:start] != name or binary + size != span or place + span > self._size:
                return None
            return data[start:end], data[binary:] if span < _SMALL_PAIR_BYTES else self._read(place - 1 + binary, size)
        except (ValueError, OverflowError, struct.error):
            return None

    def find(self, name: str) -> tuple[str, ZipMember] | None:
        """Return a member with its name. A link to a shared binary stands for that, and no other is followed."""
        member = self._find(name)
        if member is not None and member.is_link and member.size <= _LONGEST_LINK:
            link = self.read(name, member._replace(is_link=False), _LONGEST_LINK).decode(errors="replace")
            if re.fullmatch(rf"(\.\./)*{re.escape(SHARED_FOLDER)}/[0-9a-f]{{64}}", link):
                name = posixpath.normpath(posixpath.join(posixpath.dirname(name), link))
                member = self._find(name)
        return None if member is None else (name, member)

    def read(self, name: str, member: ZipMember, limit: int) -> bytes:
        path = f"{self.path}/{name}"
        if member.is_link or member.flags & _ENCRYPTED:
            raise DamagedError(f"{path}: is {'a symbolic link' if member.is_link else 'encrypted'}, and is not read")
        if member.method not in (_STORED, _DEFLATED):
            raise DamagedError(f"{path}: has compression method {member.method}; kcache reads stored and deflated only")
        if member.size > limit:
            raise too_large(path, member.size, limit)
        start = member.offset + _HEADER.size + sum(self._header(member.offset, name)[5:])
        most = member.stored_size * (1 if member.method == _STORED else _BEST_DEFLATE_RATIO)
        if member.size > most or start + member.stored_size > self._size:
            raise DamagedError(f"{path}: is damaged: the ZIP file cannot hold the {member.size:,} bytes that it states")
        if member.method == _STORED:
            data = self._read(start, member.size)
        else:
            data = b"".join(inflate(path, self._chunks(start, member.stored_size), member.size, has_header=False))
            if len(data) > member.size:
                raise DamagedError(f"{path}: inflates past its stated size of {member.size:,} bytes")
        # A binary has its sha256, and foreign JSON has nothing else.
        if len(data) != member.size or (limit <= MAX_JSON_BYTES and zlib.crc32(data) != member.crc):
            raise DamagedError(f"{path}: is damaged: it does not match its size and CRC in the ZIP file")
        return data

    @cached_property
    def members(self) -> dict[str, ZipMember]:
        """The central directory. Of members with one name the last counts, as when it is unpacked."""
        import zipfile  # noqa: PLC0415 (slow to import, and a hit through the index does not need it)

        try:
            with zipfile.ZipFile(_Cursor(self._descriptor, self._size)) as archive:  # type: ignore[call-overload]
                listed = archive.infolist()
        except (zipfile.BadZipFile, ValueError, OverflowError, NotImplementedError, struct.error) as error:
            start = self._read(0, 200)
            if start.startswith(_SIGNATURE):
                raise DamagedError(f"{self.path}: the ZIP file is cut short or damaged ({error})") from None
            cause = recognise_damage(start)
            raise DamagedError(f"{self.path}: is not a ZIP file{f'; {cause}' if cause else ''}") from None
        members = {}
        for each in listed:
            sizes, is_link = (each.compress_size, each.file_size), stat.S_ISLNK(each.external_attr >> 16)
            if not (name := _name_of(each)).endswith("/"):
                stored = (each.header_offset, each.flag_bits, each.compress_type, each.CRC)
                members[name] = ZipMember(*stored, *sizes, is_link)
        return members

    def check_index(self) -> None:
        """Raise DamagedError unless the index is whole, and agrees with the central directory."""
        if self.trailer is None:
            return
        index, crc = self.members.get(INDEX_NAME), 0
        for chunk in self._chunks(self._table, index.size if index else 0):
            crc = zlib.crc32(chunk, crc)
        if index is None or crc != index.crc:
            raise self._bad_index()
        for name, member in self.members.items():
            if name != INDEX_NAME:
                digest = xxh3_64_digest(name.encode(errors="surrogatepass"))
                slots = self._slots_from(int.from_bytes(digest) % self._homes)
                if (digest, member.offset + 1) not in (slot[:2] for slot in slots):
                    raise DamagedError(f"{self.path}: the ZIP file's list of members is damaged at {name}")

    def _find(self, name: str) -> ZipMember | None:
        if self.trailer is None:
            return self.members.get(name)
        encoded = name.encode(errors="surrogatepass")
        digest = xxh3_64_digest(encoded)
        for other, place, span in self._slots_from(int.from_bytes(digest) % self._homes):
            if other == digest:
                header = self._header(place - 1, name)
                if self._read(place - 1 + _HEADER.size, header[5]) != encoded:
                    raise DamagedError(f"{self.path}/{name}: its header in the ZIP file is damaged")
                return ZipMember(place - 1, *header[:5], span == LINK_SPAN)
        return None

    def _page(self, page: int) -> bytes:
        start = self._table + page * _HOMES_PER_PAGE * SLOT.size
        slots = self._read(start, (_HOMES_PER_PAGE + _SPILT_SLOTS) * SLOT.size)
        if len(self._pages) < _MOST_PAGES:
            self._pages[page] = slots
        return slots

    def _slots_from(self, number: int) -> Iterator[tuple[bytes, int, int]]:
        while True:
            slot = self._read(self._table + number * SLOT.size, SLOT.size)
            digest, place, span, check = SLOT.unpack(slot.ljust(SLOT.size))
            if check != slot_check(digest, place, span, number):
                raise self._bad_index()
            if not place:
                return
            yield digest, place, span
            number += 1

    def _header(self, offset: int, name: str) -> tuple[int, int, int, int, int, int, int]:
        raw = self._read(offset, _HEADER.size)
        if len(raw) < _HEADER.size or not raw.startswith(_SIGNATURE):
            raise DamagedError(f"{self.path}/{name}: its header in the ZIP file is damaged")
        return _HEADER.unpack(raw)[1:]

    def _chunks(self, start: int, size: int) -> Iterator[bytes]:
        end = min(start + size, self._size)
        return (self._read(at, min(_CHUNK_BYTES, end - at)) for at in range(start, end, _CHUNK_BYTES))

    def _read(self, offset: int, size: int) -> bytes:
        return os.pread(self._descriptor, min(size, self._size - offset), offset) if 0 <= offset < self._size else b""

    def _bad_index(self) -> DamagedError:
        return DamagedError(f"{self.path}: its index is damaged; copy the bundle again, or unzip it and import that")


def stamp_of(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def _name_of(member: "zipfile.ZipInfo") -> str:
    """As its author meant it: some tools write `\\` or start with `./`, or do not say that a name is UTF-8."""
    name = member.filename
    if not name.isascii() and not member.flag_bits & _UTF8:
        with suppress(UnicodeError):
            name = name.encode("cp437").decode()
    return name.replace("\\", "/").removeprefix("./") or "/"


class _Cursor:
    """Just enough of a file for `zipfile`, with a position of its own."""

    def __init__(self, descriptor: int, size: int) -> None:
        self._descriptor, self._size, self._position = descriptor, size, 0

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> None:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError("before the start")
        self._position = position

    def tell(self) -> int:
        return self._position

    def read(self, size: int = -1) -> bytes:
        rest = max(self._size - self._position, 0)
        data = os.pread(self._descriptor, rest if size < 0 else min(size, rest), self._position)
        self._position += len(data)
        return data
