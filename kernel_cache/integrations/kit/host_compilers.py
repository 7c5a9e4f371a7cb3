"""What a key needs of a compiler program that a runtime starts by itself."""

import functools
import os
import re
import subprocess
from pathlib import Path
from typing import Any

from kernel_cache.compiler.dependencies import variables
from kernel_cache.compiler.host import find_program
from kernel_cache.errors import UncacheableError
from kernel_cache.integrations.kit.runtime_cache import RuntimeCache

SYSTEM_HEADERS = ("/usr/local/include", "/usr/include")
_HEADER_VARIABLES = ("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH")
# Each is a variable of nvcc's that names a folder, and a file there.
_PARTS_OF_NVCC = (
    *(("_HERE_", "nvcc"), ("_HERE_", "nvcc.profile"), ("_HERE_", "ptxas")),
    *(("CICC_PATH", "cicc"), ("NVVMIR_LIBRARY_DIR", "libdevice.10.bc")),
)


def describe_cc(cache: RuntimeCache, program: str) -> dict[str, Any]:
    """Describe gcc or clang. The program may only start others, so its own word on its version counts too."""
    path = _found(program)
    settings = _hidden_values((*variables.OF_CC, *variables.LESSER, "COMPILER_PATH"))
    return {"program": cache.hash_of(path), "version": _version_of(path), "variables": settings}


def describe_nvcc(cache: RuntimeCache, program: str) -> dict[str, Any]:
    """Describe nvcc and its parts, which come in packages of their own, and so may be of other versions."""
    path = _found(program)
    places = _places_of_nvcc(path)
    parts = [Path(places.get(folder, os.devnull), name) for folder, name in _PARTS_OF_NVCC]
    return {
        "programs": [cache.hash_of(each) for each in (Path(path), *parts) if each.exists()],
        "variables": _hidden_values((*variables.OF_NVCC, *variables.LESSER_OF_NVCC)),
    }


def headers_of_nvcc(program: str) -> list[str]:
    """Return the folders that nvcc puts on the include path by itself."""
    return re.findall(r'"-I([^"]+)"', _places_of_nvcc(_found(program)).get("INCLUDES", ""))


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
    return "\n".join(line for line in _answer_of(path, "--version").splitlines() if not line.startswith("InstalledDir"))


@functools.cache
def _places_of_nvcc(path: str) -> dict[str, str]:
    """Ask it, since the program may be a script that starts an nvcc elsewhere."""
    return dict(re.findall(r"(?m)^#\$ (\w+)=(.*)$", _answer_of(path, "--dryrun", "-E", "x.cu")))


def _answer_of(*command: str) -> str:
    in_english = os.environ | {"LC_ALL": "C"}
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, env=in_english, check=False)
    if result.returncode != 0:
        raise UncacheableError(f"its compiler fails with {command[1]}")
    return (result.stdout + result.stderr).decode(errors="replace")


def _hidden_values(names: tuple[str, ...]) -> dict[str, bytes]:
    """Bytes stand in an entry as a hash, and a macro's value may be a secret."""
    return {name: os.fsencode(value) for name, value in variables.values_of(names).items()}
