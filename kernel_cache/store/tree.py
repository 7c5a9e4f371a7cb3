"""A tree of kernels that can be read: a directory, or a ZIP file."""

import os
from collections.abc import Iterator

from kernel_cache.pack.files import Files
from kernel_cache.pack.pack import KernelPack
from kernel_cache.pack.reader import read_pack

TYPE_CHECKING = False
if TYPE_CHECKING:
    from kernel_cache.store.scan import Listing

_MAX_REMEMBERED_FOLDERS = 16384


class Tree(Files):
    """A directory. The path of an entry's JSON is `prefix`, its name and `.json`."""

    # Whether somebody else may have written it, so that what its entries say of their origin counts for nothing.
    is_brought_in = False

    def __init__(self, path: str) -> None:
        self.prefix = os.path.join(path, "")
        self._known: dict[str, tuple[tuple[int, int], list[str]]] = {}

    def pack(self, name: str) -> KernelPack:
        """Only an absent JSON is a FileNotFoundError."""
        pack = read_pack(f"{self.prefix}{name}.json")
        pack._is_brought_in = self.is_brought_in
        return pack

    def listing(self) -> "Listing":
        from kernel_cache.store.scan import list_tree

        return list_tree(self.prefix)

    def folders(self) -> Iterator[str]:
        """Every subfolder, as the start of a name. A folder is listed again only when it has changed."""
        from kernel_cache.store.scan import list_folder

        pending = [""]
        while pending:
            folder = pending.pop()
            try:
                status = os.stat(self.prefix + folder)
                stamp = (status.st_mtime_ns, status.st_nlink)
                known = self._known.get(folder)
                if known is None or known[0] != stamp:
                    known = (stamp, list_folder(self.prefix + folder)[1])
                    if len(self._known) < _MAX_REMEMBERED_FOLDERS:
                        self._known[folder] = known
            except OSError:
                if not folder:
                    raise
                continue
            children = [f"{folder}{child}/" for child in known[1]]
            yield from children
            pending += children

    def close(self) -> None:
        self._known.clear()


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


def open_tree(path: str, *, is_brought_in: bool = False) -> Tree:
    """Nothing is read yet."""
    if (parts := split_archive(path)) is None:
        (tree := Tree(path)).is_brought_in = is_brought_in
        return tree
    from kernel_cache.store.bundles.archive import Archive

    return Archive(*parts)
