"""`kcache verify`."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING

import click

from kernel_cache.store.catalog.choice import Choice
from kernel_cache.store.catalog.remote_catalog import RemoteCatalog
from kernel_cache.store.catalog.remote_upkeep import judge_remote
from kernel_cache.store.resolve import entries_at, refuse_url
from kernel_cache.store.settings import Settings, trust_of
from kernel_cache.store.trees.listing import Listing
from kernel_cache.store.trees.parallel import judge_all
from kernel_cache.store.trees.scan import Status, Verdict, judge, with_other_files
from kernel_cache.units import format_size

from .choosing import remote_catalogs, remote_option
from .opening import cache_path, note_linked_folders, open_cache
from .output import complain, count, json_option, print_json, say, with_progress

if TYPE_CHECKING:
    from kernel_cache.store.formats.signing import Trust


@click.command()
@click.argument("paths", metavar="[PATH]...", nargs=-1, type=click.Path(readable=False))
@click.option("--jobs", "-j", type=click.IntRange(min=1), metavar="N", help="Cores to use. Default: all cores.")
@click.option("--litter", is_flag=True, help="Also list the files that belong to no kernel.")
@remote_option
@json_option
@click.pass_obj
def verify(
    directory: str | None, paths: tuple[str, ...], jobs: int | None, litter: bool, remote: str | None, as_json: bool
) -> None:
    """Check every kernel under each PATH, or in the cache.

    A PATH may be a bundle or a wheel. It changes nothing, and exits with 1 if a kernel is damaged, or
    lacks a signature that $KCACHE_TRUSTED_KEYS asks for. With --remote it downloads every entry, or those that
    are named.

    \b
    Example:
      kcache verify rank_0/kernel_meta rank_1/kernel_meta
    """
    trust = trust_of(None)
    if remote is not None:
        catalogs = remote_catalogs(open_cache(directory, remote=remote))
        judged = _on_remotes(catalogs, paths, trust)
        paths = tuple(catalog.label for catalog in catalogs)
    else:
        if not paths:
            root = cache_path(directory)
            paths = (root,) if directory or os.path.lexists(root) else ()
        judged = _in_trees(directory, paths, trust, jobs or len(os.sched_getaffinity(0)))
    totals: Counter[str] = Counter()
    size = 0
    problems, other_files = [], []
    for prefix, verdict in judged:
        totals[verdict.status] += 1
        size += verdict.size
        if verdict.status in (Status.DAMAGED, Status.NEWER, Status.UNTRUSTED):
            name = prefix + verdict.name if len(paths) > 1 else verdict.name
            problems.append({"name": name, "reason": str(verdict.reason)})
        elif litter and not verdict.ok:
            other_files.append(prefix + verdict.name + (".json" if verdict.status is Status.SKIPPED else ""))
    other_files.sort()
    if as_json:
        listed = {"litter_files": other_files} if litter else {}
        counts = {status.value: totals[status] for status in Status}
        print_json({**counts, "bytes": size, "problems": problems, **listed})
    else:
        for path in other_files:
            say(f"{path}: belongs to no kernel")
        for problem in problems:
            say(problem["reason"])
        remarks = {
            Status.NEWER: f"{totals[Status.NEWER]:,} for a later kcache",
            Status.UNTRUSTED: f"{totals[Status.UNTRUSTED]:,} untrusted",
            Status.SKIPPED: f"{count(totals[Status.SKIPPED], 'other JSON file')} skipped",
            Status.LITTER: count(totals[Status.LITTER], "file") + " of no kernel",
        }
        summary = [f"{totals[Status.OK]:,} ok ({format_size(size)})", f"{totals[Status.DAMAGED]:,} damaged"]
        say(", ".join(summary + [remark for status, remark in remarks.items() if totals[status]]))
    if paths and not problems and not totals[Status.OK]:
        complain(f"there are no kernels in {', '.join(paths)}")
    if problems:
        raise SystemExit(1)


def _in_trees(
    directory: str | None, paths: Sequence[str], trust: "Trust | None", jobs: int
) -> Iterator[tuple[str, Verdict]]:
    for path in paths:
        refuse_url(path)
    settings = Settings(directory, {})
    for tree, names in [entries_at(path, settings) for path in dict.fromkeys(map(os.path.normpath, paths))]:
        listing = tree.listing() if names is None else Listing(names, [], [], {})
        note_linked_folders(tree.prefix, listing.strays)
        judged = judge_all(partial(judge, tree, trust=trust), listing.names, jobs)
        for verdict in with_other_files(listing, with_progress(judged, len(listing.names), "verifying")):
            yield tree.prefix, verdict


def _on_remotes(
    catalogs: Sequence[RemoteCatalog], patterns: Sequence[str], trust: "Trust | None"
) -> Iterator[tuple[str, Verdict]]:
    for catalog, names in zip(catalogs, Choice(patterns or None, 0).named_in(catalogs), strict=True):
        for verdict in with_progress(judge_remote(catalog, names, trust), len(names), "verifying"):
            yield f"{catalog.label}/", verdict
