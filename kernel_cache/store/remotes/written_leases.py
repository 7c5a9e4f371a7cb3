"""Leases on a remote where nothing expires.

A lease is an object that its holder rewrites as it goes. A waiter takes it over once one version has stood for the
lease's length by the waiter's own clock, so no two clocks need agree.

`NAME.lease` has three lines: the holder's token, the length in seconds, and one that changes at each renewal. In Redis,
where it expires, it is the token alone.
"""

import os
import time
from abc import abstractmethod
from contextlib import suppress
from typing import Any

from kernel_cache.store.remotes.remote import LEASE_SUFFIX, DeletingRemote, LeasingRemote
from kernel_cache.store.remotes.url import RemoteUrl

LONGEST_LEASE_SECONDS = 600


class WrittenLeases(LeasingRemote, DeletingRemote):
    """Makes leases of a remote's conditional writes. A version is whatever tells one write from another."""

    def __init__(self, url: RemoteUrl, timeout: float) -> None:
        super().__init__(url, timeout)
        # By name: the version of a lease that we hold; and of another's, with when we first saw it.
        self._held: dict[tuple[str, str], Any] = {}
        self._watched: dict[str, tuple[Any, float]] = {}

    @abstractmethod
    def get_with_version(self, name: str) -> tuple[bytes, Any] | None: ...

    @abstractmethod
    def put_over(self, name: str, data: bytes, version: Any) -> Any:
        """Write an object if it has this version, or with None if it is absent. Return its new version, or None."""

    def acquire(self, name: str, token: str) -> str:
        version = None
        if found := self.get_with_version(name + LEASE_SUFFIX):
            text, version = found
            holder, _, rest = text.decode(errors="replace").partition("\n")
            if self._watched.get(name, (None,))[0] != version:
                self._watched[name] = (version, time.monotonic())
            seconds = self.lease_seconds
            with suppress(ValueError):  # the holder's length is the one that it renews by
                seconds = min(LONGEST_LEASE_SECONDS, float(rest.partition("\n")[0]))
            if time.monotonic() - self._watched[name][1] < seconds:
                return holder
        self._watched.pop(name, None)
        return token if self._write_lease(name, token, version) else ""

    def renew(self, name: str, token: str) -> bool:
        version = self._held.get((name, token))
        return version is not None and self._write_lease(name, token, version)

    def release(self, name: str, token: str) -> None:
        self._held.pop((name, token), None)
        found = self.get_with_version(name + LEASE_SUFFIX)
        if found and found[0].startswith(f"{token}\n".encode()):
            self.delete([name + LEASE_SUFFIX])

    def _write_lease(self, name: str, token: str, version: Any) -> bool:
        text = f"{token}\n{self.lease_seconds}\n{os.urandom(8).hex()}\n"  # new bytes, for a new version
        if (written := self.put_over(name + LEASE_SUFFIX, text.encode(), version)) is not None:
            self._held[name, token] = written
        return written is not None
