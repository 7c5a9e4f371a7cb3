"""What becomes of trouble in the cache: a counter and one warning, or in strict mode an error.

An I/O error is warned of once per kind, and at most one such warning is given a minute. The rest go to the debug log
and the `errors` counter.
"""

from collections.abc import Hashable

from kernel_cache.errors import KernelCacheError, describe, printable
from kernel_cache.log import logger
from kernel_cache.store.clock import Clock
from kernel_cache.store.counters import Counters

_MAX_WARNINGS = 100
_OUTAGE_SECONDS = 60.0


class Trouble:
    """Reports what goes wrong in one cache, and remembers what it has warned of."""

    def __init__(self, directory: str, strict: bool, counters: Counters, clock: Clock) -> None:
        self._directory = directory
        self._strict = strict
        self._counters = counters
        self._clock = clock
        self._warned: set[Hashable] = set()
        self._outage_until = 0.0

    def report(self, error: Exception, outcome: str, subject: Hashable = None, counter: str | None = None) -> None:
        """Report that the cache failed us. `outcome` says what happens instead, and `counter` counts it.

        Each `subject`, which is by default the message, is warned of once.
        """
        self._counters.add("errors")
        if counter is not None:
            self._counters.add(counter)
        cause = describe(error, self._directory)
        if self._strict:
            if isinstance(error, KernelCacheError):
                raise error
            raise KernelCacheError(cause) from error
        if not isinstance(error, OSError):
            self.warn_once(subject or cause, f"{cause}; {outcome}")
        elif self._clock.monotonic() < self._outage_until:
            logger().debug("kcache: %s; %s", cause, outcome)
        # A full disk fails every write of every entry, and one outage fails calls in several ways.
        elif self.warn_once(error.errno, f"{cause}; {outcome}"):
            self._outage_until = self._clock.monotonic() + _OUTAGE_SECONDS

    def warn_once(self, subject: Hashable, message: str) -> bool:
        is_new = subject not in self._warned and len(self._warned) < _MAX_WARNINGS
        if is_new:
            self._warned.add(subject)
        (logger().warning if is_new else logger().debug)("kcache: %s", printable(message))
        return is_new
