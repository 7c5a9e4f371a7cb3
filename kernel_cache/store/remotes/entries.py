"""Turning what a remote holds into verified entries: first an entry's object, and then the pieces that it names."""

import io
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import TypeVar

from kernel_cache.errors import DamagedError, KernelCacheError, NewerFormatError, NotAKernelError
from kernel_cache.pack.pack import KernelPack, read_pack
from kernel_cache.store.formats.kpack import OBJECT_SUFFIX, decode_object
from kernel_cache.store.formats.pieces import PIECE_BYTES, LargeFile, Piece, decode_piece
from kernel_cache.store.formats.portable import FetchedFiles
from kernel_cache.store.remotes.connection import Connection
from kernel_cache.store.remotes.in_flight import in_flight
from kernel_cache.store.remotes.remote import Remote

_Value = TypeVar("_Value")
# Returns a file's bytes, given its sha256 and size, if this host has them. They are then not downloaded.
FindFile = Callable[[str, int], bytes | None]
MOST_WAITING_BYTES = 64 << 20  # of the entries whose objects have arrived, and whose pieces have not
# A download that needs no piece still counts as this much in flight, since its caller may hold a file open for it.
_LEAST_STEP_BYTES = PIECE_BYTES // 8


class Download:
    """An entry whose object has arrived. It is whole once it has been given each of its `large_files`."""

    def __init__(self, place: object, name: str, data: bytes) -> None:
        self.name = name
        self.shown = f"{place}/{name}{OBJECT_SUFFIX}"
        self._prefix = f"{place}/"
        self._files, self._large_by_path = decode_object(self.shown, data)
        self._error: DamagedError | None = None
        self.large_files = list(dict.fromkeys(self._large_by_path.values()))
        self.size = sum(map(len, self._files.values()))

    def object_names(self) -> list[str]:
        return [self.name + OBJECT_SUFFIX, *(piece.name for file in self.large_files for piece in file.pieces())]

    def give(self, file: LargeFile, found: bytes | DamagedError) -> None:
        if isinstance(found, DamagedError):
            self._error = found
        else:
            self._files |= {path: found for path, each in self._large_by_path.items() if each == file}

    def take_pack(self) -> KernelPack:
        """Verify the entry and hand it over. Its bytes are no longer kept here."""
        files = {self._prefix + path: data for path, data in self._files.items()}
        self._files = {}
        if self._error is not None:
            raise self._error
        try:
            return read_pack(f"{self._prefix}{self.name}.json", FetchedFiles(lambda path, _limit: files.get(path)))
        except (FileNotFoundError, NotAKernelError):
            raise DamagedError(f"{self.shown}: does not hold the entry of its name") from None


# A piece to fetch for a download's file; or with neither, the point at which that download is whole.
_Step = tuple[Download, LargeFile | None, Piece | None]


def no_file(_digest: str, _size: int) -> None:
    return None


def get_entry(remote: Remote, name: str) -> bytes | KernelPack | None:
    """Fetch an entry's object. Without one, look for the entry as the files of a plain directory."""
    data = remote.get(name + OBJECT_SUFFIX)
    return _plain_entry(remote, name) if data is None else data


def fetch_entry(connection: Connection, name: str, find: FindFile = no_file) -> KernelPack | None:
    found = connection.call(partial(get_entry, name=name))
    if not isinstance(found, bytes):
        return found
    download = Download(connection.url, name, found)
    complete(connection, download, find)
    return download.take_pack()


def fetch_entries(
    connection: Connection, sizes: Iterable[tuple[str, int]], find: FindFile = no_file
) -> Iterator[tuple[str, KernelPack | KernelCacheError | None]]:
    """Yield each name with its verified entry, what is wrong with it, or None. Those with large files come last."""

    def get(remote: Remote, names: Sequence[str]) -> list[bytes | KernelPack | KernelCacheError | None]:
        try:
            objects = remote.get_many([name + OBJECT_SUFFIX for name in names])
        except DamagedError as error:
            return [error] * len(names)
        pairs = zip(names, objects, strict=True)
        return [_or_error(partial(_plain_entry, remote, name)) if data is None else data for name, data in pairs]

    def finish_waiting() -> Iterator[tuple[str, KernelPack | KernelCacheError | None]]:
        for download in completed(connection, waiting, find):
            yield download.name, _or_error(download.take_pack)
        waiting.clear()

    waiting: list[Download] = []
    waiting_bytes = 0
    for name, found in in_flight(connection, sizes, get):
        if not isinstance(found, bytes):
            yield name, found
        elif isinstance(download := _or_error(partial(Download, connection.url, name, found)), KernelCacheError):
            yield name, download
        elif not download.large_files:
            yield name, _or_error(download.take_pack)
        else:
            waiting.append(download)
            waiting_bytes += download.size
            if waiting_bytes > MOST_WAITING_BYTES:
                yield from finish_waiting()
                waiting_bytes = 0
    yield from finish_waiting()


def complete(connection: Connection, download: Download, find: FindFile) -> None:
    if download.large_files:
        list(completed(connection, [download], find))


def completed(
    connection: Connection,
    downloads: Sequence[Download],
    find: FindFile,
    *,
    may_start: Callable[[Download], bool] = lambda _download: True,
    before_each_piece: Callable[[], object] = lambda: None,
) -> Iterator[Download]:
    """Give the downloads their large files, each of which is fetched once, and yield each download when it is whole."""
    users = Counter(file for download in downloads for file in download.large_files)
    # The files that have been asked for and that some download still needs. A buffer is one that is arriving.
    files: dict[LargeFile, io.BytesIO | bytes | DamagedError] = {}

    def let_go(download: Download) -> None:
        for file in download.large_files:
            users[file] -= 1
            if not users[file]:
                files.pop(file, None)

    def steps() -> Iterator[tuple[_Step, int]]:
        for download in _sharers_together(downloads):
            if not may_start(download):
                let_go(download)
                continue
            held = _LEAST_STEP_BYTES
            for file in [each for each in download.large_files if each not in files]:
                if (data := find(*file)) is not None:
                    files[file] = data
                    held += file.size
                    continue
                files[file] = io.BytesIO()
                for piece in file.pieces():
                    if isinstance(files[file], io.BytesIO):
                        before_each_piece()
                        yield (download, file, piece), piece.size
            yield (download, None, None), held

    for (download, file, _), found in in_flight(connection, steps(), _get_pieces):
        if file is None:
            for each in download.large_files:
                if isinstance(whole := files[each], io.BytesIO):
                    whole = files[each] = whole.getvalue()
                download.give(each, whole)
            whole = b""  # or it would stay in memory while the next file arrives
            let_go(download)
            yield download
        elif isinstance(found, DamagedError):
            files[file] = found
        elif isinstance(buffer := files[file], io.BytesIO):
            buffer.write(found)


def _get_pieces(remote: Remote, steps: Sequence[_Step]) -> list[bytes | DamagedError]:
    names = [piece.name for _, _, piece in steps if piece]
    objects = dict(zip(names, remote.get_many(names), strict=True)) if names else {}
    found: list[bytes | DamagedError] = []
    for download, _, piece in steps:
        try:
            found.append(decode_piece(download.shown, piece, objects[piece.name]) if piece else b"")
        except DamagedError as error:
            found.append(error)
    return found


def _sharers_together(downloads: Iterable[Download]) -> Iterator[Download]:
    """Keep the order, but let those with the same binary follow each other, so that it leaves memory soon."""
    groups = defaultdict(list)
    for download in downloads:
        groups[tuple(download.large_files[:1])].append(download)
    return (download for group in groups.values() for download in group)


def _plain_entry(remote: Remote, name: str) -> KernelPack | None:
    place = f"{remote.url}/"
    files = FetchedFiles(lambda path, limit: remote.get_file(path.removeprefix(place), limit))
    try:
        pack = read_pack(f"{place}{name}.json", files)
    except FileNotFoundError:
        return None
    except NotAKernelError as error:
        raise DamagedError(str(error)) from None
    files.exists(f"{place}{name}.info")  # now, so that storing the pack makes no request
    return pack


def _or_error(action: Callable[[], _Value]) -> _Value | KernelCacheError:
    try:
        return action()
    except (DamagedError, NewerFormatError) as error:
        return error
