"""S3 and its kin, through obstore. A lease is made by a conditional put, and its version is its ETag."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from hashlib import md5
from typing import Any
from urllib.parse import unquote

from kernel_cache.errors import RemoteError
from kernel_cache.log import logger
from kernel_cache.pack.files import MAX_OBJECT_BYTES, too_large
from kernel_cache.store.remotes.obstore_library import native_library
from kernel_cache.store.remotes.remote import StoredObject
from kernel_cache.store.remotes.url import AWS_KEY_VARIABLES, RemoteUrl, without_secrets
from kernel_cache.store.remotes.written_leases import WrittenLeases
from kernel_cache.units import parse_switch


class S3Remote(WrittenLeases):
    """Keeps each object under the URL's path in a bucket."""

    options = ("endpoint", "region", "lease", "anonymous")
    parallel_calls = 48

    def __init__(self, url: RemoteUrl, timeout: float) -> None:
        super().__init__(url, timeout)
        settings: Any = {name: url.options[name] for name in ("endpoint", "region") if name in url.options}
        if url.user:
            settings |= {"access_key_id": url.user, "secret_access_key": url.password}
        if parse_switch(url.options.get("anonymous", "no")):
            settings["skip_signature"] = True
        variables = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
        endpoint = settings.get("endpoint") or next(filter(None, map(os.environ.get, variables)), "")
        if endpoint:
            settings["endpoint"] = endpoint
            if os.environ.get(variables[0]):  # obstore would prefer it to any `endpoint`
                settings["aws_endpoint_url_s3"] = endpoint
        # obstore would also send the environment's session token, which belongs to other keys.
        has_stray_token = url.user and any(map(os.environ.get, ("AWS_SESSION_TOKEN", "AWS_TOKEN")))
        keys = {"access_key_id": url.user, "secret_access_key": url.password, "token": None, "expires_at": None}
        wait = timedelta(seconds=timeout)
        timeouts = {"connect_timeout": wait, "read_timeout": wait, "timeout": timedelta(hours=1)}
        self._library = native_library()
        self._store = self._library._store.S3Store(  # noqa: SLF001 (the native module has no public name)
            url.host,
            prefix=unquote(url.path) or None,
            config=settings,
            credential_provider=(lambda: keys) if has_stray_token else None,
            client_options={"allow_http": endpoint.startswith("http://"), **timeouts},
            retry_config={"max_retries": 2, "retry_timeout": wait},
        )
        self._settings = settings
        self._has_been_let_in = self._has_warned = False

    @classmethod
    def describe_error(cls, message: str) -> str:
        message = without_secrets(message, (os.environ.get(name, "") for name in AWS_KEY_VARIABLES))
        if found := re.search(r"<Code>(.*?)</Code>(?:\s*<Message>(.*?)</Message>)?", message):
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
        return result.bytes().to_bytes(), meta["e_tag"]

    def get_ranges(self, ranges: Sequence[tuple[str, int, int]]) -> list[bytes | None]:
        results = (self._start_reading(name, {"range": (start, start + length)}) for name, start, length in ranges)
        return [None if result is None else result.bytes().to_bytes() for result in results]

    def has_same(self, objects: Sequence[tuple[str, bytes]]) -> list[bool]:
        """An ETag is the MD5 of the bytes, unless the bucket encrypts with its owner's keys."""

        def is_same(name: str, data: bytes) -> bool:
            with suppress(FileNotFoundError, self._library.exceptions.PermissionDeniedError):
                e_tag = self._library.head(self._store, name)["e_tag"]
                return str(e_tag).strip('"') == md5(data, usedforsecurity=False).hexdigest()
            return False

        return [is_same(*each) for each in objects]

    def list_objects(self) -> dict[str, StoredObject]:
        try:
            listed = [each for page in self._library.list(self._store, chunk_size=1000) for each in page]
        except self._library.exceptions.InvalidPathError as error:
            from kernel_cache.store.remotes.s3_listing import list_bucket  # noqa: PLC0415 (it is rarely needed)

            return list_bucket(self.url, self._settings, self.timeout, str(error).partition("\n")[0])
        return {each["path"]: StoredObject(each["size"], each["last_modified"].timestamp()) for each in listed}

    def put(self, name: str, data: bytes, *, replace: bool) -> bool:
        return self._put(name, data, "overwrite" if replace else "create") is not None

    def put_over(self, name: str, data: bytes, version: Any) -> Any:
        with suppress(FileNotFoundError):  # which is how S3 answers for a version of an object that has gone
            if result := self._put(name, data, "create" if version is None else {"e_tag": version}):
                return result["e_tag"] or ""
        return None

    def delete(self, names: Sequence[str]) -> None:
        for name in names:
            with suppress(FileNotFoundError):
                self._library.delete(self._store, name)

    def _start_reading(self, name: str, options: dict[str, Any]) -> Any:
        try:
            result = self._library.get(self._store, name, options=options)
        except FileNotFoundError as error:
            if "NoSuchBucket" in str(error):
                raise RemoteError("there is no such bucket") from None
            return None
        except self._library.exceptions.PermissionDeniedError as error:
            if "<Code>AccessDenied<" not in str(error):
                raise
            # That is also how S3 says "no such key" to whoever may not list the bucket.
            if not (self._has_been_let_in or self._has_warned):
                self._has_warned = True
                logger().warning("kcache: %s: AccessDenied is taken for a miss; grant s3:ListBucket", self.url)
            return None
        self._has_been_let_in = True
        return result

    def _put(self, name: str, data: bytes, mode: Any) -> Any:
        try:
            return self._library.put(self._store, name, data, mode=mode, use_multipart=False)
        except (self._library.exceptions.AlreadyExistsError, self._library.exceptions.PreconditionError):
            return None
