"""What a remote must do. It moves named runs of bytes, and knows nothing of what they hold.

Override `get_ranges` so that a listing downloads no binary, and `has_same` so that `push` downloads nothing. Objects
are rarely over 1 MiB; if `get` passes its chunks through `self.gather`, a job waits for a longer one while they keep
coming. A URL needs a host, unless you override `check_url`. `self.url` is a `RemoteUrl`, with `scheme`, `host`, `port`,
`path`, `user`, `password` and `options`. List the options that you take in the class's `options`.
"""

import io
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from kernel_cache.errors import ArgumentError
from kernel_cache.store.remotes.url import RemoteUrl

LEASE_SUFFIX = ".lease"
DRAFT_SUFFIX = ".draft"
PROBE_NAME = "doctor.probe"  # no object has it, so asking for it shows only whether the remote answers
_PROGRESS_BYTES = 64 << 10  # or a server that sends a byte at a time could hold a job for ever


class StoredObject(NamedTuple):
    """What a listing says of an object. `stored_at` is in seconds since 1970, if the remote keeps that."""

    size: int
    stored_at: float | None = None


class Remote(ABC):
    """A store that can be read. One that can do more also inherits from the classes below.

    Each process makes its own, and any of its threads may call. A method raises what its library raises, and waits at
    most `timeout` seconds for progress. Import that library in `__init__`, since a URL is checked in every process.
    """

    # The options that its URLs may have. With None, any query is allowed, and is kept out of messages.
    options: tuple[str, ...] | None = ()
    # How many objects one `get_many` or `put_many` should be given, and how many of those calls to make at once.
    batch_size = 1
    parallel_calls = 16
    progressed_at = 0.0  # when `gather` last got further, by the monotonic clock

    def __init__(self, url: RemoteUrl, timeout: float) -> None:
        self.url = url
        self.timeout = timeout

    @classmethod
    def check_url(cls, url: RemoteUrl) -> None:
        """Raise ArgumentError if the URL is wrong for this kind. The message must not quote it."""
        if not url.host:
            raise ArgumentError(f"needs the name of a host or a bucket after {url.scheme}://")

    @classmethod
    def describe_error(cls, message: str) -> str:
        """Return the part of a library's message that a user should see, without any credential from elsewhere."""
        return message.partition("\n")[0]

    @abstractmethod
    def get(self, name: str) -> bytes | None:
        """Return an object, or None if there is none of this name."""

    def get_many(self, names: Sequence[str]) -> list[bytes | None]:
        return list(map(self.get, names))

    def get_ranges(self, ranges: Sequence[tuple[str, int, int]]) -> list[bytes | None]:
        """For each name, start and length, return as much of that as the object has. Listings use this."""
        objects = self.get_many([name for name, _, _ in ranges])
        return [data and data[start : start + length] for data, (_, start, length) in zip(objects, ranges, strict=True)]

    def check(self) -> None:
        """Raise if the remote cannot be used. `doctor` asks, and so does whatever needs all of the remote."""
        self.get(PROBE_NAME)

    def get_file(self, name: str, limit: int) -> bytes | None:
        """Like `get`, for a store that may hold a plain directory of kernels. It may refuse past `limit` bytes."""
        return None

    def gather(self, chunks: Iterable[bytes | memoryview]) -> bytes:
        """Join an object's chunks as they arrive. A job goes on waiting for a `get` that makes progress in this way."""
        whole, noted = io.BytesIO(), 0
        for chunk in chunks:
            whole.write(chunk)
            if whole.tell() - noted >= _PROGRESS_BYTES:
                noted, self.progressed_at = whole.tell(), time.monotonic()
        return whole.getvalue()

    def close(self) -> None:  # noqa: B027 (not every remote keeps any)
        """Let go of idle connections."""


class WritableRemote(Remote):
    """A remote that takes uploads."""

    # Whether objects expire, so that a hit is worth a call of `touch`.
    expires = False

    @abstractmethod
    def put(self, name: str, data: bytes, *, replace: bool) -> bool:
        """Store an object in one step. Return False if the name is taken and `replace` is not set."""

    def put_many(self, objects: Sequence[tuple[str, bytes]], *, replace: bool) -> list[bool]:
        return [self.put(name, data, replace=replace) for name, data in objects]

    def has_same(self, objects: Sequence[tuple[str, bytes]]) -> list[bool]:
        """Say of each object whether it is known, without downloading it, to be there with just these bytes."""
        return [False] * len(objects)

    def touch(self, names: Sequence[str]) -> None:
        """Start each object's time to expiry again."""


class ListableRemote(Remote):
    """A remote that can say what it holds, so that it can be listed, and `pull` takes patterns."""

    @abstractmethod
    def list_objects(self) -> dict[str, StoredObject]:
        """Return every object by its name."""


class DeletingRemote(WritableRemote, ListableRemote):
    """A remote on which `rm` and `prune` work."""

    @abstractmethod
    def delete(self, names: Sequence[str]) -> None:
        """Delete those of the objects that exist."""


class LeasingRemote(WritableRemote):
    """A remote that lends a lease on a name, so that a fleet builds each kernel once."""

    @property
    def lease_seconds(self) -> float:
        """How long a lease lasts unless it is renewed."""
        return max(self.url.duration("lease", 15), 0.3)

    @abstractmethod
    def acquire(self, name: str, token: str) -> str:
        """Take the lease if it is free or has run out. Return its holder's token, or "" if that is unknown."""

    @abstractmethod
    def renew(self, name: str, token: str) -> bool:
        """Start the lease's time again. Return False if it is no longer this token's."""

    @abstractmethod
    def release(self, name: str, token: str) -> None:
        """End the lease, if it is still this token's."""
