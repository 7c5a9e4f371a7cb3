"""What the commands share: opening the cache, and completing its names."""

import os
from typing import Any

import click

from kernel_cache import KernelCache
from kernel_cache.errors import ArgumentError, KernelCacheError
from kernel_cache.store.settings import Settings
from kernel_cache.store.trees.listing import list_tree

from .output import complain


def open_cache(
    directory: str | None, *, must_exist: bool = False, is_job: bool = False, **settings: Any
) -> KernelCache:
    """The cache, closed when the command ends. `must_exist` catches a mistyped `--dir`.

    Only a command that `is_job` heeds KCACHE_JOB, or `kcache rm` would fetch what it deletes.
    """
    if must_exist and directory and not os.path.isdir(directory):
        raise ArgumentError(f"{directory}: no such directory")
    return click.get_current_context().with_resource(KernelCache(directory, job=None if is_job else "", **settings))


def cache_path(directory: str | None) -> str:
    return Settings(directory, {}).require_directory()


def note_linked_folders(root: str, strays: list[str]) -> None:
    for stray in strays:
        if os.path.isdir(path := os.path.join(root, stray)):
            complain(f"{path}: is a link to a folder, which is followed only when it is named")


def complete_name(context: click.Context, _parameter: click.Parameter, start: str) -> list[str]:
    try:
        names = list_tree(cache_path(context.obj or context.find_root().params.get("directory"))).names
    except KernelCacheError:
        return []
    return [name for name in names if name.startswith(start) and name.isprintable()]
