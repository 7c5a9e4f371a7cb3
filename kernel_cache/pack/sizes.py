"""A size in a shape or a launch: a number, a name, or integer arithmetic such as `(n + 7) / 8`."""

import operator
import re
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import Any

from kernel_cache.errors import ArgumentError, brief

Size = int | str
MAX_SIZE_LETTERS = 1000

_TOKEN = r"[A-Za-z_][A-Za-z0-9_]*|[0-9]{1,19}(?![0-9])|//?|\S"


def _divide(left: Any, right: Any) -> Any:
    """Round toward zero, as the kernel's own C does."""
    return left // right if (left >= 0) == (right > 0) else -(-left // right)


# Each operator's precedence, and what it does.
_OPERATORS: dict[str, tuple[int, Callable[[Any, Any], Any]]] = {
    "+": (1, operator.add),
    "-": (1, operator.sub),
    "*": (2, operator.mul),
    "/": (2, _divide),
    "%": (2, lambda left, right: left - right * _divide(left, right)),
}


def parse_size(text: str) -> Size:
    """Return a number if the text is one, and else the text in its one spelling, as in `m*n + 1`."""
    steps = _steps(text)
    if len(steps) == 1:
        return steps[0]
    spaced = (f" {token[0]} " if token[0] in "+-/%" else token for token in re.findall(_TOKEN, text))
    return "".join(str(int(token)) if token.isdigit() else token for token in spaced)


@lru_cache(maxsize=1024)
def names_in(size: Size) -> frozenset[str]:
    return frozenset() if isinstance(size, int) else frozenset(_names(size))


def product(sizes: Iterable[Size]) -> str:
    return "*".join(f"({size})" if " " in str(size) else str(size) for size in sizes)


def evaluate(size: Size, values: Mapping[str, Any]) -> Any:
    """Return the size's value, given that of each name in it. Those may be torch's symbolic integers."""
    if isinstance(size, int) or size in values:
        return size if isinstance(size, int) else values[size]
    stack = []
    for step in _steps(size):
        if isinstance(step, int) or step not in _OPERATORS:
            stack.append(step if isinstance(step, int) else values[step])
        elif step in "/%" and stack[-1] == 0:
            raise ArgumentError(f"the size {brief(size)} divides by zero")
        else:
            stack[-2:] = [_OPERATORS[step][1](*stack[-2:])]
    return stack[0]


@lru_cache(maxsize=1024)
def name_given_by(size: Size) -> str | None:
    """Return the name whose value follows from the size's, as `n` does from `2*n + 1`, but not from `n / 2`."""
    if isinstance(size, int) or "/" in size or "%" in size or len(names := _names(size)) != 1:
        return None
    _, step = start_and_step(size, names[0])
    return names[0] if step != 0 else None


def start_and_step(size: Size, name: str) -> tuple[int, int]:
    """Return the size's value when its one name is 0, and how much it grows each time that the name does by 1."""
    start = evaluate(size, {name: 0})
    return start, evaluate(size, {name: 1}) - start


def learn(size: Size, value: Any, symbols: dict[str, Any]) -> None:
    """Add to `symbols` what follows from the size having this value."""
    if (name := name_given_by(size)) is None or name in symbols:
        return
    if name == size:
        symbols[name] = value
    else:
        start, step = start_and_step(size, name)
        symbols[name] = max((value - start) // step, 0)


def fits(size: Size, value: int, symbols: dict[str, int]) -> bool:
    """Learn from a size's value, and tell whether it can have that. While a name in it is unknown, it can."""
    learn(size, value, symbols)
    return not names_in(size) <= symbols.keys() or bool(evaluate(size, symbols) == value)


def _names(text: str) -> list[str]:
    return [step for step in _steps(text) if isinstance(step, str) and step not in _OPERATORS]


@lru_cache(maxsize=4096)
def _steps(text: str) -> tuple[Size, ...]:
    """Return the numbers, names and operators in postfix order."""
    refusal = ArgumentError(f"a size is a whole number, a name, or arithmetic with + - * / % and (), not {brief(text)}")
    if len(text) > MAX_SIZE_LETTERS:
        raise ArgumentError(f"a size has at most {MAX_SIZE_LETTERS:,} characters")
    steps: list[Size] = []
    waiting: list[str] = []  # operators and opening brackets
    wants_value = True
    for token in re.findall(_TOKEN, f"({text})"):
        token = "/" if token == "//" else token
        if wants_value and token == "(":
            waiting.append(token)
        elif wants_value and token.isascii() and (token.isidentifier() or token.isdigit()):
            steps.append(int(token) if token.isdigit() else token)
            wants_value = False
        elif not wants_value and waiting and (token == ")" or token in _OPERATORS):
            precedence = 0 if token == ")" else _OPERATORS[token][0]
            while waiting[-1] != "(" and _OPERATORS[waiting[-1]][0] >= precedence:
                steps.append(waiting.pop())
            if token == ")":
                waiting.pop()
            else:
                waiting.append(token)
                wants_value = True
        else:
            raise refusal
    if waiting or wants_value:
        raise refusal
    return tuple(steps)
