"""`kcache prune` and `kcache clear`."""

import time
from typing import Any

import click

from kernel_cache.store.catalog.catalog import catalogs_of
from kernel_cache.store.catalog.choice import Choice
from kernel_cache.store.catalog.remote_upkeep import prune_remote
from kernel_cache.store.local.prune import Pruned, PruneRules
from kernel_cache.units import format_size

from .choosing import filter_options, names_argument, note_unknown_operator, remote_catalogs, remote_option
from .opening import open_cache
from .output import as_problems, complain, count, dry_run_option, json_option, print_json, say

_force_option = click.option("--force", is_flag=True, help="Also delete kernels that kcache did not write.")


@click.command()
@names_argument
@click.option("--max-size", metavar="SIZE", help="Keep at most this many bytes, such as 2G.")
@click.option("--max-entries", metavar="N", help="Keep at most this many.")
@click.option(
    "--max-age",
    metavar="AGE",
    help="Delete what has not been used for this long, such as 30d. On Redis, "
    "age counts from the build, and on S3 from the upload.",
)
@click.option("--damaged", is_flag=True, help="Verify every entry, and delete the damaged ones.")
@remote_option
@filter_options
@_force_option
@dry_run_option
@json_option
@click.pass_obj
def prune(directory: str | None, /, names: tuple[str, ...], remote: str | None, as_json: bool, **options: Any) -> None:
    """Delete old, surplus or damaged entries.

    The least recently used go first. With NAMEs or filters, the rules apply among the entries that they choose, and
    with no rule all of those go. With neither, the cache's own limits apply. It also sweeps up after writers that died.
    Here a limit of 0 deletes everything, while in the settings it means no limit. It exits with 1 if it has kept a
    kernel for want of --force.

    \b
    Examples:
      kcache prune --max-size 2G --max-age 30d --dry-run
      kcache prune --remote s3://bucket/kernels --runtime torch --max-age 90d
    """
    rules = {name: options.pop(name) for name in ("max_size", "max_entries", "max_age", "damaged")}
    manner = {name: options.pop(name) for name in ("force", "dry_run")}
    choice = Choice(names or None, time.time(), is_narrow=True, **options)
    is_chosen = bool(names) or choice.is_filtered
    if all(rule in (None, False) for rule in rules.values()):
        if is_chosen:
            rules["max_entries"] = 0
        elif remote is not None:
            raise click.UsageError("a remote has no limits of its own, so give a rule such as --max-age 30d")
    cache = open_cache(directory, must_exist=remote is None, remote=remote)
    if remote is None:
        among = choice.among(catalogs_of(cache.tiers.settings)[:1])[0].names if is_chosen else None
        result = cache.prune(**rules, **manner, among=among)
    else:
        result, catalogs = Pruned(), remote_catalogs(cache, to_delete=True)
        for catalog, chosen in zip(catalogs, choice.among(catalogs), strict=True):
            parsed = PruneRules.parse(**rules, **manner, among=chosen.names if is_chosen else None)
            pruned = prune_remote(catalog, parsed, time.time())
            result.removed += pruned.removed
            result.bytes += pruned.bytes
    note_unknown_operator(choice)
    _report(result, manner["dry_run"], as_json)


@click.command()
@_force_option
@dry_run_option
@json_option
@click.pass_obj
def clear(directory: str | None, force: bool, dry_run: bool, as_json: bool) -> None:
    """Delete every entry.

    Settings, counters and files that belong to no kernel stay.

    \b
    Example:
      kcache --dir rank_0/kernel_meta clear --force
    """
    _report(open_cache(directory, must_exist=True).clear(force=force, dry_run=dry_run), dry_run, as_json)


def _report(result: Pruned, dry_run: bool, as_json: bool) -> None:
    if as_json:
        problems = as_problems(result.problems)
        counts = {"bytes": result.bytes, "foreign": result.foreign}
        print_json({"removed": result.removed, **counts, "dry_run": dry_run, "problems": problems})
    else:
        if dry_run:
            for name in result.removed:
                say(name)
        removed = count(len(result.removed), "entry", "entries")
        say(f"{'would remove' if dry_run else 'removed'} {removed} ({format_size(result.bytes)})")
        for reason in result.problems.values():
            complain(reason)
    if result.foreign:
        kept = count(result.foreign, "kernel")
        complain(f"kept {kept} that kcache is not known to have written; --force deletes them")
    if result.problems or result.foreign:
        raise SystemExit(1)
