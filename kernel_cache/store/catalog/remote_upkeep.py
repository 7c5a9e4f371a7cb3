"""What an operator does to a remote: counting, verifying and deleting its entries.

A large file goes with the last entry that has it; an entry that is uploaded with it at that very moment is built or
pushed again. `prune` also deletes records that lead to no entry, and pieces that belong to none and are a day old. In a
bucket and on `file://`, it deletes dead writers' leftovers, and the lists of jobs older than `--max-age`. On Redis, an
entry that does not say when it was built has no age, so only a size or a count removes it.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from math import inf
from typing import TYPE_CHECKING, Any

from kernel_cache.errors import KernelCacheError, NewerFormatError, UntrustedError
from kernel_cache.pack.pack import KernelPack
from kernel_cache.store.catalog.remote_catalog import RemoteCatalog
from kernel_cache.store.formats.deps import Record, entry_name
from kernel_cache.store.formats.job_list import JOB_SUFFIX, LIST_START, job_of
from kernel_cache.store.formats.kpack import OBJECT_SUFFIX
from kernel_cache.store.formats.pieces import PIECE_HEADER_BYTES, is_piece, uploaded_at
from kernel_cache.store.formats.portable import check_info
from kernel_cache.store.key import label_of
from kernel_cache.store.local.prune import Pruned, PruneRules
from kernel_cache.store.put import key_of
from kernel_cache.store.remotes.entries import fetch_entries
from kernel_cache.store.remotes.in_flight import call_for_all, in_flight
from kernel_cache.store.remotes.remote import DRAFT_SUFFIX, LEASE_SUFFIX
from kernel_cache.store.trees.scan import Status, Verdict

if TYPE_CHECKING:
    from kernel_cache.store.formats.signing import Trust

# The lease of a key or of a job's list, or a draft. Nobody else has a file of such a name.
_LEFTOVER = rf"(_[0-9a-f]{{32}}|\{JOB_SUFFIX})\{LEASE_SUFFIX}$|(^|[/.])[0-9a-f]{{16}}\{DRAFT_SUFFIX}$"
_LEFTOVER_SECONDS = 86400  # far longer than any upload or lease, and than any clock is wrong


def remote_stats(catalogs: Sequence[RemoteCatalog]) -> dict[str, Any]:
    summaries = [each for catalog in catalogs for each in catalog.summaries(catalog.names(), with_requests=False)]
    runtimes = Counter(each.history.get("runtime") or "other" for each in summaries)
    return {
        "remote": " ".join(catalog.label for catalog in catalogs),
        "entries": len(summaries),
        "bytes": sum(sum(catalog.sizes(catalog.names()).values()) for catalog in catalogs),
        "runtimes": dict(runtimes.most_common()),
        "jobs": sorted({job_of(name) for catalog in catalogs for name in _job_lists(catalog)}),
    }


def judge_remote(catalog: RemoteCatalog, names: Iterable[str], trust: "Trust | None") -> Iterator[Verdict]:
    """Download and verify each entry, as a job would. Those with large files come last."""
    for name, found in fetch_entries(catalog.connection, ((name, catalog.object_size(name)) for name in names)):
        try:
            if isinstance(found, KernelCacheError):
                raise found
            if found is not None:
                _check(name, found, trust)
                yield Verdict(name, Status.OK, None, len(found.binary) + sum(map(len, found.files.values())))
        except KernelCacheError as error:
            kinds = {NewerFormatError: Status.NEWER, UntrustedError: Status.UNTRUSTED}
            yield Verdict(name, kinds.get(type(error), Status.DAMAGED), str(error))


def remove_from_remote(catalog: RemoteCatalog, names: Sequence[str]) -> None:
    """Delete entries, and then the pieces and the dependency records that only they had."""
    _delete(catalog, [name + OBJECT_SUFFIX for name in names], _pieces_of_only(catalog, names))
    _remove_dead_records(catalog, catalog.records(names), set(names))


def prune_remote(catalog: RemoteCatalog, rules: PruneRules, now: float) -> Pruned:
    """An entry whose age is not known is never too old, but it is the first to go for want of room."""
    summaries = catalog.summaries(filter(rules.covers, catalog.names()), with_requests=False)
    entries = sorted((each for each in summaries if not each.is_newer), key=lambda each: each.used_at or 0)
    verdicts = judge_remote(catalog, [each.name for each in entries], None) if rules.damaged else ()
    damaged = {verdict.name for verdict in verdicts if verdict.status is Status.DAMAGED}
    due, kept = list[str](), list[str]()
    for entry in entries:
        is_due = entry.name in damaged or _is_older(entry.used_at, rules.max_age, now)
        (due if is_due else kept).append(entry.name)
    # A shared piece counts as its newest entry's, since it stays until that one goes.
    removed = due + rules.trim(kept, catalog.sizes(kept[::-1]).__getitem__)
    objects, pieces = [name + OBJECT_SUFFIX for name in removed], _pieces_of_only(catalog, removed)
    if rules.among is None:
        pieces += _abandoned_pieces(catalog, now)
    if not rules.dry_run:
        _delete(catalog, objects, pieces)
        _remove_dead_records(catalog, catalog.records(), set(removed))
        _delete(catalog, _leftovers(catalog, rules.max_age if rules.among is None else inf, now))
    return Pruned(removed, sum(catalog.objects[name].size for name in objects + pieces))


def _pieces_of_only(catalog: RemoteCatalog, names: Sequence[str]) -> list[str]:
    pieces = catalog.pieces_of(names)
    if not pieces or catalog.may_hide_pieces():  # which reads the outline of every entry
        return []
    return list(pieces - catalog.pieces_of(set(catalog.names()).difference(names)))


def _abandoned_pieces(catalog: RemoteCatalog, now: float) -> list[str]:
    """Return the pieces of replaced entries and of failed uploads. A new one may belong to an upload under way."""
    pieces = set(filter(is_piece, catalog.objects))
    if not pieces or catalog.may_hide_pieces():
        return []
    starts = _starts(catalog, pieces - catalog.pieces_of(catalog.names()), PIECE_HEADER_BYTES)
    return [name for name, start in starts if _is_older(uploaded_at(start), _LEFTOVER_SECONDS, now)]


def _check(name: str, pack: KernelPack, trust: "Trust | None") -> None:
    check_info(pack)
    if pack.key_digest and label_of(name) != name and key_of(name, pack) is None:
        raise KernelCacheError(f"{pack.path}: was built for another key")
    if trust is not None:
        trust.check(name, pack)


def _leftovers(catalog: RemoteCatalog, max_age: float, now: float) -> list[str]:
    """Return what dead writers have left, and the lists of jobs that have not run for `max_age`."""
    ages = dict.fromkeys(_job_lists(catalog), max_age)
    ages |= {name: _LEFTOVER_SECONDS for name in catalog.objects if re.search(_LEFTOVER, name)}
    return [name for name, age in ages.items() if _is_older(catalog.objects[name].stored_at, age, now)]


def _remove_dead_records(catalog: RemoteCatalog, records: Iterable[Record], gone: set[str]) -> None:
    live, dead = set(catalog.candidates()) - gone, []
    for record in records:
        entries = {entry_name(record.name, str(result.digest)) for result in record.results}
        if entries and not entries & live:
            dead.append(record.name)
    _delete(catalog, dead)


def _job_lists(catalog: RemoteCatalog) -> list[str]:
    """Others name files so too, as Slurm's users do their scripts, so each is known by its first bytes."""
    names = [name for name in catalog.objects if name.endswith(JOB_SUFFIX) and not {"/", ":"} & set(name)]
    return [name for name, start in _starts(catalog, names, len(LIST_START)) if start == LIST_START]


def _starts(catalog: RemoteCatalog, names: Iterable[str], size: int) -> Iterator[tuple[str, bytes | None]]:
    ranges = (((name, 0, size), 0) for name in names if catalog.objects[name].size)
    for (name, _, _), start in in_flight(catalog.connection, ranges, lambda remote, batch: remote.get_ranges(batch)):
        yield name, start


def _is_older(moment: float | None, age: float, now: float) -> bool:
    return moment is not None and now - moment >= age


def _delete(catalog: RemoteCatalog, *groups: Sequence[str]) -> None:
    """Delete one group of objects after another, so that an interruption leaves no entry without its pieces."""
    for objects in groups:
        call_for_all(catalog.connection, objects, lambda remote, batch: remote.delete(batch))
