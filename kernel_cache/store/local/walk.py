"""Listing a directory a piece at a time, so that another process can go on where this one stopped.

Linux gives each place in a folder a number, which any process can seek to. A file that comes or goes meanwhile may
be missed, as in any listing.
"""

import os
import shutil
from dataclasses import dataclass, field

from kernel_cache.pack.names import is_record, is_skipped_folder
from kernel_cache.store.local.directory import SET_ASIDE_PREFIX, Directory


@dataclass(slots=True)
class Walk:
    """How far a listing has come. All of it can be saved as JSON."""

    folders: list[str] = field(default_factory=lambda: [""])  # those that are left; the first is being read
    offset: int = 0
    files: list[str] = field(default_factory=list)  # JSON files and records that were listed, and not yet taken

    def next_file(self, directory: Directory) -> str | None:
        """Return the relative path of another JSON file or dependency record, or None at the end."""
        while self.folders and not self.files:
            prefix = self.folders[0]
            try:
                children, offset = _read_piece(directory.base(prefix), self.offset)
            except OSError:
                children, offset = [], None
            for name, is_folder in children:
                self._note(directory, prefix, name, is_folder)
            self.offset = offset or 0
            if offset is None:
                del self.folders[0]
        return self.files.pop() if self.files else None

    def _note(self, directory: Directory, prefix: str, name: str, is_folder: bool) -> None:
        if not is_folder:
            if not name.startswith(".") and (name.endswith(".json") or is_record(name)):
                self.files.append(prefix + name)
        elif name.startswith(SET_ASIDE_PREFIX):
            shutil.rmtree(directory.base(prefix + name), ignore_errors=True)  # which works if it is this user's
        elif not is_skipped_folder(name) and not directory.is_another_cache(prefix + name):
            self.folders.append(f"{prefix}{name}/")


def _read_piece(folder: str, offset: int) -> tuple[list[tuple[str, bool]], int | None]:
    """Return what one read of a folder gives from `offset` on, and where the next starts; None if nothing is left."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        if offset:
            os.lseek(descriptor, offset, os.SEEK_SET)
        children: list[tuple[str, bool]] = []
        end = offset
        with os.scandir(descriptor) as entries:
            for entry in entries:
                position = _position(descriptor)
                # The C library reads many names at once. The position moves when it starts on the next lot.
                if children and position != end != offset:
                    return children, end
                end = position
                children.append((entry.name, entry.is_dir(follow_symlinks=False)))
        return children, None
    finally:
        os.close(descriptor)


def _position(descriptor: int) -> int:
    try:
        return os.lseek(descriptor, 0, os.SEEK_CUR)
    except OSError:  # a folder that has no positions is read whole
        return 0
