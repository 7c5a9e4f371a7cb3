"""A reservation for a runtime whose hook asks first and stores later.

If its compile fails in between, such a runtime says nothing. So the reservation ends with the scope of the call. Where
no patch wraps that call, a thread of ours watches its frame.
"""

import os
import sys
import threading
import time
import weakref
from contextlib import suppress
from types import FrameType
from typing import Any

from kernel_cache.integrations.kit.scope import Scope
from kernel_cache.store.cache import KernelCache
from kernel_cache.store.key import KernelKey
from kernel_cache.store.reservation import Reservation

_LOOK_EVERY_SECONDS = 0.05

# By process, thread and key, and again by frame. A thread that asks for a key again, or a frame that asks again, has
# given up its last build. A nested build has its own key and its own frame.
_watched: "weakref.WeakValueDictionary[tuple[int, int, object], Reservation]" = weakref.WeakValueDictionary()
# A frame keeps the runtime's objects alive, so it must go with its reservation, and not when our thread next wakes.
_frames: "weakref.WeakKeyDictionary[Reservation, FrameType]" = weakref.WeakKeyDictionary()


def reserve_while(
    cache: KernelCache, key: KernelKey, building_in: FrameType | Scope[Any], one_call: bool, replace: bool
) -> Reservation:
    """Reserve the key while the scope or the frame lasts; with `one_call`, while the frame is at its instruction."""
    askers = [key] if isinstance(building_in, Scope) else [key, id(building_in)]
    slots = [(os.getpid(), threading.get_ident(), each) for each in askers]
    for earlier in filter(None, map(_watched.get, slots)):
        earlier.close()
    reservation = cache.reserve(key, replace=replace)
    if not reservation.is_held:
        return reservation
    _watched.update(dict.fromkeys(slots, reservation))
    if isinstance(building_in, Scope):
        building_in.at_end(reservation.close)
        return reservation
    _frames[reservation] = building_in
    arguments = (weakref.ref(reservation), threading.get_ident(), building_in.f_lasti if one_call else None)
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
