"""What a depfile leaves out: the places where the preprocessor looked and found nothing.

A file that appears in one of them later would be included instead, so they are part of a build's record.
Paths here are spelt as the compiler was given them.
"""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

# Not compiled here: a warm build imports this module and scans nothing.
_DIRECTIVE = rb'#[ \t]*(?:include_next|include|import)\b[ \t]*(?:/\*.*?\*/[ \t]*)*(?:([<"])([^\n>"]+)|\w)'
_ODD_DIRECTIVE = rb"(?:%:|\?\?=)[ \t]*(?:i|/)|#[ \t]*(?:i\w+[ \t]*)?/\*"  # spelt otherwise, or broken by a comment
_HAS_INCLUDE = rb'(?:has_include|HAS_INCLUDE)\w*[ \t]*\([ \t]*(?:([<"])([^\n>"]+)|\w)'
_COMMENT_OR_STRING = rb'(?s)//[^\n]*|/\*.*?\*/|("(?:\\.|[^"\\\n])*"|\'(?:\\.|[^\'\\\n])+\')'
_UNKEYABLE = {
    rb"\b__(?:TIME|DATE|TIMESTAMP)__\b": "uses {}",
    rb"\.incbin\b": "reads a file with {}",
    rb'\.include(?=(?:\s|\\t)+\\?")': "reads a file with {}",
    rb"\b__has_embed\b": "looks for a file with {}",
}
_UNKEYABLE_HINTS = (b"__TIME", b"__DATE__", b".inc", b"__has_embed")


class Scanned(NamedTuple):
    """The names that a file includes and tests for, each with whether it is quoted."""

    included: frozenset[tuple[str, bool]]
    tested: frozenset[tuple[str, bool]]
    includes_by_macro: bool
    unkeyable: str | None


@dataclass(slots=True)
class Reads:
    """What a compiler read. `unkeyable` says why the result cannot be cached, if it cannot."""

    headers: list[str] = field(default_factory=list)
    search_folders: list[str] = field(default_factory=list)
    # Files that are not scanned for includes, and places where one would have been used had it been there.
    others: list[str] = field(default_factory=list)
    optional: list[str] = field(default_factory=list)
    programs: list[str] = field(default_factory=list)
    unkeyable: str | None = None


def scan(text: bytes) -> Scanned:
    text = re.sub(rb"\\[ \t]*\r?\n", b"", text)
    if re.search(_ODD_DIRECTIVE, text):
        text += b"\n" + re.sub(rb"%:|\?\?=", b"#", _code(text))
    included, tested = (
        re.findall(_DIRECTIVE, text),
        re.findall(_HAS_INCLUDE, text) if b"_INCLUDE" in text.upper() else [],
    )
    unkeyable = why_unkeyable(text)
    if any(not name for _, name in tested) and any(not name for _, name in re.findall(_HAS_INCLUDE, _code(text))):
        unkeyable = unkeyable or "passes a macro to __has_include"
    by_macro = any(not name for _, name in included) and any(
        not name for _, name in re.findall(_DIRECTIVE, _code(text))
    )
    return Scanned(_names(included), _names(tested), by_macro, unkeyable)


def why_unkeyable(text: bytes) -> str | None:
    if any(hint in text for hint in _UNKEYABLE_HINTS):
        code = _code(text)
        for pattern, reason in _UNKEYABLE.items():
            if found := re.search(pattern, code):
                return reason.format(found[0].decode())
    return None


def places_looked(
    reads: Reads, scanned: Callable[[str], Scanned], is_installed: Callable[[str], bool], is_file: Callable[[str], bool]
) -> set[str]:
    """Every path that the preprocessor may have tried before the header that it took, or tested for."""
    folders = [folder.rstrip("/") + "/" for folder in reads.search_folders]
    places: set[str] = set()
    names = set()
    for header in reads.headers:
        for index, folder in enumerate(folders):
            if header.startswith(folder):
                names.add(name := header[len(folder) :])
                places.update(earlier + name for earlier in folders[:index])
    for header in reads.headers:
        found, beside = scanned(header), os.path.dirname(header) + "/"
        places.update(beside + name for name, is_quoted in found.included if is_quoted and name in names)
        if not is_installed(header):
            places.update(beside + name for name in names if found.includes_by_macro)
            # gcc leaves a header out of the depfile when `#pragma once` makes it skip that spelling of it.
            for name, is_quoted in found.included:
                for folder in [beside] * is_quoted + folders:
                    places.add(path := os.path.join(folder, name))
                    if is_file(path):
                        break
        for name, is_quoted in found.tested:
            places.update(os.path.join(folder, name) for folder in [beside] * is_quoted + folders)
    return places.difference(reads.headers)


def reachable(
    source: str, folders: Sequence[str], scanned: Callable[[str], Scanned | None]
) -> tuple[list[str], set[str]]:
    """For a compiler that writes no depfile: every file that `source` could include, whatever the macros
    say, and every place where one is not."""
    found, missing = {source: None}, set()
    pending = [source]
    while pending:
        header = pending.pop()
        contents = scanned(header)
        for name, is_quoted in sorted(contents.included) if contents else ():
            for folder in [os.path.dirname(header)] * is_quoted + list(folders):
                path = os.path.join(folder, name)
                if scanned(path) is None:
                    missing.add(path)
                # Headers that include each other through `..` spell ever longer paths.
                elif path not in found and path.count("../") < 8:
                    found[path] = None
                    pending.append(path)
    return list(found), missing


def _names(matches: Iterable[tuple[bytes, bytes]]) -> frozenset[tuple[str, bool]]:
    return frozenset((os.fsdecode(name), quote == b'"') for quote, name in matches if name and b"\0" not in name)


def _code(text: bytes) -> bytes:
    return re.sub(_COMMENT_OR_STRING, lambda found: found[1] or b" ", text)
