"""The path of a hit: reading an entry that kcache wrote and nobody has touched.

Everything else, from foreign JSON to damage, falls through to `read.py`, which alone words the errors.
"""

import os
from hashlib import sha256
from types import MappingProxyType

from kernel_cache.errors import DamagedError
from kernel_cache.pack.contents import NO_FILES, Contents
from kernel_cache.pack.files import MAX_BINARY_BYTES, MAX_JSON_BYTES, READ_FLAGS, Source
from kernel_cache.pack.member import MEMBER, parse_untouched
from kernel_cache.pack.names import BINARY_SUFFIXES, FILES_SUFFIX, is_file_name, is_suffix


def read_json(path: str, source: Source) -> tuple[bytes, float] | None:
    """Return a JSON file's bytes and its modification time, or None if it is absent. An odd file reads as empty."""
    if not source.is_on_disk:
        return source.start(path, MAX_JSON_BYTES), 0.0
    try:
        descriptor = os.open(path, READ_FLAGS)
    except FileNotFoundError:  # caught here, since each hit in a layer comes after one
        return None
    try:
        status = os.fstat(descriptor)
        return os.pread(descriptor, size if (size := status.st_size) <= MAX_JSON_BYTES else 0, 0), status.st_mtime
    except OSError:  # such as a FIFO, which `pread` leaves undisturbed
        return b"", 0.0
    finally:
        os.close(descriptor)


def read_untouched(
    path: str, raw: bytes, source: Source, used_at: float = 0.0, binary: bytes | None = None
) -> Contents | None:
    """Verify the entry whose JSON is `raw`, if all of it is as kcache wrote it. The caller may have its binary."""
    document = parse_untouched(raw)
    if document is None:
        return None
    try:
        member = document[MEMBER]
        base, suffix, size = path[:-5], member["suffix"], member["size"]
        if size > MAX_BINARY_BYTES or (suffix not in BINARY_SUFFIXES and not is_suffix(suffix)):
            return None
        if binary is None:
            binary = source.start(base + suffix, size + 1)  # one byte more, so that a file that has grown fails
        digest = sha256(binary).hexdigest()
        if digest != document["sha256"] or len(binary) != size:
            return None
        files = NO_FILES
        if "files" in member:
            extra: dict[str, bytes] = {}
            for label, record in member["files"].items():
                if record["size"] > MAX_BINARY_BYTES or not is_file_name(label):
                    return None
                extra[label] = data = source.start(f"{base}{FILES_SUFFIX}/{label}", record["size"] + 1)
                if sha256(data).hexdigest() != record["sha256"]:
                    return None
            files = MappingProxyType(extra)
    except (OSError, LookupError, TypeError, ValueError, AttributeError, MemoryError, DamagedError):
        return None
    fields = (base.rpartition("/")[2], path, raw, document, binary, digest, suffix, files, None, source, used_at)
    return tuple.__new__(Contents, fields)  # quicker than the constructor, and every hit comes here
