"""tinygrad: the kernels of its clang, LLVM, NVRTC and nvJitLink compilers.

Its own key is the source and a name such as `compile_clang_obj_x86_64_native`. That leaves out which processor is
meant, the compiler, the headers, and tinygrad's own version, which decides the flags.
"""

import functools
import re
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import orjson  # noqa: F401 (BEAM raises a timeout from a signal, which crashes Python if it lands in this import)

from kernel_cache import ForeignCode, RuntimeCache, RuntimeHook, UncacheableError, describe_cpu, included_files
from kernel_cache.integrations.kit.compile_once import compile_once
from kernel_cache.integrations.kit.host_compilers import SYSTEM_HEADERS, describe_cc, folders_of_variables

_COMPILE = "tinygrad.device:Compiler.compile_cached"
HOOK = RuntimeHook("tinygrad", feature="kernels", builds_in=[_COMPILE])
# These only spell their source in another way.
_COMPILE_NOTHING = ("Compiler", "PTXCompiler", "PythonCompiler", "X86Compiler")

_cache = RuntimeCache("tinygrad")
_foreign = ForeignCode(["tinygrad"])


@HOOK.around(_COMPILE, knows="")
def _compile(original: Any, self: Any, src: str) -> bytes:
    is_own = not _foreign.is_foreign(self.compile.__func__) and not _foreign.is_foreign(self)
    kind = type(self).__name__ if is_own else "the program's own compiler"
    if kind in _COMPILE_NOTHING:
        return bytes(original())
    if kind not in _COMPILERS:
        HOOK.note_unseen(f"kcache does not know {kind}")
        return bytes(original())
    # Its database may hold a binary for another processor, so a stand-in that has no table there does the compile.
    without_table = SimpleNamespace(cachekey=None, compile=self.compile)
    return compile_once(
        _cache,
        _name_of(src),
        lambda: bytes(original(self=without_table)),
        describe=functools.partial(_describe, self, src.encode()),
        save=bytes,
        load=lambda pack: pack.binary,
    )


def _name_of(source: str) -> str:
    found = re.search(r"\b([Er]_\w+)\(", source)
    return found[1] if found else "tinygrad"


def _describe(compiler: Any, source: bytes, look_again: bool) -> dict[str, Any]:
    if compiler.cachekey is None:
        raise UncacheableError("tinygrad's cache is off")
    kind = type(compiler)
    return {
        "source": source,
        "table": compiler.cachekey,
        "tinygrad": _cache.hash_of(str(sys.modules[kind.__module__].__file__)),
        **_COMPILERS[kind.__name__](compiler, source, look_again),
    }


def _of_clang(compiler: Any, source: bytes, _look_again: bool) -> dict[str, Any]:
    return {
        "compiler": describe_cc(_cache, sys.modules["tinygrad.helpers"].getenv("CC", "clang")),
        "flags": [compiler.arch, *compiler.args],
        "cpu": describe_cpu() if "native" in " ".join(compiler.args) else None,
        "files": included_files(source, [*folders_of_variables(), *SYSTEM_HEADERS], compiler.args),
    }


def _of_llvm(compiler: Any, _source: bytes, _look_again: bool) -> dict[str, Any]:
    """The name of its table has the processor's model and features."""
    return {"compiler": _hash_of_library("llvm"), "flags": [compiler.arch, compiler.passes]}


def _of_nvrtc(compiler: Any, source: bytes, look_again: bool) -> dict[str, Any]:
    flags = compiler.compile_options
    toolkits = [flag[2:] for flag in flags if flag.startswith("-I") and flag.endswith("/include")]
    # Debian puts the toolkit's headers among the system's, which are too many to count as a whole.
    installed = [folder for folder in toolkits if folder not in SYSTEM_HEADERS]
    return {
        "compiler": _hash_of_library("nvrtc"),
        "flags": [compiler.ptx, *(flag for flag in flags if not flag.startswith("-I"))],
        "files": included_files(source, flags=flags, installed=installed, look_again=look_again),
    }


def _of_nvjitlink(_compiler: Any, _source: bytes, _look_again: bool) -> dict[str, Any]:
    return {"compiler": _hash_of_library("nvjitlink")}


def _hash_of_library(name: str) -> str:
    return _cache.hash_of(sys.modules[f"tinygrad.runtime.autogen.{name}"].dll._name)  # noqa: SLF001 (documented)


_COMPILERS: dict[str, Callable[[Any, bytes, bool], dict[str, Any]]] = {
    "ClangCompiler": _of_clang,
    "CPULLVMCompiler": _of_llvm,
    "NVRTCCompiler": _of_nvrtc,
    "NVPTXCompiler": _of_nvjitlink,
}
