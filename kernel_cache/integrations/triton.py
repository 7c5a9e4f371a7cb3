"""Triton's cache in kcache: `TRITON_CACHE_MANAGER=kernel_cache.integrations.triton:CacheManager`.

Triton makes a manager for each compile. It calls `get_group`, and on a miss `put` for each stage and then
`put_group`. Its autotuner and its launcher builds call only `get_file` and `put`.
"""

import json
import os
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from triton import knobs
from triton.runtime import cache as stock

from kernel_cache.errors import ArgumentError, KernelCacheError
from kernel_cache.integrations.shared import default_cache, find_here, label_for
from kernel_cache.pack.files import DISK, MAX_BINARY_BYTES, read_file
from kernel_cache.pack.names import is_file_name, is_suffix
from kernel_cache.pack.pack import KernelPack
from kernel_cache.store.key import KernelKey
from kernel_cache.store.loans import loans, paths_in_place

if TYPE_CHECKING:
    from kernel_cache.store.claims import Claim

_BINARY_SUFFIXES = (".cubin", ".hsaco", ".zebin", ".spv", ".so")
_PROCESSORS = {"cuda": "cuda", "hip": "rocm", "cpu": "cpu"}


class CacheManager(stock.CacheManager):  # type: ignore[misc]
    def __new__(cls, key: str, override: bool = False, dump: bool = False) -> Any:
        # Those two are folders for people to read and edit, and no cache.
        return stock.FileCacheManager(key, override, dump) if override or dump else super().__new__(cls)

    def __init__(self, key: str, override: bool = False, dump: bool = False) -> None:
        self.key = key
        self._cache = default_cache()
        self._written: dict[str, str] = {}
        self._is_compiling = False
        self._started = time.monotonic()
        self._claim: Claim | None = None

    def get_group(self, filename: str) -> dict[str, str] | None:
        key = self._key(filename, "group")
        self._is_compiling = True
        if knobs.compilation.always_compile:
            self._cache._arrivals.require_compiling(key.name)
            return None
        pack = find_here(self._cache, key)
        if pack is None:
            from kernel_cache.store.claims import Claim

            self._claim = Claim(self._cache, key, sys._getframe(1))
            if (pack := self._claim.pack) is None:
                return None
            self._claim = None
        return self._lend(pack)

    def put_group(self, filename: str, group: Mapping[str, str]) -> None:
        claim, self._claim = self._claim, None
        try:
            pack = self._pack(filename, group)
            # The key does not hold the text of an override, so its result would be a wrong hit for everybody else.
            if pack is None or knobs.compilation.override or _described(pack.files.get(filename)).get("ir_override"):
                self._cache._arrivals.count_build(time.monotonic() - self._started)
            elif claim is not None:
                claim.store(pack)
            else:
                self._replace(self._key(filename, "group"), pack)
        finally:
            if claim is not None:
                claim.release()

    def get_file(self, filename: str) -> str | None:
        if filename in self._written:
            return self._written[filename]
        pack = self._cache.search(self._key(filename, "file"))
        return None if pack is None else self._lend(pack)[filename]

    def has_file(self, filename: str) -> bool:
        return self.get_file(filename) is not None

    def put(self, data: object, filename: str, binary: bool = True) -> str:
        if not is_file_name(filename):
            raise ArgumentError(f"{filename!r} is not a plain file name")
        self._written |= loans(self._cache.path).write(
            {filename: data if isinstance(data, bytes) else str(data).encode()}
        )
        if not self._is_compiling and (pack := self._pack(filename, {filename: self._written[filename]})):
            self._replace(self._key(filename, "file"), pack)
        return self._written[filename]

    def __del__(self) -> None:
        if claim := vars(self).get("_claim"):
            claim.abandon()

    def _replace(self, key: KernelKey, pack: KernelPack) -> None:
        self._cache._arrivals.store_built(key, pack, time.monotonic() - self._started, replace=True)
        self._cache._arrivals.settle(key.name)

    def _key(self, filename: str, kind: str) -> KernelKey:
        fields = {"triton": self.key, kind: filename}
        if filename.endswith(".so"):
            from kernel_cache.compiler.host import host_target

            fields["host"] = host_target()  # Triton's own key leaves the C library out
        return KernelKey(label_for(filename.removesuffix(".json").partition(".cpython")[0]), fields)

    def _lend(self, pack: KernelPack) -> dict[str, str]:
        binary_name = pack._document["triton_binary"]
        try:
            return loans(self._cache.path).lend(pack, binary_name)
        except OSError as error:
            if pack._beside is not DISK or pack.path is None:
                raise
            self._cache._reporter.trouble(error, "giving Triton the cache's own files")
            return paths_in_place(pack, binary_name)

    def _pack(self, filename: str, group: Mapping[str, str]) -> KernelPack | None:
        try:
            return _pack_of(filename, {name: read_file(path, MAX_BINARY_BYTES) for name, path in group.items()})
        except (OSError, KernelCacheError) as error:
            self._cache._reporter.trouble(error, "the kernel is not cached")
            return None


def _described(text: bytes | None) -> dict[str, Any]:
    """Triton's own JSON about a kernel."""
    with suppress(ValueError):
        if isinstance(described := json.loads(text or b""), dict):
            return described
    return {}


def _pack_of(filename: str, files: dict[str, bytes]) -> KernelPack | None:
    if not files:
        return None
    name, backend, archs = filename, "", []
    with suppress(LookupError, TypeError):
        described = _described(files.get(filename))
        name, backend, arch = str(described["name"]), str(described["target"]["backend"]), described["target"]["arch"]
        archs = [f"sm_{arch}" if backend == "cuda" else str(arch)]
    binary_name = max(files, key=lambda each: (each.endswith(_BINARY_SUFFIXES), len(files[each])))
    suffix = os.path.splitext(binary_name)[1]
    binary, metadata = files.pop(binary_name), {"kernelName": name, "triton_binary": binary_name}
    pack = KernelPack.create(
        label_for(name),
        binary,
        suffix if is_suffix(suffix) else ".bin",
        metadata,
        files,
        processor=_PROCESSORS.get(backend),
    )
    return pack._sealed(pack.name, None, needs={"gpu_archs": archs}) if archs else pack
