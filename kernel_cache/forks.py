"""What a forked child must not share with its parent or wait for, and work that a worker must do before it ends."""

import _thread
import functools
import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Generic, TypeVar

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


class ProcessLock:
    """A lock that a child finds free, since the thread that held it is not there."""

    def __init__(self) -> None:
        self._locks: PerProcess[_thread.LockType] = PerProcess()

    def __enter__(self) -> None:
        self._locks.get(_thread.allocate_lock).acquire()

    def __exit__(self, *_exception: object) -> None:
        if (lock := self._locks.existing()) and lock.locked():  # else this is a child of the holder itself
            lock.release()


if TYPE_CHECKING:
    from functools import cached_property as cached_property
else:

    class cached_property(functools.cached_property):
        """Takes no lock. Python 3.11's has one for all objects of a class, which a child may find held for ever."""

        def __get__(self, instance, owner=None):
            if instance is None:
                return self
            return vars(instance).setdefault(self.attrname, self.func(instance))


def at_worker_exit(action: Callable[[], object]) -> None:
    """Call `action` when a `multiprocessing` worker ends. It leaves through `os._exit`, which skips `atexit`."""
    if util := sys.modules.get("multiprocessing.util"):
        util.Finalize(None, action, exitpriority=0)
