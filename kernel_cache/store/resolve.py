"""Working out which tree or entry a path, a label or the start of a name means."""

import os
import re
from collections.abc import Callable, Sequence

from kernel_cache.errors import ArgumentError, KernelCacheError, suggestion
from kernel_cache.pack.files import DISK, DISK_ELSEWHERE, read_start
from kernel_cache.pack.names import check_name
from kernel_cache.pack.pack import KernelPack, read_pack
from kernel_cache.store.catalog.catalog import TreeCatalog
from kernel_cache.store.catalog.choice import Choice
from kernel_cache.store.catalog.remote_catalog import RemoteCatalog
from kernel_cache.store.key import label_of
from kernel_cache.store.meta import KernelMeta
from kernel_cache.store.remotes.connection import Connection
from kernel_cache.store.remotes.entries import fetch_entry
from kernel_cache.store.remotes.remote import ListableRemote
from kernel_cache.store.settings import Settings
from kernel_cache.store.trees.open import is_image, open_tree, path_on_disk, split_archive
from kernel_cache.store.trees.tree import Tree


def json_of(path: str) -> str:
    """The JSON that `path` means, which may be that file, or the binary or `.info` beside it."""
    beside = os.path.splitext(path)[0] + ".json"
    return beside if not path.endswith(".json") and os.path.lexists(beside) else path


def is_a_path(word: str) -> bool:
    """Whether a word that could also be an entry's name stands for a file or a folder."""
    return word.startswith(("/", ".")) or "://" in word or os.path.lexists(path_on_disk(word))


def refuse_url(path: str) -> None:
    if is_image(path):
        raise ArgumentError("that is an image, where a path is needed; 'kcache import' fetches one")
    if re.match(r"[a-z][a-z0-9+]*://", path):
        raise ArgumentError("that is a URL, where a path is needed; a remote is given by --remote")


def require_path(path: str) -> None:
    refuse_url(path)
    if not os.path.lexists(path_on_disk(path)):
        raise ArgumentError(f"{path}: no such file or directory")


def entries_at(path: str, settings: Settings) -> tuple[Tree, list[str] | None]:
    """Return a directory or a ZIP file, and None; or for one kernel's file, its tree and its entry's name."""
    require_path(path)
    if os.path.isdir(path):
        return Tree(path, is_from_elsewhere=settings.is_in_layer(path)), None
    if archive := _archive_in(path):
        tree, name = open_tree(archive[0]), archive[1].removesuffix(".json")
        return (tree, [name]) if name and tree.exists(f"{tree.prefix}{name}.json") else (open_tree(path), None)
    folder, file = os.path.split(json_of(path))
    if not file.endswith(".json"):
        raise ArgumentError(f"{path}: is not a directory, a ZIP file or a kernel's JSON, and has no JSON beside it")
    return Tree(folder, is_from_elsewhere=settings.is_in_layer(path)), [file.removesuffix(".json")]


def _archive_in(path: str) -> tuple[str, str] | None:
    """The ZIP file that a path names or leads into, and the rest."""
    parts = split_archive(path)
    if parts is None or not os.path.isfile(parts[0]):
        return None
    is_kernels = json_of(parts[0]).endswith(".json")  # a kernel's binary may itself be a ZIP file
    is_archive = parts[0].endswith((".zip", ".whl")) or (not is_kernels and read_start(parts[0], 2) == b"PK")
    return parts if is_archive else None


def find_pack(settings: Settings, target: str, note: Callable[[str], object]) -> tuple[str, KernelPack]:
    """Return the name and the verified pack of a file, of `BUNDLE/NAME`, else of an entry of the cache or a layer.

    `note` is told when several entries fit. The pack knows where it came from, so a signature can be asked of it.
    """
    refuse_url(target)
    is_path = "/" in target or "." in target
    if is_path and (archive := _archive_in(target)):
        roots, target = [archive[0]], archive[1].removesuffix(".json") or _only_entry(archive[0])
    elif path := is_path and next(filter(_is_json, (json_of(target), target + ".json")), None):
        pack = read_pack(path, DISK_ELSEWHERE if settings.is_in_layer(os.path.dirname(path)) else DISK)
        return pack.name, pack
    elif target.endswith(".json") or target.startswith(("/", ".")):
        raise KernelCacheError(f"{target}: there is no kernel's JSON at this path")
    else:
        roots = [settings.require_directory(), *settings.layers]
    for root in roots:
        name = last_used(root, names := entries_named(root, target))
        if name and (found := open_tree(os.path.abspath(root), is_from_elsewhere=root != settings.directory).get(name)):
            if len(names) > 1:
                note(f"{target} has {len(names)} builds; taking the last used, {found.name}")
            elif names == [target] and (builds := _builds(root, target)):
                note(f"taking the entry named {target}, and not a build such as {builds[0]}")
            return name, found
    raise no_such_entry(roots[0], target)


def find_remote_pack(connections: Sequence[Connection], target: str, note: Callable[[str], object]) -> KernelPack:
    """Like `find_pack`, on the first remote that has the entry. Of several builds, it takes the latest."""
    for connection in connections:
        if found := fetch_entry(connection, check_name(target)):
            return found
    catalogs = [RemoteCatalog(each) for each in connections if issubclass(each.kind, ListableRemote)]
    named = Choice([target], 0, is_narrow=True).named_in(catalogs) if catalogs else []
    for catalog, names in zip(catalogs, named, strict=True):
        latest = max(catalog.summaries(names, with_requests=False), key=lambda each: each.used_at or 0, default=None)
        if latest and (found := fetch_entry(catalog.connection, latest.name)):
            if len(names) > 1:
                note(f"{target} has {len(names)} builds; taking the latest, {latest.name}")
            return found
    raise KernelCacheError(f"there is no entry {target!r} in {' or '.join(str(each.url) for each in connections)}")


def _is_json(path: str) -> bool:
    return path.endswith(".json") and os.path.lexists(path)


def last_used(root: str, names: list[str]) -> str | None:
    """A hit marks an entry as used, so this returns the one that the last `kcache build` reported."""
    paths = {name: os.path.join(root, name + ".json") for name in names}
    return max(names, key=lambda name: os.path.lexists(paths[name]) and os.lstat(paths[name]).st_mtime_ns, default=None)


def _only_entry(archive: str) -> str:
    names = list(KernelMeta(archive))
    if len(names) != 1:
        raise ArgumentError(f"{archive}: holds {len(names):,} kernels; name one, as in {archive}/{(*names, 'NAME')[0]}")
    return names[0]


def entries_named(root: str, target: str) -> list[str]:
    """Return the entries of a tree that `target` chooses, by the rules of every other command."""
    if not os.path.isdir(root) and not _archive_in(root):
        return []
    meta = KernelMeta(root)
    exact = meta.resolve(target)
    if exact is not None:
        return [exact]  # which spares the listing of a large cache
    (names,) = Choice([target], 0, is_narrow=True).named_in([TreeCatalog(open_tree(root))], unmatched={})
    return [name for name in names if name in meta]


def _listed(root: str) -> list[str]:
    return open_tree(root).listing().names


def _builds(root: str, label: str) -> list[str]:
    meta = KernelMeta(root)
    return [name for name in _listed(root) if label_of(name) == label != name and name in meta]


def no_such_entry(root: str, name: str) -> KernelCacheError:
    labels = set(map(label_of, _listed(root)[:5000]))
    return KernelCacheError(f"there is no entry {name!r} in {root}{suggestion(name, labels)}")
