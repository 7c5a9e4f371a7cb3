"""A compiler command as a job."""

import os
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from kernel_cache.cc.arguments import Arguments
from kernel_cache.cc.outputs import pack_outputs
from kernel_cache.compiler.dependencies import variables
from kernel_cache.compiler.dependencies.places import ROOT, Places
from kernel_cache.compiler.dependencies.reads import InputChangedError, Reads
from kernel_cache.compiler.flags import SOURCE_SUFFIXES, is_link_input
from kernel_cache.compiler.host import Host
from kernel_cache.compiler.job import Job, Output
from kernel_cache.compiler.program import identify
from kernel_cache.compiler.recording.listed import TRACE_LINK, Lister
from kernel_cache.compiler.scratch import SEARCH_PATH_VARIABLES, STAND_IN, Scratch
from kernel_cache.errors import CompileError, UncacheableError

if TYPE_CHECKING:
    from kernel_cache.cc.streams import Run


class CommandJob(Job):
    """Runs a compiler in the working directory, with the user's arguments and streams. `run` says how it ended."""

    runs_in_root = True
    may_run_again = False  # its messages have been shown
    was_in_release_1 = False

    def __init__(self, compiler: str, arguments: Arguments, host: Host) -> None:
        # A compiler spells its folder as the shell does, which may be through a link.
        logical = os.environ.get("PWD", "")
        is_here = os.path.isabs(logical) and os.path.isdir(logical) and os.path.samefile(logical, ".")
        root = os.path.normpath(logical) if is_here and ".." not in logical else os.getcwd()
        super().__init__(_label(arguments), root, host, identify(host, [compiler], "check PATH"))
        self.run: Run | None = None
        self._arguments = arguments
        self.output_path = arguments.output and os.path.join(root, arguments.output)
        self.keyed_files = {os.path.abspath(path) for path in arguments.response_files}
        self.keyed_variables = variables.OF_CC
        if self.program.family not in ("gcc", "clang") and self._may_be_nvcc():
            self.keyed_variables += variables.OF_NVCC
            self.lesser_variables += variables.LESSER_OF_NVCC
        self.environment = variables.values_of([*SEARCH_PATH_VARIABLES, *self.keyed_variables])

    def words(self) -> list[str]:
        return self._arguments.words

    def sources(self) -> list[str]:
        return [path for path in self._arguments.inputs if not is_link_input(path)]

    def fields(self, places: Places) -> dict[str, Any]:
        arguments = self._arguments
        words = self.words()
        if arguments.has_free_name:
            words = [*arguments.without_outputs(), "-o", os.path.dirname(arguments.output or "") + "/*"]
        digests = (self.host.hashes.digest(os.path.join(self.root, path)) for path in arguments.inputs)
        sources = dict(zip(places.for_key(arguments.inputs), digests, strict=True))
        return self.common_fields(places, words) | {"toolchain": "launcher", "source": sources}

    def version(self, scratch: Scratch) -> str:
        name = self.program.family or os.path.basename(self.program.command[0])
        printed = scratch.ask([*self.program.command, "--version"], None) if self.is_plain_driver() else ""
        return " ".join([name, *re.findall(r"\b[Vv]?(\d+\.\d+\.\d+)", printed)[:1]])

    def question(self, flag: str) -> list[str]:
        """The output goes elsewhere, since a wrapper may go on to change it."""
        output = ["-o", f"{STAND_IN}.out"] if self._arguments.output else []
        return [*self.program.command, *self._arguments.without_outputs(), *output, flag]

    def compile(self, scratch: Scratch) -> Output:
        # A hit starts no process, and needs neither of these.
        from kernel_cache.cc.streams import run_compiler  # noqa: PLC0415
        from kernel_cache.compiler.recording.collect import reads_of  # noqa: PLC0415

        arguments = self._arguments
        command = [*self.program.command, *arguments.given]
        tracing = [TRACE_LINK] if arguments.links and self._can_list_a_link() else []
        self.run = run = run_compiler(scratch, command, self.environment, tracing)
        printed = [run.stdout, run.stderr]
        if run.status:
            raise CompileError(f"{self.name}: its compiler failed")
        if Arguments(arguments.given).words != arguments.words:
            raise InputChangedError("a response file changed while it was compiled")
        reads = reads_of(self, scratch)
        places = self.places_after(reads)
        output = pack_outputs(self.name, self._outputs(reads, places), list(map(self._plain, printed)), places)
        return output._replace(reads=reads)

    def list_reads(self, scratch: Scratch) -> Reads:
        arguments, lister = self._arguments, Lister(self, scratch)
        if not arguments.expected_outputs():
            raise UncacheableError("it does not name its output")
        if self.sources():
            lister.add_compile([*self.program.command, *arguments.for_preprocessing()])
        if arguments.links:
            if self.run is None or not self._can_list_a_link():
                raise UncacheableError("nvcc does not list what a link reads")
            lister.add_link(self.words(), os.fsdecode(self.run.listing))
        # Any part of a flag may name a file. One that the compiler wrote then shows as changed, and is not cached.
        parts = (part for word in arguments.without_outputs() for part in re.split("[,=]", word))
        lister.reads.files += map(scratch.locate, [*arguments.inputs, *filter(os.path.isfile, parts)])
        lister.reads.written += map(scratch.locate, arguments.expected_outputs())
        return lister.reads

    def _outputs(self, reads: Reads, places: Places) -> list[str]:
        """Return the files to restore, the named one first. What a wrapper writes for itself elsewhere is none."""
        named = os.path.realpath(self.output_path or os.devnull)
        given = "\0".join([*self.words(), *variables.values_of(self.lesser_variables).values()])

        def is_output(path: str) -> bool:
            is_in_a_place = re.fullmatch(rf"{re.escape(ROOT)}|\$\d+", places.place_of(places.names_of(path)[0]))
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
        if self._arguments.has_free_name and len(outputs) > 1:
            raise UncacheableError("it writes more than its cubin")
        return outputs

    def _plain(self, printed: bytes) -> bytes:
        """Colours that the compiler chose for a terminal must not be shown to a later build that has none."""
        is_asked_for = any(
            re.fullmatch(r"-f(diagnostics-color(=always)?|color-diagnostics)", word) for word in self.words()
        )
        return printed if is_asked_for else re.sub(rb"\x1b\[[0-9;]*[mK]|\x1b\]8;;.*?(\x07|\x1b\\)", b"", printed)

    def _may_be_nvcc(self) -> bool:
        names = [self.program.command[0], *self.words()[:1]]
        return any("nvcc" in os.path.basename(name) for name in names) or any(
            path.endswith(".cu") for path in self.sources()
        )

    def _can_list_a_link(self) -> bool:
        return self.program.family != "nvcc" and not self.why_doubtful()


def _label(arguments: Arguments) -> str:
    """Entries of one label are compared by `explain`, so it is the source of a compile, or the output of a link."""
    sources: Sequence[str] = [path for path in arguments.inputs if path.endswith(SOURCE_SUFFIXES)] or arguments.inputs
    name = arguments.output if arguments.links and arguments.output else sources[-1]
    return re.sub(r"[^A-Za-z0-9+-]", "_", os.path.basename(name))[:100] or "output"
