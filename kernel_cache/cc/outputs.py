"""A command's files and messages as one pack, and back.

The first file is the pack's binary. The JSON's `outputs` has each file's name from `places.py`, in order. A depfile
and the messages are stored with placeholders for places, so that another checkout gets its own paths in them.
"""

import os
import re
from collections.abc import Sequence
from contextlib import suppress

from kernel_cache.compiler.dependencies.places import Places
from kernel_cache.compiler.depfile import escape_path, parse_depfile
from kernel_cache.compiler.job import Output
from kernel_cache.errors import DamagedError, UncacheableError
from kernel_cache.pack.files import MAX_BINARY_BYTES, read_file
from kernel_cache.pack.names import is_suffix
from kernel_cache.pack.pack import KernelPack

MESSAGES = {"stdout": 1, "stderr": 2}


def pack_outputs(label: str, paths: Sequence[str], messages: Sequence[bytes], places: Places) -> Output:
    described, contents, binaries, pinned = [], [], [], set()
    for path in paths:
        data = _read_output(path)
        listed = _prerequisites(data)
        if listed:
            data = os.fsencode(places.hide(os.fsdecode(data), escape_path))
            # A file near a place and outside it has a second name, and its path no placeholder.
            pinned |= _places_near(listed, places)
            pinned |= places.spelt_in(data)
        else:
            binaries.append(data)
        name, is_executable = places.names_of(path)[0], bool(os.stat(path).st_mode & 0o100)
        described.append({"name": name, "executable": is_executable, "depfile": bool(listed)})
        contents.append(data)
    files = {f"output{number}": data for number, data in enumerate(contents) if number}
    for stream, data in zip(MESSAGES, messages, strict=True):
        if data:
            files[stream] = os.fsencode(places.hide(os.fsdecode(data)))
    suffix = os.path.splitext(paths[0])[1]
    pack = KernelPack.create(label, contents[0], suffix if is_suffix(suffix) else ".bin", {"outputs": described}, files)
    return Output(pack, "", binaries, pinned=frozenset(pinned))


def restore_files(pack: KernelPack, places: Places, first_path: str | None) -> None:
    """Write each file in one step. `first_path` replaces the first one's recorded name."""
    for number, described in enumerate(pack.metadata["outputs"]):
        data = pack.files[f"output{number}"] if number else pack.binary
        if described["depfile"]:
            data = os.fsencode(places.reveal(os.fsdecode(data), escape_path))
        path = first_path if first_path and not number else places.path_of(described["name"])
        aside = os.path.join(os.path.dirname(path), f".kcache-{os.urandom(8).hex()}")
        try:
            mode = 0o777 if described["executable"] else 0o666
            with open(os.open(aside, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
                file.write(data)
            os.replace(aside, path)
        finally:
            with suppress(FileNotFoundError):
                os.unlink(aside)


def restored_messages(pack: KernelPack, places: Places) -> dict[int, bytes]:
    """Return what the compiler printed, by descriptor."""
    texts = {number: os.fsdecode(pack.files[stream]) for stream, number in MESSAGES.items() if stream in pack.files}
    return {number: os.fsencode(places.reveal(text)) for number, text in texts.items()}


def _read_output(path: str) -> bytes:
    if os.path.islink(path) or not os.path.isfile(path):
        raise UncacheableError(f"its output {os.path.basename(path)} is not a plain file")
    try:
        return read_file(path, MAX_BINARY_BYTES)
    except DamagedError as error:
        raise UncacheableError(str(error)) from None


def _prerequisites(data: bytes) -> list[str]:
    """Return the files that a depfile lists, and nothing for any other output."""
    is_a_rule = b"\0" not in data and re.match(rb"[^:]*:\s", data)
    listed = parse_depfile(os.fsdecode(data)) if is_a_rule else []
    return listed if all(map(os.path.exists, listed)) else []


def _places_near(paths: Sequence[str], places: Places) -> set[str]:
    further_names = (places.names_of(path)[1:] for path in paths if path.startswith("/"))
    return {places.place_of(name) for names in further_names for name in names if ".." in name.split("/")}
