"""The dynamic loader's index of libraries, which `ldconfig` writes.

Two hosts of one image often have different files, so a build depends only on what it says of the build's libraries.
"""

import struct
from contextlib import suppress

PATH = "/etc/ld.so.cache"

# Before glibc 2.32, a table in an older format comes first. Offsets count from the start of this header.
_MAGIC = b"glibc-ld.so.cache1.1"
_HEADER = struct.Struct("=20xI24x")  # the number of rows
_ROW = struct.Struct("=4xII12x")  # the offsets of a library's name and of its path


def read_index() -> dict[str, list[str]]:
    """Return the paths that the loader has for each name, in its order. There are none if it has no index."""
    index: dict[str, list[str]] = {}
    with suppress(OSError, ValueError, struct.error), open(PATH, "rb") as file:
        data = file.read()
        data = data[data.index(_MAGIC) :]
        text = data.decode("latin-1")
        (count,) = _HEADER.unpack_from(data)
        for name, path in _ROW.iter_unpack(data[_HEADER.size : _HEADER.size + count * _ROW.size]):
            index.setdefault(text[name : text.index("\0", name)], []).append(text[path : text.index("\0", path)])
    return index
