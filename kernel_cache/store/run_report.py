"""What the log of one `kcache exec` comes to."""

import json
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from itertools import pairwise
from typing import Any

from kernel_cache.errors import printable
from kernel_cache.store.run_log import BUILD, COST, HIT, MISS, REFUSAL, UNHOOKED, RunLog


def read_events(log: RunLog) -> list[dict[str, Any]]:
    events = []
    with suppress(FileNotFoundError), open(log.path, "rb") as file:
        for line in file:
            with suppress(ValueError):  # the disk was full
                events.append(json.loads(line))
    return events


def by_runtime(events: list[dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """Return what each runtime did."""
    events = [event | {"name": printable(event["name"])} for event in events]
    spent = _seconds_spent(event for event in events if event["event"] == BUILD)
    runtimes = sorted({event["runtime"] for event in events})
    return {name: _sum_up([each for each in events if each["runtime"] == name], spent[name]) for name in runtimes}


def _sum_up(events: list[dict[str, Any]], seconds_spent: float) -> dict[str, Any]:
    def of_kind(kind: str) -> list[dict[str, Any]]:
        return [event for event in events if event["event"] == kind]

    def seconds_of(kind: str) -> float:
        return float(sum(event["seconds"] for event in of_kind(kind)))

    tiers = [hit["tier"] for hit in of_kind(HIT)]
    return {
        "hits": {tier: tiers.count(tier) for tier in dict.fromkeys(tiers)},
        "misses": [{"name": miss["name"], "reason": miss["reason"]} for miss in of_kind(MISS)],
        "builds": len(of_kind(BUILD)),
        "refused": [refusal["name"] for refusal in of_kind(REFUSAL)],
        "unhooked": sorted({each["name"] for each in of_kind(UNHOOKED)}),
        "seconds_spent": round(seconds_spent, 3),
        "seconds_saved": round(seconds_of(HIT) - seconds_of(COST), 3),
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
