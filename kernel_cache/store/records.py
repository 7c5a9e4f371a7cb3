"""Dependency records: `BASE.deps`, which leads from a base key to the entries that were built under it.

    {"base": DIGEST,
     "results": [{"key": DIGEST, "groups": [ID, ...]}, ...],     newest first
     "groups": {ID: {"files": {NAME: SHA256}, "programs": {NAME: SHA256}, "absent": {FOLDER: [NAME, ...]}}},
     "kcache": {...}}                                            the checksums, as in an entry's JSON

A record is only a pointer. One that is lost, damaged or overwritten by a racing writer is a miss.
"""

import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import orjson
from xxhash import xxh3_128_hexdigest

from kernel_cache.errors import DamagedError, KernelCacheError, NewerFormatError
from kernel_cache.pack.canonical import encode
from kernel_cache.pack.files import MAX_JSON_BYTES, read_file
from kernel_cache.pack.jsonio import parse_json
from kernel_cache.pack.seal import FORMAT, MEMBER, check_seal, is_untouched, seal
from kernel_cache.store.key import KernelKey
from kernel_cache.store.tree import Tree

RECORD_SUFFIX = ".deps"
_MOST_RESULTS = 16

Group = dict[str, Any]
Result = tuple[str, dict[str, Group]]


def is_record(file_name: str) -> bool:
    return file_name.endswith(RECORD_SUFFIX) and re.search(r"_[0-9a-f]{32}\.deps$", file_name) is not None


def entry_name(record: str, digest: str) -> str:
    """The entry that a result of this record leads to."""
    return f"{record.rpartition('_')[0]}_{digest[:32]}"


def read_results(tree: Tree, base: KernelKey, seen: dict[str, Group]) -> list[Result]:
    """Each result's digest and groups. Groups that are in `seen` are not parsed again, and new ones are added."""
    path = tree.prefix + base.name + RECORD_SUFFIX
    with suppress(OSError, KernelCacheError):
        digest, results = _parse(tree.read(path, MAX_JSON_BYTES), path, seen)
        if digest == base.digest:
            return results
    return []


def parse_foreign_record(raw: bytes, path: str) -> tuple[str, list[Result]]:
    """The base key's digest, and the results that are well formed. Only a later format is an error."""
    try:
        base, results = _parse(raw, path, {}) if len(raw) <= MAX_JSON_BYTES else (None, [])
    except DamagedError:
        return "", []
    return str(base), [result for result in results if is_well_formed(result)]


def is_well_formed(result: Result) -> bool:
    def is_table(value: object, kind: type | tuple[type, ...]) -> bool:
        return isinstance(value, dict) and all(
            isinstance(each, kind) and "\0" not in name for name, each in value.items()
        )

    digest, groups = result
    return (
        isinstance(digest, str)
        and re.fullmatch("[0-9a-f]{64}", digest) is not None
        and all(
            is_table(group, dict)
            and list(group) == ["files", "programs", "absent"]
            and is_table(group["files"], str)
            and is_table(group["programs"], (str, type(None)))
            and is_table(group["absent"], list)
            and all(isinstance(name, str) and "\0" not in name for names in group["absent"].values() for name in names)
            and xxh3_128_hexdigest(encode(group)) == group_id
            for group_id, group in groups.items()
        )
    )


def merged_record(
    base: str, results: Sequence[Result], old: bytes | None, is_live: Callable[[str], bool] = bool
) -> bytes:
    """A record's text with `results` first, then those of the `old` text. Only live entries' are kept."""
    old_base, older = parse_foreign_record(old, "the record") if old else (base, [])
    unique = {(digest, *groups): (digest, groups) for digest, groups in (*results, *(older * (old_base == base)))}
    return record_text(base, [result for result in unique.values() if is_live(result[0])][:_MOST_RESULTS])


def record_text(base: str, results: Sequence[Result]) -> bytes:
    document = {
        "base": base,
        "results": [{"key": key, "groups": list(its_groups)} for key, its_groups in results],
        "groups": {group_id: group for _, its_groups in results for group_id, group in its_groups.items()},
    }
    return seal(document, {})[0]


def entries_of(path: str) -> list[str] | None:
    """The stems of the entries that a record leads to; None if it cannot be read or needs a later kcache."""
    try:
        results = _parse(read_file(path, MAX_JSON_BYTES), path, {})[1]
        return [entry_name(os.path.basename(path), str(digest)) for digest, _ in results]
    except (OSError, NewerFormatError):
        return None
    except KernelCacheError:
        return []


def _parse(raw: bytes, path: str, seen: dict[str, Group]) -> tuple[str | None, list[Result]]:
    try:
        document = _parse_untouched(raw, seen) if is_untouched(raw) else None
        if document is None:
            document = parse_json(raw, path)
            check_seal(raw, {MEMBER: None, **document}, path)
            seen.update(document["groups"])
        results = [(each["key"], {name: seen[name] for name in each["groups"]}) for each in document["results"]]
        return document["base"], results
    except (LookupError, TypeError, ValueError, AttributeError):
        return None, []


def _parse_untouched(raw: bytes, seen: dict[str, Group]) -> dict[str, Any] | None:
    """Parse a record that is as we wrote it, but for the groups in `seen`: the system's is nearly all of it."""
    try:
        start, end = raw.index(b'],"groups":{'), raw.rindex(b'},"kcache":{')
        document: dict[str, Any] = orjson.loads(raw[: start + 1] + raw[end + 1 :])
        if document[MEMBER]["format"] != FORMAT or document[MEMBER]["requires"]:
            return None
        # The groups stand in the order of their first use.
        names = list(dict.fromkeys(name for result in document["results"] for name in result["groups"]))
        starts = [start := raw.index(b'"%s":{"files":' % name.encode(), start) for name in names]
        for name, first, last in zip(names, starts, [*(each - 1 for each in starts[1:]), end], strict=True):
            if name not in seen:
                seen[name] = orjson.loads(raw[first + len(name) + 3 : last])
    except ValueError:
        return None
    return document
