"""Running a program so that whoever started kcache cannot tell the two apart.

kcache stays as the program's parent, since it has the last line to write. So it must pass on a signal that was sent to
it alone, and must not pass on one that was sent to the whole job, as by a terminal, systemd or Slurm. Nothing in a
signal says which it is. A third process, the witness, tells: it gets just the signals that the whole job gets.
"""

import os
import select
import signal
import struct
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial

from kernel_cache.compiler.watch.seccomp import signal_when_parent_ends

_SIGNALS = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}
_STOPPING = (signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU)
# A scheduler signals a job's processes one after the other, and gets this long to reach the witness.
_SWEEP_SECONDS = 0.1
_ANSWER_SECONDS = 2.0
_REMEMBERED_SECONDS = 10.0

# The witness writes this for each signal: its number, its sender, and the time.
_NOTE = struct.Struct("iid")
_WITNESS = f"""import _signal as s, posix, _struct, time
while got := s.sigwaitinfo(s.valid_signals()):
    posix.write(1, _struct.pack("{_NOTE.format}", got.si_signo, got.si_pid, time.monotonic()))"""


class Program:
    """A program that is still to run. From now on signals wait for `run`, in this thread and in any that it starts."""

    def __init__(self, command: Sequence[str]) -> None:
        self._command = command
        self._callers_mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
        # While SIGCHLD is ignored, Linux throws the program's status away.
        self._callers_sigchld = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        self._asked_to_stop: int | None = None

    def run(self, variables: Mapping[bytes, bytes], *, needs_stdout: bool) -> int:
        """Return its status, or the negative number of the signal that ended it. Raise OSError if it cannot start."""
        with _started_witness(self._command) as witness:
            prepare = partial(self._prepare_child, os.getpid())
            # Descriptors stay open: a launcher may have passed some to the program.
            process = subprocess.Popen(self._command, env=variables, close_fds=False, preexec_fn=prepare)
            witness.forget()  # what the job was sent before the program existed is still to be passed on
            _let_go_of_descriptors(kept={1, 2} if needs_stdout else {2})
            while process.poll() is None:
                self._follow_if_stopped(process.pid)
                self._pass_on(signal.sigwaitinfo(_SIGNALS), process.pid, witness)
            return process.returncode

    def _prepare_child(self, parent: int) -> None:
        _end_with(parent)
        # A signal may be waiting already, and must not go to a handler of kcache's.
        for number in (signal.SIGINT, signal.SIGTERM):
            if callable(signal.getsignal(number)):
                signal.signal(number, signal.SIG_DFL)
        signal.signal(signal.SIGCHLD, self._callers_sigchld)
        signal.pthread_sigmask(signal.SIG_SETMASK, self._callers_mask)

    def _pass_on(self, got: signal.struct_siginfo, program: int, witness: "_Witness") -> None:
        if got.si_signo in _STOPPING:
            self._asked_to_stop = got.si_signo
        elif got.si_signo == signal.SIGCONT:
            self._asked_to_stop = None
        is_news_of_a_child = got.si_signo == signal.SIGCHLD and got.si_code > 0
        # What the program sends to its parent, or to its own group, is not meant to come back to it.
        if is_news_of_a_child or got.si_pid in (os.getpid(), program):
            return
        time.sleep(_SWEEP_SECONDS)
        if witness.has_had(got) and _has_had_what_the_job_had(program, got.si_signo):
            # `timeout` signals its child and then its group, which the program would have had as one signal.
            while signal.sigtimedwait([got.si_signo], 0):
                continue
        else:
            with suppress(PermissionError):  # it has changed its user, and would not have had it alone either
                os.kill(program, got.si_signo)

    def _follow_if_stopped(self, program: int) -> None:
        """A shell takes the terminal back only once its own child has stopped."""
        number = self._asked_to_stop
        if number is not None and _is_stopped(program) and signal.SIGCONT not in signal.sigpending():
            signal.raise_signal(number)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
            signal.pthread_sigmask(signal.SIG_BLOCK, [number])


class _Witness:
    """Knows which signals the witness has had. With no `process`, it has had none."""

    def __init__(self, process: "subprocess.Popen[bytes] | None") -> None:
        self._process = process
        self._had: dict[tuple[int, int], float] = {}  # when, by signal and sender

    def has_had(self, got: signal.struct_siginfo) -> bool:
        self._catch_up()
        when = self._had.pop((got.si_signo, got.si_pid), None)
        return when is not None and time.monotonic() - when < _REMEMBERED_SECONDS

    def forget(self) -> None:
        """Forget the signals that are waiting for kcache now."""
        if waiting := signal.sigpending() - {signal.SIGCHLD}:
            self._catch_up()
            self._had = {key: when for key, when in self._had.items() if key[0] not in waiting}

    def _catch_up(self) -> None:
        """Linux hands over the highest signal last, so the note of ours follows those of all that came before."""
        if self._process is None or (notes := self._process.stdout) is None:
            return
        self._process.send_signal(signal.SIGRTMAX)
        while select.select([notes], [], [], _ANSWER_SECONDS)[0] and (note := notes.read(_NOTE.size)):
            number, sender, when = _NOTE.unpack(note)
            if sender == os.getpid():
                return
            self._had[number, sender] = when


@contextmanager
def _started_witness(command: Sequence[str]) -> Iterator[_Witness]:
    process = None
    with suppress(OSError):  # the program must run all the same
        # It has the program's words in its command line, so that `pkill -f` takes it whenever it takes the program.
        process = subprocess.Popen(
            [sys.executable, "-ISc", _WITNESS, *command],
            bufsize=0,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            preexec_fn=partial(_end_with, os.getpid()),
        )
    try:
        yield _Witness(process)
    finally:
        if process is not None:
            process.kill()
            process.communicate()


def _end_with(parent: int) -> None:
    """In a new child: have Linux kill it if kcache is killed."""
    with suppress(OSError):  # a sandbox may forbid it
        signal_when_parent_ends(signal.SIGKILL)
    if os.getppid() != parent:
        signal.raise_signal(signal.SIGKILL)


def _has_had_what_the_job_had(program: int, number: int) -> bool:
    if number == signal.SIGCONT and _is_stopped(program):
        return False
    # A program that has made a group of its own would, alone, have been the leader of ours.
    return os.getpgid(program) == os.getpgrp()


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
