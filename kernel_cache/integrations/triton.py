"""Triton's cache in kcache, by one setting: `TRITON_CACHE_MANAGER=kernel_cache.integrations.triton:CacheManager`."""

from kernel_cache.integrations.adapters.triton.manager import CacheManager
from kernel_cache.integrations.start.activation import hook_runtime

__all__ = ["CacheManager"]

# The manager is given only a hash, and learns the rest from the adapter's patches.
hook_runtime("triton")
