"""Many calls to a remote at once, so that its round trips overlap.

Calls that share a slow link all end late, and together. So a transfer starts with one piece at a time, asks for
more at once while its calls end soon, and for less when they do not.
"""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

from kernel_cache.store.formats.pieces import PIECE_BYTES
from kernel_cache.store.remotes.connection import BackgroundCall, Connection

_Item = TypeVar("_Item")
_Value = TypeVar("_Value")
_MOST_BYTES_IN_FLIGHT = 64 << 20
_SHARE_OF_TIMEOUT = 0.25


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
    connection: Connection,
    items: Iterable[tuple[_Item, int]],
    call: Callable[[Any, Sequence[_Item]], Sequence[_Value]],
) -> Iterator[tuple[_Item, _Value]]:
    """Yield each item with what `call` gave for it, in order. Items come with their sizes, which bound the memory."""
    remote = connection.remote
    pending: deque[tuple[list[_Item], int, BackgroundCall[Sequence[_Value]]]] = deque()
    window = PIECE_BYTES

    def work(batch: list[_Item], size: int, remote: Any) -> Sequence[_Value]:
        nonlocal window
        started = time.monotonic()
        values = call(remote, batch)
        if time.monotonic() - started < connection.timeout * _SHARE_OF_TIMEOUT:
            window = min(window + size, _MOST_BYTES_IN_FLIGHT)
        else:
            window = max(window // 2, PIECE_BYTES)
        return values

    def take_first() -> Iterator[tuple[_Item, _Value]]:
        batch, _, running = pending.popleft()
        return zip(batch, connection.finish_transfer(running), strict=True)

    def is_full(size: int) -> bool:
        return len(pending) >= remote.parallel_calls or size + sum(each[1] for each in pending) > window

    for batch, size in _batches(items, remote.batch_size):
        while pending and (pending[0][2].ended.is_set() or is_full(size)):
            yield from take_first()
        pending.append((batch, size, connection.start_transfer(partial(work, batch, size))))
    while pending:
        yield from take_first()


def _batches(items: Iterable[tuple[_Item, int]], most: int) -> Iterator[tuple[list[_Item], int]]:
    batch: list[_Item] = []
    total = 0
    for item, size in items:
        if batch and total + size > PIECE_BYTES:
            yield batch, total
            batch, total = [], 0
        batch.append(item)
        total += size
        if len(batch) >= most or total >= PIECE_BYTES:
            yield batch, total
            batch, total = [], 0
    if batch:
        yield batch, total
