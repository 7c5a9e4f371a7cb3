"""S3 and its kin, through obstore.

A lease is an object made by a conditional put, which its holder rewrites as it goes. A waiter takes it over once
its ETag has stood for the lease's length by the waiter's own clock, so no two clocks need agree.
"""

import os
import time
from contextlib import suppress
from datetime import timedelta
from typing import Any
from urllib.parse import unquote

from kernel_cache.errors import RemoteError
from kernel_cache.pack.files import too_large
from kernel_cache.store.portable import MAX_OBJECT_BYTES
from kernel_cache.store.remotes.base import LEASE_SUFFIX, Remote
from kernel_cache.store.remotes.obstore_library import native_library
from kernel_cache.store.remotes.url import RemoteUrl
from kernel_cache.store.units import parse_switch

_LONGEST_LEASE_SECONDS = 600


class S3Remote(Remote):
    def __init__(self, url: RemoteUrl, timeout: float) -> None:
        super().__init__(url, timeout)
        settings: Any = {name: url.options[name] for name in ("endpoint", "region") if name in url.options}
        if url.user:
            settings |= {"access_key_id": url.user, "secret_access_key": url.password}
        if parse_switch(url.options.get("anonymous", "no")):
            settings["skip_signature"] = True
        variables = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
        endpoint = settings.get("endpoint") or next(filter(None, map(os.environ.get, variables)), "")
        wait = timedelta(seconds=timeout)
        self._library = native_library()
        self._store = self._library._store.S3Store(
            url.host,
            prefix=unquote(url.path) or None,
            config=settings | ({"endpoint": endpoint} if endpoint else {}),
            client_options={
                "allow_http": endpoint.startswith("http://"),
                "connect_timeout": wait,
                "read_timeout": wait,
                "timeout": timedelta(hours=1),
            },
            retry_config={"max_retries": 2, "retry_timeout": wait},
        )
        # By name: the ETag of a lease that we hold; and of another's, with when we first saw it.
        self._held: dict[tuple[str, str], Any] = {}
        self._watched: dict[str, tuple[Any, float]] = {}

    def get(self, name: str) -> bytes | None:
        found = self._get(name)
        return found and found[0]

    def list_objects(self) -> dict[str, int]:
        return {
            each["path"]: each["size"] for page in self._library.list(self._store, chunk_size=1000) for each in page
        }

    def put(self, name: str, data: bytes, *, replace: bool) -> bool:
        return self._put(name, data, "overwrite" if replace else "create") is not None

    def acquire(self, name: str, token: str) -> str:
        mode: Any = "create"
        if found := self._get(name + LEASE_SUFFIX):
            holder, _, rest = found[0].decode(errors="replace").partition("\n")
            if self._watched.get(name, (None,))[0] != found[1]:
                self._watched[name] = (found[1], time.monotonic())
            seconds = self.url.lease_seconds
            with suppress(ValueError):  # the holder's length is the one that it renews by
                seconds = min(_LONGEST_LEASE_SECONDS, float(rest.partition("\n")[0]))
            if time.monotonic() - self._watched[name][1] < seconds:
                return holder
            mode = {"e_tag": found[1]}
        self._watched.pop(name, None)
        return token if self._write_lease(name, token, mode) else ""

    def renew(self, name: str, token: str) -> bool:
        e_tag = self._held.get((name, token))
        return e_tag is not None and self._write_lease(name, token, {"e_tag": e_tag})

    def release(self, name: str, token: str) -> None:
        self._held.pop((name, token), None)
        found = self._get(name + LEASE_SUFFIX)
        if found and found[0].startswith(f"{token}\n".encode()):
            self._library.delete(self._store, name + LEASE_SUFFIX)

    def _write_lease(self, name: str, token: str, mode: Any) -> bool:
        text = f"{token}\n{self.url.lease_seconds}\n{os.urandom(8).hex()}\n"  # new bytes, for a new ETag
        if (result := self._put(name + LEASE_SUFFIX, text.encode(), mode)) is not None:
            self._held[name, token] = result["e_tag"]
        return result is not None

    def _get(self, name: str) -> tuple[bytes, Any] | None:
        try:
            result = self._library.get(self._store, name)
        except FileNotFoundError as error:
            if "NoSuchBucket" in str(error):
                raise RemoteError("there is no such bucket") from None
            return None
        if (meta := result.meta)["size"] > MAX_OBJECT_BYTES:
            raise too_large(self.place + name, meta["size"], MAX_OBJECT_BYTES)
        return result.bytes().to_bytes(), meta["e_tag"]

    def _put(self, name: str, data: bytes, mode: Any) -> Any:
        try:
            return self._library.put(self._store, name, data, mode=mode, use_multipart=False)
        except (self._library.exceptions.AlreadyExistsError, self._library.exceptions.PreconditionError):
            return None
