"""Refusing a library that would be given another library's static variables.

gcc marks the statics of inline functions and templates as unique, and the dynamic loader then keeps one of each name
for the whole process. kcache compiles with that turned off, but a library from elsewhere may have them.
"""

import re
import struct
from hashlib import sha256

from kernel_cache.errors import LoadError, printable

_DYNAMIC_SYMBOLS, _NO_BYTES, _WRITABLE = 11, 8, 1
_UNIQUE = 10
# The C++ library's own statics mean the same to everybody, and are meant to be shared.
_OF_THE_CPP_LIBRARY = re.compile(rb"_Z(GV|GR)?Z?N?[rVK]*(S[tabsiod]|9__gnu_cxx)")

# For each name, what its first library made of it. The loader never unloads such a library.
_meanings: dict[bytes, bytes] = {}


def check_statics(binary: bytes, digest: str) -> dict[bytes, bytes]:
    """Return the library's unique statics, or raise a LoadError if another library has one in another meaning."""
    own = _unique_statics(binary, digest)
    if clash := min((name for name, meaning in own.items() if _meanings.get(name, meaning) != meaning), default=None):
        name = printable(clash.decode(errors="replace"))
        raise LoadError(f"it would share the static {name} with an earlier kernel; build it with -fno-gnu-unique")
    return own


def remember_statics(statics: dict[bytes, bytes]) -> None:
    for name, meaning in statics.items():
        _meanings.setdefault(name, meaning)


def _unique_statics(binary: bytes, digest: str) -> dict[bytes, bytes]:
    """A constant means its bytes. Any other static is filled in as its library runs, so it means that library."""
    if binary[4] != 2:  # only 64-bit tables are read
        return {}
    start, count = struct.unpack_from("=40xQ12xH", binary)
    sections = list(struct.iter_unpack("=4xIQQQQI20x", binary[start : start + 64 * count]))
    statics = {}
    for kind, _, _, offset, size, strings_index in sections:
        # The fifth byte of each symbol has its binding, and nearly every library has no unique one.
        if kind != _DYNAMIC_SYMBOLS or max(binary[offset + 4 : offset + size : 24], default=0) >> 4 < _UNIQUE:
            continue
        strings = sections[strings_index][3]
        for name_at, info, index, address, length in struct.iter_unpack("=IBxHQQ", binary[offset : offset + size]):
            if info >> 4 != _UNIQUE or not 0 < index < len(sections):
                continue
            name = binary[strings + name_at : binary.find(0, strings + name_at)]
            if _OF_THE_CPP_LIBRARY.match(name):
                continue
            its_kind, flags, its_address, its_offset, _, _ = sections[index]
            if its_kind == _NO_BYTES or flags & _WRITABLE:
                statics[name] = digest.encode()
            else:
                at = its_offset + address - its_address
                statics[name] = sha256(binary[at : at + length]).digest()
    return statics
