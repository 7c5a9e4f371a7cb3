"""What is known of a build that has just finished, before it is named for a record."""

from dataclasses import dataclass, field

from kernel_cache.errors import UncacheableError


class InputChangedError(UncacheableError):
    """A file may have changed while the compiler was reading it."""


@dataclass(slots=True)
class Reads:
    """What a compiler read and looked for, by the paths that `Scratch.locate` gives."""

    files: list[str] = field(default_factory=list)
    absent: list[str] = field(default_factory=list)
    # Places that may have been looked at, whether or not a file is there.
    optional: list[str] = field(default_factory=list)
    # Names that were searched for on PATH: those that were then run, and the others.
    programs: list[str] = field(default_factory=list)
    probed_programs: list[str] = field(default_factory=list)
    # Libraries that LD_LIBRARY_PATH could replace. One that came from there is a bare name.
    libraries: list[str] = field(default_factory=list)
    # A kind of fact from `facts.py`, and the path that it is about.
    path_facts: list[tuple[str, str]] = field(default_factory=list)
    # What the build left outside its scratch directory, and the files that it only added to, such as logs.
    written: list[str] = field(default_factory=list)
    appended: list[str] = field(default_factory=list)
