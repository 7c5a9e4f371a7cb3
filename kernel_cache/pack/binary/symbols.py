"""The functions in a binary, and what to say when the wanted one is not among them."""

import re
from collections.abc import Collection, Mapping

from kernel_cache.errors import LoadError, suggestion
from kernel_cache.pack.binary.elf import ElfContents, read_contents


def functions_of(binary: bytes, suffix: str) -> frozenset[str] | None:
    """Return the functions that a binary exports. None if they cannot be told, as in a fatbin or a malformed file."""
    if suffix == ".ptx":
        return frozenset(name.decode() for name in re.findall(rb"\.entry\s+([\w$]+)", binary))
    try:
        return read_contents(binary).functions
    except ValueError:
        return None


def symbol_of(name: str, symbols: Mapping[str, str]) -> str | None:
    """Return the symbol that is listed for a name, or else that of the only global C++ function which has it."""
    if name in symbols or not name.isidentifier():
        return symbols.get(name)
    # For a device link, nvcc puts a prefix before a static function. An I would start a template's arguments.
    mangled = re.compile(rf"(__nv_static_\w*_)?_ZL?{len(name)}{name}[^I]")
    found = {symbol for each, symbol in symbols.items() if name in each and mangled.match(each)}
    return found.pop() if len(found) == 1 else None


def whole_elf(binary: bytes) -> ElfContents:
    """Return an ELF file's tables, or raise LoadError if it is cut short. A loader would trust its lengths."""
    try:
        return read_contents(binary)
    except ValueError as error:
        raise LoadError(f"the binary matches its sha256, but {error}") from None


def describe_missing_function(name: str, functions: Collection[str]) -> str:
    message = f"the binary has no function {name!r}"
    if any(each.startswith("_Z") and f"{len(name)}{name}" in each for each in functions):
        examples = f"ops::{name}<float>, or {name}(float *) among overloads"
        return f"{message}; it has a C++ function of that name, so give the whole name, as in {examples}"
    if near := suggestion(name, functions):
        return message + near
    plain_first = sorted(functions, key=lambda each: (not each[:1].isalpha(), each))
    listed = ", ".join(plain_first[:5]) + (", …" if len(functions) > 5 else "")
    return f"{message}; it exports {listed or 'none'}"
