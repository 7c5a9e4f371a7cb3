"""`kcache diff`."""

from functools import partial

import click

from kernel_cache.store.resolve import entries_at
from kernel_cache.store.settings import Settings
from kernel_cache.store.trees.compare import compare_trees

from .opening import note_linked_folders
from .output import complain, json_option, print_json, say, with_progress


@click.command()
@click.argument("a", type=click.Path(readable=False))
@click.argument("b", type=click.Path(readable=False))
@json_option
@click.pass_obj
def diff(directory: str | None, a: str, b: str, as_json: bool) -> None:
    """Compare the kernels of two trees or bundles by content.

    It compares binaries, metadata, .info and extra files, under the same relative paths. It exits with 1 if a
    kernel differs, is missing or is damaged. A or B may also be one kernel's file.

    A copy equals its origin, so these do not count: a JSON's layout, binFileName, times, signatures, dependency
    records, and files that belong to no kernel.

    \b
    Example:
      kcache diff rank_0/kernel_meta kernels.zip
    """
    settings = Settings(directory, {})
    sides = [entries_at(path, settings) for path in (a, b)]
    result = compare_trees(*sides[0], *sides[1], partial(with_progress, label="comparing"))
    if as_json:
        listed = [{"name": name, **each._asdict()} for name, found in result.differences.items() for each in found]
        print_json({"same": result.same, "different": len(result.differences), "differences": listed})
    else:
        for name, found in result.differences.items():
            for each in found:
                say(f"{name}: {each.reason}")
        say(f"{result.same:,} the same, {len(result.differences):,} different")
    note_linked_folders("", result.strays)
    if result.differences:
        raise SystemExit(1)
    if not result.same:
        complain(f"there are no kernels in {a} or {b}")
