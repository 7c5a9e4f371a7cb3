"""`kcache prune` and `kcache clear`."""

from typing import TYPE_CHECKING

import click

from .output import complain, count, dry_run_option, json_option, print_json, say
from .targets import open_cache

if TYPE_CHECKING:
    from kernel_cache.store.prune import Pruned

_force_option = click.option("--force", is_flag=True, help="Also delete kernels that kcache did not write.")


@click.command()
@click.option("--max-size", metavar="SIZE", help="Keep at most this many bytes, such as 2G.")
@click.option("--max-entries", metavar="N", help="Keep at most this many.")
@click.option("--max-age", metavar="AGE", help="Delete what has not been used for this long, such as 30d.")
@click.option("--damaged", is_flag=True, help="Verify every entry, and delete the damaged ones.")
@_force_option
@dry_run_option
@json_option
@click.pass_obj
def prune(
    directory: str | None,
    max_size: str | None,
    max_entries: str | None,
    max_age: str | None,
    damaged: bool,
    force: bool,
    dry_run: bool,
    as_json: bool,
) -> None:
    """Delete old, surplus or damaged entries.

    The least recently used go first. With no rule given, the cache's own limits apply. It also sweeps up
    after writers that died.

    \b
    Example:
      kcache prune --max-size 2G --max-age 30d --dry-run
    """
    if max_age is not None and max_age.strip()[-1:].isdigit() and max_age.strip(" 0."):
        raise click.BadParameter(f"give it a unit, as in {max_age}d or {max_age}s", param_hint="--max-age")
    result = open_cache(directory, must_exist=True).prune(
        max_size=max_size, max_entries=max_entries, max_age=max_age, damaged=damaged, force=force, dry_run=dry_run
    )
    _report(result, dry_run, as_json)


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


def _report(result: "Pruned", dry_run: bool, as_json: bool) -> None:
    from kernel_cache.store.units import format_size

    if as_json:
        problems = [{"name": name, "reason": reason} for name, reason in result.problems.items()]
        counts = {"bytes": result.bytes, "foreign": result.foreign}
        print_json({"removed": result.removed, **counts, "dry_run": dry_run, "problems": problems})
    else:
        for name in result.removed if dry_run else ():
            say(name)
        removed = count(len(result.removed), "entry", "entries")
        say(f"{'would remove' if dry_run else 'removed'} {removed} ({format_size(result.bytes)})")
        for reason in result.problems.values():
            complain(reason)
    if result.foreign:
        complain(
            f"kept {count(result.foreign, 'kernel')} that kcache is not known to have written; --force deletes them"
        )
    if result.problems or result.foreign:
        raise SystemExit(1)
