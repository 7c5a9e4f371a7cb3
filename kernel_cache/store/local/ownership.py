"""Telling kcache's files from the user's, where a plain name such as `add` could be either's.

A key's name holds a hash, so every file of that name is ours. Under a plain name a kernel's JSON says which files
are its own. If that JSON is lost, a stamp says so: an extended attribute with the hash of what kcache wrote. Where
the file system keeps no such attributes, a file that is in doubt stays, and the kernel is not cached.

The attribute is `user.kcache`: the size, a space, and the xxh3-128 of the bytes in hex.
"""

import os
from collections.abc import Collection, Mapping
from contextlib import suppress

from xxhash import xxh3_128_hexdigest

from kernel_cache.errors import DamagedError
from kernel_cache.pack.files import MAX_BINARY_BYTES, read_file

_STAMP = "user.kcache"


def stamp(path: str, data: bytes) -> None:
    """Record on a file that kcache wrote these bytes to it."""
    with suppress(OSError):
        os.setxattr(path, _STAMP, _stamp_for(data))


def is_stamped(path: str) -> bool:
    """Whether the file still holds what kcache wrote to it."""
    with suppress(OSError, DamagedError):
        found = os.getxattr(path, _STAMP, follow_symlinks=False)
        size = os.stat(path).st_size
        return found.startswith(b"%d " % size) and found == _stamp_for(read_file(path, MAX_BINARY_BYTES))
    return False


def is_safe_to_overwrite(path: str, data: bytes) -> bool:
    """Whether nothing of the user's is lost if `data` is written at this path."""
    if not os.path.lexists(path) or is_stamped(path):
        return True
    with suppress(OSError, DamagedError):
        return read_file(path, len(data)) == data
    return False


def first_in_the_way(files: Mapping[str, bytes], replaceable: Collection[str]) -> str | None:
    """Return the first of the paths at which writing would lose a file, other than those that are `replaceable`."""
    for path, data in files.items():
        if path not in replaceable and not is_safe_to_overwrite(path, data):
            return path
    return None


def _stamp_for(data: bytes) -> bytes:
    """The size comes first, so that a file which has grown need not be read."""
    return f"{len(data)} {xxh3_128_hexdigest(data)}".encode()
