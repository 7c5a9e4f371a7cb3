"""What a function's bytecode takes from outside: global names, closure cells and imports."""

import dis
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType
from typing import NamedTuple

_GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_CELL_LOADS = ("LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")


class Read(NamedTuple):
    """A name, and the attributes that the code takes from it at once, as in `conf.limits.high`."""

    is_cell: bool
    name: str
    attributes: tuple[str, ...]


class Import(NamedTuple):
    """An import statement in a function. `level` counts its leading dots, and `names` are those after `from`."""

    module: str
    level: int
    names: tuple[str, ...]


class Uses(NamedTuple):
    reads: tuple[Read, ...]
    imports: tuple[Import, ...]
    attributes: frozenset[str]  # every attribute that it reads, of whatever object


@lru_cache(maxsize=4096)
def uses_of(code: CodeType) -> Uses:
    """Return what the code uses, with the functions that are defined in it."""
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    reads = list(_reads_in(instructions))
    imports = list(_imports_in(instructions))
    attributes = {each.argval for each in instructions if each.opname in _ATTRIBUTE_LOADS}
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            inner = uses_of(constant)
            reads += inner.reads
            imports += inner.imports
            attributes |= inner.attributes
    # Any other cell is a variable of this code, which an inner function reads.
    from_outside = [read for read in reads if not read.is_cell or read.name in code.co_freevars]
    return Uses(tuple(dict.fromkeys(from_outside)), tuple(imports), frozenset(attributes))


def _reads_in(instructions: list[dis.Instruction]) -> Iterator[Read]:
    for position, instruction in enumerate(instructions):
        if instruction.opname in _GLOBAL_LOADS + _CELL_LOADS:
            attributes = []
            following = position + 1
            while instructions[following].opname in _ATTRIBUTE_LOADS:
                attributes.append(instructions[following].argval)
                following += 1
            yield Read(instruction.opname in _CELL_LOADS, instruction.argval, tuple(attributes))


def _imports_in(instructions: list[dis.Instruction]) -> Iterator[Import]:
    for position, instruction in enumerate(instructions):
        if instruction.opname == "IMPORT_NAME":
            # The compiler pushes these two constants just before.
            level, names = instructions[position - 2 : position]
            yield Import(instruction.argval, level.argval, names.argval or ())
