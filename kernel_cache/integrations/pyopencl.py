"""PyOpenCL's builds in kcache: `build_program(context, source, options)`.

There is one entry per device. Its key holds the device, the driver, the source, the options and every header that the
source could include, but not where the include folders are. PoCL still compiles at the first launch of each work-group
size.
"""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import pyopencl as cl

from kernel_cache import KernelCache, KernelKey, KernelPack, RuntimeCache, UncacheableError, included_files
from kernel_cache.hardware.opencl import (
    SPIRV,
    SUFFIX,
    VARIABLES,
    bare_program,
    describe_device,
    identify_device,
    program_of_binaries,
)

# A folder on the include path, or else quoted text, which is left as it is.
_INCLUDE_OPTION = r"""(?<!\S)-I\s*(?:"[^"]*"|[^\s"']+)|("[^"]*"|'[^']*')"""
_WORD = r"""(?:"[^"]*"|'[^']*'|\S)+"""


def build_program(
    context: Any,
    source: str | bytes,
    options: str | Sequence[str] | None = None,
    devices: Sequence[Any] | None = None,
    *,
    cache: KernelCache | None = None,
) -> Any:
    """Return what `pyopencl.Program(context, source).build(options, devices)` gives, with its errors and warnings."""
    programs, devices = RuntimeCache("pyopencl", cache), list(devices or context.devices)
    text = source.encode() if isinstance(source, str) else bytes(source)
    named = re.search(rb"\b(?:__)?kernel\b[^;{]*?\bvoid\s+(\w+)\s*\(", text)
    label = named[1].decode() if named else "opencl"

    def from_source(chosen: Sequence[Any], marker: str) -> Any:
        # The marker gets past a driver's own cache, which may not see a header change.
        marked = text + f"\n// {marker}\n".encode()
        program = cl.Program(context, text) if text.startswith(SPIRV) else cl.Program(bare_program(context, marked))
        return program.build(options, chosen)

    def pack_for(device: Any, fields: dict[str, Any]) -> tuple[KernelKey, KernelPack]:
        identity = identify_device(device)
        key = programs.key(label, {"device": identity, **fields})

        def build() -> KernelPack:
            program = from_source([device], key.digest)
            if _fields(context, text, options) != fields:
                raise UncacheableError("a header changed while it was compiled")
            binary, needs = program.binaries[program.devices.index(device)], {"device": describe_device(identity)}
            return KernelPack.create(key.label, binary, SUFFIX, processor="opencl", needs=needs)

        return key, programs.cache.get_or_build(key, build)

    def from_binaries(found: Sequence[tuple[KernelKey, KernelPack]]) -> Any:
        return program_of_binaries(context, devices, [pack.binary for _, pack in found]).build(options, devices)

    try:
        fields = _fields(context, text, options)
        found = [pack_for(device, fields) for device in devices]
        with suppress(cl.Error):
            return from_binaries(found)
        for key, pack in found:
            programs.cache.invalidate(key, pack)
        return from_binaries([pack_for(device, fields) for device in devices])
    except UncacheableError as reason:
        build = programs.uncacheable(label, str(reason))
    with build:
        return from_source(devices, os.urandom(16).hex())


def _fields(context: Any, text: bytes, options: str | Sequence[str] | None) -> dict[str, Any]:
    """Return a key's fields. A folder stands as its place on the include path, as in any other checkout."""
    spelt, _ = cl.Program._process_build_options(context, options)  # noqa: SLF001 (it adds some)
    variables = {name: os.environ[name] for name in VARIABLES if name in os.environ}
    # The other variables name a processor or a method, and hold no options.
    more_options = [value for name, value in variables.items() if re.search("FLAGS|OPTIONS", name.upper())]
    words = re.findall(_WORD, " ".join([os.fsdecode(spelt), *more_options]))
    portable_options = re.sub(_INCLUDE_OPTION, lambda found: found[1] or "-I", os.fsdecode(spelt))
    # Drivers look in the working folder too.
    return {"options": portable_options, "sources": included_files(text, ["."], words), "variables": variables}
