"""Putting `kcache-cc` under the runtimes that run a compiler themselves, through their own variables."""

import os
import shlex
import shutil
import sys
from collections.abc import Collection

from kernel_cache import RuntimeCache, RuntimeHook
from kernel_cache.cc.command import RUNTIME_OPTION
from kernel_cache.compiler.host import LAUNCHER, find_program

# These runtimes document their variables, so any version will do.
HOOK = RuntimeHook("flashinfer and deepgemm")
_scripts = RuntimeCache("deepgemm")


def launcher_variables(runtimes: Collection[str], folder: str | None) -> dict[str, str]:
    """Return the variables that the user has not set. DeepGEMM takes only a path, so its script goes in `folder`."""
    folders = [os.path.dirname(sys.executable), os.path.dirname(sys.argv[0]), *os.get_exec_path()]
    launcher = shutil.which(LAUNCHER, path=os.pathsep.join(filter(None, folders)))
    if launcher is None:
        return {}
    start, chosen = f"{shlex.quote(os.path.abspath(launcher))} {RUNTIME_OPTION}", {}
    if "flashinfer" in runtimes:
        chosen = dict.fromkeys(("FLASHINFER_NVCC_LAUNCHER", "FLASHINFER_CXX_LAUNCHER"), start + "flashinfer")
    if "deepgemm" in runtimes and folder is not None and (nvcc := _nvcc_of_deepgemm()):
        script = chosen["DG_JIT_NVCC_COMPILER"] = os.path.join(folder, "nvcc")
        with open(os.open(script, os.O_WRONLY | os.O_CREAT, 0o755), "wb") as file:
            file.write(os.fsencode(f'#!/bin/sh\nexec {start}deepgemm {shlex.quote(nvcc)} "$@"\n'))
    return {name: value for name, value in chosen.items() if name not in os.environ}


def hook_flashinfer(_module: object) -> None:
    os.environ.update(launcher_variables(["flashinfer"], None))


def hook_deepgemm(_module: object) -> None:
    os.environ.update(launcher_variables(["deepgemm"], _scripts.path_of("deepgemm")))


def _nvcc_of_deepgemm() -> str | None:
    """Return the nvcc that DeepGEMM would choose by itself."""
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    if home:
        return find_program(f"{home}/bin/nvcc")
    return find_program("nvcc") or find_program("/usr/local/cuda/bin/nvcc")
