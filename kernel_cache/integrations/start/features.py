"""From a row of the table to the hooks of its features."""

import os
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

import kernel_cache.interrupted_imports  # noqa: F401 (a fork may come while the adapters are imported)
from kernel_cache.integrations.adapters.table import RUNTIMES
from kernel_cache.integrations.kit.versions import numbers_of, version_of

if TYPE_CHECKING:
    from kernel_cache.integrations.kit.runtime_hook import RuntimeHook


def adapter_of(runtime: str) -> ModuleType:
    return import_module(f"kernel_cache.integrations.adapters.{runtime}")


def hook_of(runtime: str, feature: str) -> "RuntimeHook":
    adapter, row = adapter_of(runtime), RUNTIMES[runtime]
    if hasattr(adapter, "__path__"):
        adapter = import_module(f"{adapter.__name__}.{feature}")
    hook: RuntimeHook = adapter.HOOK
    hook.oldest, hook.tested_up_to = row.oldest, row.tested_up_to
    return hook


def apply_features(runtime: str, name: str, module: ModuleType) -> None:
    """Patch a module that has been imported under this name."""
    row = RUNTIMES[runtime]
    for feature, modules in row.features.items():
        if name in modules:
            hook_of(runtime, feature).apply({name: module})
    if name != runtime or row.oldest is None or row.tested_up_to is None:
        return
    if numbers_of(row.oldest) <= numbers_of(version_of(runtime)) <= numbers_of(row.tested_up_to):
        return
    # A module that this version lacks is never imported, so an empty one stands for it, in which no patch fits.
    for feature, modules in row.features.items():
        hook_of(runtime, feature).apply({each: ModuleType(each) for each in modules if _lacks(module, each)})


def _lacks(package: ModuleType, module: str) -> bool:
    top, *parts = module.split(".")
    paths = [os.path.join(folder, *parts) for folder in getattr(package, "__path__", ())]
    return top == package.__name__ and not any(os.path.exists(path + end) for path in paths for end in ("", ".py"))
