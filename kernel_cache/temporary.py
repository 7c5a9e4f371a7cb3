"""A temporary folder that an interrupt does not leave behind."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from glob import escape, glob


@contextmanager
def temporary_folder(parent: str, prefix: str) -> Iterator[str]:
    """Make a private folder in `parent`, and remove as much of it as possible at the end."""
    # An interrupt may come before we are told the folder's name, so the start of the name is ours alone.
    prefix += os.urandom(4).hex()
    try:
        with tempfile.TemporaryDirectory(prefix=prefix, dir=parent, ignore_cleanup_errors=True) as path:
            yield path
    except KeyboardInterrupt:
        for left in glob(escape(os.path.join(parent, prefix)) + "*"):
            shutil.rmtree(left, ignore_errors=True)
        raise
