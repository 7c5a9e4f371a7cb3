"""Letting kernels of one source and options share a compile.

Each kernel still has an entry of its own, under its own key, so it is found, sent and deleted like any other. On a
miss, it takes the binary of a donor: a kernel whose key differs from its own only in what describes the function.
"""

import json
from collections.abc import Iterator
from contextlib import suppress

from xxhash import xxh3_128_hexdigest

from kernel_cache.compiler.job import Job
from kernel_cache.compiler.toolchains.base import FUNCTION_FIELDS, function_fields
from kernel_cache.compiler.toolchains.functions import FunctionToolchain
from kernel_cache.errors import ArgumentError
from kernel_cache.pack.canonical import encode
from kernel_cache.store.key import KernelKey


def settings_of(job: Job, base: KernelKey) -> str | None:
    """Return a digest of what the job shares with its donors, or None if it can have none."""
    if not isinstance(job, FunctionToolchain) or job.kernel.body is not None:
        return None
    return xxh3_128_hexdigest(encode(_shared_fields(base)))


def donor_keys(job: Job, base: KernelKey) -> Iterator[KernelKey]:
    """Yield the base keys of the kernels that may have compiled what this job needs."""
    assert isinstance(job, FunctionToolchain)
    shared = _shared_fields(base)
    for companion in job.kernel.companions:
        if companion.name != job.name:
            yield KernelKey(companion.name, shared | function_fields(companion), runtime=base.runtime)
    with suppress(ArgumentError, TypeError, ValueError):
        name, own = json.loads(job.host.hashes.noted(f"donor {settings_of(job, base)}") or "")
        yield KernelKey(name, own | shared, runtime=base.runtime)


def remember_donor(job: Job, base: KernelKey) -> None:
    """A kernel that comes from no manifest knows no companions, so the host remembers one for those that follow."""
    if isinstance(job, FunctionToolchain) and not job.kernel.companions and (settings := settings_of(job, base)):
        job.host.hashes.note(f"donor {settings}", json.dumps([job.name, function_fields(job.kernel)]))


def _shared_fields(base: KernelKey) -> dict[str, object]:
    return {name: value for name, value in base.fields.items() if name not in FUNCTION_FIELDS}
