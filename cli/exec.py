"""`kcache exec`."""

import os
from collections.abc import Mapping

import click

from kernel_cache.errors import explain_os_error

from .output import complain, count

_TRITON_MANAGER = "kernel_cache.integrations.triton:CacheManager"


@click.command("exec", context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
@click.pass_obj
def exec_(directory: str | None, command: tuple[str, ...]) -> None:
    """Run a program with Triton's cache in kcache.

    It ends with one line on stderr that counts the hits and builds of the program and of all that it started,
    and exits with the program's status. The program's Python must have kcache installed.

    \b
    Example:
      kcache --dir /var/cache/kernels exec -- python train.py
    """
    import tempfile

    from kernel_cache.store.counters import RUN_VARIABLE
    from kernel_cache.store.settings import Settings
    from kernel_cache.store.tally import Tally

    settings = Settings(directory, {})  # a wrong setting shows now, and not deep in the program
    variables = {"TRITON_CACHE_MANAGER": _TRITON_MANAGER}
    # The program may change its working directory.
    if not settings.is_per_user:
        variables["KCACHE_DIR"] = str(settings.directory)
    if settings.sources.get("layers") == "KCACHE_LAYERS":
        variables["KCACHE_LAYERS"] = os.pathsep.join(settings.layers)
    if os.path.isfile(key := os.environ.get("KCACHE_SIGNING_KEY", "")):
        variables["KCACHE_SIGNING_KEY"] = os.path.abspath(key)
    if settings.trusted_keys is not None:
        variables["KCACHE_TRUSTED_KEYS"] = os.pathsep.join(settings.trusted_keys.keys)
    try:
        counts = tempfile.TemporaryDirectory(prefix="kcache-run-", ignore_cleanup_errors=True)
    except OSError:  # then the program runs uncounted
        raise SystemExit(_run(command, os.environ | variables)) from None
    with counts as folder:
        status = _run(command, os.environ | variables | {RUN_VARIABLE: folder})
        complain(_summary(Tally(folder).read()))
    raise SystemExit(status)


def _run(command: tuple[str, ...], variables: Mapping[str, str]) -> int:
    import signal
    import subprocess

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
    """If so, the terminal has sent Ctrl-C to the program too."""
    try:
        with open("/dev/tty", "rb") as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False


def _summary(totals: Mapping[str, int]) -> str:
    from kernel_cache.store.units import format_duration

    hits = sum(number for name, number in totals.items() if name.startswith("hits."))
    saved = totals.get("saved_ms", 0) / 1000
    time = "time saved unknown" if hits and not saved else f"{format_duration(saved)} saved"  # a bundle has no times
    return f"{count(hits, 'hit')}, {count(totals.get('builds', 0), 'build')}, {time}"
