"""The hashes that torch makes of its own code and of Triton's at each start, with the same values and less work."""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from functools import partial
from importlib.machinery import BYTECODE_SUFFIXES, EXTENSION_SUFFIXES, SOURCE_SUFFIXES
from typing import Any

from kernel_cache import RuntimeCache
from kernel_cache.integrations.torch_cpp import HOOK

# Of several files for one module, Python imports the one whose suffix comes first here.
_MODULE_SUFFIXES = (*EXTENSION_SUFFIXES, *SOURCE_SUFFIXES, *BYTECODE_SUFFIXES)


class _System(threading.local):
    """What this thread is asking torch about the system."""

    drops_tritons_hash = False  # torch is describing a system that has no GPU


_cache = RuntimeCache("torch")
_system = _System()


def hook_own_hashes(codecache: Any) -> None:
    HOOK.replace(codecache, "torch_key", "", partial(_hash_of_torch, {}))
    HOOK.replace(codecache, "build_code_hash", "roots prefix hasher", _hash_modules)
    HOOK.replace(codecache.CacheBase, "get_system", "", _describe_system)


def hook_triton_imports(module: Any) -> None:
    HOOK.replace(module, "triton_key", None, _hash_of_triton)


def modules_in(folder: str, prefix: str) -> Iterator[tuple[str, str]]:
    """Yield the name and the file of each module in the folder and in its packages, in the order of their names."""
    names = set(os.listdir(folder))
    for module in sorted({name.partition(".")[0] for name in names} - {"", "__init__", "__pycache__"}):
        path = os.path.join(folder, module)
        if module in names and os.path.isdir(path) and (suffix := _suffix_of("__init__", set(os.listdir(path)))):
            yield prefix + module, os.path.join(path, f"__init__{suffix}")
            yield from modules_in(path, f"{prefix}{module}.")
        elif suffix := _suffix_of(module, names):
            yield prefix + module, path + suffix


def _suffix_of(module: str, file_names: set[str]) -> str | None:
    for suffix in _MODULE_SUFFIXES:
        if module + suffix in file_names:
            return suffix
    return None


def _hash_modules(_original: Any, roots: list[str], prefix: str, hasher: Any) -> None:
    """torch asks the import system about each of its 2,000 modules, which takes longer than to hash them."""
    (root,) = roots
    for name, path in modules_in(root, prefix):
        with open(path, "rb", buffering=0) as file:
            hasher.update(name.encode())
            hasher.update(file.read())


def _hash_of_torch(known: dict[str, str], original: Callable[[], bytes]) -> bytes:
    if not known:
        folder = os.path.dirname(str(sys.modules["torch"].__file__))
        known["hash"] = _cache.remembered("torch_key", folder, lambda: original().hex())
    return bytes.fromhex(known["hash"])


def _describe_system(original: Callable[[], Any]) -> Any:
    """torch hashes Triton's 500 MB for this, and then drops the hash if there is no GPU."""
    _system.drops_tritons_hash = not sys.modules["torch"].accelerator.is_available()
    try:
        return original()
    finally:
        _system.drops_tritons_hash = False


def _hash_of_triton(original: Callable[[], str]) -> str:
    return "" if _system.drops_tritons_hash else original()
