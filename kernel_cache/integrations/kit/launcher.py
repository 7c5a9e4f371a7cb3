"""`kcache-cc`, for a runtime that runs a compiler itself and has a variable for a launcher."""

import os
import shlex
import shutil
import sys

from kernel_cache.cc.command import RUNTIME_OPTION
from kernel_cache.compiler.host import LAUNCHER


def launcher_for(runtime: str) -> str | None:
    """Return the start of a shell command whose compiles count for the runtime, or None if it is not installed."""
    folders = [os.path.dirname(sys.executable), os.path.dirname(sys.argv[0]), *os.get_exec_path()]
    launcher = shutil.which(LAUNCHER, path=os.pathsep.join(filter(None, folders)))
    return launcher and f"{shlex.quote(os.path.abspath(launcher))} {RUNTIME_OPTION}{runtime}"
