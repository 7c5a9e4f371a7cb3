"""A bundle, a wheel or any other ZIP file, as a tree of kernels."""

import errno
import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

from kernel_cache.errors import DamagedError, NotAKernelError, brief, describe, printable
from kernel_cache.pack.files import MAX_JSON_BYTES, OffDiskSource, absent
from kernel_cache.pack.fresh import refresh, refresh_folder_of
from kernel_cache.pack.names import FILES_SUFFIX, MOST_LEVELS, is_skipped_folder
from kernel_cache.pack.pack import KernelPack, pack_of, read_pack
from kernel_cache.pack.read_fast import read_untouched
from kernel_cache.store.trees.listing import Listing, list_tree
from kernel_cache.store.trees.tree import Tree
from kernel_cache.store.trees.zip_reader import ZipMember, ZipReader, stamp_of

# Each folder of a member is remembered by its whole path, so the cost of a name grows with the square of its depth.
_LONGEST_NAME = 4096


class Archive(OffDiskSource, Tree):
    """A ZIP file of entries, opened on first use. Its paths go on through its own, as in `bundle.zip/add.json`."""

    def __init__(self, file: str, folder: str = "") -> None:
        super().__init__()
        self._path = file
        self._folder = folder and folder + "/"
        self.prefix = f"{file}/{self._folder}"
        self._file: ZipReader | None = None
        self._subfolders: list[str] | None = None

    def pack(self, name: str) -> KernelPack:
        try:
            return self._pack(name)
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise
        self.close()  # on NFS, an open file that another host replaces cannot be read any more
        return self._pack(name)

    find = pack

    def refresh(self, name: str) -> None:
        refresh_folder_of(self._path)
        refresh(self._path)
        self._close_if_replaced()

    def listing(self) -> Listing:
        try:
            file = self._current()
            file.check_index()
            files, folders, refused = self._layout(file)
            if self._folder and "" not in files and "" not in folders:
                raise DamagedError(f"{self._path}: has no folder {self._folder}")
        except (DamagedError, OSError) as error:
            return Listing([], [], [], {".": describe(error, self._path)})
        start = len(self.prefix)
        listing = list_tree(self.prefix, list_one=lambda path: (files[path[start:]], list(folders[path[start:]])))
        for name, fault in refused.items():
            listing.unlisted[name] = printable(f"{self._path}: the member {name} {fault}, and is not read")
        return listing

    def folders(self) -> Iterator[str]:
        file = self._current()
        if self._subfolders is None:
            is_flat = file.trailer and file.trailer.is_flat
            children = {} if is_flat else self._layout(file)[1]
            self._subfolders = [f"{parent}{name}/" for parent, names in children.items() for name in names]
        return iter(self._subfolders)

    def close(self) -> None:
        self._file = self._subfolders = None

    def read(self, path: str, limit: int) -> bytes:
        file, name, member = self._member(path)
        return file.read(name, member, limit)

    def size(self, path: str) -> int:
        return self._member(path)[2].size

    def _pack(self, name: str) -> KernelPack:
        path = f"{self.prefix}{name}.json"
        found = (self._file or self._open()).pair(f"{self._folder}{name}.json".encode("utf-8", "surrogatepass"))
        if found and (contents := read_untouched(path, found[0], self, 0.0, found[1])):
            return pack_of(contents)
        self._current()
        self._member(path)  # trouble with the file as a whole must not pass for JSON that is no kernel's
        try:
            return read_pack(path, self)
        except NotAKernelError:
            if self._current().trailer is None:
                raise
            self.read(path, MAX_JSON_BYTES)  # a bundle holds nothing but kernels
            raise DamagedError(f"{path}: is not a kernel's JSON") from None

    def _member(self, path: str) -> tuple[ZipReader, str, ZipMember]:
        file = self._file or self._open()
        if (found := file.find(path[len(self._path) + 1 :])) is None:
            raise absent(path)
        return file, *found

    def _open(self) -> ZipReader:
        self._file = file = ZipReader(self._path)
        return file

    def _current(self) -> ZipReader:
        self._close_if_replaced()
        return self._file or self._open()

    def _close_if_replaced(self) -> None:
        """Close the file if another has its path now. One that was only deleted still serves."""
        with suppress(OSError):
            if (file := self._file) is not None and stamp_of(os.stat(self._path)) != file.stamp:
                self.close()

    def _layout(self, file: ZipReader) -> tuple[dict[str, list[str]], dict[str, set[str]], dict[str, str]]:
        """By folder, its visible files and its folders; and the names that are refused, with their faults."""
        files: dict[str, list[str]] = defaultdict(list)
        folders: dict[str, set[str]] = defaultdict(set)
        refused = {}
        for name in file.members:
            if name.count("/") >= MOST_LEVELS or len(name) > _LONGEST_NAME:
                refused[brief(name)] = f"is past the limit of {MOST_LEVELS} levels or {_LONGEST_NAME:,} characters"
            elif name.startswith("/") or name[1:3] == ":/" or ".." in name.split("/"):
                refused[name] = "points outside the archive"
            elif name.startswith(self._folder):
                *parents, leaf = name[len(self._folder) :].split("/")
                if all(parents) and not any(map(is_skipped_folder, parents)):
                    parent = ""
                    for part in parents:
                        folders[parent].add(part)
                        parent += part + "/"
                    if not leaf.startswith(".") and not leaf.endswith(FILES_SUFFIX):
                        files[parent].append(leaf)
        return files, folders, refused
