"""Describing the values that a Numba compile takes in. Only the kinds that are listed here have a description."""

import enum
import functools
import struct
import weakref
from collections import OrderedDict, defaultdict
from hashlib import sha256
from types import CodeType, MappingProxyType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from .extensions import Extensions
from .libraries import derives_from, full_name, is_library, is_pure, is_told_by_name, loaded, module_of

# Numba takes the address of a larger array, and not its contents.
_LARGEST_FROZEN_ARRAY = 10**6
_PLAIN = (type(None), type(...), type(NotImplemented), bool, int, str, bytes, range)
_MAPPINGS = (dict, OrderedDict, defaultdict, MappingProxyType)
_CODE_FIELDS = (
    *("co_name", "co_code", "co_consts", "co_names", "co_varnames", "co_freevars", "co_cellvars", "co_flags"),
    *("co_argcount", "co_posonlyargcount", "co_kwonlyargcount", "co_exceptiontable"),
)


class UnknownInputError(Exception):
    """Something may shape the compile in a way that no key can hold. The message names it."""


class NotImportedError(UnknownInputError):
    """The code imports something that is not there yet. Once it has run, a later key can hold that."""


class Use(enum.Enum):
    """How a compile uses a function or a value."""

    BODY = enum.auto()  # Numba compiles this function's own code
    COMPILED = enum.auto()  # compiled code calls it, or Numba freezes it into that code
    RUN = enum.auto()  # Python runs it or reads it during the compile, as with the body of an `@overload`


class Definition(NamedTuple):
    """A function, a class or the like. They may refer to each other in circles, so each is described on its own."""

    value: Any
    use: Use


class Description:
    """One value as text, in which a number stands for each of its `definitions`."""

    def __init__(self, value: Any, use: Use, extensions: Extensions) -> None:
        self.definitions: list[Definition] = []
        self.library_modules: set[str] = set()
        # Whether it has a Numba type that is equal to no type in another process, such as a jitclass's.
        self.has_type_of_this_process = False
        self._use, self._extensions = use, extensions
        self._open: set[int] = set()
        self.text = self._describe(value)

    def _describe(self, value: Any) -> str:
        kind = type(value)
        if kind in _PLAIN:
            return repr(value)
        if kind in (float, complex):
            return kind.__name__ + struct.pack("dd", value.real, value.imag).hex()
        if id(value) in self._open:
            raise UnknownInputError(f"a {kind.__name__} that holds itself")
        self._open.add(id(value))
        text = self._container(value) or self._of_numpy(value) or self._of_numba(value) or self._of_python(value)
        self._open.remove(id(value))
        return text

    def _all(self, label: str, *values: Any) -> str:
        return f"{label}({','.join(map(self._describe, values))})"

    def _container(self, value: Any) -> str | None:
        kind = type(value)
        if kind in (tuple, list):
            return self._all(kind.__name__, *value)
        if kind in (set, frozenset):
            return f"set({','.join(sorted(map(self._describe, value)))})"
        if kind in _MAPPINGS:
            return self._all(kind.__name__, getattr(value, "default_factory", None), *value.items())
        if kind is slice:
            return self._all("slice", value.start, value.stop, value.step)
        if kind is CodeType:
            return self._all("code", *(getattr(value, field) for field in _CODE_FIELDS))
        if isinstance(value, tuple) and hasattr(kind, "_fields"):
            return self._all("namedtuple", kind, getattr(value, "__dict__", None), *value)
        return None

    def _of_numpy(self, value: Any) -> str | None:
        numpy = loaded("numpy")
        if isinstance(value, numpy.dtype):
            return self._all("dtype", repr(value), value.metadata)
        if not isinstance(value, (numpy.ndarray, numpy.generic)):
            return None
        if not is_library(value) or value.dtype.hasobject:
            raise UnknownInputError("an array of objects, or of a class of its own")
        if value.nbytes > _LARGEST_FROZEN_ARRAY:
            raise UnknownInputError("a large array")
        layout = value.shape, value.strides, value.flags.aligned
        return self._all("array", full_name(type(value)), value.dtype, layout, sha256(value.tobytes()).hexdigest())

    def _of_numba(self, value: Any) -> str | None:
        templates = loaded("numba.core.typing.templates")
        if isinstance(value, loaded("numba.core.types").Type):
            return self._numba_type(value)
        if isinstance(value, templates.Signature):
            return self._all("signature", value.return_type, value.args, value.recvr)
        if derives_from(type(value), templates.FunctionTemplate, templates.AttributeTemplate):
            return self._all("template", type(value))
        if isinstance(value, loaded("numba.core.cpu_options").AbstractOptionValue):
            return self._all("option", type(value), _state_of(value))
        if isinstance(value, (loaded("llvmlite.ir").Type, loaded("llvmlite.ir").Constant)):
            return self._all("llvm", str(value))
        if isinstance(value, jitted_classes()):
            return self._definition(value)
        return None

    def _numba_type(self, value: Any) -> str:
        types = loaded("numba.core.types")
        if isinstance(value, (types.ClassType, types.DeferredType, types.Dispatcher, types.Function, types.Generator)):
            self.has_type_of_this_process = True
        if isinstance(value, (types.ClassType, types.DeferredType)):
            return self._definition(value)
        if isinstance(value, types.ClassInstanceType):
            return self._all("instance", value.class_type)
        if isinstance(value, types.Omitted):
            return self._all("omitted", value.value)
        if is_library(value):
            # Numba tells its types apart by their keys. Their names may hold addresses and paths.
            return self._all(full_name(type(value)), value.key)
        state = {name: each for name, each in vars(value).items() if name != "_code"}
        return self._all("type", type(value), state)

    def _of_python(self, value: Any) -> str:
        kind = type(value)
        if isinstance(value, ModuleType):
            return self._module(value)
        if isinstance(value, enum.Enum):
            return self._member(value)
        if isinstance(value, weakref.ref):
            return self._all("weak", value())
        if kind in (staticmethod, classmethod):
            return self._all(kind.__name__, value.__func__)
        if kind is property:
            return self._all("property", value.fget, value.fset)
        if kind is functools.partial:
            return self._all("partial", value.func, value.args, value.keywords)
        if kind is MethodType and not (is_library(value) and is_told_by_name(value)):
            return self._all("method", value.__func__, value.__self__)
        if kind is object:
            return "object"
        if self._extensions.of(value):
            return self._definition(value)
        if is_plain_object(value):
            return self._all("object", kind, _state_of(value))
        if callable(value) and hasattr(value, "__name__"):
            return self._function_or_class(value)
        raise UnknownInputError(f"an object of the class {full_name(kind)}")

    def _member(self, member: enum.Enum) -> str:
        attributes = {}
        if self._use is Use.RUN:  # compiled code can read only the value
            attributes = {name: each for name, each in vars(member).items() if not is_kept_by_enum(name)}
        return self._all("member", type(member), member.name, member.value, attributes)

    def _function_or_class(self, value: Any) -> str:
        name = full_name(value)
        is_made_at_run_time = "<locals>" in name or module_of(value) in ("abc", "types")
        if isinstance(value, type) and module_of(value) == "numba.core.typing.templates":
            is_made_at_run_time = getattr(loaded(value.__module__), value.__name__, None) is not value
        if not is_library(value) or is_made_at_run_time:
            return self._definition(value)
        if not is_told_by_name(value):
            raise UnknownInputError(f"the wrapper or bound method {value.__name__}")
        return self._library(value)

    def _library(self, value: Any) -> str:
        if self._use is Use.RUN and not is_pure(value):
            raise UnknownInputError(full_name(value))
        self.library_modules.add(module_of(value))
        return self._all("library", full_name(value))

    def _module(self, module: ModuleType) -> str:
        """The code passes this module on, so we cannot tell which of its names are read."""
        if is_library(module):
            return self._library(module)
        if "__getattr__" in vars(module) or type(module) is not ModuleType:
            raise UnknownInputError(f"all of the module {module.__name__}")
        return self._definition(module)

    def _definition(self, value: Any) -> str:
        self.definitions.append(Definition(value, self._use))
        return f"#{len(self.definitions)}"


@functools.cache
def jitted_classes() -> tuple[type, ...]:
    """Return the classes of what Numba's decorators give."""
    return (
        loaded("numba.core.dispatcher").Dispatcher,
        loaded("numba.core.ccallback").CFunc,
        vars(loaded("numba.core.extending"))["_Intrinsic"],
        loaded("numba.np.ufunc.ufunc_base").UfuncBase,
        loaded("numba.stencils.stencil").StencilFunc,
    )


def is_kept_by_enum(name: str) -> bool:
    """Whether the `enum` module reserves this name of an attribute, as it does `_value_`."""
    return name.startswith("_") and name.endswith("_")


def is_plain_object(value: Any) -> bool:
    """Whether the value is an instance of the program's own classes, with all of its state in its attributes."""
    classes = type(value).__mro__[:-1]
    return bool(classes) and all(kind is SimpleNamespace or _is_plain_class(kind) for kind in classes)


def _is_plain_class(kind: type) -> bool:
    if is_library(kind) and full_name(kind) not in ("abc.ABC", "typing.Generic"):
        return False
    # Only a class statement makes one of these. A class that is written in C has state that no attribute shows.
    return "__slots__" in vars(kind) or any("__weakref__" in vars(base) for base in kind.__mro__)


def _state_of(value: Any) -> Any:
    """Return an object's attributes, with those in slots."""
    return object.__getstate__(value)
