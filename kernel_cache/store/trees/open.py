"""Opening a path as the directory or the ZIP file that it is."""

import os

from kernel_cache.store.trees.tree import Tree


def is_image(path: str) -> bool:
    """Whether it names an image in a registry, which has to be fetched before it can be read."""
    return path.startswith("oci://")


def split_archive(path: str) -> tuple[str, str] | None:
    """The file that a path names or leads through, and the rest of the path. None for a directory."""
    file, rest = os.path.normpath(path), ""
    while not os.path.exists(file):
        if file.endswith((".zip", ".whl")):  # one that is still to come
            return file, rest
        parent, name = os.path.split(file)
        if not parent or parent == file:
            return None
        file, rest = parent, f"{name}/{rest}".rstrip("/")
    return None if os.path.isdir(file) else (file, rest)


def path_on_disk(path: str) -> str:
    """Return the ZIP file that a path leads into, or else the path itself."""
    parts = split_archive(path)
    return path if parts is None else parts[0]


def open_tree(path: str, *, is_from_elsewhere: bool = False) -> Tree:
    """Return the tree at `path` without reading any of it. A ZIP file is always foreign."""
    if (parts := split_archive(path)) is None:
        return Tree(path, is_from_elsewhere=is_from_elsewhere)
    from kernel_cache.store.trees.archive import Archive  # noqa: PLC0415 (most caches have no bundle)

    return Archive(*parts)
