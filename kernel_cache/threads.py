"""A pool of threads that also serves a thread which outlives the main one.

Once the main thread has returned, Python lets no pool begin or take work, though the program's other threads go on.
"""

from collections.abc import Callable
from concurrent.futures import Executor, Future
from contextlib import suppress
from typing import Any, TypeVar

_Value = TypeVar("_Value")


class Threads(Executor):
    """Takes the arguments of `ThreadPoolExecutor`. Where there can be no pool, the caller does the work at once."""

    def __init__(self, count: int | None, **options: Any) -> None:
        self._pool: Executor | None = None
        with suppress(RuntimeError):  # even this import is refused
            from concurrent.futures import ThreadPoolExecutor  # noqa: PLC0415

            self._pool = ThreadPoolExecutor(count, **options)

    def submit(self, work: Callable[..., _Value], /, *arguments: Any, **options: Any) -> Future[_Value]:
        if self._pool is not None:
            try:
                return self._pool.submit(work, *arguments, **options)
            except RuntimeError as error:
                # After any other error the pool has the work already, and it must not be done twice.
                if not str(error).startswith("cannot schedule"):
                    raise
        future: Future[_Value] = Future()
        try:
            future.set_result(work(*arguments, **options))
        except Exception as error:
            future.set_exception(error)
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        if self._pool is not None:
            self._pool.shutdown(wait, cancel_futures=cancel_futures)
