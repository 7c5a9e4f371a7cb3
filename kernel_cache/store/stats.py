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

_FAULTS = ("damaged", "other_key", "other_processor", "newer_format", "rejected", "unreadable", "untrusted")
MISS_REASONS = ("absent", *_FAULTS, "uncacheable", "recache")
EVENTS = {
    "builds": "Kernels built after a miss.",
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
_LOOKUPS = (*(f"hits.{tier}" for tier in TIERS), *(f"misses.{reason}" for reason in MISS_REASONS))
COUNTERS = (*_LOOKUPS, *EVENTS, "build_ms", "saved_ms")


def gather_stats(directory: Directory, settings: Settings, totals: Mapping[str, int]) -> dict[str, Any]:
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
    }


def _contents(layer: TreeCatalog) -> dict[str, Any]:
    sizes = [summary.total_size or 0 for summary in layer.summaries(layer.names(), with_requests=False)]
    return {"path": layer.label, "entries": len(sizes), "bytes": sum(sizes)}
