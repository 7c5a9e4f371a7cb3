"""The log of one `kcache exec`: each process of the job adds a line of JSON for each hit, miss, build and refusal."""

import os
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from itertools import pairwise
from typing import Any

import orjson

from kernel_cache.errors import printable

# Names the folder of the log, and of the job's counts.
RUN_VARIABLE = "KCACHE_RUN_COUNTS"
HIT, MISS, BUILD, REFUSAL, UNHOOKED = "hit", "miss", "build", "refusal", "unhooked"
_OF_NO_RUNTIME = "kcache"


class RunLog:
    """Appends to the log, and sums it up."""

    def __init__(self, folder: str) -> None:
        self._path = os.path.join(folder, "log.jsonl")

    @classmethod
    def of_this_job(cls) -> "RunLog | None":
        return cls(folder) if (folder := os.environ.get(RUN_VARIABLE)) else None

    def add(self, event: str, runtime: str | None, name: str, **more: str | float) -> None:
        """Write at once, since a compile worker is often killed, and in one call, so that lines do not mix."""
        line = {
            "event": event,
            "runtime": runtime or _OF_NO_RUNTIME,
            "name": printable(name),
            "at": time.time(),
            **more,
        }
        with suppress(OSError), open(self._path, "ab", buffering=0) as file:
            file.write(orjson.dumps(line) + b"\n")

    def report(self) -> dict[str, dict[str, Any]]:
        """Return what happened, by runtime."""
        events = []
        with suppress(FileNotFoundError), open(self._path, "rb") as file:
            for line in file:
                with suppress(ValueError):  # the disk was full
                    events.append(orjson.loads(line))
        spent = _seconds_spent(event for event in events if event["event"] == BUILD)
        runtimes = sorted({event["runtime"] for event in events})
        return {name: _sum_up([each for each in events if each["runtime"] == name], spent[name]) for name in runtimes}


def _sum_up(events: list[dict[str, Any]], seconds_spent: float) -> dict[str, Any]:
    def of_kind(kind: str) -> list[dict[str, Any]]:
        return [event for event in events if event["event"] == kind]

    tiers = [hit["tier"] for hit in of_kind(HIT)]
    return {
        "hits": {tier: tiers.count(tier) for tier in dict.fromkeys(tiers)},
        "misses": [{"name": miss["name"], "reason": miss["reason"]} for miss in of_kind(MISS)],
        "builds": len(of_kind(BUILD)),
        "refused": [refusal["name"] for refusal in of_kind(REFUSAL)],
        "unhooked": sorted({each["name"] for each in of_kind(UNHOOKED)}),
        "seconds_spent": round(seconds_spent, 3),
        "seconds_saved": round(sum(hit["seconds"] for hit in of_kind(HIT)), 3),
    }


def _seconds_spent(builds: Iterable[dict[str, Any]]) -> defaultdict[str, float]:
    """Each moment counts once, for the build that began last: a graph's compile is then waiting for its kernel's."""
    spans = sorted((build["at"] - build["seconds"], build["at"], build["runtime"]) for build in builds)
    spent: defaultdict[str, float] = defaultdict(float)
    waiting, running = spans[::-1], []
    for start, end in pairwise(sorted({moment for span in spans for moment in span[:2]})):
        while waiting and waiting[-1][0] <= start:
            running.append(waiting.pop())
        while running and running[-1][1] <= start:
            running.pop()
        if running:
            spent[running[-1][2]] += end - start
    return spent
