"""Triton at its start: choose our cache manager, and spare it the hashing of its own library."""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

from kernel_cache import RuntimeCache, RuntimeHook

MANAGER = "kernel_cache.integrations.triton:CacheManager"
HOOK = RuntimeHook("triton", oldest="3.2", newest="3.9")


def hook_start(module: Any) -> None:
    if not os.environ.get("TRITON_CACHE_MANAGER"):
        os.environ["TRITON_CACHE_MANAGER"] = MANAGER
    # It has moved between versions, and a module that only imports it has ours already.
    if getattr(getattr(module, "triton_key", None), "__module__", None) == module.__name__:
        HOOK.replace(module, "triton_key", "", functools.partial(_hash_of_triton, {}))


def _hash_of_triton(known: dict[str, str], original: Callable[[], str]) -> str:
    if not known:
        folder = os.path.dirname(str(sys.modules["triton"].__file__))
        known["hash"] = RuntimeCache("triton").remembered("triton_key", folder, original)
    return known["hash"]
