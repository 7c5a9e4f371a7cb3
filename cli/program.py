"""Running a program so that whoever started kcache cannot tell the two apart.

kcache stays as the program's parent, since it has the last line to write. So it must pass on a signal that was sent to
it alone, and must not pass on one that was sent to the whole job. `witness.py` tells which is which.
"""

import errno
import os
import signal
import subprocess
import time
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from kernel_cache.compiler.watch.seccomp import adopt_orphans

from .witness import Signal, Witness, add_unless_repeated, end_with, started_witness

_SIGNALS = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}
_STOPPING = (signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU)
# A scheduler signals a job's processes one after the other, and gets this long to reach the witness.
_SWEEP_SECONDS = 0.1
_PAUSE_SECONDS = 0.001
# Workers and trackers end by themselves, a moment after their program.
_LINGER_SECONDS = 10.0


class Program:
    """A program that is still to run. From now on signals wait for `run`, in this thread and in any that it starts."""

    def __init__(self, command: Sequence[str]) -> None:
        self._command = command
        self._callers_mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
        # While SIGCHLD is ignored, Linux throws the program's status away.
        self._callers_sigchld = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        self._asked_to_stop: int | None = None
        self._undecided: deque[Signal] = deque()
        self._callers_children: set[int] = set()

    def keep_track_of_processes(self) -> None:
        """Call this before `run`, for `left_running`."""
        self._callers_children = set(_children())  # a script may have started some, and then become kcache
        with suppress(OSError):  # a sandbox may forbid it
            adopt_orphans()

    def run(self, variables: Mapping[bytes, bytes], *, needs_stdout: bool) -> int:
        """Return its status, or the negative number of the signal that ended it. Raise OSError if it cannot start."""
        with started_witness(self._command) as witness:
            process = self._start(variables)
            witness.forget()  # what the job was sent before the program existed is still to be passed on
            _let_go_of_descriptors(kept={1, 2} if needs_stdout else {2})
            while (status := _reap().get(process.pid)) is None:
                self._follow_if_stopped(process.pid)
                if self._undecided and time.monotonic() >= self._undecided[0].time + _SWEEP_SECONDS:
                    _pass_on(self._undecided.popleft(), process.pid, witness)
                else:
                    self._wait_for_a_signal(process.pid)
            process.returncode = status
            return status

    def left_running(self) -> list[str]:
        """Return the names of the job's processes that do not end soon after the program."""
        deadline = time.monotonic() + _LINGER_SECONDS
        while True:
            _reap()
            names = [name for child, name in _children().items() if child not in self._callers_children]
            if not names or time.monotonic() >= deadline:
                return names
            signal.sigtimedwait([signal.SIGCHLD], 1)

    def _start(self, variables: Mapping[bytes, bytes]) -> "subprocess.Popen[Any]":
        prepare = partial(self._prepare_child, os.getpid())
        # Descriptors stay open: a launcher may have passed some to the program.
        start = partial(subprocess.Popen, env=variables, close_fds=False, preexec_fn=prepare)
        try:
            return start(self._command)
        except OSError as error:
            if error.errno != errno.ENOEXEC:
                raise
        return start(["/bin/sh", "-c", 'exec "$@"', "sh", *self._command])  # a shell runs a script that has no `#!`

    def _prepare_child(self, parent: int) -> None:
        end_with(parent)
        # A signal may be waiting already, and must not go to a handler of kcache's.
        for number in (signal.SIGINT, signal.SIGTERM):
            if callable(signal.getsignal(number)):
                signal.signal(number, signal.SIG_DFL)
        signal.signal(signal.SIGCHLD, self._callers_sigchld)
        signal.pthread_sigmask(signal.SIG_SETMASK, self._callers_mask)

    def _wait_for_a_signal(self, program: int) -> None:
        # If a stop outlasts the time of a wait, Python makes up a signal. So a wait has either no time or no limit.
        got = signal.sigtimedwait(_SIGNALS, 0) if self._undecided else signal.sigwaitinfo(_SIGNALS)
        if got is None:
            time.sleep(_PAUSE_SECONDS)
            return
        if got.si_signo in _STOPPING:
            self._asked_to_stop = got.si_signo
        elif got.si_signo == signal.SIGCONT:
            self._asked_to_stop = None
            self._undecided = deque(each for each in self._undecided if each.number not in _STOPPING)  # as Linux does
        is_news_of_a_child = got.si_signo == signal.SIGCHLD and got.si_code > 0
        # What the program sends to its parent, or to its own group, is not meant to come back to it.
        if not is_news_of_a_child and got.si_pid not in (os.getpid(), program):
            add_unless_repeated(self._undecided, Signal(got.si_signo, got.si_pid, time.monotonic()))

    def _follow_if_stopped(self, program: int) -> None:
        """A shell takes the terminal back only once its own child has stopped."""
        number = self._asked_to_stop
        if number is not None and _is_stopped(program) and signal.SIGCONT not in signal.sigpending():
            signal.raise_signal(number)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
            signal.pthread_sigmask(signal.SIG_BLOCK, [number])


def _pass_on(sent: Signal, program: int, witness: Witness) -> None:
    with suppress(OSError):  # if it has changed its user, it would not have had the signal alone either
        if not witness.has_had(sent):
            os.kill(program, sent.number)
        elif (group := os.getpgid(program)) != os.getpgrp():
            # A program that has made a group of its own would, alone, have been the leader of ours.
            os.killpg(group, sent.number)
        elif sent.number == signal.SIGCONT and _is_stopped(program):
            os.kill(program, sent.number)  # the stop that was passed on has come after it


def _reap() -> dict[int, int]:
    """Return the status of each child that has ended. Under the gate, and in a container, orphans are children too."""
    statuses = {}
    with suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            statuses[ended[0]] = os.waitstatus_to_exitcode(ended[1])
    return statuses


def _children() -> dict[int, str]:
    """Return the name of each, by its id. Linux's own list may leave some out, and the gate would then pass."""
    children = {}
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            name, _, rest = path.read_text(errors="replace").partition("(")[2].rpartition(")")
            if rest.split()[1:2] == [str(os.getpid())]:
                children[int(path.parent.name)] = name
    return children


def _is_stopped(child: int) -> bool:
    change = os.waitid(os.P_PID, child, os.WSTOPPED | os.WEXITED | os.WNOHANG | os.WNOWAIT)
    return change is not None and change.si_code == os.CLD_STOPPED


def _let_go_of_descriptors(kept: set[int]) -> None:
    """Whoever is at the other end of a pipe must see it close when the program closes it."""
    with suppress(OSError), open(os.devnull, "r+b") as nothing:
        for descriptor in map(int, os.listdir("/proc/self/fd")):
            with suppress(OSError):  # the listing's own descriptor has gone
                if descriptor not in kept and os.get_inheritable(descriptor):
                    os.dup2(nothing.fileno(), descriptor)
