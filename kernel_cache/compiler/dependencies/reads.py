"""What is known of a build that has just finished, before it is named for a record."""

from kernel_cache.errors import UncacheableError


class InputChangedError(UncacheableError):
    """A file may have changed while the compiler was reading it."""


class Reads:
    """What a compiler read and looked for, by the paths that `Scratch.locate` gives."""

    def __init__(self) -> None:
        self.files: list[str] = []
        self.absent: list[str] = []
        # Places that may have been looked at, whether or not a file is there.
        self.optional: list[str] = []
        # Names that were searched for on PATH: those that were then run, and the others.
        self.programs: list[str] = []
        self.probed_programs: list[str] = []
        # Libraries that LD_LIBRARY_PATH could replace. One that came from there is a bare name.
        self.libraries: list[str] = []
        # A kind of fact from `facts.py`, and the path that it is about.
        self.path_facts: list[tuple[str, str]] = []
        # What the build left outside its scratch directory, and the files that it only added to, such as logs.
        self.written: list[str] = []
        self.appended: list[str] = []
