"""The hashes that torch makes of its own code and of Triton's at each start, with less work."""

import os
import sys
from collections.abc import Iterator
from importlib.machinery import BYTECODE_SUFFIXES, EXTENSION_SUFFIXES, SOURCE_SUFFIXES
from typing import Any

from kernel_cache import RuntimeCache, RuntimeHook, Scope

from .additions import FOREIGN

# Of several files for one module, Python imports the one whose suffix comes first here.
_MODULE_SUFFIXES = (*EXTENSION_SUFFIXES, *SOURCE_SUFFIXES, *BYTECODE_SUFFIXES)
_CODECACHE = "torch._inductor.codecache"
HOOK = RuntimeHook("torch", feature="hashes", builds_in=())

_cache = RuntimeCache("torch")
# Whether the system that torch is describing has no GPU.
_lacks_gpu: Scope[bool] = Scope()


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


@HOOK.around(f"{_CODECACHE}:build_code_hash", knows="")
def _hash_modules(_original: Any, roots: list[str], prefix: str, hasher: Any) -> None:
    """torch asks the import system about each of its 2,000 modules, which takes longer than to hash them."""
    (root,) = roots
    for name, path in modules_in(root, prefix):
        with open(path, "rb", buffering=0) as file:
            hasher.update(name.encode())
            hasher.update(file.read())


@HOOK.around(f"{_CODECACHE}:torch_key", knows="")
def _hash_of_torch(original: Any) -> bytes:
    if not FOREIGN.is_own_function(original.function):  # only torch's own follows from its files
        return bytes(original())
    torch = sys.modules["torch"]
    # The hash holds the version that this process has imported, which need not be the one in the files.
    name, folder = f"torch_key {torch.__version__}", os.path.dirname(str(torch.__file__))
    return bytes.fromhex(_cache.remembered(name, folder, lambda: original().hex(), once=True))


@HOOK.around(f"{_CODECACHE}:CacheBase.get_system")
def _describe_system(original: Any) -> Any:
    """torch hashes Triton's 500 MB for this even if there is no GPU. A graph that uses Triton has it in our key."""
    with _lacks_gpu.enter(not sys.modules["torch"].accelerator.is_available()):
        return original()


@HOOK.around("torch._inductor.runtime.triton_compat:triton_key")
def _hash_of_triton(original: Any) -> str:
    # A torch that nobody has tested may have another use for the hash.
    if _lacks_gpu.get() and not HOOK.is_newer_than_tested:
        return ""
    return str(original())
