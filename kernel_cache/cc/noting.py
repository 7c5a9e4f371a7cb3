"""Taking down every question that a look in the cache puts to this host.

The questions are caught where Python asks them, in `os` and `open`, and not where kcache means to ask them. So a
receipt also has those that the look is later taught. kcache-cc has its process to itself, which makes that safe.

The look must not go round these functions, as `io.open`, `os.environb`, `DirEntry.stat` or an answer that the process
has kept would. A test compares a receipt with the look's system calls.
"""

import builtins
import os
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager
from typing import Any

from kernel_cache.cc import answers
from kernel_cache.cc.answers import Question, Stamp

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT


class Notes:
    """What a look has asked. It is not `repeatable` if it did more than ask, or if an answer changed meanwhile."""

    def __init__(self) -> None:
        self.questions: dict[Question, object] = {}
        self.opened: dict[str, Stamp] = {}  # each file as it was before it was read
        self.variables: set[str] = set()
        self.has_listed_variables = False
        self.is_repeatable = True

    def ask(self, kind: str, subject: Any, more: int = 0) -> None:
        subject = subject if isinstance(subject, int) else os.fsdecode(subject)
        if (kind, subject, more) not in self.questions:
            self.questions[kind, subject, more] = answers.answer(kind, subject, more)

    def add(self, kind: str, subject: Any, more: int, answer: object) -> None:
        subject = subject if isinstance(subject, int) else os.fsdecode(subject)
        if self.questions.setdefault((kind, subject, more), answer) != answer:
            self.is_repeatable = False

    def add_open(self, path: Any, descriptor: int) -> None:
        status = os.fstat(descriptor)
        if not answers.is_regular(status):
            self.add(answers.STAT, path, 0, answers.describe(status))
        elif self.opened.setdefault(os.fsdecode(path), answers.stamp_of(status)) != answers.stamp_of(status):
            self.is_repeatable = False


@contextmanager
def noting(notes: Notes) -> Iterator[None]:
    replaced: list[tuple[object, str, object]] = []
    for module, name, replacement in _replacements(notes):
        replaced.append((module, name, getattr(module, name)))
        setattr(module, name, replacement)
    try:
        yield
    finally:
        for module, name, original in replaced:
            setattr(module, name, original)


def _replacements(notes: Notes) -> list[tuple[object, str, object]]:
    def asking(function: Callable[..., Any], kind: str, summary: Callable[[Any], object]) -> Callable[..., Any]:
        def ask(subject: Any, *more: int, **options: Any) -> Any:
            if options or (isinstance(subject, int) and kind not in (answers.IS_TERMINAL, answers.SAME_STREAM)):
                notes.is_repeatable = False  # a receipt cannot ask it in this way
                return function(subject, *more, **options)
            try:
                result = function(subject, *more)
            except OSError as error:
                notes.add(kind, subject, sum(more), -(error.errno or 0))
                raise
            notes.add(kind, subject, sum(more), summary(result))
            return result

        return ask

    def opening(function: Callable[..., Any]) -> Callable[..., Any]:
        def open_and_note(path: Any, *more: Any, **options: Any) -> Any:
            if isinstance(path, int):
                return function(path, *more, **options)
            how = more[0] if more else "r"
            if options.keys() - {"buffering"} or (how & _WRITING if isinstance(how, int) else how not in ("r", "rb")):
                notes.is_repeatable = False
            try:
                opened = function(path, *more, **options)
            except OSError:
                notes.ask(answers.ACCESS, path, os.R_OK)
                if notes.questions[answers.ACCESS, os.fsdecode(path), os.R_OK]:
                    notes.is_repeatable = False  # the failure was no lasting answer
                raise
            notes.add_open(path, opened if isinstance(opened, int) else opened.fileno())
            return opened

        return open_and_note

    def scan(path: Any, original: Callable[..., Any] = os.scandir) -> Any:
        notes.ask(answers.LIST, path)
        return original(path)

    def make_folder(*arguments: Any, original: Callable[..., None] = os.mkdir, **options: Any) -> None:
        notes.is_repeatable = False  # it is about to start a program, whose questions cannot be taken down
        original(*arguments, **options)

    return [
        (os, "stat", asking(os.stat, answers.STAT, answers.describe)),
        (os, "lstat", asking(os.lstat, answers.LSTAT, answers.describe)),
        (os, "access", asking(os.access, answers.ACCESS, bool)),
        (os, "readlink", asking(os.readlink, answers.READLINK, os.fsdecode)),
        (os, "listdir", asking(os.listdir, answers.LIST, sorted)),
        (os, "isatty", asking(os.isatty, answers.IS_TERMINAL, bool)),
        (os.path, "sameopenfile", asking(os.path.sameopenfile, answers.SAME_STREAM, bool)),
        (os, "scandir", scan),
        (os, "open", opening(os.open)),
        (builtins, "open", opening(builtins.open)),
        (os, "mkdir", make_folder),
        (os, "environ", _NotedVariables(os.environ, notes)),
    ]


class _NotedVariables(MutableMapping[str, str]):
    """Stands in for `os.environ`."""

    def __init__(self, variables: MutableMapping[str, str], notes: Notes) -> None:
        self._variables = variables
        self._notes = notes

    def __getitem__(self, name: str) -> str:
        self._notes.variables.add(name)
        return self._variables[name]

    def __iter__(self) -> Iterator[str]:
        self._notes.has_listed_variables = True
        return iter(self._variables)

    def __len__(self) -> int:
        self._notes.has_listed_variables = True
        return len(self._variables)

    def __setitem__(self, name: str, value: str) -> None:
        self._notes.is_repeatable = False
        self._variables[name] = value

    def __delitem__(self, name: str) -> None:
        self._notes.is_repeatable = False
        del self._variables[name]

    def copy(self) -> dict[str, str]:
        return dict(self)
