"""KernelMeta: a read-only view of a directory tree of kernels."""

import os
from collections.abc import Iterator
from errno import ENAMETOOLONG, ENOENT, ENOTDIR

from kernel_cache.errors import DamagedError, KernelCacheError, NotAKernelError, explain_os_error
from kernel_cache.pack.careful import read_document
from kernel_cache.pack.names import check_name
from kernel_cache.pack.pack import KernelPack
from kernel_cache.pack.reader import read_pack
from kernel_cache.store.scan import Verdict, list_folder, list_tree, scan

_ABSENT = (ENOENT, ENOTDIR, ENAMETOOLONG)
_MAX_REMEMBERED_FOLDERS = 16384


class KernelMeta:
    """The kernels under a directory, by their relative path without `.json`.

    Opening reads nothing, and no pack is kept: each lookup reads and verifies the files as they are then.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._root = os.path.join(os.path.abspath(path), "")
        self._subfolders: dict[str, tuple[tuple[int, int], list[str]]] = {}

    @property
    def path(self) -> str:
        return os.path.normpath(self._root)

    def get(self, name: str) -> KernelPack | None:
        """The verified pack, or None. A bare name also finds an entry in a subfolder, if only one has it."""
        pack = self._read(check_name(name))
        if pack is None and (found := self.resolve(name)) is not None:
            return self._read(found)
        return pack

    def resolve(self, name: str) -> str | None:
        """The full name of the entry that `get(name)` would read, or None. Its binary is not read."""
        if self._is_entry(check_name(name)):
            return name
        if "/" in name:
            return None
        found = sorted(folder + name for folder in self._folders() if self._is_entry(folder + name))
        if len(found) > 1:
            raise KernelCacheError(
                f"{name!r} is in {len(found)} folders of {self.path}; name one of: {', '.join(found)}"
            )
        return found[0] if found else None

    def scan(self) -> list[Verdict]:
        """Verify everything: one verdict per entry, and per file that belongs to none. It never raises."""
        return scan(self._root)

    def close(self) -> None:
        self._subfolders.clear()

    def __getitem__(self, name: str) -> KernelPack:
        pack = self.get(name)
        if pack is None:
            raise KeyError(name)
        return pack

    def __contains__(self, name: str) -> bool:
        return self.resolve(name) is not None

    def __iter__(self) -> Iterator[str]:
        """The names of all entries, damaged ones included, in order."""
        listing = list_tree(self._root)
        if listing.unlisted and listing.unlisted[0].name == ".":
            raise KernelCacheError(str(listing.unlisted[0].reason))
        return (name for name in listing.names if self._is_entry(name))

    def __enter__(self) -> "KernelMeta":
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"KernelMeta({self.path!r})"

    def _read(self, name: str) -> KernelPack | None:
        path = f"{self._root}{name}.json"
        try:
            return read_pack(path)
        except NotAKernelError:
            return None
        except OSError as error:
            if error.errno not in _ABSENT:
                raise KernelCacheError(explain_os_error(error, path)) from error
            if os.path.islink(path):
                raise DamagedError(f"{path}: is a broken symbolic link") from None
            return None

    def _is_entry(self, name: str) -> bool:
        path = f"{self._root}{name}.json"
        try:
            read_document(path)
        except NotAKernelError:
            return False
        except DamagedError:
            return True
        except OSError:
            return os.path.lexists(path)
        return True

    def _folders(self) -> Iterator[str]:
        """Every subfolder, as a prefix. A folder is listed again only when it has changed."""
        pending = [""]
        while pending:
            prefix = pending.pop()
            try:
                status = os.stat(self._root + prefix)
                stamp = (status.st_mtime_ns, status.st_nlink)
                known = self._subfolders.get(prefix)
                if known is None or known[0] != stamp:
                    known = (stamp, list_folder(self._root + prefix)[1])
                    if len(self._subfolders) < _MAX_REMEMBERED_FOLDERS:
                        self._subfolders[prefix] = known
            except OSError as error:
                if not prefix:
                    raise KernelCacheError(explain_os_error(error, self.path)) from error
                continue
            children = [f"{prefix}{child}/" for child in known[1]]
            yield from children
            pending += children
