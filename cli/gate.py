"""The verdict on a job: whether a new node with this cache would compile nothing, and if not, why."""

import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from kernel_cache.errors import printable, without_passwords
from kernel_cache.integrations.start.own_caches import note_outputs
from kernel_cache.pack.files import read_start
from kernel_cache.runtime_names import PRESENCE_FILE
from kernel_cache.store.run_folder import with_nested
from kernel_cache.store.run_log import RunLog
from kernel_cache.store.run_report import by_runtime, read_events
from kernel_cache.units import format_duration

from .output import count

_SHORTEST_SHOWN_SECONDS = 0.1
# In a run's folder, this names a program in which nothing had kcache. An outer run reads it too.
_UNSEEN_FILE = "unseen"
_LAUNCHERS = ("srun", "mpirun", "mpiexec")

Runtimes = Mapping[str, Mapping[str, Any]]


class Verdict:
    """What each of the `runtimes` did, and the `doubts`, which are reasons why kcache may have missed something."""

    def __init__(self, runtimes: Runtimes, doubts: list[str], *, has_all_notes: bool) -> None:
        self.runtimes = runtimes
        self.doubts = doubts
        self._has_all_notes = has_all_notes

    @classmethod
    def of_run(cls, folder: str) -> "Verdict":
        logs = [RunLog(each) for each in with_nested(folder)]
        doubts = []
        for log in logs:
            with suppress(OSError):
                doubts.append(_unseen(os.fsdecode(Path(log.folder, _UNSEEN_FILE).read_bytes())))
        has_all_notes = all(os.path.exists(log.mark_path) for log in logs)
        if not has_all_notes:
            doubts.append(f"its notes in {os.path.dirname(folder)} are not whole, as when that is full or was emptied")
        return cls(by_runtime(read_events(*logs)), doubts, has_all_notes=has_all_notes)

    def failures(self) -> list[str]:
        found = [f"{runtime}: {each}" for runtime, did in self.runtimes.items() for each in _failures(did)]
        return found + [f"kcache cannot tell what was compiled: {doubt}" for doubt in self.doubts]

    def last_line(self) -> str:
        reports = self.runtimes.values()
        hits = sum(sum(did["hits"].values()) for did in reports)
        parts = [count(hits, "hit"), count(sum(did["builds"] for did in reports), "build")]
        if refused := sum(len(did["refused"]) for did in reports):
            parts.append(f"{refused:,} refused")
        saved = sum(did["seconds_saved"] for did in reports)
        # A bundle has no times, so only what its hits cost is known.
        is_unknown = hits and (not saved or (saved < 0 and any("layer" in did["hits"] for did in reports)))
        parts.append("time saved unknown" if is_unknown else f"{format_duration(round(saved, 3))} saved")
        line = ", ".join(parts)
        if not_cached := [_with_time(runtime, did) for runtime, did in self.runtimes.items() if did["not_kept"]]:
            line += f"; not cached: {', '.join(not_cached)}"
        return line + ("" if self._has_all_notes else "; the counts are incomplete")


def finish_log(folder: str, program: str, is_gate: bool) -> str | None:
    """Add what only the job's end can show. If the program is a Python that lacks kcache, also return that news."""
    log = RunLog(folder)
    if is_gate:
        note_outputs(log)
    if os.path.exists(f"{folder}/{PRESENCE_FILE}") or not os.path.exists(log.mark_path):
        return None
    # A build needs no Python, and shows itself through kcache-cc.
    is_python = _is_python(program)
    if os.path.exists(log.path) and not is_python:
        return None
    try:
        Path(folder, _UNSEEN_FILE).write_bytes(os.fsencode(program))
    except OSError:
        log.note_loss()
    return f"{_unseen(program)}, so no runtime's builds were seen" if is_python else None


def doubts_about_hosts(program: str) -> list[str]:
    """A launcher's tasks on this host are seen, and would pass for the whole job."""
    name = os.path.basename(program)
    if name.partition(".")[0] not in _LAUNCHERS:  # Debian has `mpirun.openmpi` too
        return []
    return [f"{printable(name)} may start tasks on other hosts, so put `kcache exec` after it"]


def _unseen(program: str) -> str:
    return without_passwords(printable(f"{program} ran no Python that has kcache installed"))


def _failures(did: Mapping[str, Any]) -> Iterator[str]:
    """Yield each reason to think that a runtime compiled something, or wanted to."""
    if did["builds"]:
        yield count(did["builds"], "build")
    if did["refused"]:
        yield f"{did['refused'][0]} was refused" + (", and others" if did["refused"][1:] else "")
    if uncacheable := [miss["name"] for miss in did["misses"] if miss["reason"] == "uncacheable"]:
        reasons = [f", because {each['reason']}" for each in did["not_kept"] if each["name"] == uncacheable[0]]
        yield f"{uncacheable[0]} cannot be cached{''.join(reasons[:1])}"
    for reason in did["unhooked"]:
        has_compiled = any(each["reason"] == reason for each in did["not_kept"])
        yield f"it compiled outside kcache: {reason}" if has_compiled else f"its builds were not seen: {reason}"


def _with_time(runtime: str, did: Mapping[str, Any]) -> str:
    seconds = sum(each["seconds"] for each in did["not_kept"])
    return runtime if seconds < _SHORTEST_SHOWN_SECONDS else f"{runtime} ({format_duration(seconds)})"


def _is_python(program: str) -> bool:
    """Whether it is an interpreter, or a script for one, as torchrun is."""
    if (path := shutil.which(program)) is None:
        return False
    first_line = b""
    with suppress(OSError):
        first_line = read_start(path, 256).partition(b"\n")[0]
    return os.path.basename(path).startswith("python") or (first_line.startswith(b"#!") and b"python" in first_line)
