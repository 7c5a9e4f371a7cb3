"""What the OpenCL device, its compiler and its adapter share: a device's identity, and a program from source."""

from collections.abc import Mapping
from typing import Any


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


def bare_program(context: Any, source: bytes) -> Any:
    """Not a `pyopencl.Program`: that adds options and a cache of its own, which no key would hold."""
    from pyopencl import _cl

    try:
        return _cl._Program(context, source)
    except TypeError:  # some releases take only text
        return _cl._Program(context, source.decode(errors="replace"))
