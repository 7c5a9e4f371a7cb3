"""Ending a command cleanly on Ctrl-C or SIGTERM, wherever Python happens to be when the signal arrives.

A lock or a draft that the command was just making or removing may stay until the next sweep. The library leaves signals
to its program.
"""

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
_PYTHONS_HANDLERS = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}


class Terminated(KeyboardInterrupt):
    """SIGTERM has arrived. Whatever cleans up after Ctrl-C cleans up after this too."""


class _Handler:
    """Raises KeyboardInterrupt or Terminated in the main thread, and remembers which."""

    def __init__(self) -> None:
        self.interrupt: type[KeyboardInterrupt] | None = None
        self._heeded_from = 0.0
        self._report_dropped = sys.unraisablehook
        # A signal that the caller ignores, or handles itself, is left to the caller.
        self._replaced = {
            number: handler
            for number, usual in _PYTHONS_HANDLERS.items()
            if (handler := signal.getsignal(number)) == usual
        }

    def install(self) -> None:
        sys.unraisablehook = self._on_dropped_error
        for number in self._replaced:
            signal.signal(number, self._on_signal)

    def finish(self) -> None:
        if self.interrupt is None:
            for number, handler in self._replaced.items():
                signal.signal(number, handler)
            sys.unraisablehook = self._report_dropped
            return
        # The interrupt's traceback still holds the objects that it left half made, so their finalizers run later.
        sys.unraisablehook = lambda _dropped: None
        self._heeded_from = time.monotonic() + _REPEAT_SECONDS
        signal.setitimer(signal.ITIMER_REAL, 0)
        # Python drops its handlers as it exits, and a repeated signal would then change the exit status.
        atexit.register(signal.signal, signal.SIGTERM, signal.SIG_IGN)

    def _on_signal(self, number: int, _frame: object) -> None:
        if number == signal.SIGINT or time.monotonic() >= self._heeded_from:
            self.interrupt = KeyboardInterrupt if number == signal.SIGINT else Terminated
            self._raise_interrupt()

    def _raise_interrupt(self, *_from_alarm: object) -> None:
        self._heeded_from = time.monotonic() + _REPEAT_SECONDS
        raise self.interrupt or KeyboardInterrupt

    def _on_dropped_error(self, dropped: "sys.UnraisableHookArgs") -> None:
        """Python drops what is raised in a finalizer or a callback, so an alarm raises an interrupt again.

        Any other error after a signal is not shown: it comes from an object that was left half made, such as a ZipFile.
        """
        if self.interrupt is None:
            self._report_dropped(dropped)
        elif isinstance(dropped.exc_value, KeyboardInterrupt):
            signal.signal(signal.SIGALRM, self._raise_interrupt)
            signal.setitimer(signal.ITIMER_REAL, _RETRY_SECONDS)


@contextmanager
def stopping_on_signals() -> Iterator[None]:
    """After Ctrl-C the block ends in KeyboardInterrupt, and after SIGTERM in Terminated.

    This is for a command that then exits, since a library must leave signals to its program.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    handler = _Handler()
    handler.install()
    try:
        yield
    except Exception:
        if handler.interrupt is None:  # or else the interrupt has caused it, or Python has wrapped the interrupt in it
            raise
    finally:
        handler.finish()
    if handler.interrupt is not None:
        raise handler.interrupt
