"""`push`: many entries at once, with several calls to a remote in flight."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from operator import methodcaller

from kernel_cache.errors import DamagedError, NewerFormatError, RemoteError
from kernel_cache.store.formats.deps import Record, merged_text
from kernel_cache.store.formats.kpack import OBJECT_SUFFIX, encode_object, portable_files
from kernel_cache.store.formats.signatures import adds_signature, with_signatures_of
from kernel_cache.store.put import key_of
from kernel_cache.store.remotes.connection import LEAST_SIZE_LIMIT, Connection
from kernel_cache.store.remotes.entries import entry_of, fetch_entry
from kernel_cache.store.remotes.in_flight import call_for_all, in_flight
from kernel_cache.store.remotes.remote import WritableRemote
from kernel_cache.store.transfer.copy import Exporter, Progress, Transfer, shown

_COPIED, _PRESENT = "copied", "present"  # any other outcome is the problem

_Object = tuple[str, bytes]


def push(
    connections: Sequence[Connection], exporter: Exporter, replace: bool, dry_run: bool, progress: Progress | None
) -> Transfer:
    """With several remotes, an entry counts once for each."""
    result = exporter.result
    for connection in connections:
        shared: set[str] = set()
        sizes: dict[str, int] = {}
        objects = _objects(exporter, sizes, progress)
        for (key, _), outcome in in_flight(connection, objects, partial(_send, connection, replace, dry_run)):
            name = key.removesuffix(OBJECT_SUFFIX)
            if outcome == _COPIED:
                result.count(name, sizes[name], dry_run=dry_run)
            elif outcome == _PRESENT:
                result.present += 1
            else:
                result.problems[name] = outcome
                continue
            shared.add(name)
        if not dry_run:
            call_for_all(connection, exporter.records(shared), _send_records)
    exporter.note_left_out()
    return result


def _objects(exporter: Exporter, sizes: dict[str, int], progress: Progress | None) -> Iterator[tuple[_Object, int]]:
    for name in shown(exporter.names, len(exporter.names), progress):
        try:
            if files := exporter.files(name, is_timed=True):
                sizes[name] = sum(len(data) for _, data in files)
                yield (name + OBJECT_SUFFIX, encode_object(files)), sizes[name]
        except DamagedError as error:  # it is past the limit of an object
            exporter.result.problems[name] = str(error)


def _send(
    connection: Connection, replace: bool, dry_run: bool, remote: WritableRemote, batch: Sequence[_Object]
) -> list[str]:
    """Return each object's outcome."""
    same = [False] * len(batch) if replace else remote.has_same(batch)
    outcomes = {key: _PRESENT for (key, _), is_same in zip(batch, same, strict=True) if is_same}
    new = [each for each in batch if each[0] not in outcomes]
    if not dry_run:
        outcomes |= _put(connection, new, replace)
    for key, data in new:
        if key not in outcomes:
            outcomes[key] = _COPIED if replace else _resolve_clash(remote, key, data, dry_run)
    if remote.expires and not dry_run:
        remote.touch([key for key, outcome in outcomes.items() if outcome == _PRESENT])
    return [outcomes[key] for key, _ in batch]


def _put(connection: Connection, objects: Sequence[_Object], replace: bool) -> dict[str, str]:
    """Return the outcome of each object whose name was free. A large one goes alone, as its refusal ends a batch."""
    small = [each for each in objects if len(each[1]) < LEAST_SIZE_LIMIT]
    stored = connection.call(lambda remote: remote.put_many(small, replace=replace))
    outcomes = {key: _COPIED for (key, _), is_stored in zip(small, stored, strict=True) if is_stored}
    for key, data in objects:
        try:
            if len(data) >= LEAST_SIZE_LIMIT and connection.call(methodcaller("put", key, data, replace=replace)):
                outcomes[key] = _COPIED
        except RemoteError as error:
            if not connection.is_refused_for_size(error, len(data)):
                raise
            outcomes[key] = f"{key.removesuffix(OBJECT_SUFFIX)}: its {len(data):,} bytes were refused: {error}"
    return outcomes


def _resolve_clash(remote: WritableRemote, key: str, data: bytes, dry_run: bool) -> str:
    """The remote may have the name. Its entry stays, unless that is damaged or lacks a signature that ours has."""
    name = key.removesuffix(OBJECT_SUFFIX)
    ours = entry_of(remote, name, data)
    assert ours is not None
    try:
        theirs = fetch_entry(remote, name)
    except NewerFormatError as error:
        return str(error)
    except DamagedError:
        theirs = None
    if theirs is not None:
        digest = key_of(name, ours)
        if digest is None and theirs != ours:
            return f"{remote.url}/{name}: already holds another kernel; --replace replaces it"
        if digest == key_of(name, theirs) and not adds_signature(ours, theirs):
            return _PRESENT
        merged = with_signatures_of(ours, theirs)
        data = encode_object(portable_files(name, merged, None, fallback_info=ours.read_info()))
    if not dry_run:
        remote.put(key, data, replace=True)
    return _COPIED


def _send_records(remote: WritableRemote, batch: Sequence[Record]) -> None:
    changed, names = [], [each.name for each in batch]
    for record, old in zip(batch, remote.get_many(names), strict=True):
        with suppress(NewerFormatError):
            if (text := merged_text(record, old)) != old:
                changed.append((record.name, text))
    remote.put_many(changed, replace=True)
    if remote.expires:
        remote.touch(names)
