"""The names of a command's output and depfile, which are left out of its key where they shape nothing.

Two targets that share a source differ only in these, and CMake may spell the checkout's path in them.

They count for a link, a wrapper, a flag that names or hides a file, and a result that holds the name, cannot be
searched, or has a third file. The terminal and the language count only if the compiler printed anything.
"""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple


class Names(NamedTuple):
    """The output, and if there is a depfile, that and the target of its rule."""

    output: str
    depfile: str | None
    target: str | None

    def are_plain(self) -> bool:
        """Whether every compiler writes them as they stand, to a file and in a rule."""
        paths = [os.path.abspath(name) for name in (self.output, self.depfile) if name is not None]
        if len(set(paths)) < len(paths) or any(re.match("/proc/|/dev/(?!shm/)", path) for path in paths):
            return False
        if any(not name or name.startswith("-") for name in self if name is not None):
            return False
        # A rule has `$`, `#` and spaces escaped, and gcc takes `./` off.
        return self.target is None or not re.search(r"^\./|[\s$#:\\]", self.target)

    def show_in(self, outputs: Sequence[bytes], paths_tried: Iterable[str], inputs: Iterable[str]) -> bool:
        """Whether a compile has made something of them, as `k.gcda` is made of `k.o`.

        The name of a file that it read, such as `k.c`, is there whatever the output is called.
        """
        of_inputs = {os.fsencode(os.path.basename(path)) for path in inputs}
        tried = {os.fsencode(os.path.basename(path)) for path in paths_tried}
        for name in {os.fsencode(os.path.basename(path)) for path in (self.output, self.depfile) if path}:
            if b"." not in name and any(name in output for output in outputs):
                return True
            stem = os.path.splitext(name)[0]
            derived = {each for output in outputs for each in _names_with_stem(stem, output)}
            derived |= {each for each in tried if each.startswith(stem + b".")}
            if any(each.removesuffix(b".gch").removesuffix(b".pch") not in of_inputs for each in derived):
                return True
        return False


def _names_with_stem(stem: bytes, text: bytes) -> Iterator[bytes]:
    start = text.find(stem + b".")
    while start >= 0:
        if ending := re.match(rb"(\.[\w+-]+)+", text[start + len(stem) : start + len(stem) + 255]):
            yield stem + ending[0]
        start = text.find(stem + b".", start + 1)
