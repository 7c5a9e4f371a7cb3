"""Standing in for a program: handing it what this process was handed, and ending as it did.

kcache-cc and the watcher start for every compile, so this imports only modules that are built into Python.
"""

import posix
import sys

TYPE_CHECKING = False  # `typing` is slow to import, and type checkers go by the name
if TYPE_CHECKING:
    import signal
    from typing import NoReturn
else:
    import _signal as signal  # the same without the enums, whose import takes as long as a hit

__all__ = ["end", "inherited_environment", "signal"]


def inherited_environment() -> dict[bytes, bytes]:
    """In the C locale Python sets LC_CTYPE, which would change the quotes in a compiler's messages."""
    environment = dict(posix.environ)
    if environment.get(b"LC_CTYPE") not in (b"C.UTF-8", b"C.utf8", b"UTF-8"):
        return environment
    try:
        with open("/proc/self/environ", "rb") as file:
            entries = file.read().split(b"\0")
    except OSError:
        return environment
    del environment[b"LC_CTYPE"]
    for entry in entries:
        if entry.startswith(b"LC_CTYPE="):
            environment[b"LC_CTYPE"] = entry.removeprefix(b"LC_CTYPE=")
    return environment


def end(status: int) -> "NoReturn":
    """End with this status, or by the signal of a negative one, as the program did. Python's clean-up is skipped."""
    for stream in (sys.stdout, sys.stderr):
        if stream is not None:
            try:
                stream.flush()
            except OSError:
                continue
    if status < 0:
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
        posix.kill(posix.getpid(), -status)
        status = 128 - status  # the first process of a container cannot be killed from inside
    posix._exit(status)  # noqa: SLF001 (it is `os._exit`, which is public)
