"""The environment's part in a build. Reading a variable makes no system call, so it cannot be watched.

The documented ones are listed here. `recording/plan.py` learns of the others from a compiler. For any other tool,
the files that it ran are searched for them, here and in `recording/mentions.py`.

For Python, PYTHONPATH and its kin count. If a script of the project works a name out or takes the whole environment,
all variables count, except those of a login or a terminal.
"""

import os
import re
from collections.abc import Sequence

from kernel_cache.compiler.dependencies.movable_folders import MovableFolders

# These are in a base key, which one more name would change. So a new one goes in a later list.
OF_CC = ("CCC_OVERRIDE_OPTIONS", "GCC_EXEC_PREFIX", "LD_RUN_PATH")
OF_NVCC = ("NVCC_APPEND_FLAGS", "NVCC_PREPEND_FLAGS", "NVCC_CCBIN", "PTXAS_FLAGS", "CUDAFE_FLAGS", "INCLUDES")
# These are facts in a record.
LESSER = (
    *("OBJC_INCLUDE_PATH", "OBJCPLUS_INCLUDE_PATH", "DEPENDENCIES_OUTPUT", "SUNPRO_DEPENDENCIES", "GCC_COMPARE_DEBUG"),
    *("GCC_ROOT", "BINUTILS_ROOT", "CLANG_NO_DEFAULT_CONFIG", "GNUTARGET", "LDEMULATION", "LLD_VERSION"),
)
LESSER_OF_NVCC = ("SYSTEM_INCLUDES", "LIBRARIES", "NVVM_FLAGS", "OCG_FLAGS", "NVLINK_FLAGS")
OF_THE_LOADER = ("LD_PRELOAD", "LD_AUDIT")
OF_PYTHON = ("PYTHONPATH", "PYTHONHOME", "PYTHONOPTIMIZE", "PYTHONNOUSERSITE", "PYTHONUSERBASE", "PYTHONSAFEPATH")

_MENTION_IN_PYTHON = (
    rb"""(?:environb?|getenv)[.\w]*[(\[]\s*b?["'](\w+)["']|["'](\w+)["'](?: not)? in (?:os\.)?environ"""
)
_MENTION_ELSEWHERE = rb"""\$(?:ENV)?[{(]?([A-Za-z_]\w*)|(?:getenv\(|ENV\[|printenv )["']?(\w+)"""
# Every host has its own, or kcache sets them. What a tool reads by way of them is watched.
NEVER_KEYED = ("HOME", "PATH", "PWD", "OLDPWD", "TMPDIR", "USER", "SHLVL", "_", "LD_LIBRARY_PATH")


def values_of(names: Sequence[str]) -> dict[str, str]:
    """Return those of the variables that are set."""
    return {name: os.environ[name] for name in names if name in os.environ}


def words_of(value: str) -> list[str]:
    """A variable holds either flags, or paths that may have spaces."""
    return value.split(" ") if value.lstrip().startswith("-") else [value]


def for_key(value: str, movable: MovableFolders) -> str:
    return " ".join(movable.for_key(words_of(value)))


def is_python(path: str, script: bytes) -> bool:
    return path.endswith(".py") or b"python" in script.partition(b"\n")[0]


def mentioned_in(path: str, script: bytes) -> set[str]:
    in_python = is_python(path, script)
    found = re.findall(_MENTION_IN_PYTHON if in_python else _MENTION_ELSEWHERE, script)
    named = {b"".join(names).decode() for names in found}.difference(NEVER_KEYED)
    return named.union(OF_PYTHON) if in_python else named
