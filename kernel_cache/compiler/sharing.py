"""Letting kernels of one source and options share a compile.

Each kernel still has an entry of its own, under its own key, so it is found, sent and deleted like any other. On a
miss, it takes the binary of a donor: a kernel whose key differs from its own only in what describes the function.
"""

import json
from collections.abc import Iterator
from contextlib import suppress

from xxhash import xxh3_128_hexdigest

from kernel_cache.compiler.job import FUNCTION_FIELDS, Job
from kernel_cache.errors import ArgumentError
from kernel_cache.pack.canonical import encode
from kernel_cache.store.key import KernelKey


def settings_of(job: Job, base: KernelKey) -> str | None:
    """Return a digest of what the job shares with its donors, or None if it can have none."""
    if not job.may_share:
        return None
    return xxh3_128_hexdigest(encode(_shared_fields(base)))


def donor_keys(job: Job, base: KernelKey) -> Iterator[KernelKey]:
    """Yield the base keys of the kernels that may have compiled what this job needs."""
    shared = _shared_fields(base)
    for name, own in job.companion_fields():
        if name != job.name:
            yield KernelKey(name, shared | own, runtime=base.runtime)
    with suppress(ArgumentError, TypeError, ValueError):
        name, own = json.loads(job.host.hashes.noted(f"donor {settings_of(job, base)}") or "")
        yield KernelKey(name, own | shared, runtime=base.runtime)


def remember_donor(job: Job, base: KernelKey) -> None:
    """A kernel that comes from no manifest knows no companions, so the host remembers one for those that follow."""
    if not any(job.companion_fields()) and (settings := settings_of(job, base)):
        own = {name: value for name, value in base.fields.items() if name in FUNCTION_FIELDS}
        job.host.hashes.note(f"donor {settings}", json.dumps([job.name, own]))


def _shared_fields(base: KernelKey) -> dict[str, object]:
    return {name: value for name, value in base.fields.items() if name not in FUNCTION_FIELDS}
