"""Triton's kernels: our cache manager takes the place of Triton's, unless the program has chosen one."""

import os
from typing import Any

import triton

from .seen import HOOK, spelt


@HOOK.around("triton:runtime.cache.get_cache_manager", knows="")
def _choose_manager(original: Any, key: str) -> Any:
    """The choice is made here and not by Triton's variable, which would reach Pythons that lack kcache."""
    from .manager import CacheManager  # noqa: PLC0415 (a job that compiles nothing should not wait for this import)

    # Helion tries hundreds of kernels in a folder that it then deletes. Only its winner is worth keeping.
    if os.path.basename(os.environ.get("TRITON_CACHE_DIR", "")).startswith("helion_autotune_"):
        return original()
    is_chosen_by_knob = hasattr(triton, "knobs") and vars(triton.knobs.cache).get("manager_class")
    if not is_chosen_by_knob and not os.environ.get("TRITON_CACHE_MANAGER"):
        return CacheManager(spelt(key))
    chosen = original()
    if not isinstance(chosen, CacheManager):
        HOOK.note_unseen("the program has chosen a manager of its own, as by TRITON_CACHE_MANAGER")
    return chosen
