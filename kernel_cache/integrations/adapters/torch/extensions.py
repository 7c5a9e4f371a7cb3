"""`torch.utils.cpp_extension.load` and `load_inline`: their compiles and their link go through `kcache-cc`."""

import os
import re
import shlex
import sys
from pathlib import Path
from typing import Any

from kernel_cache import RuntimeHook
from kernel_cache.cc.command import RUNTIME_OPTION
from kernel_cache.cc.main import START
from kernel_cache.compiler.host import LAUNCHER
from kernel_cache.runtime_names import GATE_VARIABLE

_LAUNCHER = (sys.executable, "-ISc", START, str(Path(__file__).parents[4]), LAUNCHER, f"{RUNTIME_OPTION}torch")
HOOK = RuntimeHook("torch", feature="extensions", builds_in=["torch.utils.cpp_extension:_jit_compile"])


# Another function writes the file for a package's extensions, which setuptools builds and which are no part of a job.
@HOOK.around("torch.utils.cpp_extension:_write_ninja_file_to_build_library")
def _write_ninja_file(original: Any, path: str) -> None:
    original()
    # A check's message would spell out the build folder, which is under each user's own home.
    mapping = f"-ffile-prefix-map={Path(path).parent.absolute()}=."
    # Ninja runs a command again if it has changed, so a warm folder that the program names hides nothing from the gate.
    gate = os.environ.get(GATE_VARIABLE)
    launcher = _LAUNCHER if gate is None else ("env", f"{GATE_VARIABLE}={gate}", *_LAUNCHER)

    def launched(line: re.Match[str]) -> str:
        # On ROCm the file's `nvcc` is hipcc, which takes clang's own flags.
        is_nvcc = line[1] == "nvcc" and not sys.modules["torch"].version.hip
        flag = f"-Xcompiler={mapping}" if is_nvcc else mapping
        return f"{line[1]} = {_for_ninja(*launcher)} {line[2]} {_for_ninja(flag)}"

    text, count = re.subn(r"(?m)^(cxx|nvcc) = (?:s?ccache )?(.+)$", launched, Path(path).read_text())
    if not count:
        raise LookupError("its build.ninja names no compiler")
    Path(path).write_text(text)


def _for_ninja(*words: str) -> str:
    return shlex.join(words).replace("$", "$$")
