"""Choosing, among the kernels of an operator, the one that fits some tensors.

Case and underscores do not matter in an operator's name. `DefaultFormat` is `ND`, and the chip `Ascend910B3` fits
`ascend910b`. A `_relocatable` twin is returned only on request, and copies of one kernel count as one. From a linked
library, the pack lists just the chosen entry; its JSON is then no longer the signed one, so it carries no signature.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from kernel_cache.errors import (
    ArgumentError,
    KernelCacheError,
    NotAKernelError,
    SelectionError,
    brief,
    printable,
)
from kernel_cache.pack.enums import FusionType, OpPattern, Processor
from kernel_cache.pack.files import Source
from kernel_cache.pack.info import read_info
from kernel_cache.pack.names import FILES_SUFFIX, REQUEST_LABEL
from kernel_cache.pack.operator import Operator, format_name, operators_of
from kernel_cache.pack.read import read_checked
from kernel_cache.pack.signature import dtype_name
from kernel_cache.pack.sizes import fits
from kernel_cache.pack.tensors import Tensor
from kernel_cache.store.trees.tree import Tree

_MOST_LISTED = 12
_MOST_SUGGESTED = 3


@dataclass(frozen=True, slots=True)
class Candidate:
    """One operator of one entry. Candidates with one `content` are copies of one kernel."""

    name: str
    operator: Operator
    content: object


@dataclass(frozen=True, slots=True)
class Wanted:
    """A tensor that is asked for. What is None may be anything."""

    dtype: str
    format: str | None = None
    shape: tuple[int, ...] | None = None

    @classmethod
    def parse(cls, given: Any) -> "Wanted | None":
        if given is None or isinstance(given, Wanted):
            return given
        if isinstance(getattr(given, "shape", None), tuple) and hasattr(given, "dtype"):
            return cls(dtype_name(given.dtype), format_name(None), tuple(map(int, given.shape)))
        parts = given if isinstance(given, (tuple, list)) else [given]
        try:
            dtype, layout, shape = (*parts, None, None)[:3]
            if dtype is None or not isinstance(layout, str | None) or len(parts) > 3:
                raise TypeError
            sizes = None if shape is None else tuple(map(int, shape))
            return cls(dtype_name(dtype), layout and format_name(layout), sizes)
        except (TypeError, ValueError):
            raise ArgumentError(f"{brief(given)} is not (dtype, format), (dtype, format, shape) or an array") from None

    def __str__(self) -> str:
        return _spell(self.dtype, self.format, self.shape)


@dataclass(frozen=True, slots=True)
class Criteria:
    """What a kernel is selected by. A field that is None rules nothing out."""

    op: str | None = None
    inputs: Sequence[Wanted | None] | None = None
    outputs: Sequence[Wanted | None] | None = None
    soc: str | None = None
    attrs: Mapping[str, Any] = field(default_factory=dict)
    impl_mode: str | None = None
    processor: Processor | None = None
    fusion_type: FusionType | None = None
    pattern: OpPattern | None = None
    is_relocatable: bool | None = False
    dtype: str | None = None  # of any of its tensors

    def cost(self, operator: Operator) -> tuple[int, ...] | None:
        """How loosely the kernel fits, or None if it does not: by formats, shapes, chip, then spelling."""
        tensors = operator.inputs + operator.outputs
        if not (
            (self.op is None or is_operator(self.op, operator.op))
            and (self.soc is None or not operator.socs or any(is_chip(self.soc, each) for each in operator.socs))
            and all(name in operator.attrs and _same(operator.attrs[name], value) for name, value in self.attrs.items())
            and self.impl_mode in (None, operator.impl_mode)
            and (self.processor is None or self.processor.admits(operator.processor))
            and self.fusion_type in (None, operator.fusion_type)
            and self.pattern in (None, operator.pattern)
            and self.is_relocatable in (None, operator.is_relocatable)
            and (self.dtype is None or any(each.dtype == self.dtype for each in tensors))
        ):
            return None
        symbols: dict[str, int] = {}
        sides = ((self.inputs, operator.inputs), (self.outputs, operator.outputs))
        costs = [each for wanted, offered in sides if wanted is not None for each in _costs(wanted, offered, symbols)]
        if None in costs:
            return None
        formats, shapes = (sum(each[part] for each in costs if each) for part in (0, 1))
        return formats, shapes, self.soc is not None and not operator.socs, self.op != operator.op

    def __str__(self) -> str:
        sides = ["?" if side is None else ", ".join(map(str, side)) for side in (self.inputs, self.outputs)]
        names = ("soc", "attrs", "impl_mode", "processor", "fusion_type", "pattern")
        extras = {name: getattr(self, name) for name in names}
        told = "".join(f", {name} {value}" for name, value in extras.items() if value)
        outputs = "" if self.outputs is None else f" -> ({sides[1]})"
        return f"({sides[0]}){outputs}{told}{', relocatable' if self.is_relocatable else ''}"


def parse_wanted(given: Iterable[Any] | None, what: str) -> list[Wanted | None] | None:
    if (
        isinstance(given, (str, bytes, Mapping))
        or not isinstance(given, Iterable | None)
        or (isinstance(given, tuple) and given[1:] == ("ND",))
    ):
        raise ArgumentError(f"{what}: expected a list such as [('float16', 'ND')], not {brief(given)}")
    return None if given is None else list(map(Wanted.parse, given))


def read_operators(tree: Tree, name: str) -> list[Candidate]:
    """Read an entry's operators from its JSON and `.info`. Its binary is not read."""
    _, document, info = read_checked(path := f"{tree.prefix}{name}.json", tree)
    operators = operators_of(path, document, info, request_at(path, tree, document))
    return [Candidate(name, each, (info.sha256, each.entry)) for each in operators]


def request_at(path: str, source: Source, document: Mapping[str, Any]) -> Mapping[str, Any]:
    """Read the request that a kernel was compiled from, unless its JSON describes it without that."""
    # A cached pair has its request among its extra files. `read_info` takes the path of a JSON beside that.
    compiled = f"{path.removesuffix('.json')}{FILES_SUFFIX}/{REQUEST_LABEL}".removesuffix(".info") + ".json"
    return {} if "supportInfo" in document else read_info(compiled, source) or read_info(path, source)


def operator_hint(op: str, known: Iterable[str], before_list: str = "it has") -> str:
    """Return the tail of a message about an unknown operator: the nearest names, or else some that there are."""
    from difflib import get_close_matches  # noqa: PLC0415 (only a mistake needs it)

    names, wanted = {_plain(name): name for name in sorted(known)}, _plain(op)
    # `conv` is spelt too unlike `Conv2DBackpropInput` to count as close, and yet may well mean it.
    near = dict.fromkeys([*get_close_matches(wanted, names, cutoff=0.7), *(each for each in names if wanted in each)])
    if near:
        return f"; did you mean {' or '.join(repr(names[each]) for each in list(near)[:_MOST_SUGGESTED])}?"
    listed = list(names.values())
    return f"; {before_list} {', '.join(listed[:_MOST_LISTED]) or 'none'}{', …' if listed[_MOST_LISTED:] else ''}"


class Index:
    """The operators of many kernels, by name."""

    def __init__(self, candidates: Iterable[Candidate], place: str, unreadable: int = 0) -> None:
        self._place = place
        self._note = f"\n{unreadable:,} more could not be read; see 'kcache verify'" if unreadable else ""
        self._by_op: dict[str, list[Candidate]] = {}
        for candidate in candidates:
            self._by_op.setdefault(_plain(candidate.operator.op), []).append(candidate)

    @classmethod
    def of_tree(cls, tree: Tree) -> "Index":
        candidates, unreadable = [], 0
        for name in tree.listing().whole().names:
            try:
                candidates += read_operators(tree, name)
            except (OSError, KernelCacheError) as error:
                if not isinstance(error, NotAKernelError):
                    unreadable += 1
        return cls(candidates, tree.prefix.rstrip("/"), unreadable)

    def candidates(self, op: str) -> list[Candidate]:
        return self._by_op.get(_plain(op), [])

    def select(self, criteria: Criteria) -> Candidate:
        op = str(criteria.op)
        offered = self.candidates(op)
        if not offered:
            hint = operator_hint(op, (each[0].operator.op for each in self._by_op.values()))
            raise SelectionError(f"{self._place}: has no operator {brief(op)}{hint}{self._note}")
        costs = [(cost, each) for each in offered if (cost := criteria.cost(each.operator)) is not None]
        if not costs:
            supported = _listed(_describe(each.operator, criteria) for each in offered)
            raise SelectionError(f"{op}: no kernel fits {criteria}. It supports:{supported}{self._note}")
        least = min(cost for cost, _ in costs)
        best: list[Candidate] = []
        for cost, each in costs:
            if cost == least and not any(
                (each.content, each.operator) == (other.content, other.operator) for other in best
            ):
                best.append(each)
        if len({each.content for each in best}) > 1:
            raise SelectionError(f"{op}: {len(best)} kernels fit {criteria}. {_differences(best)}")
        return best[0]


def _costs(
    wanted: Sequence[Wanted | None], offered: Sequence[Tensor], symbols: dict[str, int]
) -> Iterator[tuple[int, int] | None]:
    """Per tensor: None if it does not fit, else how loosely its format and its shape do."""
    if len(wanted) > len(offered):
        yield None
    for want, tensor in zip([*wanted, *[None] * len(offered)], offered, strict=False):
        if want is None:
            yield (0, 0) if tensor.is_optional else None
        elif (
            want.dtype != tensor.dtype
            or not (want.format in (None, tensor.format) or tensor.is_format_agnostic)
            or (looseness := _shape_cost(want.shape, tensor.shape, symbols)) is None
        ):
            yield None
        else:
            yield _format_cost(want.format, tensor), looseness


def _format_cost(wanted: str | None, tensor: Tensor) -> int:
    """A kernel that takes any format loses to one that was built for just the wanted one."""
    if wanted is None or not tensor.is_format_agnostic:
        return 0
    return 1 if wanted == tensor.format else 3


def _shape_cost(
    wanted: tuple[int, ...] | None, offered: tuple[int | str, ...] | None, symbols: dict[str, int]
) -> int | None:
    if wanted is None:
        return 0
    if offered is None or offered == (-2,):
        return len(wanted) + 1
    if len(wanted) != len(offered):
        return None
    for size, built_for in zip(wanted, offered, strict=True):
        if built_for != -1 and not fits(built_for, size, symbols):
            return None
    return sum(isinstance(size, str) or size == -1 for size in offered)


def _same(value: Any, other: Any) -> bool:
    if isinstance(value, (list, tuple)) and isinstance(other, (list, tuple)):
        return len(value) == len(other) and all(map(_same, value, other))
    if isinstance(value, float) and isinstance(other, float):  # compilers write attributes as float32
        return value == other or abs(value - other) <= 1e-7 * abs(value)
    return bool(value == other)


def is_chip(wanted: str, built_for: str) -> bool:
    """A device calls itself `Ascend910B3`, and its kernels are those of the family `ascend910b`."""
    wanted, built_for = _plain(wanted), _plain(built_for)
    is_family = re.fullmatch(r"ascend\d{3}.+", built_for) is not None
    return wanted == built_for or (is_family and wanted.startswith(built_for) and wanted[len(built_for) :].isdecimal())


def is_operator(wanted: str, name: str) -> bool:
    return _plain(wanted) == _plain(name)


def _plain(name: str) -> str:
    """`Conv2D` is `conv2d`, and `DenseToJagged` is `dense_to_jagged`."""
    return re.sub(r"[\W_]", "", name).lower()


def _spell(dtype: str, layout: str | None, shape: Sequence[int | str] | None) -> str:
    sizes = "" if shape is None or tuple(shape) == (-2,) else f"[{', '.join(map(str, shape))}]"
    return f"{dtype}{sizes} {layout or ''}".strip()


def _tensors(tensors: Sequence[Tensor], *, with_shapes: bool = True) -> str:
    return ", ".join(
        _spell(each.dtype, "any" if each.is_format_agnostic else each.format, each.shape if with_shapes else None)
        + ("?" if each.is_optional else "")
        for each in tensors
    )


def summarise(operator: Operator) -> str:
    where = f" on {', '.join(operator.socs)}" if operator.socs else ""
    return f"{operator.op}({_tensors(operator.inputs)}) -> ({_tensors(operator.outputs)}){where}"


def _describe(operator: Operator, criteria: Criteria) -> str:
    """Describe what a kernel supports, in as much detail as the criteria have."""
    shapes = any(each and each.shape is not None for each in (*(criteria.inputs or ()), *(criteria.outputs or ())))
    parts = [f"({_tensors(operator.inputs, with_shapes=shapes)}) -> ({_tensors(operator.outputs, with_shapes=shapes)})"]
    parts += [f"on {', '.join(operator.socs)}"] if operator.socs else []
    parts += [f"{name}={operator.attrs.get(name, 'unset')}" for name in criteria.attrs]
    asked = filter(partial(getattr, criteria), ("impl_mode", "processor", "fusion_type", "pattern"))
    parts += [f"{name} {getattr(operator, name)}" for name in asked]
    return " ".join([*parts, "relocatable"] if operator.is_relocatable and criteria.is_relocatable else parts)


def _differences(candidates: Sequence[Candidate]) -> str:
    """Say how kernels that fit equally well differ, by the names of the arguments that would choose one."""
    operators = [each.operator for each in candidates]
    facts = {
        "soc": [", ".join(each.socs) or "any" for each in operators],
        "processor": [str(each.processor) for each in operators],
        "impl_mode": [str(each.impl_mode) for each in operators],
        "inputs": [f"({_tensors(each.inputs)})" for each in operators],
        "outputs": [f"({_tensors(each.outputs)})" for each in operators],
        **{
            f"attrs[{name!r}]": [repr(each.attrs[name]) if name in each.attrs else "unset" for each in operators]
            for name in dict.fromkeys(name for each in operators for name in each.attrs)
        },
    }
    differing = {name: values for name, values in facts.items() if len(set(values)) > 1}
    if not differing:
        return f"Only their binaries differ, so take one by its name:{_listed(each.name for each in candidates)}"
    rows = ("; ".join(f"{name} {values[at]}" for name, values in differing.items()) for at in range(len(candidates)))
    return f"Choose by {', '.join(differing)}:{_listed(rows)}"


def _listed(lines: Iterable[str]) -> str:
    unique = sorted(set(lines))
    more = [f"and {len(unique) - _MOST_LISTED} more; 'kcache ls --op' lists them"] if unique[_MOST_LISTED:] else []
    return "".join(f"\n  {printable(line)}" for line in unique[:_MOST_LISTED] + more)
