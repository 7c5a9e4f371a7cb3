"""`get_or_build` in two calls, for a runtime whose hook asks first and stores later.

If its compile fails in between, such a runtime says nothing. So a thread of ours holds the turn to build, and
gives it up when the runtime's call is no longer on its caller's stack.
"""

import atexit
import os
import sys
import threading
import time
from contextlib import suppress
from types import FrameType

from kernel_cache.pack.pack import KernelPack
from kernel_cache.store.cache import KernelCache
from kernel_cache.store.key import KernelKey

_LOOK_EVERY_SECONDS = 0.05

# By process and thread. One each, so that two processes never wait for each other.
_claims: dict[tuple[int, int], "Claim"] = {}


class Claim:
    """After a miss: `pack` is what another process or host has made meanwhile, or None if it is ours to build.

    The build lasts while `frame` runs; with `is_one_call`, while that is still at its present instruction.
    """

    def __init__(self, cache: KernelCache, key: KernelKey, frame: FrameType, *, is_one_call: bool = False) -> None:
        self.key = key
        self.pack: KernelPack | None = None
        self._cache = cache
        self._owner = (os.getpid(), threading.get_ident())
        self._error: Exception | None = None
        self._answered, self._over = threading.Event(), threading.Event()
        watched = (frame, frame.f_lasti if is_one_call else None)
        self._holder = threading.Thread(target=self._hold, args=watched, name="kcache-claim", daemon=True)
        if earlier := _claims.get(self._owner):
            earlier.release()
        _claims[self._owner] = self
        try:
            self._holder.start()
        except RuntimeError:  # no thread can be had, so the build goes without a turn
            self._over.set()
            self._hold(*watched)
        try:
            self._answered.wait()
        except BaseException:
            self._over.set()
            raise
        if self._error is not None or self.pack is not None:
            self.release()
        if self._error is not None:
            raise self._error
        self._started = time.monotonic()

    def store(self, pack: KernelPack) -> None:
        try:
            self._cache._arrivals.store_built(self.key, pack, time.monotonic() - self._started)
        finally:
            self.release()
        self._cache._arrivals.settle(self.key.name)

    def abandon(self) -> None:
        """Give the turn up without waiting for that, as a finalizer must."""
        self._over.set()

    def release(self) -> None:
        self.abandon()
        if self._answered.is_set() and self._holder.is_alive():
            self._holder.join()

    def _hold(self, frame: FrameType, instruction: int | None) -> None:
        try:
            with self._cache._arrivals.turn(self.key) as pack:
                if pack is None:
                    self._cache._arrivals.require_compiling(self.key.name)
                    self._answered.set()
                    while not self._over.wait(_LOOK_EVERY_SECONDS) and self._is_running(frame, instruction):
                        pass
                self.pack = pack
        except Exception as error:
            self._error = error
        finally:
            self._answered.set()
            if _claims.get(self._owner) is self:
                _claims.pop(self._owner, None)

    def _is_running(self, frame: FrameType, instruction: int | None) -> bool:
        current = sys._current_frames().get(self._owner[1])
        while current is not None and current is not frame:
            current = current.f_back
        return current is not None and instruction in (None, frame.f_lasti)


@atexit.register
def _release_all() -> None:
    """A lock ends with its process, but a lease would have to run out."""
    for (pid, _), claim in list(_claims.items()):
        with suppress(RuntimeError):
            if pid == os.getpid():
                claim.release()
