"""A remote's URL, and how to speak of it without its credentials."""

import copy
import os
import re
from collections.abc import Iterable
from typing import Self
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from kernel_cache.errors import ArgumentError, DamagedError, RemoteError
from kernel_cache.pack.files import read_file
from kernel_cache.pack.jsonio import decode_text
from kernel_cache.units import parse_duration, parse_switch

# Every kind of remote takes these, so none of them sees them.
COMMON_OPTIONS = ("password_file", "readonly")
# The variables that stand for the credentials that a bucket's URL leaves out.
_SECRET_VARIABLE = r"(AWS|AZURE|GOOGLE)_\w*(KEY|KEY_ID|SECRET|TOKEN|CONNECTION_STRING)"
_LONGEST_PASSWORD = 64 << 10
_SHORTEST_SECRET = 3
LONGEST_CAUSE = 400  # characters of a library's or a server's words that a message repeats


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
        self.query = "&".join(each for each in parts.query.split("&") if each.partition("=")[0] not in COMMON_OPTIONS)
        self.user, self.password = (unquote(each or "") for each in (parts.username, parts.password))
        self.options = {name: value for name, value in parse_qsl(parts.query) if name not in COMMON_OPTIONS}
        given = dict(parse_qsl(parts.query, keep_blank_values=True))
        self.is_readonly = parse_switch(given.get("readonly", "no") or "yes")
        self.password_file = given.get("password_file")
        if self.password_file is not None:
            if self.password:
                raise ArgumentError("has both a password and a password_file; leave one out")
            if not os.path.isabs(self.password_file):  # a job's processes work in different folders
                raise ArgumentError("needs an absolute path as its password_file")

    def with_password(self) -> Self:
        """Return this URL with the password that its `password_file` holds now, if it names one."""
        if self.password_file is None:
            return self
        try:
            lines = decode_text(read_file(self.password_file, _LONGEST_PASSWORD)).strip().splitlines()
        except OSError as error:
            raise RemoteError(f"its password_file cannot be read: {error.strerror}") from None
        except (DamagedError, ValueError):
            raise RemoteError("its password_file is not a regular file with up to 64 KiB of Unicode text") from None
        if len(lines) != 1:
            raise RemoteError(f"its password_file has {len(lines)} lines, and should have just the password")
        login = copy.copy(self)
        login.password = lines[0]
        return login

    def duration(self, option: str, default: float) -> float:
        """Return the seconds of an option such as `expire=30d`."""
        return parse_duration(self.options.get(option, default))

    def __str__(self) -> str:
        return f"{self.scheme}://{self.authority}/{self.path}".rstrip("/")

    __repr__ = __str__


def secrets_of_environment() -> list[str]:
    return [value for name, value in sorted(os.environ.items()) if re.fullmatch(_SECRET_VARIABLE, name)]


def without_secrets(message: str, secrets: Iterable[str]) -> str:
    """Return a library's or server's words without any credential that they repeat."""
    forms = {form for secret in secrets if len(secret) >= _SHORTEST_SECRET for form in (secret, quote(secret, ""))}
    for form in sorted(forms, key=len, reverse=True):
        message = message.replace(form, "***")
    return re.sub(r"(?<=://)[^/\s]*@", "", message)
