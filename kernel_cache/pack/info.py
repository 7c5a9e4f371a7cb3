"""The `.info` file beside a kernel's JSON, which holds the request that the kernel was compiled from."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from kernel_cache.errors import DamagedError
from kernel_cache.pack.files import DISK, MAX_JSON_BYTES, Source
from kernel_cache.pack.jsonio import parse_json


def info_path(json_path: str) -> str:
    return json_path.removesuffix(".json") + ".info"


def read_info_bytes(json_path: str | None, source: Source = DISK) -> bytes | None:
    """The `.info` beside a JSON, or None. It is never needed to load, so an unreadable one is no error."""
    if json_path is not None:
        with suppress(OSError, DamagedError):
            return source.read(info_path(json_path), MAX_JSON_BYTES)
    return None


def parse_info(text: bytes | None) -> Mapping[str, Any]:
    """Parse the text of an `.info`. One that is absent or damaged gives an empty mapping."""
    with suppress(DamagedError):
        return as_mapping(parse_json(text or b"{}", ""))
    return {}


def read_info(json_path: str | None, source: Source = DISK) -> Mapping[str, Any]:
    return parse_info(read_info_bytes(json_path, source))


def has_our_info(base: str, source: Source = DISK) -> bool:
    """Whether the `.info` at `base` is the one that kcache writes for the key of that name."""
    with suppress(OSError):
        start = re.match(rb'\{"label":".*?","key":"([0-9a-f]{32})', source.start(base + ".info", 2048))
        return start is not None and base.endswith("_" + start[1].decode())
    return False


def as_mapping(value: object) -> Mapping[str, Any]:
    return value if isinstance(value, dict) else {}
