"""What a compiler's options tell of the files that it reads, where nothing can watch it.

The spellings are those of NVRTC, nvcc, clang and OpenCL's drivers. Where they read a word differently, all readings
count. An option that is not known here, and has room for the name of a file, is refused.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from kernel_cache.errors import UncacheableError

_FOLDER_OPTIONS = ("-I", "--include-path", "-isystem", "--system-include", "-iquote", "-idirafter")
_FORCED_HEADER_OPTIONS = ("-include", "--pre-include", "-imacros")
_MACRO_OPTIONS = ("-D", "--define-macro", "-U", "--undefine-macro")
# Their values are options for another tool.
_PASSING_OPTIONS = ("-Xptxas", "--ptxas-options", "-Xcompiler", "--compiler-options", "-Xcudafe")
# Their values are names of other things than files.
_NAMING_OPTIONS = {
    *("-arch", "--gpu-architecture", "--gpu-name", "-code", "--gpu-code", "-gencode", "--generate-code"),
    *("--offload-arch", "-std", "--std", "-cl-std", "-cl-ext", "-x", "-ffp-contract", "-Ofc", "--Ofast-compile"),
    *("-Werror", "--Werror", "--warning-as-error", "-opt-info", "--optimization-info", "--default-stream"),
    *("-frandom-seed", "--frandom-seed", "-dlcm", "--def-load-cache", "-dscm", "--def-store-cache", "--diag_suppress"),
    *("-march", "-mcpu", "-mtune", "--target"),
    *(f"{dashes}diag-{level}" for dashes in ("-", "--") for level in ("error", "suppress", "warn")),
}
_WITH_VALUES = {*_FOLDER_OPTIONS, *_FORCED_HEADER_OPTIONS, *_MACRO_OPTIONS, *_PASSING_OPTIONS}
# These also take a value with nothing between.
_JOINED_OPTIONS = ("-I", "-D", "-U", "-isystem", "-iquote", "-idirafter")
# One dash and a capital or an `i` may begin an option that is joined to a path, as in -Btools and -iprefixsrc.
_SWITCH = r"--[A-Za-z][\w+-]*|-[a-hj-zGOW][\w+-]*"
_PLAIN_VALUE = r"\d+|true|false|on|off"
# These read or write files whose names no option gives.
_FINDS_ITS_OWN_FILES = r".*(pch|profile|modules|keep|save-temps|time-trace).*|--?time"


@dataclass
class HeaderOptions:
    """The options that bear on which headers are read."""

    folders: list[str] = field(default_factory=list)  # the include path, in order
    forced: list[str] = field(default_factory=list)  # the headers that are read before the source
    macros: list[str] = field(default_factory=list)


def header_options(flags: Sequence[str]) -> HeaderOptions:
    """Parse the flags, or raise UncacheableError."""
    found = HeaderOptions()
    passed_on: list[str] = []
    for name, value in _options(flags):
        if name in _FOLDER_OPTIONS:
            found.folders += [reading or "." for reading in _readings(value)]
        elif name in _FORCED_HEADER_OPTIONS:
            found.forced += _readings(value)
        elif name in _MACRO_OPTIONS:
            found.macros.append(value)
        elif name in _PASSING_OPTIONS:
            passed_on += re.findall(r"[^\s,\"']+", value)
        elif name not in _NAMING_OPTIONS and not _has_no_room_for_a_file(name, value):
            # Its value is left out, since a flag may come from the environment and this goes to a log.
            shown = name[:20] if name.startswith("-") else "an option"
            raise UncacheableError(f"{shown} may name a file that kcache does not track")
    if passed_on:
        more = header_options(passed_on)
        return HeaderOptions(found.folders + more.folders, found.forced + more.forced, found.macros + more.macros)
    return found


def _options(flags: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yield each option's name and value. NVRTC ignores spaces around a word, and takes one before the value."""
    words = [flag.strip(" ") for flag in reversed(flags)]
    while words:
        word = words.pop()
        joined = next((option for option in _JOINED_OPTIONS if word.startswith(option)), None)
        if word in _WITH_VALUES or (word in _NAMING_OPTIONS and words and not words[-1].startswith("-")):
            yield word, words.pop() if words else ""
        elif joined is not None:
            yield joined, word.removeprefix(joined).removeprefix("=")
        elif word:
            name, *value = re.split("[= ]", word, maxsplit=1)
            yield name, "".join(value)


def _readings(value: str) -> list[str]:
    """Return the paths that a value may mean. nvcc takes a list with commas, and OpenCL's drivers take quotes."""
    bare = value.strip().strip("\"'")
    parts = [part.strip("\"'") for part in bare.split(",")]
    return list(dict.fromkeys([bare, *parts, value]))


def _has_no_room_for_a_file(name: str, value: str) -> bool:
    if re.fullmatch(_PLAIN_VALUE, name):  # the value of the option before it
        return not value
    if not re.fullmatch(_SWITCH, name) or re.fullmatch(_FINDS_ITS_OWN_FILES, name):
        return False
    return not value or re.fullmatch(_PLAIN_VALUE, value) is not None
