"""Clearing away what dead writers left: temporary files, half-published entries and lock files.

Each process's first store and each eviction sweep what is a minute old, and `prune` sweeps at once. A writer whose name
is free needs no lock, so a sweeper renames its JSON before it deletes anything.
"""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from hashlib import sha256

from kernel_cache.errors import KernelCacheError
from kernel_cache.pack.files import MAX_BINARY_BYTES, MAX_JSON_BYTES, read_file
from kernel_cache.pack.fresh import is_surely_there, refresh
from kernel_cache.store.local.directory import Directory, delete_files
from kernel_cache.store.local.entry_files import entry_files
from kernel_cache.store.local.locks import EntryLock

# A live writer that holds no lock is protected by the age of its files, and else starts again.
GRACE_SECONDS = 60.0


def sweep(directory: Directory, grace: float = GRACE_SECONDS) -> None:
    """Remove leftovers older than `grace` seconds, as far as possible. It never raises."""
    now = directory.now()
    for name, draft in list(drafts(directory)):
        with suppress(OSError), EntryLock(directory, name) as lock:
            refresh(draft)
            if (not grace or now - os.lstat(draft).st_ctime >= grace) and lock.try_acquire():
                # A writer of a new entry holds no lock. Once its draft is renamed, it cannot finish.
                os.rename(draft, taken := re.sub(r"(?=\.json$)", "x", draft))
                if is_draft_of_orphan(directory, name, taken):
                    delete_files(directory.base(name), entry_files(directory.base(name), taken).paths)
                os.unlink(taken)
    for folder, _, _ in os.walk(directory.temporary_folder, topdown=False):
        with suppress(OSError):
            if folder != directory.temporary_folder and (not grace or now - os.lstat(folder).st_ctime >= grace):
                os.rmdir(folder)
    with suppress(OSError):
        for file in filter(_is_ours, os.listdir(directory.lock_folder)):
            with EntryLock(directory, file, path=os.path.join(directory.lock_folder, file)) as lock:
                lock.try_acquire()  # letting go of a lock deletes its file


def discard_drafts(directory: Directory, name: str) -> None:
    for other, draft in list(drafts(directory)):
        if other == name:
            with suppress(OSError):
                os.unlink(draft)


def drafts(directory: Directory) -> Iterator[tuple[str, str]]:
    """Each temporary file's path, after the name of the entry that it is for."""
    for folder, _, files in os.walk(directory.temporary_folder):
        for file in filter(_is_ours, files):
            path = os.path.join(folder, file)
            yield os.path.relpath(path, directory.temporary_folder).rsplit(".", 2)[0], path


def is_draft_of_orphan(directory: Directory, name: str, draft: str) -> bool:
    """Whether `draft` is the JSON of a binary that a dead writer left in place without one."""
    base = directory.base(name)
    if not draft.endswith(".json") or is_surely_there(base + ".json"):
        return False
    try:
        binary = entry_files(base, draft).paths[-1:]
        # A file of that name with other bytes may be the user's own.
        return bool(binary) and (
            directory.is_ours()
            or sha256(read_file(binary[0], MAX_BINARY_BYTES)).hexdigest().encode() in read_file(draft, MAX_JSON_BYTES)
        )
    except (FileNotFoundError, KernelCacheError):
        return False


def _is_ours(file: str) -> bool:
    """An NFS client keeps a deleted file under such a name for as long as it is open there."""
    return not file.startswith(".nfs")
