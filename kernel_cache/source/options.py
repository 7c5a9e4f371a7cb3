"""Checking the values that describe a kernel, whether they come from a manifest or from Python."""

import json
import os
import re
import shlex
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from kernel_cache.errors import ArgumentError, blaming, brief, suggestion
from kernel_cache.pack.dtypes import INTEGER_RANGES
from kernel_cache.pack.enums import OpPattern
from kernel_cache.pack.names import is_suffix
from kernel_cache.pack.signature import Signature
from kernel_cache.pack.sizes import names_in, parse_size

IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


def text(value: object, what: str) -> str:
    checked = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(checked, str) or not checked or "\0" in checked:
        raise ArgumentError(f"{what}: expected text, not {brief(value)}")
    if not checked.isascii() and sys.getfilesystemencoding() != "utf-8":
        with suppress(UnicodeEncodeError):
            os.fsencode(checked)
            return checked
        # This locale has no such letter, and a file that has it in its name was made under UTF-8.
        return os.fsdecode(checked.encode(errors="surrogateescape"))
    return checked


def texts(values: object, what: str) -> tuple[str, ...]:
    return tuple([text(value, what) for value in items(values, what)])


def split_command(command: str, start: str) -> tuple[str, ...]:
    """A compiler as `CC` may name one: a program, perhaps with arguments. A path is taken from `start`."""
    try:
        words = [command] if " " in command and os.path.isfile(os.path.join(start, command)) else shlex.split(command)
    except ValueError as error:
        raise ArgumentError(f"compiler: {brief(command)}: {error}") from None
    if not words:
        raise ArgumentError("compiler: is empty")
    return located(words, start)


def located(words: Iterable[str], start: str) -> tuple[str, ...]:
    program, *arguments = words
    return (os.path.join(start, program) if "/" in program else program, *arguments)


def defines(given: object) -> tuple[tuple[str, str], ...]:
    if not isinstance(given, Mapping):
        raise ArgumentError(f"defines: expected names with values, not {brief(given)}")
    pairs = []
    for name, value in given.items():
        if not isinstance(name, str) or not IDENTIFIER.fullmatch(name):
            raise ArgumentError(f"defines: {brief(name)} is not the name of a macro")
        spelt = str(int(value) if isinstance(value, bool) else value)
        if not isinstance(value, (str, int, float)) or re.search(r"[\0\r\n]", spelt):
            raise ArgumentError(f"defines: {name} is {brief(value)}, not a number or one line of text")
        pairs.append((name, spelt))
    return tuple(sorted(pairs))


def launch_size(given: object, what: str, signature: Signature | None, least: int = 1) -> tuple[int | str, ...]:
    """Up to three dimensions, each a number, or written in the symbols and the integer scalars of `args`."""
    sizes = items(given, what)
    if sizes:
        with blaming(what):
            sizes = [parse_size(size) if isinstance(size, str) else size for size in sizes]
    if len(sizes) > 3:
        raise ArgumentError(f"{what}: has {len(sizes)} dimensions, and a launch has at most 3")
    checked: list[int | str] = []
    for size in sizes:
        if isinstance(size, str):
            scalars = [each.name for each in signature.scalars if each.dtype in INTEGER_RANGES] if signature else []
            known = {*scalars, *(signature.symbols if signature else ())}
            if name := min(names_in(size) - known, default=None):
                raise ArgumentError(
                    f"{what}: {brief(name)} is not a size or an integer in args{suggestion(name, known)}"
                )
            checked.append(size)
        elif hasattr(size, "__index__") and type(size) is not bool and least <= size.__index__() < 1 << 63:
            checked.append(size.__index__())
        else:
            raise ArgumentError(f"{what}: {brief(size)} is not a positive number or a name")
    return tuple(checked)


def byte_count(given: object, what: str, signature: Signature | None) -> int | str:
    return launch_size([given], what, signature, least=0)[0]


def cleared(given: object, signature: Signature | None) -> tuple[str, ...]:
    names = texts(given, "clear")
    written = signature.outputs + signature.workspaces if signature else ()
    known = [each.name for each in written if each.storage == "buffer"]
    for name in names:
        if name not in known:
            hint = suggestion(name, known)
            raise ArgumentError(f"clear: {brief(name)} is not an 'out' or 'work' tensor in args{hint}")
    return tuple(sorted(set(names)))


def operator(op: object, pattern: Any, formats: Any, attrs: Any, signature: Signature | None) -> dict[str, Any]:
    for what, given in (("formats", formats), ("attrs", attrs)):
        if not isinstance(given, Mapping):
            raise ArgumentError(f"{what}: expected names with values, not {brief(given)}")
    tensors = [each.name for each in signature.inputs + signature.outputs] if signature else []
    for name in formats:
        if name not in tensors:
            hint = suggestion(str(name), tensors)
            raise ArgumentError(f"formats: {brief(name)} is not an input or output in args{hint}")
    try:
        values = json.loads(json.dumps(dict(attrs), sort_keys=True)) if attrs else None
    except (TypeError, ValueError, RecursionError) as error:
        raise ArgumentError(f"attrs: must be JSON: {error}") from None
    described = {
        "op": op and text(op, "op"),
        "pattern": pattern and OpPattern.parse(pattern).value,
        "formats": {name: text(layout, "formats") for name, layout in sorted(formats.items())},
        "attrs": values,
    }
    return {name: value for name, value in described.items() if value}


def settled(value: Any) -> Any:
    """An option that can be read again, and that its caller can no longer change."""
    if isinstance(value, Mapping):
        return dict(value)
    return list(value) if isinstance(value, Iterable) and not isinstance(value, (str, bytes)) else value


def outputs(given: object, name: str) -> tuple[str, ...]:
    """The files that a command writes, relative to its working directory."""
    paths = tuple(path.replace("{name}", name) for path in texts(given, "outputs"))
    for path in paths:
        if any(not part or part.startswith(".") for part in path.split("/")):
            raise ArgumentError(f"outputs: {brief(path)} must be a plain relative path")
    if paths and not paths[0].endswith(".json") and not is_suffix(os.path.splitext(paths[0])[1]):
        raise ArgumentError(f"outputs: the first, {brief(paths[0])}, needs a suffix such as .o or .json")
    return paths


def items(values: object, what: str) -> list[Any]:
    if isinstance(values, (list, tuple)):  # the abstract checks are slow, and a kernel has a dozen lists
        return list(values)
    if isinstance(values, (str, bytes, Mapping)) or not isinstance(values, Iterable):
        raise ArgumentError(f"{what}: expected a list, not {brief(values)}")
    return list(values)
