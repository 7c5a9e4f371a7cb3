"""Reading a file that may turn out to be a FIFO, a device, or far too large."""

import errno
import os
import stat
from typing import Any

from kernel_cache.errors import ArgumentError, DamagedError
from kernel_cache.pack.fresh import refresh, refresh_folder_of
from kernel_cache.pack.jsonio import decode_text
from kernel_cache.pack.names import FILES_SUFFIX

MAX_BINARY_BYTES = 1 << 30
MAX_OBJECT_BYTES = 2 << 30  # on a remote, where an entry is one object
MAX_JSON_BYTES = 4 << 20
MAX_TOML_BYTES = 4 << 20
# Without O_NONBLOCK, opening a FIFO waits for a writer.
READ_FLAGS = os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY

_FILE_KINDS = {stat.S_IFDIR: "a directory", stat.S_IFIFO: "a FIFO", stat.S_IFCHR: "a device", stat.S_IFBLK: "a device"}


def read_file(path: str, limit: int) -> bytes:
    """The bytes of a regular file of at most `limit` bytes. Anything else is a DamagedError or an OSError."""
    descriptor = os.open(path, READ_FLAGS)
    try:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            kind = _FILE_KINDS.get(stat.S_IFMT(status.st_mode), "a special file")
            raise DamagedError(f"{path}: is {kind}, not a regular file")
        size = status.st_size
        if size > limit:
            raise too_large(path, size, limit)
        data = os.read(descriptor, size)
        while len(data) < size and (more := os.read(descriptor, size - len(data))):
            data += more
        return data
    except OSError as error:
        error.filename = path
        raise
    except MemoryError:
        raise OSError(errno.ENOMEM, os.strerror(errno.ENOMEM), path) from None
    finally:
        os.close(descriptor)


def read_start(path: str, size: int, offset: int = 0) -> bytes:
    """Up to `size` bytes of a file from `offset` on, with no `fstat`; empty if it cannot be read that way.

    `pread` fails on a FIFO or a terminal without consuming anything, so the kind of file need not be known.
    """
    descriptor = os.open(path, READ_FLAGS)
    try:
        return os.pread(descriptor, size, offset)
    except OSError:
        return b""
    finally:
        os.close(descriptor)


class Source:
    """Where a pack's files are read from. This class reads the disk, and its subclasses an archive or a server."""

    is_on_disk = True

    def __init__(self, *, is_from_elsewhere: bool) -> None:
        self._is_from_elsewhere = is_from_elsewhere

    @property
    def is_from_elsewhere(self) -> bool:
        """Whether somebody else may have written the files, so that what they say of their origin is not believed."""
        return self._is_from_elsewhere

    def read(self, path: str, limit: int) -> bytes:
        return read_file(path, limit)

    start = staticmethod(read_start)

    def size(self, path: str) -> int:
        return os.stat(path).st_size

    def exists(self, path: str) -> bool:
        return os.path.lexists(path)

    def is_link(self, path: str) -> bool:
        return os.path.islink(path)

    def stamp(self, path: str) -> object:
        """Something that differs once an entry's JSON has been replaced. An absent one is a FileNotFoundError.

        It is asked for after a read has failed, so the next read also sees what other hosts have written since.
        """
        refresh_folder_of(path)
        refresh(path.removesuffix(".json") + FILES_SUFFIX)
        status = os.stat(path)
        return status.st_ino, status.st_ctime_ns, status.st_size


DISK, DISK_ELSEWHERE = Source(is_from_elsewhere=False), Source(is_from_elsewhere=True)


class OffDiskSource(Source):
    """Files in an archive or from a server, which are always foreign. A subclass needs only `read`."""

    is_on_disk = False

    def __init__(self) -> None:
        Source.__init__(self, is_from_elsewhere=True)

    def start(self, path: str, size: int, offset: int = 0) -> bytes:
        try:
            return self.read(path, max(size, MAX_JSON_BYTES))[offset : offset + size]
        except DamagedError:
            return b""

    def size(self, path: str) -> int:
        return len(self.read(path, MAX_BINARY_BYTES))

    def exists(self, path: str) -> bool:
        try:
            self.size(path)
        except FileNotFoundError:
            return False
        return True

    def is_link(self, path: str) -> bool:
        return False

    def stamp(self, path: str) -> object:
        return self.size(path)


def absent(path: str) -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)


class PastLimitError(DamagedError):
    """A file is larger than its reader allows, and was not read."""


def too_large(path: str, size: int, limit: int) -> PastLimitError:
    return PastLimitError(f"{path}: is {size:,} bytes, past the limit of {limit >> 20:,} MiB")


def read_toml(path: str) -> dict[str, Any]:
    """A TOML file, in whichever Unicode encoding an editor saved it."""
    raw = read_file(path, MAX_TOML_BYTES)
    import tomllib  # noqa: PLC0415 (slow to import, and most caches have no settings file)

    try:
        return tomllib.loads(decode_text(raw))
    except UnicodeDecodeError as error:
        raise ArgumentError(f"{path}: byte {error.start} is not valid text; save the file as UTF-8") from None
    except RecursionError:
        raise ArgumentError(f"{path}: the TOML nests too deeply") from None
    except ValueError as error:
        raise ArgumentError(f"{path}: not valid TOML: {error}") from None


def temporary_parent(last_resort: str | None = None) -> str:
    """Return a folder in which files can be written, and if possible run or loaded as libraries."""
    return temporary_parents(last_resort)[0]


def temporary_parents(last_resort: str | None = None) -> list[str]:
    """Return all such folders, the best first."""
    folders = [os.environ.get("TMPDIR"), "/tmp", "/var/tmp", "/dev/shm", last_resort]
    writable = [os.path.abspath(folder) for folder in folders if folder and os.access(folder, os.W_OK | os.X_OK)]
    if not writable:
        raise OSError(errno.EROFS, "there is no temporary directory that can be written; set TMPDIR to one")
    return sorted(dict.fromkeys(writable), key=lambda folder: os.statvfs(folder).f_flag & os.ST_NOEXEC)
