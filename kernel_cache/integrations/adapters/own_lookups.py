"""For runtimes that have no adapter, and whose function in the table does not compile at every call.

Each function gets a call of that one, and says whether it will compile.
"""

import subprocess
import sys

from kernel_cache.compiler.host import LAUNCHER
from kernel_cache.integrations.kit.patch import Call


def _tinygrad(call: Call) -> bool:
    compiler, source = call.arguments
    if type(compiler) is sys.modules["tinygrad.device"].Compiler:  # the base class compiles nothing
        return False
    return compiler.cachekey is None or sys.modules["tinygrad.helpers"].diskcache_get(compiler.cachekey, source) is None


def _tvm_ffi(call: Call) -> bool:
    """Ninja lists the commands that it would run. The user may have sent them through kcache-cc."""
    (folder,) = call.arguments
    listed = subprocess.run(["ninja", "-n", "-v"], cwd=folder, capture_output=True, check=True).stdout
    return any(b" -o " in line and LAUNCHER.encode() not in line for line in listed.splitlines())


def _pyopencl(call: Call) -> bool:
    """A program that is made of binaries has no source, and nor has one that `build_program` is about to store."""
    return "_source" in vars(call.arguments[0])


def _taichi(call: Call) -> bool:
    """A `ti.func` comes here too, as a part of its kernel."""
    return bool(call.options.get("is_kernel", True))


WILL_COMPILE = {"pyopencl": _pyopencl, "taichi": _taichi, "tinygrad": _tinygrad, "tvm_ffi": _tvm_ffi}
