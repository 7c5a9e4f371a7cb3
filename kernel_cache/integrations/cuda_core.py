"""cuda.core's cache in kcache: `program.compile("cubin", cache=ProgramCache())`.

`Program.compile` gives a cache only a hash, which leaves out the headers and the compiler's exact build. So the
function that makes the hash is wrapped, to see the source and the options. A program's own key is taken as it is.

A program's own `get` is only a question, so `no_compile` does not refuse it, and its own store counts as a build. `len`
and `clear` cover this cache's entries in the directory.
"""

import dataclasses
import functools
import os
import tempfile
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from glob import glob
from pathlib import Path
from types import FrameType
from typing import Any

from cuda.core import ObjectCode
from cuda.core.utils import ProgramCacheResource, _program_cache
from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

from kernel_cache import KernelCache, KernelKey, RuntimeCache, RuntimeHook, UncacheableError, included_files

_LABEL = "cuda_core"
_HOOK = RuntimeHook("cuda.core")
_COMPILERS = {"c++": "nvrtc", "ptx": "nvJitLink", "nvvm": "nvvm"}
_HASH_BYTES = 32


@dataclasses.dataclass
class _Compile:
    """A call of `Program.compile` with a cache."""

    hash: bytes
    given: Mapping[str, Any]  # what the hash was made of
    missed: KernelKey | None = None
    end_unkept: Callable[[], None] | None = None


_latest = threading.local()  # each thread's last `compile`, and its `hash`


def _remember_compile(original: Any, **given: Any) -> Any:
    made = original(**given)
    is_programs_own = given.get("extra_digest") is not None
    _latest.hash = made
    _latest.compile = None if is_programs_own else _Compile(made, given)
    return made


def _watch_compiles(module: Any) -> None:
    # `Program.compile` takes the function from here at each call. A program takes it from `cuda.core.utils`.
    _HOOK.replace(module, "make_program_cache_key", None, _remember_compile)


_HOOK.install(_watch_compiles, _program_cache)


class ProgramCache(ProgramCacheResource):  # type: ignore[misc]
    """Maps cuda.core's keys to binaries. `len` and `clear` cover its own entries in the directory, and no others."""

    def __init__(self, cache: KernelCache | None = None) -> None:
        self._programs = RuntimeCache(_LABEL, cache)
        self.cache = self._programs.cache

    def __getitem__(self, key: bytes | str) -> bytes:
        call = _compile_of(key)
        try:
            ours = self._key(key)
        except UncacheableError as reason:
            build = self._programs.uncacheable(_LABEL, str(reason))
            if call is not None:
                call.end_unkept = build.end
            raise KeyError(key) from None
        # The program's own `get` is a mere question. `Program.compile` is native, so its caller's frame is watched.
        is_compile = key is getattr(_latest, "hash", None)
        building_in = _HOOK.caller(_is_the_programs) if is_compile else None
        pack = self._programs.get(ours, building_in=building_in, is_one_call=True)
        if pack is None:
            if call is not None:
                call.missed = ours
            raise KeyError(key)
        return pack.binary

    def __setitem__(self, key: bytes | str, value: Any) -> None:
        if isinstance(value, ObjectCode):
            value = Path(value.code).read_bytes() if isinstance(value.code, str) else value.code
        elif not isinstance(value, (bytes, bytearray, memoryview)):
            raise TypeError(f"a value is bytes or an ObjectCode, not {type(value).__name__}")
        call = _compile_of(key)
        if call is not None and call.end_unkept is not None:
            call.end_unkept()
        missed = call.missed if call else None
        with suppress(UncacheableError):
            ours = self._key(key)
            # For a compile, they differ if a header changed meanwhile.
            if call is None or ours == missed:
                # What the program stores by itself, it has compiled, so that counts as a build too.
                self._programs.put(ours, self._programs.pack(_LABEL, bytes(value), processor="cuda"), seconds=0)
                return
        if missed is not None:
            self._programs.skip(missed)

    def __delitem__(self, key: bytes | str) -> None:
        try:
            ours = self._key(key)
        except UncacheableError:
            raise KeyError(key) from None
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

    def _key(self, key: object) -> KernelKey:
        if not isinstance(key, (bytes, bytearray, str)):
            raise TypeError(f"a key is bytes or text, not {type(key).__name__}")
        fields: dict[str, Any] = {"key": key.encode() if isinstance(key, str) else bytes(key)}
        if call := _compile_of(key):
            compiler = _COMPILERS.get(call.given["code_type"])
            if compiler is None:
                raise UncacheableError(f"kcache does not know what a program in {call.given['code_type']} reads")
            fields |= {"files": _files(call.given), "compiler": self._hash_of_library(compiler)}
        elif _HOOK.why_off is not None and len(fields["key"]) == _HASH_BYTES:
            raise UncacheableError("kcache cannot see the programs of this cuda.core")
        return KernelKey(_LABEL, fields, runtime=_LABEL)

    def _hash_of_library(self, name: str) -> str | None:
        path = _path_of_library(name)
        return path and self._programs.hash_of(path)


def _is_the_programs(frame: FrameType) -> bool:
    return not frame.f_globals.get("__name__", "").startswith(("cuda.core", "kernel_cache."))


def _compile_of(key: object) -> _Compile | None:
    """Return the compile that has this key, if it is this thread's last."""
    call: _Compile | None = getattr(_latest, "compile", None)
    # The very object, since an equal key that the program made must mean the same entry in every process.
    return call if call is not None and call.hash is key else None


def _files(given: Mapping[str, Any]) -> dict[str, str]:
    options = given["options"]
    if given["code_type"] != "c++":
        # PTX and NVVM's IR include nothing, so only an option for ptxas can name a file.
        of_ptxas = options.ptxas_options or ()
        words = [of_ptxas] if isinstance(of_ptxas, str) else of_ptxas
        return included_files(b"", flags=[f"-Xptxas={word}" for word in words])
    flags = map(os.fsdecode, options.as_bytes("nvrtc", given["target_type"]))
    # NVRTC unpacks those headers from its own library, whose hash stands for them.
    checked = [flag for flag in flags if not flag.startswith("--use-bundled-headers=")]
    # For a debugger's sake, cuda.core may compile a copy of the source in the temporary folder.
    folders = [tempfile.gettempdir()] if options.debug or options.lineinfo else []
    return included_files(given["code"].encode(), folders, checked, beside=os.path.dirname(options.name or "") or ".")


@functools.cache
def _path_of_library(name: str) -> str | None:
    try:
        path: str | None = load_nvidia_dynamic_lib(name).abs_path
    except DynamicLibNotFoundError:  # the driver then links, and cuda.core's hash has its version
        return None
    return path
