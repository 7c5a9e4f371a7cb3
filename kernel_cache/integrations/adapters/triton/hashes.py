"""The hash that Triton makes of its own 500 MB at each start, remembered on this host."""

import os
import sys
from typing import Any

from kernel_cache import RuntimeCache, RuntimeHook

HOOK = RuntimeHook("triton", feature="hashes", builds_in=())
_cache = RuntimeCache("triton")


@HOOK.around("triton:runtime.cache.triton_key|compiler.compiler.triton_key", knows="")
def _hash_of_triton(original: Any) -> str:
    return _cache.remembered("triton_key", os.path.dirname(str(sys.modules["triton"].__file__)), original, once=True)
