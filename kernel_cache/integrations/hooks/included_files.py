"""The headers that belong in a key, for a runtime that compiles C-like source and does not say what it read."""

import os
from collections.abc import Sequence
from functools import cache
from hashlib import sha256

from kernel_cache.compiler.flags import FORCED_HEADER_OPTIONS, include_folders
from kernel_cache.compiler.includes import Scanned, reachable, scan, why_unkeyable
from kernel_cache.errors import DamagedError, UncacheableError
from kernel_cache.hardware.opencl import SPIRV
from kernel_cache.pack.files import MAX_BINARY_BYTES, read_file

_SOURCE = "./<source>"


def included_files(source: bytes, folders: Sequence[str] = (), flags: Sequence[str] = ()) -> dict[str, str]:
    """Return the sha256 of the source and of every header that it could include, or raise UncacheableError.

    The include path is `folders`, then those that `flags` name. A header is named by its folder's place on that path.
    """
    if any(flag.startswith((*FORCED_HEADER_OPTIONS, "@")) for flag in flags):
        raise UncacheableError("an option names a file that kcache does not track")
    folders = list(dict.fromkeys([*folders, *include_folders(flags)]))
    hashes: dict[str, str] = {}

    @cache
    def scanned(path: str) -> Scanned | None:
        try:
            data = source if path == _SOURCE else read_file(path, MAX_BINARY_BYTES)
        except (OSError, DamagedError):
            return None
        hashes[path] = sha256(data).hexdigest()
        found = scan(text := b"" if data.startswith(SPIRV) else data)
        by_macro = "includes a file through a macro" if found.includes_by_macro else None
        if reason := why_unkeyable(text) or found.hidden_read or by_macro:
            raise UncacheableError(f"{path.removeprefix('./')} {reason}")
        return found

    for header in reachable(_SOURCE, folders, scanned)[0]:
        found = scanned(header)
        for name, _ in found.tested if found else ():
            for folder in (os.path.dirname(header), *folders):
                scanned(os.path.join(folder, name))

    def portable(path: str) -> str:
        starts = [(number, os.path.join(folder, "")) for number, folder in enumerate(folders)]
        return " ".join(f"{number}/{path[len(start) :]}" for number, start in starts if path.startswith(start)) or path

    return {portable(path): digest for path, digest in hashes.items()}
