"""Giving `$ORIGIN` its meaning for a library that is loaded from memory, and so is in no folder.

A stand-in is loaded first: a library without code that needs the same libraries, and has the folder spelt out in
its search path. The dynamic loader finds them by its own rules, and knows them by name when the real one asks.
"""

import os
import re
import struct
from functools import cache

from kernel_cache.pack.binary import elf

_ORIGIN = re.compile(r"\$(?:ORIGIN\b|\{ORIGIN\})")
_HEADER, _SEGMENT, _TAG = struct.Struct("=20sI3QI6H"), struct.Struct("=2I6Q"), struct.Struct("=qQ")
_LOAD, _DYNAMIC, _STACK = 1, 2, 0x6474E551
_HASH, _STRINGS, _SYMBOLS, _STRINGS_SIZE, _SYMBOL_SIZE = 4, 5, 6, 10, 11
_READ_WRITE, _SYMBOL_BYTES, _LARGEST_PAGE = 6, 24, 1 << 16
_EMPTY_HASH_TABLE = struct.pack("=4I", 1, 1, 0, 0)


def uses_origin(contents: elf.ElfContents) -> bool:
    return any(_ORIGIN.search(path) for _, path in contents.search_paths)


def stand_in(binary: bytes, contents: elf.ElfContents, folder: str) -> bytes:
    """Return a library that needs what `binary` needs, and looks for it as `binary` would if it lay in `folder`."""
    spelt = _spelling(os.path.realpath(folder))
    texts = [(elf.NEEDED, name) for name in contents.needed]
    texts += [(tag, _ORIGIN.sub(lambda _: spelt, path)) for tag, path in contents.search_paths]
    strings, tags = b"\0", []
    for tag, text in texts:
        tags.append((tag, len(strings)))
        strings += os.fsencode(text) + b"\0"
    # The file is its header, three segments, one null symbol, the hash table, the tags and the strings.
    symbols_at = _HEADER.size + 3 * _SEGMENT.size
    hash_at = symbols_at + _SYMBOL_BYTES
    tags_at = hash_at + len(_EMPTY_HASH_TABLE)
    tags += [(_HASH, hash_at), (_SYMBOLS, symbols_at), (_SYMBOL_SIZE, _SYMBOL_BYTES), (_STRINGS_SIZE, len(strings))]
    tags_size = (len(tags) + 2) * _TAG.size
    tags += [(_STRINGS, tags_at + tags_size), (0, 0)]
    size = tags_at + tags_size + len(strings)
    identity, version, _, _, _, flags, *_ = _HEADER.unpack_from(binary)
    parts = [
        _HEADER.pack(identity, version, 0, _HEADER.size, 0, flags, _HEADER.size, _SEGMENT.size, 3, 0, 0, 0),
        _SEGMENT.pack(_LOAD, _READ_WRITE, 0, 0, 0, size, size, _LARGEST_PAGE),
        _SEGMENT.pack(_DYNAMIC, _READ_WRITE, tags_at, tags_at, tags_at, tags_size, tags_size, 8),
        _SEGMENT.pack(_STACK, _READ_WRITE, 0, 0, 0, 0, 0, 16),  # without it, every stack would become executable
        bytes(_SYMBOL_BYTES),
        _EMPTY_HASH_TABLE,
        *(_TAG.pack(*tag) for tag in tags),
    ]
    return b"".join(parts) + strings


@cache
def _spelling(folder: str) -> str:
    """A search path cannot quote `:` or `$`, so a folder with either goes by a descriptor, which stays open."""
    return f"/proc/self/fd/{os.open(folder, os.O_PATH)}" if re.search("[:$]", folder) else folder
