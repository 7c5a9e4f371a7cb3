"""The watcher's thread that takes on the filter and starts the command. A filter binds no other thread of a process.

The main thread answers this one's calls too, and needs Python's lock for that. So every call that the filter holds must
be made without that lock. `os.fork` and `os.posix_spawn` keep it, which is why the C library is called directly.
"""

import _thread
import ctypes
import os

from kernel_cache.compiler.watch import events
from kernel_cache.compiler.watch.seccomp import Filter, Listener
from kernel_cache.inheritance import inherited_environment, signal

_STACK_BYTES = 1 << 20
_LOOK_SECONDS = 0.05


class Starter:
    """If the command cannot be started, this sets `failure` to the number of the error, and writes to `wake`."""

    def __init__(self, command: tuple[str, ...], handed_descriptors: list[int], wake: int) -> None:
        self.failure = 0
        self._wake = wake
        self._arguments = _c_strings([os.fsencode(word) for word in command])
        self._environment = _c_strings([b"=".join(variable) for variable in inherited_environment().items()])
        self._spawn = ctypes.CDLL(None).posix_spawnp
        self._filter = Filter(handed_descriptors)
        self._outcome: Listener | OSError = OSError(0, "a sandbox ends the thread that asks for it")
        self._has_filter, self._last_call_due = _thread.allocate_lock(), _thread.allocate_lock()
        self._has_filter.acquire()
        self._last_call_due.acquire()

    def start(self) -> Listener:
        """Return the listener, whose first call is the command's own start. An OSError says why there is none."""
        # Python ignores these, and so would the command. One that is handled gets its default action there.
        for number in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, lambda *_: None)
        _thread.stack_size(_STACK_BYTES)  # or it would ask for as much as `ulimit -s` allows
        _thread.start_new_thread(self._run, ())
        while not self._has_filter.acquire(timeout=_LOOK_SECONDS) and len(os.listdir("/proc/self/task")) > 1:
            pass
        if isinstance(self._outcome, OSError):
            raise self._outcome
        return self._outcome

    def make_last_call(self) -> None:
        self._last_call_due.release()

    def _run(self) -> None:
        try:
            self._outcome = self._filter.install()
        except OSError as error:
            self._outcome = error
            return
        finally:
            self._has_filter.release()
        pid = ctypes.byref(ctypes.c_int())
        failure = self._spawn(pid, self._arguments[0], None, None, self._arguments, self._environment)
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # so that none interrupts the last call
        if failure:
            self.failure = failure
            os.write(self._wake, b"\0")
        self._last_call_due.acquire()
        os.access(events.LAST_MARK, os.F_OK)
        self._last_call_due.acquire()  # for good, since the end of a thread loads a library


def _c_strings(texts: list[bytes]) -> "ctypes.Array[ctypes.c_char_p]":
    return (ctypes.c_char_p * (len(texts) + 1))(*texts, None)
