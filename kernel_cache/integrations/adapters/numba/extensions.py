"""What the program has added to Numba: overloads, lowerings, data models, rewrites and their like.

Numba's decorators all end in a few tables, so we read those, and not the decorators.
"""

import functools
import weakref
from collections.abc import Iterable, Iterator, Sequence
from types import FunctionType, MethodType
from typing import Any, NamedTuple

from kernel_cache.integrations.kit.closures import closure_of

from .libraries import derives_from, full_name, is_library, is_told_by_name, loaded, module_of


class Extension(NamedTuple):
    """One row of a table: for `key`, such as a function or a type, Numba turns to `implementation`."""

    table: str
    key: Any
    implementation: Any
    place: int  # among the key's rows, where the first that fits is taken


class _Verdict(NamedTuple):
    row: Any  # held, so that its id is not used again
    owner: Any  # the program's object in the row's key, if any
    is_foreign: bool


_verdicts: dict[tuple[int, int], _Verdict] = {}


class Extensions:
    """The extensions as they are now. The caller holds Numba's compiler lock."""

    def __init__(self, target: Any) -> None:
        # These extend Python, NumPy or Numba itself, so any compile may use them without naming them.
        self.general: list[Extension] = []
        self._by_owner: dict[int, list[Extension]] = {}
        verdicts = {}
        of_libraries: dict[int, Any] = {}
        for table, key, rows in _tables(target):
            for place, row in enumerate(rows):
                identity = id(key), id(row)
                verdict = _verdicts.get(identity) or _judge(table, key, row, of_libraries)
                verdicts[identity] = verdict
                if verdict.owner is not None:
                    self._by_owner.setdefault(id(verdict.owner), []).append(_extension(table, key, row, place))
                elif verdict.is_foreign:
                    self.general.append(_extension(table, key, row, place))
        _verdicts.clear()
        _verdicts.update(verdicts)
        # The order of a table's keys changes with what Numba has imported so far.
        self.general.sort(key=_sorting_name)

    def of(self, owner: Any) -> list[Extension]:
        """Return those for a function or class of the program. Only a compile that meets it can use them."""
        return self._by_owner.get(id(owner), [])


def _tables(target: Any) -> Iterator[tuple[str, Any, Iterable[Any]]]:
    """Yield each table's name with each of its keys, and that key's rows."""
    typing, lowering = vars(target.typing_context), vars(target)
    dispatcher_type = loaded("numba.core.types").Dispatcher
    for key, numba_type in list(typing["_globals"].items()):
        if isinstance(key, weakref.ref):
            key = key()
        if not derives_from(type(numba_type), dispatcher_type):  # each jitted function has such a row
            yield "typing", key, getattr(numba_type, "templates", (numba_type,))
    for name in ("_functions", "_attributes"):
        for key, templates in list(typing[name].items()):
            yield "typing", key, templates
    for name in ("_defns", "_getattrs", "_setattrs"):
        for key, selector in list(lowering[name].items()):
            yield f"lowering{name}", key, selector.versions
    for name in ("_casts", "_get_constants"):
        yield f"lowering{name}", None, lowering[name].versions
    for kind, rewrites in loaded("numba.core.rewrites").rewrite_registry.rewrites.items():
        yield "rewrite", kind, rewrites
    for ufunc, loops in (vars(loaded("numba.np.ufunc_db"))["_ufunc_db"] or {}).items():
        yield "ufunc loop", ufunc, loops.values()
    python_api = vars(loaded("numba.core.pythonapi"))
    as_numba_type = loaded("numba.core.typing.asnumbatype").as_numba_type
    yield "as_numba_type", None, as_numba_type.functions
    one_row_each = {
        "as_numba_type": as_numba_type.lookup,
        "typeof": loaded("numba.core.typing.typeof").typeof_impl.registry,
        "model": vars(target.data_model_manager)["_handlers"],
        **{name: python_api[name].functions for name in ("_boxers", "_unboxers", "_reflectors")},
    }
    for table, rows in one_row_each.items():
        for key, row in list(rows.items()):
            yield table, key, (row,)


def _extension(table: str, key: Any, row: Any, place: int) -> Extension:
    if table.startswith("lowering"):
        # A lowering is chosen by its argument types, whatever its place.
        argument_types, implementation = row
        return Extension(table, (key, argument_types), implementation, 0)
    return Extension(table, key, row, place)


def _judge(table: str, key: Any, row: Any, of_libraries: dict[int, Any]) -> _Verdict:
    extension = _extension(table, key, row, 0)
    owner = _foreign_part(extension.key, of_libraries)
    if isinstance(key, FunctionType) and "<locals>" in key.__code__.co_qualname:
        owner = key  # Numba makes such functions as it compiles, and nothing else can name them
    return _Verdict((key, row), owner, _foreign_part(extension.implementation, of_libraries) is not None)


def _foreign_part(value: Any, of_libraries: dict[int, Any]) -> Any:
    """Return the first thing in the value that no library defines, or None.

    Thousands of rows share their types and base classes, so `of_libraries` gathers, by id, what has no such thing.
    """
    seen: dict[int, Any] = {}
    pending = [value]
    while pending:
        value = pending.pop()
        if value is None or type(value) is str or id(value) in of_libraries or id(value) in seen:
            continue
        seen[id(value)] = value
        if type(value) is not tuple and (foreign := _as_foreign(value)) is not None:
            return foreign
        pending += reversed(_parts(value))
    of_libraries |= seen
    return None


def _as_foreign(value: Any) -> Any:
    """Return what stands for the value if it is the program's, whatever its parts are, and else None."""
    if type(value) is FunctionType:
        return None if is_library(value) else value
    if not isinstance(value, (tuple, MethodType)) and not is_library(value):
        if derives_from(type(value), *_classes().described_by_class):
            return type(value)
        return value
    if derives_from(type(value), *_classes().made_for_the_program) or _is_wrapper(value):
        return value
    return None


def _is_wrapper(value: Any) -> bool:
    """Whether the standard library or NumPy has made this callable around something that may be the program's."""
    if isinstance(value, (MethodType, staticmethod)) or module_of(type(value)).startswith("numba."):
        return False
    return callable(value) and hasattr(value, "__name__") and not is_told_by_name(value)


def _parts(value: Any) -> Sequence[Any]:
    """Numba wraps what the program registers in closures and classes of its own."""
    if isinstance(value, tuple):
        return value
    if isinstance(value, FunctionType):
        return list(closure_of(value).values())
    classes = _classes()
    if derives_from(type(value), *classes.templates):
        return (type(value),)
    if isinstance(value, type) and derives_from(value, *classes.templates):
        members = vars(value).values()
        return *value.__bases__, *(each for each in members if isinstance(each, (FunctionType, staticmethod)))
    if isinstance(value, (staticmethod, MethodType)):
        return (value.__func__,)
    if isinstance(value, functools.partial):
        return value.func, value.args
    if derives_from(type(value), classes.dispatcher):
        return (value.py_func,)
    if derives_from(type(value), classes.intrinsic):
        return (vars(value)["_defn"],)
    if derives_from(type(value), classes.numba_type):
        return (getattr(value, "class_type", None) or value.key,)
    return ()


class _Classes:
    def __init__(self) -> None:
        templates, types = loaded("numba.core.typing.templates"), loaded("numba.core.types")
        self.templates = templates.FunctionTemplate, templates.AttributeTemplate
        self.numba_type = types.Type
        self.dispatcher = loaded("numba.core.dispatcher").Dispatcher
        self.intrinsic = vars(loaded("numba.core.extending"))["_Intrinsic"]
        self.described_by_class = types.Type, *self.templates
        self.made_for_the_program = (
            types.ClassType,
            loaded("numba.np.ufunc.ufunc_base").UfuncBase,
            loaded("numba.stencils.stencil").StencilFunc,
        )


_classes = functools.cache(_Classes)


def _sorting_name(extension: Extension) -> tuple[str, str]:
    key = extension.key
    if isinstance(key, tuple):
        key = key[0]
    if isinstance(key, str):
        return extension.table, key
    return extension.table, full_name(key)
