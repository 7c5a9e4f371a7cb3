"""Hashes of installed compilers. A version number does not tell one build, or one patched copy, from another."""

import base64
import csv
import functools
import hashlib
import os
from contextlib import suppress
from pathlib import Path

from kernel_cache.errors import UncacheableError
from kernel_cache.integrations.kit.remembered import Stamp, remembered, stamp_of, stamps_of_code
from kernel_cache.store.tiers import Tiers

# A smaller file is read in less time than its installer's record.
_LARGE_BYTES = 1 << 20

_known: dict[tuple[str, tuple[str, ...]], str] = {}


def hash_of_installed(tiers: Tiers, path: str, left_out: tuple[str, ...]) -> str:
    """Return the hash of a file, or of the code in a folder. Raise UncacheableError if it cannot be read."""
    if (path, left_out) not in _known:
        look = functools.partial(_stamps_of, path, left_out)
        try:
            _known[path, left_out] = remembered(tiers, "hash of code", look, lambda: _hash_all(path, look()))
        except OSError as error:
            raise UncacheableError(f"its compiler cannot be read: {error}") from None
    return _known[path, left_out]


def _stamps_of(path: str, left_out: tuple[str, ...]) -> list[Stamp]:
    return stamps_of_code(path, left_out) if os.path.isdir(path) else [stamp_of(path, os.stat(path))]


def _hash_all(path: str, stamps: list[Stamp]) -> str:
    hashes = {stamp[0].removeprefix(path): _hash_of_file(stamp) for stamp in stamps}
    return hashes.get("") or _spelt(hashlib.sha256(ascii(hashes).encode()).digest())


def _hash_of_file(stamp: Stamp) -> str:
    path, _, size, modified_ns, _ = stamp
    if size >= _LARGE_BYTES and (recorded := _recorded_hash(Path(path), size, modified_ns)):
        return recorded
    with open(path, "rb") as file:
        return _spelt(hashlib.file_digest(file, "sha256").digest())


def _recorded_hash(path: Path, size: int, modified_ns: int) -> str | None:
    """A library may have hundreds of megabytes, so the installer's hash serves for a file that is as it left it."""
    site = next((folder for folder in path.parents if folder.name in ("site-packages", "dist-packages")), None)
    if site is None:
        return None
    name = str(path.relative_to(site))
    first_word = name.partition("/")[0].partition("_")[0]
    for record in site.glob(f"*{first_word}*.dist-info/RECORD"):
        with suppress(OSError, ValueError):
            lines = [line for line in _lines_of(record) if line.startswith(f"{name},")]
            for _, digest, recorded_size in csv.reader(lines):
                is_as_installed = int(recorded_size) == size and modified_ns <= record.stat().st_mtime_ns
                if is_as_installed and digest.startswith("sha256="):
                    return digest
    return None


@functools.lru_cache(maxsize=32)
def _lines_of(record: Path) -> list[str]:
    return record.read_text().splitlines()


def _spelt(digest: bytes) -> str:
    """Spell a hash as a wheel's RECORD does."""
    return "sha256=" + base64.urlsafe_b64encode(digest).decode().rstrip("=")
