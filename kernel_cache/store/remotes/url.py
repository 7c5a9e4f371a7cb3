"""A remote's URL, and how to speak of it without its credentials."""

import re
from collections.abc import Iterable
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from kernel_cache.errors import ArgumentError
from kernel_cache.units import parse_duration, parse_switch

# They stand for the credentials that an S3 URL leaves out, so they sign requests and are kept out of errors.
AWS_KEY_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_SHORTEST_SECRET = 3


class RemoteUrl:
    """The parts of a remote's URL. No message quotes its text, since a mistake may put the password anywhere."""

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
        self.host = parts.hostname or ""
        self.authority = parts.netloc.rpartition("@")[2]
        self.path = parts.path.strip("/")
        self.has_absolute_path = parts.path.startswith("/")
        # Every kind of remote takes `readonly`, so none of them sees it.
        self.query = "&".join(each for each in parts.query.split("&") if each.partition("=")[0] != "readonly")
        self.user, self.password = (unquote(each or "") for each in (parts.username, parts.password))
        self.options = dict(parse_qsl(parts.query))
        self.options.pop("readonly", None)
        self.is_readonly = parse_switch(
            dict(parse_qsl(parts.query, keep_blank_values=True)).get("readonly", "no") or "yes"
        )

    def duration(self, option: str, default: float) -> float:
        """Return the seconds of an option such as `expire=30d`."""
        return parse_duration(self.options.get(option, default))

    def __str__(self) -> str:
        return f"{self.scheme}://{self.authority}/{self.path}".rstrip("/")

    __repr__ = __str__


def without_secrets(message: str, secrets: Iterable[str]) -> str:
    """Return a library's or server's words without any credential that they repeat."""
    forms = {form for secret in secrets if len(secret) >= _SHORTEST_SECRET for form in (secret, quote(secret, ""))}
    for form in sorted(forms, key=len, reverse=True):
        message = message.replace(form, "***")
    return re.sub(r"(?<=://)[^/\s]*@", "", message)
