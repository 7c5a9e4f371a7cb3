"""The results of tuning torch.compile's Triton kernels. Each holds for one model of GPU."""

import os
from typing import Any

from kernel_cache import KernelKey, RuntimeCache, RuntimeHook, describe_cpu

from .state import gpu_model, in_own_folder

_RESULTS = "torch._inductor.runtime.autotune_cache"
HOOK = RuntimeHook("torch", feature="autotune", builds_in=[f"{_RESULTS}:AutotuneCache.create"])
# Our member of a kernel's `inductor_meta`, and our attribute on torch's cache of its results.
_GPU_MODEL = "kcache_gpu_model"

_cache = RuntimeCache("torch")


@HOOK.around("torch._inductor.codegen.triton:TritonKernel.inductor_meta_common")
def _name_the_model(original: Any) -> dict[str, Any]:
    """Write the model into a kernel's text, for the compile workers, which look for its results and have no GPU."""
    return {**original(), _GPU_MODEL: gpu_model()}


@HOOK.around(f"{_RESULTS}:AutotuneCache.create")
def _create_for_the_model(original: Any, inductor_meta: dict[str, Any]) -> Any:
    results = original()
    if results is not None and results.local_cache is not None:
        setattr(results.local_cache[0], _GPU_MODEL, inductor_meta.get(_GPU_MODEL))
    return results


@HOOK.around(f"{_RESULTS}:LocalAutotuneCache._backend_get", knows="")
def _load_best_config(original: Any, self: Any, key: str) -> Any:
    pack = _cache.get(_best_config_key(self, key))
    if pack is not None:
        return pack.binary
    # The program may have loaded results into torch's folder. Nobody knows their hardware, so they are not shared.
    return original(key=in_own_folder(key))


@HOOK.around(f"{_RESULTS}:LocalAutotuneCache._backend_put", knows="")
def _save_best_config(_original: Any, self: Any, key: str, data: bytes) -> None:
    _cache.put(_best_config_key(self, key), data, seconds=0)


def _best_config_key(results: Any, path: str) -> KernelKey:
    """The file's name is a hash of torch and of the kernel's text."""
    model = getattr(results, _GPU_MODEL, None) or gpu_model() or describe_cpu()
    return _cache.key("torch_autotune", {"torch": os.path.basename(path), "model": model})
