"""Variants: one kernel for each combination of a few defines."""

import itertools
import os
import re
from collections.abc import Iterator, Mapping
from math import prod
from typing import Any

from kernel_cache.errors import ArgumentError, brief
from kernel_cache.pack.signature import INTEGER_RANGES

MAX_VARIANTS = 10_000
_DTYPES = {
    **{f"{name}_t": name for name in INTEGER_RANGES},
    "float": "float32",
    "double": "float64",
    "int": "int32",
    "unsigned": "uint32",
    "short": "int16",
    "long": "int64",
    "long long": "int64",
    "_Bool": "bool",
    **dict.fromkeys(("half", "__half", "_Float16"), "float16"),
    **dict.fromkeys(("nv_bfloat16", "__nv_bfloat16", "__bf16"), "bfloat16"),
}


def expand_variants(table: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """A kernel's table once per combination, named `add_float` and so on. The function keeps its name."""
    rest = {key: value for key, value in table.items() if key != "variants"}
    variants = table.get("variants", {})
    if not isinstance(variants, dict) or not all(isinstance(values, list) and values for values in variants.values()):
        raise ArgumentError(
            f'variants: expected lists of values, as in {{ T = ["float", "double"] }}, not {brief(variants)}'
        )
    if not variants:
        yield rest
        return
    if (count := prod(map(len, variants.values()))) > MAX_VARIANTS:
        raise ArgumentError(f"variants: make {count:,} kernels, past the limit of {MAX_VARIANTS:,}")
    name = rest.get("name", os.path.splitext(os.path.basename(str(rest.get("source", "unnamed"))))[0])
    defines, attrs = rest.get("defines", {}), rest.get("attrs", {})
    for values in itertools.product(*variants.values()):
        chosen = dict(zip(variants, values, strict=True))
        yield rest | {
            "name": "_".join([str(name), *map(_name_part, values)]),
            "entry": None if "body" in rest else rest.get("entry", name),
            "op": rest.get("op", name),
            "attrs": chosen | attrs if isinstance(attrs, dict) else attrs,
            "defines": defines | chosen if isinstance(defines, dict) else defines,
            **{
                key: [_substitute(item, chosen) for item in rest[key]]
                for key in ("args", "global_size", "local_size")
                if isinstance(rest.get(key), list)
            },
            "shared_memory": _substitute(rest.get("shared_memory", 0), chosen),
        }


def _name_part(value: object) -> str:
    spelt = str(int(value) if isinstance(value, bool) else value)
    return re.sub(r"[^A-Za-z0-9]+", "_", re.sub(r"^-", "m", spelt)).strip("_")


def _substitute(item: object, chosen: Mapping[str, Any]) -> object:
    """`in a: T[TILE]` with the variant's dtype and size. An argument's own name is left alone."""
    if not isinstance(item, str):
        return item
    name, colon, described = item.rpartition(":")

    def replace(found: re.Match[str]) -> str:
        value = str(chosen.get(found[0], found[0]))
        return _DTYPES.get(value, value) if found[0] in chosen else value

    return name + colon + re.sub(r"\w+", replace, described)
