"""Linux's seccomp notifications, which hold a process at chosen system calls until a listener has seen them.

They need no privilege, and nothing is loaded into the process. Its children inherit the filter.
"""

import ctypes
import errno
import fcntl
import os
import struct

TYPE_CHECKING = False  # these are slow to import, and type checkers go by the name
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping

# The calls that are watched, with their numbers on x86-64 and on AArch64.
_CALLS = {
    "open": (2, None),
    "creat": (85, None),
    "openat": (257, 56),
    "openat2": (437, 437),
    "truncate": (76, 45),
    "stat": (4, None),
    "lstat": (6, None),
    "newfstatat": (262, 79),
    "statx": (332, 291),
    "access": (21, None),
    "faccessat": (269, 48),
    "faccessat2": (439, 439),
    "chdir": (80, 49),
    "readlink": (89, None),
    "readlinkat": (267, 78),
    "execve": (59, 221),
    "execveat": (322, 281),
    "mkdir": (83, None),
    "mkdirat": (258, 34),
    "rename": (82, None),
    "renameat": (264, 38),
    "renameat2": (316, 276),
    "link": (86, None),
    "linkat": (265, 37),
    "symlink": (88, None),
    "symlinkat": (266, 36),
    "unlink": (87, None),
    "unlinkat": (263, 35),
    "connect": (42, 203),
    "chroot": (161, 51),
    "pivot_root": (155, 41),
    "mount": (165, 40),
    "setns": (308, 268),
    "open_by_handle_at": (304, 265),
    "io_uring_setup": (425, 425),
}
# These are watched only if their first argument is a descriptor that the command was handed.
CALLS_ON_A_DESCRIPTOR = {
    "read": (0, 63),
    "readv": (19, 65),
    "pread64": (17, 67),
    "write": (1, 64),
    "writev": (20, 66),
    "pwrite64": (18, 68),
    "dup2": (33, None),
    "dup3": (292, 24),
    "splice": (275, 76),
    "copy_file_range": (326, 285),
}
# For each machine: its column in those tables, the number of `seccomp` itself, and the kernel's name for the machine.
_MACHINES = {"x86_64": (0, 317, 0xC000003E), "aarch64": (1, 277, 0xC00000B7)}
_OLDEST_LINUX = (5, 5)  # the first in which a listener can let a call go on

_LOAD_WORD, _RETURN = 0x20, 0x06
_JUMP_IF_EQUAL, _JUMP_IF_ABOVE, _JUMP_IF_AT_LEAST = 0x15, 0x25, 0x35
_NUMBER_AT, _FIRST_ARGUMENT_AT = 0, 16
_ALLOW, _NOTIFY = 0x7FFF0000, 0x7FC00000
_SET_MODE_FILTER, _KEEP_SPECULATION, _NEW_LISTENER, _WAIT_KILLABLE, _RESTART = 1, 4, 8, 32, 64
_RECEIVE, _SEND, _SET_FLAGS = 0xC0502100, 0xC0182101, 0x40082104
_CONTINUE = _SYNC_WAKE_UP = 1
_SET_PARENT_DEATH_SIGNAL, _SET_DUMPABLE, _SET_CHILD_SUBREAPER, _SET_NO_NEW_PRIVS = 1, 4, 36, 38
_NOTIFICATION = struct.Struct("=QI4xiI8x48s")  # its id, the thread, the call's number, the machine, the arguments
_NO_NOTIFICATION = bytes(_NOTIFICATION.size)
_ARGUMENTS = struct.Struct("=6Q")
_RESPONSE = struct.Struct("=QqiI")

_libc = ctypes.CDLL(None, use_errno=True)


class Filter:
    """The program that tells Linux which calls to hold. An OSError says why this machine cannot have it."""

    def __init__(self, handed_descriptors: list[int]) -> None:
        system = os.uname()
        version = tuple(int(part) for part in system.release.replace("-", ".").split(".")[:2] if part.isdigit())
        if system.machine not in _MACHINES or version < _OLDEST_LINUX:
            raise OSError(errno.ENOSYS, "it needs Linux 5.5 on x86-64 or AArch64")
        self._seccomp = _MACHINES[system.machine][1]
        self._steps = [(_LOAD_WORD, 0, 0, _NUMBER_AT)]
        # A step is its code, how many steps to skip if its test holds and if it does not, and a value.
        for number in _names_by_number(_CALLS):
            self._steps += [(_JUMP_IF_EQUAL, 0, 1, number), (_RETURN, 0, 0, _NOTIFY)]
        numbers = list(_names_by_number(CALLS_ON_A_DESCRIPTOR))
        self._steps += [(_JUMP_IF_EQUAL, len(numbers) - index, 0, number) for index, number in enumerate(numbers)]
        self._steps += [(_RETURN, 0, 0, _ALLOW), (_LOAD_WORD, 0, 0, _FIRST_ARGUMENT_AT)]
        for first, last in _runs(handed_descriptors):
            self._steps += [(_JUMP_IF_AT_LEAST, 0, 2, first), (_JUMP_IF_ABOVE, 1, 0, last), (_RETURN, 0, 0, _NOTIFY)]
        self._steps.append((_RETURN, 0, 0, _ALLOW))

    def install(self) -> "Listener":
        """Put the filter on this thread, and on all that it starts."""
        code = ctypes.create_string_buffer(b"".join(struct.pack("=HBBI", *step) for step in self._steps))
        program = struct.pack("@HP", len(self._steps), ctypes.addressof(code))
        _prctl(_SET_NO_NEW_PRIVS, 1)
        # A signal makes a held call fail with EINTR, which no program expects of a file. From Linux 5.19 on, that
        # is so only until the listener has received the call, and from 7.4 on never. An unknown flag is refused.
        for flags in (_WAIT_KILLABLE | _RESTART, _WAIT_KILLABLE, 0):
            words = map(ctypes.c_long, (self._seccomp, _SET_MODE_FILTER, _NEW_LISTENER | _KEEP_SPECULATION | flags))
            descriptor = _libc.syscall(*words, program)
            if descriptor >= 0 or ctypes.get_errno() != errno.EINVAL:
                break
        return Listener(_checked(descriptor, "seccomp"), can_lose_calls=not flags & _RESTART)


class Listener:
    """Receives the calls that the filter holds, one at a time."""

    def __init__(self, descriptor: int, *, can_lose_calls: bool) -> None:
        self.descriptor = descriptor
        self.has_lost_a_call = False  # a signal took one back, so it may have failed
        self._can_lose_calls = can_lose_calls
        self._next_id: int | None = None
        self._names = _names_by_number(_CALLS | CALLS_ON_A_DESCRIPTOR)
        self._machine = _MACHINES[os.uname().machine][2]
        # Most of a call's cost is waking the listener on another core. From Linux 6.6 on, it can stay on the same one.
        _libc.ioctl(descriptor, ctypes.c_ulong(_SET_FLAGS), ctypes.c_ulong(_SYNC_WAKE_UP))

    def answer(self, note: "Callable[[int, str | None, tuple[int, ...]], None] | None") -> None:
        """Give `note` a call's thread, name and arguments, and let it go on. Another machine's call has no name."""
        try:
            notification = fcntl.ioctl(self.descriptor, _RECEIVE, _NO_NOTIFICATION)
        except (FileNotFoundError, InterruptedError):
            return  # if the call was taken back, the next one's id will show that
        call_id, pid, number, machine, arguments = _NOTIFICATION.unpack(notification)
        if call_id != self._next_id and self._next_id is not None:  # Linux numbers a filter's calls in turn
            self.has_lost_a_call = self._can_lose_calls
        self._next_id = call_id + 1
        if note is not None:
            note(pid, self._names[number] if machine == self._machine else None, _ARGUMENTS.unpack(arguments))
        while True:
            try:
                fcntl.ioctl(self.descriptor, _SEND, _RESPONSE.pack(call_id, 0, 0, _CONTINUE))
                return
            except FileNotFoundError:
                self.has_lost_a_call = self._can_lose_calls
                return
            except InterruptedError:  # the caller would wait for ever
                continue


def adopt_orphans() -> None:
    """Become the parent of descendants whose own has ended, so that they can still be read and waited for."""
    _prctl(_SET_CHILD_SUBREAPER, 1)


def signal_when_parent_ends(number: int) -> None:
    _prctl(_SET_PARENT_DEATH_SIGNAL, number)


def leave_no_core() -> None:
    """Have Linux dump no core of this process, which a limit of 0 cannot do where cores go to a program."""
    _prctl(_SET_DUMPABLE, 0)


def _names_by_number(calls: "Mapping[str, tuple[int, int | None]]") -> dict[int, str]:
    column = _MACHINES[os.uname().machine][0]
    return {number: name for name, numbers in calls.items() if (number := numbers[column]) is not None}


def _runs(numbers: list[int]) -> list[tuple[int, int]]:
    """Return the first and the last of each run of consecutive numbers."""
    runs: list[tuple[int, int]] = []
    for number in sorted(numbers):
        is_next = runs and runs[-1][1] == number - 1
        runs.append((runs.pop()[0] if is_next else number, number))
    return runs


def _prctl(option: int, value: int) -> None:
    _checked(_libc.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))), "prctl")


def _checked(result: int, call: str) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{call}: {os.strerror(ctypes.get_errno())}")
    return result
