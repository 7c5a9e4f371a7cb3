"""Why a key missed: how its fields differ from those of the nearest entry with its label."""

import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from kernel_cache.errors import KernelCacheError, describe
from kernel_cache.pack.info import read_info
from kernel_cache.store.formats.deps import Result
from kernel_cache.store.key import DETAILS, KernelKey
from kernel_cache.store.lookup import Lookup
from kernel_cache.store.outcomes import ABSENT, Hit, Miss
from kernel_cache.store.remotes.remote import ListableRemote

if TYPE_CHECKING:
    from kernel_cache.store.remote_chain import RemoteChain
    from kernel_cache.store.remote_store import RemoteStore

_LONGEST_SHOWN = 40
_MOST_COMPARED = 500
_MOST_IN_A_MESSAGE = 3
_NOTHING = object()


@dataclass(frozen=True, slots=True)
class Explanation:
    """Whether a key hits, and why not. `nearest` is the entry that hit, or the one that `reasons` compare with."""

    name: str
    hit: bool
    nearest: str | None
    reasons: list[str]

    def as_clause(self) -> str:
        """Return the first reasons as the end of an error's message."""
        more = [f"and {len(self.reasons) - _MOST_IN_A_MESSAGE} more"] if self.reasons[_MOST_IN_A_MESSAGE:] else []
        against = f"against {self.nearest}, " if self.nearest not in (None, self.name) else ""
        return f"; {against}{'; '.join(self.reasons[:_MOST_IN_A_MESSAGE] + more)}" if self.reasons else ""


class Explainer:
    """Looks for what comes nearest to a key, on this host and on the remotes. It counts nothing and keeps nothing."""

    def __init__(self, lookup: Lookup, remote: "RemoteChain | None") -> None:
        self.lookup = lookup
        self._remote = remote

    def explain(self, label: str, digest: str, fields: Mapping[str, Any]) -> Explanation:
        """`fields` are as an entry's `.info` records them."""
        name = f"{label}_{digest[:32]}"
        found = self._find(name, digest)
        if isinstance(found, Hit):
            return Explanation(name, True, name, [])
        if found != ABSENT:
            return Explanation(name, False, name, [_why_unusable(name, found)])
        return self.compare(name, label, fields)

    def compare(self, name: str, label: str, fields: Mapping[str, Any]) -> Explanation:
        requests = {other: then for other, then in self.requests_with_label(label) if other != name}
        # All of torch's graphs have one label, and another graph with the same settings would explain nothing.
        of_one_source = {other: then for other, then in requests.items() if _have_one_source(then, fields)}
        others = {other: _plainest_differences(then, fields) for other, then in (of_one_source or requests).items()}
        return nearest(name, others, f"no other entry has the label {label!r}")

    def why_unusable(self, name: str, digest: str) -> str | None:
        """What is wrong with the entry of this name; None if it is good or absent."""
        found = self._find(name, digest)
        return None if isinstance(found, Hit) or found == ABSENT else _why_unusable(name, found)

    def remote_results(self, base: KernelKey) -> Iterator[Result]:
        if self._remote is not None:
            yield from self._remote.fetch_results(base)

    def requests_with_label(self, label: str) -> Iterator[tuple[str, Mapping[str, Any]]]:
        """Yield the name and recorded fields of entries with this label: this host's first, the last used first."""
        is_build = re.compile(rf"{re.escape(label)}_[0-9a-f]{{32}}").fullmatch
        found = []
        for tree in self.lookup.trees:
            for name in filter(is_build, tree.listing().names):
                path, used = f"{tree.prefix}{name}.json", 0
                with suppress(OSError):  # a bundle has no times of last use
                    used = os.stat(path).st_mtime_ns
                found.append((used, name, path, tree))
        found.sort(key=lambda each: each[:2], reverse=True)
        requests = [(name, read_info(path, tree)) for _, name, path, tree in found[:_MOST_COMPARED]]
        for store in self._remote.stores if self._remote else ():
            requests += _remote_requests(store, is_build)
        return ((name, request["fields"]) for name, request in requests if isinstance(request.get("fields"), dict))

    def _find(self, name: str, digest: str) -> Hit | Miss:
        self.lookup.refresh(name)
        found = self.lookup.find(name, digest)
        if isinstance(found, Hit) or self._remote is None:
            return found
        shared = self._remote.fetch(name, digest)
        return shared if isinstance(shared, Hit) else found.then(shared)


def _remote_requests(store: "RemoteStore", is_build: Callable[[str], object]) -> list[tuple[str, Mapping[str, Any]]]:
    """A job that is refused a compile comes here too, so all of this gets the time of one request."""
    from kernel_cache.store.catalog.remote_catalog import RemoteCatalog  # noqa: PLC0415 (most caches have no remote)

    def read(_remote: object) -> list[tuple[str, Mapping[str, Any]]]:
        place = RemoteCatalog(store.connection)
        names = sorted(filter(is_build, place.candidates()), key=place.stored_at, reverse=True)
        return [(each.name, each.request) for each in place.summaries(names[:_MOST_COMPARED], with_requests=True)]

    with suppress(KernelCacheError):
        if store.may_read() and issubclass(store.connection.kind, ListableRemote):
            return store.connection.call_briefly(read)
    return []


def _why_unusable(name: str, miss: Miss) -> str:
    return describe(miss.faults[0], name) if miss.faults else f"its entry is unusable ({miss.reason.replace('_', ' ')})"


def nearest(name: str, candidates: Mapping[str, list[str]], otherwise: str) -> Explanation:
    """Explain a miss by the first candidate with the fewest differences, or by `otherwise` if there is none."""
    if not candidates:
        return Explanation(name, False, None, [otherwise])
    best = min(candidates, key=lambda other: len(candidates[other]))
    return Explanation(name, False, best, candidates[best])


def differences(then: Any, now: Any, path: str = "") -> list[str]:
    """Each field that differs, as `arch: sm_80 -> sm_90`. 1, 1.0 and true all differ, as they do in a key."""
    if isinstance(then, str) and then == now:  # most fields are, and to spell them is slow
        return []
    if then is _NOTHING and isinstance(now, dict):
        then = {}
    if now is _NOTHING and isinstance(then, dict):
        now = {}
    if isinstance(then, dict) and isinstance(now, dict) and not (_is_hash(then) or _is_hash(now)):
        fields = ((name, then.get(name, _NOTHING), now.get(name, _NOTHING)) for name in {**then, **now})
        return [each for name, old, new in fields for each in differences(old, new, f"{path}.{name}" if path else name)]
    before, after = _spelt(then), _spelt(now)
    if before == after:
        return []
    if _is_hash(then) or _is_hash(now) or max(len(before), len(after)) > _LONGEST_SHOWN:
        return [f"{path}{_list_change(then, now) or ' changed'}"]
    plain = [text.strip('"') for text in (before, after)]
    return [f"{path}: {' -> '.join(plain if plain[0] != plain[1] and all(plain) else (before, after))}"]


def _plainest_differences(then: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """A runtime's own hash says only that something changed, so its details speak for it where both keys have them."""
    in_details = differences(then[DETAILS], now[DETAILS]) if DETAILS in then and DETAILS in now else []
    return in_details or differences({**then, DETAILS: None}, {**now, DETAILS: None})


def _have_one_source(then: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    details = [each.get(DETAILS) for each in (then, now)]
    sources = [each["source"] for each in details if isinstance(each, dict) and "source" in each]
    return len(sources) == 2 and sources[0] == sources[1]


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
