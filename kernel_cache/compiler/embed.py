"""A C header and source that hold the binaries in a stub table, for runtimes without Python."""

import os
import re
from collections.abc import Iterable, Iterator

from kernel_cache.errors import ArgumentError
from kernel_cache.pack.files import read_start
from kernel_cache.pack.pack import KernelPack

_HEADER = """\
/* Written by kcache. Edits will be lost. */
#ifndef KCACHE_TABLE_{prefix}_H
#define KCACHE_TABLE_{prefix}_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {{
#endif

#ifndef KCACHE_STUB_DEFINED
#define KCACHE_STUB_DEFINED
/* One dimension of a launch: `value`, or if `symbol` is not NULL, an argument's name or a product such as "m*n". */
typedef struct kcache_size {{
    int64_t value;
    const char *symbol;
}} kcache_size;

typedef struct kcache_stub {{
    uint32_t id;                /* from 1 */
    const char *name;
    const char *entry;          /* the function's symbol */
    const char *suffix;         /* such as ".cubin" */
    const unsigned char *bytes; /* aligned to 64, and followed by a NUL that `size` leaves out */
    size_t size;
    const char *sha256;
    int32_t block_dim;          /* Ascend's block count; -1 if the caller supplies it */
    uint32_t rank;              /* how many dimensions the sizes have; 0 if none is known */
    kcache_size global_size[3]; /* in work-items; 0 where it is not known */
    kcache_size local_size[3];
}} kcache_stub;
#endif

extern const kcache_stub {prefix}_stubs[];
extern const size_t {prefix}_stub_count;

/* The stub of this name, or NULL. */
const kcache_stub *{prefix}_find(const char *name);

#ifdef __cplusplus
}}
#endif
#endif
"""

_SOURCE = """\
/* Written by kcache. Edits will be lost. */
#include "{header}"

#include <stdlib.h>
#include <string.h>

{arrays}
/* In order of name. */
const kcache_stub {prefix}_stubs[] = {{
{rows}}};
const size_t {prefix}_stub_count = sizeof {prefix}_stubs / sizeof {prefix}_stubs[0];

static int compare(const void *name, const void *stub) {{
    return strcmp((const char *)name, ((const kcache_stub *)stub)->name);
}}

const kcache_stub *{prefix}_find(const char *name) {{
    return (const kcache_stub *)bsearch(name, {prefix}_stubs, {prefix}_stub_count, sizeof(kcache_stub), compare);
}}
"""


def check_target(stem: str) -> None:
    """Refuse a name that is no C name, or whose files are somebody's own."""
    _symbol_prefix(stem)
    for path in (stem + ".h", stem + ".c"):
        if os.path.lexists(path) and not _HEADER.encode().startswith(read_start(path, _HEADER.index("\n"))):
            raise ArgumentError(f"{path}: was not written by kcache, so it is not replaced; choose another name")


def _symbol_prefix(stem: str) -> str:
    name = os.path.basename(stem)
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_-]*", name):
        raise ArgumentError(f"{stem}: the table is named after the file, so that must be letters, digits, _ and -")
    return name.replace("-", "_")


def embed(stem: str, packs: Iterable[tuple[str, KernelPack]]) -> dict[str, bytes]:
    """The text of `STEM.h` and `STEM.c`. A pack with several entries gives one stub for each."""
    prefix = _symbol_prefix(stem)
    arrays = []
    stubs = []
    for number, (name, pack) in enumerate(packs):
        arrays.append(f"__attribute__((aligned(64))) static const unsigned char bytes_{number}[] = {{\n")
        arrays += (f"{line},\n" for line in _lines(pack.binary + b"\0"))
        arrays.append("};\n")
        is_list = "kernelList" in pack.metadata
        stubs += [(entry.name if is_list else name, entry.name, number, pack) for entry in pack.json_info.entries]
    stubs.sort(key=lambda stub: os.fsencode(stub[0]))
    rows = "".join(f"    {{{stub_id}, {_row(*stub)}}},\n" for stub_id, stub in enumerate(stubs, 1))
    source = _SOURCE.format(header=os.path.basename(stem) + ".h", prefix=prefix, arrays="".join(arrays), rows=rows)
    return {stem + ".h": _HEADER.format(prefix=prefix).encode(), stem + ".c": source.encode()}


def _row(name: str, entry: str, number: int, pack: KernelPack) -> str:
    info = pack.json_info
    global_size, local_size = info.launch_sizes
    texts = ", ".join(map(_quoted, (name, entry, pack.suffix)))
    binary = f"bytes_{number}, {len(pack.binary)}, {_quoted(pack.sha256)}"
    rank = max(len(global_size), len(local_size))
    return f"{texts}, {binary}, {info.block_dim}, {rank}, {_sizes(global_size)}, {_sizes(local_size)}"


def _sizes(sizes: tuple[int | str, ...]) -> str:
    padded = (*sizes, 0, 0, 0)[:3]
    return "{" + ", ".join(f"{{0, {_quoted(s)}}}" if isinstance(s, str) else f"{{{s}, NULL}}" for s in padded) + "}"


def _quoted(text: str) -> str:
    """Anything unusual is written in octal, so that no name can end the string or form a trigraph."""
    return '"' + re.sub(rb"[^\w .+-]", lambda found: b"\\%03o" % found[0][0], os.fsencode(text)).decode() + '"'


def _lines(data: bytes) -> Iterator[str]:
    for start in range(0, len(data), 32):
        yield ",".join(map(str, data[start : start + 32]))
