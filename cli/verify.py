"""`kcache verify`."""

import os
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

from .output import complain, count, json_option, print_json, say, with_progress
from .targets import cache_path, entries_at, note_linked_folders

if TYPE_CHECKING:
    from kernel_cache.store.scan import Verdict

_FEWEST_WORTH_PROCESSES = 16


@click.command()
@click.argument("paths", metavar="[PATH]...", nargs=-1, type=click.Path(readable=False))
@click.option("--jobs", "-j", type=click.IntRange(min=1), metavar="N", help="Processes to use. Default: all cores.")
@json_option
@click.pass_obj
def verify(directory: str | None, paths: tuple[str, ...], jobs: int | None, as_json: bool) -> None:
    """Check every kernel under each PATH, or in the cache.

    It changes nothing, and exits with 1 if a kernel is damaged.

    \b
    Example:
      kcache verify rank_0/kernel_meta rank_1/kernel_meta
    """
    from kernel_cache.store.scan import Status
    from kernel_cache.store.units import format_size

    if not paths:
        root = cache_path(directory)
        paths = (root,) if directory or os.path.lexists(root) else ()
    totals: Counter[str] = Counter()
    size = 0
    problems = []
    for root, names in [entries_at(path) for path in dict.fromkeys(map(os.path.normpath, paths))]:
        for verdict in _verdicts(root, names, jobs or len(os.sched_getaffinity(0))):
            totals[verdict.status] += 1
            size += verdict.size
            if verdict.status in (Status.DAMAGED, Status.NEWER):
                name = os.path.join(root, verdict.name) if len(paths) > 1 else verdict.name
                problems.append({"name": name, "reason": str(verdict.reason)})
    if as_json:
        print_json({**{status.value: totals[status] for status in Status}, "bytes": size, "problems": problems})
    else:
        for problem in problems:
            say(problem["reason"])
        remarks = {
            Status.NEWER: f"{totals[Status.NEWER]:,} for a later kcache",
            Status.SKIPPED: f"{count(totals[Status.SKIPPED], 'other JSON file')} skipped",
            Status.LITTER: count(totals[Status.LITTER], "file") + " of no kernel",
        }
        summary = [f"{totals[Status.OK]:,} ok ({format_size(size)})", f"{totals[Status.DAMAGED]:,} damaged"]
        say(", ".join(summary + [remark for status, remark in remarks.items() if totals[status]]))
    if paths and not problems and not totals[Status.OK]:
        complain(f"there are no kernels in {', '.join(paths)}")
    if problems:
        raise SystemExit(1)


def _verdicts(root: str, names: list[str] | None, jobs: int) -> list["Verdict"]:
    from kernel_cache.store.scan import Listing, list_tree

    listing = list_tree(root) if names is None else Listing(names)
    note_linked_folders(root, listing.strays)
    judged = with_progress(_judge_all(root, listing.names, jobs), len(listing.names), "verifying")
    verdicts = [verdict for verdict in judged if verdict]
    return verdicts + listing.leftovers(verdicts)


def _judge_all(root: str, names: list[str], jobs: int) -> Iterator["Verdict | None"]:
    """Processes, not threads: most binaries are so small that parsing outweighs hashing."""
    from functools import partial

    from kernel_cache.store.scan import judge

    if jobs > 1 and len(names) >= _FEWEST_WORTH_PROCESSES:
        import multiprocessing
        import signal
        from concurrent.futures import ProcessPoolExecutor

        try:
            workers = ProcessPoolExecutor(
                min(jobs, len(names) // 4),
                multiprocessing.get_context("fork"),
                initializer=signal.signal,
                initargs=(signal.SIGINT, signal.SIG_IGN),
            )
        except (OSError, NotImplementedError):
            pass  # some sandboxes have no semaphores
        else:
            try:
                yield from workers.map(partial(judge, root), names, chunksize=min(64, 1 + len(names) // (16 * jobs)))
            finally:
                workers.shutdown(cancel_futures=True)
            return
    yield from map(partial(judge, root), names)
