"""The command template of a kernel that another compiler builds. No shell ever sees it."""

import re
from collections.abc import Iterable, Mapping

from kernel_cache.errors import ArgumentError, suggestion

_SINGLE = ("name", "entry", "source", "output", "outdir", "depfile")
_LISTS = ("sources", "inputs", "flags", "defines", "include_dirs", "arch")
_PLACEHOLDER = re.compile(r"\{\{|\}\}|\{(\w+)\}")


def placeholders(template: Iterable[str]) -> set[str]:
    used: set[str] = set()
    for word in template:
        names = [name for name in _PLACEHOLDER.findall(word) if name]
        for name in names:
            if name not in _SINGLE + _LISTS:
                hint = suggestion(name, _SINGLE + _LISTS) or "; write {{ and }} for braces"
                raise ArgumentError(f"command: unknown placeholder {{{name}}}{hint}")
        if sum(name in _LISTS for name in names) > 1:
            raise ArgumentError(f"command: {word!r} holds two lists; give each a word of its own")
        used.update(names)
    return used


def expand(template: Iterable[str], values: Mapping[str, str | list[str]]) -> list[str]:
    """A word that holds a list, such as `-I{include_dirs}`, is repeated for each of its items."""

    def fill(word: str, item: str) -> str:
        def replace(found: re.Match[str]) -> str:
            value = values[found[1]] if found[1] else found[0][0]
            return value if isinstance(value, str) else item

        return _PLACEHOLDER.sub(replace, word)

    words = []
    for word in template:
        items = next((values[name] for name in _PLACEHOLDER.findall(word) if name in _LISTS), [""])
        words += [fill(word, item) for item in items]
    return words
