"""Rules for the text that becomes part of a path, so that none of it leaves its directory."""

import os
import re

from kernel_cache.errors import ArgumentError, brief

# Leaves room under the usual limit of 255 for a suffix and a temporary file's tag.
MAX_NAME_BYTES = 200
MOST_LEVELS = 64  # of a path in a ZIP file or an image
FILES_SUFFIX = ".files"
RECORD_SUFFIX = ".deps"
# The label under which a compiled pair's `.info` is cached, since the entry's own holds its key's fields.
REQUEST_LABEL = "request.info"
BINARY_SUFFIXES = (".o", ".so", ".ptx", ".cubin", ".fatbin", ".hsaco", ".clbin", ".bin")
_RESERVED_SUFFIXES = (".json", ".info", FILES_SUFFIX, RECORD_SUFFIX, ".toml", ".tag")


def is_file_name(text: object) -> bool:
    """Whether `text` names a file directly inside a directory."""
    if not isinstance(text, str) or text in ("", ".", "..") or "/" in text or "\0" in text:
        return False
    try:
        return len(os.fsencode(text)) <= 255
    except UnicodeEncodeError:
        return False


def is_suffix(text: object) -> bool:
    """Whether `text` can end a binary's name. With one dot only, entry `a` cannot name a file of `a.b`."""
    if text in BINARY_SUFFIXES:
        return True
    return (
        isinstance(text, str)
        and re.fullmatch(r"\.[A-Za-z0-9_+-]{1,16}", text) is not None
        and text.lower() not in _RESERVED_SUFFIXES
    )


def is_record(file_name: str) -> bool:
    """Whether a file is named like a dependency record."""
    return file_name.endswith(RECORD_SUFFIX) and re.search(r"_[0-9a-f]{32}\.deps$", file_name) is not None


def is_skipped_folder(name: str) -> bool:
    """Whether a folder holds no entries: it is hidden, an entry's extra files, or TBE's scratch space."""
    return name.startswith((".", "kernel_meta_temp")) or name.endswith(FILES_SUFFIX)


def check_name(name: object) -> str:
    """Return an entry's name, a relative path without `.json`, or refuse one that would leave the tree."""
    if not isinstance(name, str):
        raise ArgumentError(f"an entry's name must be text, not {type(name).__name__}")
    if name.isascii() and name.isidentifier():
        return name
    if not all(is_file_name(part) and part[0] != "." for part in name.split("/")):
        raise ArgumentError(
            f"{brief(name)} is not an entry's name: it must be a relative path "
            "with no empty, hidden, overlong or '..' part"
        )
    return name


def check_new_name(name: object) -> str:
    """Like `check_name`, and also refuse a name that could not be written, or found again by a scan."""
    checked = check_name(name)
    *folders, stem = checked.split("/")
    if len(os.fsencode(stem)) > MAX_NAME_BYTES:
        raise ArgumentError(f"{brief(stem)} is too long for an entry's name: at most {MAX_NAME_BYTES} bytes")
    for folder in folders:
        if is_skipped_folder(folder):
            raise ArgumentError(f"{brief(checked)}: a folder named {folder!r} cannot hold entries")
    return checked


def check_stem(name: object) -> str:
    """Like `check_new_name`, for a name that has no folder."""
    checked = check_new_name(name)
    if "/" in checked:
        raise ArgumentError(f"{brief(checked)} is not a kernel's name: it holds a '/'")
    return checked
