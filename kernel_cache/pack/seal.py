"""The `kcache` member that we add to a kernel's JSON, and its two checksums.

`checksum` is the xxh3-64 of the canonical bytes of one mapping: the top-level keys listed in `covers`,
and this member without its two checksums. It survives re-indenting, and keys that another tool adds.

`file_checksum` is the xxh3-64 of the file's bytes up to its own 16 digits. The file ends with them and
`"}}` and a newline, so a reader checks an untouched file without encoding anything.
"""

from __future__ import annotations

from collections.abc import Mapping

from xxhash import xxh3_64_hexdigest

from kernel_cache.errors import ArgumentError, DamagedError, NewerFormatError, brief
from kernel_cache.pack.canonical import encode
from kernel_cache.pack.files import MAX_JSON_BYTES
from kernel_cache.pack.jsonio import compact_json, may_hold_long_integer

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

MEMBER = "kcache"
FORMAT = 1
_CHECKSUMS = ("checksum", "file_checksum")
_TRAILER_START = b',"file_checksum":"'
_TRAILER_END = b'"}}\n'


def is_untouched(raw: bytes) -> bool:
    """Whether these are the very bytes that `seal` returned."""
    return raw[-20:] == xxh3_64_hexdigest(raw[:-20]).encode() + _TRAILER_END


def covered(document: Mapping[str, Any]) -> Mapping[str, Any]:
    """The document without the keys that were added after we wrote it, which must not affect a launch."""
    member = document.get(MEMBER)
    if member is None:
        return document
    return {key: document[key] for key in (*member["covers"], MEMBER) if key in document}


def seal(document: Mapping[str, Any], fields: Mapping[str, Any]) -> tuple[bytes, dict[str, Any]]:
    """The text and the value of `document` with `fields` set in our member. A field of None is removed."""
    member = {"format": FORMAT, "requires": [], **document.get(MEMBER, {}), **fields}
    member = {name: value for name, value in member.items() if value is not None and name not in _CHECKSUMS}
    sealed = {key: value for key, value in document.items() if key != MEMBER}
    member.setdefault("covers", list(sealed))
    sealed[MEMBER] = member
    member["checksum"] = _checksum(sealed)
    try:
        # Not orjson: it writes Infinity and NaN as null.
        raw = compact_json(sealed).encode()
    except TypeError as error:
        raise ArgumentError(f"metadata must be JSON: {error}") from None
    # An untouched file is parsed with orjson unchecked, so one that it would round gets no file checksum.
    if not may_hold_long_integer(raw):
        raw = raw[:-2] + _TRAILER_START
        member["file_checksum"] = xxh3_64_hexdigest(raw)
        raw += member["file_checksum"].encode() + _TRAILER_END
    if len(raw) > MAX_JSON_BYTES:
        raise ArgumentError(f"metadata of {len(raw):,} bytes is past the limit of {MAX_JSON_BYTES >> 20} MiB")
    return raw, sealed


def check_seal(raw: bytes, document: Mapping[str, Any], path: str) -> None:
    """Refuse metadata that changed since we wrote it, or that needs a later kcache. Foreign JSON passes."""
    changed = f"{path}: the metadata was changed after it was written"
    if MEMBER not in document:
        if any(isinstance(value, dict) and {"covers", "checksum"} <= set(value) for value in document.values()):
            raise DamagedError(f"{changed}: its {MEMBER!r} member has another name")
        return
    member = document[MEMBER]
    if not isinstance(member, dict):
        raise DamagedError(f"{changed}: {MEMBER!r} is {brief(member)}")
    untouched = is_untouched(raw)
    # A flipped bit can turn format 1 into format 3, and such an entry would never be repaired. It gives
    # itself away by ending in a file checksum that does not hold.
    if untouched or not (raw.endswith(_TRAILER_END) and raw[:-20].endswith(_TRAILER_START)):
        _refuse_newer(member, path)
    covers = member.get("covers")
    if not isinstance(covers, list) or not all(isinstance(key, str) for key in covers):
        raise DamagedError(f"{changed}: the list of covered keys is lost")
    if lost := [key for key in covers if key not in document]:
        raise DamagedError(f"{changed}: {brief(lost[0])} is missing")
    if not untouched and str(member.get("checksum")).lower() != _checksum(document):
        raise DamagedError(f"{changed}: its checksum does not match")
    _refuse_newer(member, path)


def _refuse_newer(member: Mapping[str, Any], path: str) -> None:
    version, features = member.get("format"), member.get("requires")
    if isinstance(version, int) and version > FORMAT:
        raise NewerFormatError(f"{path}: has format {version}, and this kcache reads {FORMAT}; upgrade kcache")
    if isinstance(features, list) and features:
        raise NewerFormatError(f"{path}: requires {brief(features)}, which this kcache lacks; upgrade kcache")


def _checksum(document: Mapping[str, Any]) -> str:
    member = {name: value for name, value in document[MEMBER].items() if name not in _CHECKSUMS}
    return xxh3_64_hexdigest(encode({**covered(document), MEMBER: member}, whole_floats_as_integers=True))
