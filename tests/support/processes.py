"""Real child processes for tests, and faults injected at the cache's file calls."""

import fcntl
import multiprocessing
import os
import signal
import subprocess
import sys
import time
import traceback
from contextlib import contextmanager
from unittest import mock

from kernel_cache import KernelPack

FORK = multiprocessing.get_context("fork")
# Long enough never to pass on a slow machine. It turns a hang into a failure; it does not measure speed.
PATIENCE = 120


class Child:
    """Runs a function in a forked process. `result` returns its value, or fails with its traceback."""

    def __init__(self, function, *arguments):
        self._reader, writer = FORK.Pipe(duplex=False)

        def run():
            try:
                writer.send((True, function(*arguments)))
            except BaseException:
                writer.send((False, traceback.format_exc()))

        self.process = FORK.Process(target=run)
        self.process.start()
        writer.close()

    def result(self):
        """None if the child was killed."""
        try:
            assert self._reader.poll(PATIENCE), "the child hangs"
            succeeded, value = self._reader.recv()
            self.process.join(PATIENCE)
        except EOFError:
            succeeded, value = True, None
        finally:
            self.kill()
        assert succeeded, value
        return value

    def kill(self):
        self.process.kill()
        self.process.join()
        self._reader.close()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()


def together(count, function):
    """Run `function(index)` in `count` processes that start at the same moment."""
    barrier = FORK.Barrier(count)

    def start(index):
        barrier.wait(PATIENCE)
        return function(index)

    children = [Child(start, index) for index in range(count)]
    try:
        return [child.result() for child in children]
    finally:
        for child in children:
            child.kill()


def tagged_pack(tag):
    """A pack whose every part names `tag`, so that a mix of two builds shows."""
    text = str(tag).encode()
    return KernelPack.create("kernel", text * 20, metadata={"tag": str(tag)}, files={"a": text, "b": text * 2})


def tag_of(pack):
    tag = pack.metadata["tag"]
    whole = tagged_pack(tag)
    assert (pack.binary, dict(pack.files)) == (whole.binary, dict(whole.files)), "a mixed entry"
    return tag


def kill_self(*_):
    os.kill(os.getpid(), signal.SIGKILL)


_BY_PATH = ("open", "stat", "lstat", "link", "rename", "unlink", "mkdir", "rmdir", "utime", "scandir", "listdir")
_BY_DESCRIPTOR = ("read", "pread", "write", "pwrite", "fstat", "ftruncate", "close")


@contextmanager
def at_each_file_call(folder, hook):
    """Call `hook(index, name)` at each file call under `folder`. If it raises, the call fails."""
    descriptors = set()
    calls = []

    def wrap(module, name):
        real = getattr(module, name)

        def wrapper(target, *arguments, **keywords):
            ours = target in descriptors if isinstance(target, int) else os.fsdecode(target).startswith(str(folder))
            if not ours:
                return real(target, *arguments, **keywords)
            calls.append(name)
            if name == "close":  # Linux frees the descriptor even when close fails
                descriptors.discard(target)
                real(target)
                return hook(len(calls) - 1, name)
            hook(len(calls) - 1, name)
            result = real(target, *arguments, **keywords)
            if name == "open":
                descriptors.add(result)
            return result

        return wrapper

    patched_os = {name: wrap(os, name) for name in _BY_PATH + _BY_DESCRIPTOR}
    with mock.patch.multiple(os, **patched_os), mock.patch.object(fcntl, "flock", wrap(fcntl, "flock")):
        yield calls


def eventually(is_true, pause=0.02):
    """Wait for something that another thread or process does."""
    deadline = time.monotonic() + PATIENCE
    while not is_true():
        assert time.monotonic() < deadline, "it did not happen"
        time.sleep(pause)


def run_with_kcache(*command, status=0, **options):
    """Run a build tool that finds `kcache` on PATH, and return all that it prints."""
    options.setdefault("env", os.environ | {"PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"})
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)
    assert result.returncode == status, result.stdout
    return result.stdout
