"""The little that must be known of a compiler's arguments beforehand. What they make it read and write is watched."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache

from kernel_cache.cc.names import Names
from kernel_cache.compiler.flags import SOURCE_SUFFIXES, is_link_input, with_previous, without_depfile_flags

_OUTPUT_OPTIONS = ("-o", "--output", "--output-file")
_DEPFILE_OPTIONS = ("-MF", "--dependency-output")
_OPTIONS_FILE = ("--options-file", "-optf")
# With one of these, the compiler's answer is what it prints, or it prints what it runs.
_QUESTION = (
    r"-(E|MM?|v|V|###|fsyntax-only|dump\w+|print-.*|dryrun)|-Wl,(.*,)?(-v|--version|--verbose)(,.*)?"
    r"|--(version|help.*|verbose|dryrun|preprocess|print-.*|generate-(nonsystem-)?dependencies)"
)
# These questions are answered while it compiles.
_ASKS_IN_PASSING = r"-v|--verbose|-Wl,.*"
_STOPS_BEFORE_LINKING = r"-[cS]|--?(compile|cubin|ptx|fatbin|dc|device-c)"
_DEVICE_CODE_ONLY = r"--?(cubin|ptx|fatbin)"
_ASKS_FOR_A_DEPFILE = r"-MM?D|--generate-(nonsystem-)?dependencies-with-compile"
_NAMING_OPTION = r"(?s)(-M[FTQ])(.*)|(--dependency-(?:output|target-name))=?(.*)"
# clang deletes the files that these name, even if it is only asked what it would do.
_DELETING_OPTIONS = ("--serialize-diagnostics", "-serialize-diagnostics", "-MJ")
# gcc stops at this many too, which is how it ends a file that names itself.
_MOST_RESPONSE_FILES = 2000
_MOST_WORDS = 1_000_000


class Arguments:
    """A compiler's arguments. `words` has the contents of response files in their places."""

    def __init__(self, given: Sequence[str]) -> None:
        self.given = list(given)
        self.response_files: list[str] = []
        self._is_endless = False
        self.words = words = self._expanded(given)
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
    def makes_only_device_code(self) -> bool:
        return self._has(_DEVICE_CODE_ONLY) and not self._has(_ASKS_FOR_A_DEPFILE)

    def names(self) -> Names | None:
        """Return the names of what it writes, if the command gives each at most once and they are plain."""
        options = list(self._naming_options())
        depfiles = [value for option, value in options if option in _DEPFILE_OPTIONS]
        targets = [value for option, value in options if option not in _DEPFILE_OPTIONS]
        outputs = [word for word in self.words if word in _OUTPUT_OPTIONS or _joined_output(word)]
        if self.output is None or max(map(len, (outputs, depfiles, targets))) > 1 or "" in (*depfiles, *targets):
            return None
        if self._has(_ASKS_FOR_A_DEPFILE):
            names = Names(self.output, self.expected_outputs()[1], [*targets, self.output][0])
        else:
            names = Names(self.output, None, None)
        # A compiler refuses to overwrite its input, and a hit must not do it either.
        is_apart = {os.path.realpath(name) for name in self.expected_outputs()}.isdisjoint(
            map(os.path.realpath, self.inputs)
        )
        return names if is_apart and names.are_plain() else None

    def without_names(self) -> list[str]:
        """Return the words with a star for each of the `names`. A compiler may go by the output's suffix."""
        switches = [word for word in self.words if re.fullmatch(f"{_ASKS_FOR_A_DEPFILE}|-MP|--generate-dep.*", word)]
        starred = [option + "*" for option, _ in self._naming_options()]
        return [*self.without_outputs(), *switches, *starred, "-o", "*" + os.path.splitext(self.output or "")[1]]

    def why_not_a_build(self) -> str | None:
        if self._is_endless:
            return f"it has more than {_MOST_RESPONSE_FILES:,} response files, or {_MOST_WORDS:,} words in them"
        for word, before in with_previous(self.words):
            if word in ("-", "/dev/stdin"):
                return "it reads or writes a stream"
            if re.fullmatch(_QUESTION, word) and not before.startswith(("-Xptxas", "--ptxas")):
                return f"{word} asks a question"
        if self.output in ("-", os.devnull):
            return "its output is not a file"
        return None if self.inputs else "it names no source or object file"

    def what_is_compiled(self) -> str | None:
        """Return the name of the first input, or None if the command makes no code."""
        questions = [word for word in self.words if re.fullmatch(_QUESTION, word)]
        if self.output == os.devnull or not all(re.fullmatch(_ASKS_IN_PASSING, word) for word in questions):
            return None
        if self.inputs:
            return os.path.basename(self.inputs[0])
        return "the standard input" if "-" in self.words or "/dev/stdin" in self.words else None

    def without_outputs(self) -> list[str]:
        """Return the words less those that name the output or ask for a depfile."""
        return [
            word
            for word, before in with_previous(without_depfile_flags(self.words))
            if word not in _OUTPUT_OPTIONS and before not in _OUTPUT_OPTIONS and not _joined_output(word)
        ]

    def for_a_question(self) -> list[str]:
        """Return the words for a run that must leave the command's own files alone."""
        pairs = with_previous(self.without_outputs())
        return [
            word for word, before in pairs if not word.startswith(_DELETING_OPTIONS) and before not in _DELETING_OPTIONS
        ]

    def for_preprocessing(self) -> list[str]:
        return [word for word in self.for_a_question() if not re.fullmatch(_STOPS_BEFORE_LINKING, word)]

    def expected_outputs(self) -> list[str]:
        """Return what plain flags make a compiler write; nothing if only watching can tell."""
        output = self.output
        if output is None and "-c" in self.words and len(self.inputs) == 1:
            output = os.path.splitext(os.path.basename(self.inputs[0]))[0] + ".o"
        if output is None or not self._has(_ASKS_FOR_A_DEPFILE):
            return [output] if output else []
        named = [value for option, value in self._naming_options() if option in _DEPFILE_OPTIONS]
        return [output, named[-1] if named else os.path.splitext(output)[0] + ".d"]

    def _has(self, pattern: str) -> bool:
        return any(re.fullmatch(pattern, word) for word in self.words)

    def _naming_options(self) -> Iterator[tuple[str, str]]:
        """Yield each option that names the depfile or its target, with its value."""
        for word, following in zip(self.words, [*self.words[1:], ""], strict=False):
            if found := re.fullmatch(_NAMING_OPTION, word):
                yield found[1] or found[3], found[2] or found[4] or following

    def _expanded(self, given: Sequence[str]) -> list[str]:
        words: list[str] = []
        pending, read_words = list(reversed(given)), cache(_read_words)
        while pending:
            word = pending.pop()
            is_option = word in _OPTIONS_FILE and bool(pending)
            found = re.fullmatch(r"(?:@|--options-file=|-optf=)(.+)", word)
            path = pending[-1] if is_option else found and found[1]
            if not path or (inner := read_words(path)) is None:
                words.append(word)
                continue
            if is_option:
                pending.pop()
            pending += reversed(inner)
            self.response_files.append(path)
            if len(self.response_files) >= _MOST_RESPONSE_FILES or len(words) + len(pending) > _MOST_WORDS:
                self._is_endless = True
                return []
        return words


def _joined_output(word: str) -> str | None:
    found = re.fullmatch(r"(?:--output(?:-file)?=|-o=?(?!ptf|dir|bjtemp|ptix))(.+)", word)
    return found and found[1]


def _read_words(path: str) -> list[str] | None:
    """Compilers disagree about backslashes, so a file that has one stays a file, and is watched like any other."""
    import shlex  # noqa: PLC0415 (few commands have a response file)

    if os.path.isfile(path):
        with suppress(OSError, ValueError), open(path, "rb") as file:
            text = os.fsdecode(file.read())
            return None if re.search(r"[\\\0]", text) else shlex.split(text)
    return None
