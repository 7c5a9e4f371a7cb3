"""Names for paths that mean the same in another checkout or virtual environment.

A place is a folder that may be elsewhere on another host. A path in one is named by a placeholder and the rest:

  $ROOT        the project, or the folder that a command runs in; a record leaves this one out
  $TOOLCHAIN   where the compiler is installed
  $1, $2, ...  the folders that flags and variables give by their absolute paths, in order
  $PATH:NAME   where the program NAME on PATH is installed

A path that lies under one folder with the checkout, unless that is a system folder, is also recorded by its way from
the checkout, since a tool may have reached it with `..`. So if a `command` runs a conda Python from such a place, a
checkout at another depth compiles once more.
"""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from kernel_cache.compiler.flags import with_previous
from kernel_cache.compiler.host import Host
from kernel_cache.compiler.program import home_of
from kernel_cache.compiler.watch.events import FROM_FOLDER
from kernel_cache.forks import cached_property

ROOT, TOOLCHAIN, ON_PATH = "$ROOT", "$TOOLCHAIN", "$PATH:"

# Compilers and loaders look in these of their own accord, so they are where they are on every host of an image.
_SYSTEM = (
    r"/?|/usr(/local)?|(/usr(/local)?)?/(s?bin|lib\w*|include|share|etc|proc|sys|cuda[^/]*)(/(?!.*-packages\b).*)?"
)
_PYTHONS_OWN = r"/(lib|bin)/(lib)?python[\d.]*(?!.*-packages\b)"
_PATH_IN_WORD = r"(?:^|(?<=[=,:@]))(-[A-Za-z-]+)?((?:/|\.\.(?=/|$))[^,:=]*)"
_DEFINE = r"(^|[=,])(-D|--define)"


class _Spelling(NamedTuple):
    """One way to write a place: as it was given, or with its links resolved."""

    path: str
    place: str
    is_resolved: bool


def is_system(path: str) -> bool:
    return re.fullmatch(_SYSTEM, os.path.normpath(path)) is not None


def folder_and_above(path: str) -> list[str]:
    """Return the path and each start of it that a slash follows, the longest first. The top folder is empty text."""
    starts = [path]
    while "/" in starts[-1]:
        starts.append(starts[-1].rpartition("/")[0])
    return starts


def names_a_path(word: str, before: str) -> bool:
    """Whether a word has a path that is absolute or leaves the root. A macro's value is only text."""
    is_define = before in ("-D", "--define-macro") or re.search(_DEFINE, word)
    return not is_define and re.search(_PATH_IN_WORD, word) is not None


def is_outside_project(name: str) -> bool:
    return name[:1] in "/$" and re.match(r"/|\$(TOOLCHAIN|PATH:[^/]+|\d+)(/|$)", name) is not None


class Given(NamedTuple):
    """The words of a build's flags, and of its variables, that may hold paths."""

    flags: tuple[str, ...] = ()
    variables: tuple[str, ...] = ()


class MovableFolders:
    """The places of the builds that have one root and one compiler, and are given the same paths."""

    def __init__(self, host: Host, root: str, toolchain: str, given: Given, programs: Iterable[str] = ()) -> None:
        self._host = host
        self._given = given
        self._paths = {ROOT: root, TOOLCHAIN: toolchain}
        self._names_of_folders: dict[str, list[str]] = {}
        folders: dict[str, None] = {}
        # A folder inside another keeps its way from that one. But a variable often names a wide folder, such as a
        # home, so it does not take in those of the flags.
        for words in given:
            named = [self._folder_of(found[2]) for word in words for found in re.finditer(_PATH_IN_WORD, word)]
            outer = {each for each in (*folders, *named) if each.startswith("/")}
            folders |= {each: None for each in named if outer.isdisjoint(folder_and_above(each)[1:])}
        absolute = (folder for folder in folders if folder.startswith("/"))
        self._numbered = {f"${number}": folder for number, folder in enumerate(absolute, 1)}
        self._number_of = {folder: number for number, folder in enumerate(self._numbered.values(), 1)}
        self._paths |= self._numbered
        # These are relative already, but a compiler may resolve them.
        self._paths |= {f"{ROOT}/{each}": f"{root}/{each}" for each in folders if each.startswith("..")}
        for place in (ON_PATH + name for name in programs):
            if not is_system(home := self.path_of(place)) and home not in self._paths.values():
                self._paths[place] = home
        self.identity = tuple(self._paths.items())

    def with_programs(self, names: Iterable[str]) -> "MovableFolders":
        """Return these places, and the homes of those of the programs on PATH that have one of their own."""
        return MovableFolders(self._host, self._paths[ROOT], self._paths[TOOLCHAIN], self._given, names)

    def path_of(self, name: str) -> str:
        if name[:1] == "$":
            place, slash, rest = name.partition("/")
            if place in self._paths:
                return self._paths[place].rstrip("/") + slash + rest or "/"
            if place.startswith(ON_PATH):
                program = self._host.which(place.removeprefix(ON_PATH))
                home = self._host.once(("home", program), lambda: home_of(program or "/nonexistent/program"))
                return home + slash + rest
        return name if name[:1] == "/" else f"{self._paths[ROOT]}/{name}"

    def shown(self, name: str) -> str:
        return self.path_of(name) if is_outside_project(name) else name

    def for_key(self, words: Iterable[str]) -> list[str]:
        """Return the words with placeholders for the numbered places."""

        if not self._numbered:
            return list(words)

        def replace(found: re.Match[str]) -> str:
            numbers = [self._number_of[each] for each in folder_and_above(found[2]) if each in self._number_of]
            if not numbers:
                return found[0]
            place = f"${min(numbers)}"
            return (found[1] or "") + place + found[2][len(self._numbered[place]) :]

        pairs = with_previous(list(words))
        return [re.sub(_PATH_IN_WORD, replace, word) if names_a_path(word, before) else word for word, before in pairs]

    def names_of(self, path: str) -> list[str]:
        """Return a path's name; and where another checkout could mean either of two files by it, the other's too."""
        folder, _, leaf = path.rpartition("/")
        if leaf in ("", ".", "..") or path in self._by_path:
            folder, leaf = path, ""
        if folder not in self._names_of_folders:
            self._names_of_folders[folder] = list(map(_in_record, dict.fromkeys(self._name_folder(folder))))
        if not leaf:
            return list(self._names_of_folders[folder])
        return [_joined(name, leaf) for name in self._names_of_folders[folder]]

    def place_of(self, name: str) -> str:
        """Return the placeholder that a name starts from, or nothing for an absolute path."""
        return name.partition("/")[0] if is_outside_project(name) else ROOT

    def leads_to_a_place(self, path: str) -> bool:
        """Whether the path is the root, or a folder above some place. Only the way to a place passes through those."""
        folder = os.path.normpath(path).rstrip("/")
        return folder in self._above_places or self._is_root(folder)

    def holding(self, path: str) -> set[str]:
        """Return the places that move and that a path leads through, as it is spelt."""
        if not path.startswith(self._starts):
            return set()
        spellings = (each for folder in folder_and_above(path) for each in self._by_path.get(folder, ()))
        return {each.place for each in spellings if _is_movable(each)}

    def ways_from(self, folder: str) -> dict[str, str]:
        """Return the way from a folder to each place that lies below it."""
        start = folder.rstrip("/") + "/"
        return {
            each.place: each.path.removeprefix(start) for each in self._movable_spellings if each.path.startswith(start)
        }

    def movable(self) -> set[str]:
        return {each.place for each in self._movable_spellings}

    def spelt_in(self, data: bytes, encode: Callable[[str], bytes] = os.fsencode) -> set[str]:
        """Return the places whose paths the data holds."""
        found: set[str] = set()
        # A link may name thousands of folders, nearly all of which start alike.
        if not any(encode(start) in data for start in self._starts):
            return found
        for each in self._movable_spellings:
            if (text := encode(each.path)) in data:
                found |= {each.place, *(outer.place for outer in self._around(each.path))}
                data = data.replace(text, b"")  # what is left may spell a place above this one
        return found

    def hide(self, text: str, escape: Callable[[str], str] = str) -> str:
        """Put each place's placeholder, between NULs, where the text has its path."""
        marks = {}
        for each in reversed(self._movable_spellings):
            if escape(each.path) in text:
                marks[escape(each.path)] = f"\0{each.place}!\0" if each.is_resolved else f"\0{each.place}\0"
        if not marks:
            return text.replace("\0", "")
        paths = "|".join(map(re.escape, sorted(marks, key=len, reverse=True)))
        start = r"(?:(?<![\w./-])|(?<=-[A-Z])|(?<=\x1b\[K)|(?<=\dm))"  # of a word, of a value, or after a colour
        return re.sub(rf"{start}({paths})(?![\w.+-])", lambda found: marks[found[1]], text.replace("\0", ""))

    def reveal(self, text: str, escape: Callable[[str], str] = str) -> str:
        """Undo `hide`, with this host's paths."""
        parts = text.split("\0")
        for index in range(1, len(parts), 2):
            path = self.path_of(parts[index].removesuffix("!"))
            parts[index] = escape(os.path.realpath(path) if parts[index].endswith("!") else path)
        return "".join(parts)

    def _folder_of(self, path: str) -> str:
        """The folder that a flag names, or that holds the file it names. Nothing, if that cannot be a place."""
        folder = path.rstrip("/")
        if not os.path.isdir(os.path.join(self._paths[ROOT], folder)):
            folder = os.path.dirname(folder)
        # A top-level folder such as /tmp or /opt holds much that has nothing to do with the flag.
        is_fixed = folder.startswith("/") and (is_system(folder) or folder.count("/") < 2)
        return "" if is_fixed or not os.path.isdir(os.path.join(self._paths[ROOT], folder)) else folder

    @cached_property
    def _spellings(self) -> list[_Spelling]:
        """The innermost place comes first."""
        spellings = []
        for place, path in self._paths.items():
            if not place.startswith(ROOT + "/"):
                spellings.append(_Spelling(path.rstrip("/"), place, False))
            real = os.path.realpath(path)
            if real != path and (place == ROOT or not is_system(real)):
                spellings.append(_Spelling(real.rstrip("/"), place, True))
        return sorted(spellings, key=lambda each: -len(each.path))

    @cached_property
    def _movable_spellings(self) -> list[_Spelling]:
        return list(filter(_is_movable, self._spellings))

    @cached_property
    def _starts(self) -> tuple[str, ...]:
        """The top two folders of each path that moves."""
        return tuple({"/".join(each.path.split("/")[:3]) for each in self._movable_spellings})

    @cached_property
    def _by_path(self) -> dict[str, list[_Spelling]]:
        by_path: dict[str, list[_Spelling]] = {}
        for each in self._spellings:
            by_path.setdefault(each.path, []).append(each)
        return by_path

    @cached_property
    def _above_places(self) -> set[str]:
        return {folder for each in self._spellings for folder in folder_and_above(each.path)[1:]}

    @cached_property
    def _innermost_below(self) -> dict[str, _Spelling]:
        """For each folder that is a place or is above one, the innermost such place."""
        below: dict[str, _Spelling] = {}
        for each in self._spellings:
            for folder in folder_and_above(os.path.normpath(each.path or "/")):
                below.setdefault(folder, each)
        return below

    def _is_root(self, folder: str) -> bool:
        return any(each.place == ROOT for each in self._by_path.get(folder, ()))

    def _around(self, folder: str) -> list[_Spelling]:
        """The innermost places that hold the folder, and the innermost numbered one, by which it may be reached."""
        holding = [each for above in folder_and_above(folder) if above for each in self._by_path.get(above, ())]
        numbered = [each for each in holding if each.place in self._numbered][:1]
        return [each for each in holding if each.path == holding[0].path or each in numbered]

    def _name_folder(self, folder: str) -> Iterator[str]:
        start, mark, rest = (folder + "/").partition(FROM_FOLDER)
        if mark and self._is_root(start):
            yield f"{ROOT}/{rest}"
            return
        folder = folder.replace(FROM_FOLDER[:-1], "")
        around, short = self._around(folder), os.path.normpath(folder or "/")
        if short != folder and self._around(short) == around and os.path.realpath(short) == os.path.realpath(folder):
            folder = short  # without `bin/..`, since no link on the way makes that another folder
        yield from [each.place + folder[len(each.path) :] for each in around] or [folder or "/"]
        # A tool that resolves a path and climbs out of a place would read another file from another checkout.
        shared = next((above for above in folder_and_above(short) if above in self._innermost_below), "")
        nearest, shared = self._innermost_below[shared], shared or "/"
        is_nearer = not around or len(shared) > len(around[0].path)
        if is_nearer and short == folder and not is_system(shared) and not re.search(_PYTHONS_OWN, folder):
            yield f"{nearest.place}/{os.path.relpath(folder, os.path.realpath(self.path_of(nearest.place)))}"


def _is_movable(spelling: _Spelling) -> bool:
    return bool(spelling.path) and (spelling.place == ROOT or not is_system(spelling.path))


def _joined(folder: str, leaf: str) -> str:
    """Return the name in a record of a file in a folder that has such a name."""
    if folder == ".":
        return f"./{leaf}" if leaf.startswith("$") else leaf
    return f"{folder.rstrip('/')}/{leaf}"


def _in_record(name: str) -> str:
    parts = [part for part in name.split("/") if part not in ("", ".")]
    if parts[:1] != [ROOT]:
        return ("/" if name.startswith("/") else "") + "/".join(parts)
    relative = "/".join(parts[1:]) or "."
    return f"./{relative}" if relative.startswith("$") else relative
