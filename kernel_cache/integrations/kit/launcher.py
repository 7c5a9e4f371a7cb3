"""`kcache-cc`, for a runtime that runs a compiler itself: through a variable for a launcher, or through Ninja."""

import os
import re
import shlex
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from kernel_cache.cc.command import RUNTIME_OPTION
from kernel_cache.cc.main import START
from kernel_cache.compiler.host import LAUNCHER
from kernel_cache.runtime_names import GATE_VARIABLE


def installed_program(name: str) -> str | None:
    """Return the path of a program that is installed with kcache."""
    folders = [os.path.dirname(sys.executable), os.path.dirname(sys.argv[0]), *os.get_exec_path()]
    path = shutil.which(name, path=os.pathsep.join(filter(None, folders)))
    return path and os.path.abspath(path)


def launcher_for(runtime: str) -> str | None:
    """Return the start of a shell command whose compiles count for the runtime, or None if it is not installed."""
    launcher = installed_program(LAUNCHER)
    return launcher and f"{shlex.quote(launcher)} {RUNTIME_OPTION}{runtime}"


def with_launcher(
    ninja_text: str, folder: Path, runtime: str, more_flags: Sequence[str] = (), *, is_rocm: bool = False
) -> str:
    """Put kcache-cc before the `cc`, `cxx` and `nvcc` of a folder's Ninja file. Raise LookupError if it has none."""
    launcher = [sys.executable, "-ISc", START, str(Path(__file__).parents[3]), LAUNCHER, f"{RUNTIME_OPTION}{runtime}"]
    # Ninja runs a command again if it has changed, so a warm folder that the program names hides nothing from the gate.
    if gate := os.environ.get(GATE_VARIABLE):
        launcher[:0] = ["env", f"{GATE_VARIABLE}={gate}"]
    # A check's message would spell out the build folder, which is under each user's own home.
    flags = [f"-ffile-prefix-map={folder.absolute()}=.", *more_flags]

    def launched(line: re.Match[str]) -> str:
        if RUNTIME_OPTION in line[2]:  # a runtime may hand its file to another, or build twice with one
            return line[0]
        # On ROCm the file's `nvcc` is hipcc, which takes clang's own flags. Not every runtime says that it is.
        is_nvcc = line[1] == "nvcc" and not is_rocm and not re.search(r"(hipcc|clang\+*)$", line[2])
        added = [f"-Xcompiler={flag}" if is_nvcc else flag for flag in flags]
        return f"{line[1]} = {_for_ninja(*launcher)} {line[2]} {_for_ninja(*added)}"

    text, count = re.subn(r"(?m)^(cc|cxx|nvcc) = (?:s?ccache )?(.+)$", launched, ninja_text)
    if not count:
        raise LookupError("its build.ninja names no compiler")
    return text


def _for_ninja(*words: str) -> str:
    return shlex.join(words).replace("$", "$$")
