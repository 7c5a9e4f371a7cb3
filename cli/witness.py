"""Telling a signal that was sent to kcache alone from one that was sent to the whole job.

Nothing in a signal says which it is. So kcache keeps an idle process beside the program, the witness, which gets just
the signals that the whole job gets: from a terminal, through the process group, or as systemd and Slurm send them.
"""

import os
import select
import signal
import struct
import subprocess
import sys
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import NamedTuple

from kernel_cache.compiler.watch.seccomp import signal_when_parent_ends

# `timeout` signals its child and then its group, which a program that is alone gets as one signal.
_SAME_MOMENT_SECONDS = 0.01
_ANSWER_SECONDS = 2.0
_REMEMBERED_SECONDS = 10.0

# The witness writes this for each signal: its number, its sender, and the time.
_NOTE = struct.Struct("iid")
_WITNESS = f"""import _signal as s, posix, _struct, time
while got := s.sigwaitinfo(s.valid_signals()):
    posix.write(1, _struct.pack("{_NOTE.format}", got.si_signo, got.si_pid, time.monotonic()))"""


class Signal(NamedTuple):
    """A signal that has arrived, the process that sent it, and when."""

    number: int
    sender: int
    time: float

    def repeats(self, earlier: "Signal") -> bool:
        is_soon = self.time - earlier.time < _SAME_MOMENT_SECONDS
        return is_soon and self.number == earlier.number and self.sender == earlier.sender


class Witness:
    """Knows which signals the witness has had. With no `process`, it has had none."""

    def __init__(self, process: "subprocess.Popen[bytes] | None") -> None:
        self._process = process
        self._had: defaultdict[tuple[int, int], deque[Signal]] = defaultdict(deque)  # by number and sender

    def has_had(self, sent: Signal) -> bool:
        """Each signal of the witness answers for only one of kcache's."""
        self._catch_up()
        alike = self._had.pop((sent.number, sent.sender), deque())
        recent = [each for each in alike if sent.time - each.time < _REMEMBERED_SECONDS]
        if recent[1:]:
            self._had[sent.number, sent.sender] = deque(recent[1:])
        return bool(recent)

    def forget(self) -> None:
        """Forget the signals that are waiting for kcache now."""
        if waiting := signal.sigpending() - {signal.SIGCHLD}:
            self._catch_up()
            for number, sender in list(self._had):
                if number in waiting:
                    del self._had[number, sender]

    def _catch_up(self) -> None:
        """Linux hands over the highest signal last, so the note of ours follows those of all that came before."""
        if self._process is None or (notes := self._process.stdout) is None:
            return
        self._process.send_signal(signal.SIGRTMAX)
        while select.select([notes], [], [], _ANSWER_SECONDS)[0] and (note := notes.read(_NOTE.size)):
            had = Signal(*_NOTE.unpack(note))
            if had.sender == os.getpid():
                return
            add_unless_repeated(self._had[had.number, had.sender], had)


@contextmanager
def started_witness(command: Sequence[str]) -> Iterator[Witness]:
    process = None
    with suppress(OSError):  # the program must run all the same
        # It has the program's words in its command line, so that `pkill -f` takes it whenever it takes the program.
        process = subprocess.Popen(
            [sys.executable, "-ISc", _WITNESS, *command],
            bufsize=0,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            preexec_fn=partial(end_with, os.getpid()),
        )
    try:
        yield Witness(process)
    finally:
        if process is not None:
            process.kill()
            process.communicate()


def end_with(parent: int) -> None:
    """In a new child: have Linux kill it if kcache is killed."""
    with suppress(OSError):  # a sandbox may forbid it
        signal_when_parent_ends(signal.SIGKILL)
    if os.getppid() != parent:
        signal.raise_signal(signal.SIGKILL)


def add_unless_repeated(signals: deque[Signal], new: Signal) -> None:
    # Linux itself merges all but the real-time signals.
    if not signals or new.number >= signal.SIGRTMIN or not new.repeats(signals[-1]):
        signals.append(new)
