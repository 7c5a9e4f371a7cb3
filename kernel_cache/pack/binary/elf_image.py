"""What a shared library puts in memory, apart from what `strip` and `patchelf` change.

Those tools drop what is never loaded, move the dynamic loader's tables, and rename the libraries that are needed and
the folders to search. They leave the code, the data, the relocations and the symbols as they are.
"""

import struct
from collections.abc import Iterator
from typing import NamedTuple

from kernel_cache.pack.binary import elf

_LOAD, _DYNAMIC_SEGMENT = 1, 2
_FIXED_SEGMENTS = (7, 0x6474E550)  # thread-local data, and the index of unwinding tables
_CODE_OR_DATA, _STRINGS, _DYNAMIC, _NOTE, _ZEROS, _SYMBOLS, _NEEDED_VERSIONS = 1, 3, 6, 7, 8, 11, 0x6FFFFFFE
_IS_LOADED = 2
_STRINGS_SIZE, _SONAME = 10, 14
_FREE_TAGS = (0, elf.NEEDED, elf.RPATH, elf.RUNPATH, _SONAME, _STRINGS_SIZE)
# The tags that hold the address of a table which may move: hashes, strings, symbols, relocations and versions.
_TABLE_TAGS = (4, 5, 6, 7, 17, 23, 25, 26, 36, 0x6FFFFEF5, 0x6FFFFFF0, 0x6FFFFFFC, 0x6FFFFFFE)


class _Segment(NamedTuple):
    kind: int
    flags: int
    offset: int
    address: int
    file_size: int
    size: int


class _Section(NamedTuple):
    name: int
    kind: int
    flags: int
    address: int
    offset: int
    size: int
    link: int


def first_difference(original: bytes, changed: bytes) -> str | None:
    """Say why `changed` may not behave as `original` does, or return None if it is the same library."""
    try:
        before = dict(_Library(original).parts())
    except (ValueError, struct.error, IndexError):
        return "the original is not a 64-bit shared library with section headers, and only those can be compared"
    try:
        elf.read_contents(changed)
        after = dict(_Library(changed).parts())
    except ValueError as error:
        return str(error)
    except (struct.error, IndexError):
        return "its ELF tables are cut short or malformed"
    differing = (name for name in before | after if before.get(name) != after.get(name))
    return next((f"its {name} differs from the original's" for name in differing), None)


class _Library:
    """A 64-bit shared library, whose sections are read through its segments, as the dynamic loader reads them."""

    def __init__(self, data: bytes) -> None:
        header = elf.read_header(data)
        if header is None or not header.is_64_bit or header.file_type != elf.TYPE_LIBRARY:
            raise ValueError("it is not a 64-bit shared library")
        self._data, self._order = data, header.byte_order
        ((segments_at, sections_at, segments, sections, names),) = self._rows("32xQQ8xH2xHH", data[:64])
        if not sections:
            raise ValueError("its section headers were removed, so it cannot be compared")
        self._segments = [_Segment(*row) for row in self._rows("IIQQ8xQQ8x", data[segments_at:][: 56 * segments])]
        self._sections = [_Section(*row) for row in self._rows("IIQQQQI20x", data[sections_at:][: 64 * sections])]
        self._names = data[self._sections[names].offset :][: self._sections[names].size]

    def parts(self) -> Iterator[tuple[str, object]]:
        """Yield the name and the value of each thing that must stay the same."""
        yield "header", (self._data[:24], self._data[48:52])
        fixed = [each._replace(offset=0) for each in self._segments if each.kind in _FIXED_SEGMENTS]
        yield "table of segments", sorted(fixed)
        loaded = [each for each in self._sections if each.flags & _IS_LOADED and each.size]
        parts: dict[str, list[object]] = {}
        for section in loaded:
            if section.kind not in (_NOTE, _STRINGS):  # the strings count where they are used
                parts.setdefault(f"section {_text(self._names, section.name)}", []).append(self._value(section))
        yield from parts.items()
        tables = {each.address: _text(self._names, each.name) for each in loaded if each.kind != _ZEROS}
        for segment in self._segments:
            if segment.kind == _DYNAMIC_SEGMENT:
                rows = self._rows("qQ", self._memory(segment.address, segment.file_size)[0])
                tags = [(tag, str(tables.get(value) if tag in _TABLE_TAGS else value)) for tag, value in rows]
                yield "dynamic section", sorted(each for each in tags if each[0] not in _FREE_TAGS)

    def _value(self, section: _Section) -> object:
        if section.kind == _ZEROS:
            ends = (each.address + each.size for each in self._segments if each.kind == _LOAD)
            return section.address, section.size, section.address + section.size in ends
        data, permissions = self._memory(section.address, section.size)
        if section.kind == _CODE_OR_DATA:
            return section.address, permissions, data
        if section.kind not in (_SYMBOLS, _NEEDED_VERSIONS):
            return None if section.kind == _DYNAMIC else data
        linked = self._sections[section.link]
        strings = self._memory(linked.address, linked.size)[0]
        if section.kind == _SYMBOLS:
            rows = self._rows("IHHQQ", data)
            return [(_text(strings, name), kind, bool(home), *rest) for name, kind, home, *rest in rows if name]
        # A library's row and a version's row have one size. Only the library's name may change.
        versions, at = [], 0
        while True:
            count, first, following = struct.unpack_from(self._order + "2xH4xII", data, at)
            rows = self._rows("QII", data[at + first :][: 16 * count])
            versions.append([(start, _text(strings, name), step) for start, name, step in rows])
            if not following:
                return versions
            at += following

    def _memory(self, address: int, size: int) -> tuple[bytes, int]:
        """Return the bytes that are loaded at an address, and their permissions. The last segment there wins."""
        for each in reversed(self._segments):
            if each.kind == _LOAD and each.address <= address and address + size <= each.address + each.file_size:
                start = each.offset + address - each.address
                return self._data[start : start + size], each.flags
        raise ValueError("one of its sections is in no segment, so it would not be loaded")

    def _rows(self, layout: str, data: bytes) -> list[tuple[int, ...]]:
        return list(struct.iter_unpack(self._order + layout, data))


def _text(strings: bytes, start: int) -> str:
    return strings[start : strings.find(0, start)].decode(errors="backslashreplace")
