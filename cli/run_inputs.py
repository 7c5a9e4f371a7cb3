"""The arguments of `kcache run`: from .npy files and numbers on the command line, else random."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from kernel_cache.errors import ArgumentError, brief, explain_os_error, suggestion
from kernel_cache.loader.host_arrays import Array, numpy_dtype
from kernel_cache.pack.argument import Argument
from kernel_cache.pack.dtypes import INTEGER_RANGES
from kernel_cache.pack.signature import Signature
from kernel_cache.pack.sizes import learn
from kernel_cache.pack.value_types import ValueType, parse_value_type
from kernel_cache.units import parse_switch


def gather_inputs(signature: Signature, values: Sequence[str], default_size: int, seed: int) -> dict[str, Any]:
    """Keyword arguments for a call of the kernel."""
    texts = _by_name(signature, values)
    inputs: dict[str, Any] = {}
    symbols = {name: _size(name, texts[name]) for name in signature.symbols if name in texts}
    for argument in signature.inputs:
        if argument.name in texts:
            inputs[argument.name] = array = _read_array(texts[argument.name])
            for size, length in zip(argument.shape, array.shape, strict=False):
                learn(size, length, symbols)
    symbols = dict.fromkeys(signature.symbols, default_size) | symbols
    for argument in signature.scalars:
        if argument.name in symbols:
            inputs[argument.name] = symbols[argument.name]
        elif argument.name in texts:
            inputs[argument.name] = _number(argument, texts[argument.name])
        else:
            raise ArgumentError(f"the scalar '{argument}' needs a value, as in {argument.name}=1")
    generator = np.random.default_rng(seed)
    for argument in signature.inputs:
        if argument.name not in inputs:
            inputs[argument.name] = _random_array(argument, argument.shape_for(symbols), generator)
    return inputs


def _by_name(signature: Signature, values: Sequence[str]) -> dict[str, str]:
    known = signature.symbols | {argument.name for argument in signature.passed}
    named: dict[str, str] = {}
    in_order = []
    for value in values:
        name, equals, text = value.partition("=")
        if not equals or not name.isidentifier() or (name not in known and os.path.exists(value)):
            in_order.append(value)
        elif name not in known:
            hint = suggestion(name, known) or f"; it takes {', '.join(sorted(known)) or 'nothing'}"
            raise ArgumentError(f"the kernel takes no {name!r}{hint}")
        elif name in named:
            raise ArgumentError(f"{name!r} is given twice")
        else:
            named[name] = text
    unnamed = [argument.name for argument in signature.passed if argument.name not in named]
    if len(in_order) > len(unnamed):
        takes = ", ".join(argument.name for argument in signature.passed)
        raise ArgumentError(f"{brief(in_order[len(unnamed)])} is one value too many; the kernel takes ({takes})")
    return named | dict(zip(unnamed, in_order, strict=False))


def _read_array(path: str) -> Array:
    if os.path.exists(path) and not os.path.isfile(path):
        raise ArgumentError(f"{path}: is not a regular file")
    try:
        with open(path, "rb") as file:
            if file.read(6) != b"\x93NUMPY":
                raise ArgumentError(f"{path}: is not a .npy file, as numpy.save writes one")
            file.seek(0)
            try:
                array = np.load(file, allow_pickle=False)
            except Exception as error:  # NumPy lets its header parser's many errors through
                raise ArgumentError(f"{path}: cannot be read as an array: {error}") from None
    except OSError as error:
        raise ArgumentError(explain_os_error(error, path)) from None
    # How the file happened to be laid out is no reason to refuse it.
    return np.asarray(array, array.dtype.newbyteorder("="), order="C")


def _size(name: str, text: str) -> int:
    size = _number(Argument(name, None, "int64"), text)
    if size < 0:
        raise ArgumentError(f"{name!r} is a size, and cannot be {size}")
    return int(size)


def _number(argument: Argument, text: str) -> Any:
    """A struct or a vector is written as all its numbers, with commas between them."""
    words = iter(text.split(","))
    with suppress(ValueError, StopIteration):
        value = _take_value(parse_value_type(argument.dtype), words)
        if next(words, None) is None:
            return value
    raise ArgumentError(f"{argument.name!r} must be {argument.dtype}, not {brief(text)}")


def _take_value(expected: ValueType, words: Iterator[str]) -> Any:
    if expected.kind == "complex":
        return complex(next(words))
    if expected.parts:
        return [_take_value(part, words) for part in expected.parts]
    parse = parse_switch if expected.text == "bool" else int if expected.text in INTEGER_RANGES else float
    return parse(next(words))


def _random_array(argument: Argument, shape: tuple[int, ...], generator: np.random.Generator) -> Array:
    dtype = numpy_dtype(argument.dtype)
    try:
        # Integers may be indices, and small ones are the least likely to lead out of a buffer.
        numbers = generator.integers(0, 2, shape) if dtype.kind in "biu" else generator.random(shape)
        return np.asarray(numbers, dtype)
    except (MemoryError, ValueError):
        raise ArgumentError(f"{argument.name!r} of shape {list(shape)} is too large to allocate") from None
