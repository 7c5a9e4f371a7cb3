"""Making a pack's contents from a compiler's output."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict
from typing import Any

from kernel_cache.errors import ArgumentError, DamagedError, brief
from kernel_cache.pack.assemble import assemble
from kernel_cache.pack.contents import Contents
from kernel_cache.pack.enums import Processor
from kernel_cache.pack.json_info import KernelJsonInfo, Needs
from kernel_cache.pack.jsonio import parse_json
from kernel_cache.pack.names import check_stem, is_file_name, is_suffix
from kernel_cache.pack.signature import Signature


def create_contents(
    name: str,
    binary: bytes,
    suffix: str,
    metadata: Mapping[str, Any] | None,
    files: Mapping[str, bytes] | None,
    args: Iterable[str] | None,
    processor: Processor | str | None,
    needs: Needs | Mapping[str, Any] | None,
) -> Contents:
    check_stem(name)
    if not is_suffix(suffix):
        raise ArgumentError(f"{name}: {brief(suffix)} is not a binary's suffix such as '.o' or '.cubin'")
    binary = checked_bytes(binary, f"{name}: the binary")
    needs = asdict(needs) if isinstance(needs, Needs) else needs
    for what, given in (("metadata", metadata), ("files", files), ("needs", needs)):
        if given is not None and not isinstance(given, Mapping):
            raise ArgumentError(f"{name}: {what} must be a mapping, not {type(given).__name__}")
    for need in needs or ():
        if need not in Needs.__slots__:
            raise ArgumentError(f"{name}: needs has no {brief(need)}; it takes {', '.join(Needs.__slots__)}")
    extra = {}
    for label, data in (files or {}).items():
        if not is_file_name(label):
            raise ArgumentError(f"{name}: the label {brief(label)} is not a plain file name")
        extra[label] = checked_bytes(data, f"{name}: the file {label!r}")
    processor = None if processor is None else Processor.parse(processor)
    texts = None if args is None else Signature(args).texts
    needs = {need: value for need, value in (needs or {}).items() if value} or None
    try:
        contents = assemble(name, binary, suffix, metadata or {}, extra, processor=processor, args=texts, needs=needs)
        # Parsing our own text unshares the caller's lists, and shows what a later read will see.
        document = parse_json(contents.raw, name)
        info = KernelJsonInfo.parse(document, name)
    except DamagedError as error:
        raise ArgumentError(str(error)) from None
    except ArgumentError as error:
        raise ArgumentError(f"{name}: {error}") from None
    return contents._replace(document=document, json_info=info)


def checked_bytes(data: object, what: str) -> bytes:
    if not isinstance(data, (bytes, bytearray, memoryview)):
        raise ArgumentError(f"{what} must be bytes, not {type(data).__name__}")
    return bytes(data)
