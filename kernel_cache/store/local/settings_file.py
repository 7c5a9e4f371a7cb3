"""Changing a directory's `kcache.toml`, keeping its comments and the names that we do not know."""

import os
from collections.abc import Mapping

import tomlkit

from kernel_cache.errors import ArgumentError, blaming, brief, suggestion
from kernel_cache.pack.files import MAX_TOML_BYTES, read_file, read_toml
from kernel_cache.pack.jsonio import decode_text
from kernel_cache.store.local.directory import Directory
from kernel_cache.store.local.locks import EntryLock
from kernel_cache.store.settings import NOT_IN_FILE, PARSERS, SETTINGS_FILE

_LOCK_WAIT_SECONDS = 5.0


def setting_name(text: str) -> str:
    """The setting that `max-size`, `max_size` or `KCACHE_MAX_SIZE` means."""
    name = text.strip().lower().replace("-", "_").removeprefix("kcache_")
    if name not in PARSERS:
        hint = suggestion(name, PARSERS) or f"; it can hold {', '.join(PARSERS)}"
        raise ArgumentError(f"{brief(text)} is not a setting of a directory{hint}")
    return name


def change_settings(directory: Directory, changes: Mapping[str, str | None]) -> None:
    """Set each name to its value, or with None remove it. Nothing is written unless all are valid."""
    values = {name: None if text is None else _toml_value(name, text) for name, text in changes.items()}
    path = os.path.join(directory.root, SETTINGS_FILE)
    with EntryLock(directory, ".settings") as lock:
        lock.acquire(_LOCK_WAIT_SECONDS)
        try:
            read_toml(path)  # for its errors: a file that we cannot read is not overwritten
            document = tomlkit.parse(decode_text(read_file(path, MAX_TOML_BYTES)))
        except FileNotFoundError:
            document = tomlkit.document()
        for name, value in values.items():
            if value is None:
                document.pop(name, None)
            else:
                document[name] = value
        directory.write_file(SETTINGS_FILE, tomlkit.dumps(document).encode())


def _toml_value(name: str, text: str) -> object:
    if name in NOT_IN_FILE:
        raise ArgumentError(f"{name}: a directory cannot set it for its users; set KCACHE_{name.upper()}")
    with blaming(name):
        value = PARSERS[name](text)
    if name == "layers":
        return [os.path.abspath(path) for path in value]
    # A size or a duration reads better as it was typed.
    return text.strip() if name in ("max_size", "lock_timeout", "remote_timeout") else value
