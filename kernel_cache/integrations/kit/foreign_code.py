"""ForeignCode: what a program or a library has put into a runtime, whose version then no longer says what it does."""

import functools
import os
import sys
from collections.abc import Iterable, Iterator
from hashlib import sha256
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from kernel_cache.integrations.kit.closures import defaults_and_closure_of

_CACHED_FUNCTION: Any = type(functools.cache(print))


class _Searched(NamedTuple):
    """What a module or a class held when it was last searched."""

    attributes: dict[str, Any]  # held, so that no id is used again
    identities: list[int]
    patches: list[str]
    classes: list[str]  # those that are defined in it


class _Walk(NamedTuple):
    """The state of one description."""

    names: set[str]  # all that the foreign functions mention
    seen: dict[object, object]  # with the objects, so that no id is used again
    is_in_a_function: bool


class ForeignCode:
    """Tells a runtime's own code from other code. `own_packages` are the runtime and what it imports."""

    def __init__(self, own_packages: Iterable[str]) -> None:
        self._own_packages = {*own_packages, "kernel_cache", *sys.stdlib_module_names}
        self._is_own = functools.cache(self._is_in_own_package)
        self._searched: dict[str, _Searched] = {}

    def digest_of_patches(self, package: str) -> bytes:
        """Return a hash of the foreign functions and classes that stand in the package's modules, or in its classes."""
        patches: dict[str, object] = {}
        for name, module in list(sys.modules.items()):
            if module is not None and (name == package or name.startswith(f"{package}.")):
                patches.update(self._patches_in(name, module))
        return sha256(ascii(sorted(patches.items())).encode()).digest()

    def is_foreign(self, value: Any) -> bool:
        """Whether a function, a class, or the class of an object was defined outside the runtime's own packages."""
        if not isinstance(value, FunctionType):
            return not self._is_own(value.__module__ if isinstance(value, type) else type(value).__module__)
        # A wrapper takes on the `__module__` of what it wraps, but keeps its own globals.
        module = value.__globals__.get("__name__", "")
        if self._is_own(module):
            return False
        # What `namedtuple` and its like generate has neither a file nor a module.
        return module in sys.modules or not value.__code__.co_filename.startswith("<")

    def is_own_function(self, value: Any) -> bool:
        """Whether this is a function of the runtime's, perhaps behind `functools.cache`, and no wrapper around one."""
        function = vars(value)["__wrapped__"] if type(value) is _CACHED_FUNCTION else value
        return isinstance(function, FunctionType) and not self.is_foreign(function)

    def describe(self, value: Any) -> list[object]:
        """Return the code of a function or a class, and the values that it names, in a form that `repr` tells apart."""
        # One function may hand an object to another, so the walk is repeated until it learns of no new name.
        names: set[str] = set()
        while True:
            known = len(names)
            description = list(self._describe(value, _Walk(names, {}, is_in_a_function=False)))
            if len(names) == known:
                return description

    def _is_in_own_package(self, module: object) -> bool:
        return str(module).partition(".")[0] in self._own_packages

    def _patches_in(self, place: str, owner: Any) -> Iterator[tuple[str, object]]:
        # A runtime has tens of thousands of attributes, so an owner is searched again only when one is another object.
        attributes = dict(vars(owner))
        identities = list(map(id, attributes.values()))
        found = self._searched.get(place)
        if found is None or found.identities != identities:
            found = self._searched[place] = self._search(place, attributes, identities)
        for name in found.patches:
            yield f"{place}.{name}", self.describe(attributes[name])
        for name in found.classes:
            yield from self._patches_in(f"{place}.{name}", attributes[name])

    def _search(self, place: str, attributes: dict[str, Any], identities: list[int]) -> _Searched:
        found = _Searched(attributes, identities, [], [])
        for name, value in attributes.items():
            if not callable(value) and type(value) not in (classmethod, property):
                continue
            if self._is_patch(value):
                found.patches.append(name)
            elif isinstance(value, type) and f"{value.__module__}.{value.__qualname__}" == f"{place}.{name}":
                found.classes.append(name)
        return found

    def _is_patch(self, value: Any) -> bool:
        if type(value) is FunctionType:  # most are, and there are thousands
            return self.is_foreign(value)
        return any(self.is_foreign(part) and _is_written_in_python(part) for part in _functions_in(value) or [value])

    def _describe(self, value: Any, walk: _Walk) -> Iterator[object]:
        """Of an object that a function reads, only the attributes count which some foreign function mentions."""
        if (id(value), walk.is_in_a_function) in walk.seen:
            return
        walk.seen[id(value), walk.is_in_a_function] = value
        if isinstance(value, str):
            yield value, os.environ.get(value) if value.isidentifier() else None
        elif isinstance(value, CodeType):
            yield value.co_code, value.co_names, list(self._describe(value.co_consts, walk))
        elif isinstance(value, (set, frozenset)):
            yield sorted(map(repr, value))
        elif isinstance(value, (dict, list, tuple)):
            items = value.items() if isinstance(value, dict) else value
            yield [list(self._describe(item, walk)) for item in items]
        elif isinstance(value, FunctionType) and self.is_foreign(value):
            used = list(_names_in(value.__code__))
            walk.names.update(used)
            read = [value.__globals__.get(name) for name in used]
            parts = [value.__code__, value.__kwdefaults__, defaults_and_closure_of(value), read]
            yield from self._describe(parts, _Walk(walk.names, walk.seen, is_in_a_function=True))
        elif functions := _functions_in(value):
            bound = [getattr(value, name, None) for name in ("__self__", "args", "keywords")]
            yield from self._describe([functions, bound], walk)
        elif self.is_foreign(value) or (isinstance(value, ModuleType) and not self._is_own(value.__name__)):
            attributes = dict(getattr(value, "__dict__", {}))
            if walk.is_in_a_function:
                # Python itself calls a class's special methods, such as `__call__`.
                attributes = {
                    name: each
                    for name, each in attributes.items()
                    if name in walk.names or (isinstance(each, FunctionType) and name.endswith("__"))
                }
            bases = value.__bases__ if isinstance(value, type) else type(value)
            yield from self._describe([attributes, bases], walk)
        elif isinstance(value, ModuleType):
            yield value.__name__
        elif isinstance(value, FunctionType):
            yield f"{value.__module__}.{value.__qualname__}"
        else:
            yield repr(value).partition(" at 0x")[0]


def _is_written_in_python(value: Any) -> bool:
    """A runtime's native functions and classes may name a module such as `nanobind`, though they are its own."""
    if isinstance(value, FunctionType):
        return True
    kind = value if isinstance(value, type) else type(value)
    return any(isinstance(member, FunctionType) for base in kind.__mro__ for member in vars(base).values())


def _functions_in(value: Any) -> list[Any]:
    """Return what one of Python's own wrappers calls, and nothing for any other value."""
    kind = type(value)
    if kind in (MethodType, staticmethod, classmethod):
        return [value.__func__]
    if kind is functools.partial:
        return [value.func]
    if kind is property:
        return [value.fget, value.fset]
    return []


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
        elif isinstance(constant, str):  # it may be given to `getattr`
            yield constant
