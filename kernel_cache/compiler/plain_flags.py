"""Which flags can be trusted without watching: those whose files a depfile or a linker's trace lists.

This matters where watching is refused, and for a record that was made without it. kcache-cc also goes by it to tell
whether a flag could make something of the output's name. A flag that is refused costs a compile.
"""

import os
import re
from collections.abc import Sequence

from kernel_cache.compiler.flags import SOURCE_SUFFIXES, is_link_input

# Each of these reads or writes a file that it does not name, or names one that leads to others.
_HIDES_FILES = (
    r"@|-[TB](?!s|dyn|group)|--?(specs|config|script|plugin|options-file|optf|keep|save-temps|coverage|wrapper|load|Map)"
    r"|-Xclang|-mllvm|--?(include-|use-)?pch|-gsplit-dwarf|-M(M?D|J)"
    r"|-f(profile|auto-profile|branch-prob|test-cov|\w*-?modules?|plugin|pass-plugin|dump|save|stack-usage|callgraph)"
    r"|-f(time-trace|opt-info|sanitize-[\w-]*list|offload|use-ld=/)"
)
_TAKES_A_LISTED_PATH = (
    r"-[DUILlo]|-(isystem|iquote|idirafter|isysroot|include|imacros|ccbin|M[FTQ]|f\w+-prefix-map)|--?(rpath|soname)"
    r"|--(sysroot|(pre-|system-)?include(-path)?|library(-path)?|compiler-bindir|version-script|dynamic-list)"
    r"|--(define-macro|exclude-libs|output-file|dependency-output|dependency-target-name)"
)
_PASSED_ON = r"-W[alp],|-X\w+=|--\w+-options="
_LINKER_PRINTS = r"-[Mt]|-y.*|--?(print-.*|cref|trace.*|stats)"
_DEPFILE_SWITCHES = ("-MD", "-MMD")


def why_not_plain(words: Sequence[str], root: str) -> str | None:
    before = ""
    for word in words:
        is_passed_on = re.match(_PASSED_ON, word) or re.fullmatch(r"-X\w+|--\w+-options", before)
        parts = re.split(r"[, ]", re.sub(f"^(?:{_PASSED_ON})", "", word)) if is_passed_on else [word]
        for part in parts:
            if is_passed_on and re.fullmatch(_LINKER_PRINTS, part):
                return f"the flag {word} makes the linker print more than its inputs"
            if word not in _DEPFILE_SWITCHES and not _is_plain(part, before, root):
                return f"the flag {word} reads or writes files that no depfile lists"
            # The value of an option that is passed on comes after another `-Xlinker`.
            before = before if part == "-Xlinker" else part
    return None


def _is_plain(word: str, before: str, root: str) -> bool:
    if before == "-include":  # a precompiled header would be taken instead, and left out of the depfile
        return not any(os.path.exists(os.path.join(root, word + suffix)) for suffix in (".gch", ".pch"))
    if not word.startswith(("-", "@")) and re.fullmatch(_TAKES_A_LISTED_PATH, before):
        return True
    if re.match(_HIDES_FILES, word):
        return False
    could_name_a_file = re.search(r"/|\.[A-Za-z]", word) and not word.endswith(SOURCE_SUFFIXES)
    return not could_name_a_file or is_link_input(word) or re.match(_TAKES_A_LISTED_PATH, word) is not None
