"""Turning SIGTERM into an exception, so that a command cleans up as it does after Ctrl-C."""

import atexit
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

# `timeout` sends its signal twice, and the second must not break into the clean-up.
_REPEAT_SECONDS = 2.0
_RETRY_SECONDS = 0.05


class Terminated(KeyboardInterrupt):
    """SIGTERM has arrived. Whatever cleans up after Ctrl-C cleans up after this too."""


class _SigtermHandler:
    """Raises Terminated in the main thread, wherever that happens to be."""

    def __init__(self) -> None:
        self.has_arrived = False
        self._heeded_from = 0.0
        self._report_dropped = sys.unraisablehook

    def install(self) -> None:
        signal.signal(signal.SIGTERM, self._interrupt)
        sys.unraisablehook = self._retry_if_dropped

    def finish(self) -> None:
        sys.unraisablehook = self._report_dropped
        if not self.has_arrived:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            return
        self._heeded_from = time.monotonic() + _REPEAT_SECONDS
        signal.setitimer(signal.ITIMER_REAL, 0)
        # Python drops its handlers as it exits, and a repeated signal would then change the exit status.
        atexit.register(signal.signal, signal.SIGTERM, signal.SIG_IGN)

    def _interrupt(self, _number: int, _frame: object) -> None:
        self.has_arrived = True
        if time.monotonic() >= self._heeded_from:
            self._heeded_from = time.monotonic() + _REPEAT_SECONDS
            raise Terminated

    def _retry_if_dropped(self, dropped: "sys.UnraisableHookArgs") -> None:
        """Python drops what is raised in a finalizer or a callback, so an alarm raises it again a moment later."""
        if not isinstance(dropped.exc_value, Terminated):
            self._report_dropped(dropped)
            return
        signal.signal(signal.SIGALRM, self._interrupt_again)
        signal.setitimer(signal.ITIMER_REAL, _RETRY_SECONDS)

    def _interrupt_again(self, number: int, frame: object) -> None:
        self._heeded_from = 0.0
        self._interrupt(number, frame)


@contextmanager
def sigterm_as_interrupt() -> Iterator[None]:
    """Raise Terminated on SIGTERM. This is for a command, since a library must leave signals to its program."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    handler = _SigtermHandler()
    handler.install()
    try:
        yield
    except Exception:
        if not handler.has_arrived:  # or else it may be Terminated, which Python has wrapped in another error
            raise
    finally:
        handler.finish()
    if handler.has_arrived:
        raise Terminated
