"""cuda.core's cache in kcache: `program.compile("cubin", cache=ProgramCache())`."""

import sys
from glob import glob
from pathlib import Path
from typing import Any

from cuda.core import ObjectCode
from cuda.core.utils import ProgramCacheResource

from kernel_cache import KernelCache, KernelKey, RuntimeCache

_LABEL = "cuda_core"


class ProgramCache(ProgramCacheResource):  # type: ignore[misc]
    """Maps cuda.core's keys to binaries. `len` and `clear` cover its own entries in the directory, and no others."""

    def __init__(self, cache: KernelCache | None = None) -> None:
        self._programs = RuntimeCache(_LABEL, cache)
        self.cache = self._programs.cache

    def __getitem__(self, key: bytes | str) -> bytes:
        # `Program.compile` is native code, so the nearest frame to watch is its caller's.
        frame = sys._getframe(1)  # noqa: SLF001 (documented, despite its name)
        while frame.f_back and frame.f_globals.get("__name__", "").startswith("cuda.core"):
            frame = frame.f_back
        pack = self._programs.get(_key(key), building_in=frame, is_one_call=True)
        if pack is None:
            raise KeyError(key)
        return pack.binary

    def __setitem__(self, key: bytes | str, value: Any) -> None:
        if isinstance(value, ObjectCode):
            value = Path(value.code).read_bytes() if isinstance(value.code, str) else value.code
        elif not isinstance(value, (bytes, bytearray, memoryview)):
            raise TypeError(f"a value is bytes or an ObjectCode, not {type(value).__name__}")
        self._programs.put(_key(key), self._programs.pack(_LABEL, bytes(value), processor="cuda"))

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
        files = glob(f"{_LABEL}_{'[0-9a-f]' * 32}.json", root_dir=self.cache.path) if self.cache.path else []
        return [file.removesuffix(".json") for file in files]


def _key(key: object) -> KernelKey:
    if not isinstance(key, (bytes, bytearray, str)):
        raise TypeError(f"a key is bytes or text, not {type(key).__name__}")
    return KernelKey(_LABEL, {"key": key.encode() if isinstance(key, str) else bytes(key)}, runtime=_LABEL)
