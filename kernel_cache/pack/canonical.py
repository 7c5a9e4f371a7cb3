"""One spelling in bytes for a value, the input of both a key's digest and the metadata checksum.

Every value starts with a one-letter tag. Lengths and counts are 8 bytes, big-endian.

    n  t  f            null, true, false
    i LENGTH DIGITS    an integer in decimal, with `-` if negative
    d 8 BYTES          an IEEE 754 double, big-endian; every NaN is 7ff8000000000000
    s LENGTH UTF-8     text
    b LENGTH BYTES     bytes
    l COUNT VALUES     a list
    m COUNT PAIRS      a mapping: each key as text, then its value, in order of the keys' UTF-8 bytes

A lone surrogate is its three bytes. For a checksum, a float with a whole value is encoded as that exact integer,
however long, because JSON tools rewrite `1.0` as `1`; `-0.0` is `0`. Every xxh3 in hex is lower-case and big-endian,
with seed 0 unless one is given.
"""

import os
import struct
from collections.abc import Mapping, Sized
from functools import lru_cache

from kernel_cache.errors import ArgumentError, brief
from kernel_cache.pack.jsonio import MAX_DEPTH

_head = struct.Struct(">cQ").pack
_double = struct.Struct(">cd").pack
_SHORT, _FEW = 200, 32
_NAN = b"d" + bytes.fromhex("7ff8000000000000")


def encode(value: object, *, whole_floats_as_integers: bool = False) -> bytes:
    """The canonical bytes of `value`.

    The checksum sets `whole_floats_as_integers`, since JSON tools freely rewrite 1.0 as 1. A key does not:
    the two may compile differently.
    """
    parts: list[bytes] = []
    _encode(value, parts, whole_floats_as_integers, 0)
    return b"".join(parts)


def _encode(value: object, parts: list[bytes], merge_numbers: bool, depth: int) -> None:
    if isinstance(value, str):
        parts.append(_short_text(value) if len(value) < _SHORT else _text(value))
    elif value is None or value is True or value is False:
        parts.append(b"n" if value is None else b"t" if value else b"f")
    elif isinstance(value, int) or (merge_numbers and isinstance(value, float) and value.is_integer()):
        parts.append(_integer(int(value)))
    elif isinstance(value, (list, tuple)):
        parts.append(_container(b"l", value, depth))
        for item in value:
            if type(item) is str and len(item) < _SHORT:
                parts.append(_short_text(item))
            elif type(item) is int:
                parts.append(_integer(item))
            else:
                _encode(item, parts, merge_numbers, depth + 1)
    elif isinstance(value, (dict, Mapping)):  # dict first, as the abstract check is slow
        parts.append(_container(b"m", value, depth))
        names = tuple(value)
        for name, encoded in _few_names(names) if len(names) < _FEW else _names(names):
            if type(item := value[name]) is str:  # most are, and a call costs more than the work
                parts += (encoded, _head(b"s", len(text := item.encode("utf-8", "surrogatepass"))), text)
            elif type(item) is int:
                parts += (encoded, _integer(item))
            else:
                parts.append(encoded)
                _encode(item, parts, merge_numbers, depth + 1)
    elif isinstance(value, float):
        parts.append(_double(b"d", value) if value == value else _NAN)
    elif isinstance(value, (bytes, bytearray)):
        parts += (_head(b"b", len(value)), bytes(value))
    else:
        raise ArgumentError(_why_refused(value))


def _text(value: str) -> bytes:
    text = value.encode("utf-8", "surrogatepass")
    return _head(b"s", len(text)) + text


def _names(names: tuple[object, ...]) -> list[tuple[str, bytes]]:
    """Return a mapping's keys in order, each with its bytes. Code points sort as their UTF-8 bytes do."""
    pairs = []
    for name in names:
        if not isinstance(name, str):
            raise ArgumentError(f"a mapping's keys must be text, not {brief(name)}")
        pairs.append((name, _text(name)))
    return sorted(pairs)


# Flags, small numbers and sets of field names repeat in every key of a batch, and in every entry's metadata.
_short_text = lru_cache(maxsize=1024)(_text)
_few_names = lru_cache(maxsize=256)(_names)


@lru_cache(maxsize=256)
def _integer(value: int) -> bytes:
    digits = b"%d" % value
    return _head(b"i", len(digits)) + digits


def _container(tag: bytes, value: Sized, depth: int) -> bytes:
    if depth >= MAX_DEPTH:
        raise ArgumentError(f"the value nests deeper than the limit of {MAX_DEPTH} levels")
    return _head(tag, len(value))


def _why_refused(value: object) -> str:
    if isinstance(value, os.PathLike):
        return f"{brief(value)} is a path, which differs between hosts; pass the file's contents"
    if isinstance(value, (set, frozenset)):
        return "a set has no order; pass sorted(...)"
    kind = f"{type(value).__module__}.{type(value).__qualname__}".removeprefix("builtins.")
    return f"{kind} is not one of None, bool, int, float, str, bytes, list, tuple and mapping"
