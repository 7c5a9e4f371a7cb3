"""`push` and `pull`: many entries at once, with several calls to the remote in flight."""

import threading
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import TypeVar

from kernel_cache.errors import DamagedError, KernelCacheError, NewerFormatError
from kernel_cache.pack.names import check_name
from kernel_cache.pack.pack import KernelPack
from kernel_cache.pack.request import info_of
from kernel_cache.store.key import label_of
from kernel_cache.store.placement import key_of
from kernel_cache.store.portable import (
    OBJECT_SUFFIX,
    EntryFiles,
    adds_signature,
    encode_object,
    portable_files,
    with_signatures_of,
)
from kernel_cache.store.records import Result, is_record, merged_record, parse_foreign_record
from kernel_cache.store.remotes.base import Remote
from kernel_cache.store.remotes.connection import Connection
from kernel_cache.store.transfer import Intake, Outflow, Progress, Transfer, choose, shown

_Item = TypeVar("_Item")
_Value = TypeVar("_Value")
_BATCH_BYTES = 8 << 20
_BYTES_IN_FLIGHT = 256 << 20


def push(connection: Connection, outflow: Outflow, replace: bool, progress: Progress | None) -> Transfer:
    result, shared = outflow.result, set()
    there = {} if replace else connection.call(lambda remote: remote.list_objects())

    def send(remote: Remote, batch: Sequence[tuple[str, EntryFiles]]) -> list[str]:
        """For each entry: "copied", "present", or the problem."""
        objects = [(name + OBJECT_SUFFIX, encode_object(files)) for name, files in batch]
        new = [each for each in objects if each[0] not in there]
        stored = {each[0] for each, done in zip(new, remote.put_many(new, replace=replace), strict=True) if done}
        return [
            "copied" if key in stored else _settle_clash(remote, name, data)
            for (name, _), (key, data) in zip(batch, objects, strict=True)
        ]

    def entries() -> Iterator[tuple[tuple[str, EntryFiles], int]]:
        for name in shown(outflow.names, len(outflow.names), progress):
            if files := outflow.files(name, is_timed=True):
                yield (name, files), sum(len(data) for _, data in files)

    for (name, files), outcome in _in_flight(connection, entries(), send):
        if outcome in ("copied", "present"):
            shared.add(name)
            result.copied += outcome == "copied"
            result.present += outcome == "present"
            result.bytes += sum(len(data) for _, data in files) * (outcome == "copied")
        else:
            result.problems[name] = outcome
    deque(_in_flight(connection, ((record, 0) for record in outflow.records(shared)), _send_records), 0)
    return result


def _settle_clash(remote: Remote, name: str, data: bytes) -> str:
    """The remote has the name. Its entry stays, unless that is damaged or lacks a signature that ours has."""
    key = name + OBJECT_SUFFIX
    ours = remote.entry(name, data)
    assert ours is not None
    try:
        theirs = remote.get_entry(name)
    except NewerFormatError as error:
        return str(error)
    except DamagedError:
        theirs = None
    if theirs is not None:
        digest = key_of(name, ours)
        if digest is None and theirs != ours:
            return f"{remote.place}{name}: already holds another kernel; --replace replaces it"
        if digest == key_of(name, theirs) and not adds_signature(ours, theirs):
            return "present"
        data = encode_object(portable_files(name, with_signatures_of(ours, theirs), None, fallback_info=info_of(ours)))
    remote.put(key, data, replace=True)
    return "copied"


def _send_records(remote: Remote, batch: Sequence[tuple[str, str, list[Result]]]) -> list[None]:
    changed = []
    for (record, base, results), old in zip(batch, remote.get_many([each[0] for each in batch]), strict=True):
        with suppress(NewerFormatError):
            if (text := merged_record(base, results, old)) != old:
                changed.append((record, text))
    remote.put_many(changed, replace=True)
    return [None] * len(batch)


def pull(connection: Connection, taker: Intake, patterns: Iterable[str] | None, progress: Progress | None) -> None:
    if connection.url.is_writable or patterns is None:
        objects = connection.call(lambda remote: remote.list_objects())
        sizes = {
            name.removesuffix(OBJECT_SUFFIX): size for name, size in objects.items() if name.endswith(OBJECT_SUFFIX)
        }
        names = choose(sizes, patterns, str(connection.url))
    else:
        objects, sizes = {}, {}
        names = list(map(check_name, [patterns] if isinstance(patterns, str) else patterns))
    wanted = [name for name in names if not taker.has_keyed(name)]
    taker.result.present += len(names) - len(wanted)
    fetched = _in_flight(connection, ((name, sizes.get(name, 0)) for name in wanted), _fetch)
    for name, found in shown(fetched, len(wanted), progress):
        taker.take(name, partial(_unless_error, found))
    for record, raw in _in_flight(
        connection, _records_of(objects, names), lambda remote, batch: remote.get_many(batch)
    ):
        with suppress(KernelCacheError):
            taker.take_record(record, *parse_foreign_record(raw or b"", record))


def _unless_error(found: KernelPack | KernelCacheError) -> KernelPack:
    if isinstance(found, KernelCacheError):
        raise found
    return found


def _records_of(objects: Mapping[str, int], names: Collection[str]) -> Iterator[tuple[str, int]]:
    labels = set(map(label_of, names))
    return ((name, size) for name, size in objects.items() if is_record(name) and name.rpartition("_")[0] in labels)


def _fetch(remote: Remote, names: Sequence[str]) -> list[KernelPack | KernelCacheError]:
    def entry(name: str, data: bytes | None) -> KernelPack | KernelCacheError:
        try:
            return remote.entry(name, data) or KernelCacheError(f"{remote.place}{name}: there is no such entry")
        except (DamagedError, NewerFormatError) as error:
            return error

    try:
        return list(map(entry, names, remote.get_many([name + OBJECT_SUFFIX for name in names])))
    except DamagedError as error:
        return [error] * len(names)


def _in_flight(
    connection: Connection,
    items: Iterable[tuple[_Item, int]],
    call: Callable[[Remote, Sequence[_Item]], Sequence[_Value]],
) -> Iterator[tuple[_Item, _Value]]:
    """Each item with what `call` gave for it, in order. Items come with their sizes, which bound the memory."""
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
        threading.Thread(target=work, args=(batch, pending[-1][2]), name="kcache-sync", daemon=True).start()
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
