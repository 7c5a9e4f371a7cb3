"""Which GPUs a cubin, fatbin or PTX file can run on, and whether it is whole."""

import re
import struct

from kernel_cache.errors import LoadError, WrongDeviceError
from kernel_cache.pack.binary import elf
from kernel_cache.pack.binary.symbols import whole_elf

_FATBIN_MAGIC = struct.pack("<I", 0xBA55ED50)
_OF_THE_DRIVER = (b"vprintf", b"malloc", b"free", b"__assertfail")
_SECOND_ABI = 8  # from this ELF ABI version on, the architecture is the second byte of the flags


def check_binary(binary: bytes, stated_archs: tuple[str, ...], gpu: str) -> None:
    """`gpu` is the device's architecture, such as `sm_90`."""
    _, found = identify_binary(binary)
    archs = stated_archs or found
    if archs and not any(runs_on(arch, gpu) for arch in archs):
        advice = f"build it with {gpu!r} in 'arch'"
        raise WrongDeviceError(f"the binary is for {', '.join(archs)}, and this GPU is {gpu}; {advice}")


def runs_on(arch: str, gpu: str) -> bool:
    parsed = re.fullmatch(r"(sm|compute)_(\d+)([a-z]?)", arch)
    if parsed is None:
        return True  # for the driver to judge
    kind, built, variant = parsed[1], int(parsed[2]), parsed[3]
    present = int(gpu.removeprefix("sm_"))
    if variant == "a":
        return built == present
    # Machine code, and PTX for a family, runs within one major version. Other PTX runs on any later GPU.
    return built <= present and (built // 10 == present // 10 or (kind == "compute" and not variant))


def identify_binary(binary: bytes) -> tuple[str, tuple[str, ...]]:
    """Its suffix and its architectures; those of a fatbin are for the driver to judge.

    The driver is given no length, so this checks that too.
    """
    if header := elf.read_header(binary):
        if header.machine != elf.MACHINE_CUDA:
            raise WrongDeviceError(f"the binary is for {header.machine_name}, not CUDA")
        whole_elf(binary)
        if not header.is_64_bit:
            return ".cubin", ()
        (flags,) = struct.unpack_from("<I", binary, 48)
        return ".cubin", (f"sm_{(flags >> 8 if binary[8] >= _SECOND_ABI else flags) & 0xFF}",)
    if binary.startswith(_FATBIN_MAGIC):
        if len(binary) < 16 or sum(struct.unpack_from("<HQ", binary, 6)) > len(binary):
            raise LoadError("the binary matches its sha256, but it is a fatbin that is cut short")
        return ".fatbin", ()
    if target := re.search(rb"(?m)^\s*\.target\s+sm_(\w+)", binary):
        return ".ptx", (f"compute_{target[1].decode()}",)
    raise LoadError("the binary is not a cubin, a fatbin or PTX")


def why_unlinked(binary: bytes) -> str | None:
    """Say why a cubin or PTX needs a device link before a driver can load it, if it does."""
    if header := elf.read_header(binary):
        return "the cubin is relocatable" if header.file_type == elf.TYPE_OBJECT else None
    declared = re.findall(
        rb"(?m)^\.extern\s+\.(?:func\s+(?:\([^)]*\)\s*)?|(?:global|const)\s[^;\[]*\s)([\w$]+)", binary
    )
    missing = [name.decode() for name in declared if name not in _OF_THE_DRIVER]
    return f"{missing[0]} is not defined" if missing else None


def kernels_of_cubin(binary: bytes) -> frozenset[str]:
    """Return the functions that can be launched, static ones too. Each has a section for its parameters."""
    return frozenset(name.decode() for name in re.findall(rb"\.nv\.constant0\.([\w$]+)\0", binary))
