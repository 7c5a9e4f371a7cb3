"""KernelKey: the hash of everything that goes into a build.

Unless the kernel brings its own, a keyed entry's `.info` is `{"label", "key", "fields"}`, with the key's details as the
field `$details`. Bytes, and text past 4,096 characters, stand there as `{"sha256", "size"}`, so the digest cannot
always be worked out again from it.
"""

import re
from collections.abc import Callable, Mapping
from hashlib import sha256
from math import isfinite
from typing import Any

from kernel_cache.errors import ArgumentError, brief
from kernel_cache.pack.canonical import encode
from kernel_cache.pack.jsonio import compact_json, freeze
from kernel_cache.pack.names import check_stem

_VERSION_TAG = b"kcache key 1\0"
DETAILS = "$details"
_MAX_LABEL_BYTES = 160
_LONGEST_RECORDED_TEXT = 4096

Details = Mapping[str, Any] | Callable[[], Mapping[str, Any]]


class KernelKey:
    """Identifies a build by a label and its fields: the source, flags, compiler and target.

    Fields are None, bool, int, float, str, bytes, and lists, tuples and mappings of those. The `runtime`
    that asks, and `details` that say in plain terms what an opaque field stands for, are no part of the hash.
    Details may be a function, which a hit does not call.
    """

    __slots__ = ("_details", "_digest", "_fields", "_label", "_name", "_runtime")

    def __init__(
        self,
        label: str,
        fields: Mapping[str, Any],
        *,
        runtime: str | None = None,
        details: Details | None = None,
    ) -> None:
        if len(check_stem(label).encode(errors="surrogatepass")) > _MAX_LABEL_BYTES:
            raise ArgumentError(f"{brief(label)} is too long for a key's label: at most {_MAX_LABEL_BYTES} bytes")
        if not isinstance(fields, Mapping):
            raise ArgumentError(f"key {label!r}: the fields must be a mapping, not {type(fields).__name__}")
        try:
            encoded = encode([label, fields])
        except ArgumentError as error:
            raise ArgumentError(f"key {label!r}: {_blame(fields)}{error}") from None
        self._label = label
        self._digest = sha256(_VERSION_TAG + encoded).hexdigest()
        self._name = f"{label}_{self._digest[:32]}"
        self._fields: dict[str, Any] = _snapshot(fields)
        self._runtime = runtime
        self._details = details if callable(details) else _snapshot(details)

    @property
    def label(self) -> str:
        return self._label

    @property
    def digest(self) -> str:
        """The full sha256, in hex. A hit compares all of it."""
        return self._digest

    @property
    def name(self) -> str:
        """The entry's name: the label and half of the digest."""
        return self._name

    @property
    def fields(self) -> Mapping[str, Any]:
        """The fields as they were when the key was made, read-only."""
        fields: Mapping[str, Any] = freeze(self._fields)
        return fields

    @property
    def runtime(self) -> str | None:
        return self._runtime

    def recorded_fields(self) -> dict[str, Any]:
        """Return the fields as JSON, with the details, as an entry's `.info` has them."""
        details = _snapshot(self._details()) if callable(self._details) else self._details
        fields: dict[str, Any] = as_json(self._fields | ({DETAILS: details} if details else {}))
        return fields

    def __eq__(self, other: object) -> bool:
        return self._digest == other._digest if isinstance(other, KernelKey) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._digest)

    def __repr__(self) -> str:
        return f"<KernelKey {self._name!r}>"

    def info_bytes(self) -> bytes:
        """Return the text of the entry's `.info`."""
        request = {"label": self._label, "key": self._digest, "fields": self.recorded_fields()}
        return compact_json(request).encode() + b"\n"


def is_digest(value: object) -> bool:
    return isinstance(value, str) and re.fullmatch("[0-9a-f]{64}", value) is not None


def label_of(name: str) -> str:
    """An entry's name without its key's digits, if it has them."""
    return re.sub(r"_[0-9a-f]{32}$", "", name)


def _blame(fields: Mapping[str, Any]) -> str:
    for name, value in fields.items():
        try:
            encode([[value]])
        except ArgumentError:
            return f"field {name!r}: "
    return ""


def _snapshot(value: Any) -> Any:
    if isinstance(value, (str, int)):
        return value
    if isinstance(value, (list, tuple)):
        return [_snapshot(item) for item in value]
    if isinstance(value, (dict, Mapping)):
        return {name: _snapshot(item) for name, item in value.items()}
    return bytes(value) if isinstance(value, bytearray) else value


def as_json(value: Any) -> Any:
    """A field as JSON. Bytes and long text stand as their hash, which is enough to tell what changed."""
    if isinstance(value, dict):
        return {name: as_json(item) for name, item in value.items()}
    if isinstance(value, list):
        return [as_json(item) for item in value]
    if isinstance(value, str) and len(value) > _LONGEST_RECORDED_TEXT:
        value = value.encode(errors="surrogatepass")
    if isinstance(value, bytes):
        return {"sha256": sha256(value).hexdigest(), "size": len(value)}
    return repr(value) if isinstance(value, float) and not isfinite(value) else value
