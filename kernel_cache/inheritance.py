"""Handing a program what this process was handed, without the changes that Python makes as it starts.

kcache-cc and the watcher start for every compile, so this imports only modules that are built into Python.
"""

import posix

TYPE_CHECKING = False  # `typing` is slow to import, and type checkers go by the name
if TYPE_CHECKING:
    import signal
else:
    import _signal as signal  # the same without the enums, whose import takes as long as a hit

__all__ = ["inherited_environment", "signal"]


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
