"""What an entry of Numba's holds, and how it is made ready to run in another process."""

import pickle
from collections.abc import Iterable
from typing import Any, NamedTuple

from .libraries import loaded

# Code calls a function that was still being compiled through a pointer of this name. That happens in recursion.
_POINTER_PREFIX = ".numba.unresolved$"


class Code(NamedTuple):
    """One compiled function, as Numba pickles it, with its symbols."""

    pickled: bytes
    defines: list[str]
    needs: list[str]  # from the process
    awaits: list[str]  # through pointers


class Origin(NamedTuple):
    """What shaped one specialisation of a function, apart from the function and its argument types."""

    has_given_return_type: bool
    inherited_flags: dict[str, str]


class Callee(NamedTuple):
    """A specialisation that the compile added to a function that it calls."""

    number: int  # of that function among the definitions of the compile's inputs
    pickled_signature: bytes
    origin: Origin
    code: Code


class Entry(NamedTuple):
    code: Code
    callees: list[Callee]
    class_ids: dict[str, int]  # see `class_ids_of`

    def to_bytes(self) -> bytes:
        """Only plain tuples are pickled, so that an entry does not depend on the names in this file."""
        callees = [(*each[:2], tuple(each.origin), tuple(each.code)) for each in self.callees]
        return pickle.dumps((tuple(self.code), callees, self.class_ids))

    @classmethod
    def from_bytes(cls, stored: bytes) -> "Entry":
        code, rows, class_ids = pickle.loads(stored)
        callees = [Callee(number, signature, Origin(*origin), Code(*each)) for number, signature, origin, each in rows]
        return cls(Code(*code), callees, class_ids)

    def all_code(self) -> list[Code]:
        return [*(callee.code for callee in self.callees), self.code]

    def is_whole(self) -> bool:
        """Whether it has every function that it calls through a pointer. The inner part of a recursion does not."""
        defined = {name for code in self.all_code() for name in code.defines}
        return all(defined.issuperset(code.awaits) for code in self.all_code())


def code_of(reduced: Any, library: Any) -> Code:
    """Describe a library that was compiled in this process. `reduced` is what Numba would pickle for it."""
    module = vars(library)["_final_module"]
    symbols = [(each.name, each.is_declaration) for each in (*module.functions, *module.global_variables)]
    declared = [name for name, is_declaration in symbols if is_declaration]
    awaits = [name.removeprefix(_POINTER_PREFIX) for name in declared if name.startswith(_POINTER_PREFIX)]
    needs = [name for name in declared if not name.startswith(_POINTER_PREFIX) and _is_known(name, library.codegen)]
    defines = [each.name for each in module.functions if not each.is_declaration and each.linkage.name != "internal"]
    return Code(dumps(reduced), defines, needs, awaits)


def dumps(value: Any) -> bytes:
    pickled: bytes = loaded("numba.core.serialize").dumps(value)
    return pickled


def missing_symbol(entry: Entry, codegen: Any) -> str | None:
    """Return a symbol that the builder's process had and this one lacks. Loading such code would end the process."""
    for code in entry.all_code():
        for name in code.needs:
            if not _is_known(name, codegen):
                return name
    return None


def _is_known(symbol: str, codegen: Any) -> bool:
    if vars(codegen)["_engine"].is_symbol_defined(symbol):
        return True
    return bool(loaded("llvmlite.binding").address_of_symbol(symbol))


def make_pointers(entry: Entry, codegen: Any) -> None:
    """Make the pointers of a recursion, before its code is loaded. Numba does so only for code that it compiles."""
    names = {name for code in entry.all_code() for name in code.awaits}
    if not names:
        return
    ir = loaded("llvmlite.ir")
    module = ir.Module()
    for name in names:
        ir.GlobalVariable(module, ir.IntType(8).as_pointer(), _POINTER_PREFIX + name)
    parsed = loaded("llvmlite.binding").parse_assembly(str(module))
    vars(codegen)["_rtlinker"].scan_unresolved_symbols(parsed, vars(codegen)["_engine"])


def fill_pointers(entry: Entry, codegen: Any) -> None:
    """Point them at their functions, once all of the entry's code is loaded."""
    linker = vars(codegen)["_rtlinker"]
    vars(linker)["_defined"].update(name for code in entry.all_code() for name in code.awaits)
    linker.resolve(vars(codegen)["_engine"])


def class_ids_of(definitions: Iterable[Any]) -> dict[str, int]:
    """Return the number of each class among the definitions, by the ids under which it has been pickled.

    A class of the main script, or of a function, is pickled whole, under a random id. Another process would make a
    second class of it, and then `except` and `isinstance` would not know the exceptions and tuples that it gets.
    """
    numbers = {id(value): number for number, value in enumerate(definitions)}
    return {name: numbers[id(kind)] for name, kind in _classes_by_id().items() if id(kind) in numbers}


def adopt_classes(entry: Entry, definitions: list[Any]) -> bool:
    """Have the entry's classes unpickled as this process's own. Return False if their ids are taken by others."""
    known = _classes_by_id()
    return all(known.setdefault(name, definitions[at]) is definitions[at] for name, at in entry.class_ids.items())


def _classes_by_id() -> Any:
    return vars(loaded("numba.cloudpickle.cloudpickle"))["_DYNAMIC_CLASS_TRACKER_BY_ID"]
