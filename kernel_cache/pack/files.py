"""Reading a file that may turn out to be a FIFO, a device, or far too large."""

import os
import stat
from typing import Any

from kernel_cache.errors import ArgumentError, DamagedError
from kernel_cache.pack.jsonio import decode_text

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
            raise DamagedError(f"{path}: is {size:,} bytes, past the limit of {limit >> 20:,} MiB")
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
