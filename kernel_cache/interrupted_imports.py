"""Finishing, in a forked child, the imports that its parent's other threads were in the middle of.

kcache imports most of its code when it first needs it, in whichever thread that is. A child that is forked meanwhile
has half of a module, and the module's lock, which nobody will let go of. Python would wait for that lock for ever.
Instead, the child's first import of such a module runs it again, in place. A child that never asks for it does nothing.

Making the fork wait for the import is no way out: `logging` takes its own lock before each fork, and the import may
need that.
"""

import _thread
import os
import sys

TYPE_CHECKING = False  # `typing` is slow to import, and type checkers go by the name
if TYPE_CHECKING:
    from typing import Any

_machinery = vars(sys.modules["_frozen_importlib"])
_new_locks: list[object] = []  # Python itself keeps only weak references to them


def _renew_locks() -> None:
    for name, reference in list(_machinery["_module_locks"].items()):
        lock = reference()
        if lock is None or lock.owner == _thread.get_ident():
            continue
        del _machinery["_module_locks"][name]
        if sys.modules.get(name) is not None:
            _finish_at_next_import(name)


def _finish_at_next_import(name: str) -> None:
    module, lock = sys.modules[name], _machinery["_get_module_lock"](name)
    spec: Any = getattr(module, "__spec__", None)

    def acquire_and_finish() -> bool:
        type(lock).acquire(lock)
        if vars(lock).pop("acquire", None):
            try:
                spec.loader.exec_module(module)
            except BaseException:
                sys.modules.pop(name, None)
                lock.release()
                raise
            spec._initializing = False  # noqa: SLF001 (as Python's own import does)
            _show_in_package(name)
        return True

    if getattr(spec, "_initializing", False):
        lock.acquire = acquire_and_finish
        _new_locks.append(lock)
    else:
        _show_in_package(name)


def _show_in_package(name: str) -> None:
    """This is the last step of an import."""
    package, _, child = name.rpartition(".")
    if package in sys.modules:
        vars(sys.modules[package]).setdefault(child, sys.modules[name])


os.register_at_fork(after_in_child=_renew_locks)
