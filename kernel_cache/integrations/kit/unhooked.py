"""Watching a runtime whose compiles go round kcache, so that they are counted, and refused under `no_compile`."""

from collections.abc import Callable
from contextlib import suppress
from types import ModuleType
from typing import TYPE_CHECKING, Any

from kernel_cache.errors import KernelCacheError
from kernel_cache.integrations.kit.patch import Call, Patch, locate
from kernel_cache.integrations.kit.scope import Scope

if TYPE_CHECKING:
    from kernel_cache.store.tiers import Tiers
    from kernel_cache.store.unkept import UnkeptBuild

_WHAT = "a kernel"


class Unhooked:
    """Stands for the compiles of one runtime that go round kcache for one `reason`."""

    def __init__(self, runtime: str, reason: str, *, may_refuse: bool = True) -> None:
        self._runtime = runtime
        self._reason = reason
        self._may_refuse = may_refuse
        self._building: Scope[bool] = Scope()
        self._has_doubted = False

    def watch(self, module: ModuleType, path: str, compiles: Callable[[Call], bool] | None = None) -> None:
        """Count each call of a function, or those for which `compiles` is true. Raise LookupError if there is none."""

        def notice(call: Call) -> Any:
            if self._building.get() or (compiles is not None and not _may_compile(compiles, call)):
                return call()
            with self._building.enter(True), self.begin_build():
                return call()

        Patch(*locate(module, path), notice, module.__name__.partition(".")[0])

    def begin_build(self) -> "UnkeptBuild":
        """Count a compile that is about to start. Under `no_compile`, raise MissError."""
        self.refuse_if_forbidden()
        return _tiers().counters.count_unhooked(self._runtime, _WHAT, self._reason)

    def refuse_if_forbidden(self) -> None:
        tiers = _tiers()
        if self._may_refuse and tiers.settings.no_compile:
            tiers.refuse(_WHAT, self._runtime, f"{self._runtime}: {_WHAT} is not cached ({self._reason})")

    def doubt(self) -> None:
        """Say that nothing will tell whether the runtime compiles. This may come in an import, so it raises nothing."""
        if not self._has_doubted:
            self._has_doubted = True
            with suppress(KernelCacheError):
                _tiers().counters.count_unhooked(self._runtime, "", self._reason)


def _may_compile(compiles: Callable[[Call], bool], call: Call) -> bool:
    try:
        return compiles(call)
    except Exception:  # it reads a runtime's private state, which another version may not have
        return True


def _tiers() -> "Tiers":
    from kernel_cache.integrations.kit.runtime_cache import default_cache  # noqa: PLC0415 (most imports compile nothing)

    return default_cache().tiers
