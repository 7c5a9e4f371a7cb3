"""What a remote must do: hold named objects, and lend a lease on a name."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from kernel_cache.errors import RemoteError
from kernel_cache.pack.pack import KernelPack
from kernel_cache.store.portable import OBJECT_SUFFIX, decode_object
from kernel_cache.store.remotes.url import RemoteUrl

LEASE_SUFFIX = ".lease"


class Remote(ABC):
    """Any thread may call. A method raises what its library raises, and waits at most `timeout` for progress."""

    # How many objects one `get_many` or `put_many` should be given, and how many of those calls to make at once.
    batch_size = 1
    parallel_calls = 16

    def __init__(self, url: RemoteUrl, timeout: float) -> None:
        self.url = url
        self.place = f"{url}/"

    @abstractmethod
    def get(self, name: str) -> bytes | None: ...

    def get_many(self, names: Sequence[str]) -> list[bytes | None]:
        return list(map(self.get, names))

    def entry(self, name: str, data: bytes | None) -> KernelPack | None:
        """The verified entry, given its object or the lack of one."""
        return None if data is None else decode_object(self.place, name, data)

    def get_entry(self, name: str) -> KernelPack | None:
        return self.entry(name, self.get(name + OBJECT_SUFFIX))

    def touch(self, name: str) -> None:  # noqa: B027
        """Put off an object's expiry."""

    def list_objects(self) -> dict[str, int]:
        """The name and size of each."""
        raise RemoteError("a static host cannot be listed, so name each entry in full")

    def put(self, name: str, data: bytes, *, replace: bool) -> bool:
        """In one step. False if the name is taken, and `replace` is not set."""
        raise NotImplementedError

    def put_many(self, objects: Sequence[tuple[str, bytes]], *, replace: bool) -> list[bool]:
        return [self.put(name, data, replace=replace) for name, data in objects]

    def acquire(self, name: str, token: str) -> str:
        """Take the lease if it is free or has run out. Returns its holder's token, or "" if that is unknown."""
        raise NotImplementedError

    def renew(self, name: str, token: str) -> bool:
        """False if the lease is no longer this token's."""
        raise NotImplementedError

    def release(self, name: str, token: str) -> None:
        raise NotImplementedError

    def close(self) -> None:  # noqa: B027
        """Let go of idle connections."""
