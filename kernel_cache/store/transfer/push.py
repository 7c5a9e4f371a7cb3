"""`push`: many entries at once, with several calls to a remote in flight. Each entry takes three steps:

1. compare it with what the remote has. One with no large file is stored at once, if its name is free;
2. send the pieces that the remote lacks;
3. store the object, which so never leads to a piece that is still to come.

`push` compares by the server's own hash, so it downloads an entry only if that differs. On Azure, or if Redis forbids
scripts or a bucket encrypts with your keys, it downloads each entry's small files. Of a large file it checks only that
the pieces are there; `verify` reads them. An entry that lacks a signature of ours is replaced. A request may take as
long as it makes progress, with pauses of up to twice `remote_timeout`.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from kernel_cache.errors import DamagedError, NewerFormatError
from kernel_cache.store.formats.deps import Record, merged_text
from kernel_cache.store.formats.kpack import OBJECT_SUFFIX, Encoded, encode_object
from kernel_cache.store.formats.pieces import LargeFile
from kernel_cache.store.formats.portable import portable_files
from kernel_cache.store.formats.signatures import adds_signature, with_signatures_of
from kernel_cache.store.key import label_of
from kernel_cache.store.put import key_of
from kernel_cache.store.remotes.connection import Connection
from kernel_cache.store.remotes.entries import Download, fetch_entry
from kernel_cache.store.remotes.in_flight import call_for_all, in_flight
from kernel_cache.store.remotes.piece_sender import Parcel, PieceSender
from kernel_cache.store.remotes.remote import WritableRemote
from kernel_cache.store.sharing import CountedOnce
from kernel_cache.store.transfer.exporter import Exporter
from kernel_cache.store.transfer.result import Progress, Transfer, shown

_COPIED, _PRESENT = "copied", "present"  # any other outcome is the problem

_Entry = tuple[str, Encoded]


class _Plan(NamedTuple):
    """What step 1 has decided for an entry. `data` is the object that step 3 is to store, if any."""

    name: str
    outcome: str
    data: bytes | None = None
    replace: bool = True


def push(
    connections: Sequence[Connection], exporter: Exporter, replace: bool, dry_run: bool, progress: Progress | None
) -> Transfer:
    """With several remotes, an entry counts once for each."""
    result = exporter.result
    for connection in connections:
        shared: set[str] = set()
        sizes: dict[str, int] = {}
        compare = partial(_compare, connection, replace, dry_run)
        parcels = (parcel for _, parcel in in_flight(connection, _entries(exporter, sizes, progress), compare))
        plans = (parcel.owner for parcel in parcels) if dry_run else _carried_out(connection, parcels)
        for name, outcome, *_ in plans:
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


def _entries(exporter: Exporter, sizes: dict[str, int], progress: Progress | None) -> Iterator[tuple[_Entry, int]]:
    once = CountedOnce()
    for name in shown(exporter.names, len(exporter.names), progress):
        try:
            if files := exporter.files(name, is_timed=True):
                encoded = encode_object(files)
                large = sum(file.size for file in encoded.large_files)
                sizes[name] = sum(len(data) for _, data in files) - large
                sizes[name] += sum(once.size(file, file.size) for file in encoded.large_files)
                yield (name, encoded), len(encoded.data) + large
        except DamagedError as error:  # it is past the limit of an entry
            exporter.result.problems[name] = str(error)


def _compare(
    connection: Connection, replace: bool, dry_run: bool, remote: WritableRemote, batch: Sequence[_Entry]
) -> list[Parcel[_Plan]]:
    """Take step 1."""
    objects = {name: (name + OBJECT_SUFFIX, encoded.data) for name, encoded in batch}
    same = [False] * len(batch) if replace else remote.has_same(list(objects.values()))
    outcomes = {name: _PRESENT for name, is_same in zip(objects, same, strict=True) if is_same}
    small = [name for name, encoded in batch if name not in outcomes and not encoded.large_files]
    if small and not dry_run:
        stored = remote.put_many([objects[name] for name in small], replace=replace)
        outcomes |= {name: _COPIED for name, is_stored in zip(small, stored, strict=True) if is_stored}
    parcels = []
    for name, encoded in batch:
        if name in outcomes:
            parcels.append(Parcel(_Plan(name, outcomes[name]), encoded.large_files, False))
        elif replace:
            parcels.append(Parcel(_Plan(name, _COPIED, encoded.data), encoded.large_files, True))
        else:
            parcels.append(_resolve_clash(connection, name, encoded))
    if remote.expires and not dry_run:
        remote.touch([each.owner.name + OBJECT_SUFFIX for each in parcels if each.owner.outcome == _PRESENT])
    return parcels


def _resolve_clash(connection: Connection, name: str, encoded: Encoded) -> Parcel[_Plan]:
    """The remote may have the name. Its entry stays, unless that is damaged or lacks a signature that ours has."""
    in_both: dict[LargeFile, bytes] = {}

    def find(digest: str, size: int) -> bytes | None:
        if (data := encoded.large_files.get(LargeFile(digest, size))) is not None:
            in_both[LargeFile(digest, size)] = data
        return data

    try:
        theirs = fetch_entry(connection, name, find)
    except NewerFormatError as error:
        return Parcel(_Plan(name, str(error)), {}, False)
    except DamagedError:
        return Parcel(_Plan(name, _COPIED, encoded.data), encoded.large_files, True)
    if theirs is not None:
        download = Download(connection.url, name, encoded.data)
        for file, data in encoded.large_files.items():
            download.give(file, data)
        ours = download.take_pack()
        digest = key_of(name, ours)
        if digest is None and theirs != ours:
            problem = f"{connection.url}/{name}: already holds another kernel; --replace replaces it"
            return Parcel(_Plan(name, problem), {}, False)
        if digest == key_of(name, theirs) and not adds_signature(ours, theirs):
            return Parcel(_Plan(name, _PRESENT), in_both, False)
        merged = with_signatures_of(ours, theirs)
        encoded = encode_object(portable_files(name, merged, None, fallback_info=ours.read_info()))
    return Parcel(_Plan(name, _COPIED, encoded.data, replace=theirs is not None), encoded.large_files, False)


def _carried_out(connection: Connection, parcels: Iterator[Parcel[_Plan]]) -> Iterator[_Plan]:
    """Take steps 2 and 3. An entry that was there without some of its pieces counts as copied."""

    sent = PieceSender(connection).send(parcels)
    plans = (plan._replace(outcome=_COPIED) if has_sent else plan for plan, has_sent in sent)
    sized = ((plan, len(plan.data or b"")) for plan in plans)
    return (done for _, done in in_flight(connection, sized, partial(_store, connection)))


def _store(connection: Connection, remote: WritableRemote, plans: Sequence[_Plan]) -> list[_Plan]:
    """Take step 3. Another host may have taken a name since step 1, and then its entry stays."""
    taken = set()
    for replace in (True, False):
        if objects := {plan.name: plan.data for plan in plans if plan.data and plan.replace == replace}:
            stored = remote.put_many([(name + OBJECT_SUFFIX, data) for name, data in objects.items()], replace=replace)
            taken |= {name for name, is_stored in zip(objects, stored, strict=True) if not is_stored}
    return [_beaten_to(connection, plan.name) if plan.name in taken else plan for plan in plans]


def _beaten_to(connection: Connection, name: str) -> _Plan:
    if label_of(name) != name:  # any build of a key will do
        return _Plan(name, _PRESENT)
    return _Plan(name, f"{connection.url}/{name}: was stored by another host meanwhile; push again to compare the two")


def _send_records(remote: WritableRemote, batch: Sequence[Record]) -> None:
    changed, names = [], [each.name for each in batch]
    for record, old in zip(batch, remote.get_many(names), strict=True):
        with suppress(NewerFormatError):
            if (text := merged_text(record, old)) != old:
                changed.append((record.name, text))
    remote.put_many(changed, replace=True)
    if remote.expires:
        remote.touch(names)
