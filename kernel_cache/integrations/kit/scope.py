"""Scope: how one patch tells the patches that run inside its call where they are."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Generic, TypeVar

_State = TypeVar("_State")


class Scope(Generic[_State]):
    """Holds a state for as long as one call of a runtime lasts. Scopes nest, and do not cross threads."""

    def __init__(self) -> None:
        self._innermost: ContextVar[tuple[_State, ExitStack]] = ContextVar("kcache scope")

    @contextmanager
    def enter(self, state: _State) -> Iterator[_State]:
        """Leaving the block ends each reservation that was made with `building_in=` this scope."""
        with ExitStack() as endings:
            endings.callback(self._innermost.reset, self._innermost.set((state, endings)))
            yield state

    def get(self) -> _State | None:
        """Return the state, or None outside the scope."""
        return self._innermost.get((None,))[0]

    def current(self) -> _State:
        """Return the state. Outside the scope this raises LookupError, at which a patch's feature steps aside."""
        state = self.get()
        if state is None:
            raise LookupError("its cache is used from an unknown place")
        return state

    def at_end(self, action: Callable[[], object]) -> None:
        self._innermost.get()[1].callback(action)
