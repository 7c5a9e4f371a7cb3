"""Sizes, counts, durations and switches, as people write them."""

import re
import time
from collections.abc import Callable
from datetime import datetime
from math import inf
from numbers import Real

from kernel_cache.errors import ArgumentError, brief

# With as many decimals, and such an exponent, as a program that prints a float may write.
_NUMBER = r"([0-9]{1,18}(?:\.[0-9]{1,40})?(?:e-[0-9]{1,3})?)"
_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_NO_LIMIT = ("none", "unlimited")


def parse_size(value: object) -> int:
    """Bytes, from `500M`, `1.5 GiB` or a number; units are powers of 1024. 0 stands for no limit."""
    if str(value).strip().lower() in _NO_LIMIT:
        return 0
    number, unit = _quantity(value, r"(?:([kmgt])i?)?b?", "a size such as 500M or 10G")
    size = number * (1 << 10 * " kmgt".index(unit or " "))
    if 0 < size < 1:
        raise ArgumentError(f"{brief(value)} is less than one byte; add a unit, as in 0.5G")
    return int(size)


def parse_count(value: object) -> int:
    """A whole number. 0 stands for no limit."""
    text = str(value).strip().lower()
    if text in _NO_LIMIT:
        return 0
    if not re.fullmatch(r"[0-9][0-9_]{0,18}(\.0*)?", text):
        raise ArgumentError(f"{brief(value)} is not a whole number such as 10000")
    return int(text.partition(".")[0].replace("_", ""))


def parse_duration(value: object) -> float:
    """Seconds, from `90`, `10m`, `12h`, `30d` or `2w`."""
    units = "([smhdw]|(?:sec|second|min|minute|hour|day|week)s?|)"
    number, unit = _quantity(value, units, "a duration such as 90s, 10m, 12h or 30d")
    return number * _SECONDS[unit[:1]]


def parse_moment(value: object, now: float) -> float:
    """Seconds since 1970, from a datetime, a date such as `2031-05-04T10:00`, or how long ago, such as `2h`."""
    try:
        if isinstance(value, datetime) or re.match(r"\d{4}-", str(value).strip()):
            return datetime.fromisoformat(str(value).strip()).timestamp()
        seconds = parse_duration(value.removeprefix("@") if isinstance(value, str) else value)
    except (ValueError, OverflowError):
        raise ArgumentError(f"{brief(value)} is not a time such as 2h, 7d or 2031-05-04T10:00") from None
    return seconds if seconds > now / 2 else now - seconds  # no cache is decades old, so that is a timestamp


def parse_bound(value: object, parse: Callable[[object], float]) -> float:
    """A rule for pruning, where 0 really means 0, and no rule is infinite."""
    return inf if value is None or str(value).strip().lower() in _NO_LIMIT else parse(value)


def parse_switch(value: object) -> bool:
    text = str(value).strip().lower()
    if text not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise ArgumentError(f"{brief(value)} is neither on (1, true, yes) nor off (0, false, no)")
    return text in ("1", "true", "yes", "on")


def format_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} TiB"


def format_duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.3g} s"
    return f"{seconds / 60:.3g} min" if seconds < 7200 else f"{seconds / 3600:,.1f} h"


def format_moment(seconds: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))


def _quantity(value: object, units: str, expected: str) -> tuple[float, str]:
    """Return the number and the unit of a text. A number is taken as it is, and has no unit."""
    if isinstance(value, Real) and not isinstance(value, bool):
        if not value < 0 and value < 1 << 63:
            return float(value), ""
    elif match := re.fullmatch(rf"{_NUMBER}\s*{units}", str(value).strip().lower()):
        return float(match[1]), match[2] or ""
    raise ArgumentError(f"{brief(value)} is not {expected}")
