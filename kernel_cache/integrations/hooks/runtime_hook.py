"""RuntimeHook: replacing a runtime's private functions in a way that cannot break the job."""

import functools
import inspect
import re
import sys
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any

from kernel_cache.errors import KernelCacheError, printable
from kernel_cache.log import logger
from kernel_cache.store.run_log import UNHOOKED, RunLog


class RuntimeHook:
    """The replacements in one runtime. On any surprise they all step aside, with one warning.

    It fits the versions from `oldest` to `newest`, each a major and minor number, of the package `runtime`.
    """

    def __init__(self, runtime: str, oldest: str | None = None, newest: str | None = None) -> None:
        self.runtime = runtime
        self.why_off: str | None = None
        self._oldest, self._newest = oldest, newest

    def install(self, hook: Callable[[Any], None], module: ModuleType) -> None:
        """Check the runtime's version, and call `hook`, which replaces things in the module."""
        try:
            self._check_version()
            if self.why_off is None:
                hook(module)
        except Exception as error:
            self.step_aside(error)

    def replace(self, owner: Any, name: str, parameters: str | None, replacement: Callable[..., Any]) -> None:
        """Replace a function or method that has just these parameters, separated by spaces; with None, any.

        The replacement gets the original, and then the arguments. A method's `self` or `cls` is the first of those.
        """
        attribute = inspect.getattr_static(owner, name)
        kind = type(attribute) if isinstance(attribute, (classmethod, staticmethod)) else None
        original = attribute.__func__ if kind else attribute
        found = " ".join(inspect.signature(original).parameters)
        if parameters not in (found, None):
            raise TypeError(f"{name} takes ({found}), where kcache expects ({parameters})")

        @functools.wraps(original)
        def guarded(*arguments: Any, **options: Any) -> Any:
            return self._call(original, replacement, arguments, options)

        for method in ("cache_clear", "cache_info"):  # `wraps` leaves out those of a cached function
            if hasattr(original, method):
                setattr(guarded, method, getattr(original, method))
        setattr(owner, name, kind(guarded) if kind else guarded)

    def step_aside(self, error: Exception) -> None:
        if self.why_off is None:
            self.why_off = printable(str(error) if type(error) is LookupError else f"{type(error).__name__}: {error}")
            logger().warning("kcache: %s keeps its own cache: %s", self.runtime, self.why_off)
            if log := RunLog.of_this_job():
                log.add(UNHOOKED, self.runtime, self.why_off)

    @staticmethod
    def caller(is_wanted: Callable[[FrameType], bool]) -> FrameType | None:
        """Return the nearest frame on this thread's stack that is wanted."""
        frame = inspect.currentframe()
        while frame is not None and not is_wanted(frame):
            frame = frame.f_back
        return frame

    def _call(self, original: Any, replacement: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if self.why_off is not None:
            return original(*arguments, **options)
        stock = _Original(original)
        try:
            return replacement(stock, *arguments, **options)
        except Exception as error:
            # The runtime's own errors are the program's to see, and so are those that the settings ask for.
            if stock.has_failed or isinstance(error, KernelCacheError):
                raise
            self.step_aside(error)
        return stock.results[-1] if stock.results else original(*arguments, **options)

    def _check_version(self) -> None:
        if self._oldest is None or self._newest is None:
            return
        version = str(getattr(sys.modules.get(self.runtime), "__version__", "")) or _installed_version(self.runtime)
        if not _numbers(self._oldest) <= _numbers(version) <= _numbers(self._newest):
            raise LookupError(f"its version is {version}, and kcache knows {self._oldest} to {self._newest}")


class _Original:
    """Calls a runtime's own function, and remembers how that ended."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self.results: list[Any] = []
        self.has_failed = False

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        self.has_failed = True
        self.results.append(self._function(*arguments, **options))
        self.has_failed = False
        return self.results[-1]


def _installed_version(package: str) -> str:
    """A package that is still being imported may have its version only in a module of its own."""
    for module in (f"{package}._version", f"{package}.version"):
        if version := getattr(sys.modules.get(module), "__version__", None):
            return str(version)
    from importlib.metadata import version as version_of  # noqa: PLC0415 (slow to import)

    return version_of(package)


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]
