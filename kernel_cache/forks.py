"""State that a forked child must not share with its parent, and work that a worker must do before it ends."""

import os
import sys
from collections.abc import Callable
from typing import Generic, TypeVar

_Value = TypeVar("_Value")


class PerProcess(Generic[_Value]):
    """Holds one value for each process. A child keeps its parent's value too, so that no finalizer of it runs."""

    def __init__(self) -> None:
        self._values: dict[int, _Value] = {}

    def get(self, make: Callable[[], _Value]) -> _Value:
        """Return this process's value, which `make` makes on first use."""
        pid = os.getpid()
        return self._values[pid] if pid in self._values else self._values.setdefault(pid, make())

    def existing(self) -> _Value | None:
        return self._values.get(os.getpid())


def at_worker_exit(action: Callable[[], object]) -> None:
    """Call `action` when a `multiprocessing` worker ends. It leaves through `os._exit`, which skips `atexit`."""
    if util := sys.modules.get("multiprocessing.util"):
        util.Finalize(None, action, exitpriority=0)
