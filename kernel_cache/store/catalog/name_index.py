"""Finding the entries that a pattern means, without a pass over all the names for each pattern."""

import re
from collections import defaultdict
from collections.abc import Iterable
from fnmatch import fnmatchcase

from kernel_cache.errors import KernelCacheError
from kernel_cache.forks import cached_property
from kernel_cache.store.key import label_of


class NameIndex:
    """The names of one catalog, by label, by folder and by last part. Only a glob is compared with every name."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names = dict.fromkeys(names)

    def matches(self, pattern: str, *, is_narrow: bool) -> list[str]:
        """Return all that the pattern could mean, or if the choice `is_narrow`, only its first meaning."""
        if pattern in self._names:
            return [pattern]
        builds = self._by_label.get(pattern, [])
        inside = self._by_folder.get(pattern.rstrip("/"), [])
        globbed = self._globbed(pattern)
        if not is_narrow and (builds or inside or globbed):
            return builds + inside + globbed
        in_a_folder = self._by_last_part.get(pattern, [])
        if len(in_a_folder) > 1:
            raise KernelCacheError(
                f"{pattern!r} is in {len(in_a_folder)} folders; name one of: {', '.join(in_a_folder)}"
            )
        return in_a_folder or builds or self._builds_that_start(pattern) or inside or globbed

    def _globbed(self, pattern: str) -> list[str]:
        if not set(pattern) & set("*?["):
            return []
        return [
            name
            for label, names in self._by_label.items()
            for name in names
            if fnmatchcase(name, pattern) or fnmatchcase(label, pattern)
        ]

    def _builds_that_start(self, start: str) -> list[str]:
        """Six digits of a digest are needed at least, or `conv_1` would often pass for a build of `conv`."""
        shortened = re.fullmatch(r"(.+)_([0-9a-f]{6})[0-9a-f]{0,25}", start)
        if shortened is None:
            return []
        return [name for name in self._by_first_digits.get(shortened.group(1, 2), []) if name.startswith(start)]

    @cached_property
    def _by_label(self) -> dict[str, list[str]]:
        found = defaultdict(list)
        for name in self._names:
            found[label_of(name)].append(name)
        return found

    @cached_property
    def _by_first_digits(self) -> dict[tuple[str, ...], list[str]]:
        found = defaultdict[tuple[str, ...], list[str]](list)
        for label, names in self._by_label.items():
            for name in names:
                found[label, name.removeprefix(label + "_")[:6]].append(name)
        return found

    @cached_property
    def _by_folder(self) -> dict[str, list[str]]:
        found = defaultdict(list)
        for name in self._names:
            folder = name
            while folder := folder.rpartition("/")[0]:
                found[folder].append(name)
        return found

    @cached_property
    def _by_last_part(self) -> dict[str, list[str]]:
        found = defaultdict(list)
        for name in self._names:
            found[name.rpartition("/")[2]].append(name)
        return found
