"""Running a command under the watcher, and what comes of it.

Before Linux 7.4, a signal can make a watched call fail, as when a dash script has background jobs. kcache sees that,
and runs the command again unwatched, unless it has used its stdin or another such descriptor.
"""

import marshal
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from kernel_cache.compiler.watch import events
from kernel_cache.errors import WatchRefusedError, blaming, describe
from kernel_cache.pack.files import temporary_parent
from kernel_cache.temporary import temporary_folder
from kernel_cache.units import parse_switch

# The watcher needs only the standard library, and starts sooner without the rest.
_START = (
    "import sys; sys.path.append(sys.argv[1]); import kernel_cache.compiler.watch.watcher as w; w.main(*sys.argv[2:])"
)
_PACKAGES = os.path.realpath(f"{os.path.dirname(__file__)}/../../..")

# Starts the watcher's command with an environment, in the folder and with the streams that the command is to have.
RunWatcher = Callable[[list[str], Mapping[str, str]], int]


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
    stamps: dict[tuple[str, bool], tuple[int, ...]]  # see `EventDecoder.stamps`
    seconds: float = 0.0  # about what the command would have taken unwatched


def watch(
    command: Sequence[str],
    environment: Mapping[str, str],
    scratch: str,
    start: RunWatcher,
    variables: Collection[str] = (),
) -> Trace:
    """Watch a command. After a WatchRefusedError, the caller must run it unwatched."""
    with blaming("KCACHE_WATCH"):
        if not parse_switch(os.environ.get("KCACHE_WATCH", "").strip() or "on"):
            raise WatchRefusedError("KCACHE_WATCH is off")
    if "python" not in os.path.basename(sys.executable or "") or not os.access(sys.executable, os.X_OK):
        raise WatchRefusedError("this Python is embedded in another program")
    folder = f"{scratch}/.watch-{os.urandom(4).hex()}"
    os.mkdir(folder)
    # The command and its environment may hold secrets, so neither goes through a file.
    status = start([sys.executable, "-ISc", _START, _PACKAGES, folder, ",".join(variables), *command], environment)
    if status == -signal.SIGSYS:
        raise WatchRefusedError("a sandbox ends the process that asks for it")
    if status < 0:
        return Trace(status, [], [], {})
    if status > 0:
        raise WatchRefusedError(f"the watcher failed with status {status}")
    with open(f"{folder}/report", "rb") as file:
        report = marshal.loads(file.read())
    os.unlink(f"{folder}/report")
    if "refusal" in report:
        raise WatchRefusedError(report["refusal"])
    seen = [Event(action, os.fsdecode(path), mode) for (action, path), mode in report["events"].items()]
    # Standard input or the like cannot be read twice, so a command that has used one keeps its result.
    if report["is_disturbed"] and not any(event.action == events.DESCRIPTOR and event.mode for event in seen):
        raise WatchRefusedError("a signal interrupted one of its calls, so it ran again")
    end = next((index for index, event in enumerate(seen) if event.path == events.END_MARK), None)
    parts = [f"{folder}/{name}" for name in os.listdir(folder)]
    stamps = {(os.fsdecode(path), is_link): stamp for (path, is_link), stamp in report["stamps"].items()}
    return Trace(report["status"], seen[:end], parts, stamps, report["seconds"])


def call(watcher: list[str], environment: Mapping[str, str]) -> int:
    """The simplest RunWatcher, which gives the command this process's folder and streams."""
    return subprocess.call(watcher, env=environment)


def why_refused() -> str | None:
    """Try watching a program that does nothing, and return why that fails, if it does."""
    try:
        with temporary_folder(temporary_parent(), "kcache-") as scratch:
            watch([sys.executable, "-I", "-S", "-c", ""], os.environ, scratch, call)
    except (WatchRefusedError, OSError) as refusal:
        return describe(refusal, "TMPDIR")
    return None
