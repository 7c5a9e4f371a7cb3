"""What `kcache doctor` and `kcache config` report: the settings in force, and what is wrong with them."""

import os
from collections.abc import Iterator
from math import isfinite
from typing import Any

from kernel_cache.errors import KernelCacheError, describe, suggestion
from kernel_cache.log import LOG_VARIABLE
from kernel_cache.runtime_names import GATE_VARIABLE, RUN_VARIABLE, RUNTIMES_VARIABLE
from kernel_cache.store.local.directory import Directory
from kernel_cache.store.local.eviction import limits_of
from kernel_cache.store.local.probe import Health
from kernel_cache.store.remotes.connection import Connection
from kernel_cache.store.settings import PARSERS, SETTINGS_FILE, Settings
from kernel_cache.store.trees.open import open_tree

_VARIABLES = (
    "KCACHE_DIR",
    "KCACHE_WATCH",
    LOG_VARIABLE,
    RUNTIMES_VARIABLE,
    *(f"KCACHE_{name.upper()}" for name in PARSERS),
)
_SET_BY_KCACHE = (GATE_VARIABLE, RUN_VARIABLE, "KCACHE_INSIDE_BUILD")


def find_problems(settings: Settings, health: Health) -> Iterator[str]:
    if settings.file_error:
        yield describe(settings.file_error, SETTINGS_FILE)
    if not health.writable and not (settings.readonly or settings.disable):
        yield f"nothing can be stored: {health.cause}; set KCACHE_DIR, or KCACHE_READONLY=1 if that is meant"
    for layer in settings.layers:
        if not os.path.isdir(layer) and (reasons := list(open_tree(layer).listing().unlisted.values())):
            yield f"the layer {layer} is not a directory or a whole ZIP file: {reasons[0]}"
    for url in settings.remote:
        try:
            Connection(url, settings.remote_timeout).call_briefly(lambda remote: remote.check())
        except KernelCacheError as error:
            yield f"the remote cannot be read: {error}"


def find_notes(settings: Settings, health: Health) -> Iterator[str]:
    if health.lockable is False:
        yield f"locks do not work ({health.cause}), so a kernel may be built more than once"
    elif health.network:
        yield "locks were tried from this host only; if other hosts do not see them, kernels are built more than once"
    if health.other_writers:
        yield "whoever can write here can make this user run their code"
    if settings.remote and settings.trusted_keys is None:
        yield "whoever can write the remote can make this user run their code, unless KCACHE_TRUSTED_KEYS is set"
    has_limit = any(map(isfinite, limits_of(settings, Directory.of(settings))))
    if not (has_limit or settings.readonly or settings.disable):
        yield "the directory has no size limit, so it grows for ever; set one with: kcache config max_size=10G"
    if settings.job and not settings.remote:
        yield "KCACHE_JOB does nothing without KCACHE_REMOTE"
    for name in sorted(os.environ):
        if name.upper().startswith("KCACHE_") and name not in (*_VARIABLES, *_SET_BY_KCACHE):
            near = suggestion(name.upper()[len("KCACHE_") :], (known[len("KCACHE_") :] for known in _VARIABLES))
            yield f"{name} is set, but kcache has no such variable" + near.replace("'", "'KCACHE_", 1)
    if settings.ignored:
        yield f"{SETTINGS_FILE} has names that a directory cannot set: {', '.join(settings.ignored)}"


def settings_in_force(settings: Settings) -> dict[str, dict[str, Any]]:
    root = settings.require_directory()
    values: dict[str, Any] = {"dir": root} | {name: getattr(settings, name) for name in PARSERS}
    # Without credentials, and only the public half of the signing key.
    values["remote"] = " ".join(map(str, settings.remote)) or None
    values["signing_key"] = settings.signing_key and settings.signing_key.public_key
    values["trusted_keys"] = tuple(settings.trusted_keys.keys if settings.trusted_keys else ())
    limits = limits_of(settings, Directory.of(settings))
    values["max_size"], values["max_entries"] = (limit if isfinite(limit) else None for limit in limits)
    sources = {name: "--dir" if source == "argument" else source for name, source in settings.sources.items()}
    return {name: {"value": value, "source": sources.get(name, "default")} for name, value in values.items()}
