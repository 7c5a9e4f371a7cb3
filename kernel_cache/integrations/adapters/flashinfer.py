"""FlashInfer: its compiles go through `kcache-cc`. It documents these variables, so any version will do."""

import os

from kernel_cache import RuntimeHook
from kernel_cache.integrations.kit.launcher import launcher_for

HOOK = RuntimeHook("flashinfer", feature="compiles")
HOOK.on_import("flashinfer.jit.cpp_ext")(lambda _module: os.environ.update(variables()))


def variables() -> dict[str, str]:
    """Return those that the user has not set."""
    launcher, names = launcher_for("flashinfer"), ("FLASHINFER_NVCC_LAUNCHER", "FLASHINFER_CXX_LAUNCHER")
    return {name: launcher for name in names if launcher and name not in os.environ}
