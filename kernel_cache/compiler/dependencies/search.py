"""Searching the files that a build read, some of which are too large to read whole."""

import mmap
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from kernel_cache.compiler.dependencies.movable_folders import MovableFolders
from kernel_cache.compiler.host import Host
from kernel_cache.pack.files import READ_FLAGS
from kernel_cache.store.formats.deps import Group

Searchable = bytes | mmap.mmap


def paths_read(host: Host, movable: MovableFolders, group: Group) -> list[str]:
    """Return where this host has the group's files and programs."""
    programs = (host.which(name) for name in group["programs"] if not name.startswith("$"))
    return [*map(movable.path_of, group["files"]), *filter(None, programs)]


@contextmanager
def searchable(path: str) -> Iterator[Searchable]:
    """Yield a file's bytes. One that cannot be read has none."""
    with ExitStack() as stack:
        data: Searchable
        try:
            file = stack.enter_context(open(os.open(path, READ_FLAGS), "rb"))
            if os.fstat(file.fileno()).st_size < 1 << 20:
                data = file.read()
            else:
                data = stack.enter_context(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))
        except (OSError, ValueError):
            data = b""
        yield data
