"""Running a compiler as if it had been started directly, while keeping a copy of what it prints."""

import os
import select
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from kernel_cache.cc.restore import show
from kernel_cache.compiler.processes import end_tree
from kernel_cache.compiler.scratch import Scratch

STDOUT, STDERR = 1, 2
_PASSED_ON = (signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGHUP)
_LOOK_EVERY_MILLISECONDS = 100


class Run(NamedTuple):
    """How a program ended, and what it printed."""

    status: int
    stdout: bytes
    stderr: bytes
    seconds: float = 0.0  # that the compiler would have taken by itself
    listing: bytes = b""  # what it printed for kcache, and not for the user


def run_compiler(
    scratch: Scratch, command: Sequence[str], variables: Mapping[str, str], listing_flags: Sequence[str]
) -> Run:
    """Run the user's command, and watch it. Where that fails, `listing_flags` make it print what it reads."""
    watched = Run(0, b"", b"")

    def start(watcher: list[str], environment: Mapping[str, str]) -> int:
        nonlocal watched
        watched = run_in_the_open(watcher, environment)
        return watched.status

    if (trace := scratch.watch(command, variables, (), start)) is not None:
        return watched._replace(status=trace.status, seconds=trace.seconds)
    environment = scratch.environment(variables)
    run = run_in_the_open([*command, *listing_flags], environment, watched, shows_stdout=not listing_flags)
    return run._replace(stdout=b"", listing=run.stdout) if listing_flags else run


def run_in_the_open(
    command: Sequence[str], environment: Mapping[str, str], earlier: Run | None = None, *, shows_stdout: bool = True
) -> Run:
    """Run the command with our stdin, descriptors and signals, and show what it prints as it comes.

    What an `earlier` run of it has shown is not shown twice.
    """
    stderr = _Channel(STDERR, earlier.stderr if earlier else b"")
    # Where both streams lead to one place, only one channel keeps their lines in order.
    is_one_stream = shows_stdout and os.path.sameopenfile(STDOUT, STDERR)
    stdout = stderr if is_one_stream else _Channel(STDOUT, earlier.stdout if earlier else b"", is_shown=shows_stdout)
    started = time.monotonic()
    # Descriptors stay open, since Make hands its job server to a compiler that way.
    process = subprocess.Popen(command, env=environment, stdout=stdout.writing, stderr=stderr.writing, close_fds=False)

    def pass_on(number: int, _frame: object) -> None:
        if number == signal.SIGTERM:
            end_tree(process)
        else:
            process.send_signal(number)

    heeded = [number for number in _PASSED_ON if signal.getsignal(number) != signal.SIG_IGN]
    before = {number: signal.signal(number, pass_on) for number in heeded}
    _copy_until_the_end(process, {channel.reading: channel for channel in (stdout, stderr)})
    status = process.wait()
    for number, handler in before.items():
        signal.signal(number, handler)
    return Run(status, b"" if is_one_stream else bytes(stdout.text), bytes(stderr.text), time.monotonic() - started)


class _Channel:
    """Stands for one of the build's streams. A compiler colours its messages only for a terminal, so it may be one."""

    def __init__(self, stream: int, shown_before: bytes, *, is_shown: bool = True) -> None:
        self.text = bytearray()
        self._stream, self._shown_before, self._is_shown = stream, shown_before, is_shown
        self.reading, self.writing = _terminal_like(stream) or os.pipe()

    def copy(self) -> bool:
        """Show what has come, and return whether more may come."""
        data = b""
        with suppress(OSError):  # a terminal ends with an error
            data = os.read(self.reading, 1 << 16)
        repeated = self._shown_before[: len(data)]
        if not data.startswith(repeated):
            repeated = self._shown_before = b""
        self._shown_before = self._shown_before[len(repeated) :]
        self.text += data
        if self._is_shown:
            show(self._stream, data[len(repeated) :])
        return bool(data)


def _copy_until_the_end(process: "subprocess.Popen[bytes]", channels: Mapping[int, _Channel]) -> None:
    waiting, still_open = select.poll(), set(channels)
    for channel in channels.values():
        os.close(channel.writing)
        waiting.register(channel.reading, select.POLLIN)
    while still_open:
        # This is asked first, so that the look after it sees all that the compiler has printed.
        has_ended = process.poll() is not None
        ready = waiting.poll(_LOOK_EVERY_MILLISECONDS)
        if has_ended and not ready:
            break  # a server that the compiler has started may keep the streams open for good
        for reading, _ in ready:
            if not channels[reading].copy():
                waiting.unregister(reading)
                still_open.remove(reading)
    for reading in channels:
        os.close(reading)


def _terminal_like(stream: int) -> tuple[int, int] | None:
    if not os.isatty(stream):
        return None
    import termios  # noqa: PLC0415 (few builds give a compiler a terminal)
    import tty  # noqa: PLC0415

    with suppress(OSError, termios.error):
        reading, writing = os.openpty()
        tty.setraw(writing)
        termios.tcsetwinsize(writing, termios.tcgetwinsize(stream))
        return reading, writing
    return None
