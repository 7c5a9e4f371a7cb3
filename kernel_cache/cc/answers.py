"""The questions that a look in the cache puts to this host, and the host's answers to them now.

`noting.py` takes the questions down while a command is looked up, and a receipt keeps them with their answers.
"""

import posix
import sys

# A question is one of these kinds and a subject, which is mostly a path.
STAT, LSTAT, READLINK, LIST, ACCESS, IS_TERMINAL = "stat", "lstat", "readlink", "list", "access", "is terminal"
SAME_STREAM = "same stream"
Question = tuple[str, str | int, int]  # the last is the mode that ACCESS asks about, or the second stream
Stamp = tuple[int, ...]

_READ_FLAGS = posix.O_RDONLY | posix.O_NONBLOCK | posix.O_NOCTTY
_KIND_OF_FILE, _REGULAR = 0o170000, 0o100000
# OpenSSL hashes ten times as quickly as Python's own code, but takes as long to load as that needs for this much.
_WORTH_OPENSSL_BYTES = 1 << 19


def answer(kind: str, subject: str | int, more: int) -> object:
    """Ask a question again. A failure is an answer too."""
    try:
        if isinstance(subject, int):
            return posix.isatty(subject) if kind == IS_TERMINAL else are_one_stream(subject, more)
        if kind == ACCESS:
            return posix.access(subject, more)
        if kind == READLINK:
            return posix.readlink(subject)
        if kind == LIST:
            return sorted(posix.listdir(subject))
        return describe(posix.stat(subject, follow_symlinks=kind == STAT))
    except OSError as error:
        return -(error.errno or 0)


def describe(status: posix.stat_result) -> object:
    """A folder that a clean build has made anew is the same folder. A file is the same only if it is untouched."""
    return stamp_of(status) if is_regular(status) else status.st_mode & _KIND_OF_FILE


def is_regular(status: posix.stat_result) -> bool:
    return status.st_mode & _KIND_OF_FILE == _REGULAR


def stamp_of(status: posix.stat_result) -> Stamp:
    """This must equal what `FileHashes` remembers. Importing its `stamp_of` would load `os` for every hit."""
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def are_one_stream(first: int, second: int) -> bool:
    return stamp_of(posix.fstat(first))[:2] == stamp_of(posix.fstat(second))[:2]


def has_stamp(path: str, stamp: Stamp) -> bool:
    """The file is opened, since an NFS client answers `stat` from memory."""
    descriptor = posix.open(path, _READ_FLAGS)
    try:
        return stamp_of(posix.fstat(descriptor)) == stamp
    finally:
        posix.close(descriptor)


def read_exactly(path: str, size: int) -> bytes:
    """Return the bytes of a file that should have this size. If it has not, they are not `size` bytes either."""
    descriptor = posix.open(path, _READ_FLAGS)
    try:
        return posix.pread(descriptor, size + 1, 0)
    finally:
        posix.close(descriptor)


def sha256(data: bytes, bytes_in_all: int = 0) -> str:
    """`bytes_in_all` is how much the caller is going to hash."""
    is_little = max(len(data), bytes_in_all) < _WORTH_OPENSSL_BYTES
    digest: str = (_own_sha256 if is_little else __import__("hashlib").sha256)(data).hexdigest()
    return digest


def digest_of_variables(names: list[bytes], asks_for_all: bool, environment: dict[bytes, bytes]) -> str:
    """One hash stands for all the answers, since a value may be a secret."""
    values = [environment.get(name) for name in names]
    return sha256(repr([values, asks_for_all and sorted(environment)]).encode())


try:
    _own_sha256 = __import__("_sha2" if sys.version_info >= (3, 12) else "_sha256").sha256
except ImportError:  # some distributions build Python without it
    _own_sha256 = __import__("hashlib").sha256
