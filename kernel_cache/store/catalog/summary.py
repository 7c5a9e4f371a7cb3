"""What an entry says of itself."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from functools import cache, partial
from typing import Any

from kernel_cache.errors import KernelCacheError, NewerFormatError, NotAKernelError, describe
from kernel_cache.pack.enums import Dialect
from kernel_cache.pack.files import Source
from kernel_cache.pack.info import as_mapping, info_path, read_info
from kernel_cache.pack.json_info import KernelJsonInfo
from kernel_cache.pack.member import listed_files, member_of
from kernel_cache.pack.operator import Operator, ascend_chip, operators_of
from kernel_cache.pack.read import read_checked, stated_binary
from kernel_cache.store.trees.selection import request_at


@dataclass(slots=True)
class Summary:
    """One entry in a listing. With a `problem`, its JSON could not be read. What is None is not known."""

    name: str
    problem: str | None = None
    is_newer: bool = False  # the problem is that it needs a later kcache
    info: KernelJsonInfo | None = None
    history: dict[str, str | None] = field(default_factory=dict)
    binary_size: int | None = None
    sha256: str | None = None
    total_size: int | None = None
    used_at: float | None = None
    # These two are read only when they are asked for.
    operators: list[Operator] = field(default_factory=list)
    request: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of_failure(cls, name: str, error: Exception) -> "Summary":
        return cls(name, describe(error, name), isinstance(error, NewerFormatError))

    @property
    def built_at(self) -> float | None:
        with suppress(ValueError, OverflowError):
            return datetime.fromisoformat(self.history.get("built_at") or "").timestamp()
        return None


def summarise(name: str, path: str, source: Source, *, with_requests: bool) -> Summary | None:
    """Return None if the JSON at `path` is no kernel's, or has gone."""
    try:
        raw, document, info = read_checked(path, source)
        size, sha256 = stated_binary(path, info, source)
        extra = [each.get("size") for each in listed_files(document, path).values()]
        total = len(raw) + size + sum(each for each in extra if isinstance(each, int))
        with suppress(FileNotFoundError):
            total += source.size(info_path(path))
    except NotAKernelError:
        return None
    except (OSError, KernelCacheError) as error:
        return Summary.of_failure(name, error) if isinstance(error, KernelCacheError) or source.exists(path) else None
    read_request = cache(partial(request_at, path, source, document))
    history = history_of(path, document, info, read_request)
    summary = Summary(name, None, False, info, history, size, sha256, total)
    if with_requests:
        summary.operators, summary.request = operators_of(path, document, info, read_request()), read_info(path, source)
    return summary


def history_of(
    path: str, document: Mapping[str, Any], info: KernelJsonInfo, read_request: Callable[[], Mapping[str, Any]]
) -> dict[str, str | None]:
    """Return what made an entry, for what, when and where. An entry may have little of that.

    Only for an Ascend kernel is the compile request read, since its JSON does not name the chip.
    """
    member = member_of(document)
    runtime, built = as_mapping(member.get("runtime")), as_mapping(member.get("built"))
    # A build from source has no runtime, so its compiler, such as `gcc 12.2.0`, stands for one.
    compiler = str(member.get("compiler") or "")
    compiler_name, _, compiler_version = compiler.partition(" ")
    name = runtime.get("name") or ("triton" if "triton_binary" in document else None)
    needs, target = info.needs, member.get("target")
    if not target and info.dialect in (Dialect.TBE, Dialect.ASCENDC):
        target = ascend_chip(path, as_mapping(document.get("supportInfo")), read_request())
    facts = {
        "runtime": name or compiler_name,
        "version": runtime.get("version") or (compiler if name else compiler_version),
        "target": target or ",".join(needs.gpu_archs) or needs.device or needs.machine,
        "built_at": built.get("at"),
        "built_on": built.get("host"),
    }
    return {fact: str(value) if value else None for fact, value in facts.items()}


def chips_of(summary: Summary) -> set[str]:
    """Return every chip that the entry names. `sm_90a` and `compute_90` are for an `sm_90` too."""
    chips = {soc for operator in summary.operators for soc in operator.socs}
    chips |= set((summary.history.get("target") or "").split(",")) - {""}
    return chips | {re.sub(r"^(?:sm|compute)_(\d+)[a-z]?$", r"sm_\1", chip) for chip in chips}
