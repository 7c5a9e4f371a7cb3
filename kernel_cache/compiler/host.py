"""What one batch of builds has learnt about this machine, so that nothing is found out twice."""

import os
import threading
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from kernel_cache.compiler.hashes import FileHashes
    from kernel_cache.loader.context import DeviceContext
    from kernel_cache.source.kernel import Kernel

LAUNCHER = "kcache-cc"
# It tells a kcache-cc further down that its compile is part of one that is being cached.
INSIDE_VARIABLE = "KCACHE_INSIDE_BUILD"

_Value = TypeVar("_Value")


class Host:
    """Answers questions about this machine, each at most once for all the threads of a batch."""

    def __init__(self, hashes: "FileHashes", device: "DeviceContext | None" = None) -> None:
        self.hashes = hashes
        self.device = device  # what to compile for, where a kernel does not say
        self._answers: dict[Hashable, Any] = {}
        self._locks: dict[Hashable, threading.Lock] = {}

    def once(self, question: Hashable, find_out: Callable[[], _Value]) -> _Value:
        if question not in self._answers:
            with self._locks.setdefault(question, threading.Lock()):
                if question not in self._answers:
                    self._answers[question] = find_out()
        answer: _Value = self._answers[question]
        return answer

    def prepared(self, kernel: "Kernel") -> "Kernel":
        """A body with the code around it, in its own language or the device's."""
        return kernel if kernel.body is None else kernel.for_device(self.device.processor if self.device else "cpu")

    def which(self, program: str) -> str | None:
        return self.once(("which", program), lambda: find_program(program))


def find_program(name: str) -> str | None:
    """Return the program that a path names, or the first of this name on PATH. A link to kcache-cc is passed over."""
    if "/" in name and is_launcher(name):
        name = os.path.basename(name)
    paths = paths_to_try(name)
    found = (path for path in paths if os.access(path, os.X_OK) and os.path.isfile(path) and not is_launcher(path))
    return next(map(os.path.abspath, found), None)


def paths_to_try(program: str) -> list[str]:
    """Return where a shell looks for a program, in order."""
    return [program] if "/" in program else [os.path.join(folder, program) for folder in os.get_exec_path()]


def is_launcher(path: str) -> bool:
    return os.path.basename(os.path.realpath(path)) == LAUNCHER
