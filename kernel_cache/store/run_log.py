"""The log of one `kcache exec`: each process of the job adds a line of JSON for each hit, miss, build and refusal.

A repeated hit of kcache-cc comes here, so this imports only what is quick to import. `run_report.py` reads the log.
"""

import time
from _json import encode_basestring_ascii

# Names the folder of the log, and of the job's counts.
RUN_VARIABLE = "KCACHE_RUN_COUNTS"
HIT, MISS, BUILD, REFUSAL, UNHOOKED = "hit", "miss", "build", "refusal", "unhooked"
# From kcache-cc: the seconds that a hit took, and an entry that `kcache exec` is to put on the job's list.
COST, USE = "cost", "use"
_OF_NO_RUNTIME = "kcache"


class RunLog:
    """Appends to the log."""

    def __init__(self, folder: str) -> None:
        self.path = f"{folder}/log.jsonl"

    @classmethod
    def of_this_job(cls) -> "RunLog | None":
        import os  # noqa: PLC0415 (see the top of this file)

        return cls(folder) if (folder := os.environ.get(RUN_VARIABLE)) else None

    def add(self, event: str, runtime: str | None, name: str, **more: str | float) -> None:
        """Write at once, since a compile worker is often killed, and in one call, so that lines do not mix."""
        fields = {"event": event, "runtime": runtime or _OF_NO_RUNTIME, "name": name, "at": time.time(), **more}
        line = ",".join([f'"{field}":{_as_json(value)}' for field, value in fields.items()])
        try:
            with open(self.path, "ab", buffering=0) as file:
                file.write(f"{{{line}}}\n".encode())
        except OSError:
            return


def _as_json(value: object) -> str:
    return encode_basestring_ascii(value) if isinstance(value, str) else str(value)
