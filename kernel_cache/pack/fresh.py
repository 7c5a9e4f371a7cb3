"""Seeing what other hosts have done to a network file system.

An NFS client answers "no such file", and says how old a file is, from what it learned up to a minute ago. Opening a
file or a folder makes it ask the server, and if a folder has changed, it forgets the names that it knew in it. So
`refresh` comes before each step that acts on a file's absence or age. On a local disk it costs two calls.
"""

import errno
import os
from contextlib import suppress

_FLAGS = os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY


def refresh(path: str) -> None:
    """Make the next look at this file, or at the names in this folder, as new as this moment. It never raises."""
    try:
        os.close(os.open(path or ".", _FLAGS))
    except OSError as error:
        parent = os.path.dirname(path.rstrip("/"))
        if error.errno in (errno.ENOENT, errno.ESTALE) and path:  # that answer may itself be an old one
            refresh(parent)
            with suppress(OSError):
                os.close(os.open(path, _FLAGS))


def refresh_folder_of(path: str) -> None:
    refresh(os.path.dirname(path))


def is_there(path: str) -> bool:
    """Like `os.path.lexists`, with the server's answer."""
    refresh_folder_of(path)
    return os.path.lexists(path)


def is_surely_there(path: str) -> bool:
    """Like `is_there`, for a writer who holds the name's lock and is about to build or delete for want of the file.

    NFS 3 tells that a folder has changed by its time, so a client can miss a file that came in the same tick of the
    server's clock as its own look. It does ask the server before it creates something, so this tries that.
    """
    if not is_there(path):
        with suppress(OSError):
            os.mkdir(path)
            os.rmdir(path)
    return os.path.lexists(path)


def link_unless_taken(draft: str, path: str) -> bool:
    """Give a file a second name, unless another file has it. Of several hosts that try, one succeeds."""
    try:
        os.link(draft, path)
    except FileNotFoundError:
        raise
    except OSError as error:
        with suppress(FileNotFoundError):  # whatever had the name may have gone since
            if is_there(path):
                return os.path.samefile(draft, path)  # NFS can fail a link that it has made
        if error.errno == errno.EEXIST:
            return False
        os.rename(draft, path)  # this file system has no hard links
    return True
