"""One DeviceContext per device."""

from kernel_cache.errors import ArgumentError
from kernel_cache.runtime.context import DeviceContext, DeviceContextKey
from kernel_cache.runtime.cpu import CpuContext

_contexts: dict[DeviceContextKey, DeviceContext] = {}


def get_device(device: str | DeviceContextKey = "cpu") -> DeviceContext:
    """The context of a device such as `"cpu"`; the same object each time."""
    key = device if isinstance(device, DeviceContextKey) else DeviceContextKey.parse(device)
    if key != DeviceContextKey("cpu"):
        raise ArgumentError(f"there is no device {key}; this version of kcache launches on cpu only")
    return _contexts.get(key) or _contexts.setdefault(key, CpuContext(key))
