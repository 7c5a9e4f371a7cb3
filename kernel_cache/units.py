"""Sizes, counts, durations and switches, as people write them."""

import re
import time
from collections.abc import Callable
from contextlib import suppress
from math import inf
from numbers import Real

from kernel_cache.errors import ArgumentError, brief

# With as many decimals, and such an exponent, as a program that prints a float may write.
_NUMBER = r"([0-9]{1,18}(?:\.[0-9]{1,40})?(?:e-[0-9]{1,3})?)"
_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_NO_LIMIT = ("none", "unlimited")
# Hardly an entry fits in fewer bytes, and other tools count a bare size in megabytes or gigabytes.
_LEAST_BARE_SIZE = 1024
_CLOCK_SKEW_SECONDS = 60


def parse_size(value: object) -> int:
    """Bytes, from `500M`, `1.5 GiB` or a number; units are powers of 1024. 0 stands for no limit."""
    if str(value).strip().lower() in _NO_LIMIT:
        return 0
    number, unit = _quantity(value, r"(?:([kmgt])i?)?b?", "a size such as 500M or 10G")
    size = number * (1 << 10 * " kmgt".index(unit or " "))
    if 0 < size < 1:
        raise ArgumentError(f"{brief(value)} is less than one byte; add a unit, as in 0.5G")
    return int(size)


def parse_size_to_keep(value: object) -> int:
    """A size past which entries are deleted. Small text needs a unit, since a bare 500 seldom means bytes."""
    size = parse_size(value)
    if _is_bare(value) and 0 < size <= _LEAST_BARE_SIZE:
        raise ArgumentError(f"{brief(value)} has no unit; write {size}M or {size}G, or {size}B for bytes")
    return size


def parse_count(value: object) -> int:
    """A whole number. 0 stands for no limit."""
    text = str(value).strip().lower()
    if text in _NO_LIMIT:
        return 0
    if not re.fullmatch(r"[0-9][0-9_]{0,18}(\.0{0,2})?", text):  # 1.000 is a thousand in much of the world
        raise ArgumentError(f"{brief(value)} is not a whole number such as 10000")
    return int(text.partition(".")[0].replace("_", ""))


def parse_duration(value: object) -> float:
    """Seconds, from `90`, `10m`, `12h`, `30d` or `2w`."""
    units = "([smhdw]|(?:sec|second|min|minute|hour|day|week)s?|)"
    number, unit = _quantity(value, units, "a duration such as 90s, 10m, 12h or 30d")
    if str(value).strip().endswith("M"):
        spellings = f"{number * 30:g}d for months, or {number:g}m for minutes"
        raise ArgumentError(f"{brief(value)} could be months or minutes; write {spellings}")
    return number * _SECONDS[unit[:1]]


def parse_age(value: object) -> float:
    """A duration past which something is deleted. Text needs a unit, since a bare 30 seldom means seconds."""
    seconds = parse_duration(value)
    if _is_bare(value) and seconds > 0:
        raise ArgumentError(f"{brief(value)} is an age, so give it a unit, as in {seconds:g}d or {seconds:g}s")
    return seconds


def parse_moment(value: object, now: float, *, to_delete: bool = False) -> float:
    """Seconds since 1970, from a datetime, a date such as `2025-05-04T10:00`, such a number, or an age such as `2h`.

    A time that chooses what `to_delete` may not lie in the future, and as an age it needs a unit.
    """
    text = str(value).strip()
    from datetime import datetime  # noqa: PLC0415 (only a choice of entries has a date)

    if isinstance(value, datetime) or not re.fullmatch(rf"@?{_NUMBER}\s*[A-Za-z]*", text):
        moment = _parse_date(value)
    elif text.startswith("@") and _is_bare(text[1:]):
        moment = float(text[1:])
    elif _is_bare(text) and float(text) > now / 2:  # no cache is decades old, so that is no age
        moment = float(text)
    elif to_delete:
        moment = now - parse_age(value)
    else:
        moment = now - parse_duration(value)
    if to_delete and moment > now + _CLOCK_SKEW_SECONDS:
        advice = "write an age such as 30d, an earlier date, or seconds since 1970"
        raise ArgumentError(f"{brief(value)} is in the future; {advice}")
    return moment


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


def _parse_date(value: object) -> float:
    from datetime import datetime  # noqa: PLC0415 (as above)

    text = str(value).strip()
    with suppress(ValueError, OverflowError):
        if re.match(r"\d{4}-", text):
            return datetime.fromisoformat(text).timestamp()
    raise ArgumentError(f"{brief(value)} is not a time such as 2h, 7d or 2025-05-04T10:00")


def _is_bare(value: object) -> bool:
    """Whether it is text with a number and no unit. A program that passes a number means bytes or seconds."""
    return isinstance(value, str) and re.fullmatch(_NUMBER, value.strip().lower()) is not None


def _quantity(value: object, units: str, expected: str) -> tuple[float, str]:
    """Return the number and the unit of a text. A number is taken as it is, and has no unit."""
    if isinstance(value, Real) and not isinstance(value, bool):
        if not value < 0 and value < 1 << 63:
            return float(value), ""
    elif match := re.fullmatch(rf"{_NUMBER}\s*{units}", str(value).strip().lower()):
        return float(match[1]), match[2] or ""
    raise ArgumentError(f"{brief(value)} is not {expected}")
