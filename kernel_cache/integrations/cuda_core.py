"""cuda.core's cache in kcache: `program.compile("cubin", cache=ProgramCache())`."""

import sys
import threading
from pathlib import Path
from typing import Any

from cuda.core import ObjectCode
from cuda.core.utils import ProgramCacheResource

from kernel_cache.errors import LoadError
from kernel_cache.integrations.shared import default_cache, find_here
from kernel_cache.pack.pack import KernelPack
from kernel_cache.pack.symbols import functions_of
from kernel_cache.runtime.cuda_binary import identify_binary
from kernel_cache.store.cache import KernelCache
from kernel_cache.store.claims import Claim
from kernel_cache.store.key import KernelKey, label_of
from kernel_cache.store.tree import Tree

_LABEL = "cuda_core"


class ProgramCache(ProgramCacheResource):  # type: ignore[misc]
    """`len` and `clear` cover its own entries in the cache's directory, and no others."""

    def __init__(self, cache: KernelCache | None = None) -> None:
        self.cache = cache or default_cache()
        self._local = threading.local()

    def __getitem__(self, key: bytes | str) -> bytes:
        ours = _key(key)
        pack = find_here(self.cache, ours)
        if pack is None:
            # `Program.compile` is native code, so the nearest frame to watch is its caller's.
            frame = sys._getframe(1)
            while frame.f_back and frame.f_globals.get("__name__", "").startswith("cuda.core"):
                frame = frame.f_back
            self._local.claim = claim = Claim(self.cache, ours, frame, is_one_call=True)
            if (pack := claim.pack) is None:
                raise KeyError(key)
        return pack.binary

    def __setitem__(self, key: bytes | str, value: Any) -> None:
        ours, pack = _key(key), _pack_of(value)
        claim = vars(self._local).pop("claim", None)
        if claim is not None and claim.key == ours and claim.pack is None:
            claim.store(pack)
        else:
            self.cache.insert(ours, pack, replace=True)

    def __delitem__(self, key: bytes | str) -> None:
        ours = _key(key)
        pack = self.cache.search(ours)
        if pack is None:
            raise KeyError(key)
        self.cache.invalidate(ours, pack)

    def __len__(self) -> int:
        return len(self._names())

    def __bool__(self) -> bool:
        return True

    def clear(self) -> None:
        for name in self._names():
            self.cache.remove(name)

    def close(self) -> None:
        self.cache.flush()

    def _names(self) -> list[str]:
        names = Tree(self.cache.path).listing().names if self.cache.path else []
        return [name for name in names if name != _LABEL and label_of(name) == _LABEL]


def _key(key: object) -> KernelKey:
    if not isinstance(key, (bytes, bytearray, str)):
        raise TypeError(f"a key is bytes or text, not {type(key).__name__}")
    return KernelKey(_LABEL, {"key": key.encode() if isinstance(key, str) else bytes(key)})


def _pack_of(value: Any) -> KernelPack:
    if isinstance(value, ObjectCode):
        value = Path(value.code).read_bytes() if isinstance(value.code, str) else value.code
    elif not isinstance(value, (bytes, bytearray, memoryview)):
        raise TypeError(f"a value is bytes or an ObjectCode, not {type(value).__name__}")
    binary = bytes(value)
    try:
        suffix, archs = identify_binary(binary)
    except LoadError:  # such as LTO-IR
        suffix, archs = ".bin", ()
    metadata = {"kernelName": min(functions_of(binary, suffix) or [_LABEL])}
    pack = KernelPack.create(_LABEL, binary, suffix, metadata, processor="cuda")
    return pack._sealed(_LABEL, None, needs={"gpu_archs": list(archs)}) if archs else pack
