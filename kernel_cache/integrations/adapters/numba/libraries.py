"""Which code a Numba key may hold by its name alone, because a version in the key stands for it."""

import sys
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType, ModuleType, WrapperDescriptorType
from typing import Any

_VERSIONED = frozenset({"numba", "llvmlite", "numpy"})
_STANDARD = frozenset(
    "builtins math cmath operator _operator random _random heapq _heapq array itertools functools _functools "  # noqa: SIM905
    "collections _collections abc enum typing types numbers dataclasses reprlib contextlib copy re string "
    "textwrap".split()
)
_LIBRARIES = _VERSIONED | _STANDARD

# No key holds a class's annotations, which may name anything. So only a few functions of these are pure.
_READERS_OF_ANNOTATIONS = ("dataclasses", "typing")
_PURE_WITH_ANNOTATIONS = frozenset({"asdict", "astuple", "cast", "replace", "_replace"})

# Python that runs during a compile, such as the body of an `@overload`, could read files, variables or the clock.
# So it may use only what follows, whose results depend on nothing but their arguments.
_PURE_MODULES = tuple(
    f"{name}."
    for name in (
        *(_STANDARD - {"builtins", "random", "_random", *_READERS_OF_ANNOTATIONS}),
        "llvmlite.ir",
        *("numba.core", "numba.cpython", "numba.experimental", "numba.extending", "numba.misc.special"),
        *("numba.np.arraymath", "numba.np.arrayobj", "numba.np.linalg", "numba.np.numpy_support", "numba.np.types"),
        *("numba.np.unsafe", "numba.parfors", "numba.stencils", "numba.typed", "numba.types"),
    )
)
_PURE_BUILTINS = frozenset(
    "__build_class__ abs all any bin bool bytearray bytes callable chr classmethod complex dict divmod enumerate "  # noqa: SIM905
    "filter float format frozenset getattr hasattr hash hex int isinstance issubclass iter len list map max min next "
    "object oct ord pow print property range repr reversed round set slice sorted staticmethod str sum super tuple "
    "type zip NoneType function".split()
)
# Those that Numba can compile are pure too.
_PURE_NUMPY = frozenset({"can_cast", "dtype", "issubdtype", "ndarray", "promote_types", "result_type"})
# These lie in pure modules, and lead to the settings or to addresses in this process.
_OF_THIS_PROCESS = frozenset({"numba.core", "numba.core.config", "numba.core.extending.get_cython_function_address"})


def loaded(name: str) -> Any:
    """Return a module that Numba has imported by now."""
    return sys.modules[name]


def derives_from(kind: type, *bases: type) -> bool:
    """A quick `issubclass`. Numba's templates are abstract classes, for which that asks thousands of subclasses."""
    return not set(bases).isdisjoint(kind.__mro__)


def module_of(value: Any) -> str:
    """Return the name of the module that defines a function or class, or an object's class."""
    if isinstance(value, ModuleType):
        return value.__name__
    if isinstance(value, FunctionType):
        # `functools.wraps` gives a function the `__module__` of another.
        return str(value.__globals__.get("__name__"))
    if isinstance(value, BuiltinFunctionType) and value.__module__ is None:
        return module_of(type(value.__self__))
    if isinstance(value, (type, BuiltinFunctionType)):
        return str(value.__module__)
    numpy = loaded("numpy")
    if isinstance(value, numpy.ufunc) and getattr(numpy, value.__name__, None) is not value:
        return str(getattr(value, "__module__", None))  # SciPy's ufuncs are of NumPy's class too
    if type(value).__name__ in ("method", "cython_function_or_method"):
        return str(value.__module__)
    return module_of(type(value))


def is_library(value: Any) -> bool:
    return module_of(value).partition(".")[0] in _LIBRARIES


def is_told_by_name(value: Any) -> bool:
    """Whether the name of this callable of a library says what it is.

    It does not for a method that is bound to an object, or for a wrapper such as `lru_cache` or `np.vectorize` makes.
    """
    if isinstance(value, (type, FunctionType, MethodDescriptorType, WrapperDescriptorType)):
        return True
    if type(value).__name__ == "cython_function_or_method":
        return True
    if isinstance(value, BuiltinFunctionType) and isinstance(value.__self__, (type(None), type, ModuleType)):
        return True
    for module in (module_of(value), str(getattr(value, "__module__", None))):
        if module.partition(".")[0] in _LIBRARIES and getattr(sys.modules.get(module), value.__name__, None) is value:
            return True
    return False


def full_name(value: Any) -> str:
    if isinstance(value, ModuleType):
        return value.__name__
    if isinstance(value, FunctionType):
        return f"{module_of(value)}.{value.__code__.co_qualname}"
    name = getattr(value, "__qualname__", None) or getattr(value, "__name__", None) or type(value).__qualname__
    return f"{module_of(value)}.{name}"


def is_pure(value: Any) -> bool:
    """Whether Python that runs during a compile may use this module, class or function of a library."""
    module = module_of(value)
    if full_name(value) in _OF_THIS_PROCESS:
        return False
    if f"{module}.".startswith(_PURE_MODULES):
        return True
    if isinstance(value, ModuleType):
        return False
    if isinstance(value, type) and issubclass(value, (BaseException, loaded("numpy").generic)):
        return True
    if module in _READERS_OF_ANNOTATIONS:
        is_class_or_method = not isinstance(value, FunctionType) or "." in value.__code__.co_qualname
        return is_class_or_method or value.__name__ in _PURE_WITH_ANNOTATIONS
    if module == "builtins":
        return value.__name__ in _PURE_BUILTINS
    if module.partition(".")[0] != "numpy" or module.startswith("numpy.random"):
        return False
    return value.__name__ in _PURE_NUMPY or _is_compiled_by_numba(value)


def _is_compiled_by_numba(function: Any) -> bool:
    context = loaded("numba.core.registry").cpu_target.typing_context
    templates = getattr(context._get_global_type(function), "templates", ())  # noqa: SLF001 (Numba has no public way)
    return any(is_library(getattr(template, "_overload_func", template)) for template in templates)
