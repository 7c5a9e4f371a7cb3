"""Many calls to a remote at once, so that its round trips overlap."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from kernel_cache.store.remotes.connection import Connection

_Item = TypeVar("_Item")
_Value = TypeVar("_Value")
_BATCH_BYTES = 8 << 20
_BYTES_IN_FLIGHT = 256 << 20


def call_for_all(
    connection: Connection, items: Iterable[_Item], call: Callable[[Any, Sequence[_Item]], object]
) -> None:
    """Like `in_flight`, for small items and a call that returns nothing."""

    def call_one_batch(remote: Any, batch: Sequence[_Item]) -> Sequence[_Item]:
        call(remote, batch)
        return batch

    for _ in in_flight(connection, ((item, 0) for item in items), call_one_batch):
        pass


def in_flight(
    connection: Connection, items: Iterable[tuple[_Item, int]], call: Callable[[Any, Sequence[_Item]], Sequence[_Value]]
) -> Iterator[tuple[_Item, _Value]]:
    """Yield each item with what `call` gave for it, in order. Items come with their sizes, which bound the memory."""
    from concurrent.futures import Future  # noqa: PLC0415 (it would slow every command that uses no remote)

    remote = connection.remote
    pending: deque[tuple[list[_Item], int, Future[Sequence[_Value]]]] = deque()

    def work(batch: list[_Item], future: Future[Sequence[_Value]]) -> None:
        try:
            future.set_result(connection.call(lambda remote: call(remote, batch)))
        except Exception as error:
            future.set_exception(error)

    for batch, size in _batches(items, remote.batch_size):
        pending.append((batch, size, Future()))
        # Not a pool, whose threads are waited for at exit, so that Ctrl-C would wait for the remote.
        try:
            threading.Thread(target=work, args=(batch, pending[-1][2]), name="kcache-sync", daemon=True).start()
        except RuntimeError:  # no thread can be had, as once the main thread has returned
            work(batch, pending[-1][2])
        while len(pending) > remote.parallel_calls or sum(each[1] for each in pending) > _BYTES_IN_FLIGHT:
            done, _, future = pending.popleft()
            yield from zip(done, future.result(), strict=True)
    for done, _, future in pending:
        yield from zip(done, future.result(), strict=True)


def _batches(items: Iterable[tuple[_Item, int]], most: int) -> Iterator[tuple[list[_Item], int]]:
    batch, total = [], 0
    for item, size in items:
        batch.append(item)
        total += size
        if len(batch) >= most or total >= _BATCH_BYTES:
            yield batch, total
            batch, total = [], 0
    if batch:
        yield batch, total
