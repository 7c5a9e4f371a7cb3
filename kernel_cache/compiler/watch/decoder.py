"""Turning system calls into events."""

import errno
import os
import stat
import sys

from kernel_cache.compiler.watch import events
from kernel_cache.compiler.watch.memory import Memory
from kernel_cache.compiler.watch.seccomp import CALLS_ON_A_DESCRIPTOR

# What a call does to each of its paths. A path is the number of its argument, after that of its folder if it has one.
_PLAIN, _AT = (None, 0), (0, 1)
_EFFECTS: dict[str, list[tuple[str, tuple[int | None, int]]]] = {
    **{call: [(events.LOOK, _PLAIN)] for call in ("stat", "lstat", "access", "chdir")},
    **{call: [(events.LOOK, _AT)] for call in ("newfstatat", "statx", "faccessat", "faccessat2")},
    "readlink": [(events.FOLLOW, _PLAIN)],
    "readlinkat": [(events.FOLLOW, _AT)],
    "execve": [(events.RUN, _PLAIN)],
    "execveat": [(events.RUN, _AT)],
    "creat": [(events.WRITE, _PLAIN)],
    "truncate": [(events.READ, _PLAIN), (events.WRITE, _PLAIN)],
    "mkdir": [(events.WRITE, _PLAIN)],
    "mkdirat": [(events.WRITE, _AT)],
    "unlink": [(events.REMOVE, _PLAIN)],
    "unlinkat": [(events.REMOVE, _AT)],
    "rename": [(events.READ, _PLAIN), (events.REMOVE, _PLAIN), (events.WRITE, (None, 1))],
    **{call: [(events.READ, _AT), (events.REMOVE, _AT), (events.WRITE, (2, 3))] for call in ("renameat", "renameat2")},
    "link": [(events.READ, _PLAIN), (events.WRITE, (None, 1))],
    "linkat": [(events.READ, _AT), (events.WRITE, (2, 3))],
    "symlink": [(events.ALIAS, (None, 1))],
    "symlinkat": [(events.ALIAS, (1, 2))],
}
_INPUTS = (events.READ, events.RUN, events.LOOK, events.FOLLOW, events.LIST)
_WORKING_FOLDER = -100 & 0xFFFFFFFF  # AT_FDCWD, as an unsigned argument
_UNIX_SOCKET = 1
# Python's importer asks about a folder this often just before it lists it, which no other code has reason to do.
_LOOKS_BEFORE_AN_IMPORT = 3
# nvcc compresses these into its output and deletes them, and with them goes the sight of what they spell.
# Its preprocessed sources show what `__FILE__` became.
_PARTS = (b".cubin", b".ptx", b".ltoir", b".ii")


class EventDecoder:
    """Keeps the first of each event in `seen`, with the mode of the file at that moment, or 0 if there was none.

    It reports those of the `variables` that programs are given, and keeps a compiler's deleted parts in `folder`.
    """

    def __init__(self, variables: list[str], folder: str) -> None:
        self.seen: dict[tuple[str, bytes], int] = {}
        # Each file, link and listed folder as it was first seen, by its path and whether it was asked about as a link.
        self.stamps: dict[tuple[bytes, bool], tuple[int, ...]] = {}
        self._memory = Memory()
        self._variables = {os.fsencode(name) for name in variables}
        self._folder = os.fsencode(folder)
        self._last_looks: dict[int, tuple[bytes, int]] = {}  # by thread: the path, and how many times in a row
        self._handed = _handed_files()

    @property
    def handed_descriptors(self) -> list[int]:
        return list(self._handed)

    def check_sight(self, pid: int) -> None:
        """Raise OSError unless this child can be looked into."""
        if not os.path.exists("/proc/self") or os.readlink("/proc/self") != str(os.getpid()):
            raise OSError(0, "/proc does not show this process")
        self._memory.word(pid, id(self))  # it has not run its program yet, so it has this address

    def note(self, pid: int, call: str | None, arguments: tuple[int, ...]) -> None:
        try:
            # Most of gcc's calls ask again about the folders above a header.
            if call == "readlink" and (events.FOLLOW, self._memory.text(pid, arguments[0])) in self.seen:
                return
            if call == "openat":
                self._note_open(pid, self._path(pid, arguments, _AT), arguments[2])
            elif call in _EFFECTS:
                self._note_effects(pid, call, arguments)
            elif call == "open":
                self._note_open(pid, self._path(pid, arguments, _PLAIN), arguments[1])
            elif call == "openat2":
                self._note_open(pid, self._path(pid, arguments, _AT), self._memory.word(pid, arguments[2]))
            elif call in CALLS_ON_A_DESCRIPTOR:
                self._note_descriptor(pid, arguments[0] & 0xFFFFFFFF)
            elif call == "connect":
                address = self._memory.read(pid, arguments[1], min(arguments[2] & 0xFFFF, 110))
                is_local = int.from_bytes(address[:2], sys.byteorder) == _UNIX_SOCKET
                path = address[2:].replace(b"\0", b"@", 1) if address[2:3] == b"\0" else address[2:]
                self._add(events.CONNECT, path.partition(b"\0")[0] if is_local else b"")
            else:
                self.doubt(f"it calls {call}" if call else "it runs a program for another kind of machine")
        except OSError as error:
            # With a bad address or descriptor the call fails too, and a process that was killed reads nothing more.
            if error.errno not in (errno.EFAULT, errno.ENOENT, errno.ESRCH):
                self.doubt(f"one of its processes cannot be watched ({error.strerror})")
        if call in ("execve", "execveat"):
            self._memory.forget()  # the process is about to get another

    def doubt(self, reason: str) -> None:
        self.seen[events.DOUBT, os.fsencode(reason)] = 0

    def _note_effects(self, pid: int, call: str, arguments: tuple[int, ...]) -> None:
        for action, where in _EFFECTS[call]:
            if not (path := self._path(pid, arguments, where)):
                continue  # the call is about a file that is open already
            if action == events.LOOK:
                last, times = self._last_looks.get(pid, (b"", 0))
                self._last_looks[pid] = (path, times + 1 if last == path else 1)
            elif action == events.RUN and self._variables:
                self._note_variables(pid, arguments[where[1] + 2])
            elif action == events.REMOVE and path.endswith(_PARTS):
                self._keep(path)
            elif action == events.ALIAS:
                self._add(events.WRITE, path)
                path += b"\0" + self._memory.text(pid, arguments[0])
            self._add(action, path)

    def _note_open(self, pid: int, path: bytes, flags: int) -> None:
        if flags & os.O_PATH or flags & os.O_TMPFILE == os.O_TMPFILE:
            self._add(events.LOOK, path)
        elif flags & os.O_DIRECTORY:
            last, times = self._last_looks.pop(pid, (b"", 0))
            self._add(events.IMPORT if last == path and times >= _LOOKS_BEFORE_AN_IMPORT else events.LIST, path)
        elif flags & os.O_ACCMODE == os.O_RDONLY:
            self._add(events.READ, path)
        elif flags & (os.O_TRUNC | os.O_EXCL):
            self._add(events.WRITE, path)
        else:
            if flags & os.O_RDWR and os.path.isfile(path) and os.path.getsize(path):
                self._add(events.READ, path)
            self._add(events.APPEND if flags & os.O_APPEND else events.WRITE, path)

    def _note_descriptor(self, pid: int, number: int) -> None:
        event = (events.DESCRIPTOR, b"%d" % number)
        # The process may have put a file of its own under that number.
        if event not in self.seen and os.path.samestat(os.stat(f"/proc/{pid}/fd/{number}"), self._handed[number]):
            is_null = os.path.samestat(self._handed[number], os.stat(os.devnull))
            self.seen[event] = 0 if is_null else self._handed[number].st_mode

    def _note_variables(self, pid: int, address: int) -> None:
        while address and (start := self._memory.word(pid, address)):
            text = self._memory.text(pid, start)
            if text.partition(b"=")[0] in self._variables:
                self.seen[events.VARIABLE, text] = 0
            address += 8

    def _keep(self, path: bytes) -> None:
        # Only from the scratch directory, since a stale output that is about to be replaced is no part of this build.
        is_in_scratch = path.startswith(os.path.dirname(self._folder))
        if is_in_scratch and (events.REMOVE, path) not in self.seen and os.path.isfile(path):
            os.link(path, b"%s/%d-%s" % (self._folder, len(self.seen), os.path.basename(path)[-100:]))

    def _path(self, pid: int, arguments: tuple[int, ...], where: tuple[int | None, int]) -> bytes:
        path = self._memory.text(pid, arguments[where[1]]).removeprefix(b"/proc/self/cwd/")
        if path.startswith(b"/") or not path:
            return path
        folder = _WORKING_FOLDER if where[0] is None else arguments[where[0]] & 0xFFFFFFFF
        link = b"/proc/%d/cwd" % pid if folder == _WORKING_FOLDER else b"/proc/%d/fd/%d" % (pid, folder)
        return os.readlink(link).rstrip(b"/") + events.FROM_FOLDER.encode() + path

    def _add(self, action: str, path: bytes) -> None:
        if (action, path) in self.seen:
            return
        if path == events.START_MARK.encode():
            self.seen.clear()
            self.stamps.clear()
            return
        try:
            status = os.stat(path, follow_symlinks=action != events.FOLLOW)
        except (OSError, ValueError):
            self.seen[action, path] = 0
            return
        self.seen[action, path] = status.st_mode
        # A folder changes with every file that is made in it, which matters only to a program that lists it.
        is_listed = action in (events.READ, events.LIST)
        if action in _INPUTS and (is_listed or not stat.S_ISDIR(status.st_mode)):
            self.stamps.setdefault((path, action == events.FOLLOW), events.stamp_of(status))


def _handed_files() -> dict[int, os.stat_result]:
    """Return the files that the command inherits, by descriptor. What it prints is kept, so those two are left out."""
    files = {}
    for number in map(int, os.listdir("/proc/self/fd")):
        if number not in (1, 2) and os.path.lexists(f"/proc/self/fd/{number}"):  # the listing's own is gone
            files[number] = os.fstat(number)
    return files
