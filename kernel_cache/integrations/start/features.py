"""From a row of the table to the hooks of its features, or to the watching of its builds."""

import os
from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

import kernel_cache.interrupted_imports  # noqa: F401 (a fork may come while the adapters are imported)
from kernel_cache.integrations.adapters.table import RUNTIMES
from kernel_cache.integrations.kit.versions import version_of, why_not_known
from kernel_cache.runtime_names import RUNTIMES_VARIABLE

if TYPE_CHECKING:
    from kernel_cache.integrations.kit.patch import Call
    from kernel_cache.integrations.kit.runtime_hook import RuntimeHook


def adapter_of(runtime: str) -> ModuleType:
    return import_module(f"kernel_cache.integrations.adapters.{runtime}")


def hook_of(runtime: str, feature: str) -> "RuntimeHook":
    adapter, row = adapter_of(runtime), RUNTIMES[runtime]
    if hasattr(adapter, "__path__"):
        adapter = import_module(f"{adapter.__name__}.{feature}")
    hook: RuntimeHook = adapter.HOOK
    hook.package, hook.oldest, hook.tested_up_to = str(row.package), row.oldest, row.tested_up_to
    return hook


def apply_features(runtime: str, name: str, module: ModuleType) -> None:
    """Patch a module that has been imported under this name."""
    row = RUNTIMES[runtime]
    for feature, modules in row.features.items():
        if name in modules:
            hook_of(runtime, feature).apply({name: module})
    if name != row.package or row.oldest is None:
        return
    if why_not_known(version_of(name), row.oldest, row.tested_up_to) is None:
        return
    # A module that this version lacks is never imported, so an empty one stands for it, in which no patch fits.
    for feature, modules in row.features.items():
        hook_of(runtime, feature).apply({each: ModuleType(each) for each in modules if _lacks(module, each)})


def watch_builds(runtime: str, name: str, module: ModuleType) -> None:
    """Watch a module of a runtime that has no adapter."""
    _watch(runtime, name, module, lambda: True, may_refuse=True)


def watch_left_out(runtime: str, name: str, module: ModuleType, is_left_out: Callable[[], bool]) -> None:
    """Under the gate, watch a module of a runtime that is not chosen. The program may still choose it."""
    _watch(runtime, name, module, is_left_out, may_refuse=False)


def _watch(runtime: str, name: str, module: ModuleType, is_on: Callable[[], bool], may_refuse: bool) -> None:
    from kernel_cache.integrations.adapters.own_lookups import WILL_COMPILE  # noqa: PLC0415 (few jobs come here)
    from kernel_cache.integrations.kit.unhooked import Unhooked  # noqa: PLC0415

    row = RUNTIMES[runtime]
    functions = list(row.builds_in)
    for feature, modules in row.features.items():
        if name in modules:
            functions += hook_of(runtime, feature).builds_in or ()
    reason = f"{RUNTIMES_VARIABLE} leaves it out" if row.features else row.why_not_cached
    unhooked = Unhooked(runtime, reason, may_refuse=may_refuse)

    def compiles(call: "Call") -> bool:
        return is_on() and (runtime not in WILL_COMPILE or WILL_COMPILE[runtime](call))

    is_missing = name == row.package and any(_lacks(module, each) for each in row.modules)
    for function in functions:
        module_name, _, path = function.partition(":")
        if module_name == name:
            try:
                unhooked.watch(module, path, compiles)
            except LookupError:
                is_missing = True
    if is_missing and not row.outputs:
        Unhooked(runtime, f"{reason}, and cannot watch this version").doubt()


def _lacks(package: ModuleType, module: str) -> bool:
    top, *parts = module.split(".")
    paths = [os.path.join(folder, *parts) for folder in getattr(package, "__path__", ())]
    return top == package.__name__ and not any(os.path.exists(path + end) for path in paths for end in ("", ".py"))
