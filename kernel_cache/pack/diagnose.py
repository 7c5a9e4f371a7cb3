"""Saying why bytes are not the ones expected."""

from hashlib import sha256

from kernel_cache.pack.binary import elf
from kernel_cache.pack.binary.symbols import functions_of
from kernel_cache.pack.jsonio import recognise_damage


def describe_mismatch(path: str, data: bytes, expected: str, json_name: str, size: int | None) -> str:
    """The message for a file whose sha256 is not `expected`. `size` is its recorded size, if any."""
    message = f"{path}: sha256 is {sha256(data).hexdigest()[:8]}…, {json_name} says {expected[:8]}…"
    cause = recognise_damage(data) or _converted_line_ends(data, expected)
    if data.lstrip(b"./") == f"shared/{expected}".encode():
        cause = "it was a link in a bundle, and was unpacked as text; use 'unzip' or 'kcache import'"
    if cause is None and size is not None and size != len(data):
        cause = f"the file has {len(data):,} bytes of {size:,}"
        if _is_whole_library(data):
            cause += "; if strip or auditwheel rewrote it, run 'kcache reseal'"
    return f"{message}; {cause}" if cause else message


def _is_whole_library(data: bytes) -> bool:
    header = elf.read_header(data)
    return header is not None and header.file_type == elf.TYPE_LIBRARY and functions_of(data, ".so") is not None


def _converted_line_ends(data: bytes, expected: str) -> str | None:
    advice = "copy it again in binary mode, or mark it '-text' in .gitattributes"
    for now, before, change in ((b"\r\n", b"\n", "LF to CRLF"), (b"\n", b"\r\n", "CRLF to LF")):
        if now in data and sha256(data.replace(now, before)).hexdigest() == expected:
            return f"its line ends were converted from {change}: {advice}"
    return None
