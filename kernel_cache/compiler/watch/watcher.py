"""The program that runs one command and watches it. `trace.py` starts it, and reads its report.

It is a process of its own, so that parallel compiles do not wait for one interpreter, and so that it can stay behind
for a server that the command has started: without a listener, that server could open no file.
"""

import ctypes
import marshal
import os
import select
import signal
import socket
import time
import warnings  # noqa: F401 (os.execvpe imports it once watching has begun, so it would pass for an input)
from contextlib import suppress

from kernel_cache.compiler.watch.recorder import Recorder
from kernel_cache.compiler.watch.seccomp import Listener, Memory, adopt_orphans, install_filter

TYPE_CHECKING = False  # every compile would wait for `typing`, and type checkers go by the name
if TYPE_CHECKING:
    from typing import NoReturn

_PASSED_ON = (signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGHUP)
_WAIT_FOR_STRAGGLERS_SECONDS = 0.5


def main(folder: str) -> None:
    """Do what the file `request` in the folder asks, and write the file `report` there."""
    with open(f"{folder}/request", "rb") as file:
        request = marshal.load(file)
    try:
        tree = _Tree(request["command"], request["environment"])
    except OSError as error:
        _report(folder, {"refusal": error.strerror})
        return
    recorder = Recorder(request["variables"], folder)
    while tree.status is None:
        tree.serve(recorder, None)
    deadline = time.monotonic() + _WAIT_FOR_STRAGGLERS_SECONDS
    while tree.has_processes and (seconds := deadline - time.monotonic()) > 0:
        tree.serve(recorder, seconds)
    if tree.has_processes:
        recorder.doubt("it leaves a process running")
    _report(folder, {"status": tree.status, "events": recorder.seen, "stamps": recorder.stamps})
    if tree.has_processes and os.fork() == 0:
        tree.serve_unrecorded()


class _Tree:
    """The command's process and its descendants. `status` is the command's, as `subprocess` gives it."""

    def __init__(self, command: list[bytes], environment: dict[bytes, bytes]) -> None:
        self.status: int | None = None
        self.has_processes = True
        self._wakeups, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        adopt_orphans()
        ours, theirs = socket.socketpair()
        known = ctypes.c_uint64()  # at the same address in the child
        self._pid = os.fork()
        if self._pid == 0:
            ours.close()
            _become(command, environment, theirs)
        theirs.close()
        with ours:  # the child ends if this closes with no word
            refusal, descriptors, _, _ = socket.recv_fds(ours, 1000, 1)
            if not descriptors:
                raise OSError(0, refusal.decode() or "a sandbox ends the process that asks for it")
            Memory().word(self._pid, ctypes.addressof(known))
            if not os.path.exists("/proc/self") or os.readlink("/proc/self") != str(os.getpid()):
                raise OSError(0, "/proc does not show this process")
            self._listener = Listener(descriptors[0])
            self._poll = select.poll()
            self._poll.register(self._listener.descriptor, select.POLLIN)
            self._poll.register(self._wakeups, select.POLLIN)
            signal.set_wakeup_fd(wake)
            for number in (signal.SIGCHLD, *_PASSED_ON):
                signal.signal(number, self._on_signal)
            ours.send(b"go")

    def serve(self, recorder: Recorder, seconds: float | None) -> None:
        """Wait for the next call, or for a process to end."""
        for descriptor, happened in self._poll.poll(None if seconds is None else seconds * 1000):
            if descriptor == self._wakeups:
                os.read(self._wakeups, 4096)
                self._reap()
            elif happened & select.POLLIN:
                self._answer(recorder)

    def serve_unrecorded(self) -> "NoReturn":
        """Let the calls of the processes that are left go on, holding nothing that anybody could be waiting for."""
        os.setsid()
        os.chdir("/")
        signal.set_wakeup_fd(-1)
        self._poll.unregister(self._wakeups)
        os.closerange(0, self._listener.descriptor)
        os.closerange(self._listener.descriptor + 1, 1 << 16)
        while self._poll.poll()[0][1] & select.POLLIN:
            self._answer(None)
        os._exit(0)

    def _answer(self, recorder: Recorder | None) -> None:
        try:
            call_id, pid, call, arguments = self._listener.receive()
            if recorder is not None:
                recorder.note(pid, call, arguments)
            self._listener.let_go_on(call_id)
        except (FileNotFoundError, InterruptedError):
            return  # the caller was killed or interrupted meanwhile

    def _reap(self) -> None:
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self._pid:
                    self.status = os.waitstatus_to_exitcode(ended[1])
        except ChildProcessError:
            self.has_processes = False

    def _on_signal(self, number: int, _frame: object) -> None:
        if number in _PASSED_ON and self.status is None:
            with suppress(ProcessLookupError):
                os.kill(self._pid, number)


def _become(command: list[bytes], environment: dict[bytes, bytes], parent: socket.socket) -> "NoReturn":
    """In the child: hand the listener to the parent, and run the command once the parent is ready."""
    try:
        try:
            socket.send_fds(parent, [b"ready"], [listener := install_filter()])
            os.close(listener)
        except OSError as error:
            parent.send(str(error.strerror).encode())
        if parent.recv(2):
            for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and its children would too
                signal.signal(number, signal.SIG_DFL)
            os.execvpe(command[0], command, environment)
    except OSError as error:
        os.write(2, b"%s: %s\n" % (command[0], str(error.strerror).encode()))
    finally:
        os._exit(127)


def _report(folder: str, report: dict[str, object]) -> None:
    with open(f"{folder}/report", "wb") as file:
        marshal.dump(report, file)
