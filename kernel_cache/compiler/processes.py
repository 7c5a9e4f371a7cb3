"""Running a compiler so that an interruption ends it, together with all that it has started."""

import os
import signal
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from kernel_cache.interrupts import stop_if_cancelled
from kernel_cache.store.clock import attempts

_CHECK_EVERY_SECONDS = 0.1
_SECONDS_TO_LEAVE = 1.0


def run_to_the_end(command: Sequence[str], folder: str, environment: Mapping[str, str]) -> tuple[int, bytes, bytes]:
    """Return a program's status, stdout and stderr."""
    stop_if_cancelled()
    if signal.getsignal(signal.SIGCHLD) != signal.SIG_IGN:
        return _run(command, folder, environment, subprocess.DEVNULL)
    # Linux throws away the status of a child whose parent ignores SIGCHLD, so a shell in between reports it.
    reading, writing = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    with open(reading, "rb", buffering=0) as reported, open(writing, "wb"):
        reporting = ["/bin/sh", "-c", '"$@" </dev/null; echo $? >&0', "sh", *command]
        _, stdout, stderr = _run(reporting, folder, environment, writing)
        return int(reported.read(8) or -signal.SIGKILL), stdout, stderr


def _run(command: Sequence[str], folder: str, environment: Mapping[str, str], stdin: int) -> tuple[int, bytes, bytes]:
    pipe = subprocess.PIPE
    with subprocess.Popen(command, cwd=folder, env=environment, stdin=stdin, stdout=pipe, stderr=pipe) as process:
        try:
            while True:
                with suppress(subprocess.TimeoutExpired):
                    stdout, stderr = process.communicate(timeout=_CHECK_EVERY_SECONDS)
                    return process.returncode, stdout, stderr
                stop_if_cancelled()
        except BaseException:
            end_tree(process)
            raise


def end_tree(process: "subprocess.Popen[bytes]") -> None:
    """Send SIGTERM to a child and its descendants, and SIGKILL to those that stay.

    A driver such as gcc does not pass a signal on. They have no process group of their own that could be signalled,
    since Ctrl-C and Ctrl-Z from a terminal must reach them.
    """
    if process.poll() is not None:
        return
    members = list(_stopped_tree(process.pid))
    for number in (signal.SIGTERM, signal.SIGCONT):
        _send(members, number)
    for _ in attempts(time, _SECONDS_TO_LEAVE):
        if not (members := list(filter(_is_running, members))):
            return
    _send([each for member in members for each in _stopped_tree(member)], signal.SIGKILL)


def _stopped_tree(pid: int) -> Iterator[int]:
    """Each process is stopped before its children are read, so that it starts no more."""
    _send([pid], signal.SIGSTOP)
    yield pid
    threads = []
    with suppress(OSError):
        threads = os.listdir(f"/proc/{pid}/task")
    for thread in threads:
        with suppress(OSError), open(f"/proc/{pid}/task/{thread}/children") as children:
            for child in children.read().split():
                yield from _stopped_tree(int(child))


def _send(pids: Sequence[int], number: int) -> None:
    for pid in pids:
        with suppress(OSError):
            os.kill(pid, number)


def _is_running(pid: int) -> bool:
    with suppress(OSError), open(f"/proc/{pid}/stat", "rb") as status:
        return not status.read().rpartition(b") ")[2].startswith(b"Z")
    return False
