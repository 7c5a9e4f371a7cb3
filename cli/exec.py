"""`kcache exec`."""

import json
import os
import shutil
import signal
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any, TextIO

import click

from kernel_cache.errors import ArgumentError, explain_os_error
from kernel_cache.integrations.adapters.table import RUNTIMES
from kernel_cache.integrations.start.activation import split_names, why_unknown
from kernel_cache.integrations.start.features import adapter_of
from kernel_cache.pack.files import read_start, temporary_parent
from kernel_cache.runtime_names import PRESENCE_VARIABLE, RUNTIMES_VARIABLE
from kernel_cache.store import run_report
from kernel_cache.store.command_cache import fetching_for_commands
from kernel_cache.store.counters_file import CountersFile
from kernel_cache.store.run_log import RUN_VARIABLE, RunLog
from kernel_cache.store.settings import Settings
from kernel_cache.temporary import temporary_folder
from kernel_cache.units import format_duration

from .output import complain, count


@click.command("exec", context_settings={"allow_interspersed_args": False})
@click.option("--fail-on-miss", is_flag=True, help="Exit with 1 if anything was built or refused.")
@click.option(
    "--report", type=click.File("w", lazy=False), metavar="FILE", help="Write what each runtime did, as JSON."
)
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
@click.pass_obj
def exec_(directory: str | None, fail_on_miss: bool, report: TextIO | None, command: tuple[str, ...]) -> None:
    """Run a program with its kernel builds in kcache.

    That covers the runtimes that `kcache doctor` lists, or those that KCACHE_RUNTIMES names. It ends with one line on
    stderr that counts the hits and builds of the program and of all that it started, and exits with the program's
    status. The program's Python must have kcache installed.

    \b
    Examples:
      kcache --dir /var/cache/kernels exec -- python train.py
      kcache exec --fail-on-miss --report report.json -- python serve.py
    """
    settings = Settings(directory, {})  # a wrong setting shows now, and not deep in the program
    variables = {RUNTIMES_VARIABLE: os.environ.get(RUNTIMES_VARIABLE, "").strip() or "all"}
    runtimes = split_names(variables[RUNTIMES_VARIABLE])
    if mistake := why_unknown(runtimes):
        raise ArgumentError(f"{RUNTIMES_VARIABLE}: {mistake}")
    # The program may change its working directory.
    if not settings.is_per_user:
        variables["KCACHE_DIR"] = str(settings.directory)
    if settings.sources.get("layers") == "KCACHE_LAYERS":
        variables["KCACHE_LAYERS"] = os.pathsep.join(settings.layers)
    if os.path.isfile(key := os.environ.get("KCACHE_SIGNING_KEY", "")):
        variables["KCACHE_SIGNING_KEY"] = os.path.abspath(key)
    if settings.trusted_keys is not None:
        variables["KCACHE_TRUSTED_KEYS"] = os.pathsep.join(settings.trusted_keys.keys)
    cleanup = ExitStack()
    try:
        folder = cleanup.enter_context(temporary_folder(temporary_parent(), "kcache-run-"))
    except OSError:
        if fail_on_miss or report:
            raise
        # The program runs uncounted.
        raise SystemExit(_run(command, os.environ | variables | _variables_of(runtimes, None))) from None
    with cleanup:
        if settings.job is not None:  # this fetches ahead while the program is still starting
            variables |= cleanup.enter_context(fetching_for_commands(directory, folder))
        variables |= {RUN_VARIABLE: folder, PRESENCE_VARIABLE: f"{folder}/present"}
        status = _run(command, os.environ | variables | _variables_of(runtimes, folder))
        by_runtime = run_report.by_runtime(run_report.read_events(RunLog(folder)))
        failures = list(_failures(by_runtime))
        if not by_runtime and not os.path.exists(variables[PRESENCE_VARIABLE]):
            unseen = f"{command[0]} ran no Python that has kcache installed, so no runtime's builds were seen"
            if _is_python(command[0]):
                failures.append(unseen)
                if not fail_on_miss:
                    complain(unseen)
            elif fail_on_miss:  # it may be no Python job at all, so it passes
                complain(unseen)
        if fail_on_miss:
            for failure in failures:
                complain(f"--fail-on-miss: {failure}")
        complain(_summary(CountersFile(folder).read(), sum(len(each["refused"]) for each in by_runtime.values())))
    if report:
        report.write(json.dumps({"status": status, "compiled_nothing": not failures, "runtimes": by_runtime}, indent=2))
    raise SystemExit(status or int(fail_on_miss and bool(failures)))


def _failures(by_runtime: Mapping[str, Mapping[str, Any]]) -> Iterator[str]:
    """Yield each reason to think that the job compiled something, or wanted to."""
    for runtime, did in by_runtime.items():
        if did["builds"]:
            yield f"{runtime}: {count(did['builds'], 'build')}"
        if did["refused"]:
            yield f"{runtime}: {did['refused'][0]} was refused" + (", and others" if did["refused"][1:] else "")
        if uncacheable := [miss["name"] for miss in did["misses"] if miss["reason"] == "uncacheable"]:
            yield f"{runtime}: {uncacheable[0]} cannot be cached"
        for reason in did["unhooked"]:
            yield f"{runtime}: its builds were not seen: {reason}"


def _variables_of(runtimes: set[str], folder: str | None) -> dict[str, str]:
    """Return what the adapters that need no patch would set."""
    variables: dict[str, str] = {}
    for runtime in runtimes:
        if RUNTIMES[runtime].sets_variables:
            variables |= adapter_of(runtime).variables(folder)
    return variables


def _is_python(program: str) -> bool:
    """Whether it is an interpreter, or a script for one, as torchrun is."""
    if (path := shutil.which(program)) is None:
        return False
    first_line = read_start(path, 256).partition(b"\n")[0] if os.access(path, os.R_OK) else b""
    return os.path.basename(path).startswith("python") or (first_line.startswith(b"#!") and b"python" in first_line)


def _run(command: tuple[str, ...], variables: Mapping[str, str]) -> int:
    # If our parent ignores SIGCHLD, Linux would throw the program's status away.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    try:
        # Descriptors stay open: a launcher may have passed some to the program.
        program = subprocess.Popen(command, env=variables, close_fds=False)
    except OSError as error:
        complain(explain_os_error(error, command[0]))
        raise SystemExit(127 if isinstance(error, FileNotFoundError) else 126) from None

    def pass_on(number: int, _frame: object) -> None:
        if number not in (signal.SIGINT, signal.SIGQUIT) or not _is_in_foreground():
            program.send_signal(number)

    for name in ("SIGINT", "SIGQUIT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2"):
        signal.signal(getattr(signal, name), pass_on)
    status = program.wait()
    return 128 - status if status < 0 else status


def _is_in_foreground() -> bool:
    """Whether this is the terminal's foreground job. If so, the program has had its own Ctrl-C."""
    try:
        with open("/dev/tty", "rb") as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False


def _summary(totals: Mapping[str, int], refused: int) -> str:
    hits = sum(number for name, number in totals.items() if name.startswith("hits."))
    saved = totals.get("saved_ms", 0) / 1000
    time = "time saved unknown" if hits and not saved else f"{format_duration(saved)} saved"  # a bundle has no times
    refusals = f"{refused:,} refused, " if refused else ""
    return f"{count(hits, 'hit')}, {count(totals.get('builds', 0), 'build')}, {refusals}{time}"
