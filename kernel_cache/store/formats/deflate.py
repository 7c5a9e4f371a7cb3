"""Inflating what others have deflated, as in a ZIP file or a web server's answer, to no more than a known size."""

import zlib
from collections.abc import Iterable, Iterator

from kernel_cache.errors import DamagedError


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
