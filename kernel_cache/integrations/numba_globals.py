"""What a jitted function takes from outside its own code. Numba freezes it, and leaves it out of its key."""

import enum
from collections.abc import Iterator
from hashlib import sha256
from types import CodeType, FunctionType, ModuleType
from typing import Any

# Their versions are in the key.
_LIBRARIES = ("builtins", "math", "numba", "numpy")


def hash_of_globals(function: FunctionType) -> str:
    """Return a hash of the constants and arrays that the function reads, and of the functions that it calls."""
    return sha256(repr(list(_describe(function, (), set()))).encode(errors="backslashreplace")).hexdigest()


def _describe(value: Any, names: tuple[str, ...], seen: set[object]) -> Iterator[object]:
    """`names` are those that the code uses, and so the attributes that it may take from a module."""
    value = getattr(value, "__dict__", {}).get("py_func", value)  # what `njit` wraps
    if value is None or isinstance(value, (int, float, complex, str, bytes, enum.Enum)):
        yield value
    elif isinstance(value, (tuple, list)):
        yield [list(_describe(item, names, seen)) for item in value]
    elif isinstance(value, frozenset):
        yield sorted(map(repr, value))
    elif isinstance(value, enum.EnumType):
        yield list(value.__members__.values())
    elif type(value).__module__ == "numpy" and hasattr(value, "tobytes"):
        yield str(value.dtype), value.shape, sha256(value.tobytes()).hexdigest()
    elif isinstance(value, CodeType):
        yield value.co_code, value.co_names, list(_describe(value.co_consts, names, seen))
    elif isinstance(value, ModuleType) and _is_new(value.__name__, (value, names), seen):
        yield from ((name, list(_describe(vars(value)[name], names, seen))) for name in names if name in vars(value))
    elif isinstance(value, FunctionType) and _is_new(value.__module__ or "", value, seen):
        used = tuple(dict.fromkeys(_names_in(value.__code__)))
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        read = [value.__globals__[name] for name in used if name in value.__globals__]
        yield from _describe([value.__code__, value.__defaults__, cells, read], used, seen)
    else:
        yield getattr(value, "__name__", type(value).__name__)


def _is_new(module: str, what: object, seen: set[object]) -> bool:
    is_new = module.partition(".")[0] not in _LIBRARIES and what not in seen
    seen.add(what)
    return is_new


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
