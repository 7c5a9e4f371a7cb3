"""What torch's features need to know of the torch in this process."""

import os
import sys
from importlib import import_module
from typing import Any


def inductor(module: str) -> Any:
    """Return a module of Inductor's. An adapter cannot import one at its top, when torch is still importing it."""
    return import_module(f"torch._inductor.{module}")


def gpu_model(device: Any = None) -> str | None:
    """Return the name of a GPU, by default the current one, if this process has begun to use any.

    Asking must not begin that, since the process may yet fork.
    """
    torch = sys.modules["torch"]
    for kind in (torch.cuda, torch.get_device_module()):
        if hasattr(kind, "get_device_name") and kind.is_initialized():
            return str(kind.get_device_name(device))
    return None


def in_own_folder(path: str) -> str:
    """Return this process's path for a file of Inductor's. One that came with a graph is in its builder's folder."""
    return os.path.join(inductor("runtime.runtime_utils").cache_dir(), *path.split(os.sep)[-2:])
