"""The private directory that a compiler runs in.

The project is reached through one link in it. So no path of this host gets into the output, and each path
that the compiler reports shows whether it belongs to the project, even one such as `../common/tile.h`.
"""

import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from kernel_cache.compiler.host import INSIDE_VARIABLE, is_launcher
from kernel_cache.compiler.watch.events import FROM_FOLDER
from kernel_cache.errors import CompileError, DamagedError, WatchRefusedError, explain_os_error, printable
from kernel_cache.forks import cached_property
from kernel_cache.runtime_names import RUNTIMES_VARIABLE

if TYPE_CHECKING:
    from kernel_cache.compiler.watch.trace import RunWatcher, Trace

ROOT_LINK = ".project"
SEARCH_PATH_VARIABLES = ("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH", "COMPILER_PATH")
# In a question for a compiler, a word that starts so stands for an empty file in the scratch directory.
STAND_IN = "\0stand-in"

# A compiler that answers from another cache reads nothing that we can see, and its answer may be stale.
_NO_OTHER_CACHE = {"CCACHE_DISABLE": "1", "BUILDCACHE_DISABLE": "1", "SCCACHE_RECACHE": "1", "CUDA_CACHE_DISABLE": "1"}
_MOST_LINKS = 8


def in_project(path: str) -> str:
    """A path that is absolute or relative to the project, as the compiler must be given it."""
    return os.path.join(ROOT_LINK, path)


def search_paths() -> dict[str, str]:
    """The variables that are set among `SEARCH_PATH_VARIABLES`, with each folder made absolute."""
    folders = {name: os.environ[name].split(os.pathsep) for name in SEARCH_PATH_VARIABLES if os.environ.get(name)}
    return {name: os.pathsep.join(map(os.path.abspath, each)) for name, each in folders.items()}


def path_without_launchers() -> str:
    """Return PATH without the folders that hold only links to kcache-cc, which a compiler's helpers must not start."""

    def has_only_launchers(folder: str) -> bool:
        try:
            with os.scandir(folder) as entries:
                return is_launcher(next(entries).path) and all(is_launcher(entry.path) for entry in entries)
        except (OSError, StopIteration):
            return False

    return os.pathsep.join(folder for folder in os.get_exec_path() if not has_only_launchers(folder))


class Scratch:
    """Runs programs for one invocation, and words their failures. `traces` are those of the ones that were watched."""

    def __init__(self, path: str, subject: str, root: str | None, runs_in_root: bool) -> None:
        self.path = path
        self.working_folder = root if root and runs_in_root else path
        self.traces: list[Trace] = []
        self.refusal: str | None = None  # why nothing can be watched
        self._name = os.path.basename(path)
        self._subject = subject
        self._root = root
        self._links: dict[str, str] = {}
        self._link_names = {ROOT_LINK}
        if root is not None:
            os.symlink(root, f"{path}/{ROOT_LINK}")
            self._links[f"{path}/{ROOT_LINK}"] = root.rstrip("/") + FROM_FOLDER[:-1]

    @cached_property
    def _search_path(self) -> str:
        return path_without_launchers()

    def environment(self, variables: Mapping[str, str] | None = None) -> dict[str, str]:
        own = {"TMPDIR": self.path, "PATH": self._search_path, "PYTHONDONTWRITEBYTECODE": "1"}
        here = {"PWD": self.working_folder, INSIDE_VARIABLE: "1", RUNTIMES_VARIABLE: ""}
        return {**os.environ, **search_paths(), **_NO_OTHER_CACHE, **own, **here, **(variables or {})}

    def compile(
        self, command: Sequence[str], variables: Mapping[str, str] | None = None, if_unwatched: Sequence[str] = ()
    ) -> tuple[str, str]:
        """Like `run`, and watch the program. Where that is refused, it runs with the flags `if_unwatched` too."""
        result = self._start_watched(command, variables, ()) or self._start([*command, *if_unwatched], variables)
        return self._checked(command, *result)

    def run(self, command: Sequence[str], variables: Mapping[str, str] | None = None) -> tuple[str, str]:
        """Run a program, with no shell, and return its stdout and stderr. Failure is a CompileError."""
        return self._checked(command, *self._start(command, variables))

    def preprocess(self, command: Sequence[str], variables: Mapping[str, str] | None = None) -> bytes | None:
        """Return what gcc or clang makes of a command's one source before compiling it, or None if that fails."""
        try:
            self.run([*command, "-w", "-E", "-o", f"{self.path}/expanded.i"], variables)
            return self.read("expanded.i")
        except (CompileError, DamagedError):
            return None

    def ask(self, command: Sequence[str], watch_variables: Collection[str] | None) -> str:
        """Return all that a program prints, whatever its status. With `watch_variables`, it is watched."""
        watched = None if watch_variables is None else self._start_watched(command, None, watch_variables)
        return "\n".join((watched or self._start(command, None))[1:])

    def watch(
        self,
        command: Sequence[str],
        variables: Mapping[str, str] | None,
        watch_variables: Collection[str],
        start: "RunWatcher",
    ) -> "Trace | None":
        """Watch a program, whose watcher `start` runs. With no trace, the caller must run it unwatched."""
        from kernel_cache.compiler.watch.trace import watch  # noqa: PLC0415 (a warm build starts no process)

        try:
            self.traces.append(watch(command, self.environment(variables), self.path, start, watch_variables))
        except WatchRefusedError as refusal:
            self.refusal = str(refusal)
            return None
        return self.traces[-1]

    def stand_in(self, word: str) -> str:
        if not word.startswith(STAND_IN):
            return word
        self.write(word[1:], b"")
        return f"{self.path}/{word[1:]}"

    def link(self, name: str, target: str) -> None:
        os.symlink(target, f"{self.path}/{name}")
        self.note_link(f"{self.path}/{name}", target)

    def note_link(self, path: str, target: str) -> None:
        """Have `locate` see through a link that may be gone before anybody looks."""
        self._links[os.path.normpath(path)] = os.path.join(os.path.dirname(path), target)
        self._link_names.add(os.path.basename(os.path.normpath(path)))

    def has_noted_link(self, path: str) -> bool:
        return os.path.normpath(path) in self._links

    def locate(self, spelt: str) -> str:
        """Return the absolute path that a program here means. One that starts from the root has FROM_FOLDER in it."""
        path = spelt if spelt.startswith("/") else self.working_folder.rstrip("/") + FROM_FOLDER + spelt
        for _ in range(_MOST_LINKS):
            if self._link_names.isdisjoint(path.split("/")):  # a large compile comes here thousands of times
                break
            flat = re.sub(r"/(\.?/)+", "/", path + "/")
            link = next((link for link in self._links if flat.startswith(link + "/")), None)
            if link is None:
                break
            path = self._links[link] + flat[len(link) : -1]
        return path

    def contains(self, path: str) -> bool:
        return self._name in path and (os.path.normpath(path) + "/").startswith(self.path + "/")

    def shown(self, path: str) -> str:
        """Return a path from `locate` as the user would write it."""
        return path.rpartition(FROM_FOLDER)[2].removeprefix(f"{self._root}/")

    def failure(self, summary: str, words: str = "") -> CompileError:
        return CompileError(f"{printable(f'{self._subject}: {summary}')}\n{self.tidy(words)}".strip())

    def tidy(self, words: str) -> str:
        """A compiler's messages with paths as the user wrote them, and without colour codes."""
        plain = re.sub(r"\x1b\[[0-9;]*[mK]", "", words)
        return plain.replace(f"{self.path}/", "").replace(f"{ROOT_LINK}/", "").strip()

    def read(self, name: str) -> bytes:
        from kernel_cache.pack.files import MAX_BINARY_BYTES, read_file  # noqa: PLC0415 (it slows kcache-cc's start)

        try:
            return read_file(os.path.join(self.path, name), MAX_BINARY_BYTES)
        except FileNotFoundError:
            raise self.failure(f"the compiler succeeded but did not write {name}") from None

    def write(self, name: str, data: bytes) -> None:
        with open(os.path.join(self.path, name), "wb") as file:
            file.write(data)

    def _start_watched(
        self, command: Sequence[str], variables: Mapping[str, str] | None, watch_variables: Collection[str]
    ) -> tuple[int, str, str] | None:
        printed: list[str] = []

        def start(watcher: list[str], environment: Mapping[str, str]) -> int:
            status, stdout, stderr = self._start(watcher, environment)
            printed[:] = stdout, stderr
            return status

        trace = self.watch(command, variables, watch_variables, start)
        return trace and (trace.status, printed[0], printed[1])

    def _start(self, command: Sequence[str], variables: Mapping[str, str] | None) -> tuple[int, str, str]:
        from kernel_cache.compiler.processes import run_to_the_end  # noqa: PLC0415 (a warm build starts no process)

        try:
            status, stdout, stderr = run_to_the_end(command, self.working_folder, self.environment(variables))
        except OSError as error:
            raise self.failure(explain_os_error(error, command[0])) from error
        return status, os.fsdecode(stdout), os.fsdecode(stderr)

    def _checked(self, command: Sequence[str], status: int, stdout: str, stderr: str) -> tuple[str, str]:
        if status:
            ending = f"was killed by signal {-status}" if status < 0 else f"failed with status {status}"
            raise self.failure(f"{os.path.basename(command[0])} {ending}", stderr.strip() or stdout)
        return stdout, stderr


@contextmanager
def open_scratch(subject: str, root: str | None, *, runs_in_root: bool = False) -> Iterator[Scratch]:
    from kernel_cache.pack.files import temporary_parent  # noqa: PLC0415 (it slows kcache-cc's start)
    from kernel_cache.temporary import temporary_folder  # noqa: PLC0415 (a warm build needs no scratch directory)

    try:
        with temporary_folder(temporary_parent(), "kcache-") as path:
            yield Scratch(os.path.realpath(path), subject, root, runs_in_root)
    except OSError as error:
        raise CompileError(printable(f"{subject}: {explain_os_error(error, 'scratch space')}")) from error
