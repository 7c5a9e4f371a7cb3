"""Calling an AKG CPU kernel.

It takes one pointer, to an array of pointers: a table of callbacks, the inputs, then the outputs. The table
is parallel-for, malloc, free and a spare.

Where its `.o` was kept without its `.so`, `cc` links it once and the library is cached. An input that the kernel
assigns to is `inout`, and the placeholder output that AKG lists for it is zero.
"""

import ctypes
import os
import threading
from collections.abc import Sequence
from concurrent.futures import Future, wait
from functools import cache
from typing import Any

from kernel_cache.loader.context import Launcher
from kernel_cache.loader.devices.cpu_dlopen import libc
from kernel_cache.threads import Threads

_Kernel = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_Task = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_void_p)
_ParallelFor = ctypes.CFUNCTYPE(ctypes.c_int, _Task, ctypes.c_void_p, ctypes.c_int)


class _ThreadState(threading.local):
    """What one thread keeps while it runs an AKG kernel."""

    in_task = False
    failure: BaseException | None = None


_state = _ThreadState()


def akg_launcher(function: int) -> Launcher:
    kernel = _Kernel(function)

    def launch(addresses: Sequence[Any], _options: object) -> None:
        kernel((ctypes.c_void_p * (1 + len(addresses)))(ctypes.addressof(_CALLBACKS), *addresses))
        failure, _state.failure = _state.failure, None
        if failure is not None:
            raise failure

    return launch


@cache
def _workers(_pid: int) -> Threads:
    """One pool per process: a forked child has none of its parent's threads."""
    return Threads(os.cpu_count(), thread_name_prefix="kcache-akg")


def _run_task(task: Any, index: int, count: int, data: int) -> int:
    was_in_task, _state.in_task = _state.in_task, True
    try:
        return int(task(index, count, data))
    finally:
        _state.in_task = was_in_task


def _parallel_for(task: Any, data: int, most_tasks: int) -> int:
    # A task takes its share of the work from the count that it is given, so any count is right.
    cores = 1 if _state.in_task else len(os.sched_getaffinity(0))
    count = min(cores, most_tasks) if most_tasks > 0 else cores
    started: list[Future[int]] = []
    try:
        for index in range(1, count):
            started.append(_workers(os.getpid()).submit(_run_task, task, index, count, data))
        return int(any([_run_task(task, 0, count, data), *(future.result() for future in started)]))
    except BaseException as error:
        # ctypes would drop it, and the caller would take half-written outputs for a result.
        _state.failure = error
        wait(started)
        return -1


_parallel_for_pointer = _ParallelFor(_parallel_for)
_CALLBACKS = (ctypes.c_void_p * 4)(
    *(ctypes.cast(function, ctypes.c_void_p) for function in (_parallel_for_pointer, libc.malloc, libc.free))
)
