"""`kcache stats`."""

from collections.abc import Iterator, Mapping
from typing import Any

import click

from kernel_cache.errors import printable
from kernel_cache.store.catalog.remote_upkeep import remote_stats
from kernel_cache.store.settings import Settings
from kernel_cache.store.stats import EVENTS, OF_A_RUNTIME, TIMES_OF_A_RUNTIME
from kernel_cache.units import format_duration, format_size

from .choosing import remote_catalogs, remote_option
from .opening import open_cache
from .output import count, json_option, print_json, print_table, say

_Metric = tuple[str, str, Any]  # its name, its meaning, and its value or its values by label


@click.command()
@remote_option
@json_option
@click.option("--prometheus", is_flag=True, help="Print Prometheus's text format.")
@click.option("--zero", is_flag=True, help="Set the counters to zero after printing them.")
@click.pass_obj
def stats(directory: str | None, remote: str | None, as_json: bool, prometheus: bool, zero: bool) -> None:
    """Show the cache's size, hits and misses.

    The counts are those of every process that has used the directory and may write there. A remote keeps no counts, so
    there it shows the contents. What the hits of kcache-cc took is taken off the time saved, so that can be negative.

    \b
    Example:
      kcache stats --prometheus > /var/lib/node_exporter/kcache.prom
    """
    if as_json and prometheus:
        raise click.UsageError("--json and --prometheus cannot be combined")
    if remote is None:
        has_layers = bool(Settings(directory, {}).layers)
        report = open_cache(directory, must_exist=not has_layers).stats(zero=zero)
        rows, lines = _rows(report), _prometheus_lines("directory", report, _metrics(report))
    elif zero:
        raise click.UsageError("a remote has no counters for --zero")
    else:
        report = remote_stats(remote_catalogs(open_cache(directory, remote=remote)))
        rows, lines = _remote_rows(report), _prometheus_lines("remote", report, _remote_metrics(report))
    if as_json:
        print_json(report)
    elif prometheus:
        for line in lines:
            say(line)
    else:
        print_table(rows)


def _parts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{name.replace('_', ' ')} {number:,}" for name, number in counts.items() if number)


def _remote_rows(report: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    yield "remote", report["remote"]
    yield "entries", f"{report['entries']:,} ({_parts(report['runtimes'])})" if report["entries"] else "0"
    yield "size", format_size(report["bytes"])
    yield "jobs", ", ".join(report["jobs"]) or "none"


def _rows(report: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    hits, misses = sum(report["hits"].values()), sum(report["misses"].values())
    entries = f"{report['entries']:,}" + (f" of {report['max_entries']:,}" if report["max_entries"] else "")
    foreign = f" ({report['foreign_entries']:,} not written by kcache)" if report["foreign_entries"] else ""
    limit = f" of {format_size(report['max_size'])}" if report["max_size"] else ", no limit"
    yield "directory", report["directory"]
    yield "entries", entries + foreign
    yield "size", format_size(report["bytes"]) + limit
    for layer in report["layers"]:
        yield "layer", f"{layer['path']}: {count(layer['entries'], 'entry', 'entries')}, {format_size(layer['bytes'])}"
    yield "hits", f"{hits:,}, {hits / (hits + misses):.0%} ({_parts(report['hits'])})" if hits else "0"
    yield "misses", f"{misses:,} ({_parts(report['misses'])})" if misses else "0"
    for event in EVENTS:
        if report[event] or event in ("builds", "repairs", "evictions"):
            yield event.replace("_", " "), f"{report[event]:,}"
    yield "time building", format_duration(report["build_seconds"])
    yield "time saved", format_duration(report["saved_seconds"])
    for runtime, did in report["runtimes"].items():
        counts = _parts({counter: did[counter] for counter in OF_A_RUNTIME})
        unkept = f" ({format_duration(did['not_kept_seconds'])} not kept)" if did["not_kept_seconds"] else ""
        if counts:
            yield runtime, counts + unkept


def _remote_metrics(report: Mapping[str, Any]) -> list[_Metric]:
    return [
        ("remote_entries", "Entries on the remote.", report["entries"]),
        ("remote_size_bytes", "Their size.", report["bytes"]),
    ]


def _metrics(report: Mapping[str, Any]) -> list[_Metric]:
    return [
        ("entries", "Entries in the directory.", report["entries"]),
        ("size_bytes", "Their size.", report["bytes"]),
        ("max_entries", "The limit on entries.", report["max_entries"]),
        ("max_size_bytes", "The limit on their size.", report["max_size"]),
        ("hits_total", "Lookups that hit.", {f',tier="{tier}"': n for tier, n in report["hits"].items()}),
        ("misses_total", "Lookups that missed.", {f',reason="{why}"': n for why, n in report["misses"].items()}),
        *((f"{event}_total", meaning, report[event]) for event, meaning in EVENTS.items()),
        ("build_seconds_total", "Time spent building.", report["build_seconds"]),
        ("saved_seconds_total", "Build time that hits saved, less what they took.", report["saved_seconds"]),
        *_runtime_metrics(report["runtimes"]),
    ]


def _runtime_metrics(runtimes: Mapping[str, Mapping[str, float]]) -> Iterator[_Metric]:
    meanings = OF_A_RUNTIME | {f"{time}_seconds": meaning for time, meaning in TIMES_OF_A_RUNTIME.items()}
    for name, meaning in meanings.items():
        values = {f',runtime="{runtime}"': did[name] for runtime, did in runtimes.items()}
        yield f"runtime_{name}_total", meaning, values or None


def _prometheus_lines(catalog: str, report: Mapping[str, Any], metrics: list[_Metric]) -> Iterator[str]:
    path = printable(report[catalog]).replace("\\", "\\\\").replace('"', '\\"')
    for name, meaning, value in metrics:
        if value is not None:
            yield f"# HELP kcache_{name} {meaning}"
            # A hit that is slower than its compile makes the time saved go down, which no counter may do.
            is_counter = name.endswith("_total") and not name.endswith("saved_seconds_total")
            yield f"# TYPE kcache_{name} {'counter' if is_counter else 'gauge'}"
            for labels, number in value.items() if isinstance(value, dict) else [("", value)]:
                yield f'kcache_{name}{{{catalog}="{path}"{labels}}} {number}'
