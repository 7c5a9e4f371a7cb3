"""zstd for a remote's objects, which are never inflated past a known size."""

# zstandard is imported where it is used, since every command imports this module, and few use a remote.
# ruff: noqa: PLC0415

import threading

from kernel_cache.errors import DamagedError

_LEVEL = 3  # zstd's default, which is far quicker than any compile
_LARGEST_WINDOW = 8 << 20  # four times what that level needs
_of_thread = threading.local()


def compress(data: bytes | memoryview, *, with_checksum: bool = False) -> bytes:
    """Return one zstd frame, which states its plain size. A checksum is for bytes that no sha256 covers."""
    from zstandard import ZstdCompressor

    return ZstdCompressor(_LEVEL, write_checksum=with_checksum).compress(data)


class Decompressing:
    """Reads what `compress` was given, part by part. A thread may use one at a time.

    A frame that states no size, or more than `limit` bytes, is refused before it is inflated. `left` counts down.
    """

    def __init__(self, shown: str, frame: bytes | memoryview, limit: int) -> None:
        from zstandard import ZstdDecompressor, ZstdError, frame_content_size

        self._shown = shown
        self._failure = ZstdError
        try:
            self.left = frame_content_size(frame)
        except ZstdError:
            raise cut_short(self._shown) from None
        if not 0 <= self.left <= limit:
            raise DamagedError(f"{shown}: is damaged: it would inflate past the {limit:,} bytes that it should have")
        # New memory costs a small hit more than inflating does, so each thread keeps its decompressor's.
        if not hasattr(_of_thread, "decompressor"):
            _of_thread.decompressor = ZstdDecompressor(max_window_size=_LARGEST_WINDOW)
        self._reader = _of_thread.decompressor.stream_reader(frame)

    def read(self, size: int) -> bytes:
        """Return just that many bytes. The read that takes the last of them also checks the frame's end."""
        if size > self.left:
            raise cut_short(self._shown)
        self.left -= size
        try:
            data: bytes = self._reader.read(size)
            if len(data) == size and (self.left or not self._reader.read(1)):
                return data
        except self._failure:
            pass
        raise cut_short(self._shown)


def cut_short(shown: str) -> DamagedError:
    return DamagedError(f"{shown}: is cut short or damaged")
