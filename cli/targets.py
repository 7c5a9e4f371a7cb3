"""Working out which directory or entry an argument means."""

import os
import re
from typing import TYPE_CHECKING, Any

import click

from kernel_cache.errors import ArgumentError, KernelCacheError, suggestion

from .output import complain

if TYPE_CHECKING:
    from kernel_cache import KernelCache, KernelPack
    from kernel_cache.store.tree import Tree


def open_cache(directory: str | None, *, must_exist: bool = False, **settings: Any) -> "KernelCache":
    """The cache, closed when the command ends. `must_exist` catches a mistyped `--dir`."""
    from kernel_cache import KernelCache

    if must_exist and directory and not os.path.isdir(directory):
        raise ArgumentError(f"{directory}: no such directory")
    return click.get_current_context().with_resource(KernelCache(directory, **settings))


def cache_path(directory: str | None) -> str:
    from kernel_cache.store.settings import Settings

    return Settings(directory, {}).require_directory()


def json_of(path: str) -> str:
    """The JSON that `path` means, which may be that file, or the binary or `.info` beside it."""
    beside = os.path.splitext(path)[0] + ".json"
    return beside if not path.endswith(".json") and os.path.lexists(beside) else path


def require_path(path: str) -> None:
    from kernel_cache.store.tree import split_archive

    if not os.path.lexists((split_archive(path) or [path])[0]):
        raise ArgumentError(f"{path}: no such file or directory")


def entries_at(path: str, directory: str | None) -> tuple["Tree", list[str] | None]:
    """A directory or a ZIP file, and None; or for one kernel's file, its tree and its entry's name."""
    from kernel_cache.store.settings import Settings

    tree, names = _entries_at(path)
    tree.is_brought_in = Settings(directory, {}).is_in_layer(path)
    return tree, names


def _entries_at(path: str) -> tuple["Tree", list[str] | None]:
    from kernel_cache.store.tree import Tree, open_tree

    require_path(path)
    if os.path.isdir(path):
        return Tree(path), None
    if archive := _archive_in(path):
        tree, name = open_tree(archive[0]), archive[1].removesuffix(".json")
        return (tree, [name]) if name and tree.exists(f"{tree.prefix}{name}.json") else (open_tree(path), None)
    folder, file = os.path.split(json_of(path))
    if not file.endswith(".json"):
        raise ArgumentError(f"{path}: is not a directory, a ZIP file or a kernel's JSON, and has no JSON beside it")
    return Tree(folder), [file.removesuffix(".json")]


def _archive_in(path: str) -> tuple[str, str] | None:
    """The ZIP file that a path names or leads into, and the rest."""
    from kernel_cache.pack.files import read_start
    from kernel_cache.store.tree import split_archive

    parts = split_archive(path)
    if parts is None or not os.path.isfile(parts[0]):
        return None
    is_kernels = json_of(parts[0]).endswith(".json")  # a kernel's binary may itself be a ZIP file
    is_archive = parts[0].endswith((".zip", ".whl")) or (not is_kernels and read_start(parts[0], 2) == b"PK")
    return parts if is_archive else None


def find_pack(directory: str | None, target: str, *, will_run: bool = False) -> "KernelPack":
    """The verified pack that `target` means: a file, `BUNDLE/NAME`, else an entry of the cache or a layer."""
    from kernel_cache import KernelMeta, KernelPack
    from kernel_cache.store.settings import Settings

    settings = Settings(directory, {})
    is_path = "/" in target or "." in target
    if is_path and (archive := _archive_in(target)):
        roots, target = [archive[0]], archive[1].removesuffix(".json") or _only_entry(archive[0])
    elif path := is_path and next(filter(_is_json, (json_of(target), target + ".json")), None):
        pack = KernelPack.load(path)
        pack._is_brought_in = settings.is_in_layer(os.path.dirname(path))
        if will_run and settings.trusted_keys is not None:
            settings.trusted_keys.check(pack.name, pack)
        return pack
    elif target.endswith(".json") or target.startswith(("/", ".")):
        raise KernelCacheError(f"{target}: there is no kernel's JSON at this path")
    else:
        roots = [settings.require_directory(), *settings.layers]
    for root in roots:
        if names := matching_names(root, target):
            # A hit marks an entry as used, so this is the one that the last `kcache build` reported.
            name = max(names, key=lambda each: _last_use(os.path.join(root, each + ".json")))
            pack = KernelMeta(root, trusted_keys=())[name]
            pack._is_brought_in |= root != settings.directory
            if will_run and settings.trusted_keys is not None:
                settings.trusted_keys.check(name, pack)
            if len(names) > 1:
                complain(f"{target} has {len(names)} builds; taking the last used, {pack.name}")
            elif names == [target] and (builds := _builds(root, target)):
                complain(f"taking the entry named {target}, and not a build such as {builds[0]}")
            return pack
    raise no_such_entry(roots[0], target)


def _is_json(path: str) -> bool:
    return path.endswith(".json") and os.path.lexists(path)


def _last_use(path: str) -> int:
    return os.lstat(path).st_mtime_ns if os.path.lexists(path) else 0


def _only_entry(archive: str) -> str:
    from kernel_cache import KernelMeta

    names = list(KernelMeta(archive))
    if len(names) != 1:
        raise ArgumentError(f"{archive}: holds {len(names):,} kernels; name one, as in {archive}/{(*names, 'NAME')[0]}")
    return names[0]


def matching_names(root: str, name: str) -> list[str]:
    """The entry of this name; else the builds with this label; else those whose digest starts as given."""
    from kernel_cache import KernelMeta

    if not os.path.isdir(root) and not _archive_in(root):
        return []
    if (exact := KernelMeta(root).resolve(name)) is not None:
        return [exact]
    # Six digits at least, or `conv_1` would often pass for a build of `conv`.
    shortened = re.fullmatch(r"(.+)_[0-9a-f]{6,31}", name)
    if (builds := _builds(root, name)) or shortened is None:
        return builds
    return [build for build in _builds(root, shortened[1]) if build.startswith(name)]


def _builds(root: str, label: str) -> list[str]:
    from kernel_cache import KernelMeta
    from kernel_cache.store.key import label_of

    meta = KernelMeta(root)
    return [name for name in meta._tree.listing().names if name != label and label_of(name) == label and name in meta]


def note_linked_folders(root: str, strays: list[str]) -> None:
    for stray in strays:
        if os.path.isdir(path := os.path.join(root, stray)):
            complain(f"{path}: is a link to a folder, which is followed only when it is named")


def no_such_entry(root: str, name: str) -> KernelCacheError:
    from kernel_cache.store.key import label_of
    from kernel_cache.store.tree import open_tree

    labels = set(map(label_of, open_tree(root).listing().names[:5000]))
    return KernelCacheError(f"there is no entry {name!r} in {root}{suggestion(name, labels)}")


def complete_name(context: click.Context, _parameter: click.Parameter, start: str) -> list[str]:
    from kernel_cache.store.scan import list_tree

    try:
        names = list_tree(cache_path(context.find_root().params.get("directory"))).names
    except KernelCacheError:
        return []
    return [name for name in names if name.startswith(start) and name.isprintable()]
