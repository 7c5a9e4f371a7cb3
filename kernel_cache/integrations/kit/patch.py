"""Patch: one function of a runtime, replaced in a way that can be undone."""

import functools
import inspect
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any


class Call:
    """One call of a runtime's own function. It remembers how that ended."""

    def __init__(self, function: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        self.function = function
        self.arguments = arguments
        self.options = options
        self.results: list[Any] = []
        self.has_failed = False

    def __call__(self, /, **changes: Any) -> Any:
        """Make the call as it was meant, but for the parameters that are named."""
        if not changes:
            return self.with_arguments(*self.arguments, **self.options)
        bound = inspect.signature(self.function).bind(*self.arguments, **self.options)
        if unknown := changes.keys() - bound.signature.parameters.keys():
            raise LookupError(f"{self.function.__name__} no longer takes {min(unknown)}")
        bound.arguments.update(changes)
        result = self.with_arguments(*bound.args, **bound.kwargs)
        self.results.pop()  # it is no answer to the runtime's own call
        return result

    def with_arguments(self, /, *arguments: Any, **options: Any) -> Any:
        self.has_failed = True
        self.results.append(self.function(*arguments, **options))
        self.has_failed = False
        return self.results[-1]


class Patch:
    """Hands each call of a function or a method to `handle`. The modules of `package` that imported it do so too."""

    def __init__(self, owner: Any, name: str, handle: Callable[[Call], Any], package: str | None = None) -> None:
        self.owner = owner
        self.name = name
        self.stock = inspect.getattr_static(owner, name)
        original = function_at(owner, name)

        @functools.wraps(original)
        def patched(*arguments: Any, **options: Any) -> Any:
            return handle(Call(original, arguments, options))

        for method in ("cache_clear", "cache_info"):  # `wraps` leaves out those of a cached function
            if hasattr(original, method):
                setattr(patched, method, getattr(original, method))
        self._patched = patched if original is self.stock else type(self.stock)(patched)
        self._package = package if isinstance(owner, ModuleType) else None
        # No other module has a copy of a function whose own import is only just ending, and to look takes 2 ms.
        is_new = getattr(getattr(owner, "__spec__", None), "_initializing", False)
        self._swap(self.stock, self._patched, None if is_new else self._package)

    def is_in_place(self) -> bool:
        return inspect.getattr_static(self.owner, self.name, None) is self._patched

    def undo(self) -> None:
        self._swap(self._patched, self.stock, self._package)

    def _swap(self, old: Any, new: Any, package: str | None) -> None:
        if package is not None:
            for name, module in list(sys.modules.items()):
                if name.partition(".")[0] == package and getattr(module, "__dict__", {}).get(self.name) is old:
                    setattr(module, self.name, new)
        # What the program has put over our function stays.
        if inspect.getattr_static(self.owner, self.name, None) is old:
            setattr(self.owner, self.name, new)


def function_at(owner: Any, name: str) -> Any:
    """Return a function, or the plain function of any kind of method."""
    attribute = inspect.getattr_static(owner, name)
    return attribute.__func__ if isinstance(attribute, (classmethod, staticmethod)) else attribute


def locate(module: ModuleType, paths: str) -> tuple[Any, str]:
    """Return the owner and the name of `Class.method` or the like. Of several, with `|` between, the first will do."""
    for path in paths.split("|"):
        *owners, name = path.split(".")
        owner: Any = module
        for part in owners:
            owner = getattr(owner, part, None)
        if getattr(owner, name, None) is not None:
            return owner, name
    raise LookupError(f"{module.__name__} has no {paths.replace('|', ' or ')}")


def by_name(patch: Callable[..., Any], owner: Any, name: str, knows: str | None) -> Callable[[Call], Any]:
    """Return a function that gives `patch` a call and the arguments that it names, or raise if they are not there."""
    wanted = list(inspect.signature(patch).parameters.values())[1:]
    if not wanted and knows is None:
        return patch  # a native function may have no signature
    signature = inspect.signature(function_at(owner, name))
    takes_all = any(each.kind is each.VAR_KEYWORD for each in wanted)
    named = {each.name: each.default is each.empty for each in wanted if each.kind is not each.VAR_KEYWORD}
    for parameter, is_required in named.items():
        if is_required and parameter not in signature.parameters:
            raise LookupError(f"{name} no longer takes {parameter}")
    for parameter in signature.parameters:
        if knows is not None and parameter not in (*named, *knows.split()):
            raise LookupError(f"{name} takes {parameter}, which kcache does not know")

    def handle(call: Call) -> Any:
        try:
            bound = signature.bind(*call.arguments, **call.options)
        except TypeError:
            return call()  # the mistake is the caller's, and the runtime words it
        bound.apply_defaults()
        return patch(call, **{each: value for each, value in bound.arguments.items() if takes_all or each in named})

    return handle
