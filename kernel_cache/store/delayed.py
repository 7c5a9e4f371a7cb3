"""Doing a write a little while after a hit has made it due, so that a process that never ends still does it."""

import os
import threading
import time
import weakref
from collections.abc import Callable

_LOOK_SECONDS = 0.1

_all: "weakref.WeakSet[Delayed]" = weakref.WeakSet()


class Delayed:
    """Calls an action once, a while after `schedule`. Its thread ends a moment after nothing is due any more.

    That moment lets a run of inserts, each of which schedules and cancels, share one thread.
    """

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self.due: tuple[float, Callable[[], object]] | None = None
        self._has_thread = threading.Lock()
        _all.add(self)

    def schedule(self, action: Callable[[], object]) -> None:
        """Whoever does the action's work sooner calls `cancel`."""
        if self.due is None:
            self.due = (time.monotonic() + self._seconds, action)
            if self._has_thread.acquire(blocking=False):
                try:
                    threading.Thread(target=self._wait, name="kcache-publish", daemon=True).start()
                except RuntimeError:  # with no thread to be had, the work is done at exit
                    self._has_thread.release()

    def cancel(self) -> None:
        self.due = None

    def forget(self) -> None:
        self.due, self._has_thread = None, threading.Lock()

    def _wait(self) -> None:
        while True:
            time.sleep(_LOOK_SECONDS)
            self._act_if_due()
            if self.due is None:
                self._has_thread.release()
                # Somebody may have scheduled just before that, and left the action to this thread.
                if self.due is None or not self._has_thread.acquire(blocking=False):
                    return

    def _act_if_due(self) -> None:
        if (due := self.due) is not None and time.monotonic() >= due[0]:
            self.cancel()
            due[1]()


def _forget_the_parents_timers() -> None:
    for delayed in list(_all):
        delayed.forget()


os.register_at_fork(after_in_child=_forget_the_parents_timers)
