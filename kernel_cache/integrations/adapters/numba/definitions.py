"""The parts of each kind of definition that a Numba compile can meet: functions, classes, modules and jitted things."""

import enum
import inspect
import sys
from collections.abc import Iterator
from importlib.util import resolve_name
from types import FunctionType, GetSetDescriptorType, MemberDescriptorType, ModuleType
from typing import Any, NamedTuple

from kernel_cache.integrations.kit.closures import closure_of

from .bytecode import Import, Read, uses_of
from .extensions import Extensions
from .libraries import full_name, is_library, is_pure, loaded, module_of
from .values import (
    Definition,
    NotImportedError,
    UnknownInputError,
    Use,
    is_kept_by_enum,
    is_plain_object,
    jitted_classes,
)

# Most special attributes, such as `__globals__` and `__file__`, lead out of what we have described.
_HARMLESS_SPECIAL_ATTRIBUTES = frozenset(
    {"__class__", "__delattr__", "__init__", "__module__", "__name__", "__new__", "__qualname__", "__setattr__"}
)
# Python and Numba keep their own books in these attributes of a class.
_BOOKKEEPING = frozenset(
    {"_abc_impl", "_compiled_overloads", "_impl_cache", "_inline_overloads", "_overload_cache", "pass_id"}
)
_METHODS = (FunctionType, staticmethod, classmethod, property)
_WRITTEN_IN_C = 1 << 8  # the flag of a class that cannot be changed
_MISSING = object()


class Part(NamedTuple):
    """One thing that a definition holds or reads. Its name is its own within the definition."""

    name: str
    value: Any
    use: Use


def parts_of(definition: Definition, extensions: Extensions) -> Iterator[Part]:
    value, use = definition
    if isinstance(value, jitted_classes()):
        yield from _jitted(value)
    elif isinstance(value, loaded("numba.core.types").Type):
        yield from _extensions_of(value, extensions)
        yield from _jitclass_type(value)
    elif isinstance(value, ModuleType):
        yield Part("name", value.__name__, use)
        yield from (Part(f".{name}", each, use) for name, each in vars(value).items() if not _is_special(name))
    elif use is Use.BODY:
        yield Part("name", full_name(value), use)
        yield from _function(value, Use.COMPILED, extensions)
    else:
        yield from _function_or_class(value, use, extensions)


def _function_or_class(value: Any, use: Use, extensions: Extensions) -> Iterator[Part]:
    yield Part("name", full_name(value), use)
    yield from _extensions_of(value, extensions)
    if isinstance(value, type):
        yield from _class(value, use)
    elif use is Use.COMPILED and extensions.of(value):
        return  # Numba takes the overload, and never looks at the body
    elif isinstance(value, FunctionType):
        yield from _function(value, use, extensions)
    else:
        raise UnknownInputError(full_name(value))


def _extensions_of(value: Any, extensions: Extensions) -> Iterator[Part]:
    for number, extension in enumerate(extensions.of(value)):
        # The key is left out where it is this value, or the extension would make Python seem to run it.
        key = None if extension.key is value else extension.key
        yield Part(f"extension {number}", tuple(extension._replace(key=key)), Use.RUN)


def _function(function: FunctionType, use: Use, extensions: Extensions) -> Iterator[Part]:
    """Yield a function's code, and all that the code takes from outside."""
    if is_library(function):
        yield from _library_closure(function, use)
        return
    yield Part("code", (function.__module__, function.__qualname__, function.__code__), use)
    yield Part("defaults", (function.__defaults__, function.__kwdefaults__), use)
    yield Part("attributes", vars(function), use)
    uses = uses_of(function.__code__)
    closure = closure_of(function)
    builtins = function.__builtins__
    for read in uses.reads:
        if read.is_cell:
            value = closure.get(read.name, _MISSING)
        else:
            value = function.__globals__.get(read.name, builtins.get(read.name, _MISSING))
        yield from _follow(read, value, use, extensions)
    if use is Use.RUN:
        for statement in uses.imports:
            yield from _imported(statement, function)
        special = list(filter(_is_special, uses.attributes - _HARMLESS_SPECIAL_ATTRIBUTES))
        if special:
            raise UnknownInputError(f"the attribute {min(special)}")


def _library_closure(function: FunctionType, use: Use) -> Iterator[Part]:
    """A library has made this function at run time, perhaps around something of the program's."""
    if use is Use.RUN and not is_pure(function):
        raise UnknownInputError(full_name(function))
    if module_of(function) in ("collections", "dataclasses", "reprlib"):
        return  # a method of a namedtuple or a dataclass, which follows from the class's fields
    if function.__code__.co_qualname.startswith("register_jitable."):
        yield Part("jitable", closure_of(function)["fn"], Use.BODY)
        return
    yield Part("closure", closure_of(function), use)


def _follow(read: Read, value: Any, use: Use, extensions: Extensions) -> Iterator[Part]:
    """Go along a chain such as `conf.limits.high`, so that the rest of `conf` stays out of the key."""
    for attribute in read.attributes:
        if isinstance(value, ModuleType):
            value = getattr(value, attribute, _MISSING)
        elif _holds_as_data(value, attribute, extensions):
            value = getattr(value, attribute)
        else:
            break
    # A name with no value is in a branch that Numba drops, or else the compile fails.
    if value is not _MISSING:
        yield Part("reads " + ".".join([read.name, *read.attributes]), value, use)


def _holds_as_data(value: Any, attribute: str, extensions: Extensions) -> bool:
    """Whether this is a plain settings object or class, which gives the attribute without running any code."""
    if type(value) is type:
        kind = value
    elif is_plain_object(value):
        kind = type(value)
    else:
        return False
    if inspect.isfunction(kind.__getattribute__) or hasattr(kind, "_numba_type_"):
        return False
    if any(extensions.of(base) for base in kind.__mro__):
        return False  # Numba may give the attribute a meaning of its own
    if isinstance(getattr(kind, attribute, None), property):
        return False
    found = inspect.getattr_static(value, attribute, _MISSING)
    return found is not _MISSING and not hasattr(type(found), "__get__")


def _imported(statement: Import, function: FunctionType) -> Iterator[Part]:
    name = resolve_name("." * statement.level + statement.module, function.__globals__.get("__package__"))
    if name not in sys.modules:
        raise NotImportedError(f"the module {name}, which is not imported yet")
    if not statement.names:
        # `import a.b` binds `a`.
        yield Part(f"imports {name}", [sys.modules[name.partition(".")[0]], sys.modules[name]], Use.RUN)
    for attribute in statement.names:
        if not hasattr(sys.modules[name], attribute):
            raise NotImportedError(f"{name}.{attribute}, which is not imported yet")
        yield Part(f"imports {name}:{attribute}", getattr(sys.modules[name], attribute), Use.RUN)


def _class(kind: type, use: Use) -> Iterator[Part]:
    if issubclass(type(kind), loaded("numba.experimental.jitclass.base").JitClassType):
        yield Part("jitclass", vars(kind)["class_type"], Use.COMPILED)
        return
    if issubclass(kind, loaded("numba.core.types").Type):
        use = Use.RUN  # the compiler calls a type's methods
    if use is Use.RUN and kind.__flags__ & _WRITTEN_IN_C:
        raise UnknownInputError(full_name(kind))
    yield Part("bases", (type(kind), kind.__bases__), use)
    left_out = set(_BOOKKEEPING)
    if issubclass(kind, enum.Enum):
        yield Part("members", dict(kind.__members__), use)
        left_out.update(kind.__members__, filter(is_kept_by_enum, vars(kind)))
    if issubclass(kind, tuple):
        yield Part("defaults", getattr(kind.__new__, "__defaults__", None), use)
    for name, member in list(vars(kind).items()):
        if isinstance(member, _METHODS):
            # Compiled code cannot call the methods of a plain class.
            if use is Use.RUN:
                yield Part(f".{name}", member, use)
        elif not (_is_special(name) or name in left_out or _is_field(member)):
            yield Part(f".{name}", member, use)


def methods_read_globals(kind: type) -> bool:
    """Whether a method takes a value from outside its class. Pickling the class whole would store that value."""
    for function in _methods_of(kind):
        closure = closure_of(function)
        for read in uses_of(function.__code__).reads:
            value = (closure if read.is_cell else function.__globals__).get(read.name, _MISSING)
            if value is not _MISSING and value is not kind and not _is_pickled_by_name(value):
                return True
    return False


def _methods_of(kind: type) -> Iterator[FunctionType]:
    for member in vars(kind).values():
        functions = [getattr(member, "__func__", member)]
        if isinstance(member, property):
            functions = [member.fget, member.fset, member.fdel]
        yield from (each for each in functions if isinstance(each, FunctionType) and not is_library(each))


def _is_pickled_by_name(value: Any) -> bool:
    return isinstance(value, ModuleType) or (callable(value) and is_library(value))


def _is_field(member: Any) -> bool:
    """Whether this only gives access to a slot, or to a field of a namedtuple."""
    return isinstance(member, (MemberDescriptorType, GetSetDescriptorType)) or type(member).__name__ == "_tuplegetter"


def _is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def _jitclass_type(numba_type: Any) -> Iterator[Part]:
    if isinstance(numba_type, loaded("numba.core.types").DeferredType):
        if vars(numba_type)["_define"] is not None:
            yield Part("deferred", numba_type.get(), Use.COMPILED)
        return
    for name in ("class_name", "struct", "jit_methods", "jit_props", "jit_static_methods"):
        yield Part(name, getattr(numba_type, name), Use.COMPILED)


def _jitted(value: Any) -> Iterator[Part]:
    state = vars(value)
    yield Part("kind", type(value), Use.COMPILED)
    if "_compiler" in state:  # a dispatcher or a cfunc
        yield from compiler_parts(state["_compiler"])
        yield Part("signature", state.get("_sig"), Use.COMPILED)
    elif "_defn" in state:
        yield Part("intrinsic", (state["_defn"], state["_prefer_literal"], state["_ctor_kwargs"]), Use.RUN)
    elif "kernel_ir" in state:
        yield from _stencil(value)
    else:
        dispatcher = dispatcher_of(value)
        yield Part("function", dispatcher.py_func, Use.BODY)
        yield Part("options", (dispatcher.targetoptions, dispatcher.locals), Use.RUN)
        if "gufunc_builder" in state:
            builder = state["gufunc_builder"]
            options = builder.signature, builder.identity, builder.targetoptions, builder.writable_args
            # We cannot add a loop to a gufunc as a compile does, so one that gains a loop has changed.
            yield Part("gufunc", (options, list(dispatcher.overloads)), Use.RUN)
        else:
            yield Part("identity", (value.identity, value.reorderable), Use.RUN)


def compiler_parts(compiler: Any) -> Iterator[Part]:
    """Yield what Numba's `_FunctionCompiler` was made with."""
    yield Part("function", compiler.py_func, Use.BODY)
    options = dict(sorted(compiler.targetoptions.items()))
    yield Part("options", (options, compiler.locals, compiler.pipeline_class, type(compiler)), Use.RUN)
    yield Part("target", type(compiler.targetdescr), Use.RUN)


def _stencil(stencil: Any) -> Iterator[Part]:
    ir = loaded("numba.core.ir")
    yield Part("function", stencil.kernel_ir.func_id.func, Use.BODY)
    yield Part("options", (stencil.mode, stencil.options), Use.RUN)
    # The decorator has read the kernel's globals already, and they may have other values by now.
    blocks = stencil.kernel_ir.blocks.values()
    assigned = [statement.value for block in blocks for statement in block.find_insts(ir.Assign)]
    frozen = [each.value for each in assigned if isinstance(each, (ir.Global, ir.FreeVar))]
    yield Part("frozen", [full_name(each) if inspect.ismodule(each) else each for each in frozen], Use.COMPILED)


def dispatcher_of(value: Any) -> Any:
    """Return what holds the specialisations of a jitted function or a ufunc, and None for anything else."""
    if isinstance(value, loaded("numba.core.dispatcher").Dispatcher):
        return value
    if isinstance(value, loaded("numba.np.ufunc.ufunc_base").UfuncBase):
        return value._dispatcher  # noqa: SLF001 (Numba has no public way)
    return None
