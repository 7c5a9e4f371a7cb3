"""Waiting for whoever is building an entry. A lock in the directory and a lease on the remote share this loop.

A holder that finishes late gets the stored entry, and does not rewrite it. After two holders in turn have stored
nothing, the remaining waiters stop queueing and build side by side.
"""

from collections.abc import Callable
from typing import Protocol

from kernel_cache.errors import KernelCacheError
from kernel_cache.interrupts import stop_if_cancelled
from kernel_cache.store.clock import Clock, attempts
from kernel_cache.store.outcomes import Hit, Miss
from kernel_cache.store.trouble import Trouble

_NAME_HOLDER_AFTER_SECONDS = 10.0
_MOST_HOLDERS_AWAITED = 2


class Mutex(Protocol):
    """The right to build one entry. It only saves work, so nothing is wrong if two hold it."""

    name: str
    kind: str  # "lock" or "lease", for messages
    pauses: tuple[float, float]  # the first and the longest pause between two tries, in seconds
    look_every: float  # the seconds between two looks for the entry
    successes_seen: int  # how many of the holders that `holder` has named are known to have left the entry

    def try_acquire(self) -> bool:
        """Return whether to go ahead: the mutex is ours, or mutexes do not work here. This does not wait."""

    def holder(self) -> tuple[str, str] | None:
        """Return who holds it, and a text that differs for each turn, even of one process. None if that is unknown."""

    def release(self) -> None:
        """Let go of it, if it is ours. Any thread may call this."""


def wait_for(
    mutex: Mutex, look: Callable[[], Hit | Miss], timeout: float, clock: Clock, trouble: Trouble
) -> Hit | Miss:
    """Wait until the mutex is ours, the entry appears or waiting is no use. Return what `look` finds then."""
    holders: set[tuple[str, str]] = set()
    next_look, who = mutex.look_every, "an unknown process"
    for waited in attempts(clock, timeout, *mutex.pauses):
        stop_if_cancelled()
        if waited > next_look:
            next_look = waited + mutex.look_every
            if isinstance(found := look(), Hit):
                return found
        if mutex.try_acquire():
            break
        if holder := mutex.holder():
            holders.add(holder)
            who = holder[0]
        # If two holders in turn have left no entry, it cannot be stored, and a queue only adds up their times.
        if len(holders) - mutex.successes_seen > _MOST_HOLDERS_AWAITED:
            break
        if _NAME_HOLDER_AFTER_SECONDS <= waited < timeout:
            message = f"{mutex.name}: waiting up to {timeout:g} s for {who}, which is building or fetching it"
            trouble.warn_once(("waiting", mutex.name), message)
    else:
        late = f"{mutex.name}: {who} still holds its {mutex.kind} after {timeout:g} s (KCACHE_LOCK_TIMEOUT)"
        trouble.report(KernelCacheError(late), "building it here", counter="lock_timeouts")
    return look()
