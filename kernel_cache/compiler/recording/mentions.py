"""Which variables count for a tool that cannot be asked: those whose names stand in a file that it ran or read.

A compiled program has far too many words to record them all. So a record has the variables that were set for its
build, and a later build searches the same files for the others that are set now.
"""

import os
import re
from collections.abc import Sequence

from kernel_cache.compiler.dependencies import variables
from kernel_cache.compiler.dependencies.facts import SEARCHED, VARIABLE, facts_in, short_hash
from kernel_cache.compiler.dependencies.movable_folders import is_outside_project
from kernel_cache.compiler.dependencies.search import Searchable, paths_read, searchable
from kernel_cache.compiler.invocation import Invocation
from kernel_cache.store.formats.deps import Groups

# These describe a login or a terminal. Every shell and most libraries have their names.
_OF_THE_SESSION = re.compile(
    r"KCACHE_.*|XDG_.*|LC_.*|LANG(UAGE)?|TZ|HOSTNAME|LOGNAME|SHELL|MAIL|PS\d|(COLOR)?TERM|COLUMNS|LINES|DISPLAY"
    r"|TE?MP|VIRTUAL_ENV"
)
# What C is compiled from reads no variable, and the programs here read only those that are documented.
_NOT_SEARCHED = re.compile(
    r".*\.([cho]|[ch]pp|[ch]xx|cc|hh|cuh?|cl|a|bc|inc|inl|tcc)|.*/include/.*|.*/lib(exec)?/gcc/.*"
    r"|.*/lib/python3[\d.]*/(?!.*-packages/).*|.*/(ld-linux|libc\.so|libLLVM|libclang|libpython)[^/]*"
    r"|.*/bin/(\w+-)*(gcc|g\+\+|cc|c\+\+|clang|clang\+\+|nvcc|cicc|ptxas|cudafe\+\+|as|ld|python|bash|dash|sh)[-\d.]*"
)
# These languages keep their strings with nothing between them.
_RUN_TOGETHER = (b"Go buildinf:", b"/rustc/")
_ANY_NAME_IN_PYTHON = (
    rb"""(?<!["'] in os\.)(?<!["'] not in os\.)"""
    rb"""\b(environb?|getenvb?|expandvars)\b(?![.\w]*[(\[]\s*b?["']\w+["']\s*[,)\]])"""
)
_ANY_NAME_IN_SHELL = rb"(?m)\b(eval|envsubst)\b|\$\{!|\b(print)?env\s*($|[|>)`]|\"?\$)"


def mentioned_now(invocation: Invocation, groups: Groups) -> set[str]:
    """Return the variables that are set, that the groups have no fact about, and that their files may ask for."""
    recorded = {fact.subject for fact in facts_in(groups.values(), f"${VARIABLE} ")}
    candidates = [name for name in sorted(os.environ) if name not in variables.NEVER_KEYED and name.isidentifier()]
    names = [name for name in candidates if not _OF_THE_SESSION.fullmatch(name)]
    found = _mentioned(invocation, invocation.program.identity, [invocation.program.command[0]], names, is_own=True)
    for group in groups.values():
        if paths := paths_read(invocation.host, invocation.movable, group):
            is_own = not all(map(is_outside_project, group["files"]))
            programs = {name: digest for name, digest in group["programs"].items() if digest}
            found |= _mentioned(invocation, [group["files"], programs], paths, names, is_own=is_own)
    return found - recorded


def variable_change(invocation: Invocation, groups: Groups) -> str | None:
    """Name a variable that was not set for the recorded build and may matter, if there is one."""
    if not facts_in(groups.values(), f"${SEARCHED} "):
        return "an earlier kcache built it, which did not know all the variables that it reads"
    name = min(mentioned_now(invocation, groups), default=None)
    return name and f"the variable {name} changed"


def _mentioned(
    invocation: Invocation, contents: object, paths: Sequence[str], names: Sequence[str], *, is_own: bool
) -> set[str]:
    """Search the files, unless this host has searched such `contents` for these names before."""
    token = f"mentions {short_hash(repr([contents, names, is_own]))}"

    def search() -> set[str]:
        if (noted := invocation.host.hashes.noted(token)) is not None:
            return set(noted.split())
        found: set[str] = set()
        for path in paths:
            with searchable(path) as data:
                # A script with a compiler's name is a wrapper.
                if data[:2] == b"#!" or not _NOT_SEARCHED.fullmatch(os.path.normpath(path)):
                    found.update(_mentioned_in(path, data, names, is_own))
        invocation.host.hashes.note(token, " ".join(found))
        return found

    return set(invocation.host.once(token, search))


def _mentioned_in(path: str, data: Searchable, names: Sequence[str], is_own: bool) -> Sequence[str]:
    start = data[:4096]
    if b"\0" in start:
        ending = b"" if any(data.find(mark) >= 0 for mark in _RUN_TOGETHER) or path.endswith(".pyc") else b"\0"
        return [name for name in names if data.find(name.encode() + ending) >= 0]
    is_python = variables.is_python(path, start)
    is_script = is_python or start.startswith(b"#!") or path.endswith(".sh")
    if is_own and is_script and re.search(_ANY_NAME_IN_PYTHON if is_python else _ANY_NAME_IN_SHELL, data):
        return names  # it works a name out, or takes the whole environment
    word = rb"""["']%s["']""" if is_python else rb"\b%s\b"
    return [name for name in names if data.find(name.encode()) >= 0 and re.search(word % name.encode(), data)]
