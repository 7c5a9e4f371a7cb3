"""What a build depended on besides the contents of files: a link's target, a folder's names, a variable's value.

A fact is a kind, a subject and the value that was measured. A record spells it `$KIND VALUE SUBJECT`, as the name of
a program that must not be on PATH. That is true of any host, so a record needs no other table for them.

VALUE is 32 hex digits of the sha256 of what was measured, or `-` for nothing. The kinds are:

  - `folder`, `listing`, `modules`: That a folder exists; the names in it; those of them that Python could import
  - `link`, `venv`: Where a link leads; the settings of a `pyvenv.cfg`
  - `found`, `home`: Whether a program is on `PATH`; where it is installed
  - `library`: The library of that name on `LD_LIBRARY_PATH`, if it differs from the recorded file
  - `variable`, `cpu`: A variable's value; the processor
  - `pin`: The real path of a placeholder that the result spells out
  - `plan`, `steps`: What the compiler prints with the flag SUBJECT; the programs that its wrapper runs meanwhile
  - `circumstance`: For `kcache-cc`: the output's names, the terminal and language, or whether stdin is empty
  - `watched`: Nothing. A result without it applies only to a plain build.
  - `expanded`: Nothing. It says that `__FILE__` was looked at. A result without it does not apply if it has a file
    under `$1` or the like.
"""

import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from hashlib import sha256
from typing import NamedTuple

from kernel_cache.compiler.dependencies import loader_cache, variables
from kernel_cache.compiler.dependencies.movable_folders import ON_PATH, MovableFolders, is_system
from kernel_cache.compiler.host import Host
from kernel_cache.hardware.cpu import describe_cpu
from kernel_cache.pack.files import read_start
from kernel_cache.store.formats.deps import Group

FOLDER, LISTING, MODULES, LINK, VENV = "folder", "listing", "modules", "link", "venv"
FOUND, HOME, LIBRARY, VARIABLE, CPU, PIN = "found", "home", "library", "variable", "cpu", "pin"
INDEXED = "indexed"
# These say how a build was recorded: that it was watched, that its tools were searched for variables, and that the
# expansions of `__FILE__` were looked at.
WATCHED, SEARCHED, EXPANDED = "watched", "searched", "expanded"
# `recording/plan.py` measures the first two, and `Invocation.circumstance` the third.
PLAN, STEPS, CIRCUMSTANCE = "plan", "steps", "circumstance"
OF_AN_INVOCATION = (WATCHED, SEARCHED, EXPANDED, PLAN, STEPS, CIRCUMSTANCE)  # and not of this host alone

_NOTHING = "-"


class Fact(NamedTuple):
    """One measurement. Its subject is a path's name from `movable_folders.py`, or the name of a program or variable."""

    kind: str
    value: str
    subject: str

    def __str__(self) -> str:
        return f"${self.kind} {self.value} {self.subject}"


def facts_in(groups: Iterable[Group], start: str | tuple[str, ...] = "$") -> list[Fact]:
    names = [name for group in groups for name in group["programs"] if name.startswith(start)]
    return [Fact(*[*name[1:].split(" ", 2), "", ""][:3]) for name in names]


def has_numbered_files(groups: Iterable[Group]) -> bool:
    """Whether the build read from a folder that a flag gives by its absolute path."""
    return any(name[0] == "$" and name[1:2].isdigit() for group in groups for name in group["files"])


def short_hash(text: str | None) -> str:
    """A value is stored as its hash, since it may be a path of this host or a secret."""
    return _NOTHING if text is None else sha256(os.fsencode(text)).hexdigest()[:32]


class Surveyor:
    """Measures facts on this host, for a build that has just finished or for one that is asked for."""

    def __init__(self, host: Host, movable: MovableFolders) -> None:
        self._host = host
        self._movable = movable
        # For each kind: how it is measured, and what to say when it differs.
        self._kinds: dict[str, tuple[Callable[[str], str | None], str]] = {
            FOLDER: (lambda name: "folder" if os.path.isdir(movable.path_of(name)) else None, "{} is gone"),
            LISTING: (lambda name: self._listing(name, bool), "the folder {} has other files"),
            MODULES: (lambda name: self._listing(name, _is_module), "the folder {} has other Python modules"),
            LINK: (lambda name: movable.hide(os.readlink(movable.path_of(name))), "the link {} leads elsewhere"),
            VENV: (self._venv, "{} has other settings"),
            FOUND: (lambda name: host.which(name) and "found", "the program {} is new on PATH, or gone from it"),
            HOME: (self._home, "the program {} is found in another installation"),
            LIBRARY: (self._replacement, "LD_LIBRARY_PATH has another {}"),
            INDEXED: (self._indexed, "ldconfig has put another {} first"),
            VARIABLE: (self._variable, "the variable {} changed"),
            CPU: (lambda _: describe_cpu(), "it was built for another processor"),
            PIN: (self._location, "it was built elsewhere, and spells out that path in place of {}"),
        }

    def measure(self, kind: str, subject: str) -> Fact:
        value = None
        with suppress(OSError):
            value = self._kinds[kind][0](subject)
        return Fact(kind, short_hash(value), subject)

    def change(self, fact: Fact) -> str | None:
        """Say how this host differs from the fact, if it does."""
        if fact.kind not in self._kinds:
            return f"a later kcache recorded its {fact.kind}, which this one cannot check"
        if self.measure(fact.kind, fact.subject) == fact:
            return None
        shown = self._movable.path_of(fact.subject) if fact.kind == PIN else self._movable.shown(fact.subject)
        return self._kinds[fact.kind][1].format(shown)

    def _listing(self, name: str, counts: Callable[["os.DirEntry[str]"], bool]) -> str:
        with os.scandir(self._movable.path_of(name)) as entries:
            return "/".join(sorted(entry.name for entry in entries if entry.name != "__pycache__" and counts(entry)))

    def _venv(self, name: str) -> str:
        """Return the lines of `pyvenv.cfg` that shape imports. The rest say how and where it was made."""
        text = os.fsdecode(read_start(self._movable.path_of(name), 1 << 16))
        return "\n".join(re.findall(r"(?m)^(?:home|include-system-site-packages)\b.*", text))

    def _home(self, program: str) -> str:
        home = self._movable.path_of(ON_PATH + program)
        return home if is_system(home) else "its own"

    def _replacement(self, name: str) -> str | None:
        """The library that LD_LIBRARY_PATH offers, unless it equals the recorded file. A bare name has no such file."""
        hashes = self._host.hashes
        for folder in filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)):
            if offered := hashes.digest(os.path.join(folder, os.path.basename(name)), remember=True):
                is_same = "/" in name and offered == hashes.digest(self._movable.path_of(name), remember=True)
                return None if is_same else offered
        return None

    def _indexed(self, library: str) -> str | None:
        index = self._host.once("loader cache", loader_cache.read_index)
        return "\n".join(index.get(library, ())) or None

    def _variable(self, name: str) -> str | None:
        return variables.for_key(os.environ[name], self._movable) if name in os.environ else None

    def _location(self, place: str) -> str:
        path = self._movable.path_of(place)
        return f"{path}\0{os.path.realpath(path)}"


def _is_module(entry: "os.DirEntry[str]") -> bool:
    return entry.name.endswith((".py", ".pyc", ".so")) or os.path.exists(f"{entry.path}/__init__.py")
