"""Finding devices: our own four kinds, and those that other packages add through an entry point."""

from typing import Any, NamedTuple

from kernel_cache.errors import ArgumentError, DeviceError, KernelCacheError, suggestion
from kernel_cache.loader.context import DeviceContext, DeviceContextKey, claim_driver
from kernel_cache.plugins import find_plugins, load_class

ENTRY_POINT_GROUP = "kernel_cache.devices"
_BUILT_IN = {"cpu": "CpuContext", "opencl": "OpenClContext", "cuda": "CudaContext", "ascend": "AscendContext"}

_contexts: dict[DeviceContextKey, DeviceContext] = {}


class Found(NamedTuple):
    """A device that is here, with its description; or a kind that is not, with the reason."""

    name: str
    available: bool
    description: str


def get_device(device: str | DeviceContextKey = "cpu", *, context: Any = None, stream: Any = None) -> DeviceContext:
    """The open context of a device such as `"cuda:1"`; the same object each time.

    With a runtime's own native `context` or `stream`, it is a new object that works in those.
    """
    key = DeviceContextKey.parse(str(device))
    if context is not None or stream is not None:
        opened = _context_class(key.device_name)(key, context, stream)
    else:
        opened = _contexts.get(key) or _contexts.setdefault(key, _context_class(key.device_name)(key))
    opened.native_stream(None)
    return opened


def find_devices() -> list[Found]:
    found = []
    for name in dict.fromkeys([*_BUILT_IN, *find_plugins(ENTRY_POINT_GROUP)]):
        try:
            claim_driver(kind := _context_class(name))
            descriptions = kind.list_devices()
            found += [Found(f"{name}:{number}", True, text) for number, text in enumerate(descriptions)]
            if not descriptions:
                found.append(Found(name, False, "its driver lists no device"))
        except Exception as error:  # one broken plugin must not hide the other devices
            reason = str(error) if isinstance(error, KernelCacheError) else f"{type(error).__name__}: {error}"
            found.append(Found(name, False, reason))
    return found


def _context_class(name: str) -> type[DeviceContext]:
    kinds = {own: f"{__package__}.{own}:{kind}" for own, kind in _BUILT_IN.items()}
    if name not in kinds:
        kinds |= find_plugins(ENTRY_POINT_GROUP)
    if name not in kinds:
        hint = suggestion(name, kinds) or f"; the kinds are {', '.join(kinds)}"
        raise ArgumentError(f"there is no kind of device {name!r}{hint}")
    return load_class(kinds[name], DeviceContext, DeviceError)
