"""A directory of kernels that can be read. `archive.py` makes a ZIP file look like one."""

import os
from collections.abc import Iterator
from errno import ENAMETOOLONG, ENOENT, ENOTDIR
from typing import TYPE_CHECKING

from kernel_cache.errors import DamagedError, KernelCacheError, NotAKernelError, explain_os_error
from kernel_cache.pack.files import MAX_JSON_BYTES, Source
from kernel_cache.pack.fresh import refresh_folder_of
from kernel_cache.pack.pack import KernelPack, read_if_present, read_pack
from kernel_cache.store.trees.listing import Listing, list_folder, list_tree

if TYPE_CHECKING:
    from kernel_cache.store.formats.deps import Record

NO_SUCH_FILE = (ENOENT, ENOTDIR, ENAMETOOLONG)
_MAX_REMEMBERED_FOLDERS = 16384


class Tree(Source):
    """A directory of entries. The path of an entry's JSON is `prefix`, its name and `.json`."""

    def __init__(self, path: str, *, is_from_elsewhere: bool = False) -> None:
        super().__init__(is_from_elsewhere=is_from_elsewhere)
        self.prefix = os.path.join(path, "")
        self._known: dict[str, tuple[tuple[int, int], list[str]]] = {}

    def pack(self, name: str) -> KernelPack:
        """Read and verify an entry. Only an absent JSON is a FileNotFoundError."""
        return read_pack(f"{self.prefix}{name}.json", self)

    def find(self, name: str) -> KernelPack | None:
        """Like `pack`, but it may return None for an absent entry, which is quicker than raising."""
        return read_if_present(f"{self.prefix}{name}.json", self)

    def get(self, name: str) -> KernelPack | None:
        """Like `pack`, for a name that a user gave: None if it is no entry's, and else one of our errors."""
        try:
            return self.pack(name)
        except NotAKernelError:
            return None
        except OSError as error:
            path = f"{self.prefix}{name}.json"
            if error.errno not in NO_SUCH_FILE:
                raise KernelCacheError(explain_os_error(error, path)) from error
            if self.is_link(path):
                raise DamagedError(f"{path}: is a broken symbolic link") from None
            return None

    def refresh(self, name: str) -> None:
        """Make the next look for this entry see what other hosts have written."""
        refresh_folder_of(self.prefix + name)

    def read_record(self, name: str) -> "Record":
        """Read a dependency record. It is only a pointer, so one that cannot be read has no results."""
        from kernel_cache.store.formats.deps import Record, parse_record  # noqa: PLC0415 (a hit by key needs none)

        try:
            return parse_record(self.read(self.prefix + name, MAX_JSON_BYTES), name)
        except (OSError, KernelCacheError):
            return Record(name, "", [])

    def listing(self) -> Listing:
        return list_tree(self.prefix)

    def folders(self) -> Iterator[str]:
        """Yield every subfolder, as the start of a name. A folder is listed again only when it has changed."""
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
