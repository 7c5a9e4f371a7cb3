"""Reservation: what a caller holds while it builds."""

import weakref
from typing import Protocol

from kernel_cache.closing import Closing
from kernel_cache.errors import ArgumentError
from kernel_cache.pack.pack import KernelPack


class Claim(Protocol):
    """The right to build one entry, as `tiers.py` grants it."""

    @property
    def is_held(self) -> bool: ...
    def store(self, pack: KernelPack, donor: KernelPack | None = None) -> KernelPack: ...
    def count_build(self) -> int: ...
    def end(self, reason: str | None = None) -> None: ...


class Reservation(Closing):
    """Either a cached kernel, in `pack`, or the right to build it, while everybody else who wants it waits.

    End it with `store`, `skip` or `close`, from any thread; leaving a `with` block closes it. So does dropping it.
    """

    def __init__(self, pack: KernelPack | None, claim: Claim | None = None) -> None:
        self._pack, self._claim = pack, claim
        if claim is not None:
            weakref.finalize(self, claim.end)  # also at exit, or the lease would have to run out

    @property
    def pack(self) -> KernelPack | None:
        """The verified pack, or None if it is the caller's to build."""
        return self._pack

    @property
    def is_held(self) -> bool:
        """Whether the right to build is still the caller's."""
        return self._claim is not None and self._claim.is_held

    def store(self, pack: KernelPack) -> KernelPack:
        """Store and share the build, and end the reservation. Return the pack that won, as `insert` does."""
        if self._claim is not None and self._claim.is_held:
            self._pack = self._claim.store(pack)
        if self._pack is None:
            raise ArgumentError("this reservation has ended; reserve the key again, or use insert")
        return self._pack

    def skip(self) -> None:
        """End the reservation after a build that must not be cached. It counts as an `uncacheable` miss."""
        if self._claim is not None and self._claim.is_held:
            self._claim.count_build()
            self._claim.end("uncacheable")

    def close(self) -> None:
        """Let the next one who waits go on. Closing twice does no harm."""
        if self._claim is not None:
            self._claim.end()

    # This serves the rest of kcache. It is not in the manual, and so not promised.

    def store_shared(self, pack: KernelPack, donor: KernelPack) -> KernelPack:
        """Like `store`, for a pack that was made of another's binary, and so counts as no build."""
        assert self._claim is not None
        self._pack = self._claim.store(pack, donor)
        return self._pack


def checked_pack(pack: object, name: str) -> KernelPack:
    if not isinstance(pack, KernelPack):
        raise ArgumentError(f"{name}: expected a KernelPack, not {type(pack).__name__}; see KernelPack.create")
    return pack
