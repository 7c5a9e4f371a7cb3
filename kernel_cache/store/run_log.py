"""The log of one `kcache exec`: each process of the job adds a line of JSON for each hit, miss, build and refusal.

A repeated hit of kcache-cc comes here, so this imports only what is quick to import. `run_report.py` reads the log.
"""

import posix
import time
from _json import encode_basestring_ascii

from kernel_cache.runtime_names import RUN_VARIABLE

HIT, MISS, BUILD, REFUSAL = "hit", "miss", "build", "refusal"
# A compile that is not kept: one that has gone round kcache, one that can have no key, and the seconds of either.
UNHOOKED, UNCACHEABLE, UNKEPT_TIME = "unhooked", "uncacheable", "unkept time"
# From kcache-cc: the seconds that a hit took, and an entry that `kcache exec` is to put on the job's list.
COST, USE = "cost", "use"
_OF_NO_RUNTIME = "kcache"


class RunLog:
    """Appends to the log. The file at `mark_path` says that no line has been lost."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.path = f"{folder}/log.jsonl"
        self.mark_path = f"{folder}/whole"

    @classmethod
    def of_this_job(cls) -> "RunLog | None":
        import os  # noqa: PLC0415 (see the top of this file)

        return cls(folder) if (folder := os.environ.get(RUN_VARIABLE)) else None

    def add(self, event: str, runtime: str | None, name: str, **more: str | float) -> None:
        """Write at once, since a compile worker is often killed, and in one call, so that lines do not mix."""
        fields = {"event": event, "runtime": runtime or _OF_NO_RUNTIME, "name": name, "at": time.time(), **more}
        members = ",".join([f'"{field}":{_as_json(value)}' for field, value in fields.items()])
        line = f"{{{members}}}\n".encode()
        try:
            with open(self.path, "ab", buffering=0) as file:
                if file.write(line) < len(line):
                    self.note_loss()
        except OSError:
            self.note_loss()

    def note_loss(self) -> None:
        """To remove a file needs neither room on the disk nor a descriptor."""
        try:
            posix.unlink(self.mark_path)
        except OSError:
            return


def _as_json(value: object) -> str:
    return encode_basestring_ascii(value) if isinstance(value, str) else str(value)
