"""`kcache add` and `kcache rm`."""

import time
from collections.abc import Sequence
from functools import partial
from typing import Any

import click

from kernel_cache import KernelCache
from kernel_cache.errors import KernelCacheError
from kernel_cache.pack.names import check_name
from kernel_cache.store.catalog.catalog import Catalog, catalogs_of, layers_of
from kernel_cache.store.catalog.choice import Choice
from kernel_cache.store.catalog.remote_upkeep import remove_from_remote
from kernel_cache.store.remotes.remote import DeletingRemote
from kernel_cache.store.resolve import entries_at
from kernel_cache.store.settings import Settings
from kernel_cache.store.transfer.importer import Importer

from .choosing import filter_options, names_argument, note_unknown_operator, remote_catalogs, remote_option
from .opening import note_linked_folders, open_cache
from .output import as_problems, complain, dry_run_option, json_option, print_json, say, with_progress
from .share import replace_option, report


@click.command()
@click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=click.Path(readable=False))
@replace_option
@json_option
@click.pass_obj
def add(directory: str | None, paths: tuple[str, ...], replace: bool, as_json: bool) -> None:
    """Verify kernels and copy them into the cache.

    A directory's kernels keep their paths below it, so several directories are merged. Of two different kernels
    under one name, the first is kept and both are named.

    \b
    Example:
      kcache add --dir merged rank_*/kernel_meta
    """
    settings = Settings(directory, {})
    sources = [entries_at(path, settings) for path in paths]
    with Importer(open_cache(directory).tiers, replace) as importer:
        for tree, names in sources:
            if names is None:
                listing = importer.add_tree(tree, None, partial(with_progress, label="adding"))
                note_linked_folders(tree.prefix, listing.strays)
            for name in names or ():
                importer.add(name, partial(tree.pack, name))
    report(importer.result, "added", as_json)


@click.command()
@names_argument
@remote_option
@filter_options
@dry_run_option
@json_option
@click.pass_obj
def rm(
    directory: str | None, /, names: tuple[str, ...], remote: str | None, dry_run: bool, as_json: bool, **filters: Any
) -> None:
    """Delete entries from the cache, or from a remote.

    A NAME is an entry, a label, a folder or a glob. A key's label, such as `add` for `add_3fa1...`, deletes each of
    its builds. To revoke a kernel, delete it from the remote and from each directory that has it.

    \b
    Examples:
      kcache rm --dry-run add
      kcache rm --remote redis://cache.example --runtime triton=3.2
    """
    choice = Choice([check_name(name.rstrip("/")) for name in names] or None, time.time(), is_narrow=True, **filters)
    if not names and not choice.is_filtered:
        raise click.UsageError("give a NAME or a filter; 'kcache clear' deletes everything")
    cache, problems = open_cache(directory, remote=remote), dict[str, str]()
    if remote is None:
        removed = _remove_here(cache, choice, dry_run, problems)
    else:
        removed = _remove_from_remotes(cache, choice, dry_run, problems)
    if as_json:
        print_json({"removed": removed, "dry_run": dry_run, "problems": as_problems(problems)})
    else:
        for name in removed:
            say(f"{'would remove' if dry_run else 'removed'} {name}")
        for reason in problems.values():
            complain(reason)
        if not removed and not problems:
            complain("there are no such entries")
    note_unknown_operator(choice)
    if removed and not dry_run and not as_json:
        _note_other_copies(cache, removed, remote is not None)
    if problems:
        raise SystemExit(1)


def _remove_here(cache: KernelCache, choice: Choice, dry_run: bool, problems: dict[str, str]) -> list[str]:
    cache.tiers.settings.require_intended_directory()
    if not dry_run:
        cache.tiers.require_writable()
    removed = []
    for name in _to_remove(choice, catalogs_of(cache.tiers.settings)[:1], problems)[0]:
        try:
            if dry_run or cache.remove(name):
                removed.append(name)
        except KernelCacheError as error:
            problems[name] = str(error)
    return removed


def _remove_from_remotes(cache: KernelCache, choice: Choice, dry_run: bool, problems: dict[str, str]) -> list[str]:
    catalogs = remote_catalogs(cache, to_delete=True)
    chosen = _to_remove(choice, catalogs, problems)
    for catalog, names in zip(catalogs, chosen, strict=True):
        if not dry_run:
            remove_from_remote(catalog, names)
    return sorted(set().union(*chosen))


def _to_remove(choice: Choice, catalogs: Sequence[Catalog], problems: dict[str, str]) -> list[list[str]]:
    """Return the names to delete in each catalog. A filter cannot judge a damaged entry, so that is a problem."""
    chosen = []
    for catalog, names in zip(catalogs, choice.named_in(catalogs, problems), strict=True):
        summaries = list(choice.summaries(catalog, names))
        unknown = {each.name: each.problem for each in summaries if each.problem and choice.is_filtered}
        problems |= unknown
        chosen.append([each.name for each in summaries if each.name not in unknown])
    return chosen


def _note_other_copies(cache: KernelCache, removed: list[str], was_remote: bool) -> None:
    """A kernel is revoked only once no job can get it."""
    settings = cache.tiers.settings
    for catalog in catalogs_of(settings) if was_remote else layers_of(settings):
        if any(catalog.summaries(removed, with_requests=False)):
            complain(f"{catalog.label} still has a copy")
    if was_remote:
        for store in cache.tiers.remote.stores:
            if reason := store.connection.why_not(DeletingRemote):
                complain(f"{store.connection.url} may still have a copy: nothing is deleted there, as {reason}")
    elif settings.remote:
        complain("the next job may fetch that again; add '--remote -' to delete it from $KCACHE_REMOTE")
