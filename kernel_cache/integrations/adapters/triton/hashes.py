"""The hash that Triton makes of its own 500 MB at each start, worked out once for all hosts."""

import os
import sys
from functools import partial
from typing import Any

from kernel_cache import RuntimeCache, RuntimeHook

HOOK = RuntimeHook("triton", feature="hashes", builds_in=())
_cache = RuntimeCache("triton")


@HOOK.around("triton:runtime.cache.triton_key|compiler.compiler.triton_key", knows="")
def _hash_of_triton(original: Any) -> str:
    folder = os.path.dirname(str(sys.modules["triton"].__file__))
    # The tested versions do not hash their backends' tools and libraries, which would be as much again to read.
    left_out = () if HOOK.is_newer_than_tested else ("bin", "lib")
    from_any_host = partial(_cache.shared, "triton_key", folder, original, left_out=left_out)
    return _cache.remembered("triton_key", folder, from_any_host, once=True)
