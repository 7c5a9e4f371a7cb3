"""Why a key missed: how its fields differ from those of the nearest entry with its label."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from kernel_cache.errors import describe
from kernel_cache.pack.request import read_info
from kernel_cache.store.lookup import Lookup

_LONGEST_SHOWN = 40
_MOST_COMPARED = 500
_NOTHING = object()


@dataclass(frozen=True, slots=True)
class Explanation:
    """`nearest` is the entry that hit, or else the one that `reasons` compare with, if there is one."""

    name: str
    hit: bool
    nearest: str | None
    reasons: list[str]


def explain_fields(lookup: Lookup, label: str, digest: str, fields: Mapping[str, Any]) -> Explanation:
    """`fields` are as an entry's `.info` records them."""
    name = f"{label}_{digest[:32]}"
    if lookup.find(name, digest)[1] is not None:
        return Explanation(name, True, name, [])
    if reason := why_unusable(lookup, name, digest):
        return Explanation(name, False, name, [reason])
    return compare_with_others(lookup, name, label, fields)


def compare_with_others(lookup: Lookup, name: str, label: str, fields: Mapping[str, Any]) -> Explanation:
    others = {other: differences(then, fields) for other, then in requests_with_label(lookup, label) if other != name}
    return nearest(name, others, f"no other entry has the label {label!r}")


def why_unusable(lookup: Lookup, name: str, digest: str) -> str | None:
    """What is wrong with the entry of this name; None if it is good or absent."""
    _, pack, miss = lookup.find(name, digest)
    if pack is not None or miss is None:
        return None
    return describe(miss.faults[0], name) if miss.faults else f"its entry is unusable ({miss.reason.replace('_', ' ')})"


def nearest(name: str, candidates: Mapping[str, list[str]], otherwise: str) -> Explanation:
    """Of candidates that differ equally little, the first."""
    if not candidates:
        return Explanation(name, False, None, [otherwise])
    best = min(candidates, key=lambda other: len(candidates[other]))
    return Explanation(name, False, best, candidates[best])


def requests_with_label(lookup: Lookup, label: str) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """The name and recorded fields of each entry with this label, the last used first."""
    pattern = re.compile(rf"{re.escape(label)}_[0-9a-f]{{32}}")
    found = []
    for tree in lookup.trees:
        for name in filter(pattern.fullmatch, tree.listing().names):
            path, used = f"{tree.prefix}{name}.json", 0
            with suppress(OSError):  # a bundle has no marks of use
                used = os.stat(path).st_mtime_ns
            found.append((used, name, path, tree))
    for _, name, path, tree in sorted(found, key=lambda each: each[:2], reverse=True)[:_MOST_COMPARED]:
        if isinstance(fields := read_info(path, tree).get("fields"), dict):
            yield name, fields


def differences(then: Any, now: Any, path: str = "") -> list[str]:
    """Each field that differs, as `arch: sm_80 -> sm_90`. 1, 1.0 and true all differ, as they do in a key."""
    then, now = (
        {} if each is _NOTHING and isinstance(other, dict) else each for each, other in ((then, now), (now, then))
    )
    if isinstance(then, dict) and isinstance(now, dict) and not (_is_hash(then) or _is_hash(now)):
        return [
            difference
            for name in {**then, **now}
            for difference in differences(
                then.get(name, _NOTHING), now.get(name, _NOTHING), f"{path}.{name}" if path else name
            )
        ]
    before, after = _spelt(then), _spelt(now)
    if before == after:
        return []
    if _is_hash(then) or _is_hash(now) or max(len(before), len(after)) > _LONGEST_SHOWN:
        return [f"{path}{_list_change(then, now) or ' changed'}"]
    plain = [text.strip('"') for text in (before, after)]
    return [f"{path}: {' -> '.join(plain if plain[0] != plain[1] and all(plain) else (before, after))}"]


def _list_change(then: Any, now: Any) -> str:
    if not isinstance(then, list) or not isinstance(now, list):
        return ""
    before, after = [_spelt(item) for item in then], [_spelt(item) for item in now]
    removed, added = [item for item in before if item not in after], [item for item in after if item not in before]
    words = [f"{verb} {', '.join(items)}" for verb, items in (("removed", removed), ("added", added)) if items]
    return f": {'; '.join(words)}" if words and len("".join(words)) < 4 * _LONGEST_SHOWN else ""


def _spelt(value: Any) -> str:
    return "unset" if value is _NOTHING else json.dumps(value, sort_keys=True, ensure_ascii=False)


def _is_hash(value: Any) -> bool:
    return isinstance(value, dict) and value.keys() == {"sha256", "size"}
