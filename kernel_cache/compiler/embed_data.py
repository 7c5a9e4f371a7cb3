"""Kernels as the C definitions of a stub table. `embedded_c/table.h` has their types."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from kernel_cache.errors import ArgumentError, LoadError, blaming, printable
from kernel_cache.loader.launch.fills import fill_patterns
from kernel_cache.pack.argument import Argument
from kernel_cache.pack.binary import elf
from kernel_cache.pack.binary.symbols import describe_missing_function, whole_elf
from kernel_cache.pack.dtypes import ITEM_SIZES
from kernel_cache.pack.enums import Processor
from kernel_cache.pack.json_info import EntryPoint, KernelJsonInfo
from kernel_cache.pack.pack import KernelPack
from kernel_cache.pack.signature import Signature, parse_signature
from kernel_cache.pack.sizes import product


class _Stub(NamedTuple):
    """One function of a pack, with the name under which a table finds it."""

    name: str
    pack_name: str
    pack: KernelPack
    entry: EntryPoint


class _Arrays:
    """The small arrays that stubs point to. Each is defined once, however many stubs have it."""

    def __init__(self) -> None:
        self._names: dict[tuple[str, str], str] = {}

    def add(self, item_type: str, items: Sequence[str]) -> str:
        """Return the initializers of a pointer to these items and of their count."""
        if not items:
            return "NULL, 0"
        name = self._names.setdefault((item_type, _braced(*items)), f"kcache_array_{len(self._names)}")
        return f"{name}, {len(items)}"

    def texts(self, texts: Iterable[str]) -> str:
        return self.add("char *const", [_quoted(text) for text in texts])

    def definitions(self) -> list[str]:
        return [f"static const {kind} {name}[] = {items};" for (kind, items), name in self._names.items()]


def define_table(prefix: str, packs: Iterable[tuple[str, KernelPack]]) -> str:
    """Return what `embedded_c/table.c` leaves open: the binaries, the stubs and their details."""
    stubs = _stubs_of(packs)
    binaries = {stub.pack.sha256: stub.pack.binary for stub in stubs}
    numbers = {digest: number for number, digest in enumerate(binaries)}
    arrays, public, private = _Arrays(), [], []
    for stub_id, stub in enumerate(stubs, 1):
        number = numbers[stub.pack.sha256]
        with blaming(stub.pack.path or stub.pack_name):
            public.append(f"    {_stub(stub_id, stub, number)},")
            private.append(f"    {_braced(_details(stub, arrays), number, _quoted(_refusal(stub)))},")
    lines = [line for number, binary in enumerate(binaries.values()) for line in _binary(number, binary)]
    lines += [f"enum {{ KCACHE_BINARY_COUNT = {len(binaries)} }};", "", *arrays.definitions(), ""]
    lines += ["/* In order of name. */", f"const kcache_stub {prefix}_stubs[] = {{", *public, "};"]
    lines += ["static const kcache_row kcache_rows[] = {", *private, "};", ""]
    lines += ["__attribute__((unused)) static const char *kcache_machine_name(unsigned machine) {"]
    lines += [f"    if (machine == {number}) return {_quoted(name)};" for number, name in elf.MACHINE_NAMES.items()]
    return "\n".join([*lines, "    return NULL;", "}", ""])


def _stubs_of(packs: Iterable[tuple[str, KernelPack]]) -> list[_Stub]:
    """A function of a list goes by its own name, in its pack's folder; or under its pack's name, if that is taken."""
    stubs = []
    for name, pack in packs:
        folder, is_list = name[: name.rfind("/") + 1], "kernelList" in pack.metadata
        stubs += [_Stub(folder + each.name if is_list else name, name, pack, each) for each in pack.json_info.entries]
    owners = Counter(name for name, _ in {(stub.name, stub.pack_name) for stub in stubs})
    for place, stub in enumerate(stubs):
        if owners[stub.name] > 1 and "kernelList" in stub.pack.metadata:
            stubs[place] = stub._replace(name=f"{stub.pack_name}/{stub.entry.name}")
    return sorted(stubs, key=lambda stub: _encoded(stub.name))


def _binary(number: int, binary: bytes) -> Iterator[str]:
    yield f"__attribute__((aligned(64))) static const unsigned char kcache_bytes_{number}[] = {{"
    data = binary + b"\0"
    for start in range(0, len(data), 32):
        yield ",".join(map(str, data[start : start + 32])) + ","
    yield "};"


def _stub(stub_id: int, stub: _Stub, binary_number: int) -> str:
    pack, info = stub.pack, stub.pack.json_info
    return _braced(
        stub_id,
        *map(_quoted, (stub.name, stub.entry.name, pack.suffix)),
        f"kcache_bytes_{binary_number}",
        len(pack.binary),
        _quoted(pack.sha256),
        _signed(info.block_dim, 32),
        max(map(len, info.launch_sizes)),
        *(_braced(*map(_size, (*sizes, 0, 0, 0)[:3])) for sizes in info.launch_sizes),
    )


def _details(stub: _Stub, arrays: _Arrays) -> str:
    info, entry = stub.pack.json_info, stub.entry
    args = info.args if entry.args is None else entry.args
    signature = None if args is None else parse_signature(args)
    workspaces: Sequence[int | str] = info.ascend.with_debug_buffer(info.workspaces)
    if signature is not None:
        workspaces = [_bytes_of(tensor) for tensor in signature.workspaces]
    header, needs = elf.read_header(stub.pack.binary), info.needs
    return _braced(
        *map(_quoted, (stub.pack_name, info.processor, info.dialect)),
        _braced(
            _quoted(header.machine_name if header else needs.machine),
            arrays.texts(needs.cpu_features),
            arrays.texts(needs.gpu_archs),
            _quoted(needs.device),
        ),
        int(args is not None),
        arrays.texts(args or ()),
        _size(info.shared_memory or info.ascend.local_memory),
        arrays.add("kcache_size", [_size(size) for size in workspaces]),
        arrays.add("kcache_fill", _fills(info, entry, signature)),
        *map(_quoted, (info.magic, info.core_type)),
        int(entry.tiling_key is not None),
        *(f"{number}u" for number in (entry.tiling_key or 0, info.op_para_size, info.overflow_size)),
        int(info.intercore_sync),
        info.ascend.schedule_mode,
    )


def _bytes_of(tensor: Argument) -> int | str:
    if all(isinstance(size, int) for size in tensor.shape):
        return tensor.bytes_for({})
    return product([ITEM_SIZES[tensor.dtype], *tensor.shape])


def _fills(info: KernelJsonInfo, entry: EntryPoint, signature: Signature | None) -> list[str]:
    patterns = fill_patterns(replace(info, parameters=entry.parameters) if entry.parameters else info, signature)
    movable: Iterable[int] = range(len(patterns))
    if signature is not None:
        patterns = patterns[len(signature.inputs) :]
        movable = map(signature.arguments.index, signature.outputs + signature.workspaces)
    pairs = zip(movable, patterns, strict=False)
    return [_braced(place, _quoted(pattern), len(pattern)) for place, pattern in pairs if pattern]


def _refusal(stub: _Stub) -> str | None:
    """Say why no host could load this as a CPU kernel. What depends on the host is left to `embedded_c/check.c`."""
    pack, header = stub.pack, elf.read_header(stub.pack.binary)
    if not Processor.CPU.admits(pack.json_info.processor):
        return f"is a kernel for {pack.json_info.processor}, and only CPU kernels are loaded here"
    if header is None:
        return "the binary is not an ELF library or object file"
    if header.file_type == elf.TYPE_OBJECT:
        return "the binary is an object file, which must be linked into a shared library before it is embedded"
    try:
        functions = _tables_of(pack.binary).functions
    except LoadError as error:
        return str(error)
    if functions is not None and stub.entry.name not in functions:
        return printable(describe_missing_function(stub.entry.name, functions))
    return None


_tables_of = lru_cache(maxsize=16)(whole_elf)  # a linked library has a thousand stubs


def _braced(*items: object) -> str:
    return "{" + ", ".join(map(str, items)) + "}"


def _size(size: int | str) -> str:
    return _braced(0, _quoted(size)) if isinstance(size, str) else _braced(_signed(size, 64), "NULL")


def _signed(number: int, bits: int) -> int:
    if abs(number) >= 1 << bits - 1:
        raise ArgumentError(f"the size {number} does not fit the {bits} bits that a C table has for it")
    return int(number)


def _quoted(text: str | bytes | None) -> str:
    """Anything unusual is written in octal, so that no text can end the string or form a trigraph."""
    if text is None:
        return "NULL"
    data = text if isinstance(text, bytes) else _encoded(text)
    return '"' + re.sub(rb"[^\w .,:=*/()\[\]+-]", lambda found: b"\\%03o" % found[0][0], data).decode() + '"'


def _encoded(text: str) -> bytes:
    try:
        return os.fsencode(text)
    except UnicodeEncodeError:  # JSON can spell half of a surrogate pair
        return text.encode(errors="surrogatepass")
