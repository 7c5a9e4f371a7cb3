"""Placing buffers in one allocation, so that those that are never in use together can share their room."""

from collections.abc import Hashable, Mapping
from typing import NamedTuple, TypeVar

_Name = TypeVar("_Name", bound=Hashable)


class Lifetime(NamedTuple):
    """A buffer's aligned size, and the first and last steps that use it."""

    size: int
    first: int
    last: int


def plan_offsets(buffers: Mapping[_Name, Lifetime]) -> dict[_Name, int]:
    """Return each buffer's offset. The largest go first, each in the lowest gap that is free while it lives."""
    offsets: dict[_Name, int] = {}
    for name, own in sorted(buffers.items(), key=lambda item: -item[1].size):
        rivals = [other for other in offsets if buffers[other].first <= own.last and own.first <= buffers[other].last]
        start = 0
        for rival in sorted(rivals, key=offsets.__getitem__):
            if start + own.size <= offsets[rival]:
                break
            start = max(start, offsets[rival] + buffers[rival].size)
        offsets[name] = start
    return offsets
