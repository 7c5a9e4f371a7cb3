"""The part of a Numba key that is the same for every function: versions, the processor and Numba's settings."""

import sys
from typing import Any

from kernel_cache import ForeignCode, host_target

from .libraries import loaded

# Every other setting is in the key. These only say where things lie, what is reported, or how threads run.
_HARMLESS = frozenset(
    {
        *("CACHE_DIR", "CACHE_LOCATOR_CLASSES", "FUNCTION_CACHE_SIZE", "GDB_BINARY", "_HAVE_YAML"),
        *("CHROME_TRACE", "COLOR_SCHEME", "DEBUG_CACHE", "DEVELOPER_MODE", "DISABLE_PERFORMANCE_WARNINGS"),
        *("ENABLE_SYS_MONITORING", "FULL_TRACEBACKS", "NRT_STATS", "SHOW_HELP"),
        *("NUMBA_DEFAULT_NUM_THREADS", "NUMBA_NUM_THREADS", "THREADING_LAYER", "THREADING_LAYER_PRIORITY"),
        *("DISABLE_CUDA", "DISABLE_JIT", "ENABLE_CUDASIM", "FORCE_CUDA_CC"),
    }
)

_FOREIGN = ForeignCode(["numba", "llvmlite", "numpy", "scipy", "cffi", "colorama", "typing_extensions"])

_seen: list[dict[str, Any]] = []


def current_settings() -> dict[str, Any]:
    """Return the settings as a compile would find them now, and note that one has used them."""
    config = loaded("numba.core.config")
    config.reload_config()
    settings: dict[str, Any] = {}
    for name, value in vars(config).items():
        if not name.isupper() or name in _HARMLESS or name.startswith("CUDA_"):
            continue
        if value is None or type(value) in (bool, int):
            settings[name] = value
        else:
            settings[name] = ascii(value).encode()  # an entry shows only the hash of bytes
    if settings not in _seen:
        _seen.append(settings)
    return settings


def have_settings_changed() -> bool:
    """Whether compiles of this process had different settings. New code takes in the code of earlier ones."""
    return len(_seen) > 1


def common_fields(codegen: Any) -> dict[str, Any]:
    versions = {name: loaded(name).__version__ for name in ("numba", "llvmlite", "numpy")}
    return {
        "versions": versions | {"python": sys.implementation.cache_tag},
        "asserts": __debug__,  # `python -O` drops those in Numba's own implementations too
        "host": host_target(),
        "processor": list(codegen.magic_tuple()),
        "settings": current_settings(),
        "patches to Numba": _FOREIGN.digest_of_patches("numba"),
        # With SciPy installed, `np.convolve` and others add in another order.
        "blas": vars(loaded("numba.np.arraymath"))["_HAVE_BLAS"],
    }
