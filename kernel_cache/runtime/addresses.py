"""Matching a launch's raw buffers to a kernel's arguments."""

from collections.abc import Mapping, Sequence
from typing import Any

from kernel_cache.errors import ArgumentError, suggestion
from kernel_cache.pack.signature import Argument, Signature
from kernel_cache.runtime.memory import Address
from kernel_cache.runtime.scalars import bind_scalars, component_value

Scalars = Mapping[str, int | float]


def check_addresses(addresses: Sequence[object]) -> None:
    for address in addresses:
        if not isinstance(address, Address):
            raise ArgumentError(f"a launch takes Address objects, not {type(address).__name__}")
        if address.is_freed:
            raise ArgumentError(f"{address} is freed already")


def check_workspaces(sizes: Sequence[int], workspaces: Sequence[Address]) -> None:
    """Against the JSON's list, where that is all that describes them."""
    if sizes and len(workspaces) != len(sizes):
        raise ArgumentError(f"has {len(sizes)} workspace{'s' * (len(sizes) != 1)}, but {len(workspaces)} were given")
    for number, (size, workspace) in enumerate(zip(sizes, workspaces, strict=False)):
        if workspace.size < size:
            raise ArgumentError(f"workspace {number} has {workspace.size:,} bytes, and needs {size:,}")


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
            unknown = [size for size in argument.shape if isinstance(size, str) and size not in symbols]
            if len(unknown) == 1:
                step = argument.bytes_for({**symbols, unknown[0]: 1})
                if step and address.size % step == 0:
                    symbols[unknown[0]] = address.size // step
        if signature.input_symbols <= symbols.keys():
            break
    if missing := sorted(signature.input_symbols - symbols.keys()):
        raise ArgumentError(f"the inputs' sizes do not give {missing[0]!r}; pass scalars={{{missing[0]!r}: ...}}")
    # A buffer may be larger than it needs to be, but then its size is no evidence of a symbol.
    for argument, address in zip(signature.inputs, inputs, strict=True):
        guessed = [size for size in argument.shape if isinstance(size, str) and size not in scalars]
        if guessed and address.size != argument.bytes_for(symbols):
            raise ArgumentError(f"the inputs' sizes disagree on {guessed[0]!r}; pass scalars={{{guessed[0]!r}: ...}}")
    return symbols
