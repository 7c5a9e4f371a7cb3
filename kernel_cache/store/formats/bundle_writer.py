"""Writing a bundle. The same members in the same order give the same bytes.

A ZIP file of stored or deflated members, with ZIP64 where it needs that. Entries come in order of their names, each as
its JSON, its binary, its extra files and its `.info`; then the dependency records; then the index, `.kcache/index`,
which is never compressed. Sizes and CRCs are in the local headers.

A binary that several entries share is the member `.shared/SHA256`, which comes before its first use. Each entry's own
binary is then a relative symbolic link to that.

With compression, the same bytes also need the same zlib. The file is synced and appears in one step. An export holds
two entries in memory at most, and about 3 KB per entry for the ZIP's directory.
"""

import os
import stat
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from kernel_cache.errors import ArgumentError
from kernel_cache.store.formats.bundle_index import (
    INDEX_NAME,
    LINK_SPAN,
    SHARED_FOLDER,
    TRAILER_BYTES,
    TRAILER_TAG,
    Trailer,
    build_table,
)
from kernel_cache.store.formats.replacing import replacing

_UNIX = 3


class BundleWriter:
    """Adds members to a bundle, and notes where they are for its index."""

    def __init__(self, archive: zipfile.ZipFile, compress: bool) -> None:
        self._archive = archive
        self._method = zipfile.ZIP_DEFLATED if compress else zipfile.ZIP_STORED
        self._members: list[tuple[str, int, int]] = []
        self._is_flat = True
        self._shared: set[str] = set()

    def add_entry(self, files: Sequence[tuple[str, bytes]], shared_as: str | None) -> None:
        """Add an entry's files, its JSON and binary first. `shared_as` is the sha256 of a binary that others have."""
        self._is_flat &= "/" not in files[0][0]
        for number, (name, data) in enumerate(files):
            if number == 1 and shared_as is not None:
                self._add_shared(name, data, f"{SHARED_FOLDER}/{shared_as}")
                continue
            self.add_file(name, data)
            if number == 1 and self._method == zipfile.ZIP_STORED:
                json_name, offset, _ = self._members[-2]
                self._members[-2] = (json_name, offset, self._archive.start_dir - offset)

    def add_file(self, name: str, data: bytes) -> None:
        self._members.append((name, self._write(name, data, self._method), 0))

    def finish(self) -> Trailer:
        table, homes = build_table(self._members)
        self._write(INDEX_NAME, table, zipfile.ZIP_STORED)
        return Trailer(self._archive.start_dir - len(table), homes, 0, self._is_flat)

    def _add_shared(self, name: str, data: bytes, target: str) -> None:
        """No entry owns the file, so that deleting one from the unpacked directory costs no other its binary."""
        if target not in self._shared:
            self._shared.add(target)
            self.add_file(target, data)
        link = "../" * name.count("/") + target
        offset = self._write(name, link.encode(), zipfile.ZIP_STORED, stat.S_IFLNK | 0o777)
        self._members.append((name, offset, LINK_SPAN))

    def _write(self, name: str, data: bytes, method: int, mode: int = stat.S_IFREG | 0o644) -> int:
        member = zipfile.ZipInfo(name)  # dated 1980-01-01
        member.create_system, member.external_attr = _UNIX, mode << 16
        self._archive.writestr(member, data, method)
        return member.header_offset


@contextmanager
def write_bundle(path: str, compress: bool) -> Iterator[BundleWriter]:
    """The file appears whole and on disk when the block ends, or not at all."""
    target = os.path.realpath(path)
    if os.path.exists(target) and not (os.path.isfile(target) and _may_be_replaced(target)):
        raise ArgumentError(f"{path}: is there already, and is neither a bundle nor named *.zip, so it is not replaced")
    with replacing(path) as file:
        with zipfile.ZipFile(file, "w") as archive:
            archive.comment = bytes(TRAILER_BYTES)
            yield (writer := BundleWriter(archive, compress))
            trailer = writer.finish()
        size = file.seek(-TRAILER_BYTES, os.SEEK_END) + TRAILER_BYTES
        file.write(trailer._replace(file_size=size).text())


def _may_be_replaced(path: str) -> bool:
    """`kcache export add.c` with its FILE forgotten must not cost somebody a file."""
    with open(path, "rb") as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(size - TRAILER_BYTES, 0))
        return not size or file.read().startswith(TRAILER_TAG) or path.endswith(".zip")
