"""The values that a Python function holds, besides its code and its globals."""

from types import FunctionType
from typing import Any


def closure_of(function: FunctionType) -> dict[str, Any]:
    """Return the function's closure by name, without the variables that have no value yet."""
    values: dict[str, Any] = {}
    if function.__closure__ is None:
        return values
    for name, cell in zip(function.__code__.co_freevars, function.__closure__, strict=True):
        try:
            values[name] = cell.cell_contents
        except ValueError:
            continue
    return values


def defaults_and_closure_of(function: FunctionType) -> list[Any]:
    """Return the defaults of the function's positional parameters, and then the values in its closure."""
    return [*(function.__defaults__ or ()), *closure_of(function).values()]
