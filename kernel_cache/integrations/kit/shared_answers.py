"""Sharing between hosts what a runtime works out slowly from the bytes of its own files.

A host that has never seen the files must read them, or it could take one build of a compiler for another. But it
need not repeat the slow work: XXH3 tells the bytes apart in a sixth of the time that sha256 takes.
"""

import hashlib
from collections.abc import Callable, Collection
from contextlib import suppress

from xxhash import xxh3_128

from kernel_cache.errors import KernelCacheError
from kernel_cache.integrations.kit.remembered import Stamp, have_settled
from kernel_cache.pack.pack import KernelPack
from kernel_cache.store.key import KernelKey
from kernel_cache.store.query import Query
from kernel_cache.store.tiers import Tiers


def digest_of_contents(folder: str, stamps: Collection[Stamp]) -> str:
    """Return a hash of the files' bytes, and of their names within the folder."""
    digest = xxh3_128()
    for path, _, size, _, _ in stamps:
        digest.update(ascii((path.removeprefix(folder), size)).encode())
        with open(path, "rb", buffering=0) as file:
            hashlib.file_digest(file, lambda: digest)
    return digest.hexdigest()


def shared_answer(
    tiers: Tiers,
    key_for: Callable[[str], KernelKey],
    folder: str,
    look: Callable[[], Collection[Stamp]],
    work_out: Callable[[], str],
) -> str:
    """Return what `work_out` gave on any host with the same files, and else call it. Nothing here counts as a build."""
    stamps = look()
    if not have_settled(stamps, tiers.clock):
        return work_out()
    try:
        query = Query(key := key_for(digest_of_contents(folder, stamps)))
    except OSError:
        return work_out()  # which may not need the file that cannot be read
    # The job has not asked for this entry and can do without it, so its trouble is no error even under `strict`.
    with suppress(OSError, KernelCacheError):
        if (pack := tiers.peek(query)) is not None:
            return pack.binary.decode()
    answer = work_out()
    if look() == stamps:
        with suppress(OSError, KernelCacheError):
            tiers.store(query, KernelPack.create(key.label, answer.encode(), ".bin"), replace=True)
            tiers.evict(key.name)
    return answer
