"""Warp: its modules for the CPU and for CUDA, and the libraries that it makes for tiles.

Warp's own key is a hash of the Python code, which leaves out the headers of native snippets. So each module's source
is generated at every start, and that source is the key.
"""

import json
import os
import re
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from kernel_cache import KernelPack, RuntimeCache, RuntimeHook, UncacheableError, describe_cpu, included_files
from kernel_cache.integrations.kit.compile_once import compile_once
from kernel_cache.integrations.kit.own_folder import files_in, place_file

_BUILD = "warp._src.build"
HOOK = RuntimeHook("warp", feature="modules", builds_in=[f"{_BUILD}:build_cpu", f"{_BUILD}:build_cuda"])
# These say where things are or what is printed. Every other parameter is in the key.
_NOT_IN_THE_KEY = ("obj_path", "cpp_path", "output_path", "cu_path", "pch_dir", "extra_include_dirs", "verbose")
# A comment before each function has the path of its Python file.
_PLACE_OF_A_FUNCTION = rb"(?m)^// /.*\.py:\d+$"
# Such an option names no file.
_NUMBER_FOR_LLVM = r"-mllvm[= ]-[\w-]+=\d+(?!\S)"
_ALIGNED_PRODUCT = r"dot_.*_al(?!0_0_0_)\w+"

_cache = RuntimeCache("warp")


@HOOK.around("warp._src.context:Module._compile")
def _compile_module(original: Any, self: Any, output_dir: Any) -> bool:
    """Warp would neither build nor replace what is in its folder, so it builds in an empty one."""
    folder = Path(output_dir or Path(sys.modules["warp"].config.kernel_cache_dir, self.get_module_identifier()))
    with tempfile.TemporaryDirectory(prefix="kcache-warp-") as scratch:
        original(output_dir=os.path.join(scratch, "module"))
        for name, content in files_in(Path(scratch, "module")).items():
            place_file(folder / name, content)
    return True


@HOOK.around(f"{_BUILD}:build_cpu")
def _build_for_cpu(original: Any, obj_path: str, cpp_path: str, extra_flags: str, **given: Any) -> None:
    flags = re.sub(_NUMBER_FOR_LLVM, "", extra_flags).split()
    fields = {"compiler": _hash_of_library("llvm"), "cpu": describe_cpu(), "flags": extra_flags.encode()}
    _build(original, Path(cpp_path), Path(obj_path), given, fields, flags)


@HOOK.around(f"{_BUILD}:build_cuda")
def _build_for_cuda(original: Any, cu_path: str, output_path: str, ltoirs: Any, fatbins: Any, **given: Any) -> None:
    compiler = _hash_of_library("llvm" if given["llvm_cuda"] else "core")
    fields = {"compiler": compiler, "linked": [list(ltoirs or ()), list(fatbins or ())]}
    _build(original, Path(cu_path), Path(output_path), given, fields, [])


def _build(
    original: Any, source: Path, output: Path, given: dict[str, Any], fields: dict[str, Any], flags: list[str]
) -> None:
    def describe(look_again: bool) -> dict[str, Any]:
        if not sys.modules["warp"].config.cache_kernels or given.get("compile_time_trace"):
            raise UncacheableError("Warp is told to compile it each time")
        native = os.path.join(sys.modules[_BUILD].warp_home, "native")
        text = re.sub(_PLACE_OF_A_FUNCTION, b"", source.read_bytes())
        folders = [native, *map(os.fspath, given.get("extra_include_dirs", ()))]
        return {
            **fields,
            "warp": _cache.hash_of(str(sys.modules[_BUILD].__file__)),
            "options": {name: value for name, value in given.items() if name not in _NOT_IN_THE_KEY},
            "format": output.suffix,
            "files": included_files(text, folders, flags, installed=[native], look_again=look_again),
        }

    compile_once(
        _cache,
        re.sub(r"_[0-9a-f]{7}$", "", source.stem),
        original,
        describe=describe,
        save=lambda _: {f"module{output.suffix}": output.read_bytes()},
        load=lambda pack: output.write_bytes(pack.binary),
        target=f"sm_{given['arch']}" if "arch" in given else "cpu",
    )


@HOOK.around(f"{_BUILD}:_build_lto_base", knows="compile_func builder extra_files")
def _build_library(original: Any, lto_symbol: str) -> tuple[Any, ...]:
    """The symbol spells out the whole of what is asked, since all of a module's libraries are linked by it."""
    return compile_once(
        _cache,
        lto_symbol,
        original,
        describe=lambda _: {
            "symbol": lto_symbol,
            "compiler": _hash_of_library("core"),
            "warp": _cache.hash_of(str(sys.modules[_BUILD].__file__)),
        },
        save=partial(_files_of_library, lto_symbol),
        load=_library_in,
    )


@HOOK.around(f"{_BUILD}:get_cached_lto")
def _ignore_own_library(_original: Any) -> None:
    """Its file's name has only a few digits of a hash."""


def _files_of_library(symbol: str, result: tuple[Any, ...]) -> dict[str, bytes]:
    # Warp expects some aligned products to be rejected, and then builds a plain one, so that is an answer to keep.
    if not result[0] and not re.fullmatch(_ALIGNED_PRODUCT, symbol):
        raise UncacheableError("it did not compile")
    files = {}
    for number, part in enumerate(result):
        if isinstance(part, bytes):
            files[f"{number}.bin"] = part
        else:
            files[f"{number}.value"] = json.dumps(part).encode()
    return files


def _library_in(pack: KernelPack) -> tuple[Any, ...]:
    files = sorted(_cache.files(pack).items())
    return tuple(content if name.endswith(".bin") else json.loads(content) for name, content in files)


def _hash_of_library(name: str) -> str:
    return _cache.hash_of(getattr(sys.modules["warp._src.context"].runtime, name)._name)  # noqa: SLF001 (documented)
