"""The numbers that all users of a directory share: `.kcache/tally.json`, one flat object of integers.

It holds the counters, and the running size of the cache that spares an insert a scan. Nothing depends on
its being right: if it is lost or torn, the next insert counts the directory again.

A repeated hit of kcache-cc comes here, and importing `os`, filelock or a JSON library would cost more than that hit.

The size is `base_bytes` plus `added_bytes`, and likewise for entries; a scan also sets `counted_at`.
`.kcache/runtimes.json` is like it, with names such as `torch.hits`.
"""

import fcntl
import posix
import time

from kernel_cache.store.state_folder import STATE_FOLDER, share_like

_MAX_BYTES = 32768
_LOCK_WAIT_SECONDS, _LOCK_PAUSE_SECONDS = 0.25, 0.0002


class CountersFile:
    """Reads and updates the file, under a lock that is held for a few calls."""

    def __init__(self, directory: str, name: str = "tally.json") -> None:
        self._directory = directory
        self._folder = f"{directory}/{STATE_FOLDER}"
        self._path = f"{self._folder}/{name}"

    def read(self) -> dict[str, int]:
        try:
            with _Locked(self._path, posix.O_RDONLY | posix.O_NOCTTY, fcntl.LOCK_SH) as descriptor:
                return _parse(posix.pread(descriptor, _MAX_BYTES, 0))
        except OSError:
            return {}

    def update(self, added: dict[str, int], assigned: dict[str, int]) -> dict[str, int]:
        """Change some numbers and return them all. The cache's directory must exist."""
        try:
            return self._update(added, assigned)
        except FileNotFoundError:
            try:
                posix.mkdir(self._folder)
                share_like(self._directory, self._folder)
            except FileExistsError:
                pass
            return self._update(added, assigned)

    def _update(self, added: dict[str, int], assigned: dict[str, int]) -> dict[str, int]:
        with _Locked(self._path, posix.O_RDWR | posix.O_CREAT | posix.O_NOFOLLOW, fcntl.LOCK_EX) as descriptor:
            before = posix.pread(descriptor, _MAX_BYTES, 0)
            if not before:
                share_like(self._directory, self._path)
            totals = _parse(before)
            for name, amount in added.items():
                totals[name] = totals.get(name, 0) + amount
            totals.update(assigned)
            text = ",".join([f'"{name}":{number}' for name, number in totals.items()])
            posix.pwrite(descriptor, f"{{{text}}}".encode().ljust(len(before)), 0)
            return totals


class _Locked:
    """An open file, which goes without its lock if the holder is stopped or locks fail. At worst a count is lost."""

    def __init__(self, path: str, flags: int, lock: int) -> None:
        self._descriptor = posix.open(path, flags | posix.O_NONBLOCK, 0o666)
        self._lock = lock

    def __enter__(self) -> int:
        deadline = time.monotonic() + _LOCK_WAIT_SECONDS
        while self._is_busy(self._lock | fcntl.LOCK_NB) and time.monotonic() < deadline:
            time.sleep(_LOCK_PAUSE_SECONDS)
        return self._descriptor

    def __exit__(self, *_exception: object) -> None:
        self._is_busy(fcntl.LOCK_UN)  # closing is not enough, since a forked child may share the descriptor
        posix.close(self._descriptor)

    def _is_busy(self, operation: int) -> bool:
        try:
            fcntl.flock(self._descriptor, operation)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False


def _parse(raw: bytes) -> dict[str, int]:
    """Anything but an object of plain names and integers counts as lost."""
    totals = {}
    try:
        text = raw.decode("ascii").strip()
        for pair in text[1:-1].split(","):
            before, name, after = pair.split('"')
            colon, number = after.split(":")
            totals[name] = int(number)
            if (before + colon).strip() or not _is_plain(name) or abs(totals[name]) >> 62:
                return {}
    except ValueError:
        return {}
    return totals if text[0] + text[-1] == "{}" else {}


def _is_plain(name: str) -> bool:
    return f"_{name}".replace(".", "_").replace("-", "_").isidentifier()
