"""What a key needs of a compiler program that a runtime starts by itself."""

import functools
import os
import subprocess
from pathlib import Path
from typing import Any

from kernel_cache.compiler.dependencies import variables
from kernel_cache.compiler.host import find_program
from kernel_cache.errors import UncacheableError
from kernel_cache.integrations.kit.runtime_cache import RuntimeCache

SYSTEM_HEADERS = ("/usr/local/include", "/usr/include")
_HEADER_VARIABLES = ("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH")
_PARTS_OF_NVCC = ("bin/ptxas", "bin/nvcc.profile", "nvvm/bin/cicc", "nvvm/libdevice/libdevice.10.bc")


def describe_cc(cache: RuntimeCache, program: str) -> dict[str, Any]:
    """Describe gcc or clang. The program may only start others, so its own word on its version counts too."""
    path = _found(program)
    settings = _hidden_values((*variables.OF_CC, *variables.LESSER, "COMPILER_PATH"))
    return {"program": cache.hash_of(path), "version": _version_of(path), "variables": settings}


def describe_nvcc(cache: RuntimeCache, program: str) -> dict[str, Any]:
    """Describe nvcc and its parts, which come in packages of their own, and so may be of other versions."""
    path = _found(program)
    parts = [Path(path).resolve().parents[1] / part for part in _PARTS_OF_NVCC]
    return {
        "programs": [cache.hash_of(each) for each in (Path(path), *parts) if each.exists()],
        "version": _version_of(path),
        "variables": _hidden_values((*variables.OF_NVCC, *variables.LESSER_OF_NVCC)),
    }


def flags_of_nvcc_variables() -> list[str]:
    names = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "INCLUDES", "SYSTEM_INCLUDES")
    return [word for value in variables.values_of(names).values() for word in value.split()]


def folders_of_variables() -> list[str]:
    """Return the folders that the environment puts on a C compiler's include path."""
    return [folder or "." for value in variables.values_of(_HEADER_VARIABLES).values() for folder in value.split(":")]


def _found(program: str) -> str:
    path = find_program(program)
    if path is None:
        raise UncacheableError("its compiler is not a program that kcache can find")
    return path


@functools.cache
def _version_of(path: str) -> str:
    result = subprocess.run([path, "--version"], capture_output=True, env=os.environ | {"LC_ALL": "C"}, check=False)
    if result.returncode != 0:
        raise UncacheableError("its compiler does not tell its version")
    lines = result.stdout.decode(errors="replace").splitlines()
    return "\n".join(line for line in lines if not line.startswith("InstalledDir"))


def _hidden_values(names: tuple[str, ...]) -> dict[str, bytes]:
    """Bytes stand in an entry as a hash, and a macro's value may be a secret."""
    return {name: os.fsencode(value) for name, value in variables.values_of(names).items()}
