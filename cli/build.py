"""`kcache build`."""

# What only an option needs is imported where that option is handled, since imports are half of a warm build.
# ruff: noqa: PLC0415

import os
from collections.abc import Sequence
from functools import partial
from typing import Any

import click

from kernel_cache.compiler import output
from kernel_cache.compiler.batch import Options, Outcome, build_batch
from kernel_cache.compiler.manifest import Amend, is_prebuilt, manifest_path, read_amended

from .opening import open_cache
from .output import complain, device_option, json_option, print_json, print_table, relay, say, with_progress

_FILE = click.Path(dir_okay=False, readable=False)
_MOST_HITS_LISTED = 20


@click.command()
@click.argument("manifest", default="kernels.toml", type=click.Path(readable=False))
@click.option("--out", type=click.Path(file_okay=False), metavar="DIR", help="Write NAME.json and its binary here.")
@click.option("--remove-stale", is_flag=True, help="Delete earlier outputs in DIR that MANIFEST no longer has.")
@click.option("--link", metavar="NAME", help="Link the CPU kernels into one library of this name.")
@click.option("--embed", type=click.Path(), metavar="STEM", help="Write STEM.h and STEM.c, which hold the binaries.")
@click.option("--depfile", type=_FILE, metavar="FILE", help="List what the build read, for Make or Ninja.")
@click.option("--depfile-target", metavar="FILE", help="The depfile's target. Default: the files written.")
@click.option("--inherit", multiple=True, hidden=True, help="A file of settings from the CMake module.")
@click.option("--check", is_flag=True, help="Compile and write nothing; list what is missing.")
@click.option("--force", is_flag=True, help="Compile even what is cached.")
@click.option("--jobs", "-j", type=click.IntRange(min=1), metavar="N", help="Compilers at once. Default: all cores.")
@device_option
@json_option
@click.pass_obj
def build(
    directory: str | None,
    /,
    manifest: str,
    out: str | None,
    remove_stale: bool,
    embed: str | None,
    depfile: str | None,
    depfile_target: str | None,
    inherit: tuple[str, ...],
    as_json: bool,
    **given: Any,
) -> None:
    """Compile the kernels of MANIFEST that are not cached.

    MANIFEST is kernels.toml by default. One kernel's failure does not stop the others, and an output that
    would not change is not touched. With --embed, MANIFEST may also be a kernel_meta tree, a bundle or a wheel.

    \b
    Example:
      kcache build kernels.toml --out build/kernel_meta --link ops
    """
    options = Options(**given)
    if (check := options.check) and options.force:
        raise click.UsageError("--check and --force cannot be combined")
    if remove_stale and not out:
        raise click.UsageError("--remove-stale needs --out")
    if depfile and not (out or embed or depfile_target):
        raise click.UsageError("--depfile needs a target: give --out, --embed or --depfile-target")
    if embed:
        from kernel_cache.compiler import embed as embedding

        embedding.check_target(embed := embed.removesuffix(".h").removesuffix(".c"))
    if is_prebuilt(manifest):
        from .build_prebuilt import embed_prebuilt

        embed_prebuilt(manifest, embed, out, remove_stale, depfile, depfile_target, options, as_json)
        return
    progress = partial(with_progress, label="compiling")
    kernels = read_amended(manifest, _inherited(inherit))
    outcomes = build_batch(kernels, open_cache(directory, is_job=True), options, progress)
    written = []
    if out and not check:
        output.write_outputs(outcomes, out)
        written += [os.path.join(out, outcome.name + ".json") for outcome, _ in output.deliverables(outcomes)]
    is_complete = all(outcome.status in ("built", "cached") for outcome in outcomes)
    if remove_stale and out and is_complete and not check:
        output.remove_stale(outcomes, out)
    if embed and is_complete and not check:
        table = embedding.embed(embed, [(outcome.name, pack) for outcome, pack in output.deliverables(outcomes)])
        output.write_if_changed(table)
        written += table
    if depfile and is_complete and not check:
        targets = [depfile_target] if depfile_target else written
        output.write_depfile(depfile, targets, manifest_path(manifest), outcomes)
    _report(outcomes, check, as_json)
    if not is_complete:
        raise SystemExit(1)


def _inherited(paths: Sequence[str]) -> Amend:
    if not paths:
        return dict
    from kernel_cache.compiler.inherited import Inherited

    return Inherited(paths)


def _report(outcomes: Sequence[Outcome], check: bool, as_json: bool) -> None:
    builds = [(outcome.name, outcome.build) for outcome in outcomes if outcome.build and not check]
    for warnings in dict.fromkeys(each.warnings for _, each in builds if each.warnings):
        relay(warnings)
    for name, each in builds:
        if each.uncached:
            complain(f"{name}: is not cached, because {each.uncached}")
    for error in dict.fromkeys(outcome.error for outcome in outcomes if outcome.error):
        complain(error)
    # The link is no kernel, but its failure must show.
    counted = [outcome.status for outcome in outcomes if outcome.kernel or outcome.status in ("failed", "missing")]
    totals = {status: counted.count(status) for status in ("built", "cached", "failed", "missing")}
    if as_json:
        described = [
            {
                "name": outcome.name,
                "status": outcome.status,
                "entry": _entry(outcome),
                "error": outcome.error,
                "warnings": (outcome.build and outcome.build.warnings) or None,
                "uncached": outcome.build and outcome.build.uncached,
            }
            for outcome in outcomes
        ]
        link = described.pop() if outcomes[-1].kernel is None else None
        print_json({**totals, "kernels": described, "link": link})
        return
    lists_hits = not check and len(outcomes) <= _MOST_HITS_LISTED
    listed = [outcome for outcome in outcomes if lists_hits or outcome.status != "cached"]
    print_table(
        ("linked" if each.kernel is None and each.status == "built" else each.status, _entry(each) or each.name)
        for each in listed
    )
    shown = ("missing" if check else "built", "cached", "failed")
    say(", ".join(f"{totals[status]:,} {status}" for status in shown))


def _entry(outcome: Outcome) -> str | None:
    return outcome.build.pack.name if outcome.build and outcome.build.pack.path else None
