"""`kcache add` and `kcache rm`."""

import os

import click

from kernel_cache.errors import KernelCacheError, NotAKernelError

from .output import complain, count, dry_run_option, json_option, print_json, say, with_progress
from .targets import complete_name, entries_at, matching_names, no_such_entry, note_linked_folders, open_cache


@click.command()
@click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=click.Path(readable=False))
@click.option("--replace", is_flag=True, help="Replace an entry of the same name that holds another kernel.")
@json_option
@click.pass_obj
def add(directory: str | None, paths: tuple[str, ...], replace: bool, as_json: bool) -> None:
    """Verify kernels and copy them into the cache.

    A directory's kernels keep their paths below it.

    \b
    Example:
      kcache --dir /var/cache/kernels add rank_0/kernel_meta
    """
    from kernel_cache import KernelPack
    from kernel_cache.store.placement import NameTakenError
    from kernel_cache.store.scan import list_tree

    # The user asked for these very writes, so one that fails is an error and not a warning.
    cache = open_cache(directory, strict=True)
    cache._require_writable()
    sources: list[tuple[str, str, bool]] = []
    problems = []
    for root, names in [entries_at(path) for path in paths]:
        if names is None:
            listing = list_tree(root)
            note_linked_folders(root, listing.strays)
            problems += [{"name": each.name, "reason": str(each.reason)} for each in listing.unlisted]
        sources += [(root, name, names is not None) for name in names or listing.names]
    totals = {"added": 0, "present": 0, "skipped": 0}
    for root, name, was_named in with_progress(sources, len(sources), "adding"):
        try:
            pack = KernelPack.load(os.path.join(root, name + ".json"))
            totals["added" if cache._add(name, pack, replace) else "present"] += 1
        except KernelCacheError as error:
            if isinstance(error, NotAKernelError) and not was_named:
                totals["skipped"] += 1
            else:
                hint = "; --replace replaces it" if isinstance(error, NameTakenError) and error.replaceable else ""
                problems.append({"name": name, "reason": f"{error}{hint}"})
    if as_json:
        print_json({**totals, "failed": len(problems), "problems": problems})
    else:
        for problem in problems:
            complain(problem["reason"])
        skipped = f", {count(totals['skipped'], 'other JSON file')} skipped" if totals["skipped"] else ""
        say(f"{totals['added']:,} added, {totals['present']:,} already there, {len(problems):,} failed{skipped}")
    if problems:
        raise SystemExit(1)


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
