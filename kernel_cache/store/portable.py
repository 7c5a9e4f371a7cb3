"""An entry as it travels, in a bundle or to a remote.

On a remote it is one object, `NAME.kpack`: `kcache pack 1` and a newline, then for each file of the entry its
relative path in UTF-8 and its bytes, each behind its length as 8 bytes, little-endian.
"""

import struct
from hashlib import sha256
from typing import TYPE_CHECKING, Any

from kernel_cache.errors import DamagedError, KernelCacheError, NewerFormatError, NotAKernelError
from kernel_cache.pack.canonical import encode
from kernel_cache.pack.files import OtherFiles, absent, too_large
from kernel_cache.pack.names import FILES_SUFFIX
from kernel_cache.pack.pack import KernelPack
from kernel_cache.pack.reader import read_pack_from
from kernel_cache.pack.request import info_of
from kernel_cache.pack.seal import MEMBER

if TYPE_CHECKING:
    from kernel_cache.store.signing import Signer

OBJECT_SUFFIX = ".kpack"
MAX_OBJECT_BYTES = 2 << 30
_TAG, _VERSION = b"kcache pack ", b"1\n"
_UNSIGNED_FIELDS = ("origin", "build_ms", "signed_by", "checksum", "file_checksum")
_LENGTH = struct.Struct("<Q")

EntryFiles = list[tuple[str, bytes]]


def can_travel(name: str) -> bool:
    """Whether every ZIP tool and object store gives this path back unchanged."""
    return name.isprintable() and "\\" not in name


def portable_files(
    name: str, pack: KernelPack, signer: "Signer | None", *, is_timed: bool = True, fallback_info: bytes | None = None
) -> EntryFiles:
    """The JSON, the binary, then the rest. The JSON says that the entry is imported, wherever it lands."""
    info, stem = info_of(pack) or fallback_info, name.rpartition("/")[2]
    fields: dict[str, Any] = {"origin": "imported", "info_sha256": None if info is None else sha256(info).hexdigest()}
    member = pack._member()
    if member.get("info_sha256") != fields["info_sha256"]:
        fields["signed_by"] = None
    if not is_timed:
        fields["build_ms"] = None
    sealed = pack._sealed(stem, None, **fields)
    sealed = sealed if signer is None else signer.signed(name, sealed)
    files = [(name + ".json", sealed._raw), (name + pack.suffix, pack.binary)]
    files += [(f"{name}{FILES_SUFFIX}/{label}", data) for label, data in sorted(pack.files.items())]
    files += [] if info is None else [(name + ".info", info)]
    if not all(can_travel(path) for path, _ in files):
        raise KernelCacheError(f"{name}: a name with a backslash or a character that cannot be printed cannot travel")
    return files


def encode_object(files: EntryFiles) -> bytes:
    parts = (part for path, data in files for part in (path.encode(), data))
    data = b"".join([_TAG + _VERSION, *(piece for part in parts for piece in (_LENGTH.pack(len(part)), part))])
    if len(data) > MAX_OBJECT_BYTES:
        raise too_large(files[0][0], len(data), MAX_OBJECT_BYTES)
    return data


def decode_object(place: str, name: str, data: bytes) -> KernelPack:
    """The verified pack. `place` is the remote's, and ends with a slash."""
    shown = f"{place}{name}{OBJECT_SUFFIX}"
    if not data.startswith(_TAG + _VERSION):
        if data.startswith(_TAG) and data[len(_TAG) :].partition(b"\n")[0].isdigit():
            raise NewerFormatError(f"{shown}: has a later format; upgrade kcache")
        raise DamagedError(f"{shown}: is not an entry that kcache stored")
    parts, at = [], len(_TAG + _VERSION)
    while at + _LENGTH.size <= len(data):
        start = at + _LENGTH.size
        at = start + _LENGTH.unpack_from(data, at)[0]
        parts.append(data[start:at])
    if at != len(data) or len(parts) % 2:
        raise DamagedError(f"{shown}: is cut short or damaged")
    files = _Held(
        {place + path.decode(errors="replace"): part for path, part in zip(parts[::2], parts[1::2], strict=True)}
    )
    try:
        return read_pack_from(f"{place}{name}.json", files)
    except (FileNotFoundError, NotAKernelError):
        raise DamagedError(f"{shown}: does not hold the entry of its name") from None


def signers_of(pack: KernelPack) -> dict[str, str]:
    signatures = pack._member().get("signed_by")
    return signatures if isinstance(signatures, dict) else {}


def signed_metadata(pack: KernelPack) -> bytes:
    """The whole JSON, less the fields that change when an entry is copied."""
    member = {field: value for field, value in pack._member().items() if field not in _UNSIGNED_FIELDS}
    return encode({**pack._document, MEMBER: member}, whole_floats_as_integers=True)


def adds_signature(pack: KernelPack, other: KernelPack) -> bool:
    """Whether `pack` has a signature that `other` lacks, or has over different contents."""
    ours = signers_of(pack)
    return bool(ours) and not (
        ours.items() <= signers_of(other).items() and signed_metadata(pack) == signed_metadata(other)
    )


def with_signatures_of(pack: KernelPack, other: KernelPack) -> KernelPack:
    """With those of `other`'s signatures that hold for it too."""
    if not signers_of(other) or signed_metadata(pack) != signed_metadata(other):
        return pack
    return pack._sealed(pack.name, None, signed_by=dict(sorted((signers_of(other) | signers_of(pack)).items())))


def check_info(pack: KernelPack) -> None:
    if "info_sha256" in pack._member() and info_of(pack) is None:
        raise DamagedError(f"{pack.path}: its .info is missing, or does not match its sha256")


class _Held(OtherFiles):
    def __init__(self, files: dict[str, bytes]) -> None:
        self._files = files

    def read(self, path: str, limit: int) -> bytes:
        if (data := self._files.get(path)) is None:
            raise absent(path)
        if len(data) > limit:
            raise too_large(path, len(data), limit)
        return data
