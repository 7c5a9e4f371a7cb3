"""UnkeptBuild: the timing of a compile whose result kcache does not keep."""

import time
from collections.abc import Callable


class UnkeptBuild:
    """A compile that has begun and has been counted. To count its seconds too, call `end`, or use it in `with`."""

    def __init__(self, count_seconds: Callable[[float], None]) -> None:
        self._count_seconds = [count_seconds]
        self._started = time.monotonic()

    def end(self, started: float | None = None) -> None:
        """`started` is for a compile that began before it was counted. Ending twice does no harm."""
        while self._count_seconds:
            self._count_seconds.pop()(time.monotonic() - (started or self._started))

    def __enter__(self) -> "UnkeptBuild":
        return self

    def __exit__(self, *_exception: object) -> None:
        self.end()
