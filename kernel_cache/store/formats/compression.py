"""Compressing bytes, and inflating those from elsewhere to no more than a known size."""

# zstandard is imported where it is used, since a hit in a bundle needs only zlib.
# ruff: noqa: PLC0415

import zlib
from collections.abc import Iterable, Iterator

from kernel_cache.errors import DamagedError

_LEVEL = 3  # zstd's default, which is far quicker than any compile


def compress(data: bytes | memoryview) -> bytes:
    """Return one zstd frame, which states its plain size and has a checksum."""
    from zstandard import ZstdCompressor

    return ZstdCompressor(_LEVEL, write_checksum=True).compress(data)


def decompress(shown: str, frame: bytes | memoryview, limit: int) -> bytes:
    """Undo `compress`. A frame that states no size, or more than `limit` bytes, is refused before it is inflated."""
    from zstandard import ZstdDecompressor, ZstdError, frame_content_size

    try:
        if not 0 <= frame_content_size(frame) <= limit:
            raise DamagedError(f"{shown}: is damaged: it would inflate past the {limit:,} bytes that it should have")
        return ZstdDecompressor().decompress(frame, allow_extra_data=False)
    except ZstdError:
        raise DamagedError(f"{shown}: is cut short or damaged") from None


def inflate(shown: str, chunks: Iterable[bytes], limit: int, *, has_header: bool) -> Iterator[bytes]:
    """Inflate a deflated stream, with a gzip or zlib header or none. It ends one byte past `limit` at the latest."""
    inflater = zlib.decompressobj(zlib.MAX_WBITS | 32 if has_header else -zlib.MAX_WBITS)
    room = limit + 1
    for chunk in chunks:
        try:
            part = inflater.decompress(chunk, room)
        except zlib.error as error:
            raise DamagedError(f"{shown}: cannot be inflated: {error}") from None
        yield part
        room -= len(part)
        if inflater.eof or not room:
            return
