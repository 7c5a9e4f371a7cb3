"""Variants: one kernel for each combination of a few defines."""

import itertools
import os
import re
from collections.abc import Iterator, Mapping
from math import prod
from typing import Any

from kernel_cache.errors import ArgumentError, brief
from kernel_cache.pack.dtypes import INTEGER_RANGES

MAX_VARIANTS = 10_000
_DTYPES = {
    "float": "float32",
    "double": "float64",
    "_Bool": "bool",
    "short": "int16",
    "int": "int32",
    "unsigned": "uint32",
    "long": "int64",
    "long long": "int64",
    **{f"{name}_t": name for name in INTEGER_RANGES},
    **dict.fromkeys(("half", "__half", "_Float16"), "float16"),
    **dict.fromkeys(("nv_bfloat16", "__nv_bfloat16", "__bf16"), "bfloat16"),
    "__nv_fp8_e4m3": "float8_e4m3fn",
    "__nv_fp8_e5m2": "float8_e5m2",
}


def expand_variants(table: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """A kernel's table once per combination, named `add_float` and so on. The function keeps its name."""
    rest = {key: value for key, value in table.items() if key != "variants"}
    variants = table.get("variants", {})
    if not isinstance(variants, dict) or not all(isinstance(values, list) and values for values in variants.values()):
        example = '{ T = ["float", "double"] }'
        raise ArgumentError(f"variants: expected lists of values, as in {example}, not {brief(variants)}")
    if not variants:
        yield rest
        return
    if (count := prod(map(len, variants.values()))) > MAX_VARIANTS:
        raise ArgumentError(f"variants: make {count:,} kernels, past the limit of {MAX_VARIANTS:,}")
    source = rest.get("source") or "unnamed"
    name = rest.get(
        "name", os.path.splitext(os.path.basename(str(source[0] if isinstance(source, list) else source)))[0]
    )
    entry = rest.get("entry", name)
    # What fills a template's arguments is no macro, which would also replace the template's own parameter.
    in_template = variants.keys() & set(re.findall(r"\w+", str(entry).partition("<")[2]))
    defines, attrs = rest.get("defines", {}), rest.get("attrs", {})
    for values in itertools.product(*variants.values()):
        chosen = dict(zip(variants, values, strict=True))
        macros = {key: value for key, value in chosen.items() if key not in in_template}
        yield rest | {
            "name": "_".join([str(name), *map(_name_part, values)]),
            "entry": None if "body" in rest else _instantiated(entry, chosen),
            "op": rest.get("op", name),
            "attrs": chosen | attrs if isinstance(attrs, dict) else attrs,
            "defines": defines | macros if isinstance(defines, dict) else defines,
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


def _instantiated(entry: object, chosen: Mapping[str, Any]) -> object:
    """`fill<T, N>` with the variant's values."""
    if not isinstance(entry, str):
        return entry
    name, bracket, arguments = entry.partition("<")
    spelt = {key: str(value).lower() if isinstance(value, bool) else str(value) for key, value in chosen.items()}
    return name + bracket + re.sub(r"\w+", lambda found: spelt.get(found[0], found[0]), arguments)


def _substitute(item: object, chosen: Mapping[str, Any]) -> object:
    """`in a: T[TILE]` with the variant's dtype and size. The names of arguments and fields are left alone."""
    if not isinstance(item, str):
        return item
    name, described = item[: item.find(":") + 1], item[item.find(":") + 1 :]

    def replace(found: re.Match[str]) -> str:
        value = str(chosen.get(found[0], found[0]))
        return _DTYPES.get(value, value) if found[0] in chosen else value

    return name + re.sub(r"\b\w+\b(?!\s*:)", replace, described)
