"""A static host, which serves either the objects of a bucket or a plain `kernel_meta` directory.

It may answer 403 for what it lacks, compress with gzip, and redirect. A password goes only to the URL's own server.
"""

from base64 import b64encode
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote, urlsplit

from kernel_cache.errors import RemoteError
from kernel_cache.log import logger
from kernel_cache.pack.files import MAX_OBJECT_BYTES, PastLimitError
from kernel_cache.store.formats.deflate import inflate
from kernel_cache.store.remotes.remote import Remote
from kernel_cache.store.remotes.retries import BUSY_STATUSES, BusyError
from kernel_cache.store.remotes.url import RemoteUrl

_CHUNK_BYTES = 64 << 10


class HttpRemote(Remote):
    """Reads each object from under the URL's path."""

    options = None  # the query is sent along, as a signed URL needs

    def __init__(self, url: RemoteUrl, timeout: float) -> None:
        super().__init__(url, timeout)
        import ssl  # noqa: PLC0415 (both are slow to import, and a hit on this host needs neither)
        import urllib.request  # noqa: PLC0415

        class Redirects(urllib.request.HTTPRedirectHandler):
            """Refuses to follow a redirect from HTTPS to anything less, and tells the password to no other server."""

            def redirect_request(self, request: urllib.request.Request, *details: Any) -> urllib.request.Request | None:
                if not str(details[-1]).startswith(("https://", f"{request.type}://")):
                    raise RemoteError("it redirects to a URL that is not HTTPS")
                following = super().redirect_request(request, *details)
                password = request.get_header("Authorization")
                if following and password and _is_same_server(request.full_url, following.full_url):
                    following.add_unredirected_header("Authorization", password)
                return following

        # One context for all requests: loading the system's certificates takes longer than a request.
        context = ssl.create_default_context() if url.scheme == "https" else None
        self._opener = urllib.request.build_opener(Redirects, urllib.request.HTTPSHandler(context=context))
        self._urllib = urllib
        self._doubts_credentials = bool(url.user or url.password or url.query)

    def get(self, name: str) -> bytes | None:
        return self.get_file(name, MAX_OBJECT_BYTES)

    def get_file(self, name: str, limit: int) -> bytes | None:
        url = self.url
        address = f"{url.scheme}://{url.authority}{quote(f'/{url.path}'.rstrip('/'), '/%')}/{quote(name)}"
        request = self._urllib.request.Request(f"{address}?{url.query}" if url.query else address)
        request.add_header("User-Agent", "kcache")
        if url.user or url.password:
            credentials = b64encode(f"{url.user}:{url.password}".encode()).decode()
            request.add_unredirected_header("Authorization", f"Basic {credentials}")
        try:
            with self._opener.open(request, timeout=self.timeout) as response:
                self._doubts_credentials = False
                return self._read_body(response, f"{url}/{name}", limit)
        except self._urllib.error.HTTPError as error:
            with error:
                # Many hosts say 403 for what they lack, so as not to tell what they have.
                if error.code == 403 and self._doubts_credentials and not name.endswith(".kpack"):
                    self._doubts_credentials = False
                    logger().warning("kcache: %s: HTTP status 403 is taken for a miss; check the credentials", url)
                if error.code in (403, 404, 410):
                    return None
                refusal = f"HTTP status {error.code} {error.reason}"
                if error.code in BUSY_STATUSES:
                    raise BusyError(refusal, error.headers.get("Retry-After", "")) from None
                raise RemoteError(refusal) from None
        except self._urllib.error.URLError as error:
            raise RemoteError(str(error.reason)) from None

    def _read_body(self, response: Any, shown: str, limit: int) -> bytes:
        """A host may compress what it serves unasked, as one does whose files were uploaded compressed."""
        chunks = _chunks(response, shown, limit)
        if response.headers.get("Content-Encoding", "").lower() in ("gzip", "x-gzip", "deflate"):
            chunks = inflate(shown, chunks, limit, has_header=True)
        data = self.gather(chunks)
        if len(data) > limit:
            raise _past_limit(shown, limit)
        return data


def _chunks(response: Any, shown: str, limit: int) -> Iterator[bytes]:
    size = 0
    while size + (response.length or 0) <= limit and (chunk := response.read(_CHUNK_BYTES)):
        size += len(chunk)
        yield chunk
    if size + (response.length or 0) > limit:
        raise _past_limit(shown, limit)
    if response.length:
        raise RemoteError("it closed the connection in the middle of an answer")


def _past_limit(shown: str, limit: int) -> PastLimitError:
    return PastLimitError(f"{shown}: is past the limit of {limit >> 20:,} MiB")


def _is_same_server(before: str, after: str) -> bool:
    return urlsplit(before)[:2] == urlsplit(after)[:2]
