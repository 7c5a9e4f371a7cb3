"""Writing a hit's files and messages as the compiler would have."""

import posix

from kernel_cache.cc.answers import is_regular


def write_output(path: str, data: bytes, *, is_executable: bool) -> None:
    """After an OSError the compiler must run, since it alone knows what to do with a link, a device or a full disk."""
    if not is_file_or_absent(path):
        raise FileExistsError(f"{path}: is not a plain file")
    mode = 0o777 if is_executable else 0o666
    if b"\0" not in data:  # a compiler overwrites a depfile or assembly, which so keeps its mode and its other names
        _write(path, posix.O_TRUNC, mode, data)
        return
    aside = f"{path.rpartition('/')[0]}/.kcache-{posix.urandom(8).hex()}"
    try:
        _write(aside, posix.O_EXCL, mode, data)
        _remove(path)  # as a compiler does. ext4 would start writing to the disk for a rename over a file.
        posix.replace(aside, path)
    except BaseException:
        _remove(aside)
        raise


def is_file_or_absent(path: str) -> bool:
    try:
        return is_regular(posix.lstat(path))
    except OSError:
        return True


def show(stream: int, text: bytes) -> None:
    """Print on a stream of the build's. If nobody reads it any more, the compiler's own words would be lost too."""
    while text:
        try:
            text = text[posix.write(stream, text) :]
        except BlockingIOError:  # the build has made its pipe non-blocking
            import select  # noqa: PLC0415 (see `__init__.py`)

            select.select([], [stream], [])
        except OSError:
            return


def _remove(path: str) -> None:
    try:
        posix.unlink(path)
    except FileNotFoundError:
        return


def _write(path: str, flags: int, mode: int, data: bytes) -> None:
    with open(posix.open(path, posix.O_WRONLY | posix.O_CREAT | flags, mode), "wb") as file:
        file.write(data)
