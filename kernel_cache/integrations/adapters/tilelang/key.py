"""What TileLang's key leaves out: its own build, the compilers, the headers, its variables and the processor."""

import json
import os
import re
import shlex
import sys
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

from kernel_cache import ForeignCode, RuntimeCache, UncacheableError, describe_cpu, host_target, included_files
from kernel_cache.integrations.kit import host_compilers

_BACKENDS = ("tvm_ffi", "cython", "nvrtc")
# A program may register these, even before it imports TileLang, to change the generated source.
_CALLBACKS = ("tilelang_callback_cuda_postproc", "tilelang_callback_c_host_postproc")
# The compiler calls functions with such names. Other libraries register their own in the same table.
_OF_THE_COMPILER = ("tilelang", "tl.", "tvm", "tir", "target.", "transform.", "ir.")
# These say where things are, what is printed or how long to wait.
_NEUTRAL_SETTINGS = r".*(_DIR|_PATH|_OUTPUT|VERBOSE|PRINT_ON_COMPILATION|TIMEOUT_SECONDS|_CPU_[A-Z]+)"

_cache = RuntimeCache("tilelang")
_foreign = ForeignCode(["tilelang", "tvm", "tvm_ffi", "torch", "numpy", "typing_extensions", "cuda", "tqdm", "z3"])
_registered_by_program: list[str] = []
_rules: list[str] = []


def note_function(name: str, function: Any, *_: Any) -> None:
    """Note a function that is registered with TVM after TileLang's import."""
    if name.startswith(_OF_THE_COMPILER) and _foreign.is_foreign(function):
        _registered_by_program.append(name)


def note_rule(operator: Any, *values: Any) -> None:
    """Note a rule for lowering an operator, or another of its attributes, that is set after TileLang's import."""
    if any(callable(value) and _foreign.is_foreign(value) for value in values):
        _registered_by_program.append(f"a rule for {getattr(operator, 'name', operator)}")
    _rules.append(repr(_foreign.describe([operator, *values])))


def name_of(function: Any) -> str:
    return str((function.attrs or {}).get("global_symbol", "tilelang"))


def chip_of(target: Any) -> str | None:
    found = re.search(r"\bsm_\w+", str(target))
    return found[0] if found else None


def without_folders(flags: Any) -> list[str]:
    """The headers that are found in a folder count, and not where it is on this node."""
    return ["-I" if word.startswith("-I/") else word for word in _words_in(flags)]


def describe(own_key: str, given: Mapping[str, Any], look_again: bool) -> dict[str, Any]:
    """Return the fields of a kernel's key, given the arguments of TileLang's, or raise UncacheableError."""
    kind, backend = given["target"].kind.name, given["execution_backend"]
    if kind not in ("cuda", "c", "llvm") or backend not in _BACKENDS:
        raise UncacheableError(f"kcache does not know what TileLang's compiler reads for {kind} with {backend}")
    if registered := [*_registered_by_program, *filter(_is_registered, _CALLBACKS)]:
        raise UncacheableError(f"the program has registered {registered[0]}")

    cxx = import_module("tilelang.contrib.cc").get_cplus_compiler()
    fields: dict[str, Any] = {
        "tilelang": own_key,
        "build": _build_of_tilelang(),
        "patches": [*map(_foreign.digest_of_patches, ("tilelang", "tvm")), repr(_rules).encode()],
        "settings": _settings(),
        "host": [host_target(), host_compilers.describe_cc(_cache, str(cxx))],
    }
    toolkit_headers = []
    if kind != "cuda":
        fields["cpu"] = describe_cpu()
    elif "nvrtc" in (backend, (given["pass_configs"] or {}).get("tl.cuda_compiler")):
        nvrtc = import_module("cuda.pathfinder").load_nvidia_dynamic_lib("nvrtc")
        fields["compiler"] = _cache.hash_of(nvrtc.abs_path)
    else:
        nvcc = import_module("tilelang.contrib.nvcc").get_nvcc_compiler()
        fields["compiler"] = host_compilers.describe_nvcc(_cache, nvcc)
        toolkit_headers = host_compilers.headers_of_nvcc(nvcc)
    return fields | {"files": _headers(given, toolkit_headers, look_again)}


def _is_registered(name: str) -> bool:
    return sys.modules["tvm_ffi"].get_global_func(name, allow_missing=True) is not None


def _build_of_tilelang() -> list[str]:
    """A build from source has its libraries outside the package. What is left out is sources and headers."""
    package = Path(str(sys.modules["tilelang"].__file__)).parent
    libraries = [path for folder in sys.modules["tilelang.env"].TL_LIBS for path in sorted(Path(folder).glob("*.so"))]
    outside = [path for path in libraries if not path.is_relative_to(package)]
    return [_cache.hash_of(package, left_out=("3rdparty", "src")), *map(_cache.hash_of, outside)]


def _settings() -> dict[str, bytes]:
    """A program may set one in the environment, or on TileLang's own object."""
    own = sys.modules["tilelang.env"].env
    values = {**os.environ, **{name: getattr(own, name) for name in dir(own) if name.isupper()}}
    names = [name for name in values if name.startswith(("TILELANG_", "TL_"))]
    return {name: os.fsencode(str(values[name])) for name in names if not re.fullmatch(_NEUTRAL_SETTINGS, name)}


def _headers(given: Mapping[str, Any], toolkit_headers: list[str], look_again: bool) -> list[dict[str, str]]:
    """The generated source includes TileLang's headers. Any other is named in a flag, or in a text of the kernel's."""
    places = sys.modules["tilelang.env"]
    installed = [places.TILELANG_TEMPLATE_PATH, *toolkit_headers]
    flags = _words_in(given["compile_flags"])
    for name, value in (given["pass_configs"] or {}).items():
        if str(getattr(name, "value", name)).endswith("_flags"):
            flags += _words_in(value)
    if given["target"].kind.name == "cuda":
        installed += [places.CUTLASS_INCLUDE_DIR, places.CUDA_HOME and os.path.join(places.CUDA_HOME, "include")]
        flags += host_compilers.flags_of_nvcc_variables()
    installed = list(filter(None, installed))

    texts = re.findall(r'"(?:[^"\\]|\\.)*"', sys.modules["tvm"].ir.save_json(given["func"]))
    own = "\n".join(json.loads(text) for text in texts if re.search(r"#|%:|incbin|\.include|__DATE__|__TIME", text))
    source, folders = own.encode(), host_compilers.folders_of_variables()
    with_templates = b"#include <tl_templates/cuda/common.h>\n" + source
    return [
        included_files(
            with_templates, [*installed, *folders], flags, beside=None, installed=installed, look_again=look_again
        ),
        included_files(source, [*folders, *host_compilers.SYSTEM_HEADERS], flags, beside=None, installed=installed),
    ]


def _words_in(flags: Any) -> list[str]:
    return [word for flag in ([flags] if isinstance(flags, str) else flags or ()) for word in shlex.split(str(flag))]
