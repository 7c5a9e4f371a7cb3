"""An entry as it travels, in a bundle or to a remote.

On a remote it is one object, `NAME.kpack`: `kcache pack 1` and a newline, then for each file of the entry its
relative path in UTF-8 and its bytes, each behind its length as 8 bytes, little-endian.
"""

import struct
from collections.abc import Callable, Generator
from hashlib import sha256
from typing import TYPE_CHECKING, NamedTuple

from kernel_cache.errors import DamagedError, KernelCacheError, NewerFormatError, NotAKernelError
from kernel_cache.pack.files import MAX_JSON_BYTES, MAX_OBJECT_BYTES, OffDiskSource, absent, too_large
from kernel_cache.pack.member import Member
from kernel_cache.pack.names import FILES_SUFFIX
from kernel_cache.pack.pack import KernelPack, read_pack, why_past_limit
from kernel_cache.store.formats.signatures import without_history

if TYPE_CHECKING:
    from kernel_cache.store.formats.signing import Signer

OBJECT_SUFFIX = ".kpack"
_TAG, _VERSION = b"kcache pack ", b"1\n"
_LENGTH = struct.Struct("<Q")
_PEEK_BYTES = 2048  # holds most JSON with what follows it, and next to nothing of a binary
_LONGEST_PATH = 4096

NamedFiles = list[tuple[str, bytes]]  # each file's relative path and bytes


def can_travel(name: str) -> bool:
    """Whether every ZIP tool and object store gives this path back unchanged."""
    return name.isprintable() and "\\" not in name


def portable_files(
    name: str, pack: KernelPack, signer: "Signer | None", *, is_timed: bool = True, fallback_info: bytes | None = None
) -> NamedFiles:
    """The JSON, the binary, then the rest. The JSON says that the entry is imported, wherever it lands."""
    info, stem = pack.read_info() or fallback_info, name.rpartition("/")[2]
    if info is not None and len(info) > MAX_JSON_BYTES:
        info = None  # a reader would refuse the entry for it, and nothing needs it in order to load
    fields = Member(origin="imported", info_sha256=None if info is None else sha256(info).hexdigest())
    if pack.member.get("info_sha256") != fields["info_sha256"]:
        fields["signed_by"] = None
    if not is_timed:
        fields["build_ms"] = None
    sealed = pack.sealed(stem, **fields)
    if not is_timed:
        sealed = without_history(sealed)
    if signer is not None:
        sealed = signer.signed(name, sealed)
    if reason := why_past_limit(sealed):
        raise KernelCacheError(reason)
    files = [(name + ".json", sealed.raw), (name + pack.suffix, pack.binary)]
    files += [(f"{name}{FILES_SUFFIX}/{label}", data) for label, data in sorted(pack.files.items())]
    if info is not None:
        files.append((name + ".info", info))
    if not all(can_travel(path) for path, _ in files):
        raise KernelCacheError(f"{name}: a name with a backslash or a character that cannot be printed cannot travel")
    return files


def encode_object(files: NamedFiles) -> bytes:
    parts = (part for path, data in files for part in (path.encode(), data))
    pieces = [_TAG + _VERSION, *(piece for part in parts for piece in (_LENGTH.pack(len(part)), part))]
    size = sum(map(len, pieces))
    if size > MAX_OBJECT_BYTES:  # found before joining, which would take as much memory again
        raise too_large(files[0][0], size, MAX_OBJECT_BYTES)
    return b"".join(pieces)


def decode_object(place: str, name: str, data: bytes) -> KernelPack:
    """The verified pack. `place` is the remote's, and ends with a slash."""
    shown = f"{place}{name}{OBJECT_SUFFIX}"
    _check_tag(shown, data)
    parts, at = [], len(_TAG + _VERSION)
    while at + _LENGTH.size <= len(data):
        start = at + _LENGTH.size
        at = start + _LENGTH.unpack_from(data, at)[0]
        parts.append(data[start:at])
    if at != len(data) or len(parts) % 2:
        raise DamagedError(f"{shown}: is cut short or damaged")
    files = {place + path.decode(errors="replace"): part for path, part in zip(parts[::2], parts[1::2], strict=True)}
    try:
        return read_pack(f"{place}{name}.json", FetchedFiles(lambda path, _limit: files.get(path)))
    except (FileNotFoundError, NotAKernelError):
        raise DamagedError(f"{shown}: does not hold the entry of its name") from None


class Outline(NamedTuple):
    """The sizes of an object's files, JSON first, as far as it was read, and the bytes of those that describe it."""

    sizes: dict[str, int]
    texts: dict[str, bytes]


def read_outline(shown: str, size: int, *, with_requests: bool) -> Generator[tuple[int, int], bytes, Outline]:
    """Read an object's JSON and, `with_requests`, each `.info`, and step over the rest.

    An Ascend kernel's `.info` is always read, since only that names its chip.

    It yields each range that it needs, as a start and a length, and is sent its bytes. So the caller can ask for the
    ranges of many objects at once.
    """
    start, window = 0, (yield 0, _PEEK_BYTES)
    _check_tag(shown, window)

    def take(at: int, length: int, limit: int) -> Generator[tuple[int, int], bytes, bytes]:
        nonlocal start, window
        if length <= limit and at + length > start + len(window):
            start, window = at, (yield at, length + _PEEK_BYTES // 4)
        if length > limit or at + length > min(start + len(window), size):
            raise DamagedError(f"{shown}: is cut short or damaged")
        return window[at - start : at - start + length]

    outline, at = Outline({}, {}), len(_TAG + _VERSION)
    while at != size and (with_requests or len(outline.sizes) < 2):
        (path_size,) = _LENGTH.unpack((yield from take(at, _LENGTH.size, _LENGTH.size)))
        header = yield from take(at + _LENGTH.size, path_size + _LENGTH.size, _LONGEST_PATH)
        path, (length,) = header[:path_size].decode(errors="replace"), _LENGTH.unpack(header[path_size:])
        at += _LENGTH.size + len(header)
        if path in outline.sizes or at + length > size:
            raise DamagedError(f"{shown}: is cut short or damaged")
        if not outline.sizes or path.endswith(".info"):
            outline.texts[path] = text = yield from take(at, length, MAX_JSON_BYTES)
            with_requests = with_requests or b'"magic":' in text
        outline.sizes[path] = length
        at += length
    return outline


def _check_tag(shown: str, start: bytes) -> None:
    if not start.startswith(_TAG + _VERSION):
        if start.startswith(_TAG) and start[len(_TAG) : _PEEK_BYTES].partition(b"\n")[0].isdigit():
            raise NewerFormatError(f"{shown}: has a later format; upgrade kcache")
        raise DamagedError(f"{shown}: is not an entry that kcache stored")


def check_info(pack: KernelPack) -> None:
    if pack.member.get("info_sha256") is not None and pack.read_info() is None:
        raise DamagedError(f"{pack.path}: its .info is missing, or does not match its sha256")


class FetchedFiles(OffDiskSource):
    """The files of one entry of a remote. `fetch` is asked once for each, and may refuse past `limit` bytes."""

    def __init__(self, fetch: Callable[[str, int], bytes | None]) -> None:
        super().__init__()
        self._fetch = fetch
        self._files: dict[str, bytes | None] = {}

    def read(self, path: str, limit: int) -> bytes:
        if path not in self._files:
            self._files[path] = self._fetch(path, limit)
        if (data := self._files[path]) is None:
            raise absent(path)
        if len(data) > limit:
            raise too_large(path, len(data), limit)
        return data
