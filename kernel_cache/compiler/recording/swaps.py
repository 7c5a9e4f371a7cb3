"""Refusing a build during which another file took the place of one that it read.

Inputs are hashed by their paths after the compile, and by then a link may lead elsewhere or a folder be another.

A manifest's kernel is then compiled once more; if a file changes again, the result is not stored.
"""

import os
import stat
from collections.abc import Iterable, Iterator

from kernel_cache.compiler.dependencies import facts
from kernel_cache.compiler.dependencies.reads import InputChangedError, Reads
from kernel_cache.compiler.scratch import Scratch
from kernel_cache.compiler.watch import events

_MOST_LINKS = 40


def refuse_swaps(scratch: Scratch, files: Iterable[str], reads: Reads, started_ns: int) -> None:
    """Raise InputChangedError if that has happened. Call this once the inputs have been measured."""
    changed = _since_seen(scratch, files, reads) if scratch.refusal is None else _on_the_way(files, started_ns)
    for path in changed:
        raise InputChangedError(f"{scratch.shown(path)} changed while it was compiled")


def _since_seen(scratch: Scratch, files: Iterable[str], reads: Reads) -> Iterator[str]:
    """Compare each input with itself as the watcher saw it. That needs no clock, and a file server's may be behind."""
    wanted = {(path, False) for path in files}
    wanted |= {(path, True) for kind, path in reads.path_facts if kind == facts.LINK}
    listed = [path for kind, path in reads.path_facts if kind == facts.LISTING]
    if listed:
        changed_by_build = _folders_written(scratch)
        wanted |= {(path, False) for path in listed if os.path.realpath(path) not in changed_by_build}
    for trace in scratch.traces:
        for (spelt, is_link), stamp in trace.stamps.items():
            path = scratch.locate(spelt)
            # A link of the build's own making stands for where it leads, and is no input.
            if (path, is_link) not in wanted or (is_link and scratch.has_noted_link(spelt)):
                continue
            if events.stamp_of(os.stat(path, follow_symlinks=not is_link)) != stamp:
                yield path


def _folders_written(scratch: Scratch) -> set[str]:
    seen = (event for trace in scratch.traces for event in trace.events)
    written = (event.path for event in seen if event.action in (events.WRITE, events.APPEND, events.REMOVE))
    return {os.path.realpath(os.path.dirname(scratch.locate(path).rstrip("/"))) for path in written}


def _on_the_way(files: Iterable[str], started_ns: int) -> Iterator[str]:
    """With no watcher, go by the change time of each link and folder that leads to a file."""
    pending, known = [(path, 0) for path in files], set()
    while pending:
        path, links = pending.pop()
        if path in known or not path.strip("/"):
            continue
        known.add(path)
        status = os.lstat(path)
        is_link = stat.S_ISLNK(status.st_mode)
        # A new file in a folder sets both of its times, and moving the folder only one.
        was_moved = stat.S_ISDIR(status.st_mode) and status.st_ctime_ns != status.st_mtime_ns
        if (is_link or was_moved) and status.st_ctime_ns >= started_ns:
            yield path
        pending.append((os.path.dirname(path), links))
        if is_link and links < _MOST_LINKS:
            pending.append((os.path.join(os.path.dirname(path), os.readlink(path).rstrip("/")), links + 1))
