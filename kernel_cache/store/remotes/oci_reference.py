"""The name of an image, as in `oci://HOST/NAME:TAG` or `oci://HOST/NAME@sha256:…`."""

import re
from contextlib import suppress
from ipaddress import ip_address
from typing import NamedTuple, Self

from kernel_cache.errors import ArgumentError

DIGEST = "sha256:[0-9a-f]{64}"
_HOST = r"(?:[A-Za-z0-9.-]+|\[[0-9A-Fa-f:]+\])(?::[0-9]{1,5})?"
_PART = "[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
_REFERENCE = rf"oci://({_HOST})/({_PART}(?:/{_PART})*)(?::(\w[\w.-]{{0,127}}))?(?:@({DIGEST}))?"


class ImageReference(NamedTuple):
    """Where an image is. With both a tag and a digest, the digest counts."""

    host: str
    name: str
    tag: str | None
    digest: str | None

    @classmethod
    def parse(cls, text: str) -> Self:
        """No message quotes the text, since somebody may have put a password in it."""
        found = re.fullmatch(_REFERENCE, text.strip(), re.ASCII)
        if found is None:
            if re.match("oci://[^/]*@", text):
                raise ArgumentError("an image's name takes no user or password; log in with 'docker login' instead")
            raise ArgumentError(
                "an image is oci://HOST/NAME:TAG or oci://HOST/NAME@sha256:DIGEST, with NAME in lower case"
            )
        host, name, tag, digest = found.groups()
        return cls(host, name, tag or (None if digest else "latest"), digest)

    def __str__(self) -> str:
        return f"oci://{self.host}/{self.name}" + (f"@{self.digest}" if self.digest else f":{self.tag}")


def is_loopback(hostname: str | None) -> bool:
    with suppress(ValueError):
        return ip_address(hostname or "").is_loopback
    return hostname == "localhost"
