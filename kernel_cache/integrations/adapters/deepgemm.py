"""DeepGEMM: its nvcc runs through `kcache-cc`. It documents this variable, so any version will do."""

import os
import shlex

from kernel_cache import RuntimeCache, RuntimeHook
from kernel_cache.compiler.host import find_program
from kernel_cache.integrations.kit.launcher import launcher_for

HOOK = RuntimeHook("deepgemm", feature="compiles")
_VARIABLE = "DG_JIT_NVCC_COMPILER"
_scripts = RuntimeCache("deepgemm")

for _module in ("deep_gemm", "vllm.third_party.deep_gemm"):
    HOOK.on_import(_module)(lambda _: os.environ.update(variables(_scripts.path_of("deepgemm"))))


def variables(folder: str | None) -> dict[str, str]:
    """Return the variable, unless the user has set it. It takes only a path, so a script goes in `folder`."""
    launcher, nvcc = launcher_for("deepgemm"), _own_nvcc()
    if _VARIABLE in os.environ or folder is None or launcher is None or nvcc is None:
        return {}
    script = os.path.join(folder, "nvcc")
    with open(os.open(script, os.O_WRONLY | os.O_CREAT, 0o755), "wb") as file:
        file.write(os.fsencode(f'#!/bin/sh\nexec {launcher} {shlex.quote(nvcc)} "$@"\n'))
    return {_VARIABLE: script}


def _own_nvcc() -> str | None:
    """Return the nvcc that DeepGEMM would choose by itself."""
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    if home:
        return find_program(f"{home}/bin/nvcc")
    return find_program("nvcc") or find_program("/usr/local/cuda/bin/nvcc")
