"""What the log of one `kcache exec` comes to.

A moment counts once in the whole job, for the innermost compile. The time saved is what the hits took to build, less
the compiles inside them and what kcache-cc took to hit. A compile that only an output showed, or that kcache-cc passed
through, has no time.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import pairwise
from typing import Any

from kernel_cache.errors import printable
from kernel_cache.store.run_log import BUILD, COST, HIT, MISS, REFUSAL, UNCACHEABLE, UNHOOKED, UNKEPT_TIME, RunLog

_Span = tuple[float, float, str]  # when a compile began and ended, and its runtime


def read_events(*logs: RunLog) -> Iterator[dict[str, Any]]:
    for log in logs:
        with suppress(OSError), open(log.path, "rb") as file:
            for line in file:
                with suppress(ValueError):  # the disk was full
                    yield json.loads(line)


def by_runtime(events: Iterable[dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """Return what each runtime did. A server's hits have no end, so they are only summed."""
    reports: defaultdict[str, _Report] = defaultdict(_Report)
    spans: list[_Span] = []
    for event in events:
        reports[event["runtime"]].add(event)
        if event["event"] in (BUILD, UNKEPT_TIME):
            spans.append((event["at"] - event["seconds"], event["at"], event["runtime"]))
    spent = _seconds_spent(spans)
    return {runtime: reports[runtime].as_json(spent[runtime]) for runtime in sorted(reports)}


class _Report:
    """Sums up the events of one runtime."""

    def __init__(self) -> None:
        self._hits: Counter[str] = Counter()
        self._misses: list[dict[str, str]] = []
        self._builds = 0
        self._refused: list[str] = []
        self._unhooked: set[str] = set()
        self._seconds_saved = 0.0
        # Both are by name and reason.
        self._unkept: Counter[tuple[str, str]] = Counter()
        self._unkept_seconds: defaultdict[tuple[str, str], float] = defaultdict(float)

    def add(self, event: dict[str, Any]) -> None:
        kind, name, reason = event["event"], printable(event["name"]), printable(event.get("reason", ""))
        if kind == HIT:
            self._hits[event["tier"]] += 1
            self._seconds_saved += event["seconds"]
        elif kind == COST:
            self._seconds_saved -= event["seconds"]
        elif kind == MISS:
            self._misses.append({"name": name, "reason": reason})
        elif kind == BUILD:
            self._builds += 1
        elif kind == REFUSAL:
            self._refused.append(name)
        elif kind == UNKEPT_TIME:
            self._unkept_seconds[name, reason] += event["seconds"]
        elif kind in (UNCACHEABLE, UNHOOKED):
            if name:  # without one, kcache cannot tell whether anything was compiled
                self._unkept[name, reason] += 1
            if kind == UNHOOKED:
                self._unhooked.add(reason)

    def as_json(self, seconds_spent: float) -> dict[str, Any]:
        not_kept = [
            {"name": name, "reason": reason, "count": count, "seconds": round(self._unkept_seconds[name, reason], 3)}
            for (name, reason), count in self._unkept.items()
        ]
        return {
            "hits": dict(self._hits),
            "misses": self._misses,
            "builds": self._builds,
            "refused": self._refused,
            "unhooked": sorted(self._unhooked),
            "not_kept": not_kept,
            "seconds_spent": round(seconds_spent, 3),
            "seconds_saved": round(self._seconds_saved, 3),
        }


def _seconds_spent(spans: list[_Span]) -> defaultdict[str, float]:
    """Each moment counts once, for the build that began last: a graph's compile is then waiting for its kernel's."""
    spent: defaultdict[str, float] = defaultdict(float)
    waiting, running = sorted(spans, reverse=True), []
    for start, end in pairwise(sorted({moment for span in spans for moment in span[:2]})):
        while waiting and waiting[-1][0] <= start:
            running.append(waiting.pop())
        while running and running[-1][1] <= start:
            running.pop()
        if running:
            spent[running[-1][2]] += end - start
    return spent
