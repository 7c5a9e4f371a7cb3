"""A temporary folder that an interrupt does not leave behind. Importing `tempfile` would slow every compile."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress


@contextmanager
def temporary_folder(parent: str, prefix: str) -> Iterator[str]:
    """Make a private folder in `parent`, and remove as much of it as possible at the end."""
    # The name is chosen first, since an interrupt may come before `mkdir` has returned.
    path = os.path.join(os.path.abspath(parent), prefix + os.urandom(8).hex())
    try:
        os.mkdir(path, 0o700)
        yield path
    finally:
        try:
            _remove(path)
        except KeyboardInterrupt:
            _remove(path)
            raise


def _remove(folder: str) -> None:
    with suppress(OSError, RecursionError):
        os.chmod(folder, 0o700)  # a tool may have left a folder that cannot be written
        with os.scandir(folder) as listed:
            entries = list(listed)
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                _remove(entry.path)
            else:
                with suppress(OSError):
                    os.unlink(entry.path)
        os.rmdir(folder)
