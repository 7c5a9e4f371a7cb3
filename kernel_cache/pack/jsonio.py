"""JSON as compilers and editors really save it."""

import json
from collections.abc import Callable
from itertools import chain
from typing import Any, NoReturn

from kernel_cache.errors import DamagedError

MAX_DEPTH = 64
CUT_SHORT = "the JSON is cut short"

_DIGITS_AND_SEPARATORS = bytes.maketrans(b"123456789:,[-\t\r\n", b"000000000       ")
_LONG_INTEGER = b" " + b"0" * 19

compact_json = json.JSONEncoder(separators=(",", ":")).encode


class _QuickParser:
    """`parse` is orjson's, which is several times as quick as the standard parser, and is imported on first use."""

    def __init__(self) -> None:
        self.parse: Callable[[bytes], Any] = self._import_and_parse

    def do_without_orjson(self) -> None:
        """For a process that parses little: importing orjson takes as long as parsing megabytes without it."""
        self.parse = json.loads

    def _import_and_parse(self, raw: bytes) -> Any:
        import orjson  # noqa: PLC0415

        self.parse = orjson.loads
        return self.parse(raw)


quick_parser = _QuickParser()


def decode_text(raw: bytes) -> str:
    """UTF-8, UTF-16 or UTF-32, with or without a byte-order mark."""
    return raw.decode(json.detect_encoding(raw))


def may_hold_long_integer(raw: bytes) -> bool:
    """Whether orjson could silently round a number: it reads integers past 64 bits as floats."""
    return _LONG_INTEGER in raw.translate(_DIGITS_AND_SEPARATORS)


def parse_json(raw: bytes, path: str) -> Any:
    """Parse exactly, whatever the encoding. `path` is for messages."""
    try:
        value = _parse(raw)
    except RecursionError:
        raise _too_deep(path) from None
    except ValueError as error:
        raise DamagedError(f"{path}: {_describe_failure(raw, error)}") from None
    if raw.count(b"[") + raw.count(b"{") > MAX_DEPTH and _is_too_deep(value):
        raise _too_deep(path)
    return value


def _parse(raw: bytes) -> Any:
    if not may_hold_long_integer(raw):
        try:
            return quick_parser.parse(raw)
        except json.JSONDecodeError:
            pass  # the standard parser also takes byte-order marks, UTF-16, Infinity and NaN
    return json.loads(raw)


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH):
        containers = (each.values() if type(each) is dict else each for each in level if type(each) in (dict, list))
        level = list(chain.from_iterable(containers))
        if not level:
            return False
    return any(isinstance(item, (dict, list)) for item in level)


def _too_deep(path: str) -> DamagedError:
    return DamagedError(f"{path}: the JSON nests deeper than the limit of {MAX_DEPTH} levels")


def _describe_failure(raw: bytes, error: ValueError) -> str:
    if cause := recognise_damage(raw):
        return cause
    cut_short = f"{CUT_SHORT} after {len(raw):,} bytes; its writer stopped or is still writing"
    if isinstance(error, UnicodeDecodeError):
        if error.reason in ("unexpected end of data", "truncated data"):
            return cut_short
        return f"not valid JSON: byte {error.start} is not {error.encoding.upper()} text"
    if not isinstance(error, json.JSONDecodeError):
        return "not valid JSON: a number has too many digits"
    rest = error.doc[error.pos :].strip()
    ends_inside_a_value = error.pos > 0 and error.msg != "Extra data" and not set(rest) & set(",]}")
    if ends_inside_a_value or error.msg.startswith("Unterminated string"):
        return cut_short
    return f"not valid JSON: {error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}"


def _refuse_change(*_args: object, **_keywords: object) -> NoReturn:
    raise TypeError("a pack's metadata is read-only; copy.deepcopy() gives a copy to change")


class _FrozenDict(dict[str, Any]):
    """A dict that refuses changes. A copy or a pickle of it is a plain dict."""

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse_change

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class _FrozenList(list[Any]):
    """A list that refuses changes. A copy or a pickle of it is a plain list."""

    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse_change
    append = clear = extend = insert = pop = remove = reverse = sort = _refuse_change

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


def freeze(value: Any) -> Any:
    """A read-only copy that still equals plain dicts and lists, and that `json.dumps` accepts."""
    if isinstance(value, dict):
        return _FrozenDict({key: freeze(item) for key, item in value.items()})
    if isinstance(value, list):
        return _FrozenList(map(freeze, value))
    return value


def recognise_damage(data: bytes) -> str | None:
    """The cause, when the bytes alone give it away."""
    if not data:
        return "the file is empty"
    if data.startswith(b"version https://git-lfs."):
        return "the file is a Git LFS pointer, run 'git lfs pull'"
    if data.count(0) == len(data):
        return "the file holds only zeros, as after a crash during a write"
    return None
