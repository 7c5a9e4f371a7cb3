"""Counting a binary once, however many kernels have it."""

from collections.abc import Hashable

# A smaller binary is not worth finding again, so each entry keeps a copy of it.
LEAST_SHARED_BYTES = 64 << 10


class CountedOnce:
    """Adds up sizes so that each shared thing counts the first time that it is seen."""

    def __init__(self) -> None:
        self._seen: set[Hashable] = set()

    def size(self, identity: Hashable, size: int) -> int:
        """Return `size` the first time for this identity, and 0 from then on."""
        if identity in self._seen:
            return 0
        self._seen.add(identity)
        return size

    def size_of_entry(self, total: int, binary_sha256: str | None, binary_size: int) -> int:
        """Return an entry's `total`, without its binary if that is shared with an earlier entry."""
        if binary_size < LEAST_SHARED_BYTES:
            return total
        return total - binary_size + self.size(binary_sha256, binary_size)
