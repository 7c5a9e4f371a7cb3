"""Verifying many entries on all cores."""

import signal
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import suppress
from functools import partial
from itertools import chain

from kernel_cache.store.trees.scan import Verdict
from kernel_cache.threads import Threads

Judge = Callable[[str], Verdict | None]

_FEWEST_WORTH_PROCESSES = 1000
_INTERRUPTS = (signal.SIGINT, signal.SIGTERM)
_inherited: list[Judge] = []


def judge_all(judge: Judge, names: list[str], jobs: int) -> Iterator[Verdict | None]:
    """Yield the verdict on each name, with up to `jobs` at work."""
    size = min(64, 1 + len(names) // (32 * jobs))
    batches = [names[start : start + size] for start in range(0, len(names), size)]
    workers: Executor = Threads(jobs)
    work = partial(_judge_batch, judge)
    # Among many entries, most are so small that parsing outweighs hashing, and that repays starting processes.
    if jobs > 1 and len(names) >= _FEWEST_WORTH_PROCESSES:
        with suppress(OSError, RuntimeError):  # a sandbox may have no semaphores, or the main thread has returned
            workers, work = _forked_workers(judge, min(jobs, len(batches))), partial(_judge_batch, None)
    try:
        # A pool that is interrupted while it starts does not know of all its workers, and would leave them behind.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _INTERRUPTS)
        try:
            results = workers.map(work, batches)
        except RuntimeError:  # no thread can be had
            results = map(partial(_judge_batch, judge), batches)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        yield from chain.from_iterable(results)
    finally:
        workers.shutdown(cancel_futures=True)


def _forked_workers(judge: Judge, count: int) -> Executor:
    """A forked worker inherits the function, with its open archive, so nothing of that is pickled."""
    from concurrent.futures.process import ProcessPoolExecutor  # noqa: PLC0415 (slower than verifying a small tree)
    from multiprocessing import get_context  # noqa: PLC0415

    return ProcessPoolExecutor(count, get_context("fork"), initializer=_start_worker, initargs=(judge,))


def _start_worker(judge: Judge) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _INTERRUPTS)
    _inherited.append(judge)


def _judge_batch(judge: Judge | None, names: list[str]) -> list[Verdict | None]:
    return list(map(judge or _inherited[0], names))
