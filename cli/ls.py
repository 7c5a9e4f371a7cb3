"""`kcache ls`."""

import time
from collections.abc import Sequence
from typing import Any

import click

from kernel_cache.errors import ArgumentError
from kernel_cache.store.catalog.catalog import Catalog, TreeCatalog, catalogs_of
from kernel_cache.store.catalog.choice import Choice
from kernel_cache.store.catalog.summary import Summary
from kernel_cache.store.resolve import entries_at, is_a_path
from kernel_cache.store.settings import Settings
from kernel_cache.store.trees.listing import Listing
from kernel_cache.units import format_moment, format_size

from .choosing import filter_options, names_argument, note_unknown_operator, remote_catalogs, remote_option
from .opening import note_linked_folders, open_cache
from .output import complain, json_option, print_json, print_table, say
from .show import describe_operator

_HISTORY = ("runtime", "version", "target", "built_at", "built_on")
_AGE_UNITS = (("d", 86400), ("h", 3600), ("m", 60), ("s", 1))


@click.command()
@click.argument("path", required=False, type=click.Path(readable=False))
@names_argument
@remote_option
@filter_options
@json_option
@click.pass_obj
def ls(
    directory: str | None,
    /,
    path: str | None,
    names: tuple[str, ...],
    remote: str | None,
    as_json: bool,
    **filters: Any,
) -> None:
    """List the kernels in the cache and its layers, or elsewhere.

    A PATH is a directory or a bundle. A NAME is an entry, a label, a folder or a glob. No binary is read:
    `kcache verify` checks those.

    \b
    Examples:
      kcache ls 'attention*' --runtime triton --soc sm_90
      kcache ls rank_0/kernel_meta --op conv2d --dtype float16
    """
    catalogs: list[Catalog]
    maybe_path = None
    if remote is None and path and is_a_path(path):
        tree, only = entries_at(path, Settings(directory, {}))
        catalogs = [TreeCatalog(tree, None if only is None else Listing(only, [], [], {}))]
    else:
        if path:  # it is the first NAME, or else a mistyped path
            names = (path, *names)
        maybe_path, path = path, None
        if remote is None:
            catalogs = list(catalogs_of(Settings(directory, {})))
        else:
            catalogs = list(remote_catalogs(open_cache(directory, remote=remote)))
    choice, unmatched = Choice(names or None, time.time(), **filters), dict[str, str]()
    named = choice.named_in(catalogs, unmatched)
    if remote is None and maybe_path in unmatched:
        raise ArgumentError(f"{maybe_path}: no such file or directory, and {unmatched[maybe_path]}")
    found: dict[Catalog, list[Summary]]
    found = {catalog: list(choice.summaries(catalog, each)) for catalog, each in zip(catalogs, named, strict=True)}
    problems = [*_unlisted(catalogs), *unmatched.values()]
    problems += [each.problem for summaries in found.values() for each in summaries if each.problem]
    if choice.is_filtered:
        found = {catalog: [each for each in summaries if not each.problem] for catalog, summaries in found.items()}
    if as_json:
        print_json([_row(catalog, each, choice.reads_operators) for catalog in catalogs for each in found[catalog]])
    elif any(found.values()):
        _print_catalogs({catalog: summaries for catalog, summaries in found.items() if summaries}, len(catalogs) > 1)
    elif not problems:
        complain(f"there are no {'such ' if choice.is_filtered else ''}kernels in {path or catalogs[0].label}")
    note_unknown_operator(choice)
    for problem in problems:
        complain(problem)
    if problems:
        raise SystemExit(1)


def _unlisted(catalogs: Sequence[Catalog]) -> list[str]:
    trees = [catalog for catalog in catalogs if isinstance(catalog, TreeCatalog)]
    for catalog in trees:
        note_linked_folders(catalog.label, catalog.listing.strays)
    return [reason for catalog in trees for reason in catalog.listing.unlisted.values()]


def _print_catalogs(found: dict[Catalog, list[Summary]], has_headings: bool) -> None:
    for number, (catalog, summaries) in enumerate(found.items()):
        if has_headings:
            if number:
                say()
            say(f"{catalog.label}:")
        if all(each.operators for each in summaries):
            for each in summaries:
                say(each.name)
                for operator in each.operators:
                    print_table([[describe_operator(operator)["summary"]]], indent="  ")
        else:
            print_table(
                [("NAME", "RUNTIME", "TARGET", "SIZE", "USED", "BUILT"), *map(_cells, summaries)],
                right=[3, 4],
                is_listing=True,
            )


def _cells(summary: Summary) -> tuple[str, ...]:
    if summary.info is None:
        return summary.name, "damaged", "", "", "", ""
    history, size = summary.history, format_size(summary.total_size or 0)
    runtime = f"{history['runtime'] or summary.info.dialect} {history['version'] or ''}".strip()
    built = f"{_age(summary.built_at)} on {history['built_on']}" if history["built_on"] else ""
    return summary.name, runtime, history["target"] or summary.info.processor, size, _age(summary.used_at), built


def _age(moment: float | None) -> str:
    if moment is None:
        return ""
    seconds = time.time() - moment
    return next((f"{seconds // length:.0f}{unit}" for unit, length in _AGE_UNITS if seconds >= length), "0s")


def _row(catalog: Catalog, summary: Summary, with_operators: bool) -> dict[str, Any]:
    info = summary.info
    used_at = summary.used_at and format_moment(summary.used_at)
    return {
        "name": summary.name,
        "dialect": info and info.dialect,
        "processor": info and info.processor,
        "archs": info and info.needs.gpu_archs,
        "entries": info and [entry.name for entry in info.entries],
        "size": summary.binary_size,
        "sha256": summary.sha256,
        "problem": summary.problem,
        **{fact: summary.history.get(fact) for fact in _HISTORY},
        "used_at": used_at,
        "total_size": summary.total_size,
        "place": catalog.label,
        **({"operators": list(map(describe_operator, summary.operators))} if with_operators else {}),
    }
