"""Which language a source file is in."""

import os
from collections.abc import Sequence

from kernel_cache.errors import ArgumentError, brief

BY_SUFFIX = {".c": "c", ".cc": "c++", ".cpp": "c++", ".cxx": "c++", ".C": "c++", ".cu": "cuda", ".cl": "opencl"}
_BY_NAME = {"c": "c", "c++": "c++", "cxx": "c++", "cpp": "c++", "cuda": "cuda", "opencl": "opencl"}


def language_of(path: str) -> str | None:
    return BY_SUFFIX.get(os.path.splitext(path)[1])


def choose_language(sources: Sequence[str], stated: object) -> str:
    """Return the language of a kernel's sources. C and C++ may be mixed, and are linked as C++."""
    if stated is not None:
        if (language := _BY_NAME.get(str(stated).lower())) is None:
            raise ArgumentError(f"language: {brief(stated)} is not c, c++, cuda or opencl")
        return language
    for source in sources:
        if language_of(source) is None:
            ways = f"use one of {' '.join(BY_SUFFIX)}, set 'language', or give it a 'command'"
            raise ArgumentError(f"{source}: cannot tell its language; {ways}")
    found = {str(language_of(source)) for source in sources}
    if len(found) > 1 and found != {"c", "c++"}:
        raise ArgumentError(f"source: mixes {' and '.join(sorted(found))}; set 'language' if all are in one")
    return max(found)
