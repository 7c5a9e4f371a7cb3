"""`kcache config` and `kcache doctor`."""

import os
from collections.abc import Iterator
from math import isfinite
from typing import TYPE_CHECKING, Any

import click

from kernel_cache.errors import ArgumentError, KernelCacheError, describe

from .output import complain, json_option, print_json, print_table, say

if TYPE_CHECKING:
    from kernel_cache.store.health import Health
    from kernel_cache.store.settings import Settings


@click.command()
@click.argument("words", metavar="[NAME[=VALUE]]...", nargs=-1)
@click.option("--unset", multiple=True, metavar="NAME", help="Remove a setting from the directory.")
@json_option
@click.pass_obj
def config(directory: str | None, words: tuple[str, ...], unset: tuple[str, ...], as_json: bool) -> None:
    """Show settings, or store them in the cache's directory.

    What is stored in its kcache.toml holds for every process that does not set its own value.

    \b
    Example:
      kcache --dir /shared/kernels config max_size=500G
    """
    from kernel_cache.store.directory import Directory
    from kernel_cache.store.settings import SETTINGS_FILE, Settings
    from kernel_cache.store.settings_file import change_settings, setting_name

    if len(words) == 2 and "=" not in "".join(words) and not _is_setting(words[1]):
        words = ("=".join(words),)  # NAME VALUE, as git takes it
    asked = {setting_name(name): value if equals else None for name, equals, value in (w.partition("=") for w in words)}
    changes: dict[str, str | None] = dict.fromkeys(map(setting_name, unset))
    changes |= {name: value for name, value in asked.items() if value is not None}
    settings = Settings(directory, {})
    if changes:
        change_settings(Directory(settings.require_directory(), private=settings.is_per_user), changes)
        settings = settings.refreshed()
    shown = {
        name: setting
        for name, setting in _in_force(settings).items()
        if name in asked or name in changes or not (asked or changes)
    }
    if as_json:
        print_json(shown)
    else:
        _print_settings(shown)
    for name, value in changes.items():
        if value is not None and (source := settings.sources.get(name, SETTINGS_FILE)) != SETTINGS_FILE:
            complain(f"{name} is stored, but {source} overrides it here")
    if settings.file_error:
        raise ArgumentError(describe(settings.file_error, SETTINGS_FILE))


@click.command()
@json_option
@click.pass_obj
def doctor(directory: str | None, as_json: bool) -> None:
    """Check the settings and the cache's directory.

    It exits with 1 if kernels cannot be cached as the settings ask.

    \b
    Example:
      kcache --dir /shared/kernels doctor
    """
    from dataclasses import asdict

    from kernel_cache.store.health import examine
    from kernel_cache.store.settings import Settings
    from kernel_cache.store.units import format_size

    settings = Settings(directory, {})
    health = examine(settings.require_directory())
    in_force = _in_force(settings)
    problems, notes = list(_problems(settings, health)), list(_notes(settings, health))
    if as_json:
        print_json({"settings": in_force, **asdict(health), "problems": problems, "notes": notes})
    else:
        answers = {True: "yes", False: "no", None: "unknown"}
        _print_settings(in_force)
        say()
        print_table(
            [
                ("exists", "yes" if health.exists else "not yet"),
                ("writable", answers[health.writable]),
                ("lockable", answers[health.lockable]),
                ("hard links", answers[health.hard_links]),
                ("file system", f"{health.file_system or 'unknown'} ({'network' if health.network else 'local'})"),
                ("free", "unknown" if health.free_bytes is None else format_size(health.free_bytes)),
                ("other writers", ", ".join(health.other_writers) or "none but root"),
            ]
        )
        for line in ["", *(f"problem: {each}" for each in problems), *(f"note: {each}" for each in notes)]:
            if problems or notes:
                say(line)
    if problems:
        raise SystemExit(1)


def _problems(settings: "Settings", health: "Health") -> Iterator[str]:
    from kernel_cache.store.tree import open_tree

    if settings.file_error:
        yield describe(settings.file_error, "kcache.toml")
    if not health.writable and not (settings.readonly or settings.disable):
        yield f"nothing can be stored: {health.cause}; set KCACHE_DIR, or KCACHE_READONLY=1 if that is meant"
    for layer in settings.layers:
        for verdict in open_tree(layer).listing().unlisted[:1] if not os.path.isdir(layer) else ():
            yield f"the layer {layer} is not a directory or a whole ZIP file: {verdict.reason}"
    if settings.remote is not None:
        from kernel_cache.store.remotes.connection import Connection

        try:
            Connection(settings.remote, settings.remote_timeout).call_briefly(lambda remote: remote.get("doctor.probe"))
        except KernelCacheError as error:
            yield f"the remote cannot be read: {error}"


def _notes(settings: "Settings", health: "Health") -> Iterator[str]:
    from kernel_cache.store.settings import SETTINGS_FILE

    if health.lockable is False:
        yield f"locks do not work ({health.cause}), so a kernel may be built more than once"
    elif health.network:
        yield "locks were tried from this host only; if other hosts do not see them, kernels are built more than once"
    if health.other_writers:
        yield "whoever can write here can make this user run their code"
    if settings.remote is not None and settings.trusted_keys is None:
        yield "whoever can write the remote can make this user run their code, unless KCACHE_TRUSTED_KEYS is set"
    if settings.ignored:
        yield f"{SETTINGS_FILE} has names that a directory cannot set: {', '.join(settings.ignored)}"


def _in_force(settings: "Settings") -> dict[str, dict[str, Any]]:
    from kernel_cache.store.directory import Directory
    from kernel_cache.store.limits import limits_of
    from kernel_cache.store.settings import PARSERS

    root = settings.require_directory()
    values: dict[str, Any] = {"dir": root} | {name: getattr(settings, name) for name in PARSERS}
    # Without credentials, and only the public half of the signing key.
    values["remote"] = settings.remote and str(settings.remote)
    values["signing_key"] = settings.signing_key and settings.signing_key.public_key
    values["trusted_keys"] = tuple(settings.trusted_keys.keys if settings.trusted_keys else ())
    limits = limits_of(settings, Directory(root, private=settings.is_per_user))
    values["max_size"], values["max_entries"] = (limit if isfinite(limit) else None for limit in limits)
    sources = {name: "--dir" if source == "argument" else source for name, source in settings.sources.items()}
    return {name: {"value": value, "source": sources.get(name, "default")} for name, value in values.items()}


def _print_settings(settings: dict[str, dict[str, Any]]) -> None:
    from kernel_cache.store.units import format_duration, format_size

    def spell(name: str, value: Any) -> str:
        if isinstance(value, bool):
            return "on" if value else "off"
        if value in (None, ()):
            return "none"
        if isinstance(value, tuple):
            return os.pathsep.join(value)
        return (
            format_size(value)
            if name == "max_size"
            else format_duration(value)
            if name.endswith("_timeout")
            else str(value)
        )

    print_table((name, spell(name, each["value"]), each["source"]) for name, each in settings.items())


def _is_setting(word: str) -> bool:
    from kernel_cache.store.settings import PARSERS

    return word.replace("-", "_") in PARSERS
