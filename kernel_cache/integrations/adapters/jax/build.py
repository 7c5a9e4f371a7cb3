"""Which build of XLA and of its tools is installed. JAX's own key has only version numbers."""

import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from kernel_cache import RuntimeCache

# A device's plugin holds a whole compiler of its own.
_PLUGINS = ("jax_plugins.", "jax_cuda", "jax_rocm", "libtpu")
_CUDA_LIBRARIES = ("cuda_runtime", "cudnn", "cublas")
_CUDA_TOOLS = ("bin/ptxas", "bin/nvlink", "nvvm/libdevice/libdevice.10.bc")

_cache = RuntimeCache("jax")


@cache
def compiler_build(platform: str) -> bytes:
    """Return the hashes of jaxlib's libraries, and for any platform but the CPU those of the plugins too."""
    packages = ["jaxlib"]
    if platform != "cpu":
        packages += sorted(name for name in list(sys.modules) if _is_plugin(name))
    hashes: list[str] = []
    for package in packages:
        for folder in map(Path, getattr(sys.modules[package], "__path__", ())):
            hashes += map(_cache.hash_of, sorted(folder.rglob("*.so")))
    return " ".join(hashes).encode()


@cache
def cuda_build(toolkit: str) -> dict[str, Any]:
    """Return the versions of the libraries whose algorithms XLA picks, and the hashes of the tools that it runs."""
    versions = sys.modules["jax._src.lib"].cuda_versions
    build: dict[str, Any] = {}
    for library in _CUDA_LIBRARIES:
        with suppress(AttributeError, RuntimeError):  # this is no CUDA host, or it lacks the library
            build[library] = getattr(versions, f"{library}_get_version")()
    for tool in _CUDA_TOOLS:
        path = Path(toolkit, tool)
        if toolkit and path.is_file():
            build[tool] = _cache.hash_of(path)
    return build


def _is_plugin(module: str) -> bool:
    """Whether it is the top package of a plugin."""
    return module.startswith(_PLUGINS) and "." not in module.removeprefix("jax_plugins.")
