"""What a build depended on, named so that it can be checked from another checkout or host.

A name is relative to the project, or starts with `$TOOLCHAIN/`, or is absolute. They come in three groups:
the project's files, the project's empty places, and all that is the system's. Kernels mostly share the last
two, so a batch checks those once.
"""

import os
from collections.abc import Iterable, Iterator
from hashlib import sha256
from typing import Any

from xxhash import xxh3_128_hexdigest

from kernel_cache.compiler.host import Host
from kernel_cache.compiler.includes import Reads, Scanned, places_looked, scan
from kernel_cache.compiler.scratch import ROOT_LINK
from kernel_cache.pack.canonical import encode
from kernel_cache.pack.files import MAX_BINARY_BYTES, read_file
from kernel_cache.store.records import Group

_TOOLCHAIN = "$TOOLCHAIN/"
_PROJECT = ROOT_LINK + "/"


class UnkeyableError(Exception):
    """The build read something that no key can hold. The message says what."""


class InputChangedError(UnkeyableError):
    """A file may have changed while the compiler was reading it."""


class Dependencies:
    def __init__(self, host: Host, root: str, prefix: str) -> None:
        self._host = host
        self._root = root
        self.generated: dict[str, bytes] = {}
        self._prefix = prefix = prefix.rstrip("/") + "/"
        self._installed_folders = (
            "/usr/include/",
            "/usr/lib/",
            f"{prefix}include/",
            f"{prefix}lib",
            f"{prefix}targets/",
        )

    def path_of(self, name: str) -> str:
        if name.startswith(_TOOLCHAIN):
            return self._prefix + name[len(_TOOLCHAIN) :]
        return os.path.join(self._root, name)

    def locate(self, spelt: str) -> str:
        """The file that a compiler, in its scratch directory, knows by this path."""
        return os.path.join(self._root, spelt.removeprefix(_PROJECT))

    def holds(self, group_id: str, group: Group, *, afresh: bool = False) -> bool:
        """With `afresh`, the id is not believed: a forger could give two groups one."""
        if afresh:
            return next(self.changes(group), None) is None
        question = ("holds", group_id, self._root, self._prefix)
        return self._host.once(question, lambda: next(self.changes(group), None) is None)

    def changes(self, group: Group) -> Iterator[str]:
        """Each way in which the files differ from the group, in words."""
        hashes = self._host.hashes
        for name, digest in group["files"].items():
            now = hashes.digest(self.path_of(name), remember=_is_system(name))
            if now != digest:
                yield f"{self._shown(name)} {'changed' if now else 'is gone'}"
        for program, digest in group["programs"].items():
            path = self._host.which(program)
            if (path and hashes.digest(path, remember=True)) != digest:
                yield f"the program {program} {'changed' if path else 'is gone'}"
        for folder, names in group["absent"].items():
            for name in (os.path.join(folder, each) for each in names):
                if os.access(self.path_of(name), os.F_OK):
                    yield f"{self._shown(name)} is new, and is looked at first"

    def collect(self, reads: Reads, started_ns: int) -> dict[str, Group]:
        """The groups of a build that has just finished, by id."""
        if reads.unkeyable:
            raise UnkeyableError(reads.unkeyable)
        reads.headers = [path for path in reads.headers if _is_outside_scratch(path)]
        files = self._names([*reads.headers, *reads.others])
        optional = places_looked(reads, self._scanned_header, self._is_installed, self._is_file)
        absent: set[str] = set()
        # Remembered, since each CUDA kernel has the same two thousand. A stale answer can only cause a miss.
        states: dict[str, tuple[str | None, str | None]] = self._host.once(("places", self._root, self._prefix), dict)
        for place in filter(_is_outside_scratch, (*optional, *reads.optional)):
            file, missing = states.get(place) or states.setdefault(place, self._state(self._name(place)))
            if file is not None:
                files.append(file)
            elif missing is not None:
                absent.add(missing)
        self._refuse_unkeyable(reads.headers)
        groups: list[Group] = [{"files": {}, "programs": {}, "absent": {}} for _ in range(3)]
        own_files, own_places, system = groups
        changed = []
        for name in sorted(set(files)):
            digest = self._host.hashes.unchanged_since(self.path_of(name), started_ns, remember=_is_system(name))
            (system if _is_system(name) else own_files)["files"][name] = digest
            changed += [name] * (digest is None)
        if changed:
            raise InputChangedError(f"{self._shown(changed[0])} changed while it was compiled")
        for program in sorted(set(reads.programs)):
            if path := self._host.which(program):
                system["programs"][program] = self._host.hashes.digest(path, remember=True)
        for name in sorted(absent):
            folder, leaf = os.path.split(name)
            (system if _is_system(name) else own_places)["absent"].setdefault(folder, []).append(leaf)
        return {xxh3_128_hexdigest(encode(group)): group for group in groups}

    def scanned(self, spelt: str) -> Scanned | None:
        """What the file includes; None if there is no such file."""
        if spelt in self.generated:
            return scan(self.generated[spelt])
        path = self.locate(spelt)

        def read() -> Scanned | None:
            return scan(read_file(path, MAX_BINARY_BYTES)) if os.path.isfile(path) else None

        # By content, since a file of the project may change during the batch.
        return self._host.once(("scan", path, self._host.hashes.digest(path, remember=_is_system(spelt))), read)

    def _is_file(self, spelt: str) -> bool:
        return os.path.isfile(self.locate(spelt))

    def _scanned_header(self, spelt: str) -> Scanned:
        found = self.scanned(spelt)
        if found is None:
            raise InputChangedError(f"{spelt.removeprefix(_PROJECT)} is in the depfile, but is not a file")
        return found

    def _refuse_unkeyable(self, headers: Iterable[str]) -> None:
        # A compiler's own headers mention such things in code that no kernel reaches.
        for header in headers:
            if self._is_installed(header):
                continue
            shown = header.removeprefix(_PROJECT)
            if reason := self._scanned_header(header).unkeyable:
                raise UnkeyableError(f"{shown} {reason}")

    def _is_installed(self, spelt: str) -> bool:
        return os.path.normpath(spelt).startswith(self._installed_folders) or "/bin/../targets/" in spelt

    def _names(self, paths: Iterable[str]) -> list[str]:
        return [self._name(path) for path in paths if _is_outside_scratch(path)]

    def _name(self, spelt: str) -> str:
        if not spelt.startswith("/"):
            parts = spelt.split("/")
            return "/".join(part for part in parts[parts.index(ROOT_LINK) + 1 :] if part not in ("", "."))
        folder, leaf = os.path.split(spelt)
        path = os.path.join(self._host.once(("tidy", folder), lambda: _tidy(folder)), leaf)
        return _TOOLCHAIN + path[len(self._prefix) :] if path.startswith(self._prefix) else path

    def _state(self, name: str) -> tuple[str | None, str | None]:
        """The name if it is a file; or if nothing is there, what must stay absent."""
        if os.access(self.path_of(name), os.F_OK):
            return name if os.path.isfile(self.path_of(name)) else None, None
        # One missing folder stands for every header that was looked for in it.
        while (folder := os.path.dirname(name)) not in ("", "/") and not os.access(self.path_of(folder + "/"), os.F_OK):
            name = folder
        return None, name

    def _shown(self, name: str) -> str:
        return self.path_of(name) if name.startswith(_TOOLCHAIN) else name


def key_fields(groups: Iterable[Group]) -> dict[str, Any]:
    """The project's files by name, which `explain` can compare, and the system's many as one hash."""
    own: dict[str, str] = {}
    system: dict[str, str] = {}
    for group in groups:
        system |= group["programs"]
        for name, digest in group["files"].items():
            (system if _is_system(name) else own)[name] = digest
    return {"files": own, "system_files": sha256(encode(system)).hexdigest()}


def _is_system(name: str) -> bool:
    return name.startswith(("/", _TOOLCHAIN))


def _is_outside_scratch(spelt: str) -> bool:
    return spelt.startswith(("/", _PROJECT, f"./{_PROJECT}"))


def _tidy(folder: str) -> str:
    """Without `bin/..`, unless a link on the way makes that another place."""
    short = os.path.normpath(folder)
    return short if short == folder or os.path.realpath(short) == os.path.realpath(folder) else folder
