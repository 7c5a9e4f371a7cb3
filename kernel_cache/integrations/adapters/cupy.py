"""CuPy: the kernels that it would keep on disk. A cache back end that the program has chosen is left alone.

CuPy's own key has the source, the options and the compiler's version. It leaves out the program's headers and the
toolkit's, what the environment tells the compiler, and what is linked in.

With nvcc, each lookup runs the preprocessor. CuPy still compiles an empty file at each start, to learn NVRTC's version.
"""

import dataclasses
import functools
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any

from kernel_cache import KernelKey, RuntimeCache, RuntimeHook, Scope, UncacheableError, included_files

_COMPILER = "cupy.cuda.compiler"
HOOK = RuntimeHook("cupy", feature="kernels", builds_in=[f"{_COMPILER}:_compile_module_with_cache"])
# Any other parameter of a compile might bring in files that the key does not have.
_KNOWN = (
    "extra_source enable_cooperative_groups log_stream cache_in_memory jitify to_ltoir use_converter "
    "use_bundled_headers use_toolkit_headers source options arch backend name_expressions"
)
# Each holds options for a compiler.
_NVCC_VARIABLES = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")
_HIPRTC_VARIABLES = ("HIPRTC_COMPILE_OPTIONS_APPEND", "HIPRTC_LINK_OPTIONS_APPEND", "AMD_COMGR_DRIVER_OPTIONS_APPEND")


@dataclasses.dataclass
class _Compile:
    """A call of one of CuPy's functions that compile through its cache."""

    given: dict[str, Any]  # its arguments, by name
    missed: KernelKey | None = None


_cache = RuntimeCache("cupy")
_compiling: Scope[_Compile] = Scope()


@HOOK.around(f"{_COMPILER}:_compile_with_cache_cuda", knows=_KNOWN)
@HOOK.around(f"{_COMPILER}:_compile_with_cache_hip", knows=_KNOWN)
def _compile(original: Any, **given: Any) -> Any:
    with _compiling.enter(_Compile(given)):
        return original()


@HOOK.around(f"{_COMPILER}:_DiskKernelCacheBackend.load", knows="self")
def _load(_original: Any, name: str) -> bytes | None:
    call = _compiling.get()
    if call is None:
        return None  # a mere question; if a compile follows, saving it shows that
    try:
        key = _key(name, call.given)
    except UncacheableError as reason:
        _compiling.at_end(_cache.uncacheable(_label(call.given), str(reason)).end)
        return None
    pack = _cache.get(key, building_in=_compiling)
    if pack is None:
        call.missed = key
        return None
    return pack.binary


@HOOK.around(f"{_COMPILER}:_DiskKernelCacheBackend.save", knows="self source")
def _save(_original: Any, name: str, cubin: bytes) -> None:
    call = _compiling.current()
    if call.missed is None:
        return
    with suppress(UncacheableError):
        if _key(name, call.given, look_again=True) == call.missed:  # else a header changed while it was compiled
            _cache.put(call.missed, _cache.pack(call.missed.label, cubin, processor="cuda"))
            return
    _cache.skip(call.missed)


def _label(given: Mapping[str, Any]) -> str:
    found = re.search(r"__global__\s+void\s+(\w+)", given["source"])
    return found[1] if found else "cupy"


def _key(name: str, given: dict[str, Any], *, look_again: bool = False) -> KernelKey:
    cupy, options = sys.modules["cupy"], _options_of(given)
    if given.get("jitify") or "-DCUPY_USE_JITIFY" in options:
        raise UncacheableError("Jitify finds its headers by rules of its own")
    fields: dict[str, Any] = {"cupy": name}
    if HOOK.is_newer_than_tested:  # nobody has checked what its key holds
        arch = given["arch"] or cupy.cuda.Device().compute_capability
        call = [cupy.__version__, cupy.cuda.nvrtc.getVersion(), arch, given | {"log_stream": None}]
        fields["call"] = ascii(call).encode()
    if given["backend"] == "nvrtc":
        fields["files"] = _scanned(given, options, _folders_of_cupy(), look_again)
        if cupy.cuda.compiler._is_cudadevrt_needed(options) and not given["to_ltoir"]:  # noqa: SLF001 (no public way)
            library = Path(cupy.cuda.compiler._get_cudadevrt_path())  # noqa: SLF001 (no public way)
            fields["linked"] = {"driver": cupy.cuda.runtime.driverGetVersion(), "cudadevrt": library.read_bytes()}
    elif given["backend"] == "nvcc":
        fields |= _preprocessed_by_nvcc(given, options)
    elif given["backend"] == "hiprtc":
        of_hipcc = tuple(cupy._environment._get_hipcc_include_dirs())  # noqa: SLF001 (CuPy adds these in the same way)
        options += [*(f"-I{folder}" for folder in of_hipcc), *_words_in(_HIPRTC_VARIABLES)]
        fields["files"] = _scanned(given, options, (*_folders_of_cupy(), *of_hipcc), look_again)
        fields["variables"] = _values_of(_HIPRTC_VARIABLES)
        # CuPy's key has only two digits of this, so that gfx908 and gfx90a are the same to it.
        fields["device"] = cupy.cuda.runtime.getDeviceProperties(cupy.cuda.runtime.getDevice())["gcnArchName"]
    else:
        raise UncacheableError(f"kcache cannot tell which headers {given['backend']} reads")
    return _cache.key(_label(given), fields)


def _options_of(given: Mapping[str, Any]) -> list[str]:
    """From 14.3, CuPy adds its own folders of headers only after this call has begun."""
    core, options = sys.modules["cupy._core.core"], tuple(given["options"])
    if given.get("use_toolkit_headers"):
        options = core.add_runtime_include_dirs(options)
    if given.get("use_bundled_headers"):
        options = core.add_cupy_include_dirs(options)
    return list(options)


def _scanned(
    given: Mapping[str, Any], options: list[str], installed: tuple[str, ...], look_again: bool
) -> dict[str, str]:
    # Name expressions are compiled too. CuPy says that the source is in a folder that it has just deleted.
    text = "\n".join([given["source"], *sorted(given["name_expressions"] or ())]).encode()
    return included_files(text, flags=options, beside=None, installed=installed, look_again=look_again)


@functools.cache
def _folders_of_cupy() -> tuple[str, ...]:
    """Return the folders that CuPy itself puts on the include path: its own, and the toolkit's."""
    cupy = sys.modules["cupy"]
    folders = [os.path.join(os.path.dirname(str(cupy.__file__)), "_core", "include")]
    with suppress(RuntimeError):  # there are no headers of the toolkit
        core = sys.modules["cupy._core.core"]
        add_folders = getattr(core, "add_runtime_include_dirs", None) or core.assemble_cupy_compiler_options
        folders += [option.removeprefix("-I") for option in add_folders(()) if option.startswith("-I")]
    if toolkit := cupy.cuda.get_cuda_path():
        folders.append(os.path.join(toolkit, "include"))
    return tuple(folders)


def _preprocessed_by_nvcc(given: Mapping[str, Any], options: list[str]) -> dict[str, Any]:
    """nvcc takes in headers of the host's compiler too, and finds more by variables, so it is asked what it reads."""
    cuda = sys.modules["cupy"].cuda
    nvcc = cuda.get_nvcc_path().split()
    # This refuses the options that name a file for a later step.
    included_files(b"", flags=[*nvcc[1:], *options, *_words_in(_NVCC_VARIABLES)], installed=_folders_of_cupy())
    arch = given["arch"] or cuda.compiler._get_arch()  # noqa: SLF001 (no public way)
    command = [*nvcc, f"-gencode=arch=compute_{arch},code=sm_{arch}", "-E", *options, "-ftz=true", "kern.cu"]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kern.cu").write_text(given["source"], encoding="utf-8")
        result = subprocess.run(command, cwd=folder, capture_output=True, check=False)
    if result.returncode != 0 or not result.stdout:
        raise UncacheableError("nvcc cannot preprocess it")
    # With debugging on, the output names the working folder.
    text = result.stdout.replace(os.fsencode(folder), b"")
    settings = {"command": " ".join(nvcc[1:]).encode(), "variables": _values_of(_NVCC_VARIABLES)}
    return {"preprocessed": sha256(text).hexdigest(), **settings}


def _words_in(variables: tuple[str, ...]) -> list[str]:
    return [word for name in variables for word in os.environ.get(name, "").split()]


def _values_of(variables: tuple[str, ...]) -> dict[str, bytes]:
    """Bytes stand in an entry as a hash, and a macro's value may be a secret."""
    return {name: os.fsencode(os.environ[name]) for name in variables if name in os.environ}
