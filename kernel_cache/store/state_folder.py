"""The folder `.kcache` in a cache, which holds its locks, drafts and counters. It may be deleted at any moment.

A repeated hit of kcache-cc imports this, so it imports only modules that are built into Python.
"""

import posix

STATE_FOLDER = ".kcache"
RECEIPTS_FOLDER = f"{STATE_FOLDER}/receipts"


def share_like(directory: str, path: str) -> None:
    """Open a piece of shared state to whoever may write the directory.

    If it followed the umask, one command run with a stricter one would shut the rest of a group out.
    """
    import stat  # noqa: PLC0415 (see the top of this file)

    try:
        outer, own = posix.stat(directory).st_mode, posix.stat(path).st_mode
        bits = (0o070 if outer & stat.S_IWGRP else 0) | (0o007 if outer & stat.S_IWOTH else 0)
        if bits:
            posix.chmod(path, stat.S_IMODE(own) | (bits | outer & stat.S_ISVTX if stat.S_ISDIR(own) else bits & 0o066))
    except OSError:
        return
