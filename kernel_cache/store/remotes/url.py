"""A remote's URL, and how to speak of it without its credentials."""

import os
import re
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from kernel_cache.errors import ArgumentError, suggestion
from kernel_cache.store.units import parse_duration

# The options of each scheme. Any other query of an HTTP URL is sent along, as a signed URL needs.
_OPTIONS = {
    "redis": ("prefix", "expire", "lease"),
    "rediss": ("prefix", "expire", "lease", "ssl_ca_certs", "ssl_certfile", "ssl_keyfile"),
    "s3": ("endpoint", "region", "lease", "anonymous"),
    "https": None,
    "http": None,
}
_SECRET_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_SHORTEST_SECRET = 3


class RemoteUrl:
    """No message quotes the text, since a mistake in it may put the password anywhere."""

    def __init__(self, text: str) -> None:
        if not text.strip().isprintable() or " " in text.strip():
            raise ArgumentError("has a space or a control character; percent-encode it")
        try:
            parts = urlsplit(text.strip())
            self.port = parts.port
        except ValueError:
            raise ArgumentError("is not a URL; percent-encode any / ? # [ or ] in its password") from None
        if parts.netloc and "@" in parts.path + parts.query + parts.fragment:
            raise ArgumentError("has an @ after its host; percent-encode that, and any / ? or # in its password")
        self.scheme = parts.scheme
        if self.scheme not in _OPTIONS or not parts.hostname:
            raise ArgumentError("must start with redis://, rediss://, s3://, https:// or http://, and then a name")
        self.host = parts.hostname
        self.authority = parts.netloc.rpartition("@")[2]
        self.path = parts.path.strip("/")
        self.query = parts.query
        self.user, self.password = (unquote(each or "") for each in (parts.username, parts.password))
        self.options = dict(parse_qsl(parts.query))
        known = _OPTIONS[self.scheme]
        self.is_writable = known is not None
        for name in self.options:
            if known is not None and name not in known:
                hint = suggestion(name, known) or f"; {self.scheme}:// takes {', '.join(known)}"
                raise ArgumentError(f"has an unknown option{hint}")
        if self.scheme.startswith("redis") and not re.fullmatch("[0-9]{0,6}", self.path):
            raise ArgumentError("the path of a Redis URL is a database's number; use ?prefix= to share one")
        self.lease_seconds = max(parse_duration(self.options.get("lease", 15) if known else 15), 0.3)
        self.expire_seconds = parse_duration(self.options.get("expire", 0) if known else 0)
        self._secrets = [self.user, self.password, *(() if known else (self.query, *self.options.values()))]

    def __str__(self) -> str:
        return f"{self.scheme}://{self.authority}/{self.path}".rstrip("/")

    __repr__ = __str__

    def scrub(self, message: str) -> str:
        """A library's or server's words, without any credential that they repeat."""
        secrets = [*self._secrets, *(os.environ.get(name, "") for name in _SECRET_VARIABLES)]
        forms = {form for secret in secrets if len(secret) >= _SHORTEST_SECRET for form in (secret, quote(secret, ""))}
        for form in sorted(forms, key=len, reverse=True):
            message = message.replace(form, "***")
        return re.sub(r"(?<=://)[^/\s]*@", "", message)
