"""The values that Triton's front end would read for a kernel, found without running it.

Triton's own hash leaves out many of them, such as a global dtype or a constant that is reached through a module.
Only values of the kinds that are listed here can be described in full. Any other raises UnknownValueError.
"""

import builtins
import inspect
import os
import struct
import sys
from collections import namedtuple
from collections.abc import Mapping
from hashlib import sha256
from types import FunctionType
from typing import Any

import triton
from triton.language import core

from .names import Chain, names_in

# `triton.runtime.jit` is the name of a decorator as well.
_jit = sys.modules["triton.runtime.jit"]
# Triton's hash of itself covers these, so what they define is known by its name.
_LANGUAGE_FOLDER = os.path.join(os.path.dirname(triton.__file__), "language", "")
_LIBRARY_MODULES = ("triton.language.", "triton._C.")
# Its functions tell of this host's GPU, or that there is none, whatever target the kernel is compiled for.
_ASKS_THE_DRIVER = "triton.language.target_info"
# The result of each depends on its arguments alone. `getattr` is left out, since it hides a chain from us.
_PURE_BUILTINS = {
    *("abs", "all", "any", "bool", "divmod", "enumerate", "float", "int", "isinstance", "len", "list", "max", "min"),
    *("pow", "print", "range", "reversed", "round", "sorted", "str", "sum", "tuple", "zip"),
}
_NAMED_TUPLE_MEMBERS = {*vars(namedtuple("Empty", "")), "__annotations__", "__orig_bases__"}
_NAMED_TUPLE_MEMBERS |= {"__firstlineno__", "__static_attributes__", "__annotate_func__"}
_ABSENT = object()


class UnknownValueError(Exception):
    """A kernel may read something that cannot be described in full."""


def digest_of_values(*values: object) -> bytes:
    """Return a hash of the values, and of all that the Triton functions among them may read."""
    describer = _Describer()
    try:
        described = describer.describe(values)
    except RecursionError:
        raise UnknownValueError("a value holds itself") from None
    # A program can hang a value on a function, and read it through a parameter, where no chain shows it.
    if hung := describer.attributes_read & describer.attributes_of_functions:
        raise UnknownValueError(f"it reads the attribute {min(hung)}, which may be a function's")
    return sha256(ascii(described).encode()).digest()


def outer_names(function: Any) -> set[str]:
    """Return the names of the globals and closure variables that a Triton function's own text may read."""
    closure = _closure(function.fn)
    names = {chain[0] for chain in names_in(function.src).chains}
    return {name for name in names if name in closure or name in function.__globals__}


class _Describer:
    """Turns values into nested lists of plain data, which are equal only where Triton sees no difference."""

    def __init__(self) -> None:
        self.attributes_read: set[str] = set()
        self.attributes_of_functions: set[str] = set()
        self._functions: dict[int, int] = {}  # the number of each function that was met, by its id
        self._full_names: dict[tuple[str, str], int] = {}

    def describe(self, value: Any) -> object:
        kind = type(value)
        if value is None or kind in (bool, int, str):
            return value
        if kind is float:
            return struct.pack("<d", value)  # as text, every NaN is the same
        if kind in (tuple, list):
            return [kind.__name__, *map(self.describe, value)]
        if kind is dict:
            return ["dict", *map(self.describe, value.items())]
        if kind is core.constexpr:
            return ["constexpr", self.describe(value.value)]
        if kind is core.dtype:
            return ["dtype", value.name]
        if _is_plain_named_tuple(value):
            return [kind.__name__, value._fields, *map(self.describe, value)]
        if kind is _jit.JITFunction or kind is getattr(_jit, "ConstexprFunction", None):
            return self._function(value)
        return ["library", _name_in_library(value)]

    def _function(self, function: Any) -> object:
        self.attributes_of_functions.update(vars(function))
        flags = self.describe([getattr(function, flag, None) for flag in ("noinline", "debug")])
        if _is_library_function(function.fn):
            return ["library", _name_in_library(function.fn), function.src, flags]
        if id(function) in self._functions:
            return ["again", self._functions[id(function)]]
        self._functions[id(function)] = len(self._functions)

        names = names_in(function.src)
        # Triton takes a decorated function's text from the one inside, and its globals from the one outside.
        if not names.are_all or type(function.fn) is not FunctionType or hasattr(function.fn, "__wrapped__"):
            raise UnknownValueError(f"{function.__name__} may reach values without naming them")
        self.attributes_read |= names.attributes
        # Triton takes two callees of one full name for the same. The name itself depends on how the program is run.
        full_name = (function.fn.__module__, function.fn.__qualname__)
        same_name = self._full_names.setdefault(full_name, len(self._full_names))
        # These were evaluated when the function was defined, so its text and its globals do not tell them.
        defaults = self.describe([function.fn.__defaults__, function.fn.__kwdefaults__])
        is_constant = [parameter.is_constexpr for parameter in getattr(function, "params", ())]
        closure = _closure(function.fn)
        reads = [self._chain(chain, closure, function.__globals__) for chain in names.chains]
        # Triton 3.2 looks in the globals even for the name of a closure variable.
        hidden = [chain for chain in names.chains if chain[0] in closure and chain[0] in function.__globals__]
        reads += [self._chain(chain, {}, function.__globals__) for chain in hidden]
        # A library may give tensors methods of its own, and no chain shows which of the attributes are a tensor's.
        methods = self.describe([_member_of_tensors(name) for name in sorted(names.attributes)])
        return [type(function).__name__, function.src, flags, same_name, defaults, is_constant, reads, methods]

    def _chain(self, chain: Chain, closure: Mapping[str, Any], module_globals: Mapping[str, Any]) -> object:
        name, *attributes = chain
        value = closure.get(name, module_globals.get(name, _ABSENT))
        if value is _ABSENT and name in vars(builtins) and name not in _PURE_BUILTINS:
            raise UnknownValueError(f"it calls {name}")
        while attributes and value is not _ABSENT and _only_holds_attributes(value):
            value = getattr(value, attributes.pop(0), _ABSENT)
        if value is _ABSENT:
            return ["absent", len(attributes)]
        return [len(attributes), self.describe(value)]


def _closure(function: FunctionType) -> dict[str, Any]:
    """A variable that has no value yet raises ValueError, and the kernel then counts by its IR."""
    cells = function.__closure__ or ()
    return {name: cell.cell_contents for name, cell in zip(function.__code__.co_freevars, cells, strict=True)}


def _member_of_tensors(name: str) -> object:
    """Return what the class of tensors has under this name, or the function that such a member forwards to."""
    member = vars(core.tensor).get(name)
    if isinstance(member, property):
        return member.fget
    if type(member) is FunctionType and member.__qualname__ == "_tensor_member_fn.<locals>.wrapper":
        return _closure(member)["fn"]
    return member


def _only_holds_attributes(value: object) -> bool:
    """Whether Triton takes an attribute from the value as Python does, and keeps nothing else of it."""
    if inspect.ismodule(value) or isinstance(value, type):
        return True
    # Triton unwraps its own values or passes them to their methods, and a method of plain data reads all of it.
    is_tritons = any(base.__module__.startswith("triton.") for base in type(value).__mro__)
    return not is_tritons and type(value) not in (bool, int, float, str, tuple, list, dict)


def _is_plain_named_tuple(value: Any) -> bool:
    """A named tuple with methods or constants of its own holds more than its fields."""
    kind = type(value)
    if kind.__bases__ != (tuple,) or not hasattr(kind, "_fields"):
        return False
    return _NAMED_TUPLE_MEMBERS.union(kind._fields).issuperset(vars(kind))


def _is_library_function(function: object) -> bool:
    """Go by where the code lies, since a wrapper takes on the name and the module of what it wraps."""
    if type(function) is not FunctionType or "<" in function.__qualname__:
        return False
    if not function.__code__.co_filename.startswith(_LANGUAGE_FOLDER):
        return False
    wrapped = getattr(function, "__wrapped__", None)
    return wrapped is None or _is_library_function(wrapped)


def _is_library_class(value: object) -> bool:
    if not isinstance(value, type) or not value.__module__.startswith(_LIBRARY_MODULES):
        return False
    return getattr(sys.modules.get(value.__module__), value.__qualname__, None) is value


def _name_in_library(value: Any) -> str:
    if _is_library_function(value) or _is_library_class(value):
        name = f"{value.__module__}.{value.__qualname__}"
        if value.__module__ == _ASKS_THE_DRIVER:
            return f"{name} on {sys.modules[_ASKS_THE_DRIVER].current_target()}"
        return name
    kind = type(value)
    if kind.__module__.startswith("triton._C.") and hasattr(kind, "__members__"):  # such as PropagateNan.ALL
        return f"{kind.__name__}.{value.name}"
    raise UnknownValueError(f"it reads a {kind.__name__} that is not Triton's own")
