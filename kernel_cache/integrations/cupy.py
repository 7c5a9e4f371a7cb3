"""CuPy: the kernels that it would keep on disk. A cache back end that the program has chosen is left alone."""

import re
import threading
from typing import Any

from kernel_cache import KernelKey, RuntimeCache, RuntimeHook, UncacheableError, included_files

HOOK = RuntimeHook("cupy", oldest="14.2", newest="14.2")
# CuPy's own key stands for its headers and for the toolkit's.
_INSTALLED = r"/cupy/_core/include|-packages/nvidia/|/cuda[-\d.]*/|/targets/|^/usr/include"

_cache = RuntimeCache("cupy")
_asked: dict[tuple[int, str], KernelKey] = {}  # by thread and by CuPy's name, from a miss until its `save`


def hook_disk_cache(module: Any) -> None:
    HOOK.replace(module.DiskKernelCacheBackend, "load", "self name", _load)
    HOOK.replace(module.DiskKernelCacheBackend, "save", "self name cubin source", _save)


def _load(_original: Any, _self: Any, name: str) -> bytes | None:
    compiler = HOOK.caller(lambda frame: frame.f_code.co_name.startswith("_compile_with_cache"))
    if compiler is None:
        raise LookupError("its cache is read from an unknown place")
    source, options = compiler.f_locals["source"], compiler.f_locals["options"]
    found = re.search(r"__global__\s+void\s+(\w+)", source)
    label = found[1] if found else "cupy"
    # CuPy's key leaves out the program's own headers.
    own_files = [
        option
        for option in options
        if option.startswith(("-I", "--include-path")) and not re.search(_INSTALLED, option)
    ]
    own_files += [option for option in options if option.startswith(("-include", "--pre-include"))]  # to be refused
    try:
        headers = included_files(source.encode(), flags=own_files) if own_files or '#include "' in source else None
    except UncacheableError as reason:
        _cache.uncacheable(label, str(reason))
        return None
    key = _cache.key(label, {"cupy": name, "headers": headers})
    if pack := _cache.get(key, building_in=compiler):
        return pack.binary
    _asked[threading.get_ident(), name] = key
    return None


def _save(_original: Any, _self: Any, name: str, cubin: bytes, _source: str) -> None:
    if key := _asked.pop((threading.get_ident(), name), None):
        _cache.put(key, _cache.pack(key.label, cubin, processor="cuda"))
