"""Clearing away what dead writers left: temporary files, half-published entries and lock files."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from hashlib import sha256

from kernel_cache.errors import KernelCacheError
from kernel_cache.pack.files import MAX_BINARY_BYTES, MAX_JSON_BYTES, read_file
from kernel_cache.store.directory import Directory, delete_files
from kernel_cache.store.entry_files import entry_files
from kernel_cache.store.locks import EntryLock, try_lock

# A live writer that holds no lock is protected by the age of its files, and else starts again.
GRACE_SECONDS = 60.0


def sweep(directory: Directory, grace: float = GRACE_SECONDS) -> None:
    """Remove leftovers older than `grace` seconds, as far as possible. It never raises."""
    for name, draft in list(drafts(directory)):
        with suppress(OSError), EntryLock.of(directory, name) as lock:
            if time.time() - os.lstat(draft).st_ctime >= grace and try_lock(lock):
                # A writer of a new entry holds no lock. Once its draft is renamed, it cannot finish.
                os.rename(draft, taken := re.sub(r"(?=\.json$)", "x", draft))
                if is_record_of_orphan(directory, name, taken):
                    delete_files(directory.base(name), entry_files(directory.base(name), taken).paths)
                os.unlink(taken)
    for folder, _, _ in os.walk(directory.temporary_folder, topdown=False):
        with suppress(OSError):
            if folder != directory.temporary_folder and time.time() - os.lstat(folder).st_ctime >= grace:
                os.rmdir(folder)
    with suppress(OSError):
        for file in os.listdir(directory.lock_folder):
            with EntryLock(directory, os.path.join(directory.lock_folder, file)) as lock:
                try_lock(lock)  # letting go of a lock deletes its file


def discard_drafts(directory: Directory, name: str) -> None:
    for other, draft in list(drafts(directory)):
        if other == name:
            with suppress(OSError):
                os.unlink(draft)


def drafts(directory: Directory) -> Iterator[tuple[str, str]]:
    """Each temporary file's path, after the name of the entry that it is for."""
    for folder, _, files in os.walk(directory.temporary_folder):
        for file in files:
            path = os.path.join(folder, file)
            yield os.path.relpath(path, directory.temporary_folder).rsplit(".", 2)[0], path


def is_record_of_orphan(directory: Directory, name: str, draft: str) -> bool:
    """Whether `draft` is the JSON of a binary that a dead writer left in place without one."""
    base = directory.base(name)
    if not draft.endswith(".json") or os.path.lexists(base + ".json"):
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
