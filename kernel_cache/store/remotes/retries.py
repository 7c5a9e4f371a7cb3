"""Asking again when a service says that it is busy."""

import os
import time
from collections.abc import Callable
from typing import TypeVar

from kernel_cache.errors import RemoteError

_Value = TypeVar("_Value")
BUSY_STATUSES = (408, 429, 500, 502, 503, 504)
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.1, 2.0
# The tries end before the caller's own wait does, so that the user is told the service's words and not "no answer".
_SHARE_OF_TIMEOUT = 0.8


class BusyError(RemoteError):
    """The service asks to be tried again. `retry_after` is its header of that name, if it sent one."""

    def __init__(self, message: str, retry_after: str = "") -> None:
        super().__init__(message)
        self.seconds = int(retry_after) if retry_after.isdecimal() and len(retry_after) < 10 else 0


def retrying(action: Callable[[], _Value], timeout: float) -> _Value:
    """Call `action` until it raises no BusyError, or the next pause would last too long for `timeout`."""
    deadline = None
    pause = _FIRST_PAUSE_SECONDS
    while True:
        try:
            return action()
        except BusyError as busy:
            deadline = deadline or time.monotonic() + _SHARE_OF_TIMEOUT * timeout
            # A fleet that was refused together must not return together. `random` is the job's, and may be seeded.
            seconds = max(busy.seconds, pause * (0.5 + os.urandom(1)[0] / 512))
            if time.monotonic() + seconds > deadline:
                raise
        time.sleep(seconds)
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
