"""Depfiles: the Make rules in which compilers list what they read, and in which we do."""

import re
from collections.abc import Iterable

from kernel_cache.errors import KernelCacheError


def words_of_rule(text: str) -> list[str]:
    """Split a rule's prerequisites, and leave their escapes in them."""
    return re.findall(r"(?:\\[ \t#]|[^ \t])+", text)


def parse_depfile(text: str) -> list[str]:
    """The prerequisites of every rule."""
    paths = []
    for rule in re.sub(r"\\\r?\n", " ", text).splitlines():
        colon = re.search(r":(?=\s|$)", rule)
        for word in words_of_rule(rule[colon.end() :]) if colon else ():
            paths.append(re.sub(r"\\([ \t#:])", r"\1", word).replace("$$", "$"))
    return list(dict.fromkeys(paths))


def format_depfile(targets: Iterable[str], prerequisites: Iterable[str]) -> str:
    """Each prerequisite also gets an empty rule, so that deleting one reruns Make instead of stopping it."""
    words = [escape_path(path) for path in prerequisites]
    rule = " \\\n  ".join([" ".join(map(escape_path, targets)) + ":", *words])
    return "\n".join([rule, *(f"{word}:" for word in words), ""])


def escape_path(path: str) -> str:
    if re.search(r"[\r\n]", path):
        raise KernelCacheError(f"{path}: a depfile cannot hold a path with a line break")
    return re.sub(r"([ \t#])", r"\\\1", path).replace("$", "$$")
