"""A static host, which serves either the objects of a bucket or a plain `kernel_meta` directory."""

import urllib.error
import urllib.request
from base64 import b64encode
from typing import Any
from urllib.parse import quote

from kernel_cache.errors import DamagedError, NotAKernelError, RemoteError
from kernel_cache.pack.files import OtherFiles, absent
from kernel_cache.pack.pack import KernelPack
from kernel_cache.pack.reader import read_pack_from
from kernel_cache.store.portable import MAX_OBJECT_BYTES
from kernel_cache.store.remotes.base import Remote
from kernel_cache.store.remotes.url import RemoteUrl

_CHUNK_BYTES = 1 << 20


class HttpRemote(Remote):
    def __init__(self, url: RemoteUrl, timeout: float) -> None:
        super().__init__(url, timeout)
        self._timeout = timeout
        handlers: list[Any] = [_Redirects]
        if url.scheme == "https":
            import ssl

            # One for all requests: loading the system's certificates takes longer than a request.
            handlers.append(urllib.request.HTTPSHandler(context=ssl.create_default_context()))
        self._opener = urllib.request.build_opener(*handlers)

    def get(self, name: str, limit: int = MAX_OBJECT_BYTES) -> bytes | None:
        url = self.url
        address = f"{url.scheme}://{url.authority}{quote(f'/{url.path}'.rstrip('/'), '/%')}/{quote(name)}"
        request = urllib.request.Request(f"{address}?{url.query}" if url.query else address)
        request.add_header("User-Agent", "kcache")
        if url.user or url.password:
            credentials = b64encode(f"{url.user}:{url.password}".encode()).decode()
            request.add_unredirected_header("Authorization", f"Basic {credentials}")
        try:
            with self._opener.open(request, timeout=self._timeout) as response:
                parts, size = [], 0
                while size + (response.length or 0) <= limit and (part := response.read(_CHUNK_BYTES)):
                    parts.append(part)
                    size += len(part)
                if size + (response.length or 0) > limit:
                    raise DamagedError(f"{self.place}{name}: is past the limit of {limit >> 20:,} MiB")
                if response.length:
                    raise RemoteError("it closed the connection in the middle of an answer")
                return b"".join(parts)
        except urllib.error.HTTPError as error:
            with error:
                if error.code in (404, 410):
                    return None
                raise RemoteError(f"HTTP status {error.code} {error.reason}") from None
        except urllib.error.URLError as error:
            raise RemoteError(str(error.reason)) from None

    def entry(self, name: str, data: bytes | None) -> KernelPack | None:
        if data is not None:
            return super().entry(name, data)
        files = _Served(self)
        try:
            pack = read_pack_from(f"{self.place}{name}.json", files)
        except FileNotFoundError:
            return None
        except NotAKernelError as error:
            raise DamagedError(str(error)) from None
        files.exists(f"{self.place}{name}.info")  # now, so that storing the pack makes no request
        return pack


class _Served(OtherFiles):
    """The files of one entry, each asked for once."""

    def __init__(self, remote: HttpRemote) -> None:
        self._remote = remote
        self._files: dict[str, bytes | None] = {}

    def read(self, path: str, limit: int) -> bytes:
        if path not in self._files:
            self._files[path] = self._remote.get(path.removeprefix(self._remote.place), limit)
        if (data := self._files[path]) is None:
            raise absent(path)
        return data


class _Redirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, request: urllib.request.Request, *details: Any) -> urllib.request.Request | None:
        if not str(details[-1]).startswith(("https://", f"{request.type}://")):
            raise RemoteError("it redirects to a URL that is not HTTPS")
        return super().redirect_request(request, *details)
