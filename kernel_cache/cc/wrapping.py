"""Breaking a depfile's first rule into lines as gcc or clang does, which depends on the lengths of its paths."""

import os
import re

from kernel_cache.compiler.depfile import words_of_rule

_WIDEST = 72  # the column that a line may reach before a path's space
_INDENTS = {"gcc": 0, "clang": 1}  # of a continued line, for each compiler's layout


def layout_of(depfile: str, family: str | None) -> str | None:
    """Return the compiler whose layout gives these very bytes. A short rule fits both, so the `family` comes first."""
    candidates = [family] if family in _INDENTS else list(_INDENTS)
    return next((layout for layout in candidates if wrapped(depfile, layout) == depfile), None)


def wrapped(depfile: str, layout: str) -> str:
    indent = _INDENTS[layout]
    rule, newline, rest = depfile.replace(" \\\n", " ").partition("\n")
    targets, colon, prerequisites = rule.partition(": ")
    text = targets + colon.strip()
    column = len(os.fsencode(text))
    for word in words_of_rule(prerequisites):
        # clang measures a path before it escapes it.
        size = len(os.fsencode(re.sub(r"\\(?=[ #])|\$(?=\$)", "", word) if layout == "clang" else word))
        if column + size > _WIDEST:
            text += " \\\n" + " " * indent
            column = 2 * indent
        text += " " + word
        column += 1 + size
    return text + newline + rest
