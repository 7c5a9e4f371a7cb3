"""Hashing the files that builds read: once per batch, and a compiler or system header once per host."""

import hashlib
import os
import stat
import time
from contextlib import suppress
from typing import NamedTuple

from xxhash import xxh3_64_hexdigest

from kernel_cache.compiler.watch.events import stamp_of
from kernel_cache.errors import KernelCacheError
from kernel_cache.pack.files import MAX_JSON_BYTES, READ_FLAGS, read_file
from kernel_cache.pack.jsonio import compact_json, quick_parser
from kernel_cache.store.clock import Clock
from kernel_cache.store.local.directory import Directory
from kernel_cache.store.state_folder import STATE_FOLDER

# A file can change again within one tick of its file system's clock and keep its times.
COARSEST_TICK_NS = 2_000_000_000
_CLOCK_REALTIME_COARSE = 5  # the clock that Linux stamps files with
_MOST_REMEMBERED = 10_000
_MOST_HOSTS = 64
_SMALL_BYTES = 1 << 16
_CHUNK_BYTES = 1 << 16


class _Known(NamedTuple):
    """A file's sha256, with its identity then, and the time since which both have held."""

    digest: str
    stamp: list[int]  # device, inode, size, mtime, ctime
    since_ns: int


class FileHashes:
    """Hashes files. The first answer for a path stands for the batch, unless `unchanged_since` looks again."""

    def __init__(self, directory: Directory | None, clock: Clock = time) -> None:
        self._clock = clock
        self._directory = directory
        self._created_ns = time.time_ns()
        self._known: dict[str, _Known | None] = {}
        self._memo_path = f"{STATE_FOLDER}/hashes/{xxh3_64_hexdigest(os.fsencode(os.uname().nodename))}.json"
        self._memo = self._read_memo()
        self._memo_changed = False

    def digest(self, path: str, *, remember: bool = False) -> str | None:
        """The sha256 of a regular file, or None. A large file is remembered for later runs in any case."""
        if path not in self._known:
            self._known[path] = self._look(path, remember)
        known = self._known[path]
        return known and known.digest

    def remembered_stamp(self, path: str) -> tuple[int, ...] | None:
        """Return the identity by which a later run would know the file's digest without reading it, if it would."""
        known, remembered = self._known.get(path), self._memo.get(path)
        return tuple(known.stamp) if known and remembered == [known.digest, *known.stamp] else None

    def start_of_compile(self) -> int:
        """Return a time that no later edit is dated before, and that all written before this batch is."""
        while (now := time.clock_gettime_ns(_CLOCK_REALTIME_COARSE)) <= self._created_ns < now + 20_000_000:
            time.sleep(0.001)
        return now

    def unchanged_since(self, path: str, started_ns: int, *, remember: bool = False) -> str | None:
        """The file's sha256, if it is certain that a compiler that began at `started_ns` read those bytes."""
        before, now = self._known.get(path), self._look(path, remember)
        if before is not None and now is not None and before[:2] == now[:2]:
            now = before
        self._known[path] = now
        if now is None:
            return None
        changed_ns = now.stamp[4]
        slack = 0 if changed_ns % 1_000_000_000 else COARSEST_TICK_NS
        # The first test needs no clock but ours, so it also serves where a file server's is ahead.
        return now.digest if now.since_ns < started_ns or changed_ns + slack < started_ns else None

    def begin_again(self) -> None:
        """Look at every file again, and let the next compile vouch for what is there now."""
        for path in list(self._known):
            self._known[path] = self._look(path, remember=False)
        self._created_ns = time.time_ns()

    def note(self, token: str, answer: str = "") -> None:
        """Remember an answer for this host's later runs. The token must stand for all that it depends on."""
        self._memo[token] = [answer]
        self._memo_changed = True

    def noted(self, token: str) -> str | None:
        return str(self._memo[token][0]) if self._memo.get(token) else None

    def save(self, *, create: bool = False) -> None:
        """Keep the hashes for this host's next run, if the cache takes writes and is there or may be created."""
        if self._directory is None or not self._memo_changed or not (create or os.path.isdir(self._directory.root)):
            return
        self._memo_changed = False
        with suppress(OSError):
            text = compact_json(dict(list(self._memo.items())[-_MOST_REMEMBERED:])).encode()
            self._directory.write_file(self._memo_path, xxh3_64_hexdigest(text).encode() + text)
            # Each container is a new host.
            with os.scandir(os.path.dirname(self._directory.base(self._memo_path))) as memos:
                for old in sorted(memos, key=lambda memo: memo.stat().st_mtime)[:-_MOST_HOSTS]:
                    os.unlink(old)

    def _read_memo(self) -> dict[str, list[object]]:
        if self._directory is not None:
            with suppress(OSError, ValueError, KernelCacheError):
                raw = read_file(self._directory.base(self._memo_path), MAX_JSON_BYTES)
                if raw[:16] == xxh3_64_hexdigest(raw[16:]).encode():
                    return dict(quick_parser.parse(raw[16:]))
        return {}

    def _look(self, path: str, remember: bool) -> _Known | None:
        now, wall_ns = time.time_ns(), self._clock.time() * 1e9
        try:
            status = os.stat(path)
            if not stat.S_ISREG(status.st_mode):
                return None
            stamp = _stamp(status)
            remembered = self._memo.get(path)
            if remembered is not None and remembered[1:] == stamp == _fresh_stamp(path):
                return _Known(str(remembered[0]), stamp, now)
            digest, after = _hash(path)
        except (OSError, ValueError):
            return None
        is_settled = after == stamp and wall_ns - status.st_ctime_ns > COARSEST_TICK_NS
        if is_settled and (remember or status.st_size > _SMALL_BYTES) and path.isprintable():
            self._memo.pop(path, None)
            self._memo[path] = [digest, *stamp]
            self._memo_changed = True
        return _Known(digest, after, time.time_ns())


def _stamp(status: os.stat_result) -> list[int]:
    return list(stamp_of(status))


def _fresh_stamp(path: str) -> list[int]:
    """An NFS client answers `stat` from memory for up to a minute, but asks its server when a file is opened."""
    descriptor = os.open(path, READ_FLAGS)
    try:
        return _stamp(os.fstat(descriptor))
    finally:
        os.close(descriptor)


def _hash(path: str) -> tuple[str, list[int]]:
    digest = hashlib.sha256()
    with open(os.open(path, READ_FLAGS), "rb", buffering=0) as file:
        while chunk := file.read(_CHUNK_BYTES):  # `file_digest` would clear a large buffer for each small header
            digest.update(chunk)
        return digest.hexdigest(), _stamp(os.fstat(file.fileno()))
