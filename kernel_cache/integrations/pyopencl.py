"""PyOpenCL's builds in kcache: `build_program(context, source, options)`."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cache as remembered
from hashlib import sha256
from typing import Any

import pyopencl as cl

from kernel_cache.compiler.dependencies import UnkeyableError
from kernel_cache.compiler.flags import include_folders
from kernel_cache.compiler.includes import Scanned, reachable, scan
from kernel_cache.compiler.toolchains.opencl import SUFFIX, VARIABLES
from kernel_cache.errors import DamagedError
from kernel_cache.integrations.shared import default_cache, label_for
from kernel_cache.pack.files import MAX_BINARY_BYTES, read_file
from kernel_cache.pack.pack import KernelPack
from kernel_cache.runtime.opencl_devices import bare_program, describe_device, identify_device
from kernel_cache.store.cache import KernelCache
from kernel_cache.store.key import KernelKey

_SOURCE = "./<source>"
_SPIRV = (b"\x03\x02\x23\x07", b"\x07\x23\x02\x03")
# A folder on the include path, or else quoted text, which is left as it is.
_INCLUDE_OPTION = r"""(?<!\S)-I\s*(?:"[^"]*"|[^\s"']+)|("[^"]*"|'[^']*')"""


def build_program(
    context: Any,
    source: str | bytes,
    options: str | Sequence[str] | None = None,
    devices: Sequence[Any] | None = None,
    *,
    cache: KernelCache | None = None,
) -> Any:
    """What `pyopencl.Program(context, source).build(options, devices)` gives, with its errors and warnings."""
    cache, devices = cache or default_cache(), list(devices or context.devices)
    text = source.encode() if isinstance(source, str) else bytes(source)
    named = re.search(rb"\b(?:__)?kernel\b[^;{]*?\bvoid\s+(\w+)\s*\(", text)
    label = label_for(named[1].decode()) if named else "opencl"

    def from_source(chosen: Sequence[Any], marker: str) -> Any:
        # The marker gets past a driver's own cache, which may not see a header change.
        marked = text + f"\n// {marker}\n".encode()
        program = cl.Program(context, text) if text.startswith(_SPIRV) else cl.Program(bare_program(context, marked))
        return program.build(options, chosen)

    def pack_for(device: Any, fields: dict[str, Any]) -> tuple[KernelKey, KernelPack]:
        identity = identify_device(device)
        key = KernelKey(label, {"device": identity, **fields})

        def build() -> KernelPack:
            program = from_source([device], key.digest)
            if _fields(context, text, options) != fields:
                raise UnkeyableError("a header changed while it was compiled")
            pack = KernelPack.create(label, program.binaries[program.devices.index(device)], SUFFIX, processor="opencl")
            return pack._sealed(label, None, needs={"device": describe_device(identity)})

        return key, cache.get_or_build(key, build)

    def from_binaries(found: Sequence[tuple[KernelKey, KernelPack]]) -> Any:
        return cl.Program(context, devices, [pack.binary for _, pack in found]).build(options, devices)

    try:
        fields = _fields(context, text, options)
        found = [pack_for(device, fields) for device in devices]
        with suppress(cl.Error):
            return from_binaries(found)
        for key, pack in found:
            cache.invalidate(key, pack)
        return from_binaries([pack_for(device, fields) for device in devices])
    except UnkeyableError as reason:
        cache._counters.add("misses.uncacheable")
        cache._arrivals.require_compiling(label)
        cache._reporter.warn_once((label, str(reason)), f"{label}: is not cached, because {reason}")
    return from_source(devices, os.urandom(16).hex())


def _fields(context: Any, text: bytes, options: str | Sequence[str] | None) -> dict[str, Any]:
    """A folder stands as its place on the include path, so that another checkout has the same key."""
    spelt, folders = cl.Program._process_build_options(context, options)
    variables = {name: os.environ[name] for name in VARIABLES if name in os.environ}
    words = " ".join([os.fsdecode(spelt), *variables.values()]).split()
    if any(word.startswith(("-include", "-imacros", "@")) for word in words):
        raise UnkeyableError("an option names a file that kcache does not track")
    folders = list(dict.fromkeys([*folders, *include_folders(words)]))
    hashes: dict[str, str] = {}

    @remembered
    def scanned(path: str) -> Scanned | None:
        try:
            data = text if path == _SOURCE else read_file(path, MAX_BINARY_BYTES)
        except (OSError, DamagedError):
            return None
        hashes[path] = sha256(data).hexdigest()
        return Scanned(frozenset(), frozenset(), False, None) if data.startswith(_SPIRV) else scan(data)

    for header in reachable(_SOURCE, folders, scanned)[0]:
        found = scanned(header)
        if found and (reason := found.unkeyable or ("includes a file through a macro" * found.includes_by_macro)):
            raise UnkeyableError(f"{header.removeprefix('./')} {reason}")
        for name, _ in found.tested if found else ():
            for folder in (os.path.dirname(header), *folders):
                scanned(os.path.join(folder, name))

    def portable(path: str) -> str:
        starts = [(number, os.path.join(folder, "")) for number, folder in enumerate(folders)]
        return " ".join(f"{number}/{path[len(start) :]}" for number, start in starts if path.startswith(start)) or path

    portable_options = re.sub(_INCLUDE_OPTION, lambda found: found[1] or "-I", os.fsdecode(spelt))
    files = {portable(path): digest for path, digest in hashes.items()}
    return {"options": portable_options, "files": files, "variables": variables}
