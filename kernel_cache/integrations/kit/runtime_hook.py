"""RuntimeHook: replacing a runtime's private functions in a way that cannot break the job.

Outside `oldest` and `newest`, the feature steps aside; only as many numbers count as the bound has. It also does so at
any error that is not the runtime's own, a signal handler's or a KernelCacheError. Stepping aside fails the gate at once
if `builds_in` is None, and never if it is `()`.

The function of a patch may be `Class.method`, or several with `|` between, of which the first that exists counts. A
parameter with a default may be absent, and `original(name=value)` changes an argument.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from types import FrameType, ModuleType
from typing import Any, TypeVar

from kernel_cache.errors import KernelCacheError, printable
from kernel_cache.integrations.kit.patch import Call, Patch, by_name, function_at, locate
from kernel_cache.integrations.kit.unhooked import Unhooked
from kernel_cache.integrations.kit.versions import is_above, is_below, version_of, why_not_known
from kernel_cache.log import logger

_Function = TypeVar("_Function", bound=Callable[..., Any])


class RuntimeHook:
    """The patches of one feature of the package `runtime`. On any surprise they all step aside, with one warning.

    `oldest` and `newest` are versions, such as 2.13 or 0.1.16. `builds_in` names the functions through which all of the
    feature's builds pass, as `module:function`. Once it has stepped aside, each call of one counts as a compile.
    """

    def __init__(
        self,
        runtime: str,
        oldest: str | None = None,
        newest: str | None = None,
        *,
        feature: str | None = None,
        builds_in: Sequence[str] | None = None,
    ) -> None:
        self.runtime = runtime
        self.package = runtime  # its row may give another name
        self.oldest = oldest
        self.tested_up_to: str | None = None
        self.why_off: str | None = None
        self.patches: list[Patch] = []
        self._newest = newest
        self._feature = feature
        self.builds_in = None if builds_in is None else tuple(builds_in)
        # By module. One that has only a function of `builds_in` has no step.
        self._steps: dict[str, list[Callable[[Any], object]]] = {each.partition(":")[0]: [] for each in builds_in or ()}
        self._modules: dict[str, ModuleType] = {}  # those that it was applied to
        self._unhooked: dict[str, Unhooked] = {}  # by reason

    @property
    def is_newer_than_tested(self) -> bool:
        return self.tested_up_to is not None and is_above(version_of(self.package), self.tested_up_to)

    def around(
        self, target: str, *, knows: str | None = None, since: str | None = None
    ) -> Callable[[_Function], _Function]:
        """Declare a patch of `module:function`. It gets the call, and then the arguments that its parameters name.

        With `knows`, the function may have only those parameters and these. Before version `since` it may be absent.
        """
        module_name, _, path = target.partition(":")
        made: list[Patch] = []

        def make(patch: Callable[..., Any], module: ModuleType) -> None:
            if made and made[-1].is_in_place():
                return
            try:
                owner, name = locate(module, path)
            except LookupError:
                if since is not None and is_below(version_of(self.package), since):
                    return
                raise
            guarded = functools.partial(self._guard, by_name(patch, owner, name, knows))
            made.append(Patch(owner, name, guarded, module_name.partition(".")[0]))
            self.patches.append(made[-1])

        def declare(patch: _Function) -> _Function:
            self.on_import(module_name)(functools.partial(make, patch))
            return patch

        return declare

    def on_import(self, module: str) -> Callable[[Callable[[Any], object]], None]:
        """Declare a step that is given the module, after the patches that are declared above it."""
        return self._steps.setdefault(module, []).append

    def apply(self, modules: Mapping[str, ModuleType] = sys.modules) -> None:
        """Check the version, and make what is declared for these modules; by default, for all that are imported."""
        if self.package in sys.modules:
            self._check_version()
        for name in filter(modules.__contains__, self._steps):
            for step in self._steps[name]:
                self._try(step, modules[name])
            self._modules[name] = modules[name]
            if self.why_off is not None:
                self._watch_builds(name)

    def install(self, hook: Callable[[Any], object], module: ModuleType) -> None:
        """Check the runtime's version, and call `hook`, which replaces things in the module."""
        self._check_version()
        self._try(hook, module)
        if self.why_off is not None:
            self._unhooked_for(self.why_off).doubt()

    def replace(self, owner: Any, name: str, parameters: str | None, replacement: Callable[..., Any]) -> None:
        """Replace a function or method that has just these parameters, separated by spaces; with None, any.

        The replacement gets the original, and then the arguments. A method's `self` or `cls` is the first of those.
        """
        found = " ".join(inspect.signature(function_at(owner, name)).parameters)
        if parameters not in (found, None):
            raise TypeError(f"{name} takes ({found}), where kcache expects ({parameters})")

        def handle(call: Call) -> Any:
            return replacement(call.with_arguments, *call.arguments, **call.options)

        self.patches.append(Patch(owner, name, functools.partial(self._guard, handle)))

    def undo(self) -> None:
        """Put the runtime's own functions back."""
        while self.patches:
            self.patches.pop().undo()

    def step_aside(self, error: Exception) -> None:
        """Undo the patches for good. A build may be under way, so the gate fails."""
        self._turn_off(_reason_for(error), self._feature)
        if self.builds_in != ():
            self._unhooked_for(str(self.why_off)).doubt()

    def note_unseen(self, reason: str) -> None:
        """Say that a build goes round the feature, so that the gate fails. Under `no_compile`, raise MissError."""
        _warn_once(f"kcache: {self.runtime} keeps its own cache: {reason}")
        self._unhooked_for(reason).begin_build()

    @staticmethod
    def caller(is_wanted: Callable[[FrameType], bool]) -> FrameType | None:
        """Return the nearest frame on this thread's stack that is wanted."""
        frame = inspect.currentframe()
        while frame is not None and not is_wanted(frame):
            frame = frame.f_back
        return frame

    def _check_version(self) -> None:
        # A runtime's version may take a search of the installed packages, which a hook with no bounds is spared.
        has_bounds = self.oldest is not None or self._newest is not None
        if has_bounds and (reason := why_not_known(version_of(self.package), self.oldest, self._newest)):
            self._turn_off(reason, None)

    def _try(self, step: Callable[[Any], object], module: ModuleType) -> None:
        try:
            if self.why_off is None:
                step(module)
        except Exception as error:
            self._turn_off(_reason_for(error), self._feature)

    def _guard(self, handle: Callable[[Call], Any], call: Call) -> Any:
        if self.why_off is None:
            try:
                return handle(call)
            except Exception as error:
                # The runtime's own errors are the program's to see, and so are those that the settings ask for.
                if call.has_failed or isinstance(error, KernelCacheError) or _is_from_a_signal(error):
                    raise
                self.step_aside(error)
            # The functions that are watched from now on may have been entered already.
            if self.builds_in != () and not call.results:
                self._unhooked_for(str(self.why_off)).refuse_if_forbidden()
        return call.results[-1] if call.results else call()

    def _turn_off(self, reason: str, feature: str | None) -> None:
        if self.why_off is not None:
            return
        self.why_off = f"{feature}: {reason}" if feature else reason
        self.undo()
        outcome = "is cached without one feature" if feature and self.builds_in == () else "keeps its own cache"
        _warn_once(f"kcache: {self.runtime} {outcome}: {self.why_off}")
        if self.builds_in is None:
            self._unhooked_for(self.why_off).doubt()
        for name in self._modules:
            self._watch_builds(name)

    def _watch_builds(self, module: str) -> None:
        """A runtime that is imported and compiles nothing has hidden nothing."""
        unhooked = self._unhooked_for(str(self.why_off))
        for target in self.builds_in or ():
            if target.startswith(f"{module}:"):
                try:
                    unhooked.watch(self._modules[module], target.partition(":")[2])
                except LookupError:
                    unhooked.doubt()

    def _unhooked_for(self, reason: str) -> Unhooked:
        return self._unhooked.setdefault(reason, Unhooked(self.runtime, reason))


def _is_from_a_signal(error: Exception) -> bool:
    """Whether a handler of the program's raised it, as for a timeout, while kcache's code happened to be running."""
    import signal  # noqa: PLC0415 (few jobs come here)

    handlers = [getattr(signal.getsignal(number), "__code__", None) for number in signal.valid_signals()]
    step = error.__traceback__
    while step is not None and step.tb_frame.f_code not in handlers:
        step = step.tb_next
    return step is not None


def _reason_for(error: Exception) -> str:
    return printable(str(error) if type(error) is LookupError else f"{type(error).__name__}: {error}")


@functools.cache  # all the features of a runtime that is too old have the same to say
def _warn_once(message: str) -> None:
    logger().warning("%s", message)
