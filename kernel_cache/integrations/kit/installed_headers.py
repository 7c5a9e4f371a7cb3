"""Folders of installed headers, such as a toolkit's, which count in a key as wholes.

They are too many to scan at each start, and include each other through macros. What is learnt from their contents is
remembered on this host, for as long as every file is the very same.
"""

import functools
import os
import re
from collections.abc import Callable, Iterator
from hashlib import sha256
from pathlib import Path

from kernel_cache.errors import UncacheableError
from kernel_cache.forks import cached_property
from kernel_cache.integrations.kit.remembered import Stamp, remembered, stamps_under
from kernel_cache.integrations.kit.runtime_cache import default_cache

# This finds the names of `#include`, `#include_next` and `__has_include`, in comments too.
_NAMED_HEADER = re.compile(rb'(?:include|INCLUDE)\w*[ \t(]*[<"]([^\n>"\0]+)')


class InstalledHeaders:
    """A folder, in the state that the stamps of its files stand for."""

    def __init__(self, folder: str, stamps: tuple[Stamp, ...]) -> None:
        self._folder = folder
        self._stamps = stamps

    @cached_property
    def digest(self) -> str:
        """A hash of the names and contents of all its files."""
        return self._remembered("contents", self._hash_contents)

    @cached_property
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
        for path, *_ in self._stamps:
            try:
                yield path.removeprefix(os.path.join(self._folder, "")), Path(path).read_bytes()
            except OSError as error:
                raise UncacheableError(f"an installed header cannot be read: {error}") from None

    def _remembered(self, question: str, work_out: Callable[[], str]) -> str:
        return remembered(default_cache().tiers, f"{question} of headers", lambda: self._stamps, work_out)


_last_seen: dict[str, InstalledHeaders] = {}


def installed_headers(folder: str, *, look_again: bool) -> InstalledHeaders:
    """Return the folder as this process last saw it, since a look at each file costs more than a hit does."""
    if look_again or folder not in _last_seen:
        _last_seen[folder] = _with_stamps(folder, tuple(sorted(stamps_under(folder))))
    return _last_seen[folder]


# The files are read again only if one of them has changed.
_with_stamps = functools.lru_cache(maxsize=16)(InstalledHeaders)
