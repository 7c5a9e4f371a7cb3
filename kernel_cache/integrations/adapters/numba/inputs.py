"""Everything that a Numba compile can take in, found by walking from its function. Numba's own key has little of it."""

import weakref
from collections import deque
from collections.abc import Iterable
from hashlib import sha256
from types import FunctionType, ModuleType
from typing import Any

from .definitions import Part, dispatcher_of, parts_of
from .extensions import Extensions
from .libraries import full_name
from .values import Definition, Description, NotImportedError, UnknownInputError, Use


class _History:
    """What a function, class or module held at earlier compiles.

    Numba keeps what it compiled from a function, also when a global changes afterwards. A later caller then gets the
    old value, while its key would name the new one.
    """

    def __init__(self) -> None:
        self._first: dict[tuple[Use, str], object] = {}
        self.changed_part: str | None = None

    def note(self, part: Part, state: object) -> None:
        if self._first.setdefault((part.use, part.name), state) != state:
            self.changed_part = part.name.removeprefix("reads ")


class _GeneralExtensions:
    """Whether keys can hold the program's extensions of Numba itself, which are part of each key.

    If not, no function has a key, and walking its inputs would only cost time: seconds, under PyTensor. Without those
    walks no history is noted, so the answer then stands for the rest of the process.
    """

    def __init__(self) -> None:
        self.why_uncacheable: str | None = None

    def check(self, general: Part, holder: Any, extensions: Extensions) -> None:
        seen: dict[tuple[int, Use], Definition] = {}
        pending: deque[tuple[Any, Iterable[Part]]] = deque([(holder, [general])])
        while pending and self.why_uncacheable is None:
            holder, parts = pending.popleft()
            try:
                for part in parts:
                    for each in Description(part.value, part.use, extensions).definitions:
                        if seen.setdefault((id(each.value), each.use), each) is each:
                            pending.append((each.value, parts_of(each, extensions)))
            except NotImportedError:
                continue
            except Exception as error:  # looking at the program's objects may run its code
                self.why_uncacheable = _reason(error, holder)


_histories: "weakref.WeakKeyDictionary[Any, _History]" = weakref.WeakKeyDictionary()
_general_extensions = _GeneralExtensions()


class Inputs:
    """A hash of some parts and of all that they lead to. The caller holds Numba's compiler lock."""

    def __init__(self, function: FunctionType, parts: Iterable[Part], target: Any) -> None:
        # The program's functions, classes and the like. Two processes with one digest have them in one order.
        self.definitions: list[Definition] = []
        self.library_modules: set[str] = set()
        self.why_uncacheable = _general_extensions.why_uncacheable
        self._extensions = Extensions(target)
        self._numbers: dict[tuple[int, Use], int] = {}
        self._described = 0
        self._referred_to: set[int] = set()
        self._hash = sha256()
        self.definitions.append(Definition(function, Use.BODY))
        self._numbers[id(function), Use.BODY] = 0
        self._general = Part("extensions", [tuple(extension) for extension in self._extensions.general], Use.RUN)
        self.digest = self.add([*parts, self._general])

    def add(self, parts: Iterable[Part]) -> bytes:
        """Take in more, and return the hash of everything so far."""
        for part in parts:
            self._add_part(part, self.definitions[0].value)
        while self._described < len(self.definitions):
            if _general_extensions.why_uncacheable:
                return b""
            self._add_definition(self.definitions[self._described])
            self._described += 1
        for number, (value, _) in enumerate(self.definitions):
            # The function itself is compiled afresh, so its past matters only if it calls itself.
            if number in self._referred_to and _has_history(value) and _histories[value].changed_part:
                changed = _histories[value].changed_part
                self.refuse(f"{changed} has changed for {full_name(value)} since an earlier compile in this process")
        return self._hash.digest()

    def refuse(self, reason: str) -> None:
        if self.why_uncacheable is None:
            # Checked only now, since a walk that refuses nothing shows that keys can hold the extensions.
            _general_extensions.check(self._general, self.definitions[0].value, self._extensions)
            self.why_uncacheable = _general_extensions.why_uncacheable or reason

    def is_portable(self, value: Any) -> bool:
        """Whether the Numba types in the value, once pickled, are equal to those of another process."""
        try:
            return not Description(value, Use.COMPILED, self._extensions).has_type_of_this_process
        except UnknownInputError:
            return False

    def callees(self) -> dict[int, Any]:
        """Return the jitted functions and the ufuncs, each by its first number among the definitions."""
        firsts: dict[int, tuple[int, Any]] = {}
        for number, (value, _) in enumerate(self.definitions):
            if dispatcher_of(value) is not None:
                firsts.setdefault(id(value), (number, value))
        return dict(firsts.values())

    def _add_definition(self, definition: Definition) -> None:
        self._hash.update(f"\ndefinition {definition.use.name}".encode())
        history = _History()
        if _has_history(definition.value):
            history = _histories.setdefault(definition.value, history)
        try:
            for part in parts_of(definition, self._extensions):
                history.note(part, self._add_part(part, definition.value))
        except Exception as error:  # looking at the program's objects may run its code
            self.refuse(_reason(error, definition.value))

    def _add_part(self, part: Part, holder: Any) -> object:
        """Return the part's state, to compare within this process."""
        try:
            description = Description(part.value, part.use, self._extensions)
        except Exception as error:
            self.refuse(_reason(error, holder))
            return None
        self.library_modules |= description.library_modules
        numbers = list(map(self._number_of, description.definitions))
        self._hash.update(ascii((part.name, description.text, numbers)).encode())
        return hash(description.text), [id(each.value) for each in description.definitions]

    def _number_of(self, definition: Definition) -> int:
        number = self._numbers.setdefault((id(definition.value), definition.use), len(self.definitions))
        if number == len(self.definitions):
            self.definitions.append(definition)
        self._referred_to.add(number)
        return number


def _reason(error: Exception, holder: Any) -> str:
    if isinstance(error, UnknownInputError):
        return f"{full_name(holder)} uses {error}, which no key can hold"
    return f"looking at what {full_name(holder)} uses raised {type(error).__name__}"


def _has_history(value: Any) -> bool:
    return isinstance(value, (FunctionType, type, ModuleType))
