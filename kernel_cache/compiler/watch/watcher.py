"""The program that runs one command and watches it. `trace.py` starts it, and reads its report.

It is a process of its own, so that parallel compiles do not wait for one interpreter, and so that it can stay behind
for a server that the command has started: without a listener, that server could open no file.

Every compile waits for its start, so it imports as little as it can.
"""

import marshal
import os
import select
import time

from kernel_cache.compiler.watch import events
from kernel_cache.compiler.watch.decoder import EventDecoder
from kernel_cache.compiler.watch.seccomp import adopt_orphans, signal_when_parent_ends
from kernel_cache.compiler.watch.starter import Starter
from kernel_cache.inheritance import signal

TYPE_CHECKING = False  # `typing` is slow to import, and type checkers go by the name
if TYPE_CHECKING:
    from typing import NoReturn

_PASSED_ON = (signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGHUP)
_PARENT_ENDED = signal.SIGRTMAX
_WAIT_FOR_STRAGGLERS_SECONDS = 0.5


def main(folder: str, variables: str, *command: str) -> "NoReturn":
    """Run the command with this process's environment, and write the file `report` in the folder.

    The report has the values that programs were given for the `variables`, whose names are separated by commas.
    """
    try:
        _watch(folder, variables, command)
        os._exit(0)
    finally:
        # The caller then runs the command unwatched. A traceback would pass for the compiler's words, and Python's own
        # way of ending would wait for the thread that the filter holds.
        os._exit(1)


def _watch(folder: str, variables: str, command: tuple[str, ...]) -> None:
    try:
        decoder = EventDecoder(variables.split(",") if variables else [], folder)
        tree = _Tree(command, decoder)
    except OSError as error:
        _report(folder, {"refusal": error.strerror})
        return
    seconds = tree.serve_the_command()
    tree.serve_stragglers()
    if tree.has_processes:
        decoder.doubt("it leaves a process running")
    report = {"status": tree.status, "seconds": seconds, "is_disturbed": tree.is_disturbed()}
    tree.say_why_it_did_not_start()
    _report(folder, report | {"events": decoder.seen, "stamps": decoder.stamps})
    if tree.has_processes and os.fork() == 0:
        tree.serve_unrecorded()


class _Tree:
    """The command's process and its descendants. `status` is the command's, as `subprocess` gives it."""

    def __init__(self, command: tuple[str, ...], decoder: EventDecoder) -> None:
        self.status: int | None = None
        self.has_processes = True
        self._decoder = decoder
        self._was_told_to_stop = False
        self._program = command[0]
        self._pid = 0
        adopt_orphans()
        self._wakeups, self._wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._starter = Starter(command, decoder.handed_descriptors, self._wake)
        self._listener = self._starter.start()
        self._poll = select.poll()
        self._poll.register(self._listener.descriptor, select.POLLIN)
        self._poll.register(self._wakeups, select.POLLIN)
        while not self._pid and not self._starter.failure:
            if any(descriptor == self._listener.descriptor for descriptor, _ in self._poll.poll()):
                self._listener.answer(self._take_over)

    def serve_the_command(self) -> float:
        """Serve until the command has ended, and return about how many seconds it would have taken unwatched."""
        started, own_start = time.monotonic(), time.process_time()
        while self.status is None:
            self._serve(None)
        return max(time.monotonic() - started - (time.process_time() - own_start), 0.0)

    def serve_stragglers(self) -> None:
        deadline = time.monotonic() + _WAIT_FOR_STRAGGLERS_SECONDS
        while self.has_processes and (seconds := deadline - time.monotonic()) > 0:
            self._serve(seconds * 1000)

    def is_disturbed(self) -> bool:
        """Whether a call may have failed because it was watched."""
        # A lost call shows as a gap before the next one, so there must be one after the command's last.
        self._starter.make_last_call()
        while self._decoder.seen.pop((events.LOOK, os.fsencode(events.LAST_MARK)), None) is None:
            self._serve(None)
        if self._listener.has_lost_a_call and self._was_told_to_stop:
            self._decoder.doubt("a signal interrupted it")
            return False  # whoever sent the signal does not want it to run again
        return self._listener.has_lost_a_call

    def say_why_it_did_not_start(self) -> None:
        if self._starter.failure:
            os.write(2, os.fsencode(f"{self._program}: {os.strerror(self._starter.failure)}\n"))

    def serve_unrecorded(self) -> None:
        """Let the calls of the processes that are left go on, holding nothing that anybody could be waiting for."""
        os.setsid()
        os.chdir("/")
        signal.set_wakeup_fd(-1)
        self._poll.unregister(self._wakeups)
        os.closerange(0, self._listener.descriptor)
        os.closerange(self._listener.descriptor + 1, 1 << 16)
        while self._poll.poll()[0][1] & select.POLLIN:
            self._listener.answer(None)

    def _take_over(self, pid: int, call: str | None, arguments: tuple[int, ...]) -> None:
        """The command is held at its first call. So it has not run yet, and has taken over no handler of ours."""
        self._pid = pid
        try:
            self._decoder.check_sight(pid)
        except OSError:
            os.kill(pid, signal.SIGKILL)
            raise
        signal.set_wakeup_fd(self._wake, warn_on_full_buffer=False)
        for number in (signal.SIGCHLD, _PARENT_ENDED, *_PASSED_ON):
            signal.signal(number, self._on_signal)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD, _PARENT_ENDED])  # a mask is inherited
        signal_when_parent_ends(_PARENT_ENDED)
        self._decoder.note(pid, call, arguments)

    def _serve(self, milliseconds: float | None) -> None:
        """Wait for the next call, or for a process to end."""
        for descriptor, happened in self._poll.poll(milliseconds):
            if descriptor == self._wakeups:
                os.read(self._wakeups, 4096)
                self._reap()
            elif happened & select.POLLIN:
                self._listener.answer(self._decoder.note)

    def _reap(self) -> None:
        if self._starter.failure:
            self.status, self.has_processes = 127, False
            return
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self._pid:
                    self.status = os.waitstatus_to_exitcode(ended[1])
        except ChildProcessError:
            self.has_processes = False

    def _on_signal(self, number: int, _frame: object) -> None:
        if number == signal.SIGCHLD:
            return  # it has woken `_serve`, which is all that it is for
        self._was_told_to_stop = True
        if self.status is None:
            try:
                # Whatever killed our parent would have killed the command, had that been started directly.
                os.kill(self._pid, signal.SIGKILL if number == _PARENT_ENDED else number)
            except ProcessLookupError:
                return


def _report(folder: str, report: dict[str, object]) -> None:
    with open(f"{folder}/report", "wb") as file:
        file.write(marshal.dumps(report))
