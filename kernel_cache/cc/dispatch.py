"""Deciding what becomes of a command that has no receipt. Only a build loads the cache, since a question needs none."""

import os
import signal
import sys
from contextlib import suppress

from kernel_cache.cc.command import Command
from kernel_cache.compiler.host import LAUNCHER
from kernel_cache.errors import KernelCacheError, explain_os_error, printable
from kernel_cache.stop_signals import Terminated, stopping_on_signals

_USAGE = """Usage: kcache-cc COMPILER [ARGUMENT]...

  Run a compiler, or restore what the same command wrote before. A link to kcache-cc that is
  named like a compiler runs the next program of that name on PATH.

  It takes kcache's settings from the KCACHE_ variables. To see why a command would miss, run:
    kcache explain -- COMPILER [ARGUMENT]...

  Examples:
    cmake -DCMAKE_CXX_COMPILER_LAUNCHER=kcache-cc -DCMAKE_CUDA_COMPILER_LAUNCHER=kcache-cc .
    make CC="kcache-cc gcc"
"""


def dispatch(command_line: list[str], environment: dict[bytes, bytes], started: float) -> int:
    """Return the status to end with, unless the compiler takes this process's place."""
    os.environb.pop(b"LC_CTYPE", None)
    os.environb.update({name: value for name, value in environment.items() if name == b"LC_CTYPE"})
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # while it is ignored, Linux throws the compiler's status away
    command = Command(command_line)
    if command.name in ("-h", "--help"):
        sys.stdout.write(_USAGE)
        return 0
    if not command.name or command.name.startswith("-"):
        sys.stderr.write(_USAGE)
        return 2
    if command.compiler is None:
        _complain(f"there is no compiler {command.name!r}" + ("" if "/" in command.name else " on PATH"))
        return 127
    if not command.is_inside_a_build:
        try:
            with stopping_on_signals():
                status = _serve(command, command_line, environment, started)
            if status is not None:
                return status
        except Terminated:
            return -signal.SIGTERM
        except KernelCacheError as error:
            _complain(str(error))
            return 1
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and so would the compiler
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execve(command.compiler, [command.own_name(), *command.arguments.given], environment)
    except OSError as error:
        _complain(explain_os_error(error, command.compiler))
        return 126


def _serve(command: Command, command_line: list[str], environment: dict[bytes, bytes], started: float) -> int | None:
    """Return the command's status, or None if the compiler is still to run."""
    outcome = command.why_not_cached() or _run_cached(command, command_line, environment, started)
    if isinstance(outcome, int):
        return outcome
    with suppress(ImportError, OSError, KernelCacheError):
        from kernel_cache.store.passing import count_passing  # noqa: PLC0415 (see the top of this file)

        count_passing(command.runtime, command.arguments.what_is_compiled(), outcome)
    return None


def _run_cached(command: Command, line: list[str], environment: dict[bytes, bytes], started: float) -> int | str:
    try:
        from kernel_cache.cc.cached import run_cached  # noqa: PLC0415 (see the top of this file)
    except ImportError as error:
        _complain(f"nothing is cached, because {error} in {sys.executable}, which does not heed PYTHONPATH here")
        return str(error)
    return run_cached(line, command.runtime, environment, started)


def _complain(message: str) -> None:
    with suppress(OSError):
        os.write(2, os.fsencode(f"{LAUNCHER}: {printable(message)}\n"))
