"""A command's files and messages as one pack, and back.

The first file is the pack's binary. The JSON's `outputs` has each file's name from `MovableFolders`, in order. A
depfile and the messages are stored with placeholders for folders, so that another checkout gets its own paths in
them. If the command's names shaped nothing, the files are named `$OUTPUT` and `$DEPFILE`, and the depfile lacks its
target.

Each of the `outputs` also says whether it is `executable` or a `depfile`. Those after the first are the extra files
`output1` and so on, beside `stdout` and `stderr`. In those two and in a depfile, a placeholder stands between two zero
bytes, followed by `!` if its links were resolved. A depfile with a `layout`, `gcc` or `clang`, is broken into lines
anew as that compiler does.
"""

import os
from hashlib import sha256
from typing import NamedTuple

from kernel_cache.cc.names import Names
from kernel_cache.cc.restore import show, write_output
from kernel_cache.cc.wrapping import wrapped
from kernel_cache.compiler.dependencies.movable_folders import ROOT, MovableFolders
from kernel_cache.compiler.depfile import escape_path
from kernel_cache.pack.names import FILES_SUFFIX
from kernel_cache.pack.pack import KernelPack

MESSAGES = {"stdout": 1, "stderr": 2}
OUTPUT, DEPFILE = "$OUTPUT", "$DEPFILE"


class OutputFile(NamedTuple):
    """A file to write. `stored_at` is the entry's file that has the same bytes, if there is one."""

    path: str
    data: bytes
    is_executable: bool
    is_depfile: bool
    stored_at: str | None = None

    def write(self) -> None:
        write_output(self.path, self.data, is_executable=self.is_executable)

    def source(self) -> bytes | tuple[str, int, str]:
        """Return how a receipt comes by the bytes."""
        return self.data if self.stored_at is None else (self.stored_at, len(self.data), sha256(self.data).hexdigest())


class Restoration(NamedTuple):
    """What a hit writes, and what it prints on each descriptor."""

    files: list[OutputFile]
    messages: list[tuple[int, bytes]]

    def write(self) -> None:
        for file in self.files:
            file.write()
        for stream, text in self.messages:
            show(stream, text)


def restoration_of(pack: KernelPack, movable: MovableFolders, names: Names | None) -> Restoration:
    base = (pack.path or "").removesuffix(".json")
    free = {} if names is None else {OUTPUT: names.output, DEPFILE: names.depfile}
    files = []
    for number, described in enumerate(pack.metadata["outputs"]):
        label, given = f"output{number}", free.get(described["name"])
        path = movable.path_of(described["name"]) if given is None else os.path.join(movable.path_of(ROOT), given)
        data = pack.files[label] if number else pack.binary
        if described["depfile"]:
            text = movable.reveal(os.fsdecode(data), escape_path)
            if names is not None and given is not None:
                text = f"{names.target}{text}"
            if "layout" in described:
                text = wrapped(text, described["layout"])
            files.append(OutputFile(path, os.fsencode(text), False, True))
        else:
            stored_at = f"{base}{FILES_SUFFIX}/{label}" if number else base + pack.suffix
            files.append(OutputFile(path, data, described["executable"], False, stored_at))
    texts = {number: os.fsdecode(pack.files[stream]) for stream, number in MESSAGES.items() if stream in pack.files}
    return Restoration(files, [(number, os.fsencode(movable.reveal(text))) for number, text in texts.items()])
