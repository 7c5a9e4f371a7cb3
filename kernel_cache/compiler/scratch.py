"""The private directory that a compiler runs in.

The project is reached through one link in it. So no path of this host gets into the output, and each path
that the compiler reports shows whether it belongs to the project, even one such as `../common/tile.h`.
"""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from kernel_cache.errors import CompileError, explain_os_error, printable
from kernel_cache.pack.files import MAX_BINARY_BYTES, read_file

ROOT_LINK = ".project"
SEARCH_PATH_VARIABLES = ("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH", "COMPILER_PATH")

# A compiler behind ccache can give a stale result, which we would then keep under the right key.
_NO_OTHER_CACHE = {"CCACHE_DISABLE": "1", "SCCACHE_RECACHE": "1", "BUILDCACHE_DISABLE": "1"}


def in_project(path: str) -> str:
    """A path that is absolute or relative to the project, as the compiler must be given it."""
    return os.path.join(ROOT_LINK, path)


def search_paths() -> dict[str, str]:
    """The variables that are set among `SEARCH_PATH_VARIABLES`, with each folder made absolute."""
    return {
        name: os.pathsep.join(map(os.path.abspath, value.split(os.pathsep)))
        for name in SEARCH_PATH_VARIABLES
        if (value := os.environ.get(name))
    }


class Scratch:
    def __init__(self, path: str, subject: str) -> None:
        self.path = path
        self._subject = subject

    def run(self, command: Sequence[str], variables: Mapping[str, str] | None = None) -> tuple[str, str]:
        """Run a program, with no shell, and return its stdout and stderr. Failure is a CompileError."""
        import subprocess

        environment = {
            **os.environ,
            **search_paths(),
            **_NO_OTHER_CACHE,
            "PWD": self.path,
            "TMPDIR": self.path,
            **(variables or {}),
        }
        try:
            result = subprocess.run(
                command, cwd=self.path, env=environment, stdin=subprocess.DEVNULL, capture_output=True
            )
        except OSError as error:
            raise self.failure(explain_os_error(error, command[0])) from error
        stdout, stderr = os.fsdecode(result.stdout), os.fsdecode(result.stderr)
        if code := result.returncode:
            ending = f"was killed by signal {-code}" if code < 0 else f"failed with status {code}"
            raise self.failure(f"{os.path.basename(command[0])} {ending}", stderr.strip() or stdout)
        return stdout, stderr

    def failure(self, summary: str, words: str = "") -> CompileError:
        return CompileError(f"{printable(f'{self._subject}: {summary}')}\n{self.tidy(words)}".strip())

    def tidy(self, words: str) -> str:
        """A compiler's messages with paths as the user wrote them, and without colour codes."""
        plain = re.sub(r"\x1b\[[0-9;]*[mK]", "", words)
        return plain.replace(f"{self.path}/", "").replace(f"{ROOT_LINK}/", "").strip()

    def read(self, name: str) -> bytes:
        try:
            return read_file(os.path.join(self.path, name), MAX_BINARY_BYTES)
        except FileNotFoundError:
            raise self.failure(f"the compiler succeeded but did not write {name}") from None

    def write(self, name: str, data: bytes) -> None:
        with open(os.path.join(self.path, name), "wb") as file:
            file.write(data)


@contextmanager
def open_scratch(subject: str, root: str | None) -> Iterator[Scratch]:
    import tempfile

    try:
        with tempfile.TemporaryDirectory(prefix="kcache-", ignore_cleanup_errors=True) as path:
            if root is not None:
                os.symlink(root, os.path.join(path, ROOT_LINK))
            yield Scratch(os.path.realpath(path), subject)
    except OSError as error:
        raise CompileError(printable(f"{subject}: {explain_os_error(error, 'scratch space')}")) from error
