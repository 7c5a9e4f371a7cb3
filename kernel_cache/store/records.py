"""Dependency records: `BASE.deps`, which leads from a base key to the entries that were built under it.

    {"base": DIGEST,
     "results": [{"key": DIGEST, "groups": [ID, ...]}, ...],     newest first
     "groups": {ID: {"files": {NAME: SHA256}, "programs": {NAME: SHA256}, "absent": {FOLDER: [NAME, ...]}}},
     "kcache": {...}}                                            the checksums, as in an entry's JSON

A record is only a pointer. One that is lost, damaged or overwritten by a racing writer is a miss.
"""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import orjson

from kernel_cache.errors import KernelCacheError, NewerFormatError
from kernel_cache.pack.files import MAX_JSON_BYTES, read_file
from kernel_cache.pack.jsonio import parse_json
from kernel_cache.pack.seal import FORMAT, MEMBER, check_seal, is_untouched, seal
from kernel_cache.store.key import KernelKey

RECORD_SUFFIX = ".deps"
_MOST_RESULTS = 16

Group = dict[str, Any]
Result = tuple[str, dict[str, Group]]


def is_record(file_name: str) -> bool:
    return file_name.endswith(RECORD_SUFFIX) and re.search(r"_[0-9a-f]{32}\.deps$", file_name) is not None


def read_results(root: str, base: KernelKey, seen: dict[str, Group] | None = None) -> list[Result]:
    """Each result's digest and groups, from the record in the folder `root`. Groups that are in `seen` are
    not parsed again, and new ones are added to it."""
    with suppress(OSError, KernelCacheError):
        digest, results = _read(os.path.join(root, base.name + RECORD_SUFFIX), {} if seen is None else seen)
        if digest == base.digest:
            return results
    return []


def with_result(root: str, base: KernelKey, digest: str, groups: Mapping[str, Group]) -> bytes:
    """The record's text with one more result. Results whose entries have gone are dropped."""
    older = [
        (other, its_groups)
        for other, its_groups in read_results(root, base)
        if (other, its_groups.keys()) != (digest, groups.keys())
        and os.path.lexists(os.path.join(root, f"{base.label}_{other[:32]}.json"))
    ]
    results = [(digest, dict(groups)), *older[: _MOST_RESULTS - 1]]
    document = {
        "base": base.digest,
        "results": [{"key": key, "groups": list(its_groups)} for key, its_groups in results],
        "groups": {group_id: group for _, its_groups in results for group_id, group in its_groups.items()},
    }
    return seal(document, {})[0]


def entries_of(path: str) -> list[str] | None:
    """The stems of the entries that a record leads to; None if it cannot be read or needs a later kcache."""
    label = os.path.basename(path).rpartition("_")[0]
    try:
        return [f"{label}_{digest[:32]}" for digest, _ in _read(path, {})[1]]
    except (OSError, NewerFormatError):
        return None
    except KernelCacheError:
        return []


def _read(path: str, seen: dict[str, Group]) -> tuple[str | None, list[Result]]:
    raw = read_file(path, MAX_JSON_BYTES)
    try:
        document = _parse_untouched(raw, seen) if is_untouched(raw) else None
        if document is None:
            document = parse_json(raw, path)
            check_seal(raw, {MEMBER: None, **document}, path)
            seen.update(document["groups"])
        results = [(each["key"], {name: seen[name] for name in each["groups"]}) for each in document["results"]]
        return document["base"], results
    except (LookupError, TypeError, ValueError):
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
