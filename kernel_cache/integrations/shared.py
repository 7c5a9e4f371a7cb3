"""What the runtimes' adapters share: the process's cache, and the first look in it."""

import os
import re
from functools import lru_cache

from kernel_cache.pack.pack import KernelPack
from kernel_cache.store.cache import KernelCache
from kernel_cache.store.key import KernelKey
from kernel_cache.store.settings import PARSERS

_VARIABLES = ("KCACHE_DIR", "XDG_CACHE_HOME", *(f"KCACHE_{name.upper()}" for name in PARSERS))


def default_cache() -> KernelCache:
    """One for as long as the settings stay the same, so that a remote that is down is waited for once."""
    return _cache_for(tuple(map(os.environ.get, _VARIABLES)))


@lru_cache(maxsize=1)
def _cache_for(_settings: tuple[str | None, ...]) -> KernelCache:
    return KernelCache()


def label_for(name: str) -> str:
    """As much of a runtime's name for a kernel as can start an entry's."""
    return re.sub(r"[^\w.+-]", "_", name).lstrip(".").encode()[:150].decode(errors="ignore") or "kernel"


def find_here(cache: KernelCache, key: KernelKey) -> KernelPack | None:
    """A hit in the directory or a layer. A miss is not counted, since a Claim follows it."""
    tier, pack, miss = cache._lookup.find(key.name, key.digest)
    if pack is None:
        cache._report_faults(miss)
    else:
        cache._record(key.name, tier, pack, miss)
        cache._counters.flush_run()  # compile workers are often killed, and not asked to leave
    return pack
