"""Invocation: one run of a compiler or linker, whose result can be cached."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from kernel_cache.compiler.dependencies import variables
from kernel_cache.compiler.dependencies.movable_folders import Given, MovableFolders, names_a_path
from kernel_cache.compiler.dependencies.reads import Reads
from kernel_cache.compiler.flags import with_previous
from kernel_cache.compiler.host import Host
from kernel_cache.compiler.plain_flags import why_not_plain
from kernel_cache.compiler.program import Program, is_driver
from kernel_cache.compiler.scratch import Scratch, search_paths
from kernel_cache.forks import cached_property
from kernel_cache.hardware.cpu import describe_cpu
from kernel_cache.pack.pack import KernelPack

# Raise it when kcache's own flags change, since they are in no field of a key.
RECIPE = 1
# The fields of a key that describe one function, and not how its source is compiled.
FUNCTION_FIELDS = ("entry", "args", "global_size", "local_size", "shared_memory", "clear", "operator")


class Output(NamedTuple):
    """What a compiler made and said. `binaries` are searched for paths, and `pinned` places are known to be spelt."""

    pack: KernelPack
    warnings: str
    binaries: Sequence[bytes]
    reads: Reads | None = None  # if the invocation had to know them already
    pinned: frozenset[str] = frozenset()
    circumstances: Sequence[str] = ()  # those that shaped this result; see `Invocation.circumstance`
    seconds: float | None = None  # that the compiler would have taken by itself, if that is known


class Invocation(ABC):
    """Says what is in a build's base key, and runs its compiler. What that reads is learnt by watching it."""

    # Besides the search paths, the variables that are in the base key; and those that are in the record.
    keyed_variables: tuple[str, ...] = ()
    lesser_variables: tuple[str, ...] = (*variables.LESSER, *variables.OF_THE_LOADER)
    # Otherwise the compiler runs in the scratch directory, so that no path of this host gets into its output.
    runs_in_root = False
    output_path: str | None = None  # if it is outside the scratch directory
    keyed_files: Collection[str] = ()  # inputs whose meaning is in the base key, so that a record leaves them out
    named_variables: Collection[str] = ()  # those that the user calls settings of the compiler
    may_run_again = True  # if a file changed meanwhile
    may_share = False  # its compile with the other kernels of its source
    runtime: str | None = None  # for whom it is built, as a job's report names it

    def __init__(self, name: str, root: str, host: Host, program: Program) -> None:
        self.name = name
        self.root = root
        self.host = host
        self.program = program

    @abstractmethod
    def words(self) -> list[str]:
        """Return the flags and paths that the user gave, with the arguments that came with the compiler's name."""

    @abstractmethod
    def fields(self, movable: MovableFolders) -> dict[str, Any]:
        """Return all that shapes the output and is known beforehand. This must start no process."""

    @abstractmethod
    def version(self, scratch: Scratch) -> str:
        """Return the compiler's name and version, for people."""

    @abstractmethod
    def compile(self, scratch: Scratch) -> Output:
        """Run the compiler with `scratch.compile`."""

    @abstractmethod
    def list_reads(self, scratch: Scratch) -> Reads:
        """Return what a compile that could not be watched has read, or raise UncacheableError."""

    def adopt(self, scratch: Scratch, donor: KernelPack) -> KernelPack | None:
        """Return this invocation's pack, made of that of one with the same source and options, if that can be done."""
        return None

    def companion_fields(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Yield the name and the FUNCTION_FIELDS of each kernel of its manifest that has its source and options."""
        return iter(())

    def sources(self) -> list[str]:
        """Return the source files that the invocation names, from its root."""
        return []

    def paths(self) -> list[str]:
        """Return the paths that the user gave apart from the words."""
        return []

    def question(self, flag: str) -> list[str]:
        """Return the command that shows the compiler's plan with this flag, or nothing if it must not be asked."""
        return []

    def circumstance(self, subject: str) -> str | None:
        """Return the value of something that shapes few results, and so is in their records and not in the key."""
        return None

    def preprocessed(self, scratch: Scratch) -> list[bytes] | None:
        """Return what the preprocessor makes of the sources that were just compiled, or None if it cannot be asked."""
        return None

    def prepare(self, scratch: Scratch) -> None:  # noqa: B027 (most invocations write nothing)
        """Write what the compiler reads from the scratch directory."""

    def named_files(self, scratch: Scratch) -> list[str]:
        """Return the files that count as read, or as looked for, because the user named them."""
        return []

    def given_texts(self) -> Iterable[tuple[str, str]]:
        """Yield each text that the compiler is given and that the key holds as it is, after its name in a message."""
        return [(f"the flag {word}", word) for word in self.movable.for_key(self.words())]

    @cached_property
    def environment(self) -> dict[str, str]:
        """The keyed variables that are set, as the compiler gets them."""
        names = self.keyed_variables
        return self.host.once(("variables", *names), lambda: search_paths() | variables.values_of(names))

    @cached_property
    def movable(self) -> MovableFolders:
        of_variables = (word for value in self.environment.values() for word in variables.words_of(value))
        given = Given(_with_paths([*self.words(), *self.paths()]), _with_paths(of_variables))
        root, prefix = self.root, self.program.prefix
        return self.host.once(("places", root, prefix, given), lambda: MovableFolders(self.host, root, prefix, given))

    def movable_after(self, reads: Reads) -> MovableFolders:
        """Return the folders with those of the programs that ran. A batch shares them, and what they remember."""
        programs = sorted(set(reads.programs))
        return self.host.once((self.movable.identity, *programs), lambda: self.movable.with_programs(programs))

    @cached_property
    def may_read_any_variable(self) -> bool:
        return not self.is_plain_driver()

    def is_plain_driver(self) -> bool:
        """Whether the program is gcc, clang or nvcc itself, and no wrapper."""
        return self.host.once(("driver", self.program.command[0]), lambda: is_driver(self.host, self.program))

    def why_doubtful(self) -> str | None:
        """Say why only watching can tell what this invocation reads, if that is so."""
        return self.host.once(("doubt", type(self), self.root, self.program.command, *self.words()), self._find_doubt)

    def common_fields(self, movable: MovableFolders, flags: Sequence[str]) -> dict[str, Any]:
        """Return the fields that every kind of invocation has."""
        environment = {name: variables.for_key(value, movable) for name, value in self.environment.items()}
        fields: dict[str, Any] = {
            "recipe": RECIPE,
            "compiler": self.program.identity,
            "flags": movable.for_key(flags),
            "environment": environment,
        }
        # A map takes the start off a path, and what it leaves in the output cannot be told from any other text.
        for old in (flag.partition("-prefix-map=")[2].partition("=")[0] for flag in flags if "-prefix-map=" in flag):
            ways = movable.ways_from(old) if old.startswith("/") else {}
            if left := {place: way for place, way in ways.items() if self.runs_in_root or place[1].isdigit()}:
                fields.setdefault("mapped", []).append(left)
        if any("=native" in text for text in (*flags, *environment.values())):
            fields["cpu"] = describe_cpu()
        return fields

    def _find_doubt(self) -> str | None:
        if self.may_read_any_variable:
            return f"{self.program.command[0].rpartition('/')[2]} is not gcc, clang or nvcc itself"
        are_set = variables.values_of(self.lesser_variables)
        if doubtful := are_set.keys() - {*self.environment, *variables.OF_THE_LOADER}:
            return f"the variable {min(doubtful)} is set"
        flags = [word for value in self.environment.values() if value.lstrip()[:1] in "-+#^@" for word in value.split()]
        return why_not_plain([*self.words(), *flags], self.root)


def _with_paths(words: Iterable[str]) -> tuple[str, ...]:
    """Leave out what can name no place, so that the kernels of a batch have the same ones."""
    pairs = with_previous(list(words))
    return tuple([word for word, before in pairs if "/" in word or ".." in word if names_a_path(word, before)])
