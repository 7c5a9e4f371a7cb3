"""The `kcache-cc` command. It imports the cache only for a build, so that a question costs little more than Python."""

import os
import signal
import sys
from contextlib import suppress
from typing import NoReturn

from kernel_cache.cc.arguments import Arguments
from kernel_cache.compiler.host import LAUNCHER, find_program, is_launcher
from kernel_cache.compiler.scratch import INSIDE_VARIABLE
from kernel_cache.errors import KernelCacheError, explain_os_error, printable
from kernel_cache.stop_signals import Terminated, stopping_on_signals

RUNTIME_OPTION = "--runtime="
_USAGE = """Usage: kcache-cc COMPILER [ARGUMENT]...

  Run a compiler, or restore what the same command wrote before. A link to kcache-cc that is
  named like a compiler runs the next program of that name on PATH.

  It takes kcache's settings from the KCACHE_ variables. To see why a command would miss, run:
    kcache explain -- COMPILER [ARGUMENT]...

  Examples:
    cmake -DCMAKE_CXX_COMPILER_LAUNCHER=kcache-cc -DCMAKE_CUDA_COMPILER_LAUNCHER=kcache-cc .
    make CC="kcache-cc gcc"
"""


def main(command_line: list[str]) -> NoReturn:
    import site

    site.main()
    _undo_pythons_changes()
    own_name, *words = command_line
    if is_launcher(own_name) and os.path.basename(own_name) != LAUNCHER:
        words.insert(0, os.path.basename(own_name))
    runtime = words.pop(0).removeprefix(RUNTIME_OPTION) if words and words[0].startswith(RUNTIME_OPTION) else LAUNCHER
    if not words or words[0].startswith("-"):
        is_asked = words[:1] in (["-h"], ["--help"])
        (sys.stdout if is_asked else sys.stderr).write(_USAGE)
        sys.exit(0 if is_asked else 2)
    compiler, *given = words
    path = find_program(compiler)
    if path is None:
        _fail(f"there is no compiler {compiler!r}" + ("" if "/" in compiler else " on PATH"), 127)
    try:
        with stopping_on_signals():
            status = None if INSIDE_VARIABLE in os.environ else _build(path, Arguments(given), runtime)
    except KeyboardInterrupt as interrupt:
        status = -signal.SIGTERM if isinstance(interrupt, Terminated) else -signal.SIGINT
    except KernelCacheError as error:
        _fail(str(error), 1)
    if status is None:
        _become(path, given)
    if status < 0:  # end as the compiler did, since Make tells a signal from a failure
        with suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    sys.exit(status)


def _build(compiler: str, arguments: Arguments, runtime: str) -> int | None:
    if arguments.why_not_a_build():
        return None
    from kernel_cache.cc.cached import run_cached  # noqa: PLC0415
    from kernel_cache.store.cache import KernelCache  # noqa: PLC0415

    with KernelCache() as cache:
        is_off = cache.tiers.settings.disable and cache.tiers.may_compile(runtime)
        return None if is_off else run_cached(compiler, arguments, cache, runtime)


def _become(compiler: str, arguments: list[str]) -> NoReturn:
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execv(compiler, [compiler, *arguments])
    except OSError as error:
        _fail(explain_os_error(error, compiler), 126)


def _undo_pythons_changes() -> None:
    """In the C locale Python sets LC_CTYPE, which would change the quotes in a compiler's messages."""
    with suppress(OSError), open("/proc/self/environ", "rb") as file:
        given = dict(entry.partition(b"=")[::2] for entry in file.read().split(b"\0"))
        os.environb.pop(b"LC_CTYPE", None)
        os.environb.update({name: value for name, value in given.items() if name == b"LC_CTYPE"})


def _fail(message: str, status: int) -> NoReturn:
    sys.stderr.write(f"{LAUNCHER}: {printable(message)}\n")
    sys.exit(status)


if __name__ == "__main__":
    main(sys.argv)
