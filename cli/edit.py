"""`kcache add` and `kcache rm`."""

from functools import partial

import click

from kernel_cache.errors import KernelCacheError

from .output import complain, dry_run_option, json_option, print_json, say, with_progress
from .share import replace_option, report
from .targets import complete_name, entries_at, matching_names, no_such_entry, note_linked_folders, open_cache


@click.command()
@click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=click.Path(readable=False))
@replace_option
@json_option
@click.pass_obj
def add(directory: str | None, paths: tuple[str, ...], replace: bool, as_json: bool) -> None:
    """Verify kernels and copy them into the cache.

    A directory's kernels keep their paths below it.

    \b
    Example:
      kcache --dir /var/cache/kernels add rank_0/kernel_meta
    """
    from kernel_cache.store.transfer import intake, take_tree

    sources = [entries_at(path, directory) for path in paths]
    with intake(open_cache(directory), replace) as taker:
        for tree, names in sources:
            if names is None:
                listing = take_tree(taker, tree, None, partial(with_progress, label="adding"))
                note_linked_folders(tree.prefix, listing.strays)
            for name in names or ():
                taker.take(name, partial(tree.pack, name))
    report(taker.result, "added", as_json)


@click.command()
@click.argument("names", metavar="NAME...", nargs=-1, required=True, shell_complete=complete_name)
@dry_run_option
@json_option
@click.pass_obj
def rm(directory: str | None, names: tuple[str, ...], dry_run: bool, as_json: bool) -> None:
    """Delete entries from the cache.

    A key's label, such as `add` for `add_3fa1...`, deletes each of its builds.

    \b
    Example:
      kcache rm --dry-run add
    """
    from kernel_cache.pack.names import check_name

    cache = open_cache(directory)
    if not dry_run:
        cache._require_writable()
    root = str(cache.path)
    removed: list[str] = []
    problems = []
    for given in [check_name(name) for name in names]:
        try:
            matches = matching_names(root, given)
            if not matches:
                raise no_such_entry(root, given)
            removed += [name for name in matches if name not in removed and (dry_run or cache.remove(name))]
        except KernelCacheError as error:
            problems.append({"name": given, "reason": str(error)})
    if as_json:
        print_json({"removed": removed, "dry_run": dry_run, "problems": problems})
    else:
        for name in removed:
            say(f"{'would remove' if dry_run else 'removed'} {name}")
        for problem in problems:
            complain(problem["reason"])
    if problems:
        raise SystemExit(1)
