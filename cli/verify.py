"""`kcache verify`."""

import os
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain
from typing import TYPE_CHECKING

import click

from .output import complain, count, json_option, print_json, say, with_progress
from .targets import cache_path, entries_at, note_linked_folders

if TYPE_CHECKING:
    from kernel_cache.store.scan import Verdict
    from kernel_cache.store.signing import Trust
    from kernel_cache.store.tree import Tree

    _Judge = Callable[[str], Verdict | None]

_FEWEST_WORTH_PROCESSES = 1000
_inherited: "list[_Judge]" = []


@click.command()
@click.argument("paths", metavar="[PATH]...", nargs=-1, type=click.Path(readable=False))
@click.option("--jobs", "-j", type=click.IntRange(min=1), metavar="N", help="Cores to use. Default: all cores.")
@json_option
@click.pass_obj
def verify(directory: str | None, paths: tuple[str, ...], jobs: int | None, as_json: bool) -> None:
    """Check every kernel under each PATH, or in the cache.

    A PATH may be a bundle or a wheel. It changes nothing, and exits with 1 if a kernel is damaged, or
    lacks a signature that $KCACHE_TRUSTED_KEYS asks for.

    \b
    Example:
      kcache verify rank_0/kernel_meta rank_1/kernel_meta
    """
    from kernel_cache.store.scan import Status
    from kernel_cache.store.settings import trust_of
    from kernel_cache.store.units import format_size

    if not paths:
        root = cache_path(directory)
        paths = (root,) if directory or os.path.lexists(root) else ()
    totals: Counter[str] = Counter()
    size = 0
    problems = []
    trust = trust_of(None)
    for tree, names in [entries_at(path, directory) for path in dict.fromkeys(map(os.path.normpath, paths))]:
        for verdict in _verdicts(tree, names, trust, jobs or len(os.sched_getaffinity(0))):
            totals[verdict.status] += 1
            size += verdict.size
            if verdict.status in (Status.DAMAGED, Status.NEWER, Status.UNTRUSTED):
                name = tree.prefix + verdict.name if len(paths) > 1 else verdict.name
                problems.append({"name": name, "reason": str(verdict.reason)})
    if as_json:
        print_json({**{status.value: totals[status] for status in Status}, "bytes": size, "problems": problems})
    else:
        for problem in problems:
            say(problem["reason"])
        remarks = {
            Status.NEWER: f"{totals[Status.NEWER]:,} for a later kcache",
            Status.UNTRUSTED: f"{totals[Status.UNTRUSTED]:,} untrusted",
            Status.SKIPPED: f"{count(totals[Status.SKIPPED], 'other JSON file')} skipped",
            Status.LITTER: count(totals[Status.LITTER], "file") + " of no kernel",
        }
        summary = [f"{totals[Status.OK]:,} ok ({format_size(size)})", f"{totals[Status.DAMAGED]:,} damaged"]
        say(", ".join(summary + [remark for status, remark in remarks.items() if totals[status]]))
    if paths and not problems and not totals[Status.OK]:
        complain(f"there are no kernels in {', '.join(paths)}")
    if problems:
        raise SystemExit(1)


def _verdicts(tree: "Tree", names: list[str] | None, trust: "Trust | None", jobs: int) -> list["Verdict"]:
    from kernel_cache.store.scan import Listing, judge

    listing = tree.listing() if names is None else Listing(names)
    note_linked_folders(tree.prefix, listing.strays)
    judged = with_progress(
        _judge_all(lambda name: judge(tree, name, trust), listing.names, jobs), len(listing.names), "verifying"
    )
    verdicts = sorted(filter(None, judged), key=lambda verdict: verdict.name)
    return verdicts + listing.leftovers(verdicts)


def _judge_all(judge: "_Judge", names: list[str], jobs: int) -> Iterator["Verdict | None"]:
    """Among many entries, most are so small that parsing outweighs hashing, and that repays starting processes."""
    if jobs > 1 and len(names) >= _FEWEST_WORTH_PROCESSES:
        import multiprocessing
        from concurrent.futures import ProcessPoolExecutor

        try:
            workers = ProcessPoolExecutor(
                min(jobs, len(names) // 4),
                multiprocessing.get_context("fork"),
                initializer=_start_worker,
                initargs=(judge,),
            )
        except (OSError, NotImplementedError):
            pass  # some sandboxes have no semaphores
        else:
            try:
                yield from workers.map(_judge_in_worker, names, chunksize=min(64, 1 + len(names) // (16 * jobs)))
            finally:
                workers.shutdown(cancel_futures=True)
            return
    yield from _in_threads(judge, names, jobs) if jobs > 1 and len(names) > 1 else map(judge, names)


def _in_threads(judge: "_Judge", names: list[str], jobs: int) -> Iterator["Verdict | None"]:
    """In any order. This thread works too, so it wakes nobody for each entry."""
    import threading

    pending, done = deque(names), deque["Verdict | Exception | None"]()

    def work() -> Iterator[None]:
        with suppress(IndexError):
            while True:
                name = pending.popleft()
                try:
                    done.append(judge(name))
                except Exception as error:
                    done.append(error)
                yield

    helpers = [threading.Thread(target=list, args=[work()], daemon=True) for _ in range(min(jobs, len(names)) - 1)]
    for helper in helpers:
        with suppress(RuntimeError):
            helper.start()

    def wait() -> Iterator[None]:
        for helper in helpers:
            if helper.ident:
                helper.join()
        yield

    for _ in chain(work(), wait()):
        while done:
            if isinstance(verdict := done.popleft(), Exception):
                raise verdict
            yield verdict


def _start_worker(judge: "_Judge") -> None:
    """A forked worker inherits the function, with its open archive, so nothing of that is pickled."""
    import signal

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    _inherited.append(judge)


def _judge_in_worker(name: str) -> "Verdict | None":
    return _inherited[0](name)
