"""A compiler command as an invocation."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from kernel_cache.cc.answers import read_exactly
from kernel_cache.cc.arguments import Arguments
from kernel_cache.cc.names import Names
from kernel_cache.cc.outputs import OutputFile
from kernel_cache.cc.restore import is_file_or_absent
from kernel_cache.compiler.dependencies import variables
from kernel_cache.compiler.dependencies.movable_folders import ROOT, MovableFolders
from kernel_cache.compiler.dependencies.reads import InputChangedError, Reads
from kernel_cache.compiler.flags import SOURCE_SUFFIXES, TRACE_LINK, is_link_input
from kernel_cache.compiler.host import LAUNCHER, Host
from kernel_cache.compiler.invocation import Invocation, Output
from kernel_cache.compiler.program import identify
from kernel_cache.compiler.scratch import SEARCH_PATH_VARIABLES, STAND_IN, Scratch
from kernel_cache.compiler.watch.events import DESCRIPTOR
from kernel_cache.errors import CompileError, UncacheableError

if TYPE_CHECKING:
    from kernel_cache.cc.streams import Run

# Raise it when what earlier versions stored for a command must not be used.
_REVISION = 2
# These shape few results, so they are facts in a record, and not in the key.
_NAMES, _TERMINAL, _STDIN = "output name", "terminal or language", "standard input"
# As PWD, this is true of every folder. Builds set it to keep their folder out of debug information.
_ANY_FOLDER = "/proc/self/cwd"
_OWN_STDIN = "/proc/self/fd/0"
_OF_THE_LANGUAGE = ("LANGUAGE", "LC_ALL", "LC_MESSAGES", "LC_CTYPE", "LANG", "COLUMNS", "GCC_COLORS", "GCC_URLS")
_OF_A_TERMINAL = ("TERM", "COLORTERM", "TERM_URLS", "NO_COLOR")


class CommandInvocation(Invocation):
    """Runs a compiler in the working directory, with the user's arguments and streams."""

    runs_in_root = True
    may_run_again = False  # its messages have been shown

    def __init__(self, compiler: str, arguments: Arguments, host: Host, runtime: str = LAUNCHER) -> None:
        # A compiler spells its folder as the shell does, which may be through a link.
        logical = os.environ.get("PWD", "")
        is_here = os.path.isabs(logical) and logical != _ANY_FOLDER and os.path.realpath(logical) == os.getcwd()
        root = os.path.normpath(logical) if is_here and ".." not in logical else os.getcwd()
        super().__init__(_label(arguments), root, host, identify(host, [compiler], "check PATH"))
        self.runtime = runtime
        self._run: Run | None = None
        self._written: list[OutputFile] = []
        self._arguments = arguments
        self._words = arguments.words
        self.output_path = arguments.output and os.path.join(root, arguments.output)
        self.keyed_files = {os.path.abspath(path) for path in arguments.response_files}
        self.keyed_variables = variables.OF_CC
        if self.program.family not in ("gcc", "clang") and self._may_be_nvcc():
            self.keyed_variables += variables.OF_NVCC
            self.lesser_variables += variables.LESSER_OF_NVCC
        self.environment = variables.values_of([*SEARCH_PATH_VARIABLES, *self.keyed_variables])
        if logical == _ANY_FOLDER:
            self.environment["PWD"] = logical
        # What a wrapper or an unusual flag makes of a name cannot be told. But a JIT gives each cubin a random one.
        is_understood = not self.why_doubtful() or arguments.makes_only_device_code
        self.free_names: Names | None = arguments.names() if is_understood else None
        if self.free_names is not None:
            self._words = arguments.without_names()

    @property
    def status(self) -> int | None:
        """How the compiler ended, if it has run."""
        return None if self._run is None else self._run.status

    def words(self) -> list[str]:
        return self._words

    def sources(self) -> list[str]:
        return [path for path in self._arguments.inputs if not is_link_input(path)]

    def fields(self, movable: MovableFolders) -> dict[str, Any]:
        arguments = self._arguments
        digests = (self.host.hashes.digest(os.path.join(self.root, path)) for path in arguments.inputs)
        sources = dict(zip(movable.for_key(arguments.inputs), digests, strict=True))
        return self.common_fields(movable, self._words) | {
            "toolchain": "launcher",
            "revision": _REVISION,
            "source": sources,
        }

    def version(self, scratch: Scratch) -> str:
        name = self.program.family or os.path.basename(self.program.command[0])
        if not self.is_plain_driver():
            return name
        token = f"version {name} {self.program.digest}"
        if (version := self.host.hashes.noted(token)) is None:
            printed = scratch.ask([*self.program.command, "--version"], None)
            version = " ".join([name, *re.findall(r"\b[Vv]?(\d+\.\d+\.\d+)", printed)[:1]])
            self.host.hashes.note(token, version)
        return version

    def question(self, flag: str) -> list[str]:
        """The output goes elsewhere, since a wrapper may go on to change it."""
        output = ["-o", f"{STAND_IN}.out"] if self._arguments.output else []
        return [*self.program.command, *self._arguments.for_a_question(), *output, flag]

    def circumstance(self, subject: str) -> str | None:
        if subject == _NAMES:
            return repr([name and self.movable.hide(name) for name in self.free_names or ()])
        if subject == _STDIN:
            return str(os.path.islink(_OWN_STDIN) and os.readlink(_OWN_STDIN) == os.devnull)
        if self.runtime != LAUNCHER:
            return None  # a JIT hides its compiler's warnings, and its nodes need not have one language
        terminals = [os.isatty(1), os.isatty(2)]
        shown_by = variables.values_of(_OF_THE_LANGUAGE + (_OF_A_TERMINAL if any(terminals) else ()))
        return repr([terminals, os.path.sameopenfile(1, 2), shown_by])

    def compile(self, scratch: Scratch) -> Output:
        # A hit starts no process, and needs none of these.
        from kernel_cache.cc.packing import pack_outputs, read_output, shaped_nothing  # noqa: PLC0415
        from kernel_cache.cc.streams import run_compiler  # noqa: PLC0415
        from kernel_cache.compiler.recording.collect import reads_of  # noqa: PLC0415

        arguments = self._arguments
        tracing = [TRACE_LINK] if arguments.links and self._can_list_a_link() else []
        self._run = run = run_compiler(scratch, [*self.program.command, *arguments.given], self.environment, tracing)
        if run.status:
            raise CompileError(f"{self.name}: its compiler failed")
        if Arguments(arguments.given).words != arguments.words:
            raise InputChangedError("a response file changed while it was compiled")
        circumstances = _descriptors_used(scratch)
        reads = reads_of(self, scratch)
        movable, messages = self.movable_after(reads), [run.stdout, run.stderr]
        self._written = files = list(map(read_output, self._outputs(reads, movable)))
        if any(messages) and self.runtime == LAUNCHER:
            circumstances.append(_TERMINAL)
        names = self.free_names
        if names is not None and not shaped_nothing(names, files, messages, reads):
            circumstances.append(_NAMES)
            names = None
        output = pack_outputs(self.name, files, messages, movable, names, self.program.family)
        return output._replace(reads=reads, circumstances=circumstances, seconds=run.seconds)

    def preprocessed(self, scratch: Scratch) -> list[bytes] | None:
        if not self.sources():
            return []
        if self._may_be_nvcc():  # with -E it preprocesses for one architecture, and not for the host
            return None
        text = scratch.preprocess([*self.program.command, *self._arguments.for_a_question()], self.environment)
        return None if text is None else [text]

    def can_restore_outputs(self) -> bool:
        return all(map(is_file_or_absent, self._arguments.expected_outputs()))

    def put_back_outputs(self) -> None:
        """Recording asks the compiler questions, and some flag may have made it write or delete an output again."""
        for file in self._written:
            with suppress(OSError):
                if read_exactly(file.path, len(file.data)) == file.data:
                    continue
            file.write()

    def list_reads(self, scratch: Scratch) -> Reads:
        from kernel_cache.compiler.recording.listed import Lister  # noqa: PLC0415 (most compiles are watched)

        arguments, lister = self._arguments, Lister(self, scratch)
        if not arguments.expected_outputs():
            raise UncacheableError("it does not name its output")
        if self.sources():
            lister.add_compile([*self.program.command, *arguments.for_preprocessing()])
        if arguments.links:
            if self._run is None or not self._can_list_a_link():
                raise UncacheableError("nvcc does not list what a link reads")
            lister.add_link(arguments.words, os.fsdecode(self._run.listing))
        # Any part of a flag may name a file. One that the compiler wrote then shows as changed, and is not cached.
        parts = (part for word in arguments.without_outputs() for part in re.split("[,=]", word))
        lister.reads.files += map(scratch.locate, [*arguments.inputs, *filter(os.path.isfile, parts)])
        lister.reads.written += map(scratch.locate, arguments.expected_outputs())
        return lister.reads

    def _outputs(self, reads: Reads, movable: MovableFolders) -> list[str]:
        """Return the files to restore, the named one first. What a wrapper writes for itself elsewhere is none."""
        named = os.path.realpath(self.output_path or os.devnull)
        given = "\0".join([*self._arguments.words, *variables.values_of(self.lesser_variables).values()])

        def is_output(path: str) -> bool:
            is_in_a_place = re.fullmatch(rf"{re.escape(ROOT)}|\$\d+", movable.place_of(movable.names_of(path)[0]))
            return (
                bool(is_in_a_place)
                or path in given
                or os.path.dirname(os.path.realpath(path)) == os.path.dirname(named)
            )

        for name in map(os.path.basename, reads.appended):
            if name in re.split(r"[\0 ,=/]", given):
                raise UncacheableError(f"it adds to {name}, and does not write it anew")
        outputs = sorted(filter(is_output, reads.written), key=lambda path: os.path.realpath(path) != named)
        if not outputs or (self.output_path and os.path.realpath(outputs[0]) != named):
            raise UncacheableError("it was not seen to write its output")
        return outputs

    def _may_be_nvcc(self) -> bool:
        names = [self.program.command[0], *self.words()[:1]]
        return any("nvcc" in os.path.basename(name) for name in names) or any(
            path.endswith(".cu") for path in self.sources()
        )

    def _can_list_a_link(self) -> bool:
        return self.program.family != "nvcc" and not self.why_doubtful()


def _descriptors_used(scratch: Scratch) -> list[str]:
    """Refuse a command that has used a descriptor of the build's. But an empty stdin is only a circumstance."""
    used = [event for trace in scratch.traces for event in trace.events if event.action == DESCRIPTOR]
    for event in used:
        if event.mode or event.path != "0":
            raise UncacheableError(f"it uses descriptor {event.path}, which the build has handed it")
    return [_STDIN] if used else []


def _label(arguments: Arguments) -> str:
    """Entries of one label are compared by `explain`, so it is the source of a compile, or the output of a link.

    A label is part of the key, so a link's name always counts, though its folder may not.
    """
    sources: Sequence[str] = [path for path in arguments.inputs if path.endswith(SOURCE_SUFFIXES)] or arguments.inputs
    name = arguments.output if arguments.links and arguments.output else sources[-1]
    return re.sub(r"[^A-Za-z0-9+-]", "_", os.path.basename(name))[:100] or "output"
