"""Looking a command up on this host, with notes of all that this has asked."""

import os

from kernel_cache.cc.command import Command
from kernel_cache.cc.invocation import CommandInvocation
from kernel_cache.cc.noting import Notes, noting
from kernel_cache.cc.outputs import Restoration, restoration_of
from kernel_cache.compiler.build import Build, Builder, base_key
from kernel_cache.errors import UncacheableError
from kernel_cache.log import LOG_VARIABLE
from kernel_cache.store.command_cache import CommandCache


def open_cache(notes: Notes) -> CommandCache:
    with noting(notes):
        if LOG_VARIABLE in os.environ:
            notes.is_repeatable = False  # a receipt logs nothing
        return CommandCache()


class Look:
    """A command's invocation and key, and the `build` that this host has for it. It counts nothing and writes nothing.

    It starts from the command line, and the cache must come from `open_cache`, so that the notes lack nothing.
    """

    def __init__(self, command_line: list[str], cache: CommandCache, notes: Notes) -> None:
        self.cache, self.notes = cache, notes
        self.restoration: Restoration | None = None
        with noting(notes):
            command = Command(command_line)
            if command.compiler is None or command.is_inside_a_build or command.why_not_cached():
                raise UncacheableError("its compiler or a response file has just changed")
            self.builder = Builder(cache)
            self.invocation = CommandInvocation(command.compiler, command.arguments, self.builder.host, command.runtime)
            self.base = base_key(self.invocation)
            self.build = self.builder.find_uncounted(self.invocation, self.base)
            if self.build is not None:
                self.restoration = self.restoration_of(self.build)

    def restoration_of(self, build: Build) -> Restoration:
        return restoration_of(build.pack, self.invocation.movable, self.invocation.free_names)
