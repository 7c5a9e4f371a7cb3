"""Matching a launch's raw buffers to a kernel's arguments."""

import operator
from collections.abc import Iterator, Mapping, Sequence
from math import prod
from typing import Any

from kernel_cache.errors import ArgumentError, suggestion
from kernel_cache.loader.memory import Address, TensorList
from kernel_cache.loader.scalars import bind_scalars, component_value
from kernel_cache.pack.argument import Argument
from kernel_cache.pack.ascend import LIST
from kernel_cache.pack.dtypes import ITEM_SIZES
from kernel_cache.pack.json_info import KernelJsonInfo
from kernel_cache.pack.signature import Signature
from kernel_cache.pack.sizes import evaluate, learn, names_in

Scalars = Mapping[str, Any]
# An Address; or where an AscendC kernel takes a list of tensors, each one's Address and shape.
Buffers = Any


def check_addresses(addresses: Sequence[object]) -> None:
    for address in addresses:
        if not isinstance(address, Address):
            raise ArgumentError(f"a launch takes Address objects, not {type(address).__name__}")
        if address.is_freed:
            raise ArgumentError(f"{address} is freed already")


def buffers_in(given: Buffers) -> list[Address]:
    return [given] if isinstance(given, Address) else [address for address, _ in given]


def as_the_json_says(
    info: KernelJsonInfo, inputs: Sequence[Buffers], workspaces: Sequence[Address], outputs: Sequence[Buffers]
) -> list[int | TensorList]:
    """Return the inputs, outputs and workspaces of a kernel that has no `args`."""
    values = [*_tensors("inputs", info, inputs), *_tensors("outputs", info, outputs)]
    check_addresses(workspaces)
    sizes = info.ascend.with_debug_buffer([max(size, 0) for size in info.workspaces])
    if sizes and len(workspaces) != len(sizes):
        noun = "workspace" if len(sizes) == 1 else "workspaces"
        raise ArgumentError(f"has {len(sizes)} {noun}, but {len(workspaces)} were given")
    for number, (size, workspace) in enumerate(zip(sizes, workspaces, strict=False)):
        if workspace.size < size:
            debug = f", of which {info.ascend.debug_bytes:,} are its debugBufSize" if info.ascend.debug_bytes else ""
            raise ArgumentError(f"workspace {number} has {workspace.size:,} bytes, and needs {size:,}{debug}")
    if not workspaces and info.ascend.inputs is not None:
        return [*values, 0]  # an AscendC kernel has a parameter for a workspace even if it uses none
    return values + [each.addr for each in workspaces]


def _tensors(side: str, info: KernelJsonInfo, given: Sequence[Buffers]) -> Iterator[int | TensorList]:
    ascend = info.ascend
    parameters = ascend.inputs if side == "inputs" else ascend.outputs
    if parameters is None or (not ascend.folds_lists and any(each.kind == LIST for each in parameters)):
        check_addresses(given)  # each tensor has a slot of its own, and nothing says how many there are
        yield from (address.addr for address in given)
        return
    if len(given) != len(parameters):
        names = ", ".join(each.name for each in parameters)
        raise ArgumentError(f"the {side} are [{names}], but {len(given)} were given; Address(0, 0) is an absent one")
    for parameter, value in zip(parameters, given, strict=True):
        if parameter.kind == LIST:
            yield _tensor_list(parameter.name, value)
            continue
        check_addresses([value])
        if value.addr or not parameter.is_optional or ascend.keeps_absent_slots:
            yield value.addr


def _tensor_list(name: str, given: Buffers) -> int | TensorList:
    if given in ([], (), Address(0, 0)):
        return 0
    try:
        shapes = [tuple(map(operator.index, shape)) for _, shape in given]
    except (TypeError, ValueError):
        raise ArgumentError(f"{name!r} is a list of tensors (folded_with_desc); pass [(address, shape), ...]") from None
    check_addresses(buffers := buffers_in(given))
    if any(not 0 <= size < 1 << 63 for shape in shapes for size in shape):
        raise ArgumentError(f"{name!r} has a tensor with a size that is negative or too large")
    return TensorList([address.addr for address in buffers], shapes)


def resolve_sizes(signature: Signature, inputs: Sequence[Address], scalars: Scalars) -> dict[str, Any]:
    """The value of each symbol and scalar."""
    check_addresses(inputs)
    _check_count("inputs", signature.inputs, inputs)
    symbols = _read_symbols(signature, inputs, scalars)
    return bind_scalars(signature, scalars, symbols) | symbols


def order_arguments(
    signature: Signature,
    sizes: Mapping[str, Any],
    inputs: Sequence[Address],
    workspaces: Sequence[Address],
    outputs: Sequence[Address],
) -> list[int | float]:
    values = dict(sizes)
    for kind, arguments, addresses in (
        ("inputs", signature.inputs, inputs),
        ("outputs", signature.outputs, outputs),
        ("workspaces", signature.workspaces, workspaces),
    ):
        _check_count(kind, arguments, addresses)
        for argument, address in zip(arguments, addresses, strict=True):
            if address.size < (needed := argument.bytes_for(sizes)):
                raise ArgumentError(f"argument {argument.name!r} has {address.size:,} bytes, and needs {needed:,}")
            values[argument.name] = address.addr
    for argument in signature.components:
        tensor = next(
            each for each in signature.arguments if argument.component and each.name == argument.component.tensor
        )
        values[argument.name] = component_value(argument, tensor, tensor.shape_for(sizes))
    return [values[argument.name] for argument in signature.arguments]


def _check_count(kind: str, arguments: Sequence[Argument], addresses: Sequence[Address]) -> None:
    if len(arguments) != len(addresses):
        names = ", ".join(argument.name for argument in arguments)
        raise ArgumentError(f"the {kind} are [{names}], but {len(addresses)} were given")


def _read_symbols(signature: Signature, inputs: Sequence[Address], scalars: Scalars) -> dict[str, int]:
    """The inputs' symbols: those in `scalars`, then each that is the one unknown in some input's size."""
    known = signature.symbols | {argument.name for argument in signature.scalars}
    symbols = {}
    for name, value in scalars.items():
        if name not in known:
            raise ArgumentError(f"has no scalar {name!r}{suggestion(name, known)}")
        if name in signature.symbols:
            if not hasattr(value, "__index__") or value < 0:
                raise ArgumentError(f"argument {name!r} is a size, and cannot be {value!r}")
            symbols[name] = int(value)
    for _ in signature.inputs:
        for argument, address in zip(signature.inputs, inputs, strict=True):
            unknown = [size for size in argument.shape if not names_in(size) <= symbols.keys()]
            if len(unknown) == 1:
                others = (evaluate(size, symbols) for size in argument.shape if size != unknown[0])
                step = prod(others) * ITEM_SIZES[argument.dtype]
                if step > 0 and address.size % step == 0:
                    learn(unknown[0], address.size // step, symbols)
        if signature.input_symbols <= symbols.keys():
            break
    needed = {name for argument in signature.inputs for size in argument.shape for name in names_in(size)}
    if missing := sorted(needed - symbols.keys()):
        raise ArgumentError(f"the inputs' sizes do not give {missing[0]!r}; pass scalars={{{missing[0]!r}: ...}}")
    # A buffer may be larger than it needs to be, but then its size is no evidence of a symbol.
    for argument, address in zip(signature.inputs, inputs, strict=True):
        guessed = [name for size in argument.shape for name in sorted(names_in(size)) if name not in scalars]
        if guessed and address.size != argument.bytes_for(symbols):
            raise ArgumentError(f"the inputs' sizes disagree on {guessed[0]!r}; pass scalars={{{guessed[0]!r}: ...}}")
    return symbols
