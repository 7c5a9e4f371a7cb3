"""Receipts, by which a command's last hit on this host is repeated without loading the cache.

There is one way to decide on a hit, which is `Builder`'s. A receipt judges nothing. It holds every question that
its look put to the host: each variable, path and file, the cache's own settings and record among them. While all the
answers stand, the same look would end the same way, so its files are written again. Otherwise the look is made anew.

A receipt is the sha256 of its text, and the text, which is a tuple in `marshal`'s format. `issuing.py` writes it.
"""

import marshal
import posix
import time

from kernel_cache.cc import answers
from kernel_cache.cc.restore import show, write_output
from kernel_cache.store.counters_file import CountersFile
from kernel_cache.store.runtime_counts import counter_of, runtimes_file
from kernel_cache.store.state_folder import RECEIPTS_FOLDER

TYPE_CHECKING = False  # type checkers go by the name
if TYPE_CHECKING:
    from typing import Any

MAX_RECEIPT_BYTES = 4 << 20
_DIGEST_BYTES = 64


def directory_of(environment: dict[bytes, bytes]) -> str:
    """Return where the cache is, in the usual cases. A receipt is issued only if the settings agree with this."""
    if not (directory := environment.get(b"KCACHE_DIR")):
        directory = (environment.get(b"XDG_CACHE_HOME") or environment.get(b"HOME", b"") + b"/.cache") + b"/kcache"
    return directory.decode(errors="surrogateescape")


def name_of(command_line: list[str]) -> str:
    """Return the receipt's path in the cache. It holds for one user, folder, installation and start of the machine."""
    boot = answers.read_exactly("/proc/sys/kernel/random/boot_id", 64)
    identity = (command_line, posix.getcwd(), posix.geteuid(), boot, answers.stamp_of(posix.stat(__file__))[2:4])
    digest = answers.sha256(ascii(identity).encode())
    return f"{RECEIPTS_FOLDER}/{digest[0]}/{digest[1:32]}"


def repeat_hit(command_line: list[str], environment: dict[bytes, bytes], started: float) -> bool:
    """Write the command's outputs and messages, and return True, if it has a receipt that still holds."""
    if environment.get(b"KCACHE_TRUSTED_KEYS"):
        return False  # no signature covers a receipt
    directory = directory_of(environment)
    try:
        variables, questions, stamped, hashed, outputs, messages, hit = _read(f"{directory}/{name_of(command_line)}")
        if not _still_holds(variables, questions, stamped, hashed, environment):
            return False
        contents = [_verified(source) for _, source, _ in outputs]
        for (path, _, is_executable), data in zip(outputs, contents, strict=True):
            write_output(path, data, is_executable=is_executable)
    except (OSError, ValueError, MemoryError):
        return False
    for stream, text in messages:
        show(stream, text)
    _count(directory, environment, started, **hit)
    return True


def _read(path: str) -> "Any":
    descriptor = posix.open(path, posix.O_RDONLY | posix.O_NONBLOCK | posix.O_NOFOLLOW)
    try:
        status = posix.fstat(descriptor)
        raw = posix.pread(descriptor, min(status.st_size, MAX_RECEIPT_BYTES), 0)
    finally:
        posix.close(descriptor)
    # Others may write a shared cache, and a receipt says which files to overwrite.
    if status.st_uid != posix.geteuid() or status.st_mode & 0o022:
        raise ValueError("the receipt may be somebody else's")
    if answers.sha256(raw[_DIGEST_BYTES:]).encode() != raw[:_DIGEST_BYTES]:
        raise ValueError("the receipt is damaged")
    return marshal.loads(raw[_DIGEST_BYTES:])


def _still_holds(
    variables: tuple[list[bytes], bool, str],
    questions: list[tuple[str, str | int, int, object]],
    stamped: list[tuple[str, answers.Stamp]],
    hashed: list[tuple[str, int, str]],
    environment: dict[bytes, bytes],
) -> bool:
    names, asks_for_all, digest_of_values = variables
    if answers.digest_of_variables(names, asks_for_all, environment) != digest_of_values:
        return False
    bytes_in_all = sum(size for _, size, _ in hashed)
    return (
        all(answers.sha256(answers.read_exactly(path, size), bytes_in_all) == digest for path, size, digest in hashed)
        and all(answers.has_stamp(path, stamp) for path, stamp in stamped)
        and all(answers.answer(kind, subject, more) == before for kind, subject, more, before in questions)
    )


def _verified(source: bytes | tuple[str, int, str]) -> bytes:
    """An output is in the receipt if it has this checkout's paths, and else a file of the entry with its hash."""
    if isinstance(source, bytes):
        return source
    path, size, digest = source
    data = answers.read_exactly(path, size)
    if answers.sha256(data) != digest:
        raise ValueError("the entry is damaged")
    return data


def _count(
    directory: str,
    environment: dict[bytes, bytes],
    started: float,
    *,
    name: str,
    runtime: str,
    tier: str,
    build_ms: int,
    json_to_touch: str | None,
    use: dict[str, str | float],
) -> None:
    """Count the hit, and mark the entry as used, as the look would have. A hit needs no successful write."""
    run_folder = environment.get(b"KCACHE_RUN_COUNTS", b"").decode(errors="surrogateescape")
    saved_ms = build_ms - round((time.monotonic() - started) * 1000)
    try:
        CountersFile(directory).update({f"hits.{tier}": 1, "saved_ms": saved_ms}, {})
        runtimes_file(directory).update({counter_of(runtime, "hits"): 1, counter_of(runtime, "saved_ms"): saved_ms}, {})
    except OSError:
        pass
    if run_folder:
        from kernel_cache.store.run_log import HIT, USE, RunLog  # noqa: PLC0415 (only `kcache exec` keeps a log)

        RunLog(run_folder).add(HIT, runtime, name, tier=tier, seconds=saved_ms / 1000)
        if use:
            RunLog(run_folder).add(USE, runtime, name, **use)
    if json_to_touch is not None:
        try:
            posix.utime(json_to_touch)
        except OSError:
            return
