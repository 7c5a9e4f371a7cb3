"""Reading a file that may turn out to be a FIFO, a device, or far too large."""

from __future__ import annotations

import errno
import os
import stat

from kernel_cache.errors import ArgumentError, DamagedError
from kernel_cache.pack.jsonio import decode_text

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

MAX_BINARY_BYTES = 1 << 30
MAX_JSON_BYTES = 4 << 20
MAX_TOML_BYTES = 4 << 20
# Without O_NONBLOCK, opening a FIFO waits for a writer.
READ_FLAGS = os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY

_FILE_KINDS = {
    stat.S_IFDIR: "a directory",
    stat.S_IFIFO: "a FIFO",
    stat.S_IFCHR: "a device",
    stat.S_IFBLK: "a device",
}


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
    finally:
        os.close(descriptor)


def read_start(path: str, size: int) -> bytes:
    """Up to `size` bytes from the start of a file, with no `fstat`; empty if it cannot be read that way.

    `pread` fails on a FIFO or a terminal without consuming anything, so the kind of file need not be known.
    """
    descriptor = os.open(path, READ_FLAGS)
    try:
        return os.pread(descriptor, size, 0)
    except OSError:
        return b""
    finally:
        os.close(descriptor)


class Files:
    """Where an entry's files are: on disk, or in a subclass inside an archive or on a server."""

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
        """Something that differs once the file has been replaced. An absent one is a FileNotFoundError."""
        status = os.stat(path)
        return status.st_ino, status.st_ctime_ns, status.st_size


DISK = Files()


class OtherFiles(Files):
    """Files that are not on disk. A subclass needs only `read`."""

    def start(self, path: str, size: int) -> bytes:
        try:
            return self.read(path, max(size, MAX_JSON_BYTES))[:size]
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


def too_large(path: str, size: int, limit: int) -> DamagedError:
    return DamagedError(f"{path}: is {size:,} bytes, past the limit of {limit >> 20:,} MiB")


def read_toml(path: str) -> dict[str, Any]:
    """A TOML file, in whichever Unicode encoding an editor saved it."""
    raw = read_file(path, MAX_TOML_BYTES)
    import tomllib

    try:
        return tomllib.loads(decode_text(raw))
    except UnicodeDecodeError as error:
        raise ArgumentError(f"{path}: byte {error.start} is not valid text; save the file as UTF-8") from None
    except RecursionError:
        raise ArgumentError(f"{path}: the TOML nests too deeply") from None
    except ValueError as error:
        raise ArgumentError(f"{path}: not valid TOML: {error}") from None
