"""Working out which directory or entry an argument means."""

import os
import re
from typing import TYPE_CHECKING

import click

from kernel_cache.errors import ArgumentError, KernelCacheError, suggestion

if TYPE_CHECKING:
    from kernel_cache import KernelCache, KernelPack


def open_cache(directory: str | None, *, strict: bool | None = None) -> "KernelCache":
    """The cache, closed when the command ends."""
    from kernel_cache import KernelCache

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
            if len(names) > 1:
                raise KernelCacheError(f"{target!r} has {len(names)} builds in {root}; name one of: {', '.join(names)}")
            return KernelPack.load(os.path.join(root, names[0] + ".json"))
    raise no_such_entry(roots[0], target)


def matching_names(root: str, name: str) -> list[str]:
    """The entry of this name; else those under keys with this label, or whose digest starts as given."""
    from kernel_cache import KernelMeta
    from kernel_cache.store.scan import list_tree

    if not os.path.isdir(root):
        return []
    meta = KernelMeta(root)
    if (exact := meta.resolve(name)) is not None:
        return [exact]
    return [
        each
        for each in list_tree(root).names
        if each.startswith(name) and len(name) >= len(_label(each)) and _label(each) != each and each in meta
    ]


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
