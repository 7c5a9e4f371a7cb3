"""A bundle, a wheel or any other ZIP file, as a tree of kernels."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

from kernel_cache.errors import DamagedError, NotAKernelError, describe, printable
from kernel_cache.pack.files import MAX_JSON_BYTES, OtherFiles, absent
from kernel_cache.pack.names import FILES_SUFFIX, is_skipped_folder
from kernel_cache.pack.pack import KernelPack
from kernel_cache.pack.reader import read_pack_from, read_untouched
from kernel_cache.store.bundles.zip_file import Member, ZipFile, stamp_of
from kernel_cache.store.tree import Tree

TYPE_CHECKING = False
if TYPE_CHECKING:
    from kernel_cache.store.scan import Listing


class Archive(OtherFiles, Tree):
    """Its paths go on through the file's own, as in `bundle.zip/add.json`. It is opened on first use."""

    def __init__(self, file: str, folder: str = "") -> None:
        self._path = file
        self._folder = folder and folder + "/"
        self.prefix = f"{file}/{self._folder}"
        self._file: ZipFile | None = None
        self._subfolders: list[str] | None = None

    def pack(self, name: str) -> KernelPack:
        path = f"{self.prefix}{name}.json"
        found = (self._file or self._open()).pair(f"{self._folder}{name}.json".encode("utf-8", "surrogatepass"))
        if found and (pack := read_untouched(path, found[0], self, found[1])):
            pack._is_brought_in = True
            return pack
        self._current()
        self._member(path)  # trouble with the file as a whole must not pass for JSON that is no kernel's
        try:
            return read_pack_from(path, self)
        except NotAKernelError:
            if self._current().trailer is None:
                raise
            self.read(path, MAX_JSON_BYTES)  # a bundle holds nothing but kernels
            raise DamagedError(f"{path}: is not a kernel's JSON") from None

    def listing(self) -> Listing:
        from kernel_cache.store.scan import Listing, Status, Verdict, list_tree

        try:
            file = self._current()
            file.check_index()
            files, folders, unsafe = self._layout(file)
            if self._folder and "" not in files and "" not in folders:
                raise DamagedError(f"{self._path}: has no folder {self._folder}")
        except (DamagedError, OSError) as error:
            return Listing(unlisted=[Verdict(".", Status.DAMAGED, describe(error, self._path))])
        start = len(self.prefix)
        listing = list_tree(self.prefix, list_one=lambda path: (files[path[start:]], list(folders[path[start:]])))
        for name in unsafe:
            reason = printable(f"{self._path}: the member {name} points outside the archive, and is not read")
            listing.unlisted.append(Verdict(name, Status.DAMAGED, reason))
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

    def _member(self, path: str) -> tuple[ZipFile, str, Member]:
        file, name = self._file or self._open(), path[len(self._path) + 1 :]
        if (member := file.find(name)) is None:
            raise absent(path)
        return file, name, member

    def _open(self) -> ZipFile:
        self._file = file = ZipFile(self._path)
        return file

    def _current(self) -> ZipFile:
        """Open the file again if it has been replaced. One that has been deleted still serves."""
        with suppress(OSError):
            if (file := self._file) is not None and stamp_of(os.stat(self._path)) != file.stamp:
                self.close()
        return self._file or self._open()

    def _layout(self, file: ZipFile) -> tuple[dict[str, list[str]], dict[str, set[str]], list[str]]:
        """By folder, its visible files and its folders; and the names that lead elsewhere."""
        files: dict[str, list[str]] = defaultdict(list)
        folders: dict[str, set[str]] = defaultdict(set)
        unsafe = []
        for name in file.members:
            if name.startswith("/") or name[1:3] == ":/" or ".." in name.split("/"):
                unsafe.append(name)
            elif name.startswith(self._folder):
                *parents, leaf = name[len(self._folder) :].split("/")
                if all(parents) and not any(map(is_skipped_folder, parents)):
                    parent = ""
                    for part in parents:
                        folders[parent].add(part)
                        parent += part + "/"
                    if not leaf.startswith(".") and not leaf.endswith(FILES_SUFFIX):
                        files[parent].append(leaf)
        return files, folders, unsafe
