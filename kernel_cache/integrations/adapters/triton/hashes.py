"""The hash that Triton makes of its own 500 MB at each start, worked out once for all hosts."""

import os
import sys
from functools import partial
from typing import Any

from kernel_cache import ForeignCode, RuntimeCache, RuntimeHook

HOOK = RuntimeHook("triton", feature="hashes", builds_in=())
_cache = RuntimeCache("triton")
_FOREIGN = ForeignCode(["triton"])


@HOOK.around("triton:runtime.cache.triton_key|compiler.compiler.triton_key", knows="")
def _hash_of_triton(original: Any) -> str:
    function = original.function
    # Only Triton's own function follows from its files, and what it has answered before may be of other files.
    if not _FOREIGN.is_own_function(function) or function.cache_info().currsize:
        return str(original())
    # The hash starts with the version that this process has imported, which need not be the one in the files.
    name = f"triton_key {function.__wrapped__.__globals__['__version__']}"
    folder = os.path.dirname(str(sys.modules["triton"].__file__))
    # The tested versions do not hash their backends' tools and libraries, which would be as much again to read.
    left_out = () if HOOK.is_newer_than_tested else ("bin", "lib")
    from_any_host = partial(_cache.shared, name, folder, original, left_out=left_out)
    return _cache.remembered(name, folder, from_any_host, once=True)
