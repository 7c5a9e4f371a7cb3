"""Breaking a depfile's first rule into lines as gcc or clang does, which depends on the lengths of its paths."""

import os
import re

# For each compiler: the column that a line may reach before a path's space, and where a continued line stands.
_LAYOUTS = {"gcc": (72, 0), "clang": (72, 1)}


def layout_of(depfile: str, family: str | None) -> str | None:
    """Return the compiler whose layout gives these very bytes. A short rule fits both, so the `family` comes first."""
    candidates = [family] if family in _LAYOUTS else list(_LAYOUTS)
    return next((layout for layout in candidates if wrapped(depfile, layout) == depfile), None)


def wrapped(depfile: str, layout: str) -> str:
    most, indent = _LAYOUTS[layout]
    rule, newline, rest = depfile.replace(" \\\n", " ").partition("\n")
    targets, colon, prerequisites = rule.partition(": ")
    text = targets + colon.strip()
    column = len(os.fsencode(text))
    for word in re.findall(r"(?:\\[ \t#]|[^ \t])+", prerequisites):
        # clang measures a path before it escapes it.
        size = len(os.fsencode(re.sub(r"\\(?=[ #])|\$(?=\$)", "", word) if layout == "clang" else word))
        if column + size > most:
            text += " \\\n" + " " * indent
            column = 2 * indent
        text += " " + word
        column += 1 + size
    return text + newline + rest
