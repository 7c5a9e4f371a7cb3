"""A reservation for a runtime whose hook asks first and stores later.

If its compile fails in between, such a runtime says nothing. So a thread of ours closes the reservation when the
runtime's call is no longer on its caller's stack.
"""

import os
import sys
import threading
import time
import weakref
from contextlib import suppress
from types import FrameType

from kernel_cache.store.cache import KernelCache
from kernel_cache.store.key import KernelKey
from kernel_cache.store.reservation import Reservation

_LOOK_EVERY_SECONDS = 0.05

# By process, thread and key, and again by frame. A thread that asks for a key again, or a frame that asks again, has
# given up its last build. A nested build has its own key and its own frame.
_watched: "weakref.WeakValueDictionary[tuple[int, int, object], Reservation]" = weakref.WeakValueDictionary()
# A frame keeps the runtime's objects alive, so it must go with its reservation, and not when our thread next wakes.
_frames: "weakref.WeakKeyDictionary[Reservation, FrameType]" = weakref.WeakKeyDictionary()


def reserve_while(cache: KernelCache, key: KernelKey, frame: FrameType, one_call: bool, replace: bool) -> Reservation:
    """Reserve the key while `frame` runs; with `one_call`, while it is at its present instruction."""
    places = [(os.getpid(), threading.get_ident(), each) for each in (key, id(frame))]
    for earlier in filter(None, map(_watched.get, places)):
        earlier.close()
    reservation = cache.reserve(key, replace=replace)
    if reservation.is_held:
        _watched.update(dict.fromkeys(places, reservation))
        _frames[reservation] = frame
        arguments = (weakref.ref(reservation), threading.get_ident(), frame.f_lasti if one_call else None)
        with suppress(RuntimeError):  # with no thread, it lasts until this thread asks again
            threading.Thread(target=_watch, args=arguments, name="kcache-reservation", daemon=True).start()
    return reservation


def _watch(held: "weakref.ref[Reservation]", thread: int, instruction: int | None) -> None:
    while _is_building(held(), thread, instruction):
        time.sleep(_LOOK_EVERY_SECONDS)
    if ended := held():
        del _frames[ended]
        ended.close()


def _is_building(reservation: Reservation | None, thread: int, instruction: int | None) -> bool:
    if reservation is None or not reservation.is_held:
        return False
    frame, current = _frames[reservation], sys._current_frames().get(thread)  # noqa: SLF001 (documented)
    while current is not None and current is not frame:
        current = current.f_back
    return current is not None and instruction in (None, frame.f_lasti)
