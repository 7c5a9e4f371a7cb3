"""Code that a program or a library has added to torch's compiler. torch's keys know only torch's own files.

Whatever was added, it must be reachable from a module of the compiler, so those modules are searched for code from
elsewhere. There are two kinds:

  registered   a lowering, a decomposition, a pattern or a pass, in one of torch's tables or settings. It is written
               to shape graphs, from anything that it can read, so a graph that it may shape is not shared.
  replaced     a function or a class in the place of one of torch's. That is another torch, so it counts by its code.
"""

import functools
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any

from kernel_cache import ForeignCode, UncacheableError
from kernel_cache.integrations.kit.closures import defaults_and_closure_of

# The namespaces of the operators that torch itself defines, traces and lowers.
OWN_OPERATORS = ("aten", "prims")
# Whatever is neither torch's, nor from a package that its compiler imports.
FOREIGN = ForeignCode(
    [
        *("torch", "torchgen", "functorch", "triton", "sympy", "mpmath", "numpy", "networkx", "jinja2", "optree"),
        *("filelock", "tabulate", "tqdm", "typing_extensions"),
    ]
)
# torch runs this pass before it makes a key, unless the pass has a `uuid` to put in the key.
_SETTINGS_BEFORE_THE_KEY = ("pre_grad_custom_pass",)

# torch has about 15,000 functions. One that held nothing from elsewhere is not searched again for the next graph.
_searched_functions: dict[int, object] = {}


class Additions:
    """Searches for code from elsewhere that could shape a graph, which has these `operators` by name.

    Each method raises UncacheableError for registered code. `replaced` describes the replacements, by their places.
    """

    def __init__(self, operators: Collection[str]) -> None:
        self.replaced: dict[str, list[object]] = {}
        self._operators = operators
        self._seen: dict[int, object] = {}  # with the objects, so that no id is used again

    def search_modules(self, packages: tuple[str, ...], modules: tuple[str, ...] = ()) -> None:
        """Search what is loaded of the `modules`, of the `packages`, and of the modules in those packages."""
        inside = tuple(f"{package}." for package in packages)
        for name, module in list(sys.modules.items()):
            if module is None or not (name in packages or name in modules or name.startswith(inside)):
                continue
            if hasattr(type(module), "save_config"):
                self._search_settings(name, module)
            else:
                self._search_attributes(name, module)
        _searched_functions.update((at, each) for at, each in self._seen.items() if type(each) is FunctionType)

    def search(self, place: str, value: Any) -> None:
        """Search a table, or a function of torch's, which may wrap one from elsewhere."""
        pending = [value]
        while pending:
            value = pending.pop()
            find_parts = _parts_finder(type(value))
            if find_parts is None or id(value) in _searched_functions or id(value) in self._seen:
                continue
            self._seen[id(value)] = value
            if callable(value) and FOREIGN.is_foreign(value):
                raise UncacheableError(f"{_name_of(value)} is in {place}, and torch's key does not cover it")
            if isinstance(value, dict):
                entries = [each for each in list(value.items()) if id(each[1]) not in _searched_functions]
                pending += [entry for key, entry in entries if self._may_apply(key)]
            else:
                pending += find_parts(value)

    def _search_attributes(self, place: str, owner: Any) -> None:
        for name, value in list(vars(owner).items()):
            if id(value) in _searched_functions or _parts_finder(type(value)) is None:
                continue
            # These are Python's builtins, and what Dynamo installs beside a function that it has compiled.
            if name.startswith("__") and isinstance(owner, ModuleType):
                continue
            if isinstance(value, (staticmethod, classmethod)):
                value = value.__func__
            if callable(value) and FOREIGN.is_foreign(value):
                self.replaced[f"{place}.{name}"] = FOREIGN.describe(value)
            elif not isinstance(value, type):
                self.search(f"{place}.{name}", value)
            elif value.__module__ == place:  # any other class is searched with its own module
                self._search_attributes(f"{place}.{name}", value)

    def _search_settings(self, place: str, settings: Any) -> None:
        """torch's key holds a function only by its name. An object with a `uuid` is the program's own key."""
        for name, setting in settings_in(settings):
            values = setting if isinstance(setting, (list, tuple)) else [setting]
            if name not in _SETTINGS_BEFORE_THE_KEY:
                self.search(f"{place}.{name}", [value for value in values if not hasattr(value, "uuid")])

    def _may_apply(self, key: Any) -> bool:
        """An entry for another library's operator shapes only the graphs that have that operator."""
        if isinstance(key, tuple) and key:  # a pattern is filed under the kind of its node, and then its operator
            key = key[-1]
        name = operator_name(key)
        return name is None or name in self._operators or name.partition("::")[0] in OWN_OPERATORS


def settings_in(config: Any) -> Iterator[tuple[str, Any]]:
    """Yield the names and values in one of torch's `config` modules. To read a deprecated one would warn."""
    for name, entry in vars(config)["_config"].items():
        if not getattr(entry, "deprecated", False):
            yield name, getattr(config, name)


def operator_name(value: Any) -> str | None:
    """Return a name such as `aten::add` for an operator or for one of its overloads, and None for anything else."""
    operators = sys.modules["torch._ops"]
    if isinstance(value, operators.OpOverload):
        value = value.overloadpacket
    if isinstance(value, operators.OpOverloadPacket):
        return str(vars(value)["_qualified_op_name"])
    return None


def _finder_for(kind: type) -> Callable[[Any], Iterable[Any]] | None:
    """Return the function that lists what an object of this kind holds, or None if it can lead to no code."""
    if issubclass(kind, (dict, list, tuple)):
        return list
    if issubclass(kind, FunctionType):
        return defaults_and_closure_of
    if issubclass(kind, (MethodType, staticmethod, classmethod)):
        return lambda method: [method.__func__]
    if issubclass(kind, functools.partial):
        return lambda partial: [partial.func, partial.args, partial.keywords]
    if kind.__module__ == "torch._inductor.pattern_matcher" and kind.__name__.endswith(("Pass", "Entry")):
        return lambda patterns: vars(patterns).values()
    if kind.__module__ == "torch._ops" and kind.__name__ == "OpOverload":
        return lambda operator: operator.py_kernels.values() if operator.namespace in OWN_OPERATORS else []
    if any("__call__" in vars(base) for base in kind.__mro__):
        return lambda _callable: []
    return None


# The search asks this about a hundred thousand objects, of a few hundred kinds.
_parts_finder: Callable[[type], Callable[[Any], Iterable[Any]] | None] = functools.cache(_finder_for)


def _name_of(value: Any) -> str:
    named = value if isinstance(value, (type, FunctionType)) else type(value)
    return f"{named.__module__}.{named.__qualname__}"
