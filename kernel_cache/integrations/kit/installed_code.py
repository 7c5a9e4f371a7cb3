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
        try:
            _known[path, left_out] = _hash_of_path(tiers, path, left_out)
        except OSError as error:
            raise UncacheableError(f"its compiler cannot be read: {error}") from None
    return _known[path, left_out]


def _hash_of_path(tiers: Tiers, path: str, left_out: tuple[str, ...]) -> str:
    if os.path.isdir(path):
        look = functools.partial(stamps_of_code, path, left_out)
        return remembered(tiers, "hash of code", look, lambda: _hash_of_folder(path, look()))

    def look_at_file() -> list[Stamp]:
        return [stamp_of(path, os.stat(path))]

    # To remember a hash costs more than a quick one does.
    return _quick_hash(*look_at_file()) or remembered(tiers, "hash of code", look_at_file, lambda: _read_hash(path))


def _hash_of_folder(folder: str, stamps: list[Stamp]) -> str:
    hashes = {stamp[0].removeprefix(folder): _quick_hash(stamp) or _read_hash(stamp[0]) for stamp in stamps}
    return _spelt(hashlib.sha256(ascii(hashes).encode()).digest())


def _quick_hash(stamp: Stamp) -> str | None:
    """Return the hash of a file, unless that would take reading a large one."""
    path, _, size, modified_ns, _ = stamp
    return _read_hash(path) if size < _LARGE_BYTES else _recorded_hash(Path(path), size, modified_ns)


def _read_hash(path: str) -> str:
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
