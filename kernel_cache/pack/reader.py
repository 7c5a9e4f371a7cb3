"""The path of a hit: reading an entry that kcache wrote and nobody has touched.

Everything else, from foreign JSON to damage, falls through to `careful`, which alone words the errors.
"""

import os
from hashlib import sha256
from types import MappingProxyType

from orjson import loads

from kernel_cache.errors import DamagedError
from kernel_cache.pack.files import DISK, MAX_BINARY_BYTES, MAX_JSON_BYTES, READ_FLAGS, Files, read_start
from kernel_cache.pack.names import BINARY_SUFFIXES, FILES_SUFFIX, is_file_name, is_suffix
from kernel_cache.pack.pack import KernelPack
from kernel_cache.pack.seal import FORMAT, MEMBER, check_seal, is_untouched

_SMALL_JSON_BYTES = 8192
_CHUNK_BYTES = 1 << 18


def read_pack(path: str) -> KernelPack:
    """Read and verify the entry whose JSON is at `path`. Only an absent JSON is a FileNotFoundError."""
    descriptor = os.open(path, READ_FLAGS)
    try:
        status = os.fstat(descriptor)
        raw = os.pread(descriptor, size if (size := status.st_size) <= MAX_JSON_BYTES else 0, 0)
        modified = status.st_mtime
    except OSError:  # such as a FIFO, which `pread` leaves undisturbed
        raw, modified = b"", 0.0
    finally:
        os.close(descriptor)
    pack = read_untouched(path, raw, DISK) if path[-5:] == ".json" else None
    if pack is None:
        from kernel_cache.pack.careful import read_carefully

        pack = read_carefully(path)
    pack._used_at = modified
    return pack


def read_pack_from(path: str, files: Files) -> KernelPack:
    """Like `read_pack`, for files that are not on disk."""
    from kernel_cache.pack.careful import read_carefully

    try:
        pack = read_untouched(path, files.read(path, MAX_JSON_BYTES), files)
    except DamagedError:
        pack = None
    pack = pack or read_carefully(path, files)
    pack._is_brought_in = True
    return pack


def verify_untouched(path: str) -> int | None:
    """The size of an entry's binary, if the entry is as kcache wrote it and has no further files.

    The binary goes through one small buffer, which stays in the processor's cache, and is not kept.
    """
    from kernel_cache.pack.json_info import KernelJsonInfo

    try:
        raw = read_start(path, _SMALL_JSON_BYTES)
        document = loads(raw) if len(raw) < _SMALL_JSON_BYTES and is_untouched(raw) else {}
        member = document[MEMBER]
        suffix, size = member["suffix"], member["size"]
        is_plain = member["format"] == FORMAT and not member["requires"] and "files" not in member
        if not (is_plain and size <= MAX_BINARY_BYTES and is_suffix(suffix)):
            return None
        # A checksum says nothing of what another writer put under it.
        check_seal(raw, document, path)
        KernelJsonInfo.parse(document, path)
        descriptor = os.open(path[:-5] + suffix, READ_FLAGS)
        try:
            digest, buffer, done = sha256(), memoryview(bytearray(min(size + 1, _CHUNK_BYTES))), 0
            while done <= size and (count := os.preadv(descriptor, [buffer], done)):
                digest.update(buffer[:count])
                done += count
        finally:
            os.close(descriptor)
        return done if (done, digest.hexdigest()) == (size, document["sha256"]) else None
    except (OSError, LookupError, TypeError, ValueError, DamagedError):
        return None


def read_untouched(path: str, raw: bytes, files: Files, binary: bytes | None = None) -> KernelPack | None:
    """The pack whose JSON is `raw`, if all of it is as kcache wrote it. The caller may have its binary already."""
    if not is_untouched(raw):
        return None
    try:
        document = loads(raw)
        member = document[MEMBER]
        suffix = member["suffix"]
        size = member["size"]
        if member["format"] != FORMAT or member["requires"] or size > MAX_BINARY_BYTES:
            return None
        if suffix not in BINARY_SUFFIXES and not is_suffix(suffix):
            return None
        base = path[:-5]
        if binary is None:
            binary = files.start(base + suffix, size + 1)  # one byte more, so that a file that has grown fails
        digest = sha256(binary).hexdigest()
        if digest != document["sha256"] or len(binary) != size:
            return None
        pack = KernelPack(base.rpartition("/")[2], path, raw, document, binary, digest, suffix)
        pack._beside = files
        if "files" in member:
            further: dict[str, bytes] = {}
            pack._files = MappingProxyType(further)
            for label, record in member["files"].items():
                if record["size"] > MAX_BINARY_BYTES or not is_file_name(label):
                    return None
                further[label] = data = files.start(f"{base}{FILES_SUFFIX}/{label}", record["size"] + 1)
                if sha256(data).hexdigest() != record["sha256"]:
                    return None
    except (OSError, LookupError, TypeError, ValueError, AttributeError, DamagedError):
        return None
    return pack
