"""A pack as one run of bytes: MindSpore's layout, followed by our extra files.

size_t, JSON    size_t, binary    then, in order of their labels: size_t, extra file
"""

import struct
from dataclasses import replace
from hashlib import sha256

from kernel_cache.errors import DamagedError
from kernel_cache.pack.contents import Contents
from kernel_cache.pack.diagnose import describe_mismatch
from kernel_cache.pack.files import MAX_BINARY_BYTES, MAX_JSON_BYTES, Source
from kernel_cache.pack.json_info import KernelJsonInfo
from kernel_cache.pack.jsonio import parse_json
from kernel_cache.pack.member import MEMBER, check_seal, listed_files
from kernel_cache.pack.names import is_file_name
from kernel_cache.pack.read import expected_sha256, verified_files

_LENGTH = struct.Struct("N")
_SOURCE = "serialized pack"


def serialize(contents: Contents) -> bytes:
    parts = [contents.raw, contents.binary, *(contents.files[label] for label in sorted(contents.files))]
    return b"".join(piece for part in parts for piece in (_LENGTH.pack(len(part)), part))


def deserialize(data: bytes, source: Source) -> Contents:
    rest = memoryview(data).cast("B")

    def take(what: str, limit: int = MAX_BINARY_BYTES) -> bytes:
        nonlocal rest
        if len(rest) < _LENGTH.size:
            raise DamagedError(f"{_SOURCE}: is cut short before {what}")
        (size,), rest = _LENGTH.unpack_from(rest), rest[_LENGTH.size :]
        if size > limit:
            raise DamagedError(f"{_SOURCE}: {what} is {size:,} bytes, past the limit of {limit >> 20:,} MiB")
        if size > len(rest):
            raise DamagedError(f"{_SOURCE}: is cut short: {what} has {len(rest):,} bytes of {size:,}")
        part, rest = bytes(rest[:size]), rest[size:]
        return part

    raw = take("the JSON", MAX_JSON_BYTES)
    document = parse_json(raw, _SOURCE)
    if not isinstance(document, dict):
        raise DamagedError(f"{_SOURCE}: its JSON is not an object")
    check_seal(raw, document, _SOURCE)
    info = KernelJsonInfo.parse(document, _SOURCE)
    binary = take("the binary")
    digest = sha256(binary).hexdigest()
    if digest == info.obj_sha256 and MEMBER not in document:
        info = replace(info, bin_file_suffix=".o")
    suffix = info.bin_file_suffix
    if digest != expected_sha256(info, suffix):
        raise DamagedError(describe_mismatch(_SOURCE, binary, expected_sha256(info, suffix), "its JSON", None))
    taken = {label: take(f"the file {label!r}") for label in sorted(listed_files(document, _SOURCE))}
    files = verified_files(document, _SOURCE, "", lambda label, _size: taken[label])
    if rest:
        raise DamagedError(f"{_SOURCE}: has {len(rest):,} bytes after its end")
    names = (info.bin_file_name, info.kernel_name.rpartition("_kernel")[0], info.kernel_name)
    name = next((each for each in names if each and is_file_name(each)), "unnamed")
    return Contents(name, None, raw, document, binary, digest, suffix, files, info, source)
