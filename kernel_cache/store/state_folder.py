"""The folder `.kcache` in a cache, which holds its locks, drafts and counters. It may be deleted at any moment."""

import os
import stat
from contextlib import suppress

STATE_FOLDER = ".kcache"


def share_like(directory: str, path: str) -> None:
    """Open a piece of shared state to whoever may write the directory. If it followed the umask, one
    command run with a stricter one would shut the rest of a group out."""
    with suppress(OSError):
        outer, own = os.stat(directory).st_mode, os.stat(path).st_mode
        bits = (0o070 if outer & stat.S_IWGRP else 0) | (0o007 if outer & stat.S_IWOTH else 0)
        if bits:
            os.chmod(path, stat.S_IMODE(own) | (bits | outer & stat.S_ISVTX if stat.S_ISDIR(own) else bits & 0o066))
