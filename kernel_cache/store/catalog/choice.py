"""Choosing entries by their names and by what they say of themselves. Every command chooses in this way."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime
from typing import Any, NamedTuple, TypedDict, Unpack

from kernel_cache.errors import ArgumentError, KernelCacheError, brief, suggestion
from kernel_cache.pack.enums import FusionType, OpPattern, Processor
from kernel_cache.pack.signature import dtype_name
from kernel_cache.store.catalog.catalog import Catalog
from kernel_cache.store.catalog.name_index import NameIndex
from kernel_cache.store.catalog.summary import Summary, chips_of
from kernel_cache.store.key import label_of
from kernel_cache.store.trees.selection import Criteria, is_chip, is_operator, operator_hint
from kernel_cache.units import parse_moment

_MOST_HINTS = 5  # finding the nearest name means comparing with thousands
_DEVICE_PROCESSORS = {"ascend": "aicore"}
_OF_OPERATORS: dict[str, Callable[[Any], Any]] = {
    "op": str,
    "dtype": dtype_name,
    "fusion_type": FusionType.parse,
    "pattern": OpPattern.parse,
}


class Filters(TypedDict, total=False):
    """What an entry must be in order to be chosen. A time is a date, or how long ago."""

    runtime: str | None
    soc: str | None
    op: str | None
    dtype: str | None
    fusion_type: str | None
    pattern: str | None
    older_than: float | str | datetime | None


class Chosen(NamedTuple):
    """The chosen names of one catalog. `problems` has the unreadable entries, which no filter can judge."""

    names: list[str]
    problems: dict[str, str]


class Choice:
    """Takes the entries that match any of `patterns`, or all, and of those the ones that pass every filter.

    A pattern is a name, a label, a folder or a glob. It takes all that it could mean, unless the choice `is_narrow`,
    as one for deleting is: then only its first meaning counts, and a value that may have lost a part is refused.
    """

    def __init__(
        self,
        patterns: Iterable[str] | None,
        now: float,
        *,
        is_narrow: bool = False,
        device: str | None = None,
        used_since: float | str | datetime | None = None,
        **filters: Unpack[Filters],
    ) -> None:
        for name in filters:
            if name not in Filters.__annotations__:
                raise ArgumentError(f"there is no filter {name!r}{suggestion(name, Filters.__annotations__)}")
        given: dict[str, Any] = {name: value for name, value in filters.items() if value is not None}
        if isinstance(patterns, str):  # one name, which `list` would split into letters
            patterns = [patterns]
        self.patterns = None if patterns is None else list(patterns)
        self.is_filtered = bool(given) or device is not None or used_since is not None
        self.reads_operators = bool(given.keys() & {"soc", *_OF_OPERATORS})
        self._is_narrow = is_narrow
        if is_narrow:
            _refuse_unclear(given.get("runtime"), device)
        kind = str(device).partition(":")[0].lower()
        self._processor = None if device is None else Processor.parse(_DEVICE_PROCESSORS.get(kind, kind))
        self._since = None if used_since is None else parse_moment(used_since, now, to_delete=is_narrow)
        older_than = given.get("older_than")
        self._before = None if older_than is None else parse_moment(older_than, now, to_delete=is_narrow)
        self._runtime, self._soc = given.get("runtime"), given.get("soc")
        asked = {name: parse(given[name]) for name, parse in _OF_OPERATORS.items() if name in given}
        self._criteria = Criteria(**asked, is_relocatable=None) if asked else None
        self._seen_operators: set[str] = set()

    def named_in(self, catalogs: Sequence[Catalog], unmatched: dict[str, str] | None = None) -> list[list[str]]:
        """Return each catalog's names that match. A pattern that matches nowhere raises, or goes in `unmatched`."""
        if self.patterns is None:
            return [catalog.names() for catalog in catalogs]
        indexes = [NameIndex(catalog.names()) for catalog in catalogs]
        chosen: list[set[str]] = [set() for _ in catalogs]
        for pattern in self.patterns:
            try:
                found = [index.matches(pattern, is_narrow=self._is_narrow) for index in indexes]
                if not any(found):
                    hint = ""
                    if len(unmatched or ()) < _MOST_HINTS:
                        labels = {label_of(name) for catalog in catalogs for name in catalog.names()[:5000]}
                        hint = suggestion(pattern, labels)
                    where = " or ".join(catalog.label for catalog in catalogs)
                    raise KernelCacheError(f"there is no entry {pattern!r} in {where}{hint}")
            except KernelCacheError as error:
                if unmatched is None:
                    raise
                unmatched[pattern] = str(error)
                continue
            for names, more in zip(chosen, found, strict=True):
                names.update(more)
        return list(map(sorted, chosen))

    def summaries(self, catalog: Catalog, names: Iterable[str]) -> Iterator[Summary]:
        """Yield those that pass the filters, with just the operators that do, and those that have a problem."""
        for summary in catalog.summaries(names, with_requests=self.reads_operators):
            if self._criteria is not None:
                self._seen_operators.update(each.op for each in summary.operators)
                summary.operators = [each for each in summary.operators if self._criteria.cost(each)]
            if summary.problem or self._admits(summary):
                yield summary

    def among(self, catalogs: Sequence[Catalog], unmatched: dict[str, str] | None = None) -> list[Chosen]:
        """Return what is chosen in each catalog. With no filter, nothing is read."""
        chosen = []
        for catalog, names in zip(catalogs, self.named_in(catalogs, unmatched), strict=True):
            if not self.is_filtered:
                chosen.append(Chosen(names, {}))
                continue
            problems = {each.name: each.problem for each in self.summaries(catalog, names)}
            good = [name for name, problem in problems.items() if not problem]
            chosen.append(Chosen(good, {name: problem for name, problem in problems.items() if problem}))
        return chosen

    def unknown_operator(self) -> str | None:
        """After choosing, return a sentence with the nearest names if no entry had the operator that was asked for."""
        op = self._criteria.op if self._criteria else None
        if op is None or any(is_operator(op, name) for name in self._seen_operators):
            return None
        return f"there is no operator {brief(op)}{operator_hint(op, self._seen_operators, 'the search found')}"

    def _admits(self, summary: Summary) -> bool:
        used_at = summary.used_at
        return (
            (self._runtime is None or self._is_runtime(summary))
            and (self._soc is None or any(is_chip(self._soc, chip) for chip in chips_of(summary)))
            and (self._criteria is None or bool(summary.operators))
            and (self._processor is None or (summary.info is not None and summary.info.processor is self._processor))
            and (self._since is None or (used_at is not None and used_at >= self._since))
            and (self._before is None or (used_at is not None and used_at < self._before))
        )

    def _is_runtime(self, summary: Summary) -> bool:
        """`triton` is any version of it, and `triton=3.2` is 3.2.0 and 3.2.1, though not 3.20."""
        name, _, wanted = str(self._runtime).lower().partition("=")
        own = summary.history["runtime"] or (summary.info.dialect if summary.info else "")
        version = (summary.history["version"] or "").lower()
        is_version = not wanted or re.match(rf"{re.escape(wanted.lstrip('='))}(?!\d)", version) is not None
        return own.lower() == name and is_version


def _refuse_unclear(runtime: str | None, device: str | None) -> None:
    """Refuse what would choose more than it seems to, as `triton=$OLD` does if OLD is not set."""
    if runtime is not None:
        name, equals, version = runtime.partition("=")
        if not name.strip() or (equals and not version.strip("= ")):
            advice = "write NAME for every version, or NAME=VERSION, as in triton=3.2"
            raise ArgumentError(f"the runtime {brief(runtime)} has an empty part; {advice}")
    if device is not None and ":" in device:
        kind = device.partition(":")[0]
        raise ArgumentError(f"entries are for a kind of device, not for {brief(device)}; write {brief(kind)} for all")
