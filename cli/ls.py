"""`kcache ls`."""

import os
from typing import TYPE_CHECKING, Any

import click

from .output import complain, json_option, print_json, print_table, say
from .show import describe_operator
from .targets import cache_path, entries_at, note_linked_folders

if TYPE_CHECKING:
    from kernel_cache.store.tree import Tree


@click.command()
@click.argument("path", required=False, type=click.Path(readable=False))
@click.option("--op", metavar="NAME", help="Only kernels of this operator.")
@click.option("--dtype", metavar="DTYPE", help="Only those with a tensor of this dtype.")
@click.option("--soc", metavar="CHIP", help="Only those for this chip, such as ascend910b or sm_90.")
@click.option("--fusion-type", metavar="TYPE", help="Only those of this fusion type, such as elemwise.")
@click.option("--pattern", metavar="PATTERN", help="Only those of this pattern, such as format_agnostic.")
@json_option
@click.pass_obj
def ls(directory: str | None, /, path: str | None, as_json: bool, **filters: str | None) -> None:
    """List the kernels in a directory, a bundle or the cache.

    No binary is read: `kcache verify` checks those.

    \b
    Example:
      kcache ls rank_0/kernel_meta --op conv2d --dtype float16
    """
    from kernel_cache.store.tree import Tree
    from kernel_cache.store.units import format_size

    tree, names = entries_at(path, directory) if path else (Tree(cache_path(directory)), None)
    root = os.path.normpath(tree.prefix)
    problems = []
    if names is None:
        listing = tree.listing()
        names = listing.names
        note_linked_folders(root, listing.strays)
        if path or os.path.lexists(root):
            problems = [str(verdict.reason) for verdict in listing.unlisted]
    rows = [row for name in names if (row := _summary(tree, name))]
    problems += [row["problem"] for row in rows if row["problem"]]
    if is_filtered := any(value is not None for value in filters.values()):
        rows = _matching(tree, [row for row in rows if not row["problem"]], filters)
    if as_json:
        print_json(rows)
    elif rows and is_filtered:
        for row in rows:
            say(row["name"])
            for operator in row["operators"]:
                print_table([[operator["summary"]]], indent="  ")
    elif rows:
        cells = [
            (row["name"], "damaged", "", "")
            if row["problem"]
            else (row["name"], row["dialect"], _target(row), format_size(row["size"]))
            for row in rows
        ]
        print_table([("NAME", "DIALECT", "TARGET", "SIZE"), *cells], right=[3])
    elif not problems:
        complain(f"there are no {'such ' * is_filtered}kernels in {path or root}")
    for problem in problems:
        complain(problem)
    if problems:
        raise SystemExit(1)


def _matching(tree: "Tree", rows: list[dict[str, Any]], filters: dict[str, Any]) -> list[dict[str, Any]]:
    from kernel_cache.pack.enums import FusionType, OpPattern
    from kernel_cache.pack.signature import dtype_name
    from kernel_cache.store.selection import Query, read_operators

    parsers = {"dtype": dtype_name, "fusion_type": FusionType.parse, "pattern": OpPattern.parse}
    given: dict[str, Any] = {
        name: parsers.get(name, str)(value) for name, value in filters.items() if value is not None
    }
    query = Query(**given, is_relocatable=None)
    found = (
        (row, [each.operator for each in read_operators(tree, row["name"]) if query.cost(each.operator)])
        for row in rows
    )
    return [row | {"operators": list(map(describe_operator, operators))} for row, operators in found if operators]


def _target(row: dict[str, Any]) -> str:
    return " ".join([row["processor"], ",".join(row["archs"])]).strip()


def _summary(tree: "Tree", name: str) -> dict[str, Any] | None:
    from kernel_cache.errors import KernelCacheError, NotAKernelError, describe
    from kernel_cache.pack.careful import read_summary

    path = f"{tree.prefix}{name}.json"
    row: dict[str, Any] = dict.fromkeys(
        ("name", "dialect", "processor", "archs", "entries", "size", "sha256", "problem")
    )
    row["name"] = name
    try:
        info, size, sha256 = read_summary(path, tree)
    except NotAKernelError:
        return None
    except KernelCacheError as error:
        return row | {"problem": str(error)}
    except OSError as error:
        return row | {"problem": describe(error, path)} if tree.exists(path) else None
    entries = [entry.name for entry in info.entries]
    return row | {
        "dialect": info.dialect,
        "processor": info.processor,
        "archs": info.needs.gpu_archs,
        "entries": entries,
        "size": size,
        "sha256": sha256,
    }
