"""`kcache stats`."""

from collections.abc import Iterator, Mapping
from typing import Any

import click

from kernel_cache.errors import printable

from .output import json_option, print_json, print_table, say
from .targets import open_cache


@click.command()
@json_option
@click.option("--prometheus", is_flag=True, help="Print Prometheus's text format.")
@click.option("--zero", is_flag=True, help="Set the counters to zero after printing them.")
@click.pass_obj
def stats(directory: str | None, as_json: bool, prometheus: bool, zero: bool) -> None:
    """Show the cache's size, hits and misses.

    The counts are those of every process that has used the directory and may write there.

    \b
    Example:
      kcache stats --prometheus > /var/lib/node_exporter/kcache.prom
    """
    if as_json and prometheus:
        raise click.UsageError("--json and --prometheus cannot be combined")
    report = open_cache(directory, must_exist=True).stats(zero=zero)
    if as_json:
        print_json(report)
    elif prometheus:
        for line in _prometheus_lines(report):
            say(line)
    else:
        print_table(_rows(report))


def _rows(report: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    from kernel_cache.store.stats import EVENTS
    from kernel_cache.store.units import format_duration, format_size

    def parts(counts: Mapping[str, int]) -> str:
        return ", ".join(f"{name.replace('_', ' ')} {number:,}" for name, number in counts.items() if number)

    hits, misses = sum(report["hits"].values()), sum(report["misses"].values())
    entries = f"{report['entries']:,}" + (f" of {report['max_entries']:,}" if report["max_entries"] else "")
    foreign = f" ({report['foreign_entries']:,} not written by kcache)" if report["foreign_entries"] else ""
    limit = f" of {format_size(report['max_size'])}" if report["max_size"] else ", no limit"
    yield "directory", report["directory"]
    yield "entries", entries + foreign
    yield "size", format_size(report["bytes"]) + limit
    yield "hits", f"{hits:,}, {hits / (hits + misses):.0%} ({parts(report['hits'])})" if hits else "0"
    yield "misses", f"{misses:,} ({parts(report['misses'])})" if misses else "0"
    for event in EVENTS:
        if report[event] or event in ("builds", "repairs", "evictions"):
            yield event.replace("_", " "), f"{report[event]:,}"
    yield "time building", format_duration(report["build_seconds"])
    yield "time saved", format_duration(report["saved_seconds"])


def _prometheus_lines(report: Mapping[str, Any]) -> Iterator[str]:
    from kernel_cache.store.stats import EVENTS

    directory = printable(report["directory"]).replace("\\", "\\\\").replace('"', '\\"')
    metrics = [
        ("entries", "Entries in the directory.", report["entries"]),
        ("size_bytes", "Their size.", report["bytes"]),
        ("max_entries", "The limit on entries.", report["max_entries"]),
        ("max_size_bytes", "The limit on their size.", report["max_size"]),
        ("hits_total", "Lookups that hit.", {f',tier="{tier}"': n for tier, n in report["hits"].items()}),
        ("misses_total", "Lookups that missed.", {f',reason="{why}"': n for why, n in report["misses"].items()}),
        *((f"{event}_total", meaning, report[event]) for event, meaning in EVENTS.items()),
        ("build_seconds_total", "Time spent building.", report["build_seconds"]),
        ("saved_seconds_total", "Build time that hits saved.", report["saved_seconds"]),
    ]
    for name, meaning, value in metrics:
        if value is not None:
            yield f"# HELP kcache_{name} {meaning}"
            yield f"# TYPE kcache_{name} {'counter' if name.endswith('_total') else 'gauge'}"
            for labels, number in value.items() if isinstance(value, dict) else [("", value)]:
                yield f'kcache_{name}{{directory="{directory}"{labels}}} {number}'
