"""What tells one OpenCL device's binaries from another's."""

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
