"""`kcache build TREE_OR_BUNDLE --embed STEM`, which compiles nothing."""

import click

from kernel_cache.compiler import embed as embedding, output, prebuilt
from kernel_cache.compiler.batch import Options

from .output import complain, count, print_json, say


def embed_prebuilt(
    path: str,
    stem: str | None,
    out: str | None,
    remove_stale: bool,
    depfile: str | None,
    depfile_target: str | None,
    options: Options,
    as_json: bool,
) -> None:
    """Verify the kernels at `path` and write their table. Nothing is written unless all of them are good."""
    if not stem:
        raise click.UsageError(f"{path!r} has no kernels.toml; kernels that are built already need --embed")
    for flag in ("link", "force", "device"):
        if getattr(options, flag):
            raise click.UsageError(f"--{flag} needs a manifest, and {path!r} holds kernels that are built already")
    if out:
        prebuilt.check_apart(path, out)
    packs, faults = prebuilt.read_prebuilt(path)
    if not faults and not options.check:
        table = embedding.embed(stem, packs.items())
        faults = prebuilt.copy_prebuilt(packs, out, remove_stale) if out else {}
        if not faults:
            output.write_if_changed(table)
        if depfile and not faults:
            prebuilt.write_depfile(depfile, [depfile_target] if depfile_target else list(table), path, list(table))
    for fault in faults.values():
        complain(fault)
    good = packs.keys() - faults.keys()
    if as_json:
        kernels = [
            {"name": name, "status": "cached" if name in good else "failed", "entry": name if name in good else None}
            | {"error": faults.get(name), "warnings": None, "uncached": None}
            for name in sorted({*packs, *faults})
        ]
        totals = {"built": 0, "cached": len(good), "failed": len(faults), "missing": 0}
        print_json({**totals, "kernels": kernels, "link": None})
    elif faults or options.check:
        say(f"{len(good):,} verified, {len(faults):,} failed")
    else:
        say(f"{len(good):,} embedded, in {count(len({pack.sha256 for pack in packs.values()}), 'binary', 'binaries')}")
    if faults:
        raise SystemExit(1)
