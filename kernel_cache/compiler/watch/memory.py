"""Reading the paths that a watched process gives to its calls."""

import errno
import os

_STEP_BYTES, _LONGEST_TEXT = 256, 1 << 17


class Memory:
    """Reads the memory of other processes. A large compile comes here a hundred thousand times."""

    def __init__(self) -> None:
        # Calls come in long runs from one thread, so that one's file stays open.
        self._pid = self._descriptor = -1

    def read(self, pid: int, address: int, size: int) -> bytes:
        """Read up to `size` bytes, as far as there are any. With none, raise OSError."""
        if pid != self._pid:
            self.forget()
            self._descriptor = os.open(f"/proc/{pid}/mem", os.O_RDONLY)
            self._pid = pid
        try:
            data = os.pread(self._descriptor, size, address)
        except (OSError, OverflowError):  # a bad address gives EIO here, and EFAULT in the process's own call
            raise OSError(errno.EFAULT, "its memory cannot be read") from None
        if size and not data:
            self.forget()
            raise OSError(errno.ESRCH, "it has ended")
        return data

    def word(self, pid: int, address: int) -> int:
        return int.from_bytes(self.read(pid, address, 8), "little")

    def text(self, pid: int, address: int) -> bytes:
        """Read a C string."""
        text, end, _ = self.read(pid, address, _STEP_BYTES).partition(b"\0")
        while not end and len(text) < _LONGEST_TEXT:
            more, end, _ = self.read(pid, address + len(text), _STEP_BYTES).partition(b"\0")
            text += more
        return text

    def forget(self) -> None:
        if self._pid != -1:
            self._pid = -1
            os.close(self._descriptor)
