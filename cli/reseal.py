"""`kcache reseal`."""

import os

import click

from kernel_cache.store.reseal import Originals, reseal as reseal_path
from kernel_cache.store.resolve import require_path
from kernel_cache.store.settings import Settings

from .output import as_problems, complain, json_option, print_json, say

_PATH = click.Path(readable=False)


@click.command()
@click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=_PATH)
@click.option("--original", multiple=True, type=_PATH, help="The wheel or directory as built. Default: the cache.")
@json_option
@click.pass_obj
def reseal(directory: str | None, paths: tuple[str, ...], original: tuple[str, ...], as_json: bool) -> None:
    """Accept CPU kernels that strip or auditwheel has rewritten.

    Each PATH is a wheel or a directory, and is changed in place. A library gets its new sha256 only if its code and
    data are the original's. If one is refused, nothing in that PATH changes.

    \b
    Example:
      kcache reseal wheelhouse/*.whl --original dist/ops.whl
    """
    for path in (*paths, *original):
        require_path(path)
    settings = Settings(directory, {})
    originals = Originals(original or [settings.require_directory(), *settings.layers])
    resealed, unchanged = [], 0
    problems: dict[str, str] = {}
    for path in dict.fromkeys(map(os.path.normpath, paths)):
        result = reseal_path(path, originals)
        resealed += [f"{path}/{name}" for name in result.resealed]
        unchanged += result.unchanged
        problems |= {f"{path}/{name}": reason for name, reason in result.problems.items()}
        for name in result.unsigned:
            complain(f"{path}/{name}: is no longer signed")
        if not any(result):
            complain(f"there are no kernels in {path}")
    for reason in problems.values():
        complain(reason)
    if as_json:
        print_json({"resealed": resealed, "unchanged": unchanged, "problems": as_problems(problems)})
    else:
        say(f"{len(resealed):,} resealed, {unchanged:,} unchanged, {len(problems):,} refused")
    if problems:
        raise SystemExit(1)
