"""Matching a call's arrays and numbers to a kernel's arguments."""

from collections.abc import Mapping, Sequence
from itertools import repeat
from typing import Any, NamedTuple, Protocol

from kernel_cache.errors import ArgumentError, suggestion
from kernel_cache.loader.scalars import bind_scalars, checked_scalar, component_value
from kernel_cache.pack.argument import Argument
from kernel_cache.pack.signature import Signature
from kernel_cache.pack.sizes import evaluate, fits, names_in

MOST_LAYOUTS = 256

# An argument's place in the signature, and the argument.
_Slot = tuple[int, Argument]


class Arrays(Protocol):
    """Where a call's tensors are. Both methods return something with a `shape` and `strides`, and its address."""

    def take(self, argument: Argument, value: Any) -> tuple[Any, int]: ...

    def make(self, argument: Argument, shape: tuple[int, ...]) -> tuple[Any, int]: ...


class Layout(NamedTuple):
    """What follows from the shapes of a call."""

    symbols: dict[str, int]
    filled_in: list[tuple[int, int | float]]
    to_make: list[tuple[int, Argument, tuple[int, ...]]]


class Binder:
    """Matches a call's arguments to a kernel's signature, checks them, and makes its outputs."""

    def __init__(self, signature: Signature) -> None:
        self._signature = signature
        self._slots = {argument.name: (index, argument) for index, argument in enumerate(signature.arguments)}
        self._passed = [self._slots[argument.name] for argument in signature.passed]
        self._components = [
            (index, each, self._slots[each.component.tensor][0])
            for index, each in self._slots.values()
            if each.component
        ]
        self._blank: list[Any] = [None] * len(signature.arguments)
        # A job calls a kernel with few different shapes, so each combination is checked once.
        self._layouts: dict[tuple[Any, ...], Layout] = {}

    def bind(
        self, args: Sequence[Any], keywords: Mapping[str, Any], arrays: Arrays
    ) -> tuple[list[Any], list[Any], Layout]:
        """Return the device's values and the arrays behind them, both in the signature's order, and the layout."""
        slots = self._passed
        seen: list[object] = []
        if keywords or len(args) != len(slots):
            slots, args = self._by_name(args, keywords)
            seen.append(tuple([argument.name for _, argument in slots]))
        values, tensors = self._blank.copy(), self._blank.copy()
        for (index, argument), value in zip(slots, args):  # noqa: B905 (the keyword doubles the cost of zip)
            if argument.direction:
                array, values[index] = arrays.take(argument, value)
                tensors[index] = array
                seen.append(array.shape)
            else:
                values[index] = number = checked_scalar(argument, value)
                seen.append(number if argument.name in self._signature.symbols else None)
        key = tuple(seen)
        layout = self._layouts.get(key) or self._lay_out(key, values, tensors)
        for index, number in layout.filled_in:
            values[index] = number
        for index, argument, shape in layout.to_make:
            tensors[index], values[index] = arrays.make(argument, shape)
        for index, argument, owner in self._components:
            tensor = tensors[owner]
            values[index] = component_value(
                argument, self._signature.arguments[owner], tensor.shape, tensor.strides, getattr(tensor, "offset", 0)
            )
        return values, tensors, layout

    def _by_name(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> tuple[list[_Slot], list[Any]]:
        slots, values = self._passed[: len(args)], list(args)
        if len(args) > len(slots):
            raise ArgumentError(f"{self._takes()}, not {len(args)}; outputs and sizes are filled in, or passed by name")
        taken = [index for index, _ in slots]
        for name, value in keywords.items():
            slot = self._slots.get(name)
            if slot is None or slot[1].component or slot[1].storage == "local":
                raise ArgumentError(f"has no argument {name!r}{suggestion(name, self._slots.keys() - {name})}")
            if slot[0] in taken:
                raise ArgumentError(f"argument {name!r} is given twice")
            if value is not None or slot[1].direction not in ("out", "work"):
                slots.append(slot)
                values.append(value)
        for _, argument in self._passed[len(args) :]:
            if argument.name not in keywords:
                raise ArgumentError(f"argument {argument.name!r} is missing; the kernel {self._takes()}")
        return slots, values

    def _takes(self) -> str:
        names = [argument.name for _, argument in self._passed]
        return f"takes {len(names)} argument{'' if len(names) == 1 else 's'} ({', '.join(names)})"

    def _lay_out(self, key: tuple[Any, ...], values: list[Any], tensors: list[Any]) -> Layout:
        signature = self._signature
        symbols: dict[str, int] = {}
        for argument in signature.inputs:
            check_shape(argument, tensors[self._slots[argument.name][0]].shape, symbols)
        scalars = [self._slots[argument.name] for argument in signature.scalars]
        given = {argument.name: values[index] for index, argument in scalars if values[index] is not None}
        numbers = bind_scalars(signature, given, symbols)
        filled_in = [(self._slots[name][0], number) for name, number in numbers.items() if name not in given]
        for argument in signature.inputs:  # again, now that every name in their arithmetic is known
            check_shape(argument, tensors[self._slots[argument.name][0]].shape, symbols)
        to_make = []
        for index, argument in (self._slots[each.name] for each in signature.outputs + signature.workspaces):
            if tensors[index] is None:
                to_make.append((index, argument, argument.shape_for(symbols)))
            else:
                check_shape(argument, tensors[index].shape, symbols)
        if len(self._layouts) >= MOST_LAYOUTS:
            self._layouts.clear()
        layout = self._layouts[key] = Layout(symbols, filled_in, to_make)
        return layout


def check_shape(argument: Argument, shape: tuple[int, ...], symbols: dict[str, int]) -> None:
    if len(shape) == len(argument.shape) and all(map(fits, argument.shape, shape, repeat(symbols))):
        return
    known = ", ".join(
        f"{size}={evaluate(size, symbols)}" if isinstance(size, str) and names_in(size) <= symbols.keys() else str(size)
        for size in argument.shape
    )
    raise ArgumentError(f"argument {argument.name!r} has shape {list(shape)}, expected [{known}]")
