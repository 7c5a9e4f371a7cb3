"""The few facts that kcache needs from an ELF file.

This runs on every load, where a general ELF library would cost many times the `dlopen` that it guards.
"""

import struct
from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

MACHINE_CUDA = 190
MACHINE_AMDGPU = 224
MACHINE_ASCEND = 0x1029
TYPE_OBJECT = 1
TYPE_LIBRARY = 3
NEEDED, RPATH, RUNPATH = 1, 15, 29  # tags of the dynamic section

MACHINE_NAMES = {
    3: "x86",
    21: "PowerPC64",
    22: "s390",
    40: "32-bit Arm",
    62: "x86-64",
    183: "AArch64",
    MACHINE_CUDA: "CUDA",
    MACHINE_AMDGPU: "AMD GPUs",
    243: "RISC-V",
    258: "LoongArch",
    MACHINE_ASCEND: "Ascend",
}
_SYMBOL_TABLE, _DYNAMIC, _DYNAMIC_SYMBOL_TABLE = 2, 6, 11
_FUNCTION, _CHOSEN_AT_LOAD = 2, 10
_EXPORTED_FUNCTIONS = frozenset(
    binding << 4 | kind for binding in range(1, 16) for kind in (_FUNCTION, _CHOSEN_AT_LOAD)
)
_COMPRESSED = 0x800


class ElfHeader(NamedTuple):
    """What the first bytes of an ELF file say of it."""

    machine: int
    file_type: int
    is_64_bit: bool
    byte_order: str

    @property
    def machine_name(self) -> str:
        return MACHINE_NAMES.get(self.machine, f"ELF machine {self.machine:#x}")


class ElfContents(NamedTuple):
    """The functions that a file exports, None if its tables were stripped, and what it needs from others."""

    functions: frozenset[str] | None
    needed: tuple[str, ...]
    imports: frozenset[str] = frozenset()
    # Of the functions whose place is fixed, how far into the loaded file each is.
    places: Mapping[str, int] = MappingProxyType({})
    # Where it looks for the libraries that it needs: RPATH or RUNPATH, each with its text.
    search_paths: tuple[tuple[int, str], ...] = ()


def read_header(data: bytes) -> ElfHeader | None:
    """None if `data` is not ELF."""
    if len(data) < 20 or not data.startswith(b"\x7fELF"):
        return None
    order = ">" if data[5] == 2 else "<"
    file_type, machine = struct.unpack_from(order + "HH", data, 16)
    return ElfHeader(machine, file_type, data[4] == 2, order)


def read_contents(data: bytes) -> ElfContents:
    """Read the tables, if `data` is 64-bit ELF. A ValueError means that it is cut short or malformed."""
    header = read_header(data)
    if header is None or not header.is_64_bit:
        return ElfContents(None, ())
    try:
        return _read_contents(data, header)
    except (struct.error, IndexError):
        raise ValueError("its ELF tables are cut short or malformed") from None


def has_compressed_sections(data: bytes) -> bool:
    header = read_header(data)
    if header is None or not header.is_64_bit or len(data) < 64:
        return False
    start, count = struct.unpack_from(header.byte_order + "40xQ12xH", data)
    rows = data[start : start + 64 * count]
    flags = struct.iter_unpack(header.byte_order + "8xQ48x", rows[: len(rows) // 64 * 64])
    return b".zdebug_" in data or any(each & _COMPRESSED for (each,) in flags)


def _read_contents(data: bytes, header: ElfHeader) -> ElfContents:
    def part(offset: int, size: int) -> bytes:
        if size and offset + size > len(data):
            raise ValueError(f"it is cut short: {len(data):,} bytes of at least {offset + size:,}")
        return data[offset : offset + size]

    def rows(layout: str, offset: int, size: int) -> list[tuple[int, ...]]:
        return list(struct.iter_unpack(header.byte_order + layout, part(offset, size)))

    def text(strings: bytes, start: int) -> str:
        return strings[start : strings.find(0, start)].decode(errors="surrogateescape")

    ((segments_at, sections_at, segment_count, section_count),) = rows("32xQQ8xH2xH2x", 0, 64)
    # Mapping a segment that lies past the end of the file ends the process with SIGBUS.
    for offset, size in rows("8xQ16xQ16x", segments_at, 56 * segment_count):
        part(offset + size - 1, min(size, 1))
    sections = rows("4xI16xQQI20x", sections_at, 64 * section_count)
    exported = _DYNAMIC_SYMBOL_TABLE if header.file_type == TYPE_LIBRARY else _SYMBOL_TABLE
    functions = None
    imports: frozenset[str] = frozenset()
    needed: tuple[str, ...] = ()
    search_paths: tuple[tuple[int, str], ...] = ()
    places: dict[str, int] = {}
    for kind, offset, size, strings_index in sections:
        if kind not in (exported, _DYNAMIC):
            continue
        strings = part(*sections[strings_index][1:3])
        if kind == _DYNAMIC:
            tags = rows("qQ", offset, size)
            needed = tuple(text(strings, value) for tag, value in tags if tag == NEEDED)
            search_paths = tuple((tag, text(strings, value)) for tag, value in tags if tag in (RPATH, RUNPATH))
        else:
            symbols = rows("IBxHQ8x", offset, size)
            imports = frozenset(text(strings, name) for name, _, section, _ in symbols if name and not section)
            own = [row for row in symbols if row[2] and row[1] in _EXPORTED_FUNCTIONS]
            if strings.isascii():  # a linked library has a thousand names, and this spares a call for each
                whole = strings.decode()
                names = [whole[row[0] : whole.find("\0", row[0])] for row in own]
            else:
                names = [text(strings, row[0]) for row in own]
            functions = frozenset(names)
            if len(functions) == len(own):  # else some have several versions, and the loader chooses
                places = {name: row[3] for name, row in zip(names, own, strict=True) if row[1] & 15 == _FUNCTION}
    return ElfContents(functions, needed, imports, places, search_paths)
