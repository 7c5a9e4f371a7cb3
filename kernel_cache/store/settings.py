"""A cache's settings: from arguments, else the environment, else the directory's `kcache.toml`."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from kernel_cache.errors import ArgumentError, KernelCacheError, blaming, brief, without_passwords
from kernel_cache.pack.files import read_toml
from kernel_cache.units import parse_count, parse_duration, parse_size_to_keep, parse_switch

if TYPE_CHECKING:
    from kernel_cache.store.formats.signing import Signer, Trust
    from kernel_cache.store.remotes.url import RemoteUrl

SETTINGS_FILE = "kcache.toml"
DEFAULT_MAX_SIZE = 10 << 30
_LONGEST_JOB_NAME = 200
_TRUST = "KCACHE_TRUSTED_KEYS"
NO_HOME = "there is no home directory to keep a cache in: set KCACHE_DIR"


def _parse_layers(value: object) -> tuple[str, ...]:
    if "oci://" in str(value):
        raise ArgumentError("names an image, which is no folder; mount it as a volume, or use 'kcache import'")
    paths = without_passwords(value).split(os.pathsep) if isinstance(value, str) else value
    if isinstance(paths, os.PathLike):
        paths = [paths]
    if isinstance(paths, Iterable) and not isinstance(paths, Mapping):
        listed = list(paths)
        if all(isinstance(path, (str, os.PathLike)) and "\0" not in os.fspath(path) for path in listed):
            return tuple(os.path.expanduser(path) for path in listed if path)
    raise ArgumentError(f"{brief(value)} is not a list of directories and bundles")


def _absolute(path: str) -> str:
    try:
        return os.path.abspath(path)
    except FileNotFoundError:  # the working directory has gone, and using the path will say so
        return path


def _parse_remotes(value: object) -> tuple[RemoteUrl, ...]:
    texts = list(map(str, value)) if isinstance(value, (list, tuple)) else str(value).split()
    if " ".join(texts).lower() in ("", "none", "false"):
        return ()
    from kernel_cache.store.remotes.registry import parse_url  # noqa: PLC0415 (most caches have no remote)

    if len(texts) == 1:
        return (parse_url(texts[0]),)
    urls = []
    for number, text in enumerate(texts, 1):
        with blaming(f"URL {number} (a space starts another, so percent-encode one that does not)"):
            urls.append(parse_url(text))
    return tuple(urls)


def _parse_job(value: object) -> str | None:
    if len(os.fsencode(name := str(value).strip())) > _LONGEST_JOB_NAME:
        raise ArgumentError(f"{brief(value)} is too long for a job's name: at most {_LONGEST_JOB_NAME} bytes")
    return name or None


def _parse_signing_key(value: object) -> Signer | None:
    if not value:
        return None
    from kernel_cache.store.formats.signing import Signer  # noqa: PLC0415 (it needs cryptography)

    return Signer(str(value).strip())


def _parse_trusted_keys(value: object) -> Trust | None:
    if not value:
        return None
    from kernel_cache.store.formats.signing import Trust  # noqa: PLC0415 (it needs cryptography)

    if isinstance(value, str) and "-----" not in value:
        words = re.split(rf"[{os.pathsep},\n]|\s(?=ed25519-)", value)
    else:
        words = list(map(str, value if isinstance(value, Iterable) and not isinstance(value, str) else [value]))
    trust = Trust(word.strip() for word in words if word.strip())
    if not trust.keys:
        raise ArgumentError("names no key")
    return trust


def _parse_timeout(value: object) -> float:
    if not 0 < (seconds := parse_duration(value)) <= 86400:
        raise ArgumentError(f"{brief(value)} is not more than 0 and at most a day")
    return seconds


def trust_of(keys: object) -> Trust | None:
    """The trusted keys that are given, else those of the environment."""
    blamed, value = ("trusted_keys", keys) if keys is not None else (_TRUST, os.environ.get(_TRUST, "").strip())
    with blaming(blamed):
        return _parse_trusted_keys(value)


# Whoever can write a shared directory must not be able to choose these for its users.
NOT_IN_FILE = ("remote", "job", "signing_key", "trusted_keys", "recache")
PARSERS: Mapping[str, Callable[[object], Any]] = {
    "max_size": parse_size_to_keep,
    "max_entries": parse_count,
    "layers": _parse_layers,
    "remote": _parse_remotes,
    "remote_readonly": parse_switch,
    "remote_timeout": _parse_timeout,
    "job": _parse_job,
    "signing_key": _parse_signing_key,
    "trusted_keys": _parse_trusted_keys,
    "lock_timeout": parse_duration,
    "readonly": parse_switch,
    "no_compile": parse_switch,
    "recache": parse_switch,
    "disable": parse_switch,
    "strict": parse_switch,
}


class Settings:
    """The values in force, and in `sources` where each one that is not a default came from."""

    max_size: int | None = None  # None: the default if kcache created the directory. 0: no limit.
    max_entries: int = 0
    layers: tuple[str, ...] = ()
    remote: tuple[RemoteUrl, ...] = ()
    remote_readonly: bool = False
    remote_timeout: float = 10.0
    job: str | None = None
    signing_key: Signer | None = None
    trusted_keys: Trust | None = None
    lock_timeout: float = 600.0
    readonly: bool = False
    no_compile: bool = False
    recache: bool = False
    disable: bool = False
    strict: bool = False
    is_for_one_command: bool = False  # no setting, but the kind of process: see `command_cache.py`
    ignored: tuple[str, ...] = ()
    file_error: Exception | None = None  # why the directory's file could not be read; its limits are then unknown
    _is_variable_empty = False  # the directory is the usual one because KCACHE_DIR is set to nothing

    def __init__(self, directory: str | os.PathLike[str] | None, arguments: Mapping[str, object]) -> None:
        self.sources: dict[str, str] = {}
        self.directory = self._find_directory(directory)
        for name in PARSERS:
            variable = f"KCACHE_{name.upper()}"
            if arguments.get(name) is not None:
                self._set(name, arguments[name], "argument", name)
            elif os.environ.get(variable, "").strip():
                self._set(name, os.environ[variable], variable, variable)
        self._read_file()

    @property
    def is_per_user(self) -> bool:
        return "dir" not in self.sources

    def is_in_layer(self, path: str) -> bool:
        """Whether the nearest of the layers and the directory that holds `path` is a layer."""
        real = os.path.join(os.path.realpath(path), "")
        places = {os.path.join(os.path.realpath(layer), ""): True for layer in self.layers}
        places |= {os.path.join(os.path.realpath(self.directory), ""): False} if self.directory else {}
        return places.get(max((place for place in places if real.startswith(place)), key=len, default=""), False)

    def require_directory(self) -> str:
        if self.directory is None:
            raise KernelCacheError(NO_HOME)
        return self.directory

    def require_intended_directory(self) -> None:
        """Refuse to delete from the usual cache for want of another, as after `KCACHE_DIR=$UNSET`."""
        if self._is_variable_empty:
            advice = f"set it to the cache's directory, or unset it if you mean {self.directory}"
            raise ArgumentError(f"KCACHE_DIR is empty, so nothing is deleted or changed; {advice}")

    def refreshed(self) -> Settings:
        """A copy that has the directory's settings as they are now."""
        fresh = object.__new__(Settings)
        fresh.sources = {name: source for name, source in self.sources.items() if source != SETTINGS_FILE}
        vars(fresh).update({name: getattr(self, name) for name in fresh.sources if name in PARSERS})
        fresh.directory = self.directory
        fresh._read_file()
        return fresh

    def _read_file(self) -> None:
        """Names that the directory's file may not set are ignored."""
        if self.directory is None:
            return
        path = os.path.join(self.directory, SETTINGS_FILE)
        try:
            for name, value in read_toml(path).items():
                if name not in PARSERS or name in NOT_IN_FILE:
                    self.ignored += (name,)
                elif name not in self.sources:
                    try:
                        self._set(name, value, SETTINGS_FILE, f"{path}: {name}")
                    except ArgumentError as error:  # the other settings still hold
                        self.file_error = self.file_error or error
        except (FileNotFoundError, NotADirectoryError):
            pass
        except OSError as error:
            # A directory that cannot be entered has no settings; its first use will say what is wrong.
            if not isinstance(error, PermissionError) or os.path.lexists(path):
                self.file_error = error
        except KernelCacheError as error:
            self.file_error = error

    def _set(self, name: str, value: object, source: str, blamed: str) -> None:
        with blaming(blamed):
            parsed = PARSERS[name](value)
        if name == "layers":
            base = str(self.directory) if source == SETTINGS_FILE else ""
            parsed = tuple(_absolute(os.path.join(base, path)) for path in parsed)
        setattr(self, name, parsed)
        self.sources[name] = source

    def _find_directory(self, given: str | os.PathLike[str] | None) -> str | None:
        if given is not None and not os.fspath(given).strip():
            raise ArgumentError("the cache's directory is given as empty text; name one, or leave it out for the usual")
        self._is_variable_empty = given is None and os.environ.get("KCACHE_DIR") == ""
        for source, path in (("argument", given), ("KCACHE_DIR", os.environ.get("KCACHE_DIR"))):
            if path:
                self.sources["dir"] = source
                return _absolute(without_passwords(os.path.expanduser(path)))
        for base in (os.environ.get("XDG_CACHE_HOME", ""), os.path.expanduser("~/.cache")):
            if os.path.isabs(base):
                return os.path.join(base, "kcache")
        return None
