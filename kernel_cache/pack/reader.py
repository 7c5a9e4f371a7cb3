"""The path of a hit: reading an entry that kcache wrote and nobody has touched.

Everything else, from foreign JSON to damage, falls through to `careful`, which alone words the errors.
"""

import os
from hashlib import sha256

from orjson import loads

from kernel_cache.pack.files import MAX_BINARY_BYTES, READ_FLAGS, read_start
from kernel_cache.pack.names import is_suffix
from kernel_cache.pack.pack import KernelPack
from kernel_cache.pack.seal import FORMAT, MEMBER, is_untouched

_SMALL_JSON_BYTES = 8192


def read_pack(path: str) -> KernelPack:
    """Read and verify the entry whose JSON is at `path`. Only an absent JSON is a FileNotFoundError."""
    descriptor = os.open(path, READ_FLAGS)
    try:
        raw, modified = os.pread(descriptor, _SMALL_JSON_BYTES, 0), os.fstat(descriptor).st_mtime
    except OSError:  # such as a FIFO, which `pread` leaves undisturbed
        raw, modified = b"", 0.0
    finally:
        os.close(descriptor)
    if is_untouched(raw) and len(raw) < _SMALL_JSON_BYTES and path[-5:] == ".json":
        try:
            document = loads(raw)
            member = document[MEMBER]
            suffix = member["suffix"]
            size = member["size"]
            if (
                member["format"] == FORMAT
                and not member["requires"]
                and "files" not in member
                and size <= MAX_BINARY_BYTES
                and is_suffix(suffix)
            ):
                base = path[:-5]
                # One byte more than expected, so that a file that has grown fails its hash.
                binary = read_start(base + suffix, size + 1)
                digest = sha256(binary).hexdigest()
                if digest == document["sha256"] and len(binary) == size:
                    pack = KernelPack(base.rpartition("/")[2], path, raw, document, binary, digest, suffix)
                    pack._used_at = modified
                    return pack
        except (OSError, LookupError, TypeError, ValueError):
            pass
    from kernel_cache.pack.careful import read_carefully

    pack = read_carefully(path)
    pack._used_at = modified
    return pack
