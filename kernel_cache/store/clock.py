"""The time as the store sees it, and polling by it."""

from collections.abc import Iterator
from typing import Protocol


class Clock(Protocol):
    """Tells the time and sleeps. The `time` module is one, and a test passes one that runs ahead."""

    def time(self) -> float: ...
    def monotonic(self) -> float: ...
    def sleep(self, seconds: float, /) -> None: ...


def attempts(clock: Clock, timeout: float, pause: float = 0.001, longest_pause: float = 0.05) -> Iterator[float]:
    """Yield the seconds waited: 0 at once, and again after each of ever longer pauses, until `timeout` has passed."""
    started, waited = clock.monotonic(), 0.0
    yield waited
    while waited < timeout:
        clock.sleep(pause)
        pause = min(2 * pause, longest_pause)
        yield (waited := clock.monotonic() - started)
