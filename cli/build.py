"""`kcache build`."""

import os
from typing import Any

import click

from kernel_cache.errors import KernelCacheError

from .output import complain, json_option, print_json, print_table, say, with_progress
from .targets import open_cache


@click.command()
@click.argument("manifest", default="kernels.toml", type=click.Path(readable=False))
@click.option("--out", type=click.Path(file_okay=False), metavar="DIR", help="Also write NAME.json and NAME.so here.")
@click.option("--force", is_flag=True, help="Compile even what is cached.")
@click.option("--jobs", "-j", type=click.IntRange(min=1), metavar="N", help="Compilers at once. Default: all cores.")
@json_option
@click.pass_obj
def build(directory: str | None, manifest: str, out: str | None, force: bool, jobs: int | None, as_json: bool) -> None:
    """Compile the kernels of MANIFEST that are not cached.

    MANIFEST is kernels.toml by default. One kernel's failure does not stop the others.

    \b
    Example:
      kcache build kernels.toml --out build/kernel_meta
    """
    from concurrent.futures import ThreadPoolExecutor

    from kernel_cache import Kernel
    from kernel_cache.compiler.build import build_kernel
    from kernel_cache.compiler.manifest import read_manifest
    from kernel_cache.compiler.output import OutputFolder

    kernels = read_manifest(manifest)
    cache = open_cache(directory)
    output = OutputFolder(out) if out else None

    def build_one(kernel: Kernel) -> dict[str, Any]:
        try:
            result = build_kernel(kernel, cache, force=force)
            if output is not None:
                output.write(kernel.name, result.pack)
        except KernelCacheError as error:
            return {"name": kernel.name, "status": "failed", "entry": None, "error": str(error)}
        entry = result.pack.name if result.pack.path else None
        return {
            "name": kernel.name,
            "status": "built" if result.compiled else "cached",
            "entry": entry,
            "error": None,
        }

    workers = ThreadPoolExecutor(jobs or len(os.sched_getaffinity(0)))
    try:
        results = list(with_progress(workers.map(build_one, kernels), len(kernels), "building"))
    finally:
        workers.shutdown(cancel_futures=True)
        if output is not None:
            output.close()
    for error in dict.fromkeys(result["error"] for result in results if result["error"]):
        complain(error)
    totals = {status: sum(each["status"] == status for each in results) for status in ("built", "cached", "failed")}
    if as_json:
        print_json({**totals, "kernels": results})
    else:
        print_table((result["status"], result["entry"] or result["name"]) for result in results)
        say(", ".join(f"{number:,} {status}" for status, number in totals.items()))
    if totals["failed"]:
        raise SystemExit(1)
