"""Checking the values that describe a kernel, whether they come from a manifest or from Python."""

import json
import os
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from kernel_cache.errors import ArgumentError, brief, suggestion
from kernel_cache.pack.enums import OpPattern
from kernel_cache.pack.names import is_suffix
from kernel_cache.pack.signature import INTEGER_RANGES, Signature

IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_CUDA_OUTPUTS = ("cubin", "fatbin", "ptx")


def text(value: object, what: str) -> str:
    checked = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(checked, str) or not checked or "\0" in checked:
        raise ArgumentError(f"{what}: expected text, not {brief(value)}")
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
    """Up to three dimensions, each a number, or the name of a symbol or an integer scalar in `args`."""
    sizes = [int(size) if isinstance(size, str) and size.isdecimal() else size for size in items(given, what)]
    if len(sizes) > 3:
        raise ArgumentError(f"{what}: has {len(sizes)} dimensions, and a launch has at most 3")
    checked: list[int | str] = []
    for size in sizes:
        if isinstance(size, str):
            scalars = [each.name for each in signature.scalars if each.dtype in INTEGER_RANGES] if signature else []
            known = {*scalars, *(signature.symbols if signature else ())}
            # A product, such as `m*n*4`.
            if not all(factor in known or factor.isdecimal() for factor in size.split("*")):
                raise ArgumentError(
                    f"{what}: {brief(size)} is not a size or an integer in args{suggestion(size, known)}"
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
    known = (
        [each.name for each in signature.outputs + signature.workspaces if each.storage == "buffer"]
        if signature
        else []
    )
    for name in names:
        if name not in known:
            raise ArgumentError(
                f"clear: {brief(name)} is not an 'out' or 'work' tensor in args{suggestion(name, known)}"
            )
    return tuple(sorted(set(names)))


def operator(op: object, pattern: Any, formats: Any, attrs: Any, signature: Signature | None) -> dict[str, Any]:
    for what, given in (("formats", formats), ("attrs", attrs)):
        if not isinstance(given, Mapping):
            raise ArgumentError(f"{what}: expected names with values, not {brief(given)}")
    tensors = [each.name for each in signature.inputs + signature.outputs] if signature else []
    for name in formats:
        if name not in tensors:
            raise ArgumentError(
                f"formats: {brief(name)} is not an input or output in args{suggestion(str(name), tensors)}"
            )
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


@contextmanager
def blaming(name: str) -> Iterator[None]:
    try:
        yield
    except ArgumentError as error:
        raise ArgumentError(f"{name}: {error}") from None


def cuda_target(archs: tuple[str, ...], output: object, *, is_nvrtc: bool) -> tuple[tuple[str, ...], str]:
    """The architectures in order, and the kind of binary to make for them."""
    for arch in archs:
        if not re.fullmatch(r"(sm|compute)_[0-9]{2,3}[a-z]?", arch):
            raise ArgumentError(f"arch: {brief(arch)} is not an architecture such as sm_90 or compute_80")
    archs = tuple(sorted(set(archs)))
    natural = "fatbin" if len(archs) > 1 else "ptx" if archs[0].startswith("compute") else "cubin"
    kind = natural if output is None else text(output, "output").lower()
    if kind not in _CUDA_OUTPUTS:
        raise ArgumentError(f"output: {brief(output)} is not one of {', '.join(_CUDA_OUTPUTS)}")
    if kind == "fatbin" and is_nvrtc:
        raise ArgumentError("arch: NVRTC builds a cubin or PTX for one architecture; use nvcc for a fatbin")
    if kind not in (natural, "fatbin") and (kind, natural) != ("ptx", "cubin"):
        raise ArgumentError(f"output: {', '.join(archs)} cannot be built as one {kind}")
    return archs, kind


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
