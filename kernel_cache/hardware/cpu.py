"""This machine's processor, and the instruction set extensions that a binary may need of it."""

import os
from collections.abc import Collection
from contextlib import suppress
from functools import cache
from hashlib import sha256

ALIGNMENT = 64  # a cache line, and the widest vector load

_SAME_NAME = (
    *("ssse3", "sse4_1", "sse4_2", "sse4a", "popcnt", "avx", "avx2", "fma", "fma4", "xop", "f16c", "bmi2", "movbe"),
    *("aes", "vaes", "gfni", "vpclmulqdq", "adx", "avx512f", "avx512cd", "avx512dq", "avx512bw", "avx512vl"),
    *("avx512ifma", "avx512vbmi", "amx_tile", "amx_int8", "amx_bf16"),
)
_LATER_AVX512 = ("vnni", "bf16", "fp16", "vbmi2", "bitalg", "vpopcntdq")
# A compiler's predefined macro, and the name that Linux gives the feature in /proc/cpuinfo.
_FEATURES = {
    **{f"__{name.upper()}__": name for name in _SAME_NAME},
    **{f"__AVX512{name.upper()}__": f"avx512_{name}" for name in _LATER_AVX512},
    "__SSE3__": "pni",
    "__BMI__": "bmi1",
    "__LZCNT__": "abm",
    "__PCLMUL__": "pclmulqdq",
    "__SHA__": "sha_ni",
    "__AVXVNNI__": "avx_vnni",
    "__ARM_FEATURE_ATOMICS": "atomics",
    "__ARM_FEATURE_CRC32": "crc32",
    "__ARM_FEATURE_DOTPROD": "asimddp",
    "__ARM_FEATURE_FP16_VECTOR_ARITHMETIC": "asimdhp",
    "__ARM_FEATURE_BF16_VECTOR_ARITHMETIC": "bf16",
    "__ARM_FEATURE_MATMUL_INT8": "i8mm",
    "__ARM_FEATURE_SVE": "sve",
    "__ARM_FEATURE_SVE2": "sve2",
    "__ARM_FEATURE_SME": "sme",
}
_MODEL_FIELDS = ("vendor_id", "cpu family", "model", "model name", "cache size", "CPU implementer", "CPU part", "cpu")


def features_of_macros(macros: Collection[str]) -> list[str]:
    return sorted(feature for macro, feature in _FEATURES.items() if macro in macros)


def missing_features(needed: Collection[str]) -> list[str]:
    """Those that this processor lacks. None are, if Linux does not say what it has."""
    present = _features() if needed else None
    return [feature for feature in needed if present and feature not in present]


def cpu_name() -> str:
    return _cpuinfo().get("model name") or os.uname().machine


def describe_cpu() -> str:
    """What `-march=native` depends on."""
    model = " ".join(_cpuinfo()[field] for field in _MODEL_FIELDS if field in _cpuinfo())
    return f"{model} ({sha256(' '.join(sorted(_features())).encode()).hexdigest()[:16]})"


def host_target() -> str:
    """Return the machine and C library that a library built here needs."""
    try:
        library = os.confstr("CS_GNU_LIBC_VERSION")
    except (ValueError, OSError):
        library = None
    return f"{os.uname().machine} {library or 'unknown libc'}"


def _features() -> set[str]:
    return set((_cpuinfo().get("flags") or _cpuinfo().get("Features") or "").split())


@cache
def _cpuinfo() -> dict[str, str]:
    """The first processor's block only: the whole file is slow to read on a large machine."""
    fields = {}
    with suppress(OSError), open("/proc/cpuinfo") as file:
        for line in file:
            if not line.strip():
                break
            name, _, value = line.partition(":")
            fields[name.strip()] = value.strip()
    return fields
