"""Putting a binary, its extra files and a JSON for them together. `create.py` checks what a caller gives for them."""

from collections.abc import Mapping
from hashlib import sha256
from types import MappingProxyType
from typing import Any

from kernel_cache.pack.binary import elf
from kernel_cache.pack.contents import Contents
from kernel_cache.pack.member import MEMBER, Member, describe_files, seal

_DEVICES = {elf.MACHINE_ASCEND: "aicore", elf.MACHINE_CUDA: "cuda", elf.MACHINE_AMDGPU: "rocm"}


def assemble(
    name: str,
    binary: bytes,
    suffix: str,
    metadata: Mapping[str, Any],
    files: dict[str, bytes],
    *,
    processor: str | None = None,
    args: list[str] | None = None,
    needs: dict[str, Any] | None = None,
) -> Contents:
    digest = sha256(binary).hexdigest()
    document = {"kernelName": name, **metadata, "binFileName": name, "binFileSuffix": suffix, "sha256": digest}
    if suffix == ".o" and "objSha256" in document:
        document["objSha256"] = digest
    document.pop(MEMBER, None)
    member = Member(
        origin="built",
        suffix=suffix,
        size=len(binary),
        processor=processor or _processor_of(binary),
        args=args,
        files=describe_files(files),
        covers=list(document),  # `seal` would add it last, and stored entries have it before `needs`
        needs=needs,
    )
    raw, document = seal(document, member)
    return Contents(name, None, raw, document, binary, digest, suffix, MappingProxyType(files))


def _processor_of(binary: bytes) -> str | None:
    header = elf.read_header(binary)
    return None if header is None else _DEVICES.get(header.machine, "cpu")
