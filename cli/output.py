"""Everything that reaches the terminal. Text from files is escaped here, once."""

import json
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from math import isfinite
from typing import TypeVar
from unicodedata import combining, east_asian_width

import click

from kernel_cache.errors import printable, without_passwords

_Item = TypeVar("_Item")
_COLUMNS = 80

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")
_DEVICE_HELP = "The device for OpenCL (default: opencl:0), for CUDA with no arch, and for bodies with no language."
device_option = click.option("--device", metavar="DEVICE", help=_DEVICE_HELP)
dry_run_option = click.option("--dry-run", "-n", is_flag=True, help="Say what would be deleted, and delete nothing.")


def say(line: str = "") -> None:
    click.echo(_encodable(printable(line)))


def complain(message: str) -> None:
    """Write to stderr. Only a compiler's words may span lines, and their error class has vetted them."""
    click.echo("kcache: " + printable(message, keep="\n\t"), err=True)


def relay(words: str) -> None:
    """Write a compiler's warnings to stderr, with no prefix."""
    click.echo(printable(words, keep="\n\t"), err=True)


def print_json(value: object) -> None:
    click.echo(json.dumps(_strict(value), indent=2).replace("\x7f", "\\u007f"))


def as_problems(reasons: Mapping[str, str]) -> list[dict[str, str]]:
    return [{"name": name, "reason": reason} for name, reason in reasons.items()]


def print_table(
    rows: Iterable[Sequence[str]], *, right: Sequence[int] = (), indent: str = "", is_listing: bool = False
) -> None:
    """Columns as wide as their widest cell; those in `right` are aligned to the right.

    To fit 80 columns, the last one wraps. A name or a path is never cut, so one that is too long overflows its
    own row, and on a terminal gets a line to itself. A listing that goes to a pipe is as wide as it needs, for grep.
    """
    table = [[printable(cell) for cell in row] for row in rows]
    columns = [list(map(_width, column)) for column in zip(*table, strict=True)]
    widths = list(map(max, columns))
    must_fit = sys.stdout.isatty() or not is_listing
    if must_fit and len(widths) > 1 and (excess := len(indent) + sum(widths) + 2 * (len(widths) - 1) - _COLUMNS) > 0:
        widest = widths.index(max(widths))
        widths[widest] = max((each for each in columns[widest] if each <= widths[widest] - excess), default=0)
    for row in table:
        if len(row) > 1 and _width(row[0]) > widths[0] and sys.stdout.isatty():
            say(indent + row[0])
            row[0] = ""
        padding = [" " * (width - _width(cell)) for cell, width in zip(row, widths, strict=True)]
        *cells, last = (
            pad + cell if index in right else cell + pad
            for index, (cell, pad) in enumerate(zip(row, padding, strict=True))
        )
        start = indent + "".join(f"{cell}  " for cell in cells)
        if must_fit and _width(start + last.rstrip()) > _COLUMNS and _width(start) < _COLUMNS // 2:
            say_wrapped(last, start)
        else:
            say((start + last).rstrip())


def say_wrapped(text: str, start: str = "") -> None:
    import textwrap  # noqa: PLC0415 (it is slow to import, and most tables fit)

    rest = " " * _width(start)
    for number, line in enumerate(
        textwrap.wrap(text, _COLUMNS - len(rest), break_long_words=False, break_on_hyphens=False)
    ):
        say((rest if number else start) + line)


def with_progress(items: Iterable[_Item], length: int, label: str) -> Iterator[_Item]:
    """Yield `items` under a progress bar on stderr, if that is a terminal."""
    if not sys.stderr.isatty() or length < 2:
        yield from items
        return
    with click.progressbar(
        items, length, label, show_pos=True, file=sys.stderr, update_min_steps=1 + length // 200
    ) as bar:
        yield from bar


def count(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(0 if combining(letter) else 2 if east_asian_width(letter) in "WF" else 1 for letter in text)


def _encodable(text: str) -> str:
    encoding = sys.stdout.encoding or "utf-8"
    return text if text.isascii() else text.encode(encoding, "backslashreplace").decode(encoding)


def _strict(value: object) -> object:
    """Infinity and NaN are not JSON, and would stop `jq`; they are printed as text. Passwords are hidden."""
    if isinstance(value, str):
        return without_passwords(value)
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_strict(item) for item in value]
    if isinstance(value, float) and not isfinite(value):
        return {"inf": "Infinity", "-inf": "-Infinity"}.get(repr(value), "NaN")
    return value
