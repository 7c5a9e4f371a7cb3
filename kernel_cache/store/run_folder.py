"""The folder of one `kcache exec`. If the job starts another, that one's folder lies inside, so both count its work."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from kernel_cache.pack.files import temporary_parents
from kernel_cache.store.run_log import RunLog
from kernel_cache.temporary import temporary_folder

_PREFIX = "kcache-run-"


@contextmanager
def run_folder() -> Iterator[str]:
    """Make the folder in the first place that has room, or raise OSError."""
    if (nested := _nested_folder()) is not None:
        yield nested  # the outer one reads it and removes it
        return
    parents = temporary_parents()
    for parent in parents:
        with ExitStack() as cleanup:
            try:
                folder = cleanup.enter_context(temporary_folder(parent, _PREFIX))
                _begin_log(folder)
            except OSError:
                if parent == parents[-1]:
                    raise
                continue
            yield folder
            return


def with_nested(folder: str) -> Iterator[str]:
    """Yield a run's folder, and those of the runs that it has started."""
    yield folder
    with suppress(OSError):
        for name in sorted(os.listdir(folder)):
            if name.startswith(_PREFIX):
                yield from with_nested(f"{folder}/{name}")


def _nested_folder() -> str | None:
    outer = RunLog.of_this_job()
    if outer is None:
        return None
    folder = f"{outer.folder}/{_PREFIX}{os.urandom(8).hex()}"
    try:
        os.mkdir(folder, 0o700)
        _begin_log(folder)
    except OSError:
        outer.note_loss()
        return None
    return folder


def _begin_log(folder: str) -> None:
    # The mark has some text, since an empty file can be made on a full disk.
    with open(RunLog(folder).mark_path, "w") as mark:
        mark.write("No line of the log has been lost.\n")
