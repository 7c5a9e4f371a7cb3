"""Reading C-like source for what no watcher sees, such as `__TIME__`, and for includes where nothing is watched."""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

# Not compiled here: a warm build imports this module and scans nothing.
_NAME_OR_MACRO = rb'(?:([<"])((?<=<)[^\n>]+|[^\n"]+)|[\w$\\\x80-\xff])'
_DIRECTIVE = rb"#[ \t]*(?:include_next|include|import)\b[ \t]*(?>/\*.*?\*/[ \t]*)*" + _NAME_OR_MACRO
# These are spelt otherwise, or broken by a comment.
_ODD_DIRECTIVE = rb"(?:%:|\?\?=)[ \t]*(?:i|/)|#[ \t]*(?:i\w+[ \t]*)?/\*|has_include\w*[ \t(]*/\*"
_HAS_INCLUDE = rb"(?:has_include|HAS_INCLUDE)\w*[ \t]*\([ \t]*" + _NAME_OR_MACRO
_RAW_STRING = rb'R"(?P<end>[^\s()\\]{0,16})\(.*?\)(?P=end)"'
_STRING = rb'"(?:\\.|[^"\\\n])*"|\'(?:\\.|[^\'\\\n])+\''
_COMMENT_OR_STRING = rb"(?s)//[^\r\n]*|/\*.*?(?:\*/|\Z)|(" + _RAW_STRING + b"|" + _STRING + b")"
_CLOCK = rb"\b__(?:TIME|DATE|TIMESTAMP)__\b"
_HIDDEN_READ = rb'(?<![\w\])])\.(?:incbin\b|include(?=\s+\\?"))|\b__has_embed\b'


class Scanned(NamedTuple):
    """The names that a file includes and tests for, each with whether it is quoted."""

    included: frozenset[tuple[str, bool]]
    tested: frozenset[tuple[str, bool]]
    includes_by_macro: bool
    hidden_read: str | None  # how it reads a file that no depfile lists


def scan(text: bytes) -> Scanned:
    text = joined_lines(text)
    if re.search(_ODD_DIRECTIVE, text):
        text += b"\n" + re.sub(rb"%:|\?\?=", b"#", code_of(text))
    included = re.findall(_DIRECTIVE, text)
    tested = re.findall(_HAS_INCLUDE, text) if b"_INCLUDE" in text.upper() else []
    hidden_read = _hidden_read(text)
    if _has_macro(tested) and _has_macro(re.findall(_HAS_INCLUDE, code_of(text))):
        hidden_read = "passes a macro to __has_include"
    by_macro = _has_macro(included) and _has_macro(re.findall(_DIRECTIVE, code_of(text)))
    return Scanned(_names(included), _names(tested), by_macro, hidden_read)


def joined_lines(text: bytes) -> bytes:
    """Return the text with its continued lines joined, and with a space for each form feed or vertical tab."""
    text = text.replace(b"\f", b" ").replace(b"\v", b" ").replace(b"??/\n", b"")
    return re.sub(rb"\\[ \t]*(?:\r?\n|\r)", b"", text)


def why_unkeyable(text: bytes) -> str | None:
    found = (b"__TIME" in text or b"__DATE__" in text) and re.search(_CLOCK, code_of(text))
    return f"uses {found[0].decode()}" if found else None


def places_looked(
    headers: Sequence[str],
    search_folders: Sequence[str],
    scanned: Callable[[str], Scanned],
    is_installed: Callable[[str], bool],
) -> set[str]:
    """Every path that the preprocessor may have tried before the header that it took, or tested for.

    A depfile leaves these out, though a file that appears in one of them would be included instead.
    """
    folders = [folder.rstrip("/") + "/" for folder in search_folders]
    movable: set[str] = set()
    names = set()
    for header in headers:
        for index, folder in enumerate(folders):
            if header.startswith(folder):
                names.add(name := header[len(folder) :])
                movable.update(earlier + name for earlier in folders[:index])
    for header in headers:
        found, beside = scanned(header), os.path.dirname(header) + "/"
        movable.update(beside + name for name, is_quoted in found.included if is_quoted and name in names)
        if not is_installed(header):
            movable.update(beside + name for name in names if found.includes_by_macro)
            # gcc leaves a header out of the depfile when `#pragma once` makes it skip that spelling of it.
            for name, is_quoted in found.included:
                for folder in [beside, *folders] if is_quoted else folders:
                    movable.add(path := os.path.join(folder, name))
                    if os.path.isfile(path):
                        break
        for name, is_quoted in found.tested:
            movable.update(os.path.join(folder, name) for folder in ([beside, *folders] if is_quoted else folders))
    return movable.difference(headers)


def reachable(
    source: str, folders: Sequence[str], scanned: Callable[[str], Scanned | None]
) -> tuple[list[str], set[str]]:
    """For a compiler that writes no depfile: every file that `source` could include, whatever the macros
    say, and every place where one is not."""
    found, missing = {source: None}, set()
    resolved: set[tuple[str, str]] = set()
    pending = [source]
    while pending:
        header = pending.pop()
        contents = scanned(header)
        for name, is_quoted in sorted(contents.included) if contents else ():
            # An absolute name is found even if the include path is empty.
            for folder in [os.path.dirname(header), *folders] if is_quoted or os.path.isabs(name) else folders:
                path = os.path.join(folder, name)
                if scanned(path) is None:
                    missing.add(path)
                    continue
                # Headers that include each other through `.` or `..` spell ever longer paths.
                if path.count("./") >= 8:
                    place = (os.path.realpath(os.path.dirname(path)), os.path.basename(path))
                    if place in resolved:
                        continue
                    resolved.add(place)
                if path not in found:
                    found[path] = None
                    pending.append(path)
    return list(found), missing


def _hidden_read(text: bytes) -> str | None:
    if b"asm" not in text and b".inc" not in text and b"__has_embed" not in text:
        return None
    joined = re.sub(rb'"\s*"', b"", re.sub(rb"\\[nt]", b" ", code_of(text)))
    found = re.search(_HIDDEN_READ, joined)
    return found and f"reads a file with {found[0].decode()}"


def _has_macro(matches: Iterable[tuple[bytes, bytes]]) -> bool:
    return any(not name for _, name in matches)


def _names(matches: Iterable[tuple[bytes, bytes]]) -> frozenset[tuple[str, bool]]:
    return frozenset((os.fsdecode(name), quote == b'"') for quote, name in matches if name and b"\0" not in name)


def code_of(text: bytes) -> bytes:
    """Return the text without its comments."""
    return re.sub(_COMMENT_OR_STRING, lambda found: found[1] or b" ", text)
