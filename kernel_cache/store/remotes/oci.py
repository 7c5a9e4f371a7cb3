"""One repository of an image registry, by the OCI distribution protocol. It holds whole images, so it is no Remote."""

import os
import re
import ssl
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import IO, Any, TypeVar
from urllib.parse import urljoin, urlsplit

import orjson
import requests

from kernel_cache.closing import Closing
from kernel_cache.errors import DamagedError, RemoteError
from kernel_cache.pack.files import MAX_JSON_BYTES
from kernel_cache.store.formats.image import MANIFEST_TYPE, MOST_IMAGE_BYTES, Blob, Image, architecture, digest_of
from kernel_cache.store.remotes.oci_login import Login
from kernel_cache.store.remotes.oci_reference import DIGEST, ImageReference, is_loopback
from kernel_cache.store.remotes.retries import BUSY_STATUSES, BusyError, retrying
from kernel_cache.store.remotes.url import LONGEST_CAUSE, without_secrets

_Value = TypeVar("_Value")
_MANIFEST_TYPES = (
    MANIFEST_TYPE,
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.docker.distribution.manifest.v2+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
)
_ACCEPT = {"Accept": ", ".join(_MANIFEST_TYPES)}
_CHUNK_BYTES = 64 << 10


class _Session(requests.Session):
    """Sends nothing in the clear, unless both the registry and the address are on loopback. Redirects come here too."""

    def __init__(self, is_local: bool) -> None:
        super().__init__()
        self._is_local = is_local
        self.trust_env = not is_local  # a proxy cannot reach this host's loopback
        self.auth = lambda request: request  # or requests would put ~/.netrc in place of Docker's credentials
        self.verify = os.environ.get("SSL_CERT_FILE") or ssl.get_default_verify_paths().cafile or True
        self.headers["User-Agent"] = "kcache"

    def send(self, request: requests.PreparedRequest, **options: Any) -> requests.Response:
        address = urlsplit(request.url or "")
        if address.scheme != "https" and not (self._is_local and is_loopback(address.hostname)):
            raise RemoteError(f"it sends us to {address.hostname} without HTTPS, which is for loopback only")
        return super().send(request, **options)


class Repository(Closing):
    """Pushes and pulls the image of one reference. Every failure is a RemoteError that holds no credentials."""

    def __init__(self, reference: ImageReference, timeout: float, *, to_push: bool) -> None:
        self._reference, self._timeout = reference, timeout
        host, name = reference.host, reference.name
        if host == "docker.io":  # which is only a name for this server, where a lone word is one of Docker's own images
            host, name = "registry-1.docker.io", name if "/" in name else f"library/{name}"
        self._base = f"https://{host}/v2/{name}/"
        self._may_be_plain = is_loopback(urlsplit(self._base).hostname)
        self._session = _Session(self._may_be_plain)
        scope = f"repository:{name}:{'pull,push' if to_push else 'pull'}"
        self._login = Login(reference.host, scope, self._session, timeout)

    def close(self) -> None:
        self._session.close()

    def push(self, image: Image) -> None:
        """Send what the registry lacks. The tag moves last, so a failure leaves it at the image that it had."""
        for blob, file in image.blobs.items():
            self._worded(partial(self._push_blob, blob, file))
        self._worded(partial(self._push_manifest, image.manifest))

    def layers(self) -> tuple[str, list[Blob]]:
        """Return the image's digest and its layers. Of an image for several platforms, this host's is taken."""
        return self._worded(self._layers)

    def download(self, blob: Blob, file: IO[bytes]) -> None:
        """Write a blob to an empty file and check it. A transfer that is cut goes on from where it was."""
        self._worded(partial(self._download, blob, file))

    def _push_blob(self, blob: Blob, file: IO[bytes]) -> None:
        if self._ask("HEAD", f"blobs/{blob.digest}", may_be_absent=True).ok:
            return
        started = self._ask("POST", "blobs/uploads/")
        address = urljoin(started.url, started.headers["Location"])
        headers = {"Content-Type": "application/octet-stream"}
        self._ask("PUT", address, headers, params={"digest": blob.digest}, data=file)

    def _push_manifest(self, manifest: bytes) -> None:
        path = f"manifests/{self._reference.tag}"
        if self._ask("HEAD", path, _ACCEPT, may_be_absent=True).headers.get("Docker-Content-Digest") != digest_of(
            manifest
        ):
            self._ask("PUT", path, {"Content-Type": MANIFEST_TYPE}, data=manifest)

    def _layers(self) -> tuple[str, list[Blob]]:
        try:
            digest, manifest = self._manifest(self._reference.digest or str(self._reference.tag))
            if "manifests" in manifest:
                manifest = self._manifest(_blob_of(_for_this_host(manifest["manifests"])).digest)[1]
            layers = list(map(_blob_of, manifest["layers"]))
        except (LookupError, TypeError, ValueError, AttributeError):
            raise DamagedError(f"{self._reference}: its manifest is not that of an image") from None
        if sum(layer.size for layer in layers) > MOST_IMAGE_BYTES:
            raise DamagedError(f"{self._reference}: is past the limit of {MOST_IMAGE_BYTES >> 30} GiB")
        return digest, layers

    def _manifest(self, tag_or_digest: str) -> tuple[str, Any]:
        with self._ask("GET", f"manifests/{tag_or_digest}", _ACCEPT, may_be_absent=True) as answer:
            if not answer.ok:
                raise RemoteError("there is no such image")
            text = b"".join(self._chunks(answer, MAX_JSON_BYTES))
        if re.fullmatch(DIGEST, tag_or_digest) and digest_of(text) != tag_or_digest:
            raise DamagedError(f"{self._reference}: its manifest does not match its digest")
        return digest_of(text), orjson.loads(text)

    def _download(self, blob: Blob, file: IO[bytes]) -> None:
        furthest = file.tell()
        while file.tell() < blob.size:
            rest = {"Range": f"bytes={file.tell()}-"} if file.tell() else {}
            with self._ask("GET", f"blobs/{blob.digest}", rest | {"Accept-Encoding": "identity"}) as answer:
                if answer.status_code != requests.codes.partial_content:
                    file.truncate(file.seek(0))
                with suppress(requests.ConnectionError, requests.exceptions.ChunkedEncodingError):
                    file.writelines(self._chunks(answer, blob.size - file.tell()))
            if file.tell() <= furthest:
                raise RemoteError(f"the transfer was cut, or stood still, after {furthest:,} of {blob.size:,} bytes")
            furthest = file.tell()
        if Blob.of(blob.media_type, file) != blob:
            raise DamagedError(f"{self._reference}: its layer {blob.digest[:19]}… does not match its digest")

    def _chunks(self, answer: requests.Response, limit: int) -> Iterator[bytes]:
        for chunk in answer.iter_content(_CHUNK_BYTES):
            if (limit := limit - len(chunk)) < 0:
                raise DamagedError(f"{self._reference}: a part of it is larger than it may be")
            yield chunk

    def _ask(
        self, method: str, path: str, headers: dict[str, str] | None = None, *, may_be_absent: bool = False, **more: Any
    ) -> requests.Response:
        send = partial(self._send, method, path, headers or {}, more)
        answer = send()
        if answer.status_code == 401 and self._is_own(answer.url):
            answer.close()
            self._login.answer(answer.headers.get("WWW-Authenticate", ""))
            answer = send()
        if answer.ok or (may_be_absent and answer.status_code == 404):
            return answer
        words = _refusal_in(answer)
        if answer.status_code in BUSY_STATUSES:
            raise BusyError(words, answer.headers.get("Retry-After", ""))
        raise self._login.refusal(words) if answer.status_code in (401, 403) else RemoteError(words)

    def _send(self, method: str, path: str, headers: dict[str, str], more: dict[str, Any]) -> requests.Response:
        address = urljoin(self._base, path)
        if self._login.header and self._is_own(address):
            headers = headers | {"Authorization": self._login.header}
        if hasattr(more.get("data"), "seek"):
            more["data"].seek(0)
        may_be_plain, self._may_be_plain = self._may_be_plain, False  # only the first answer decides that
        try:
            options = {"headers": headers, "timeout": self._timeout, "stream": method == "GET", **more}
            return self._session.request(method, address, **options)
        except requests.exceptions.SSLError as error:
            if not may_be_plain or isinstance(_first_cause(error), ssl.SSLCertVerificationError):
                raise
        self._base = self._base.replace("https://", "http://", 1)
        return self._send(method, path, headers, more)

    def _is_own(self, address: str) -> bool:
        """A registry may keep its blobs on another server, which is not told the credentials."""
        return _origin(address) == _origin(self._base)

    def _worded(self, action: Callable[[], _Value]) -> _Value:
        try:
            return retrying(action, self._timeout)
        except DamagedError:
            raise
        except Exception as error:
            first = _first_cause(error) if isinstance(error, requests.RequestException) else error
            cause = getattr(first, "strerror", None) or str(first) or type(first).__name__
            if isinstance(first, TimeoutError):
                cause = f"no answer within {self._timeout:g} s (twice remote_timeout)"
        # Outside the handler, so that no traceback leads to the library's own words.
        raise RemoteError(f"{self._reference}: {without_secrets(cause, self._login.secrets)[:LONGEST_CAUSE]}")


def _blob_of(listed: Any) -> Blob:
    if not re.fullmatch(DIGEST, listed["digest"]) or type(listed["size"]) is not int or listed["size"] < 0:
        raise ValueError
    return Blob(listed["mediaType"], listed["digest"], listed["size"])


def _for_this_host(manifests: list[Any]) -> Any:
    """Return the manifest for this architecture, else the first. A key says for itself where its kernel runs."""
    own = (each for each in manifests if each.get("platform", {}).get("architecture") == architecture())
    return next(own, manifests[0])


def _refusal_in(answer: requests.Response) -> str:
    words = f"HTTP status {answer.status_code} {answer.reason}"
    with answer, suppress(LookupError, TypeError, ValueError):
        words += ": " + orjson.loads(next(answer.iter_content(_CHUNK_BYTES), b""))["errors"][0]["message"]
    return words


def _origin(address: str) -> tuple[str, str | None, int]:
    parts = urlsplit(address)
    return parts.scheme, parts.hostname, parts.port or {"https": 443}.get(parts.scheme, 80)


def _first_cause(error: BaseException) -> BaseException:
    """Return the system's own error, which requests wraps in three others that quote whole URLs."""
    while (cause := error.__cause__ or error.__context__) and not isinstance(error, (ssl.SSLError, ConnectionError)):
        error = cause
    return error
