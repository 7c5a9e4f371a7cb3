"""An entry as a remote holds it: the object `NAME.kpack`, and pieces for each large file.

A list of files is, for each file, its relative path in UTF-8 and its bytes, each behind its length as 8 bytes,
little-endian. The object starts with `kcache pack N` and a newline.

    Version 1, which is only read: a list of all the entry's files.
    Version 2: the head's length as 8 bytes, the head, and the body. Each is a list of files in one zstd frame.
        The head has what a listing needs: a table with the path "", the JSON and the compile request.
        The table is `{PATH: [SIZE, SHA256]}` for each file in pieces, and `[SIZE, null]` for a binary that is not.

The files are in a bundle's order, and the body has the small ones that the head lacks. A frame must state its plain
size, and have a window of at most 8 MiB. Hashes and signatures cover the plain bytes.
"""

import re
import struct
from collections.abc import Generator, Iterable
from hashlib import sha256
from typing import NamedTuple

import orjson

from kernel_cache.errors import DamagedError, NewerFormatError
from kernel_cache.pack.files import MAX_BINARY_BYTES, MAX_JSON_BYTES, MAX_OBJECT_BYTES, too_large
from kernel_cache.pack.names import FILES_SUFFIX, REQUEST_LABEL
from kernel_cache.store.formats.compression import Decompressing, compress, cut_short
from kernel_cache.store.formats.pieces import PIECE_BYTES, LargeFile
from kernel_cache.store.formats.portable import NamedFiles
from kernel_cache.store.sharing import LEAST_SHARED_BYTES

OBJECT_SUFFIX = ".kpack"
_TAG = b"kcache pack "
_FIRST, _SECOND = _TAG + b"1\n", _TAG + b"2\n"
_LENGTH = struct.Struct("<Q")
_HEAD_START = len(_SECOND) + _LENGTH.size
_PEEK_BYTES = 2048  # holds most JSON with what follows it, and next to nothing of a binary
_LONGEST_PATH = 4096
_MOST_HEAD_BYTES = 64 << 20
_MOST_FILES = 100_000  # more than an entry's JSON has room to list
_BODY_BUDGET = 900_000  # so that, with its head, the object is no larger than a piece


class Encoded(NamedTuple):
    """An entry's object, and the files whose pieces must be on the remote before it."""

    data: bytes
    large_files: dict[LargeFile, bytes]


class Decoded(NamedTuple):
    """The files that an object holds, and those that are in pieces, by their paths."""

    files: dict[str, bytes]
    large_files: dict[str, LargeFile]


class Outline(NamedTuple):
    """What a listing reads: the sizes of some files, JSON first, and the bytes of those that describe it."""

    sizes: dict[str, int]
    texts: dict[str, bytes]
    large_files: dict[str, LargeFile]


def encode_object(files: NamedFiles) -> Encoded:
    """Encode an entry's files, of which the JSON is the first and the binary the second."""
    (json_path, _), (binary_path, binary) = files[:2]
    size = sum(len(data) for _, data in files)
    if size > MAX_OBJECT_BYTES:
        raise too_large(json_path, size, MAX_OBJECT_BYTES)
    name = json_path.removesuffix(".json")
    describing = (json_path, name + ".info", f"{name}{FILES_SUFFIX}/{REQUEST_LABEL}")
    table: dict[str, tuple[int, str | None]] = {binary_path: (len(binary), None)}
    head, body, large_files = [], [], {}
    room = _BODY_BUDGET
    for path, data in files:
        if path in describing and len(data) <= MAX_JSON_BYTES:
            head.append((path, data))
        # Pieces cost a hit another round trip, in which more than this many bytes would have arrived.
        elif (taken := _room_taken(data)) <= min(LEAST_SHARED_BYTES, room):
            body.append((path, data))
            room -= taken
        else:
            file = LargeFile(sha256(data).hexdigest(), len(data))
            table[path] = (file.size, file.sha256)
            large_files[file] = data
    packed_head = compress(_joined([("", orjson.dumps(table)), *head]), with_checksum=True)
    return Encoded(
        b"".join([_SECOND, _LENGTH.pack(len(packed_head)), packed_head, compress(_joined(body))]), large_files
    )


def decode_object(shown: str, data: bytes) -> Decoded:
    """Take an object apart. Nothing is verified yet."""
    if _is_first_version(shown, data):
        return Decoded(_read_files(shown, _Plain(shown, data, len(_FIRST))), {})
    head_end = _head_end(shown, data)
    outline = _read_head(shown, data[_HEAD_START:head_end])
    room = MAX_OBJECT_BYTES - sum(file.size for file in outline.large_files.values())
    body = _read_files(shown, Decompressing(shown, memoryview(data)[head_end:], room))
    return Decoded(outline.texts | body, outline.large_files)


def read_outline(shown: str, size: int, *, with_requests: bool) -> Generator[tuple[int, int], bytes, Outline]:
    """Read what describes an entry, and none of its binary.

    It yields each range that it needs, as a start and a length, and is sent its bytes. So the caller can ask for the
    ranges of many objects at once.
    """
    start = yield 0, _PEEK_BYTES
    if _is_first_version(shown, start):
        return (yield from _outline_of_first_version(shown, size, start, with_requests))
    head_end = _head_end(shown, start)
    if head_end >= min(size, _MOST_HEAD_BYTES):
        raise cut_short(shown)
    if head_end > len(start):
        start += yield len(start), head_end - len(start)
    return _read_head(shown, start[_HEAD_START:head_end])


def _room_taken(data: bytes) -> int:
    """Return about how much of the body a file would fill. Only one whose size leaves that open is compressed."""
    if LEAST_SHARED_BYTES < len(data) <= PIECE_BYTES:
        return len(compress(data))
    return len(data)


def _joined(files: Iterable[tuple[str, bytes]]) -> bytes:
    parts = (part for path, data in files for part in (path.encode(), data))
    return b"".join(each for part in parts for each in (_LENGTH.pack(len(part)), part))


class _Plain:
    """Reads bytes that are not compressed, as `Decompressing` does those that are."""

    def __init__(self, shown: str, data: bytes, start: int) -> None:
        self._shown, self._data = shown, data
        self.left = len(data) - start

    def read(self, size: int) -> bytes:
        if size > self.left:
            raise cut_short(self._shown)
        start = len(self._data) - self.left
        self.left -= size
        return self._data[start : start + size]


def _read_files(shown: str, reader: _Plain | Decompressing) -> dict[str, bytes]:
    def next_part() -> bytes:
        return reader.read(_LENGTH.unpack(reader.read(_LENGTH.size))[0])

    files: dict[str, bytes] = {}
    while reader.left:
        path = next_part().decode(errors="replace")
        if path in files or len(files) >= _MOST_FILES:
            raise cut_short(shown)
        files[path] = next_part()
    return files


def _head_end(shown: str, start: bytes) -> int:
    if len(start) < _HEAD_START:
        raise cut_short(shown)
    return _HEAD_START + int(_LENGTH.unpack_from(start, len(_SECOND))[0])


def _read_head(shown: str, head: bytes) -> Outline:
    texts = _read_files(shown, Decompressing(shown, head, _MOST_HEAD_BYTES))
    try:
        table = [(path, size, digest) for path, (size, digest) in orjson.loads(texts.pop("")).items()]
    except (LookupError, TypeError, ValueError, AttributeError):
        raise cut_short(shown) from None
    outline = Outline({path: len(text) for path, text in texts.items()}, texts, {})
    for path, size, digest in table:
        if type(size) is not int or not 0 <= size <= MAX_BINARY_BYTES:
            raise cut_short(shown)
        outline.sizes[path] = size
        if digest is not None:
            if not (isinstance(digest, str) and re.fullmatch("[0-9a-f]{64}", digest)):
                raise cut_short(shown)
            outline.large_files[path] = LargeFile(digest, size)
    if sum(outline.sizes.values()) > MAX_OBJECT_BYTES:
        raise too_large(shown, sum(outline.sizes.values()), MAX_OBJECT_BYTES)
    return outline


def _outline_of_first_version(
    shown: str, size: int, window: bytes, with_requests: bool
) -> Generator[tuple[int, int], bytes, Outline]:
    """Step from file to file. An Ascend kernel's `.info` is always read, since only that names its chip."""
    start = 0

    def take(at: int, length: int, limit: int) -> Generator[tuple[int, int], bytes, bytes]:
        nonlocal start, window
        if length <= limit and at + length > start + len(window):
            start, window = at, (yield at, length + _PEEK_BYTES // 4)
        if length > limit or at + length > min(start + len(window), size):
            raise cut_short(shown)
        return window[at - start : at - start + length]

    outline, at = Outline({}, {}, {}), len(_FIRST)
    while at != size and (with_requests or len(outline.sizes) < 2):
        (path_size,) = _LENGTH.unpack((yield from take(at, _LENGTH.size, _LENGTH.size)))
        header = yield from take(at + _LENGTH.size, path_size + _LENGTH.size, _LONGEST_PATH)
        path, (length,) = header[:path_size].decode(errors="replace"), _LENGTH.unpack(header[path_size:])
        at += _LENGTH.size + len(header)
        if path in outline.sizes or at + length > size:
            raise cut_short(shown)
        if not outline.sizes or path.endswith(".info"):
            outline.texts[path] = text = yield from take(at, length, MAX_JSON_BYTES)
            with_requests = with_requests or b'"magic":' in text
        outline.sizes[path] = length
        at += length
    return outline


def _is_first_version(shown: str, start: bytes) -> bool:
    """Tell the two known versions apart, and refuse all else."""
    if start.startswith((_FIRST, _SECOND)):
        return start.startswith(_FIRST)
    if start.startswith(_TAG) and start[len(_TAG) : _PEEK_BYTES].partition(b"\n")[0].isdigit():
        raise NewerFormatError(f"{shown}: has a later format; upgrade kcache")
    raise DamagedError(f"{shown}: is not an entry that kcache stored")
