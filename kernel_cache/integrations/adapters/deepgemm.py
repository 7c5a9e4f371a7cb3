"""DeepGEMM: its nvcc runs through `kcache-cc`. It documents this variable, so any version will do."""

import os

from kernel_cache import RuntimeHook
from kernel_cache.compiler.host import find_program
from kernel_cache.integrations.kit.launcher import installed_program

HOOK = RuntimeHook("deepgemm", feature="compiles")
_VARIABLE = "DG_JIT_NVCC_COMPILER"
_SCRIPT = "kcache-deepgemm-nvcc"


def variables() -> dict[str, str]:
    """Return the variable, unless the user has set it. With no nvcc it stays unset, by which vLLM knows that."""
    script = installed_program(_SCRIPT)
    return {_VARIABLE: script} if script and _VARIABLE not in os.environ and _has_nvcc() else {}


def _set_for_this_node(_module: object) -> None:
    """The value may have come from a node that has kcache in another place, or that has an nvcc."""
    if os.path.basename(os.environ.get(_VARIABLE, "")) == _SCRIPT:
        del os.environ[_VARIABLE]
    os.environ.update(variables())


def _has_nvcc() -> bool:
    """Whether the script will find one."""
    toolkit = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    chosen = os.environ.get("DJ_JIT_NVCC_COMPILER") or (toolkit and f"{toolkit}/bin/nvcc")
    return any(map(find_program, [chosen] if chosen else ["nvcc", "/usr/local/cuda/bin/nvcc"]))


for _name in ("deep_gemm", "vllm.third_party.deep_gemm", "vllm.utils.deep_gemm"):
    HOOK.on_import(_name)(_set_for_this_node)
