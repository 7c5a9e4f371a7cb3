"""The GPUs that a CUDA kernel is built for, in nvcc's spelling or CMake's, and the kind of binary that they make.

- `sm_90`, `90-real`: Machine code
- `compute_90`, `90-virtual`: PTX
- `90`: Both, as in CMake; or just the one that `output` or NVRTC can make
- `all`, `all-major`: What nvcc means by those
- `native`: For `--device`, or else for `cuda:0`
- none: For the GPU that loads it, or for `kcache build --device cuda:0`
"""

import re

from kernel_cache.errors import ArgumentError, brief
from kernel_cache.source.options import items, text

# The GPU of the machine that builds, and the sets of architectures that nvcc knows by name.
NATIVE = "native"
SETS = ("all", "all-major")
_OUTPUTS = ("cubin", "fatbin", "ptx")


def listed(given: object) -> tuple[str, ...]:
    """Return `arch` as a list of texts. It may be one item, and an item may be a number."""
    values = items([given] if isinstance(given, (str, int)) else given, "arch")
    return tuple(text(str(value) if type(value) is int else value, "arch") for value in values)


def cuda_target(archs: tuple[str, ...], output: object, *, is_nvrtc: bool) -> tuple[tuple[str, ...], str]:
    """Return the architectures in order, as nvcc names them, and the kind of binary to make for them."""
    wanted = None if output is None else text(output, "output").lower()
    if wanted not in (None, *_OUTPUTS):
        raise ArgumentError(f"output: {brief(output)} is not one of {', '.join(_OUTPUTS)}")
    has_one_form = is_nvrtc or wanted in ("cubin", "ptx")
    words = [word.strip() for arch in archs for word in arch.split(";")]
    archs = tuple(sorted({name for word in words for name in _names_of(word, has_one_form)}))
    if len(archs) > 1 and set(archs) & set(SETS):
        raise ArgumentError("arch: all and all-major must stand alone")
    is_several = len(archs) > 1 or archs[0] in SETS
    natural = "fatbin" if is_several else "ptx" if archs[0].startswith("compute") else "cubin"
    kind = wanted or natural
    if kind == "fatbin" and is_nvrtc:
        raise ArgumentError("arch: NVRTC builds a cubin or PTX for one architecture; use nvcc for a fatbin")
    if kind not in (natural, "fatbin") and (kind, natural) != ("ptx", "cubin"):
        raise ArgumentError(f"output: {', '.join(archs)} cannot be built as one {kind}")
    return archs, kind


def _names_of(word: str, has_one_form: bool) -> list[str]:
    if word in SETS or re.fullmatch(r"(sm|compute)_[0-9]{2,3}[a-z]?", word):
        return [word]
    found = re.fullmatch(r"([0-9]{2,3}[a-z]?)(-real|-virtual)?", word)
    if found is None:
        raise ArgumentError(f"arch: {brief(word)} is not an architecture such as sm_90, compute_80, 90-real or native")
    if found[2] == "-virtual":
        return [f"compute_{found[1]}"]
    # To CMake, a bare number means both machine code and PTX.
    return [f"sm_{found[1]}"] if found[2] or has_one_form else [f"sm_{found[1]}", f"compute_{found[1]}"]
