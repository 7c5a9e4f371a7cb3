"""Working out which directory or entry an argument means."""

import os
import re
from typing import TYPE_CHECKING

import click

from kernel_cache.errors import ArgumentError, KernelCacheError, suggestion

from .output import complain

if TYPE_CHECKING:
    from kernel_cache import KernelCache, KernelPack


def open_cache(directory: str | None, *, strict: bool | None = None, must_exist: bool = False) -> "KernelCache":
    """The cache, closed when the command ends. `must_exist` catches a mistyped `--dir`."""
    from kernel_cache import KernelCache

    if must_exist and directory and not os.path.isdir(directory):
        raise ArgumentError(f"{directory}: no such directory")
    return click.get_current_context().with_resource(KernelCache(directory, strict=strict))


def cache_path(directory: str | None) -> str:
    from kernel_cache.store.settings import Settings

    return Settings(directory, {}).require_directory()


def json_of(path: str) -> str:
    """The JSON that `path` means, which may be that file, or the binary or `.info` beside it."""
    beside = os.path.splitext(path)[0] + ".json"
    return beside if not path.endswith(".json") and os.path.lexists(beside) else path


def entries_at(path: str) -> tuple[str, list[str] | None]:
    """A directory and None; or for a file, its folder and its entry's name."""
    if os.path.isdir(path):
        return path, None
    if not os.path.lexists(path):
        raise ArgumentError(f"{path}: no such file or directory")
    folder, file = os.path.split(json_of(path))
    if not file.endswith(".json"):
        raise ArgumentError(f"{path}: is not a directory or a kernel's JSON, and has no JSON beside it")
    return folder, [file.removesuffix(".json")]


def find_pack(directory: str | None, target: str) -> "KernelPack":
    """The verified pack that `target` means: a file, else an entry of the cache or of one of its layers."""
    from kernel_cache import KernelPack
    from kernel_cache.store.settings import Settings

    is_path = "/" in target or "." in target
    if is_path and os.path.lexists(json_of(target)) and json_of(target).endswith(".json"):
        return KernelPack.load(json_of(target))
    if is_path and os.path.lexists(target + ".json"):
        return KernelPack.load(target + ".json")
    if target.endswith(".json") or target.startswith(("/", ".")):
        raise KernelCacheError(f"{target}: there is no kernel's JSON at this path")
    settings = Settings(directory, {})
    roots = [settings.require_directory(), *settings.layers]
    for root in roots:
        if names := matching_names(root, target):
            paths = [os.path.join(root, name + ".json") for name in names]
            # A hit marks an entry as used, so this is the one that the last `kcache build` reported.
            pack = KernelPack.load(max(paths, key=lambda path: os.lstat(path).st_mtime_ns))
            if len(names) > 1:
                complain(f"{target} has {len(names)} builds; taking the last used, {pack.name}")
            elif names == [target] and (builds := _builds(root, target)):
                complain(f"taking the entry named {target}, and not a build such as {builds[0]}")
            return pack
    raise no_such_entry(roots[0], target)


def matching_names(root: str, name: str) -> list[str]:
    """The entry of this name; else the builds with this label; else those whose digest starts as given."""
    from kernel_cache import KernelMeta

    if not os.path.isdir(root):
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
    from kernel_cache.store.scan import list_tree

    meta = KernelMeta(root)
    return [name for name in list_tree(root).names if name != label and _label(name) == label and name in meta]


def note_linked_folders(root: str, strays: list[str]) -> None:
    for stray in strays:
        if os.path.isdir(path := os.path.join(root, stray)):
            complain(f"{path}: is a link to a folder, which is followed only when it is named")


def no_such_entry(root: str, name: str) -> KernelCacheError:
    from kernel_cache.store.scan import list_tree

    labels = {_label(each) for each in list_tree(root).names[:5000]}
    return KernelCacheError(f"there is no entry {name!r} in {root}{suggestion(name, labels)}")


def complete_name(context: click.Context, _parameter: click.Parameter, start: str) -> list[str]:
    from kernel_cache.store.scan import list_tree

    try:
        names = list_tree(cache_path(context.find_root().params.get("directory"))).names
    except KernelCacheError:
        return []
    return [name for name in names if name.startswith(start) and name.isprintable()]


def _label(name: str) -> str:
    return re.sub(r"_[0-9a-f]{32}$", "", name)
