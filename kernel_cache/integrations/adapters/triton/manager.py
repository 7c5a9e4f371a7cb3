"""CacheManager: Triton's cache, in kcache.

Triton makes a manager for each compile. It calls `get_group`, and on a miss `put` for each stage and then
`put_group`. Its autotuner and its launcher builds call only `get_file` and `put`.

Triton's hashes were made for one machine, and leave out much. The modules beside this one add the rest.

Processes do not wait for each other over launchers and tuning results, and `no_compile` does not forbid those, but they
count as builds.
"""

import json
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from triton._C.libtriton import get_cache_invalidating_env_vars
from triton.runtime import cache as stock

from kernel_cache import KernelCacheError, KernelKey, MissError, RuntimeCache, UncacheableError

from .autotune import TUNING_SUFFIX, tuning_fields
from .compile import Compile
from .inductor import INDUCTOR, InductorsFolder, for_inductor
from .modules import module_fields, why_module_is_not_shared
from .seen import HOOK, find_compile, take_compile
from .settings import is_set

_PROCESSORS = {"cuda": "cuda", "hip": "rocm", "cpu": "cpu"}

# By Triton's hash and the group's name, the key of this process's last compile.
_compiled: dict[tuple[str, str], KernelKey] = {}


class CacheManager(stock.CacheManager):  # type: ignore[misc]
    """Answers Triton's calls for one of its keys."""

    def __new__(cls, key: str, override: bool = False, dump: bool = False) -> Any:
        # Those two are folders for people to read and edit, and no cache.
        return stock.FileCacheManager(key, override, dump) if override or dump or HOOK.why_off else super().__new__(cls)

    def __init__(self, key: str, override: bool = False, dump: bool = False) -> None:
        self.key = key
        self._cache = RuntimeCache("triton")
        self._written: dict[str, str] = {}
        self._is_compiling = False
        self._compile: Compile | None = None
        self._group_key: KernelKey | None = None
        self._file_keys: dict[str, KernelKey] = {}
        # The name of a kernel that has no key, and why. It is counted once it is compiled, as a mere question is not.
        self._uncounted: tuple[str, str] | None = None
        self._end_unkept: Callable[[], None] = lambda: None
        self._for_inductor: InductorsFolder | None = None
        self._started = time.monotonic()

    @property
    def cache_dir(self) -> str:
        """The folder of this key's files, which triton-ascend reads."""
        return self._cache.path_of(self.key)

    def get_group(self, filename: str) -> dict[str, str] | None:
        self._is_compiling = True
        compiler = sys._getframe(1)  # noqa: SLF001 (documented, despite its name)
        if compiler.f_globals.get("__name__") != "triton.compiler.compiler":
            return self._answer_question(filename)
        try:
            self._compile = asked = self._what_is_compiled(filename)
            fields = {"group": filename} | asked.fields()
            if HOOK.is_newer_than_tested:
                fields["inputs"] = asked.own_inputs()
        except UncacheableError as reason:
            self._uncounted = (_label(filename), str(reason))
            return None
        self._group_key = _compiled[self.key, filename] = key = self._key(filename, fields, asked.details())
        is_forced = is_set("always_compile", "TRITON_ALWAYS_COMPILE")
        # A kernel that an earlier job unpacked may be the very one that `recache` is meant to replace.
        may_reuse = not is_forced and not self._cache.is_recaching()
        unpacked = None
        if may_reuse and self._for_inductor is not None and self._for_inductor.has_unpacked():
            unpacked = self._for_inductor.unpacked(filename, key, needs_seal=not asked.is_generated_by_inductor())
        pack = self._cache.get(key, building_in=None if unpacked else compiler, replace=is_forced)
        if pack is not None:
            self._show_to_inductor(filename, self._cache.files(pack), key)
            return self._cache.paths(pack, key.name)
        if unpacked is None:
            asked.hand_over_ir()
        return unpacked

    def put_group(self, filename: str, group: Mapping[str, str]) -> None:
        self._end_unkept()
        key = self._group_key
        files = self._read(key, group)
        if files is None:
            return
        if key is not None and not self._is_as_keyed(files.get(filename)):
            self._cache.skip(key)
            key = None
        self._show_to_inductor(filename, files, key)
        if key is not None:
            self._store(key, filename, files)

    def get_file(self, filename: str) -> str | None:
        if filename in self._written:
            return self._written[filename]
        try:
            key = self._file_key(filename)
        except UncacheableError:
            return None  # it is counted if it is made
        pack = self._cache.get(key)
        return None if pack is None else self._cache.paths(pack, self.key)[filename]

    def has_file(self, filename: str) -> bool:
        return self.get_file(filename) is not None

    def put(self, data: object, filename: str, binary: bool = True) -> str:
        if self._uncounted is not None:
            uncounted, self._uncounted = self._uncounted, None
            self._end_unkept = partial(self._cache.uncacheable(*uncounted).end, self._started)
        files = {filename: data if isinstance(data, bytes) else str(data).encode()}
        if self._is_compiling:
            # Two kernels with one hash of Triton's must not write over each other's files.
            folder = self._group_key.name if self._group_key else f"{self.key} {self._started}"
            self._written |= self._cache.write(files, folder)
        else:
            self._written |= self._cache.write(files, self.key)
            self._store_file(filename, files)
        return self._written[filename]

    def _answer_question(self, filename: str) -> dict[str, str] | None:
        """A hash alone is no key, so the answer is as on a machine that began with an empty cache."""
        self._uncounted = (_label(filename), "kcache cannot see its source, as it is not `triton.compile` that asks")
        key = _compiled.get((self.key, filename))
        pack = key and self._cache.get(key)
        return self._cache.paths(pack, key.name) if key and pack else None

    def _what_is_compiled(self, filename: str) -> Compile:
        environment = get_cache_invalidating_env_vars()
        parts = take_compile()
        # The compile that has imported kcache was not seen to begin, and so may be Inductor's.
        if for_inductor.get() or (parts is None and INDUCTOR in sys.modules):
            with suppress(OSError):
                self._for_inductor = InductorsFolder(stock.FileCacheManager(self.key))
        source, backend, options = parts or find_compile(self.key, filename, environment)
        return Compile(source, backend, options, environment)

    def _key(self, filename: str, fields: Mapping[str, Any], details: Mapping[str, Any] | None = None) -> KernelKey:
        return self._cache.key(_label(filename), {"triton": self.key, **fields}, details)

    def _file_key(self, filename: str) -> KernelKey:
        if filename not in self._file_keys:
            fields: dict[str, Any] = {"file": filename}
            if filename.endswith(".so"):
                fields |= module_fields()
            elif filename.endswith(TUNING_SUFFIX):
                fields |= tuning_fields(filename)
            self._file_keys[filename] = self._key(filename, fields)
        return self._file_keys[filename]

    def _store_file(self, filename: str, files: Mapping[str, bytes]) -> None:
        try:
            if filename.endswith(".so") and (reason := why_module_is_not_shared()):
                raise UncacheableError(reason)
            key = self._file_key(filename)
        except UncacheableError as error:
            with suppress(MissError):  # `no_compile` does not forbid such files, and this one is made already
                self._cache.uncacheable(_label(filename), str(error)).end(self._started)
        else:
            self._store(key, filename, files)

    def _read(self, key: KernelKey | None, paths: Mapping[str, str]) -> dict[str, bytes] | None:
        try:
            return {name: Path(path).read_bytes() for name, path in paths.items()}
        except OSError as error:
            self._give_up(key, error)
            return None

    def _is_as_keyed(self, metadata: bytes | None) -> bool:
        # The key does not hold the text of an override, so its result would be a wrong hit for everybody else.
        if is_set("override", "TRITON_KERNEL_OVERRIDE") or _described(metadata).get("ir_override"):
            return False
        return self._compile is not None and not self._compile.has_changed()

    def _store(self, key: KernelKey, filename: str, files: Mapping[str, bytes]) -> None:
        try:
            name, processor, archs = _name_and_target(_described(files.get(filename)), filename)
            pack = self._cache.pack(name, files, processor=processor, needs={"gpu_archs": archs})
        except KernelCacheError as error:
            self._give_up(key, error)
            return
        self._cache.put(key, pack, seconds=time.monotonic() - self._started)

    def _give_up(self, key: KernelKey | None, error: Exception) -> None:
        if key is not None:
            self._cache.skip(key)
        self._cache.report(error, "the kernel is not cached")

    def _show_to_inductor(self, filename: str, files: Mapping[str, bytes], key: KernelKey | None) -> None:
        if self._for_inductor is not None:
            self._for_inductor.show(filename, files, key)


def _label(filename: str) -> str:
    return filename.removesuffix(".json").partition(".cpython")[0]


def _described(text: bytes | None) -> dict[str, Any]:
    """Parse Triton's own JSON about a kernel."""
    with suppress(ValueError):
        if isinstance(described := json.loads(text or b""), dict):
            return described
    return {}


def _name_and_target(described: dict[str, Any], filename: str) -> tuple[str, str | None, list[str]]:
    with suppress(LookupError, TypeError):
        name, backend, arch = str(described["name"]), str(described["target"]["backend"]), described["target"]["arch"]
        return name, _PROCESSORS.get(backend), [f"sm_{arch}" if backend == "cuda" else str(arch)]
    return filename, None, []
