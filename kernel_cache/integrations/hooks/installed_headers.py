"""Folders of installed headers, such as a toolkit's, which count in a key as wholes.

They are too many to scan at each start, and include each other through macros. What is learnt from their contents is
remembered on this host, for as long as every file is the very same.
"""

import functools
import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

from xxhash import xxh3_128_hexdigest

from kernel_cache.compiler.hashes import COARSEST_TICK_NS, FileHashes
from kernel_cache.errors import UncacheableError
from kernel_cache.integrations.hooks.runtime_cache import default_cache
from kernel_cache.store.local.directory import Directory

# A file's path within the folder, and its inode, size, time of modification and time of change.
_Stamps = tuple[tuple[str, int, int, int, int], ...]
# This finds the names of `#include`, `#include_next` and `__has_include`, in comments too.
_NAMED_HEADER = re.compile(rb'(?:include|INCLUDE)\w*[ \t(]*[<"]([^\n>"\0]+)')


class InstalledHeaders:
    """A folder, in the state that the stamps of its files stand for."""

    def __init__(self, folder: str, stamps: _Stamps) -> None:
        self._folder = folder
        self._stamps = stamps

    @functools.cached_property
    def digest(self) -> str:
        """A hash of the names and contents of all its files."""
        return self._remembered("contents", self._hash_contents)

    @functools.cached_property
    def named_headers(self) -> dict[str, list[str]]:
        """The names that its files include or test for, by the first part of each."""
        by_first_part: dict[str, list[str]] = {}
        for name in self._remembered("names", self._find_names).splitlines():
            by_first_part.setdefault(name.partition("/")[0], []).append(name)
        return by_first_part

    def _hash_contents(self) -> str:
        hashes = [(name, sha256(data).hexdigest()) for name, data in self._files()]
        return sha256(ascii(hashes).encode()).hexdigest()

    def _find_names(self) -> str:
        names = {name.decode(errors="replace") for _, data in self._files() for name in _NAMED_HEADER.findall(data)}
        return "\n".join(sorted(names))

    def _files(self) -> Iterator[tuple[str, bytes]]:
        for name, *_ in self._stamps:
            try:
                yield name, Path(self._folder, name).read_bytes()
            except OSError as error:
                raise UncacheableError(f"an installed header cannot be read: {error}") from None

    def _remembered(self, question: str, work_out: Callable[[], str]) -> str:
        tiers = default_cache().tiers
        if not tiers.is_writable:
            return work_out()
        memo = FileHashes(Directory.of(tiers.settings, tiers.clock), tiers.clock)
        token = f"{question} of headers {xxh3_128_hexdigest(ascii((self._folder, self._stamps)).encode())}"
        answer = memo.noted(token)
        if answer is None:
            settled_ns = tiers.clock.time() * 1e9 - COARSEST_TICK_NS
            answer = work_out()
            # A later change of such a file gives it another stamp, so this token is never asked for again.
            if all(stamp[-1] < settled_ns for stamp in self._stamps):
                memo.note(token, answer)
                memo.save(create=True)
        return answer


_last_seen: dict[str, InstalledHeaders] = {}


def installed_headers(folder: str, *, look_again: bool) -> InstalledHeaders:
    """Return the folder as this process last saw it, since a look at each file costs more than a hit does."""
    if look_again or folder not in _last_seen:
        _last_seen[folder] = _with_stamps(folder, tuple(sorted(_stamps(folder, "", set()))))
    return _last_seen[folder]


# The files are read again only if one of them has changed.
_with_stamps = functools.lru_cache(maxsize=16)(InstalledHeaders)


def _stamps(root: str, within: str, above: set[str]) -> Iterator[tuple[str, int, int, int, int]]:
    """Yield the stamps of the files under one folder. Links are followed, but not in a circle."""
    with suppress(OSError), os.scandir(os.path.join(root, within)) as entries:
        for entry in entries:
            if entry.is_file():
                status = entry.stat()
                yield within + entry.name, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
            elif entry.is_dir():
                target = {os.path.realpath(entry.path)} if entry.is_symlink() else set()
                if above.isdisjoint(target):
                    yield from _stamps(root, f"{within}{entry.name}/", above | target)
