"""Linux's seccomp notifications, which hold a process at chosen system calls until a listener has seen them.

They need no privilege, and nothing is loaded into the process. Its children inherit the filter.
"""

import ctypes
import errno
import fcntl
import os
import struct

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
# For each machine: its column in that table, the number of `seccomp` itself, and the kernel's name for the machine.
_MACHINES = {"x86_64": (0, 317, 0xC000003E), "aarch64": (1, 277, 0xC00000B7)}
_OLDEST_LINUX = (5, 5)  # the first in which a listener can let a call go on

_LOAD_WORD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_ALLOW, _NOTIFY = 0x7FFF0000, 0x7FC00000
_SET_MODE_FILTER, _KEEP_SPECULATION, _NEW_LISTENER, _WAIT_KILLABLE = 1, 4, 8, 32
_RECEIVE, _SEND, _SET_FLAGS = 0xC0502100, 0xC0182101, 0x40082104
_CONTINUE = _SYNC_WAKE_UP = 1
_SET_CHILD_SUBREAPER, _SET_NO_NEW_PRIVS = 36, 38
_NOTIFICATION = struct.Struct("=QI4xiI8x6Q")  # its id, the thread, the call's number, the machine, the arguments
_RESPONSE = struct.Struct("=QqiI")
_PAGE_BYTES, _STEP_BYTES, _LONGEST_TEXT = 4096, 256, 1 << 17

_libc = ctypes.CDLL(None, use_errno=True)


def install_filter() -> int:
    """Put the filter on this process, and return the listener's descriptor. An OSError says why Linux refused."""
    system = os.uname()
    version = tuple(int(part) for part in system.release.replace("-", ".").split(".")[:2] if part.isdigit())
    if system.machine not in _MACHINES or version < _OLDEST_LINUX:
        raise OSError(errno.ENOSYS, "it needs Linux 5.5 on x86-64 or AArch64")
    numbers = list(_names_by_number())
    steps = [(_LOAD_WORD, 0, 0, 0)]
    steps += [(_JUMP_IF_EQUAL, len(numbers) - index, 0, number) for index, number in enumerate(numbers)]
    steps += [(_RETURN, 0, 0, _ALLOW), (_RETURN, 0, 0, _NOTIFY)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("=HBBI", *step) for step in steps))
    program = struct.pack("@HP", len(steps), ctypes.addressof(code))
    _prctl(_SET_NO_NEW_PRIVS)
    # From Linux 5.19 on, a signal need not interrupt a call that the listener is looking at.
    flags = _NEW_LISTENER | _KEEP_SPECULATION | (_WAIT_KILLABLE if version >= (5, 19) else 0)
    words = map(ctypes.c_long, (_MACHINES[system.machine][1], _SET_MODE_FILTER, flags))
    return _checked(_libc.syscall(*words, program), "seccomp")


def adopt_orphans() -> None:
    """Become the parent of descendants whose own has ended, so that they can still be read and waited for."""
    _prctl(_SET_CHILD_SUBREAPER)


class Memory:
    """Reads the memory of other processes. A large compile comes here a hundred thousand times."""

    def __init__(self) -> None:
        self._buffer = ctypes.create_string_buffer(_STEP_BYTES)
        self._there = (ctypes.c_uint64 * 2)()
        here, one = (ctypes.c_uint64 * 2)(ctypes.addressof(self._buffer), _STEP_BYTES), ctypes.c_ulong(1)
        self._arguments = (here, one, self._there, one, ctypes.c_ulong(0))

    def read(self, pid: int, address: int, size: int) -> bytes:
        count = self._fill(pid, address, size)
        return self._buffer.raw[:count]

    def word(self, pid: int, address: int) -> int:
        return int.from_bytes(self.read(pid, address, 8), "little")

    def text(self, pid: int, address: int) -> bytes:
        """Read a C string, without crossing into a page that it does not reach."""
        text = b""
        while len(text) < _LONGEST_TEXT:
            count = self._fill(pid, address, min(_STEP_BYTES, _PAGE_BYTES - address % _PAGE_BYTES))
            text += (part := self._buffer.value)[:count]
            if len(part) < count:
                break
            address += count
        return text

    def _fill(self, pid: int, address: int, size: int) -> int:
        self._there[0], self._there[1] = address, size
        count: int = _libc.process_vm_readv(pid, *self._arguments)
        return count if count >= 0 else _checked(count, "process_vm_readv")


class Listener:
    """Receives the calls that the filter holds, one at a time."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._names = _names_by_number()
        self._machine = _MACHINES[os.uname().machine][2]
        # Most of a call's cost is waking the listener on another core. From Linux 6.6 on, it can stay on the same one.
        _libc.ioctl(descriptor, ctypes.c_ulong(_SET_FLAGS), ctypes.c_ulong(_SYNC_WAKE_UP))

    def receive(self) -> tuple[int, int, str | None, list[int]]:
        """Return a call's id, thread, name and arguments. A call of another machine's program has no name."""
        raw = bytearray(_NOTIFICATION.size)
        fcntl.ioctl(self.descriptor, _RECEIVE, raw)
        call_id, pid, number, machine, *arguments = _NOTIFICATION.unpack(raw)
        return call_id, pid, self._names[number] if machine == self._machine else None, arguments

    def let_go_on(self, call_id: int) -> None:
        # If a signal cut this short, the caller would wait for ever.
        while True:
            try:
                fcntl.ioctl(self.descriptor, _SEND, _RESPONSE.pack(call_id, 0, 0, _CONTINUE))
                return
            except InterruptedError:
                continue


def _names_by_number() -> dict[int, str]:
    column = _MACHINES[os.uname().machine][0]
    return {number: name for name, numbers in _CALLS.items() if (number := numbers[column]) is not None}


def _prctl(option: int) -> None:
    _checked(_libc.prctl(option, *map(ctypes.c_ulong, (1, 0, 0, 0))), "prctl")


def _checked(result: int, call: str) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{call}: {os.strerror(ctypes.get_errno())}")
    return result
