"""Which folders' paths `__FILE__` has put into a compile.

A compiler may turn such a name into instructions or a number, so the output need not show it. The preprocessor's does.

`__FILE__` counts if it was expanded to a path that moves, except in a call behind `if (0)` in code without templates.
`__builtin_FILE` and `std::source_location` count if they occur at all, and for clang, which names a lambda by its file,
so does `__PRETTY_FUNCTION__` beside templates. The same holds for `__FILE__` under NVRTC, OpenCL and a `command`, which
cannot be asked.
"""

import os
import re
from collections.abc import Iterable, Iterator, Sequence

from kernel_cache.compiler.dependencies.movable_folders import MovableFolders, folder_and_above
from kernel_cache.compiler.dependencies.search import searchable
from kernel_cache.compiler.includes import code_of
from kernel_cache.compiler.invocation import Invocation
from kernel_cache.compiler.scratch import Scratch
from kernel_cache.compiler.watch.events import FROM_FOLDER
from kernel_cache.pack.files import MAX_BINARY_BYTES, read_file, read_start

_LINE_MARKER = rb"\n#(?:line)? \d+.*"
# What a logging macro becomes when it is off: `if (0) report("...", `, as far as its arguments are words and strings.
_CALL_NEVER_MADE = rb"""if(?<!\wif)\s*\(+0\)+[\s{]*\w+\s*\((?:"(?:\\.|[^"\\\n])*"|[\w\s,])*"""
_TEMPLATE = rb"template\s*<"
_PREFIX_MAP = r"-f(?:file|macro)-prefix-map=([^=,]+)=([^,]*)"
# The compiler itself gives these the name of a file, after the preprocessor has finished.
_BUILT_INS = (b"__builtin_FILE", b"__builtin_source_location")
_NOT_EXPANDED = (b"\n#define ", b"__FILE__", b"__BASE_FILE__")
_ANY_WAY = rb"\b(__FILE__|__BASE_FILE__|__builtin_FILE|__builtin_source_location)\b"


def places_expanded(
    invocation: Invocation, scratch: Scratch, movable: MovableFolders, files: Sequence[str], pinned: set[str]
) -> set[str]:
    """Return the places that a result must be pinned to besides those that are `pinned` already."""
    suspects = _places_at_stake(invocation, movable, files, pinned)
    if not suspects:
        return set()
    texts = _kept_by_nvcc(scratch) or invocation.preprocessed(scratch)
    # With no text, or where a flag has kept its macros as they were, it is enough that the compiler could have done so.
    if texts is None or any(sign in text for text in texts for sign in _NOT_EXPANDED):
        return (
            suspects if any(re.search(_ANY_WAY, code_of(text)) for text in _texts_given(invocation, files)) else set()
        )
    expanded = set()
    for text in texts:
        if any(name in text for name in _BUILT_INS) or _may_name_a_type_by_its_file(invocation, text):
            return suspects
        code = re.sub(_LINE_MARKER, b"", b"\n" + text)
        # A call that is never made can shape a program only by the templates that it instantiates.
        if movable.spelt_in(code, _as_string) and not re.search(_TEMPLATE, code):
            code = re.sub(_CALL_NEVER_MADE, b"", code)
        expanded |= movable.spelt_in(code, _as_string)
    return expanded


def _places_at_stake(
    invocation: Invocation, movable: MovableFolders, files: Iterable[str], pinned: set[str]
) -> set[str]:
    """Return the places in which a source was opened by a path that moves with them, and that no flag maps away."""
    maps = re.findall(_PREFIX_MAP, ",".join(invocation.words()))
    leaves_a_place = any(movable.spelt_in(os.fsencode(new)) for _, new in maps)
    mapped = set() if leaves_a_place else {old.rstrip("/") for old, _ in maps}
    suspects: set[str] = set()
    for path in files:
        holding = movable.holding(path) - pinned - suspects
        is_spelt_whole = holding and FROM_FOLDER not in path and mapped.isdisjoint(folder_and_above(path))
        if is_spelt_whole and b"\0" not in read_start(path, 512):
            suspects |= holding
    return suspects


def _may_name_a_type_by_its_file(invocation: Invocation, text: bytes) -> bool:
    """clang calls a type `(lambda at PATH)` in a template's own name. What `assert` does with that shows as text."""
    is_asked = text.count(b"__PRETTY_FUNCTION__") > text.count(b"__extension__ __PRETTY_FUNCTION__")
    return is_asked and invocation.program.family not in ("gcc", "nvcc") and re.search(_TEMPLATE, text) is not None


def _kept_by_nvcc(scratch: Scratch) -> list[bytes]:
    """nvcc preprocesses once for the host and once for each architecture, and those texts are kept."""
    paths = (os.path.join(folder, name) for folder, _, names in os.walk(scratch.path) for name in names)
    kept = (path for path in paths if re.search(r"\.cpp[14]\.ii$", path))
    return [read_file(path, MAX_BINARY_BYTES) for path in kept]


def _texts_given(invocation: Invocation, files: Iterable[str]) -> Iterator[bytes]:
    """Yield the flags, and those of the files that are text and may name a file."""
    yield from (os.fsencode(text) for _, text in invocation.given_texts())
    yield from map(os.fsencode, invocation.environment.values())
    yield invocation.program.script or b""
    for path in files:
        with searchable(path) as data:
            if b"\0" not in data[:512] and (data.find(b"_FILE") >= 0 or data.find(b"source_location") >= 0):
                yield data[:]


def _as_string(path: str) -> bytes:
    return os.fsencode(path.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n"))
