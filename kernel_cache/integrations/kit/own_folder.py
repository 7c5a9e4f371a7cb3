"""Putting an entry's files where a runtime looks for them, in a folder that its other processes read too."""

import os
import shutil
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path


def files_in(folder: Path) -> dict[str, bytes]:
    """Return the files of a folder by name. One that does not exist has none."""
    return {path.name: path.read_bytes() for path in folder.glob("*") if path.is_file()}


def place_file(path: Path, content: bytes) -> None:
    """Give a file this content in one step."""
    with suppress(FileNotFoundError):
        if path.read_bytes() == content:
            return
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".kcache-") as aside:
        Path(aside, path.name).write_bytes(content)
        os.replace(Path(aside, path.name), path)


def place_folder(folder: Path, files: Mapping[str, bytes]) -> None:
    """Make a folder appear with all of these files at once, so that no reader finds a part or a mix of two builds."""
    if files_in(folder) == files:
        return
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".kcache-") as aside:
        new = Path(aside, "new")
        new.mkdir()
        for name, content in files.items():
            (new / name).write_bytes(content)
        if files_in(folder) not in ({}, files):
            shutil.rmtree(folder, ignore_errors=True)
        try:
            new.rename(folder)
        except OSError:
            if files_in(folder) != files:  # else another process has just done the same
                raise
