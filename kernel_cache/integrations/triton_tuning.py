"""The results of Triton's autotuner. Its own key has neither the GPU's model nor all that the kernel reads."""

import gc
from contextvars import ContextVar
from typing import Any

from triton.runtime import driver
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction

from kernel_cache import RuntimeHook, UncacheableError, describe_cpu
from kernel_cache.integrations.triton_settings import current_settings
from kernel_cache.integrations.triton_values import digest_of_values

TUNING_SUFFIX = ".autotune.json"

_HOOK = RuntimeHook("triton")
_asking: ContextVar[Any] = ContextVar("the autotuner that is asking", default=None)


def watch_autotuners() -> None:
    if hasattr(Autotuner, "check_disk_cache"):  # from 3.4
        _HOOK.replace(Autotuner, "check_disk_cache", None, _check_disk_cache)


def tuning_fields(filename: str) -> dict[str, Any]:
    """Return the fields that make the autotuner's hash a whole key, or raise UncacheableError."""
    tuner = _asking.get() or _running_autotuner(filename)
    try:
        configs = [vars(config) | {"pre_hook": None} for config in tuner.configs]
        values = digest_of_values(_kernel_of(tuner), configs, current_settings())
    except Exception as error:  # following a chain runs the program's properties
        raise UncacheableError(f"not all that its kernel reads can be described: {error}") from None
    return {"device": _device_model(), "values that it reads": values}


def _check_disk_cache(original: Any, tuner: Any, *arguments: Any, **options: Any) -> Any:
    token = _asking.set(tuner)
    try:
        return original(tuner, *arguments, **options)
    finally:
        _asking.reset(token)


def _running_autotuner(filename: str) -> Any:
    """With TRITON_CACHE_MANAGER alone, an autotuner's first question is what imports us, too late to wrap it."""
    running = [
        each
        for each in gc.get_referrers(Autotuner, *Autotuner.__subclasses__())
        if issubclass(type(each), Autotuner) and getattr(each, "nargs", None) is not None
    ]
    named = [tuner for tuner in running if filename == _kernel_of(tuner).__name__[:150] + TUNING_SUFFIX]
    if len(named) != 1:
        raise UncacheableError("kcache cannot see which kernel is being tuned")
    return named[0]


def _kernel_of(tuner: Any) -> Any:
    kernel = tuner.fn
    while not isinstance(kernel, JITFunction):  # such as `triton.heuristics`
        kernel = kernel.fn
    return kernel


def _device_model() -> str:
    active = driver.active
    try:
        if active.get_current_target().backend == "cpu":
            return str(describe_cpu())
        device = active.get_current_device()
        name = active.get_device_interface().get_device_name(device)
        # The partitions of a card may all have the card's name.
        processors = active.utils.get_device_properties(device).get("multiprocessor_count")
    except Exception as error:  # each back end has a driver of its own
        raise UncacheableError(f"the model of the device is not known: {error}") from None
    return f"{name}, {processors} multiprocessors"
