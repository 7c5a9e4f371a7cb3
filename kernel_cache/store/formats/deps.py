"""Dependency records: `BASE.deps`, which leads from a base key to the entries that were built under it.

    {"base": DIGEST,
     "results": [{"key": DIGEST, "groups": [ID, ...]}, ...],     newest first
     "groups": {ID: {"files": {NAME: SHA256}, "programs": {NAME: SHA256}, "absent": {FOLDER: [NAME, ...]}}},
     "kcache": {...}}                                            the checksums, as in an entry's JSON

A record is only a pointer. One that is lost, damaged or overwritten by a racing writer is a miss.

There are up to 16 results. One applies if, in each of its groups, the files and the programs found on PATH have those
hashes, and nothing in `absent` exists. An ID is the xxh3-128 of the group's canonical bytes.
`compiler/dependencies/movable_folders.py` spells the names, and a name in `programs` that starts with `$` is one of the
facts in `facts.py` beside it, whose hash is null. A record counts towards the cache's size, and goes with its last
entry.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypedDict

from xxhash import xxh3_128_hexdigest

from kernel_cache.errors import DamagedError
from kernel_cache.pack.canonical import encode
from kernel_cache.pack.files import MAX_JSON_BYTES, too_large
from kernel_cache.pack.jsonio import compact_json, parse_json
from kernel_cache.pack.member import MEMBER, check_seal, parse_untouched, seal
from kernel_cache.store.key import is_digest

_MOST_RESULTS = 16
_TABLES: dict[str, type | tuple[type, ...]] = {"files": str, "programs": (str, type(None)), "absent": list}
_MOST_SHARED, _FEWEST_FILES_SHARED = 16, 16


class Group(TypedDict):
    """A part of what a build depended on. Builds that have the same part share it."""

    files: dict[str, str]  # the sha256 of each
    programs: dict[str, str | None]  # the sha256 of each on PATH, or None for one that must not be there
    absent: dict[str, list[str]]  # by folder, the names that it must not have


Groups = dict[str, Group]  # by id

# The system's group is nearly all of a record, and the same in most, so its text and its value are kept by id.
_shared: dict[str, tuple[bytes, Group]] = {}


class Result(NamedTuple):
    """One build: the digest of its entry's key, and what it depended on."""

    digest: str
    groups: Groups


class Record(NamedTuple):
    """A record's relative path, the digest of its base key, and its results."""

    name: str
    base: str
    results: list[Result]

    def well_formed(self) -> "Record":
        """Return the record without the results that no kcache would write, for one that came from elsewhere."""
        good = {group_id for group_id, group in self._groups().items() if _is_group(group_id, group)}
        results = [result for result in self.results if is_digest(result.digest) and result.groups.keys() <= good]
        return self._replace(results=results)

    def text(self) -> bytes:
        document = {
            "base": self.base,
            "results": [{"key": result.digest, "groups": list(result.groups)} for result in self.results],
            "groups": self._groups(),
        }
        text = seal(document, {})[0]
        if len(text) > MAX_JSON_BYTES:
            raise too_large(self.name, len(text), MAX_JSON_BYTES)
        return text

    def _groups(self) -> Groups:
        """Each group once, though most results share the system's."""
        return {group_id: group for result in self.results for group_id, group in result.groups.items()}


def record_label(record: str) -> str:
    """Return the label of every entry that this record can lead to."""
    return record.rpartition("_")[0]


def entry_name(record: str, digest: str) -> str:
    """Return the name of the entry that a result of this record leads to."""
    return f"{record_label(record)}_{digest[:32]}"


def parse_record(raw: bytes, name: str) -> Record:
    """Parse a record. One that is damaged has no results, and only a later format is an error."""
    try:
        document = _parse_sharing_groups(raw)
        if document is None:
            document = parse_json(raw if len(raw) <= MAX_JSON_BYTES else b"", name)
            check_seal(raw, {MEMBER: None, **document}, name)
        groups = document["groups"]
        results = [Result(each["key"], {key: groups[key] for key in each["groups"]}) for each in document["results"]]
        return Record(name, str(document["base"]), results)
    except (DamagedError, LookupError, TypeError, ValueError, AttributeError):
        return Record(name, "", [])


def merged_text(record: Record, old: bytes | None, is_live: Callable[[str], bool] = bool) -> bytes:
    """Return a record's text with its own results first, then those of the `old` text, as far as they are live."""
    results, older = record.results, parse_record(old or b"", record.name)
    if older.base == record.base:
        results = results + older.well_formed().results
    unique = {(result.digest, *result.groups): result for result in results}
    return record._replace(results=[each for each in unique.values() if is_live(each.digest)][:_MOST_RESULTS]).text()


def _parse_sharing_groups(raw: bytes) -> dict[str, Any] | None:
    """Parse an untouched record. A large group that was seen before is cut from the text, and not parsed again."""
    abridged = raw
    for group_id, (text, _) in list(_shared.items()):
        head, name, tail = abridged.partition(f'"{group_id}":'.encode())
        if tail.startswith(text):
            abridged = head + name + b"null" + tail[len(text) :]
    document = parse_untouched(raw, abridged)
    groups = {} if document is None else document["groups"]
    for group_id, group in groups.items():
        if group is None:
            groups[group_id] = _shared[group_id][1]
        elif len(group["files"]) >= _FEWEST_FILES_SHARED and len(_shared) < _MOST_SHARED:
            _shared.setdefault(group_id, (compact_json(group).encode(), group))
    return document


def _is_group(group_id: str, group: Any) -> bool:
    def is_table(value: object, kind: type | tuple[type, ...]) -> bool:
        return isinstance(value, dict) and all(isinstance(value[name], kind) and "\0" not in name for name in value)

    return (
        is_table(group, dict)
        and list(group) == list(_TABLES)
        and all(is_table(group[table], kind) for table, kind in _TABLES.items())
        and all(isinstance(name, str) and "\0" not in name for names in group["absent"].values() for name in names)
        and xxh3_128_hexdigest(encode(group)) == group_id
    )
