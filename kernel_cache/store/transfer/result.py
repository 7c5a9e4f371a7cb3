"""What a transfer reports, while it runs and afterwards."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

# Wraps the entries as they are done, given how many there are.
Progress = Callable[[Iterable[Any], int], Iterable[Any]]


@dataclass(slots=True)
class Transfer:
    """What became of the entries. `evicted` counts what the cache's limits cost meanwhile."""

    copied: int = 0
    present: int = 0
    skipped: int = 0
    bytes: int = 0
    evicted: int = 0
    problems: dict[str, str] = field(default_factory=dict)
    would_copy: list[str] = field(default_factory=list)  # the names, after a dry run
    left_out: list[str] = field(default_factory=list)  # the directory's files that belong to no kernel
    unknown_operator: str | None = None  # says so, with the nearest names, if the filter `op` named one
    digest: str | None = None  # of the image that was exported or imported

    def fail(self, name: str, reason: str) -> None:
        """Note a problem. Where several sources have one under the same name, each gets a line."""
        self.problems[name] = f"{self.problems[name]}\n{reason}" if name in self.problems else reason

    def count(self, name: str, size: int, *, dry_run: bool = False) -> None:
        self.copied += 1
        self.bytes += size
        if dry_run:
            self.would_copy.append(name)


def shown(items: Iterable[Any], count: int, progress: Progress | None) -> Iterable[Any]:
    return items if progress is None else progress(items, count)
