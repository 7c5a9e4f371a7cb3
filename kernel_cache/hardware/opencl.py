"""What the OpenCL device, its compiler and its adapter share: a device's identity, and making a program."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from hashlib import sha256
from typing import Any

from kernel_cache.runtime_names import GATE_VARIABLE, SERVED_FOLDER

__all__ = ["SPIRV", "SUFFIX", "VARIABLES", "bare_program", "describe_device", "identify_device", "program_of_binaries"]

SPIRV = (b"\x03\x02\x23\x07", b"\x07\x23\x02\x03")  # how a module starts that is no source
SUFFIX = ".clbin"
# Drivers read these as they build.
VARIABLES = (
    *("POCL_EXTRA_BUILD_FLAGS", "POCL_WORK_GROUP_METHOD", "POCL_LLVM_CPU_NAME", "POCL_KERNELLIB_NAME"),
    *("POCL_VECTORIZER_FORCE_VECTOR_WIDTH", "POCL_VECTORIZER_PREFER_VECTOR_WIDTH", "POCL_LLVM_VERIFY"),
    *("AMD_OCL_BUILD_OPTIONS", "AMD_OCL_BUILD_OPTIONS_APPEND", "AMD_OCL_LINK_OPTIONS", "AMD_OCL_LINK_OPTIONS_APPEND"),
    *("CLOVER_EXTRA_BUILD_OPTIONS", "RUSTICL_FEATURES", "IGC_ExtraOCLOptions"),
)


def identify_device(device: Any) -> dict[str, str]:
    platform = device.platform
    return {
        "platform": platform.name.strip(),
        "platform_version": platform.version.strip(),
        "device": device.name.strip(),
        "device_version": device.version.strip(),
        "driver": device.driver_version.strip(),
    }


def describe_device(identity: Mapping[str, str]) -> str:
    return f"{identity['device']} ({identity['platform']} {identity['driver']})"


def program_of_binaries(context: Any, devices: Sequence[Any], binaries: Sequence[bytes]) -> Any:
    """PoCL unpacks a binary into its own cache, so the gate gets a copy by which to tell that from a compile."""
    import pyopencl  # noqa: PLC0415 (optional)

    if gate := os.environ.get(GATE_VARIABLE):
        for binary in binaries:
            with suppress(OSError), open(f"{gate}/{SERVED_FOLDER}/{sha256(binary).hexdigest()}", "xb") as copy:
                copy.write(binary)
    return pyopencl.Program(context, devices, binaries)


def bare_program(context: Any, source: bytes) -> Any:
    """Not a `pyopencl.Program`: that adds options and a cache of its own, which no key would hold."""
    from pyopencl import _cl  # noqa: PLC0415 (optional)

    try:
        return _cl._Program(context, source)  # noqa: SLF001 (PyOpenCL has no public way)
    except TypeError:  # some releases take only text
        return _cl._Program(context, source.decode(errors="replace"))  # noqa: SLF001
