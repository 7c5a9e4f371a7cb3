"""Running a command under the watcher, and what comes of it."""

import marshal
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from kernel_cache.compiler.watch import events
from kernel_cache.errors import WatchRefusedError, blaming, describe
from kernel_cache.pack.files import temporary_parent
from kernel_cache.temporary import temporary_folder
from kernel_cache.units import parse_switch

# The watcher needs only the standard library, and starts sooner without the rest.
_START = (
    "import sys; sys.path.append(sys.argv[1]); from kernel_cache.compiler.watch.watcher import main; main(sys.argv[2])"
)
_PACKAGES = str(Path(__file__).parents[3])


class Event(NamedTuple):
    """One of the actions in `events.py`. `mode` is the file's at that moment, or 0 if there was none."""

    action: str
    path: str
    mode: int


class Trace(NamedTuple):
    """A command's status, the first of each of its events in order, and the deleted parts that were kept."""

    status: int
    events: list[Event]
    parts: list[str]
    stamps: dict[str, tuple[int, ...]]  # of each file that it read, as it was first opened


def watch(
    command: Sequence[str],
    environment: Mapping[str, str],
    scratch: str,
    run: Callable[[list[str]], int],
    variables: Collection[str] = (),
) -> Trace:
    """Watch a command. `run` starts the watcher with the folder and streams that the command is to have."""
    with blaming("KCACHE_WATCH"):
        if not parse_switch(os.environ.get("KCACHE_WATCH", "").strip() or "on"):
            raise WatchRefusedError("KCACHE_WATCH is off")
    folder = tempfile.mkdtemp(prefix=".watch-", dir=scratch)
    request = {
        "command": list(map(os.fsencode, command)),
        "environment": {os.fsencode(name): os.fsencode(value) for name, value in environment.items()},
        "variables": list(variables),
    }
    with open(f"{folder}/request", "wb") as file:
        marshal.dump(request, file)
    if "python" not in os.path.basename(sys.executable or "") or not os.access(sys.executable, os.X_OK):
        raise WatchRefusedError("this Python is embedded in another program")
    status = run([sys.executable, "-I", "-S", "-c", _START, _PACKAGES, folder])
    if status < 0:
        return Trace(status, [], [], {})
    if status > 0:
        raise WatchRefusedError(f"the watcher failed with status {status}")
    with open(f"{folder}/report", "rb") as file:
        report = marshal.load(file)
    if "refusal" in report:
        raise WatchRefusedError(report["refusal"])
    seen = [Event(action, os.fsdecode(path), mode) for (action, path), mode in report["events"].items()]
    end = next((index for index, event in enumerate(seen) if event.path == events.END_MARK), None)
    parts = [f"{folder}/{name}" for name in os.listdir(folder) if name not in ("request", "report")]
    stamps = {os.fsdecode(path): stamp for path, stamp in report["stamps"].items()}
    return Trace(report["status"], seen[:end], parts, stamps)


def why_refused() -> str | None:
    """Try watching a program that does nothing, and return why that fails, if it does."""
    try:
        with temporary_folder(temporary_parent(), "kcache-") as scratch:
            watch([sys.executable, "-I", "-S", "-c", ""], os.environ, scratch, subprocess.call)
    except (WatchRefusedError, OSError) as refusal:
        return describe(refusal, "TMPDIR")
    return None
