"""What becomes of trouble in the cache: a counter and one warning, or in strict mode an error."""

import os
import sys
import time
from collections.abc import Hashable

from kernel_cache.errors import KernelCacheError, describe, printable
from kernel_cache.store.counters import Counters

TYPE_CHECKING = False
if TYPE_CHECKING:
    import logging

_LOG_LEVELS = ("debug", "info", "warning", "error")
_MAX_WARNINGS = 100
_OUTAGE_SECONDS = 60.0


def logger() -> "logging.Logger":
    """The package's logger. `logging` is imported only when there is something to say."""
    import logging

    log = logging.getLogger("kernel_cache")
    level = os.environ.get("KCACHE_LOG", "").strip().lower()
    if level not in ("", "0") and not log.handlers:
        log.setLevel((level if level in _LOG_LEVELS else "debug").upper())
        if not log.hasHandlers():
            log.addHandler(logging.StreamHandler())
    return log


def wants_debug() -> bool:
    return ("logging" in sys.modules or "KCACHE_LOG" in os.environ) and logger().isEnabledFor(10)


class Reporter:
    def __init__(self, directory: str, strict: bool, counters: Counters) -> None:
        self._directory = directory
        self._strict = strict
        self._counters = counters
        self._warned: set[Hashable] = set()
        self._outage_until = 0.0

    def trouble(self, error: Exception, outcome: str, subject: Hashable = None) -> None:
        """Report that the cache failed us, and with `outcome` what happens instead. Each `subject`, by
        default the message, is warned of once."""
        self._counters.add("errors")
        cause = describe(error, self._directory)
        if self._strict:
            if isinstance(error, KernelCacheError):
                raise error
            raise KernelCacheError(cause) from error
        if not isinstance(error, OSError):
            self.warn_once(subject or cause, f"{cause}; {outcome}")
        elif time.monotonic() < self._outage_until:
            logger().debug("kcache: %s; %s", cause, outcome)
        # A full disk fails every write of every entry, and one outage fails calls in several ways.
        elif self.warn_once(error.errno, f"{cause}; {outcome}"):
            self._outage_until = time.monotonic() + _OUTAGE_SECONDS

    def warn_once(self, subject: Hashable, message: str) -> bool:
        is_new = subject not in self._warned and len(self._warned) < _MAX_WARNINGS
        if is_new:
            self._warned.add(subject)
        (logger().warning if is_new else logger().debug)("kcache: %s", printable(message))
        return is_new
