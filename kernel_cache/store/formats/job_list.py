"""A job's list on a remote, `NAME.job`: the entries that processes of that name have used.

    {"uses": [[ENTRY, RECORD or null, BYTES, DAY], ...]}

DAY counts from 1970. The latest day comes first, and within a day the order is that of first use. The list only says
what to fetch early, so nothing that it says is believed.

NAME is the job's name, percent-encoded with `=` for `%`. Writers take turns by the lease `NAME.job.lease`.
"""

import os
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import quote, unquote

import orjson
from xxhash import xxh3_64_hexdigest

from kernel_cache.pack.files import MAX_JSON_BYTES
from kernel_cache.pack.names import check_stem, is_record
from kernel_cache.store.formats.portable import can_travel

JOB_SUFFIX = ".job"
LIST_START = b'{"uses":['
MOST_USES = 10_000
_DAYS_KEPT = 14
_LONGEST_OBJECT_STEM = 200


class Use(NamedTuple):
    """An entry that a job has used, with the dependency record that led to it."""

    entry: str
    record: str | None
    size: int
    day: int


def list_name(job: str) -> str:
    """Return the name of a job's object, which no remote takes for a folder or a prefix."""
    stem = quote(os.fsencode(job), "").replace("%", "=")
    if stem.startswith("."):  # which would make it a hidden file
        stem = "=2E" + stem[1:]
    is_short = len(stem) <= _LONGEST_OBJECT_STEM
    return (stem if is_short else f"{stem[:150]}-{xxh3_64_hexdigest(stem.encode())}") + JOB_SUFFIX


def job_of(name: str) -> str:
    return unquote(name.removesuffix(JOB_SUFFIX).replace("=", "%"))


def is_list(raw: bytes) -> bool:
    """Whether an object is a list, or what a crash leaves of one. Slurm's users name their scripts `NAME.job` too."""
    start = LIST_START.partition(b":")[0]
    return start.startswith(raw[: len(start)].rstrip(b"\0"))


def parse_uses(raw: bytes | None) -> list[Use]:
    """Return the uses that are well formed. A damaged list has none."""
    with suppress(ValueError, LookupError, TypeError):
        if raw and len(raw) <= MAX_JSON_BYTES:
            return list(filter(None, map(_parse_use, orjson.loads(raw)["uses"][:MOST_USES])))
    return []


def merged_list(old: Iterable[Use], new: Iterable[Use], today: int) -> bytes:
    """Return the text of a list. What has long been unused is dropped, and then the oldest until the rest fit."""
    uses = {use.entry: use for use in old if abs(today - use.day) <= _DAYS_KEPT}
    uses |= {use.entry: use for use in new}
    rows = [list(use) for use in sorted(uses.values(), key=lambda use: -min(use.day, today))[:MOST_USES]]
    while len(text := orjson.dumps({"uses": rows})) > MAX_JSON_BYTES:
        del rows[-len(rows) // 8 :]
    return text


def _parse_use(row: list[object]) -> Use | None:
    with suppress(ValueError, TypeError):
        entry, record, size, day = row[:4]
        is_pointer = record is None or (is_record(name := check_stem(record)) and can_travel(name))
        if isinstance(size, int) and isinstance(day, int) and is_pointer and can_travel(check_stem(entry)):
            return Use(str(entry), None if record is None else str(record), max(size, 0), day)
    return None
