"""Making the pack that `outputs.py` describes, of what a command has just written."""

import os
import re
from collections.abc import Sequence

from kernel_cache.cc.names import Names
from kernel_cache.cc.outputs import DEPFILE, MESSAGES, OUTPUT, OutputFile
from kernel_cache.cc.wrapping import layout_of
from kernel_cache.compiler.dependencies.movable_folders import MovableFolders
from kernel_cache.compiler.dependencies.reads import Reads
from kernel_cache.compiler.depfile import escape_path, parse_depfile
from kernel_cache.compiler.invocation import Output
from kernel_cache.compiler.recording.contents import is_opaque
from kernel_cache.errors import DamagedError, UncacheableError
from kernel_cache.pack.assemble import assemble
from kernel_cache.pack.files import MAX_BINARY_BYTES, read_file
from kernel_cache.pack.names import is_suffix
from kernel_cache.pack.pack import pack_of


def read_output(path: str) -> OutputFile:
    if os.path.islink(path) or not os.path.isfile(path):
        raise UncacheableError(f"its output {os.path.basename(path)} is not a plain file")
    try:
        data = read_file(path, MAX_BINARY_BYTES)
    except DamagedError as error:
        raise UncacheableError(str(error)) from None
    return OutputFile(path, data, bool(os.stat(path).st_mode & 0o100), bool(_prerequisites(data)))


def shaped_nothing(names: Names, files: Sequence[OutputFile], messages: Sequence[bytes], reads: Reads) -> bool:
    """Whether other names would have given the same files under those names, but for the depfile's target."""
    expected = [os.path.realpath(name) for name in (names.output, names.depfile) if name is not None]
    if [os.path.realpath(file.path) for file in files] != expected or files[0].is_depfile or is_opaque(files[0].data):
        return False
    if names.target is not None:
        rule_starts = tuple(os.fsencode(names.target + colon) for colon in (":", " :"))
        if not (files[1].is_depfile and files[1].data.startswith(rule_starts)):
            return False
    return not names.show_in([files[0].data, *messages], [*reads.absent, *reads.optional], reads.files)


def pack_outputs(
    label: str,
    files: Sequence[OutputFile],
    messages: Sequence[bytes],
    movable: MovableFolders,
    free_names: Names | None,
    family: str | None,
) -> Output:
    """`free_names` are the command's, if they shaped nothing."""
    described, contents, pinned = [], [], set()
    for number, file in enumerate(files):
        name = movable.names_of(file.path)[0] if free_names is None else (OUTPUT, DEPFILE)[number]
        described.append({"name": name, "executable": file.is_executable, "depfile": file.is_depfile})
        if not file.is_depfile:
            contents.append(file.data)
            continue
        text = os.fsdecode(file.data)
        if layout := layout_of(text, family):
            described[-1]["layout"] = layout
        if free_names is not None:
            text = text.removeprefix(free_names.target or "")
        contents.append(os.fsencode(movable.hide(text, escape_path)))
        # A file near a place and outside it has a second name, and its path no placeholder.
        pinned |= _places_near(_prerequisites(file.data), movable)
        pinned |= movable.spelt_in(contents[-1])
    extra = {f"output{number}": data for number, data in enumerate(contents) if number}
    for stream, data in zip(MESSAGES, messages, strict=True):
        if data:
            extra[stream] = os.fsencode(movable.hide(os.fsdecode(data)))
    suffix = os.path.splitext(files[0].path)[1]
    # `KernelPack.create` would first load all that knows the dialects of kernel JSON.
    pack = pack_of(assemble(label, contents[0], suffix if is_suffix(suffix) else ".bin", {"outputs": described}, extra))
    return Output(pack, "", [file.data for file in files if not file.is_depfile], pinned=frozenset(pinned))


def _prerequisites(data: bytes) -> list[str]:
    """Return the files that a depfile lists, and nothing for any other output."""
    is_a_rule = b"\0" not in data and re.match(rb"[^:]*:\s", data)
    listed = parse_depfile(os.fsdecode(data)) if is_a_rule else []
    return listed if all(map(os.path.exists, listed)) else []


def _places_near(paths: Sequence[str], movable: MovableFolders) -> set[str]:
    further_names = (movable.names_of(path)[1:] for path in paths if path.startswith("/"))
    return {movable.place_of(name) for names in further_names for name in names if ".." in name.split("/")}
