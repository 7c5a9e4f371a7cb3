"""What a command line of `kcache-cc` asks for."""

import os
import sys

from kernel_cache.cc.arguments import Arguments
from kernel_cache.compiler.host import INSIDE_VARIABLE, LAUNCHER, find_program, is_launcher, paths_to_try

RUNTIME_OPTION = "--runtime="


class Command:
    """A compiler as it was named, its arguments, and the runtime for which it builds. The name may be missing."""

    def __init__(self, command_line: list[str]) -> None:
        own_name, *words = command_line
        if os.path.basename(own_name) != LAUNCHER and is_launcher(own_name):
            words.insert(0, os.path.basename(own_name))
        self.runtime = LAUNCHER
        # A build that is told of kcache-cc in two ways names it twice.
        while words and (os.path.basename(words[0]) == LAUNCHER or words[0].startswith(RUNTIME_OPTION)):
            if (word := words.pop(0)).startswith(RUNTIME_OPTION):
                self.runtime = word.removeprefix(RUNTIME_OPTION)
        self.name = words[0] if words else ""
        self.compiler = find_program(self.name) if self.name and not self.name.startswith("-") else None
        self.arguments = Arguments(words[1:])
        self.is_inside_a_build = INSIDE_VARIABLE in os.environ

    def own_name(self) -> str:
        """Return what the compiler is told that it is called: its name as given, if that leads to it by itself."""
        first = next((path for path in paths_to_try(self.name) if os.access(path, os.X_OK)), self.name)
        return self.name if os.path.abspath(first) == self.compiler else str(self.compiler)

    def why_not_cached(self) -> str | None:
        if None in (sys.stdin, sys.stdout, sys.stderr):  # the first file that we opened would take its place
            return "one of its standard streams is closed"
        return self.arguments.why_not_a_build()
