"""Checking whether what a build depended on is the same on this host."""

import os
from collections.abc import Iterable, Iterator
from hashlib import sha256
from typing import Any

from kernel_cache.compiler.dependencies.facts import OF_AN_INVOCATION, Surveyor, facts_in
from kernel_cache.compiler.dependencies.movable_folders import ON_PATH, TOOLCHAIN, MovableFolders, is_outside_project
from kernel_cache.compiler.host import Host
from kernel_cache.pack.canonical import encode
from kernel_cache.store.formats.deps import Group


def holds(host: Host, movable: MovableFolders, group_id: str, group: Group) -> bool:
    """Whether this host matches the group. Kernels share most of their groups, so a batch checks each once."""
    return host.once(("holds", group_id, movable.identity), lambda: next(changes(host, movable, group), None) is None)


def changes(host: Host, movable: MovableFolders, group: Group) -> Iterator[str]:
    """Yield each way in which this host differs from the group, in words."""
    for name, digest in group["files"].items():
        now = host.hashes.digest(movable.path_of(name), remember=is_outside_project(name))
        if now != digest:
            yield f"{movable.shown(name)} {'changed' if now else 'is gone'}"
    for program, expected in group["programs"].items():
        if not program.startswith("$"):
            path = host.which(program)
            if (path and host.hashes.digest(path, remember=True)) != expected:
                yield f"the program {program} {'changed' if path else 'is gone'}"
    for folder, names in group["absent"].items():
        start = movable.path_of(folder) + "/"
        for name in names:
            if os.access(start + name, os.F_OK):
                yield f"{movable.shown(os.path.join(folder, name))} is new, and is looked at first"
    for fact in facts_in([group]):
        surveyor = host.once(("surveyor", movable.identity), lambda: Surveyor(host, movable))
        if fact.kind not in OF_AN_INVOCATION and (change := surveyor.change(fact)):
            yield change


def key_fields(groups: Iterable[Group]) -> dict[str, Any]:
    """Return the project's and the flags' files by name, which `explain` can compare, and all else as one hash."""
    own: dict[str, str] = {}
    others: dict[str, str | None] = {}
    for group in groups:
        others |= group["programs"]
        for name, digest in group["files"].items():
            (others if name.startswith(("/", TOOLCHAIN + "/", ON_PATH)) else own)[name] = digest
    return {"files": own, "system_files": sha256(encode(others)).hexdigest()}
