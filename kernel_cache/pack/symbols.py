"""The functions in a binary, and what to say when the wanted one is not among them."""

import re
from collections.abc import Collection

from kernel_cache.errors import LoadError, suggestion
from kernel_cache.pack.elf import ElfContents, read_contents


def functions_of(binary: bytes, suffix: str) -> frozenset[str] | None:
    """None if they cannot be told, as in a fatbin or a malformed file."""
    if suffix == ".ptx":
        return frozenset(name.decode() for name in re.findall(rb"\.entry\s+([\w$]+)", binary))
    try:
        return read_contents(binary).functions
    except ValueError:
        return None


def whole_elf(binary: bytes) -> ElfContents:
    """Its tables. Loaders trust the lengths in a binary, so one that is cut short must not reach them."""
    try:
        return read_contents(binary)
    except ValueError as error:
        raise LoadError(f"the binary matches its sha256, but {error}") from None


def describe_missing_function(name: str, functions: Collection[str]) -> str:
    message = f"the binary has no function {name!r}"
    if any(each.startswith("_Z") and f"{len(name)}{name}" in each for each in functions):
        return f'{message}; it has a C++ function of that name, so declare it extern "C"'
    if near := suggestion(name, functions):
        return message + near
    listed = ", ".join(sorted(functions)[:5]) + (", …" if len(functions) > 5 else "")
    return f"{message}; it exports {listed or 'none'}"
