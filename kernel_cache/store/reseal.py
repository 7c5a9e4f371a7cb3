"""Recording the new hash of a library that `strip` or `auditwheel` has rewritten.

A hash is never taken on trust. The binary that the JSON describes is found and verified, and the new one must put
the same code and data in memory.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from hashlib import sha256
from typing import NamedTuple

from kernel_cache.errors import ArgumentError, DamagedError, KernelCacheError, describe
from kernel_cache.pack.binary.elf_image import first_difference
from kernel_cache.pack.files import MAX_BINARY_BYTES
from kernel_cache.pack.jsonio import compact_json
from kernel_cache.pack.member import MEMBER, Member, member_of, seal
from kernel_cache.pack.names import FILES_SUFFIX
from kernel_cache.pack.read import binary_names, read_checked, verified_files
from kernel_cache.store.formats.wheel import replace_in_wheel
from kernel_cache.store.local.directory import Directory
from kernel_cache.store.trees.open import open_tree
from kernel_cache.store.trees.scan import Status, judge
from kernel_cache.store.trees.tree import Tree


class Resealed(NamedTuple):
    """What became of the kernels in one directory or wheel. If there is a problem, none was resealed."""

    resealed: list[str]
    unsigned: list[str]  # those of them that had signatures
    unchanged: int
    problems: dict[str, str]


class Originals:
    """The binaries in some trees or ZIP files, by their sha256. No more is read than a search needs."""

    def __init__(self, paths: Sequence[str]) -> None:
        self.paths = paths
        self._unread = self._entries()
        self._seen: dict[str, list[tuple[Tree, str]]] = {}

    def find(self, digest: str) -> bytes | None:
        for tree, name in self._claiming(digest):
            with suppress(OSError, KernelCacheError):
                if (pack := tree.pack(name)).sha256 == digest:
                    return pack.binary
        return None

    def _claiming(self, digest: str) -> Iterator[tuple[Tree, str]]:
        yield from self._seen.get(digest, ())
        for stated, tree, name in self._unread:
            self._seen.setdefault(stated, []).append((tree, name))
            if stated == digest:
                yield tree, name

    def _entries(self) -> Iterator[tuple[str, Tree, str]]:
        for tree in map(open_tree, self.paths):
            for name in tree.listing().names:
                with suppress(OSError, KernelCacheError):
                    yield read_checked(f"{tree.prefix}{name}.json", tree)[2].sha256, tree, name


class _Change(NamedTuple):
    """The new JSON of one entry, and the binary that it describes."""

    json: bytes
    binary_name: str
    binary: bytes
    was_signed: bool


def reseal(path: str, originals: Originals) -> Resealed:
    """Reseal each kernel of a directory or a wheel whose binary was rewritten, unless any kernel there is bad."""
    if not os.path.isdir(path) and not (path.endswith(".whl") and os.path.isfile(path)):
        raise ArgumentError(f"{path}: is neither a directory nor a wheel")
    tree = open_tree(path)
    listing = tree.listing().whole()
    changes, unchanged, problems = {}, 0, dict(listing.unlisted)
    for verdict in filter(None, (judge(tree, name) for name in listing.names)):
        if verdict.ok:
            unchanged += 1
        elif verdict.status is not Status.SKIPPED:
            try:
                changes[verdict.name] = _change(tree, verdict.name, str(verdict.reason), originals)
            except (OSError, KernelCacheError) as error:
                problems[verdict.name] = describe(error, path)
    if problems or not changes:
        return Resealed([], [], unchanged, problems)
    files = {name + ".json": change.json for name, change in changes.items()}
    if tree.is_on_disk:
        _write_files(path, files)
    else:
        replace_in_wheel(path, files | {change.binary_name: change.binary for change in changes.values()})
    return Resealed(list(changes), [name for name, change in changes.items() if change.was_signed], unchanged, {})


def _change(tree: Tree, name: str, damage: str, originals: Originals) -> _Change:
    path, (folder, stem) = f"{tree.prefix}{name}.json", os.path.split(name)
    _, document, info = read_checked(path, tree)
    verified_files(document, path, f"{tree.prefix}{name}{FILES_SUFFIX}/", lambda file, _: _read(tree, file))
    candidates = (os.path.join(folder, each) for each in binary_names(stem, info))
    file = next((each for each in candidates if tree.exists(tree.prefix + each)), None)
    if file is None or not file.endswith(info.bin_file_suffix):
        raise DamagedError(damage)
    binary = _read(tree, tree.prefix + file)
    if (digest := sha256(binary).hexdigest()) == info.sha256:
        raise DamagedError(damage)  # it is some other file of the entry
    akg_object = f"{tree.prefix}{os.path.splitext(file)[0]}.o"
    if info.obj_sha256 and tree.exists(akg_object) and sha256(_read(tree, akg_object)).hexdigest() != info.obj_sha256:
        raise DamagedError(f"{akg_object}: has changed too, and only a shared library can be resealed")
    if (original := originals.find(info.sha256)) is None:
        raise KernelCacheError(
            f"{tree.prefix}{file}: has changed, and the binary to compare it with (sha256 {info.sha256[:8]}…) is not "
            f"in {' or '.join(originals.paths)}; name the wheel or directory as it was built with --original"
        )
    if difference := first_difference(original, binary):
        raise DamagedError(f"{tree.prefix}{file}: cannot be resealed: {difference}")
    changed = {**document, "sha256": digest}
    # The key stood for the compiler's own output, and the signatures for the old hash.
    fields = Member(size=len(binary), key=None, signed_by=None)
    raw = seal(changed, fields)[0] if MEMBER in document else compact_json(changed).encode()
    return _Change(raw, file, binary, bool(member_of(document).get("signed_by")))


def _read(tree: Tree, path: str) -> bytes:
    return tree.read(path, MAX_BINARY_BYTES)


def _write_files(root: str, files: dict[str, bytes]) -> None:
    directory = Directory(os.path.abspath(root), tagged=False)
    try:
        for name, data in files.items():
            directory.write_file(name, data)
    finally:
        directory.tidy()
