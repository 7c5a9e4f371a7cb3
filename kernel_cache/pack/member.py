"""The `kcache` member that we add to a kernel's JSON, and its two checksums.

`checksum` is the xxh3-64 of the canonical bytes of one mapping: the top-level keys listed in `covers`,
and this member without its two checksums. It survives re-indenting, and keys that another tool adds.

`file_checksum` is the xxh3-64 of the file's bytes up to its own 16 digits. The file ends with them and
`"}}` and a newline, so a reader checks an untouched file without encoding anything.

If `file_checksum` holds, `checksum` need not be computed; if not, `checksum` decides. It may be absent, as it is when
the JSON has a run of 19 digits or more. Unknown fields are kept. A file whose `file_checksum` does not hold is not
believed about needing something newer, since one flipped bit could say so.
"""

from collections.abc import Mapping
from hashlib import sha256
from typing import Any, TypedDict

from xxhash import xxh3_64_hexdigest

from kernel_cache.errors import ArgumentError, DamagedError, NewerFormatError, brief
from kernel_cache.pack.canonical import encode
from kernel_cache.pack.jsonio import compact_json, may_hold_long_integer, quick_parser
from kernel_cache.pack.names import is_file_name

MEMBER = "kcache"
FORMAT = 1
# The features that a stored entry may name in `requires`. Any other is of a later kcache.
_FEATURES = frozenset({"arithmetic", "by_value", "float8", "local"})
_CHECKSUMS = ("checksum", "file_checksum")
_TRAILER_START = b',"file_checksum":"'
_TRAILER_END = b'"}}\n'


class Member(TypedDict, total=False):
    """Every field of the member. docs/format.md gives their meanings. To `seal`, a field of None is one to remove."""

    format: int
    requires: list[str]
    # Which build this is, and where it has been.
    key: str | None
    origin: str
    output: bool
    compiler: str | None
    runtime: dict[str, str] | None
    target: str | None
    built: dict[str, str] | None
    build_ms: int | None
    signed_by: dict[str, str] | None
    info_sha256: str | None
    # The entry's files.
    suffix: str
    size: int
    files: dict[str, dict[str, Any]] | None
    # What runs the binary, and how it is launched and selected.
    processor: str | None
    needs: dict[str, Any] | None
    source_name: str | None
    contents: dict[str, Any] | None
    args: list[str] | None
    signatures: list[dict[str, Any]]
    global_size: list[int | str] | None
    local_size: list[int | str] | None
    shared_memory: int | str | None
    operator: dict[str, Any] | None
    operators: dict[str, Any] | None
    # What `seal` works out.
    covers: list[str]
    checksum: str
    file_checksum: str


def member_of(document: Mapping[str, Any]) -> Member:
    """Return the member of a kernel's JSON. It is empty if kcache did not write the JSON."""
    member: Member = document.get(MEMBER, {})
    return member


def describe_files(files: Mapping[str, bytes]) -> dict[str, dict[str, Any]] | None:
    """Return the member's `files` for these extra files."""
    described = {label: {"sha256": sha256(data).hexdigest(), "size": len(data)} for label, data in files.items()}
    return dict(sorted(described.items())) or None


def listed_files(document: Mapping[str, Any], path: str) -> Mapping[str, Mapping[str, Any]]:
    """The extra files that our member lists, each with its `sha256` and `size`."""
    listed = member_of(document).get("files", {})
    if not isinstance(listed, dict):
        raise DamagedError(f"{path}: its extra files are {brief(listed)}, not an object")
    for label, record in listed.items():
        if not is_file_name(label):
            raise DamagedError(f"{path}: the label {brief(label)} is not a plain file name")
        if not isinstance(record, dict) or not isinstance(record.get("sha256"), str):
            raise DamagedError(f"{path}: the extra file {label!r} has no sha256")
    return listed


def parse_untouched(raw: bytes, abridged: bytes | None = None) -> dict[str, Any] | None:
    """Parse JSON that is as `seal` wrote it and needs no later kcache. This is the one fast parser.

    None sends the caller to `parse_json` and `check_seal`, which read everything else and word the errors.
    A caller that knows a part of `raw` already can have the `abridged` text parsed in its place.
    """
    if not is_untouched(raw):
        return None
    try:
        document: dict[str, Any] = quick_parser.parse(abridged or raw)
        member = document[MEMBER]
        is_known = not member["requires"] or _FEATURES.issuperset(member["requires"])
        return document if member["format"] == FORMAT and is_known else None
    except (LookupError, TypeError, ValueError, RecursionError):
        return None


def is_untouched(raw: bytes) -> bool:
    """Whether these are the very bytes that `seal` returned."""
    return raw[-20:] == xxh3_64_hexdigest(raw[:-20]).encode() + _TRAILER_END


def covered(document: Mapping[str, Any]) -> Mapping[str, Any]:
    """The document without the keys that were added after we wrote it, which must not affect a launch."""
    member = document.get(MEMBER)
    if member is None:
        return document
    return {key: document[key] for key in (*member["covers"], MEMBER) if key in document}


def seal(document: Mapping[str, Any], fields: Member) -> tuple[bytes, dict[str, Any]]:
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
    if isinstance(features, list) and (unknown := [each for each in features if str(each) not in _FEATURES]):
        raise NewerFormatError(f"{path}: requires {brief(unknown)}, which this kcache lacks; upgrade kcache")


def _checksum(document: Mapping[str, Any]) -> str:
    member = {name: value for name, value in document[MEMBER].items() if name not in _CHECKSUMS}
    return xxh3_64_hexdigest(encode({**covered(document), MEMBER: member}, whole_floats_as_integers=True))
