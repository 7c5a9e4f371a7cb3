"""Letting kernels of one source and options share a compile.

Each kernel still has an entry of its own, under its own key, so it is found, sent and deleted like any other. On a
miss, it takes the binary of a donor: a kernel whose key differs from its own only in what describes the function.
"""

import json
from collections.abc import Iterator
from contextlib import suppress

from xxhash import xxh3_128_hexdigest

from kernel_cache.compiler.invocation import FUNCTION_FIELDS, Invocation
from kernel_cache.errors import ArgumentError
from kernel_cache.pack.canonical import encode
from kernel_cache.store.key import KernelKey


def settings_of(invocation: Invocation, base: KernelKey) -> str | None:
    """Return a digest of what the invocation shares with its donors, or None if it can have none."""
    if not invocation.may_share:
        return None
    return xxh3_128_hexdigest(encode(_shared_fields(base)))


def donor_keys(invocation: Invocation, base: KernelKey) -> Iterator[KernelKey]:
    """Yield the base keys of the kernels that may have compiled what this invocation needs."""
    shared = _shared_fields(base)
    for name, own in invocation.companion_fields():
        if name != invocation.name:
            yield KernelKey(name, shared | own, runtime=base.runtime)
    with suppress(ArgumentError, TypeError, ValueError):
        name, own = json.loads(invocation.host.hashes.noted(f"donor {settings_of(invocation, base)}") or "")
        yield KernelKey(name, own | shared, runtime=base.runtime)


def remember_donor(invocation: Invocation, base: KernelKey) -> None:
    """A kernel that comes from no manifest knows no companions, so the host remembers one for those that follow."""
    if not any(invocation.companion_fields()) and (settings := settings_of(invocation, base)):
        own = {name: value for name, value in base.fields.items() if name in FUNCTION_FIELDS}
        invocation.host.hashes.note(f"donor {settings}", json.dumps([invocation.name, own]))


def _shared_fields(base: KernelKey) -> dict[str, object]:
    return {name: value for name, value in base.fields.items() if name not in FUNCTION_FIELDS}
