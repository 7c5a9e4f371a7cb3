"""Kernel: a source file, and how to compile and call it."""

import os
import re
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from kernel_cache.errors import ArgumentError, brief
from kernel_cache.pack.names import check_stem
from kernel_cache.pack.signature import Signature

LANGUAGES = {".c": "c", ".cc": "c++", ".cpp": "c++", ".cxx": "c++", ".C": "c++"}
_IDENTIFIER = r"[A-Za-z_][A-Za-z0-9_]*"

_Path = str | os.PathLike[str]


@dataclass(frozen=True, slots=True, kw_only=True)
class Kernel:
    """Make one with `from_file`.

    The compiler runs in `root`, and `source` and `include_dirs` are relative to it where they can be, so
    that another checkout of the same files has the same key.
    """

    name: str
    language: str
    entry: str
    root: str
    source: str
    args: tuple[str, ...] | None = None
    flags: tuple[str, ...] = ()
    defines: tuple[tuple[str, str], ...] = ()
    include_dirs: tuple[str, ...] = ()
    compiler: tuple[str, ...] | None = None

    @classmethod
    def from_file(
        cls,
        path: _Path,
        *,
        name: str | None = None,
        entry: str | None = None,
        args: Iterable[str] | None = None,
        flags: Iterable[str] = (),
        defines: Mapping[str, str | int | float | bool] | None = None,
        include_dirs: Iterable[_Path] = (),
        compiler: _Path | None = None,
        root: _Path | None = None,
    ) -> "Kernel":
        """A C or C++ kernel. `name` defaults to the file's stem, and `entry`, its function, to the name.

        With `root`, all relative paths start there. Without it they start in the working directory, except
        inside `flags`, where they start beside the source.
        """
        source = _text(path, "source")
        stem, suffix = os.path.splitext(os.path.basename(source))
        language = LANGUAGES.get(suffix)
        if language is None:
            raise ArgumentError(f"{source}: cannot tell its language; the suffix must be one of {' '.join(LANGUAGES)}")
        name = check_stem(stem if name is None else name)
        entry = name if entry is None else entry
        if not isinstance(entry, str) or not re.fullmatch(_IDENTIFIER, entry):
            raise ArgumentError(f"entry: {brief(entry)} is not the name of a C function; set 'entry' to the function's")
        start = os.path.abspath(root or ".")
        folder = os.path.join(start, os.path.dirname(source))
        root = os.path.realpath(folder if root is None else start)
        source_folder = _relative(os.path.dirname(source), start, root)
        return cls(
            name=name,
            language=language,
            entry=entry,
            root=root,
            source=os.path.normpath(os.path.join(source_folder, os.path.basename(source))),
            args=None if args is None else tuple(Signature(args).texts),
            flags=_texts(flags, "flags"),
            defines=_defines({} if defines is None else defines),
            include_dirs=tuple(_relative(each, start, root) for each in _texts(include_dirs, "include_dirs")),
            compiler=None if compiler is None else split_command(_text(compiler, "compiler"), start),
        )


def split_command(text: str, start: str) -> tuple[str, ...]:
    """A compiler as `CC` may name one: a program, perhaps with arguments. A path is taken from `start`."""
    try:
        words = [text] if os.path.isfile(os.path.join(start, text)) else shlex.split(text)
    except ValueError as error:
        raise ArgumentError(f"compiler: {brief(text)}: {error}") from None
    if not words:
        raise ArgumentError("compiler: is empty")
    program = os.path.join(start, words[0]) if "/" in words[0] else words[0]
    return (program, *words[1:])


def _relative(folder: str, start: str, root: str) -> str:
    """`folder` as seen from `root`. An absolute path that leads elsewhere is the same from any checkout."""
    real = os.path.realpath(os.path.join(start, folder))
    if os.path.isabs(folder) and os.path.commonpath([real, root]) != root:
        return folder
    return os.path.relpath(real, root)


def _text(value: object, what: str) -> str:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str) or not text or "\0" in text:
        raise ArgumentError(f"{what}: expected text, not {brief(value)}")
    return text


def _texts(values: object, what: str) -> tuple[str, ...]:
    if isinstance(values, (str, bytes, Mapping)) or not isinstance(values, Iterable):
        raise ArgumentError(f"{what}: expected a list, not {brief(values)}")
    return tuple(_text(value, what) for value in values)


def _defines(defines: object) -> tuple[tuple[str, str], ...]:
    if not isinstance(defines, Mapping):
        raise ArgumentError(f"defines: expected names with values, not {brief(defines)}")
    pairs = []
    for name, value in defines.items():
        if not isinstance(name, str) or not re.fullmatch(_IDENTIFIER, name):
            raise ArgumentError(f"defines: {brief(name)} is not the name of a macro")
        text = str(int(value) if isinstance(value, bool) else value)
        if not isinstance(value, (str, int, float)) or re.search(r"[\0\r\n]", text):
            raise ArgumentError(f"defines: {name} is {brief(value)}, not a number or one line of text")
        pairs.append((name, text))
    return tuple(sorted(pairs))
