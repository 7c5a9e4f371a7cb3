"""Which build of XLA and of its tools is installed. JAX's own key has only version numbers."""

import base64
import csv
import hashlib
import os
import sys
from contextlib import suppress
from functools import cache, partial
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
    hashes = []
    for package in packages:
        for folder in map(Path, getattr(sys.modules[package], "__path__", ())):
            libraries = sorted(folder.rglob("*.so"))
            hashes += _hashes_of(folder.parents[package.count(".")], libraries)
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
            build[tool] = _remembered_hash(path)
    return build


def hash_file(path: Path) -> str:
    """Return a file's sha256, spelt as in a wheel's RECORD."""
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").digest()
    return "sha256=" + base64.urlsafe_b64encode(digest).decode().rstrip("=")


def _is_plugin(module: str) -> bool:
    """Whether it is the top package of a plugin."""
    return module.startswith(_PLUGINS) and "." not in module.removeprefix("jax_plugins.")


def _hashes_of(site: Path, libraries: list[Path]) -> list[str]:
    """The libraries are hundreds of megabytes, so the installer's hash serves for a file that is as it left it."""
    installed = {}
    for record in (*site.glob("jax*.dist-info/RECORD"), *site.glob("libtpu*.dist-info/RECORD")):
        installed_at = record.stat().st_mtime
        for name, digest, size in filter(None, csv.reader(record.read_text().splitlines())):
            if name.endswith(".so") and digest.startswith("sha256="):
                installed[site / name] = (digest, size, installed_at)
    hashes = []
    for library in libraries:
        status = library.stat()
        digest, size, installed_at = installed.get(library, ("", "", 0.0))
        if size != str(status.st_size) or status.st_mtime > installed_at:
            digest = _remembered_hash(library)
        hashes.append(digest)
    return hashes


def _remembered_hash(path: Path) -> str:
    folder = os.path.dirname(os.path.realpath(path))
    return _cache.remembered(f"sha256 of {path.name}", folder, partial(hash_file, path))
