"""Comparing kernels by content. How a JSON is spelt or sealed, and where an entry has been, do not count."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kernel_cache.errors import KernelCacheError, NotAKernelError, brief, describe, printable
from kernel_cache.pack.canonical import encode
from kernel_cache.pack.files import MAX_BINARY_BYTES
from kernel_cache.pack.info import parse_info
from kernel_cache.pack.member import MEMBER
from kernel_cache.pack.pack import KernelPack, meaning_of
from kernel_cache.store.formats.portable import check_info
from kernel_cache.store.trees.tree import Tree

_MOST_KEYS_NAMED = 5
_ABSENT = object()
_Names = tuple[str, str]


class Difference(NamedTuple):
    """One way in which two kernels differ.

    `kind` is `missing`, `damaged`, `binary`, `metadata`, `info` or `file`. `side` is `a` or `b` for the first two.
    """

    kind: str
    reason: str
    side: str | None = None


@dataclass(slots=True)
class Comparison:
    """How many kernels are the same in two trees, and by name how the others differ."""

    same: int = 0
    differences: dict[str, list[Difference]] = field(default_factory=dict)
    strays: list[str] = field(default_factory=list)  # the paths of other files, which were not compared


class _Entry(NamedTuple):
    pack: KernelPack
    info: bytes | None


def compare_trees(
    a: Tree,
    only_a: list[str] | None,
    b: Tree,
    only_b: list[str] | None,
    progress: Callable[[list[_Names], int], Iterable[_Names]],
) -> Comparison:
    """Verify and compare the kernels of the same name. JSON that is no kernel's on both sides is passed over.

    A side may be `only` one kernel. That goes with the other side's one, or else with its namesake there.
    """
    comparison = Comparison()
    names = only_a or only_b or sorted({*_list(a, "a", comparison), *_list(b, "b", comparison)})
    pairs = list(zip(names, only_b or names, strict=True))
    for name_a, name_b in progress(pairs, len(pairs)):
        first, second = _read(a, name_a, "a"), _read(b, name_b, "b")
        found = [each for each in (first, second) if isinstance(each, Difference)]
        if isinstance(first, _Entry) and isinstance(second, _Entry):
            found = [*pack_differences(first.pack, second.pack), *_info_differences(first.info, second.info)]
        elif [each.kind for each in found] == ["missing", "missing"] and not (only_a or only_b):
            continue
        if found:
            comparison.differences[name_a] = found
        else:
            comparison.same += 1
    return comparison


def pack_differences(a: KernelPack, b: KernelPack) -> Iterator[Difference]:
    """Yield how two packs differ, apart from their `.info`.

    Keys that were added to a sealed JSON count here, unlike for `==`, since MindSpore and CANN would obey them.
    """
    if (a.sha256, a.suffix) != (b.sha256, b.suffix):
        yield Difference("binary", f"the binary differs: {_binary(a)}, and {_binary(b)}")
    meanings = [meaning_of(each, with_added_keys=True) for each in (a, b)]
    for meaning in meanings:
        # The files themselves are compared, so it does not matter how a JSON refers to them.
        meaning.pop("binFileSuffix", None)
        del meaning[MEMBER]["files"], meaning[MEMBER]["suffix"]
    if changes := _changes(*meanings):
        yield Difference("metadata", f"the metadata differs: {changes}")
    for label in sorted(a.files.keys() | b.files.keys()):
        if how := _how_files_differ(a.files.get(label), b.files.get(label)):
            yield Difference("file", f"the extra file {label!r} {how}")


def _info_differences(a: bytes | None, b: bytes | None) -> Iterator[Difference]:
    if how := _how_files_differ(a, b):
        requests = parse_info(a), parse_info(b)
        changes = _changes(*requests) if all(requests) else ""
        yield Difference("info", f"the .info {how}" + (changes and f": {changes}"))


def _list(tree: Tree, side: str, comparison: Comparison) -> list[str]:
    listing = tree.listing().whole()
    comparison.strays += (tree.prefix + path for path in listing.strays)
    for folder, reason in listing.unlisted.items():
        comparison.differences.setdefault(folder, []).append(Difference("damaged", reason, side))
    return listing.names


def _read(tree: Tree, name: str, side: str) -> _Entry | Difference:
    base = tree.prefix + name
    try:
        pack = tree.pack(name)
        if not tree.is_on_disk:
            check_info(pack)
        # Not `read_info`, which takes a file that cannot be read for one that is not there.
        info = tree.read(base + ".info", MAX_BINARY_BYTES) if tree.exists(base + ".info") else None
        return _Entry(pack, info)
    except NotAKernelError as error:
        return Difference("missing", str(error), side)
    except (OSError, KernelCacheError) as error:
        if isinstance(error, OSError) and not tree.exists(base + ".json"):
            return Difference("missing", printable(f"is not in {tree.prefix.rstrip('/') or '.'}"), side)
        return Difference("damaged", describe(error, base + ".json"), side)


def _binary(pack: KernelPack) -> str:
    return f"{pack.sha256[:8]}… ({pack.suffix}, {len(pack.binary):,} bytes)"


def _how_files_differ(a: bytes | None, b: bytes | None) -> str | None:
    if a == b:
        return None
    if a is None or b is None:
        return f"is only in the {'first' if b is None else 'second'}"
    return "differs"


def _changes(a: Mapping[str, Any], b: Mapping[str, Any]) -> str:
    changes = list(_changed_values("", a, b))
    more = [f"and {len(changes) - _MOST_KEYS_NAMED:,} more"] if changes[_MOST_KEYS_NAMED:] else []
    return printable("; ".join(changes[:_MOST_KEYS_NAMED] + more))


def _changed_values(path: str, a: object, b: object) -> Iterator[str]:
    """Yield a phrase for each place at which two JSON values differ."""
    if isinstance(a, Mapping) and isinstance(b, Mapping):
        for key in dict.fromkeys([*a, *b]):
            yield from _changed_values(f"{path}.{key}" if path else key, a.get(key, _ABSENT), b.get(key, _ABSENT))
    elif isinstance(a, (list, tuple)) and isinstance(b, (list, tuple)) and len(a) == len(b):
        for index, pair in enumerate(zip(a, b, strict=True)):
            yield from _changed_values(f"{path}[{index}]", *pair)
    elif _spelling(a) != _spelling(b):
        yield f"{path} is " + " and ".join("absent" if each is _ABSENT else brief(each) for each in (a, b))


def _spelling(value: object) -> bytes:
    """Unlike `==`, this takes NaN for NaN, and does not take true for 1."""
    return b"" if value is _ABSENT else encode(value, whole_floats_as_integers=True)
