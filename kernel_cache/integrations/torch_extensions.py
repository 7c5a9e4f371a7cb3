"""`torch.utils.cpp_extension.load` and `load_inline`: their compiles and their link go through `kcache-cc`."""

import re
import shlex
import sys
from pathlib import Path
from typing import Any

from kernel_cache.cc.command import RUNTIME_OPTION
from kernel_cache.cc.main import START
from kernel_cache.compiler.host import LAUNCHER
from kernel_cache.integrations.torch_cpp import HOOK

_LAUNCHER = (sys.executable, "-ISc", START, str(Path(__file__).parents[2]), LAUNCHER, f"{RUNTIME_OPTION}torch")


def hook_builds(module: Any) -> None:
    HOOK.replace(module, "_run_ninja_build", "build_directory verbose error_prefix", _build)


def _build(original: Any, build_directory: str, verbose: bool, error_prefix: str) -> None:
    # The other caller builds a package's extensions for setuptools, and is no part of a job.
    if HOOK.caller(lambda frame: frame.f_code.co_name == "_write_ninja_file_and_build_library"):
        path = Path(build_directory, "build.ninja")
        # A check's message would spell out the build folder, which is under each user's own home.
        mapping = f"-ffile-prefix-map={Path(build_directory).absolute()}=."

        def launched(line: re.Match[str]) -> str:
            flag = mapping if line[1] == "cxx" else f"-Xcompiler={mapping}"
            return f"{line[1]} = {_for_ninja(*_LAUNCHER)} {line[2]} {_for_ninja(flag)}"

        text, count = re.subn(r"(?m)^(cxx|nvcc) = (?:s?ccache )?(.+)$", launched, path.read_text())
        if not count:
            raise LookupError("its build.ninja names no compiler")
        path.write_text(text)
    original(build_directory, verbose, error_prefix)


def _for_ninja(*words: str) -> str:
    return shlex.join(words).replace("$", "$$")
