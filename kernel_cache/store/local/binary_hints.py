"""Finding a binary in the directory by its hash, so that it is neither stored nor fetched a second time.

The file `.kcache/binaries/ABC` is for the binary that was last stored of those whose sha256 starts with ABC. So there
are never more than 4,096 hints, and none needs deleting. A hint has the hash and the binary's latest paths, each ended
by a zero byte, and then one more zero byte. It may be stale or torn, so the binary's bytes are always checked.

In a directory that kcache did not create, kernels under plain names keep a copy each, since a compiler may overwrite
one in place.
"""

import os
import stat
from contextlib import suppress
from hashlib import file_digest, sha256

from kernel_cache.errors import KernelCacheError
from kernel_cache.pack.files import READ_FLAGS, read_file, read_start
from kernel_cache.pack.names import check_name
from kernel_cache.store.sharing import LEAST_SHARED_BYTES
from kernel_cache.store.state_folder import STATE_FOLDER

_MOST_PATHS, _LONGEST_HINT = 16, 16 << 10


def hint_path(root: str, digest: str) -> str:
    return f"{root}/{STATE_FOLDER}/binaries/{digest[:3]}"


def write_hint(root: str, digest: str, relative_path: str) -> None:
    """The file is overwritten and not truncated, since ext4 waits for the disk after a truncation."""
    paths = list(dict.fromkeys([relative_path, *_hinted(root, digest)]))[:_MOST_PATHS]
    descriptor = os.open(hint_path(root, digest), os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK, 0o666)
    try:
        os.pwrite(descriptor, os.fsencode("\0".join([digest, *paths, "", ""])), 0)
    finally:
        os.close(descriptor)


def hinted_path(root: str, digest: str) -> str | None:
    """Return the latest path of this binary that still exists."""
    return next(filter(os.path.exists, (f"{root}/{path}" for path in _hinted(root, digest))), None)


def read_binary(root: str | None, digest: str, size: int) -> bytes | None:
    """Return the binary with this sha256, if the directory is known to have it."""
    if root is not None and size >= LEAST_SHARED_BYTES and (path := hinted_path(root, digest)):
        with suppress(OSError, KernelCacheError):
            data = read_file(path, size)
            if sha256(data).hexdigest() == digest:
                return data
    return None


def is_own_copy(path: str, digest: str, size: int) -> bool:
    """Whether a file has these bytes and is this user's. Another user's might be changed, or impossible to delete."""
    status = os.lstat(path)
    if not stat.S_ISREG(status.st_mode) or status.st_size != size or status.st_uid != os.geteuid():
        return False
    with open(os.open(path, READ_FLAGS), "rb") as file:
        return file_digest(file, "sha256").hexdigest() == digest


def _hinted(root: str, digest: str) -> list[str]:
    with suppress(OSError, KernelCacheError):
        hint = os.fsdecode(read_start(hint_path(root, digest), _LONGEST_HINT)).partition("\0\0")[0]
        own_digest, *paths = hint.split("\0")
        if own_digest == digest:
            return list(map(check_name, paths))
    return []
