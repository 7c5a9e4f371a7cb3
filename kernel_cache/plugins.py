"""Classes that are named as `module:Class`, in a table of ours or in another package's entry point."""

from collections.abc import Callable
from functools import reduce
from importlib import import_module
from typing import TypeVar

from kernel_cache.errors import KernelCacheError

_Base = TypeVar("_Base")


def find_plugins(group: str) -> dict[str, str]:
    from importlib.metadata import entry_points  # noqa: PLC0415 (slow to import, and our own kinds do without it)

    return {point.name.lower(): f"{point.module}:{point.attr}" for point in entry_points(group=group)}


def load_class(target: str, base: Callable[..., _Base], failure: type[KernelCacheError]) -> type[_Base]:
    module, _, name = target.partition(":")
    try:
        loaded: object = reduce(getattr, name.split("."), import_module(module))
    except KernelCacheError:
        raise
    except Exception as error:
        raise failure(f"the plugin {target} cannot be loaded: {type(error).__name__}: {error}") from error
    if not (isinstance(loaded, type) and base in loaded.__mro__):
        raise failure(f"the plugin {target} is not a subclass of {base.__name__}")
    return loaded
