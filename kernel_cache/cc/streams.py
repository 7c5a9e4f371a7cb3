"""Running a compiler as if it had been started directly, while keeping a copy of what it prints."""

import os
import select
import signal
import subprocess
import tty
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from kernel_cache.compiler.processes import end_tree
from kernel_cache.compiler.scratch import Scratch

STDOUT, STDERR = 1, 2
_PASSED_ON = (signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGHUP)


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
    """Run the user's command, and watch it. Where that is refused, `listing_flags` make it print what it reads."""
    environment = scratch.environment(variables)
    runs: list[Run] = []

    def start(watcher: list[str]) -> int:
        runs.append(run_in_the_open(watcher, environment))
        return runs[-1].status

    if (trace := scratch.watch(command, variables, (), start)) is not None:
        return runs[-1]._replace(status=trace.status)
    run = run_in_the_open([*command, *listing_flags], environment, shows_stdout=not listing_flags)
    return run._replace(stdout=b"", listing=run.stdout) if listing_flags else run


def run_in_the_open(command: Sequence[str], environment: Mapping[str, str], *, shows_stdout: bool = True) -> Run:
    """Run the command with our stdin, descriptors and signals, and show what it prints as it comes."""
    streams = {stream: _channel_like(stream) for stream in (STDOUT, STDERR)}
    printed = {stream: bytearray() for stream in streams}
    # Descriptors stay open, since Make hands its job server to a compiler that way.
    process = subprocess.Popen(
        command, env=environment, stdout=streams[STDOUT][1], stderr=streams[STDERR][1], close_fds=False
    )

    def pass_on(number: int, _frame: object) -> None:
        if number == signal.SIGTERM:
            end_tree(process)
        else:
            process.send_signal(number)

    heeded = [number for number in _PASSED_ON if signal.getsignal(number) != signal.SIG_IGN]
    before = {number: signal.signal(number, pass_on) for number in heeded}
    waiting = {reading: stream for stream, (reading, _) in streams.items()}
    for _, writing in streams.values():
        os.close(writing)
    while waiting:
        # This is asked first, so that the look after it sees all that the compiler has printed.
        has_ended = process.poll() is not None
        ready = select.select(list(waiting), [], [], 0.1)[0]
        if has_ended and not ready:
            break  # a server that the compiler has started may keep the streams open for good
        for reading in ready:
            data = b""
            with suppress(OSError):  # a terminal ends with an error
                data = os.read(reading, 1 << 16)
            printed[waiting[reading]] += data
            if shows_stdout or waiting[reading] == STDERR:
                show(waiting[reading], data)
            if not data:
                del waiting[reading]
    status = process.wait()
    for number, handler in before.items():
        signal.signal(number, handler)
    for reading, _ in streams.values():
        os.close(reading)
    return Run(status, bytes(printed[STDOUT]), bytes(printed[STDERR]))


def show(stream: int, data: bytes) -> None:
    with suppress(OSError), open(stream, "wb", closefd=False) as file:
        file.write(data)


def _channel_like(stream: int) -> tuple[int, int]:
    """A compiler colours its messages only for a terminal."""
    if os.isatty(stream):
        with suppress(OSError):
            reading, writing = os.openpty()
            tty.setraw(writing)
            return reading, writing
    return os.pipe()
