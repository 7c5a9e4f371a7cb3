"""What S3, Google Cloud Storage and Azure have in common, through obstore. A lease is made by a conditional put.

Except on S3, a prefix that holds a foreign key such as `a//b` cannot be listed.
"""

import re
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from hashlib import md5
from typing import Any
from urllib.parse import unquote

from kernel_cache.errors import RemoteError
from kernel_cache.log import logger
from kernel_cache.pack.files import MAX_OBJECT_BYTES, too_large
from kernel_cache.store.remotes.obstore_library import native_library
from kernel_cache.store.remotes.remote import StoredObject
from kernel_cache.store.remotes.retries import BUSY_STATUSES, BusyError
from kernel_cache.store.remotes.url import RemoteUrl, secrets_of_environment, without_secrets
from kernel_cache.store.remotes.written_leases import WrittenLeases
from kernel_cache.units import parse_switch

_CHUNK_BYTES = 64 << 10


class ObjectStoreRemote(WrittenLeases):
    """Keeps each object under the URL's path in a bucket. A subclass turns the URL into obstore's settings."""

    parallel_calls = 48
    extra: str  # which installs what it needs
    # Where a service says "denied" of an absent object to whoever may not list: the permission that ends that.
    permission_to_list: str | None = None

    def __init__(self, url: RemoteUrl, timeout: float) -> None:
        super().__init__(url, timeout)
        self._library = native_library(self.extra)
        self._has_been_let_in = self._has_warned = False
        self.is_anonymous = parse_switch(url.options.get("anonymous", "no"))
        self._store = self.open_store()

    @abstractmethod
    def open_store(self) -> Any:
        """Return what `new_store` gives for this URL."""

    def new_store(
        self, kind: str, settings: dict[str, Any], endpoint: str, credentials: Callable[[], Any] | None = None
    ) -> Any:
        """Make obstore's class of this name. What the settings leave out, it takes from the cloud's own variables."""
        wait = timedelta(seconds=self.timeout)
        timeouts = {"connect_timeout": wait, "read_timeout": wait, "timeout": timedelta(hours=1)}
        if self.is_anonymous:
            settings = settings | {"skip_signature": True}
        return getattr(self._library._store, kind)(  # noqa: SLF001 (the native module has no public name)
            self.url.host,
            prefix=unquote(self.url.path) or None,
            config=settings,
            credential_provider=credentials,
            client_options={"allow_http": endpoint.startswith("http://"), **timeouts},
            # These few are for dropped connections. More would also be spent on a server that is plainly down.
            retry_config={"max_retries": 2, "retry_timeout": wait},
        )

    @classmethod
    def describe_error(cls, message: str) -> str:
        message = without_secrets(message, secrets_of_environment())
        message = re.sub(r"(https?://[^\s?]*)\?[^\s\"]*", r"\1", message)  # a query may hold a signature or a token
        if found := re.search(r"<Code>(.*?)</Code>(?:\s*<Message>([^<\n]*))?", message):
            return ": ".join(filter(None, found.groups()))
        # obstore puts the system's own words deep in a dump of its error.
        deepest = re.findall(r'message: "(.*?)"', message)[-1:]
        return ": ".join([message.partition("\n")[0][:300].rstrip(". "), *deepest])

    def get(self, name: str) -> bytes | None:
        found = self.get_with_version(name)
        return found and found[0]

    def get_with_version(self, name: str) -> tuple[bytes, Any] | None:
        if (result := self._start_reading(name, {})) is None:
            return None
        if (meta := result.meta)["size"] > MAX_OBJECT_BYTES:
            raise too_large(f"{self.url}/{name}", meta["size"], MAX_OBJECT_BYTES)
        return self.gather(result.stream(_CHUNK_BYTES)), _version_in(meta)

    def get_ranges(self, ranges: Sequence[tuple[str, int, int]]) -> list[bytes | None]:
        return [self._get_range(*each) for each in ranges]

    def has_same(self, objects: Sequence[tuple[str, bytes]]) -> list[bool]:
        """An ETag is the MD5 of the bytes, except on Azure and in a bucket that encrypts with its owner's keys."""

        def is_same(name: str, data: bytes) -> bool:
            with suppress(FileNotFoundError, self._library.exceptions.PermissionDeniedError), _telling_busy():
                e_tag = self._library.head(self._store, name)["e_tag"]
                return str(e_tag).strip('"') == md5(data, usedforsecurity=False).hexdigest()
            return False

        return [is_same(*each) for each in objects]

    def list_objects(self) -> dict[str, StoredObject]:
        try:
            with _telling_busy():
                listed = [each for page in self._library.list(self._store, chunk_size=1000) for each in page]
        except self._library.exceptions.InvalidPathError as error:
            return self.list_despite_foreign_key(str(error).partition("\n")[0])
        return {each["path"]: StoredObject(each["size"], each["last_modified"].timestamp()) for each in listed}

    def list_despite_foreign_key(self, cause: str) -> dict[str, StoredObject]:
        """obstore refuses a whole page of a listing for one key such as `logs//a` or `a/../b`."""
        raise RemoteError(f"cannot be listed while a foreign key lies under its prefix: {cause}")

    def put(self, name: str, data: bytes, *, replace: bool) -> bool:
        return self._put(name, data, "overwrite" if replace else "create") is not None

    def put_over(self, name: str, data: bytes, version: Any) -> Any:
        with suppress(FileNotFoundError):  # which is the answer for a version of an object that has gone
            if result := self._put(name, data, version or "create"):
                return _version_in(result)
        return None

    def delete(self, names: Sequence[str]) -> None:
        for name in names:
            with suppress(FileNotFoundError), _telling_busy():
                self._library.delete(self._store, name)

    def _get_range(self, name: str, start: int, length: int) -> bytes | None:
        try:
            result = self._start_reading(name, {"range": (start, start + length)})
        except self._library.exceptions.GenericError as error:
            if "status code: 416" in str(error):  # the object ends before the range starts
                return b""
            raise
        return None if result is None else bytes(result.bytes())

    def _start_reading(self, name: str, options: dict[str, Any]) -> Any:
        try:
            with _telling_busy():
                result = self._library.get(self._store, name, options=options)
        except FileNotFoundError as error:
            if re.search("NoSuchBucket|ContainerNotFound", str(error)):
                raise RemoteError("there is no such bucket or container") from None
            return None
        except self._library.exceptions.PermissionDeniedError as error:
            if self.permission_to_list is None or "<Code>AccessDenied<" not in str(error):
                raise
            if not (self._has_been_let_in or self._has_warned):
                self._has_warned = True
                message = "kcache: %s: AccessDenied is taken for a miss; grant %s"
                logger().warning(message, self.url, self.permission_to_list)
            return None
        self._has_been_let_in = True
        return result

    def _put(self, name: str, data: bytes, mode: Any) -> Any:
        with (
            suppress(self._library.exceptions.AlreadyExistsError, self._library.exceptions.PreconditionError),
            _telling_busy(),
        ):
            return self._library.put(self._store, name, data, mode=mode, use_multipart=False)
        return None


def _version_in(answer: Any) -> dict[str, str]:
    """Google tells one write from another by its version, and the others by its ETag."""
    return {"e_tag": answer["e_tag"] or "", "version": answer["version"] or ""}


@contextmanager
def _telling_busy() -> Iterator[None]:
    """Raise BusyError for an answer that asks for a retry. obstore has the status only in its message.

    S3's conflict between two conditional puts is one, though obstore raises the same as for a name that is taken.
    """
    try:
        yield
    except Exception as error:
        status = re.search(r"status code: (\d+)", str(error))
        if (status and int(status[1]) in BUSY_STATUSES) or "<Code>ConditionalRequestConflict<" in str(error):
            raise BusyError(str(error)) from None
        raise
