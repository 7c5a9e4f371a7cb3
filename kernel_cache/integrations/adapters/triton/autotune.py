"""The results of Triton's autotuner. Its own key has neither the GPU's model nor all that the kernel reads."""

from typing import Any

import triton

from kernel_cache import RuntimeHook, Scope, UncacheableError, describe_cpu

from .seen import instances_of
from .settings import current_settings
from .values import digest_of_values

TUNING_SUFFIX = ".autotune.json"
# Without this feature the manager still sees each result, and counts one that it cannot keep.
HOOK = RuntimeHook("triton", feature="autotune", builds_in=())

_asking: Scope[Any] = Scope()


@HOOK.around("triton:runtime.autotuner.Autotuner.check_disk_cache", since="3.4")
def _check_disk_cache(original: Any, self: Any) -> Any:
    with _asking.enter(self):
        return original()


def tuning_fields(filename: str) -> dict[str, Any]:
    """Return the fields that make the autotuner's hash a whole key, or raise UncacheableError."""
    tuner = _asking.get() or _running_autotuner(filename)
    try:
        configs = [vars(config) | {"pre_hook": None} for config in tuner.configs]
        values = digest_of_values(_kernel_of(tuner), configs, current_settings())
    except Exception as error:  # following a chain runs the program's properties
        raise UncacheableError(f"not all that its kernel reads can be described: {error}") from None
    return {"device": _device_model(), "values that it reads": values}


def _running_autotuner(filename: str) -> Any:
    tuners = instances_of(triton.runtime.Autotuner)
    running = [tuner for tuner in tuners if getattr(tuner, "nargs", None) is not None]
    named = [tuner for tuner in running if filename == _kernel_of(tuner).__name__[:150] + TUNING_SUFFIX]
    if len(named) != 1:
        raise UncacheableError("kcache cannot see which kernel is being tuned")
    return named[0]


def _kernel_of(tuner: Any) -> Any:
    kernel = tuner.fn
    while not isinstance(kernel, triton.JITFunction):  # such as `triton.heuristics`
        kernel = kernel.fn
    return kernel


def _device_model() -> str:
    active = triton.runtime.driver.active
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
