"""`kcache config` and `kcache doctor`."""

import os
from dataclasses import asdict
from typing import Any

import click

from kernel_cache.compiler.watch.trace import why_refused
from kernel_cache.errors import ArgumentError, describe
from kernel_cache.integrations.start.survey import note_on_bytecode, survey_runtimes
from kernel_cache.store.doctor import find_notes, find_problems, settings_in_force
from kernel_cache.store.local.directory import Directory
from kernel_cache.store.local.probe import examine
from kernel_cache.store.local.settings_file import change_settings, setting_name
from kernel_cache.store.settings import PARSERS, SETTINGS_FILE, Settings
from kernel_cache.units import format_duration, format_size

from .output import complain, json_option, print_json, print_table, say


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
    if len(words) == 2 and "=" not in "".join(words) and words[1].replace("-", "_") not in PARSERS:
        words = ("=".join(words),)  # NAME VALUE, as git takes it
    asked = {setting_name(name): value if equals else None for name, equals, value in (w.partition("=") for w in words)}
    changes: dict[str, str | None] = dict.fromkeys(map(setting_name, unset))
    changes |= {name: value for name, value in asked.items() if value is not None}
    named, settings = {*asked, *changes}, Settings(directory, {})
    if changes:
        settings.require_intended_directory()
        change_settings(Directory.of(settings), changes)
        settings = settings.refreshed()
    shown = {name: each for name, each in settings_in_force(settings).items() if name in named or not named}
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
@click.option("--import", "may_import", is_flag=True, help="Import each runtime, to see whether every patch fits.")
@json_option
@click.pass_obj
def doctor(directory: str | None, may_import: bool, as_json: bool) -> None:
    """Check the settings and the cache's directory.

    It exits with 1 if kernels cannot be cached as the settings ask.

    \b
    Example:
      kcache --dir /shared/kernels doctor
    """
    settings = Settings(directory, {})
    health = examine(settings.require_directory())
    in_force = settings_in_force(settings)
    problems, notes = list(find_problems(settings, health)), list(find_notes(settings, health))
    if refusal := why_refused():
        notes.append(
            f"compilers cannot be watched here ({refusal}), so plain gcc, clang and nvcc builds are cached by their "
            "depfiles, and wrappers, commands and flags that hide files are compiled every time"
        )
    runtimes = survey_runtimes(may_import=may_import)
    for each in runtimes:
        if each["problem"]:
            outcome = "is hooked only in part" if each["hooked"] else "keeps its own cache"
            notes.append(f"{each['name']} {outcome}: {each['problem']}")
    if not may_import and any(each["is_newer_than_tested"] for each in runtimes):
        notes.append("to see which features fit a runtime that is newer than tested, run: kcache doctor --import")
    if note := note_on_bytecode(runtimes):
        notes.append(note)
    if as_json:
        print_json(
            {
                "settings": in_force,
                **asdict(health),
                "watchable": not refusal,
                "runtimes": runtimes,
                "problems": problems,
                "notes": notes,
            }
        )
    else:
        answers = {True: "yes", False: "no", None: "unknown"}
        _print_settings(in_force)
        say()
        rows = [
            ("exists", "yes" if health.exists else "not yet"),
            ("writable", answers[health.writable]),
            ("lockable", answers[health.lockable]),
            ("hard links", answers[health.hard_links]),
            ("watchable", answers[not refusal]),
            ("file system", f"{health.file_system or 'unknown'} ({'network' if health.network else 'local'})"),
            ("free", "unknown" if health.free_bytes is None else format_size(health.free_bytes)),
            ("other writers", ", ".join(health.other_writers) or "none but root"),
        ]
        print_table(rows)
        if runtimes:
            say()
            print_table((each["name"], each["version"] or "", _hooked(each)) for each in runtimes)
        remarks = [*(f"problem: {each}" for each in problems), *(f"note: {each}" for each in notes)]
        if remarks:
            say()
        for line in remarks:
            say(line)
    if problems:
        raise SystemExit(1)


def _hooked(runtime: dict[str, Any]) -> str:
    if not runtime["hooked"]:
        return "not hooked"
    state = "hooked" if runtime["is_on"] else "under kcache exec"
    remark = " (newer than tested)" if runtime["is_newer_than_tested"] else ""
    return f"{state}: {runtime['hooked']}{remark}"


def _print_settings(settings: dict[str, dict[str, Any]]) -> None:
    def spell(name: str, value: Any) -> str:
        if isinstance(value, bool):
            return "on" if value else "off"
        if value in (None, ()):
            return "none"
        if isinstance(value, tuple):
            return os.pathsep.join(value)
        if name == "max_size":
            return format_size(value)
        return format_duration(value) if name.endswith("_timeout") else str(value)

    print_table((name, spell(name, each["value"]), each["source"]) for name, each in settings.items())
