"""A C header and source that hold kernels in a stub table, for runtimes without Python.

The code that is the same in every table is in `embedded_c/`. There `STEM` stands for the table's name.
"""

import os
import re
from collections.abc import Iterable

from kernel_cache.errors import ArgumentError
from kernel_cache.pack.files import read_start
from kernel_cache.pack.pack import KernelPack

_FIRST_LINE = b"/* Written by kcache. Edits will be lost. */"


def check_target(stem: str) -> None:
    """Refuse a name that is no C name, or whose files are somebody's own."""
    _symbol_prefix(stem)
    for path in (stem + ".h", stem + ".c"):
        if os.path.lexists(path) and not _FIRST_LINE.startswith(read_start(path, len(_FIRST_LINE))):
            raise ArgumentError(f"{path}: was not written by kcache, so it is not replaced; choose another name")


def embed(stem: str, packs: Iterable[tuple[str, KernelPack]]) -> dict[str, bytes]:
    """Return the text of `STEM.h` and `STEM.c`. A pack with several entries gives one stub for each."""
    from kernel_cache.compiler.embed_data import define_table  # noqa: PLC0415 (most builds embed nothing)

    prefix = _symbol_prefix(stem)
    values = {"STEM": prefix, "HEADER": os.path.basename(stem) + ".h", "/* DATA */": define_table(prefix, packs)}
    # It takes one pass, so that no value is searched for placeholders.
    placeholders = re.compile("|".join(map(re.escape, values)))
    return {
        stem + suffix: placeholders.sub(lambda found: values[found[0]], _template("table" + suffix)).encode()
        for suffix in (".h", ".c")
    }


def _symbol_prefix(stem: str) -> str:
    name = os.path.basename(stem)
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_-]*", name):
        raise ArgumentError(f"{stem}: the table is named after the file, so that must be letters, digits, _ and -")
    return name.replace("-", "_")


def _template(name: str) -> str:
    with open(os.path.join(os.path.dirname(__file__), "embedded_c", name), encoding="ascii") as file:
        return re.sub(r"/\* INCLUDE (\S+) \*/", lambda found: _template(found[1]), file.read())
