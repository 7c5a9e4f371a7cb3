"""What shapes a Triton compile besides the kernel: settings that Triton's hash leaves out, and the files they name."""

import functools
import os
import re
import sys
from collections.abc import Iterable, Mapping
from hashlib import sha256
from typing import Any

import triton

from kernel_cache import UncacheableError

# Every other group of knobs is in the key, such as that of a back end which we do not know. The two knobs of
# `runtime` that shape a kernel become its options.
_GROUPS_WITHOUT_EFFECT = {"autotuning", "build", "cache", "proton", "redis", "runtime"}
# Every other knob of the groups that count is in the key. These only show or repeat work, or say where something
# of this host is. The hash of the back end stands for ptxas, and libdevice counts as an extern library.
_KNOBS_WITHOUT_EFFECT = {
    *("always_compile", "override", "front_end_debugging"),
    *("dump_ir", "dump_nvptx", "dump_ptxas_log", "dump_amdgcn"),
    *("cuobjdump", "nvdisasm", "ptxas", "ptxas_blackwell", "libdevice_path", "libcuda_path", "libhip_path", "lld_path"),
}
# Before 3.4, Triton had no knobs, and its back ends read these directly.
_OLD_VARIABLES = (
    *("AMDGCN_USE_BUFFER_OPS", "DISABLE_PTXAS_OPT", "TRITON_ALLOW_NON_CONSTEXPR_GLOBALS", "TRITON_DISABLE_LINE_INFO"),
    *("TRITON_ENABLE_ASAN", "TRITON_F32_DEFAULT", "TRITON_HIP_GLOBAL_PREFETCH", "TRITON_HIP_LOCAL_PREFETCH"),
    *("TRITON_HIP_USE_BLOCK_PINGPONG", "TRITON_OVERRIDE_ARCH", "TRITON_STORE_BINARY_ONLY", "USE_IR_LOC"),
)
# A word for ptxas that can name no file: an option, a number or a switch, or an option with one of those.
_PLAIN_VALUE = r"(\d+|true|false|on|off)"
_PLAIN_PTXAS_WORD = rf"-[\w-]+(={_PLAIN_VALUE})?|{_PLAIN_VALUE}"


def is_set(knob: str, variable: str) -> bool:
    """Return a switch among the knobs for compiling, or the variable of a Triton that has no knobs."""
    knobs = getattr(triton, "knobs", None)
    return bool(getattr(knobs.compilation, knob)) if knobs else os.environ.get(variable) == "1"


def current_settings() -> dict[str, Any]:
    """Return the settings that may shape a kernel, by name."""
    knobs = getattr(triton, "knobs", None)
    if knobs is None:
        return {name: os.environ.get(name) for name in _OLD_VARIABLES}
    return {f"{group}.{name}": getattr(getattr(knobs, group), name) for group, name in _knobs_that_count()}


def digest_of_settings(backend: Any, options: Any, variables: Mapping[str, str]) -> bytes:
    """Return a hash of the settings and of the files that they name, or raise UncacheableError."""
    settings = current_settings()
    if _has_passes_of_its_own(backend):
        raise UncacheableError("the program has added steps of its own to Triton's compiler")
    if settings.get("amd.swap_mir"):
        raise UncacheableError("TRITON_SWAP_MIR replaces the compiler's output")
    for word in (getattr(options, "ptx_options", None) or "").split():
        if not re.fullmatch(_PLAIN_PTXAS_WORD, word):
            raise UncacheableError("an option for ptxas may name a file")
    # Triton's hash has these by their paths alone, or by what they held when the process first read them.
    libraries = dict(getattr(options, "extern_libs", None) or ())
    texts = [value for value in (*settings.values(), *variables.values()) if isinstance(value, str)]
    plugins = [path for text in texts for path in text.split(os.pathsep)]
    return sha256(ascii([settings, _contents(libraries.values()), _contents(plugins)]).encode()).digest()


@functools.cache
def _knobs_that_count() -> list[tuple[str, str]]:
    """Return the group and the name of each."""
    found: list[tuple[str, str]] = []
    for group, knobs in vars(triton.knobs).items():
        if isinstance(knobs, triton.knobs.base_knobs) and group not in _GROUPS_WITHOUT_EFFECT:
            found += [(group, name) for name in knobs.knob_descriptors if name not in _KNOBS_WITHOUT_EFFECT]
    return found


def _has_passes_of_its_own(backend: Any) -> bool:
    runtime_knobs = getattr(getattr(triton, "knobs", None), "runtime", None)
    return bool(
        getattr(runtime_knobs, "add_stages_inspection_hook", None)
        or getattr(backend, "instrumentation", None)
        or getattr(sys.modules.get("triton._instrumentation"), "_callbacks", None)
    )


def _contents(paths: Iterable[str]) -> list[str]:
    """Return the hashes of those paths that are files."""
    hashes = []
    for path in filter(os.path.isfile, paths):
        try:
            status = os.stat(path)
            hashes.append(_hash_of_file(path, (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)))
        except OSError as error:
            raise UncacheableError(f"a file that a setting names cannot be read: {error.strerror}") from None
    return hashes


@functools.lru_cache(maxsize=64)
def _hash_of_file(path: str, _stamp: tuple[int, ...]) -> str:
    with open(path, "rb") as file:
        return sha256(file.read()).hexdigest()
