"""Finding devices: our own four kinds, and those that other packages add through an entry point."""

from importlib import import_module
from typing import Any, NamedTuple

from kernel_cache.errors import ArgumentError, DeviceError, KernelCacheError, suggestion
from kernel_cache.runtime.context import DeviceContext, DeviceContextKey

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
    for name in dict.fromkeys([*_BUILT_IN, *_plugins()]):
        try:
            (kind := _context_class(name))._claim_driver()
            descriptions = kind.list_devices()
            found += [Found(f"{name}:{number}", True, text) for number, text in enumerate(descriptions)]
            found += [Found(name, False, "its driver lists no device")] * (not descriptions)
        except Exception as error:  # one broken plugin must not hide the other devices
            reason = str(error) if isinstance(error, KernelCacheError) else f"{type(error).__name__}: {error}"
            found.append(Found(name, False, reason))
    return found


def _plugins() -> dict[str, Any]:
    from importlib.metadata import entry_points

    return {point.name.lower(): point for point in entry_points(group=ENTRY_POINT_GROUP)}


def _context_class(name: str) -> type[DeviceContext]:
    loaded: object
    if name in _BUILT_IN:
        loaded = getattr(import_module(f"kernel_cache.runtime.{name}"), _BUILT_IN[name])
    elif point := (plugins := _plugins()).get(name):
        try:
            loaded = point.load()
        except Exception as error:
            raise DeviceError(f"the plugin {point.value} cannot be loaded: {type(error).__name__}: {error}") from error
    else:
        kinds = [*_BUILT_IN, *plugins]
        hint = suggestion(name, kinds) or f"; the kinds are {', '.join(kinds)}"
        raise ArgumentError(f"there is no kind of device {name!r}{hint}")
    if not (isinstance(loaded, type) and issubclass(loaded, DeviceContext)):
        raise DeviceError(f"the plugin for {name!r} is not a subclass of DeviceContext")
    return loaded
