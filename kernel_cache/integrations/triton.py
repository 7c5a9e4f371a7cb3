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
from pathlib import Path
from types import FrameType
from typing import Any

import triton
from triton.runtime import cache as stock

from kernel_cache import KernelCacheError, KernelKey, RuntimeCache, RuntimeHook, host_target

_PROCESSORS = {"cuda": "cuda", "hip": "rocm", "cpu": "cpu"}
# The torch adapter puts this empty file beside each kernel that Inductor unpacks from a graph.
_UNPACKED_MARK = "kcache-unpacked"


class CacheManager(stock.CacheManager):  # type: ignore[misc]
    """Answers Triton's calls for one of its keys."""

    def __new__(cls, key: str, override: bool = False, dump: bool = False) -> Any:
        # Those two are folders for people to read and edit, and no cache.
        return stock.FileCacheManager(key, override, dump) if override or dump else super().__new__(cls)

    def __init__(self, key: str, override: bool = False, dump: bool = False) -> None:
        self.key = key
        self._cache = RuntimeCache("triton")
        self._written: dict[str, str] = {}
        self._is_compiling = False
        self._group_key: KernelKey | None = None
        self._for_inductor: Any = None
        self._started = time.monotonic()

    @property
    def cache_dir(self) -> str:
        """The folder of this key's files, which triton-ascend reads."""
        return self._cache.path_of(self.key)

    def get_group(self, filename: str) -> dict[str, str] | None:
        self._is_compiling = True
        compiler = sys._getframe(1)  # noqa: SLF001 (documented, despite its name)
        self._group_key = key = self._key(filename, "group", _details(compiler))
        is_forced = _setting("always_compile", "TRITON_ALWAYS_COMPILE")
        self._for_inductor = _manager_for_inductor(self.key)
        unpacked = None if is_forced else self._unpacked_from_a_graph(filename)
        pack = self._cache.get(key, building_in=None if unpacked else compiler, replace=is_forced)
        if pack is None:
            return unpacked
        self._show_to_inductor(filename, self._cache.files(pack))
        return self._cache.paths(pack, self.key)

    def put_group(self, filename: str, group: Mapping[str, str]) -> None:
        self._store(self._group_key or self._key(filename, "group"), filename, group)

    def get_file(self, filename: str) -> str | None:
        if filename in self._written:
            return self._written[filename]
        pack = self._cache.get(self._key(filename, "file"))
        return None if pack is None else self._cache.paths(pack, self.key)[filename]

    def has_file(self, filename: str) -> bool:
        return self.get_file(filename) is not None

    def put(self, data: object, filename: str, binary: bool = True) -> str:
        written = self._cache.write({filename: data if isinstance(data, bytes) else str(data).encode()}, self.key)
        self._written |= written
        if not self._is_compiling:
            self._store(self._key(filename, "file"), filename, written)
        return written[filename]

    def _key(self, filename: str, kind: str, details: Mapping[str, Any] | None = None) -> KernelKey:
        fields = {"triton": self.key, kind: filename}
        if filename.endswith(".so"):
            fields["host"] = host_target()  # Triton's own key leaves the C library out
        return self._cache.key(filename.removesuffix(".json").partition(".cpython")[0], fields, details)

    def _store(self, key: KernelKey, filename: str, paths: Mapping[str, str]) -> None:
        try:
            files = {name: Path(path).read_bytes() for name, path in paths.items()}
            described = _described(files.get(filename))
            name, processor, archs = _name_and_target(described, filename)
            pack = self._cache.pack(name, files, processor=processor, needs={"gpu_archs": archs})
        except (OSError, KernelCacheError) as error:
            self._cache.skip(key)
            self._cache.report(error, "the kernel is not cached")
            return
        self._show_to_inductor(filename, files)
        # The key does not hold the text of an override, so its result would be a wrong hit for everybody else.
        if self._is_compiling and (_setting("override", "TRITON_KERNEL_OVERRIDE") or described.get("ir_override")):
            self._cache.skip(key)
        else:
            self._cache.put(key, pack, seconds=time.monotonic() - self._started)

    def _unpacked_from_a_graph(self, filename: str) -> dict[str, str] | None:
        """Return the paths of a kernel that came with a graph, and so needs no compile.

        Any other kernel in Inductor's folder is passed over: it may be damaged, and no other node would get it.
        """
        if self._for_inductor is None or not self._for_inductor.has_file(_UNPACKED_MARK):
            return None
        return self._for_inductor.get_group(filename) or None

    def _show_to_inductor(self, filename: str, files: Mapping[str, bytes]) -> None:
        """Inductor's static launcher and its bundler go round the manager, and look in Triton's own folder."""
        if self._for_inductor is not None:
            with suppress(OSError):
                paths = {name: self._for_inductor.put(data, name) for name, data in files.items()}
                self._for_inductor.put_group(filename, paths)


def _manager_for_inductor(key: str) -> Any:
    if "torch._inductor" in sys.modules:
        frame = RuntimeHook.caller(lambda frame: "/torch/_inductor/" in frame.f_code.co_filename)
        with suppress(OSError):
            return frame and stock.FileCacheManager(key)
    return None


def _setting(knob: str, variable: str) -> bool:
    """Before 3.4, Triton had no `knobs` and read its variables directly."""
    knobs = getattr(triton, "knobs", None)
    return bool(getattr(knobs.compilation, knob)) if knobs else os.environ.get(variable) == "1"


def _details(compiler: FrameType) -> dict[str, Any] | None:
    """Say what Triton's hash stands for, so that `explain` can name the part that differs."""
    if compiler.f_code.co_name != "compile":
        return None
    with suppress(LookupError, AttributeError, TypeError):
        source, options, target = (compiler.f_locals[name] for name in ("src", "options", "target"))
        names = source.fn.arg_names
        constants = {
            names[at[0]] if isinstance(at, tuple) and len(at) == 1 else at: value
            for at, value in source.constants.items()
        }
        return {
            "version": triton.__version__,
            "architecture": f"{target.backend} {target.arch}",
            "source": source.fn.cache_key,
            "signature": _as_text(source.signature),
            "constants": _as_text(constants),
            "alignment": str(source.attrs) if isinstance(source.attrs, dict) else None,
            # The architecture is above, and the libraries are paths of this host.
            "options": _as_text(
                {name: value for name, value in vars(options).items() if name not in ("arch", "extern_libs")}
            ),
        }
    return None


def _as_text(values: Mapping[Any, Any]) -> dict[str, str]:
    return {str(name): str(getattr(value, "cache_key", value)) for name, value in values.items()}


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
