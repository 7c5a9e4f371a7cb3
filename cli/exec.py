"""`kcache exec`."""

import json
import os
import select
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import TextIO

import click

from kernel_cache.compiler.watch.seccomp import leave_no_core
from kernel_cache.errors import ArgumentError, explain_os_error
from kernel_cache.inheritance import end, inherited_environment
from kernel_cache.integrations.adapters.table import RUNTIMES
from kernel_cache.integrations.start.activation import split_names, why_unknown
from kernel_cache.integrations.start.features import adapter_of
from kernel_cache.integrations.start.own_caches import make_empty_caches
from kernel_cache.runtime_names import RUN_VARIABLE, RUNTIMES_VARIABLE
from kernel_cache.store.command_cache import fetching_for_commands
from kernel_cache.store.run_folder import run_folder
from kernel_cache.store.settings import Settings

from .gate import Verdict, doubts_about_hosts, finish_log
from .output import complain
from .program import Program

_STDERR_WAIT_SECONDS = 5.0


@click.command("exec", context_settings={"allow_interspersed_args": False})
@click.option("--fail-on-miss", is_flag=True, help="Exit with 1 unless a new node would compile nothing.")
@click.option(
    "--report", type=click.File("w", lazy=False), metavar="FILE", help="Write what each runtime did, as JSON."
)
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
@click.pass_obj
def exec_(directory: str | None, fail_on_miss: bool, report: TextIO | None, command: tuple[str, ...]) -> None:
    """Run a program with its kernel builds in kcache.

    That covers the runtimes that `kcache doctor` lists, or those that KCACHE_RUNTIMES names. It ends with one line on
    stderr that counts the hits and builds of the program and of all that it started, and then ends as the program
    did. The program's Python must have kcache installed.

    \b
    Examples:
      kcache --dir /var/cache/kernels exec -- python train.py
      kcache exec --fail-on-miss --report report.json -- python serve.py
    """
    settings = Settings(directory, {})  # a wrong setting shows now, and not deep in the program
    variables = _settings_for_program(settings)
    variables |= _variables_of_adapters(variables[RUNTIMES_VARIABLE])
    program = Program(command)
    if fail_on_miss:
        program.keep_track_of_processes()
    with ExitStack() as cleanup:
        try:
            folder = cleanup.enter_context(run_folder())
            variables[RUN_VARIABLE] = folder
            if fail_on_miss:
                variables |= make_empty_caches(folder)
            if settings.job is not None:  # this fetches ahead while the program is still starting
                variables |= cleanup.enter_context(fetching_for_commands(directory, folder))
        except OSError as error:
            status = _run(program, variables, report)
            verdict = Verdict(
                {}, [f"it has nowhere for its notes: {explain_os_error(error, 'TMPDIR')}"], has_all_notes=False
            )
        else:
            status = _run(program, variables, report)
            left_running = program.left_running() if fail_on_miss and status == 0 else []
            if (warning := finish_log(folder, command[0], fail_on_miss)) and not fail_on_miss:
                _tell(warning)
            verdict = Verdict.of_run(folder)
            verdict.doubts += [f"{name} is still running" for name in dict.fromkeys(left_running)]
            verdict.doubts += doubts_about_hosts(command[0])

    failures = verdict.failures()
    if fail_on_miss:
        _tell(*(f"--fail-on-miss: {failure}" for failure in failures))
    is_report_lost = report is not None and not _write_report(report, status, verdict)
    _tell(verdict.last_line())
    with suppress(OSError):
        leave_no_core()  # ours would take the place of the program's
    end(status or int(is_report_lost or (fail_on_miss and bool(failures))))


def _settings_for_program(settings: Settings) -> dict[str, str]:
    variables = {RUNTIMES_VARIABLE: os.environ.get(RUNTIMES_VARIABLE, "").strip() or "all"}
    if mistake := why_unknown(split_names(variables[RUNTIMES_VARIABLE])):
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
    return variables


def _variables_of_adapters(chosen: str) -> dict[str, str]:
    """These need no patch, and so reach a program that lacks kcache."""
    variables: dict[str, str] = {}
    for runtime in split_names(chosen):
        if RUNTIMES[runtime].sets_variables:
            variables |= adapter_of(runtime).variables()
    return variables


def _run(program: Program, variables: Mapping[str, str], report: TextIO | None) -> int:
    environment = inherited_environment() | {os.fsencode(name): os.fsencode(text) for name, text in variables.items()}
    try:
        return program.run(environment, needs_stdout=report is not None and report.fileno() == 1)
    except OSError as error:
        _tell(explain_os_error(error, "the program"))
        return 127 if isinstance(error, FileNotFoundError) else 126


def _write_report(report: TextIO, status: int, verdict: Verdict) -> bool:
    """Return whether it was written. A death by signal has the status that a shell would give it."""
    failures = verdict.failures()
    facts = {"status": 128 - status if status < 0 else status, "compiled_nothing": not failures, "failures": failures}
    try:
        if report.fileno() != 1 and os.fstat(report.fileno()).st_nlink == 0:  # the job has emptied its folder
            report = open(report.name, "w")  # noqa: SIM115 (the process is about to end)
        report.write(json.dumps(facts | {"runtimes": verdict.runtimes}, indent=2) + "\n")
        report.flush()
    except OSError as error:
        _tell(explain_os_error(error, report.name))
        return False
    return True


def _tell(*lines: str) -> None:
    """A stderr that is full, closed or no longer read must not change how the job ends."""
    with suppress(OSError):
        for line in lines:
            if not select.select([], [2], [], _STDERR_WAIT_SECONDS)[1]:
                return
            complain(line)
