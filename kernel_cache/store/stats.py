"""A cache's contents and counters, in the shape that `kcache stats --json` prints."""

from collections.abc import Mapping
from math import isfinite
from typing import Any

from kernel_cache.store.catalog.catalog import TreeCatalog, layers_of
from kernel_cache.store.local.directory import Directory
from kernel_cache.store.local.entry_files import Author
from kernel_cache.store.local.eviction import limits_of
from kernel_cache.store.local.inventory import list_cache, survey
from kernel_cache.store.outcomes import TIERS
from kernel_cache.store.settings import Settings
from kernel_cache.store.sharing import CountedOnce

_FAULTS = ("damaged", "other_key", "other_processor", "newer_format", "rejected", "unreadable", "untrusted")
MISS_REASONS = ("absent", *_FAULTS, "uncacheable", "recache")
EVENTS = {
    "builds": "Kernels built after a miss.",
    "refused": "Compiles that no_compile forbade.",
    "passed_through": "Commands that kcache-cc ran without looking them up.",
    "stores": "Entries written.",
    "uploads": "Builds shared on the remote.",
    "fetched_ahead": "Entries fetched because a job's list named them.",
    "not_stored": "Kernels that could not be stored.",
    "repairs": "Damaged entries replaced.",
    "invalidations": "Entries dropped because a loader rejected them.",
    "evictions": "Entries deleted to stay within the limits.",
    "lock_timeouts": "Waits for another process's build that ran out.",
    "errors": "Times that trouble in the cache was worked around.",
}
OF_A_RUNTIME = {
    "hits": "Lookups that hit.",
    "misses": "Lookups that missed.",
    "builds": "Kernels built after a miss.",
    "refused": "Compiles that no_compile forbade.",
    "uncacheable": "Compiles that kcache saw and could not keep.",
    "unhooked": "Compiles that went round kcache.",
}
TIMES_OF_A_RUNTIME = {
    "build": "Time spent building.",
    "saved": "Build time that hits saved, less what they took.",
    "not_kept": "Time spent in compiles that were uncacheable or unhooked.",
}
_LOOKUPS = (*(f"hits.{tier}" for tier in TIERS), *(f"misses.{reason}" for reason in MISS_REASONS))
COUNTERS = (*_LOOKUPS, *EVENTS, "build_ms", "saved_ms")


def gather_stats(
    directory: Directory, settings: Settings, totals: Mapping[str, int], of_runtimes: Mapping[str, int]
) -> dict[str, Any]:
    items = survey(directory, list_cache(directory), directory.clock.time())
    max_size, max_entries = (limit if isfinite(limit) else None for limit in limits_of(settings, directory))
    return {
        "directory": directory.root,
        "entries": len(items),
        "bytes": sum(item.size for item in items),
        "foreign_entries": sum(item.author is Author.FOREIGN for item in items),
        "max_size": max_size,
        "max_entries": max_entries,
        "layers": list(map(_contents, layers_of(settings))),
        "hits": {tier: totals.get(f"hits.{tier}", 0) for tier in TIERS},
        "misses": {reason: totals.get(f"misses.{reason}", 0) for reason in MISS_REASONS},
        **{event: totals.get(event, 0) for event in EVENTS},
        "build_seconds": totals.get("build_ms", 0) / 1000,
        "saved_seconds": totals.get("saved_ms", 0) / 1000,
        "runtimes": _by_runtime(of_runtimes),
    }


def _by_runtime(totals: Mapping[str, int]) -> dict[str, dict[str, float]]:
    runtimes: dict[str, dict[str, float]] = {}
    for runtime in sorted({name.partition(".")[0] for name in totals}):
        counts = {counter: totals.get(f"{runtime}.{counter}", 0) for counter in OF_A_RUNTIME}
        times = {f"{time}_seconds": totals.get(f"{runtime}.{time}_ms", 0) / 1000 for time in TIMES_OF_A_RUNTIME}
        runtimes[runtime] = counts | times
    return runtimes


def _contents(layer: TreeCatalog) -> dict[str, Any]:
    once, summaries = CountedOnce(), layer.summaries(layer.names(), with_requests=False)
    sizes = [once.size_of_entry(each.total_size or 0, each.sha256, each.binary_size or 0) for each in summaries]
    return {"path": layer.label, "entries": len(sizes), "bytes": sum(sizes)}
