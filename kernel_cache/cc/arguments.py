"""The little that must be known of a compiler's arguments beforehand. What they make it read and write is watched."""

import os
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress

from kernel_cache.compiler.flags import SOURCE_SUFFIXES, is_link_input, with_previous, without_depfile_flags

_OUTPUT_OPTIONS = ("-o", "--output", "--output-file")
_OPTIONS_FILE = ("--options-file", "-optf")
# With one of these, the compiler's answer is what it prints, or it prints what it runs.
_QUESTION = (
    r"-(E|MM?|v|V|###|fsyntax-only|dump\w+|print-.*|dryrun)|-Wl,(.*,)?(-v|--version|--verbose)(,.*)?"
    r"|--(version|help.*|verbose|dryrun|preprocess|print-.*|generate-(nonsystem-)?dependencies)"
)
_STOPS_BEFORE_LINKING = r"-[cS]|--?(compile|cubin|ptx|fatbin|dc|device-c)"
_DEVICE_CODE_ONLY = r"--?(cubin|ptx|fatbin)"
_DEEPEST_FILE = 8


class Arguments:
    """A compiler's arguments. `words` has the contents of response files in their places."""

    def __init__(self, given: Sequence[str]) -> None:
        self.given = list(given)
        self.response_files: list[str] = []
        self.words = words = list(self._expanded(given, _DEEPEST_FILE))
        outputs = [word if before in _OUTPUT_OPTIONS else _joined_output(word) for word, before in with_previous(words)]
        self.output = next(filter(None, reversed(outputs)), None)
        # A language that is given makes a source of any file.
        takes_any = any(word.startswith("-x") for word in words)
        self.inputs = [
            word
            for word in self.without_outputs()
            if (word.endswith((*SOURCE_SUFFIXES, ".h", ".hpp")) or is_link_input(word) or takes_any)
            and os.path.isfile(word)
        ]

    @property
    def links(self) -> bool:
        return not self._has(_STOPS_BEFORE_LINKING)

    @property
    def has_free_name(self) -> bool:
        """Whether the output's name shapes nothing. A JIT often gives a cubin a random one, and renames it."""
        has_depfile = without_depfile_flags(self.words) != self.words
        return self._has(_DEVICE_CODE_ONLY) and os.path.isabs(self.output or "") and not has_depfile

    def why_not_a_build(self) -> str | None:
        for word, before in with_previous(self.words):
            if word in ("-", "/dev/stdin"):
                return "it reads or writes a stream"
            if re.fullmatch(_QUESTION, word) and not before.startswith(("-Xptxas", "--ptxas")):
                return f"{word} asks a question"
        if self.output and (self.output == "-" or (os.path.exists(self.output) and not os.path.isfile(self.output))):
            return "its output is not a file"
        return None if self.inputs else "it names no source or object file"

    def without_outputs(self) -> list[str]:
        """Return the words less those that name the output or ask for a depfile."""
        return [
            word
            for word, before in with_previous(without_depfile_flags(self.words))
            if word not in _OUTPUT_OPTIONS and before not in _OUTPUT_OPTIONS and not _joined_output(word)
        ]

    def for_preprocessing(self) -> list[str]:
        return [word for word in self.without_outputs() if not re.fullmatch(_STOPS_BEFORE_LINKING, word)]

    def expected_outputs(self) -> list[str]:
        """Return what plain flags make a compiler write; nothing if only watching can tell."""
        output = self.output
        if output is None and "-c" in self.words and len(self.inputs) == 1:
            output = os.path.splitext(os.path.basename(self.inputs[0]))[0] + ".o"
        if output is None or not self._has(r"-MM?D|--generate-(nonsystem-)?dependencies-with-compile"):
            return [output] if output else []
        named = re.findall(r"\0(?:-MF|--dependency-output)[\0=]?([^\0]+)", "\0".join(["", *self.words]))
        return [output, named[-1] if named else os.path.splitext(output)[0] + ".d"]

    def _has(self, pattern: str) -> bool:
        return any(re.fullmatch(pattern, word) for word in self.words)

    def _expanded(self, words: Sequence[str], depth: int) -> Iterator[str]:
        pending = list(reversed(words))
        while pending:
            word = pending.pop()
            is_option = word in _OPTIONS_FILE and bool(pending)
            found = re.fullmatch(r"(?:@|--options-file=|-optf=)(.+)", word)
            path = pending[-1] if is_option else found and found[1]
            if path and depth and (inner := _read_words(path)) is not None:
                self.response_files.append(path)
                if is_option:
                    pending.pop()
                yield from self._expanded(inner, depth - 1)
            else:
                yield word


def _joined_output(word: str) -> str | None:
    found = re.fullmatch(r"(?:--output(?:-file)?=|-o=?(?!ptf|dir|bjtemp|ptix))(.+)", word)
    return found and found[1]


def _read_words(path: str) -> list[str] | None:
    """Compilers disagree about backslashes, so a file that has one stays a file, and is watched like any other."""
    if os.path.isfile(path):
        with suppress(OSError, ValueError), open(path, "rb") as file:
            text = os.fsdecode(file.read())
            return None if re.search(r"[\\\0]", text) else shlex.split(text)
    return None
