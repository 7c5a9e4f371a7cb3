"""torch.compile's Triton kernels: their autotune results, and the binaries that come with a graph."""

import dataclasses
import os
import sys
from functools import partial
from hashlib import sha256
from typing import Any

from kernel_cache import KernelKey, RuntimeCache, describe_cpu
from kernel_cache.integrations.torch_cpp import HOOK

# The Triton adapter looks for a file of this name. Importing the name from there would import Triton.
_UNPACKED_MARK = "kcache-unpacked"
# Our member of a kernel's `inductor_meta`, and our attribute on torch's cache of its results.
_GPU_MODEL = "kcache_gpu_model"

_cache = RuntimeCache("torch")


def hook_autotune_results(module: Any) -> None:
    HOOK.replace(module.AutotuneCache, "create", "inductor_meta filename configs_hash", _create_for_the_model)
    HOOK.replace(module.LocalAutotuneCache, "_backend_get", "self key", _load_best_config)
    HOOK.replace(module.LocalAutotuneCache, "_backend_put", "self key data", _save_best_config)


def hook_kernel_texts(module: Any) -> None:
    HOOK.replace(module.TritonKernel, "inductor_meta_common", None, _name_the_model)


def hook_bundler(module: Any) -> None:
    HOOK.replace(module.TritonBundler, "read_and_emit", "bundle", partial(_unpack, module))


def hook_static_launcher(module: Any) -> None:
    HOOK.replace(module.StaticTritonCompileResult, "reload_cubin_path", "self", _use_own_binary)
    HOOK.replace(module.StaticTritonCompileResult, "make_launcher", "self", _make_launcher)


def gpu_model(device: Any = None) -> str | None:
    """Return the name of a GPU, by default the current one, if this process has begun to use any.

    Asking must not begin that, since the process may yet fork.
    """
    torch = sys.modules["torch"]
    for kind in (torch.cuda, torch.get_device_module()):
        if hasattr(kind, "get_device_name") and kind.is_initialized():
            return str(kind.get_device_name(device))
    return None


def _name_the_model(original: Any, *arguments: Any) -> dict[str, Any]:
    """Write the model into a kernel's text, for the compile workers, which look for its results and have no GPU."""
    return {**original(*arguments), _GPU_MODEL: gpu_model()}


def _create_for_the_model(original: Any, inductor_meta: dict[str, Any], filename: str, configs_hash: str) -> Any:
    results = original(inductor_meta, filename, configs_hash)
    if results is not None and results.local_cache is not None:
        setattr(results.local_cache[0], _GPU_MODEL, inductor_meta.get(_GPU_MODEL))
    return results


def _load_best_config(original: Any, self: Any, key: str) -> Any:
    if pack := _cache.get(_best_config_key(self, key)):
        return pack.binary
    # The program may have loaded results into torch's folder. Nobody knows their hardware, so they are not shared.
    return original(self, _in_own_folder(key))


def _save_best_config(_original: Any, self: Any, key: str, data: bytes) -> None:
    _cache.put(_best_config_key(self, key), data, seconds=0)


def _best_config_key(results: Any, path: str) -> KernelKey:
    """The file's name is a hash of torch and of the kernel's text."""
    model = getattr(results, _GPU_MODEL, None) or gpu_model() or describe_cpu()
    return _cache.key("torch_autotune", {"torch": os.path.basename(path), "model": model})


def _in_own_folder(path: str) -> str:
    """Return this process's path for a file of Inductor's. One that came with a graph is in its builder's folder."""
    from torch._inductor.runtime.runtime_utils import cache_dir  # noqa: PLC0415 (torch is still importing when we are)

    return os.path.join(cache_dir(), *path.split(os.sep)[-2:])


def _unpack(bundler: Any, original: Any, bundle: Any) -> Any:
    """Unpack a graph's kernels, so that the bytes which run are those of its entry."""
    # By this one more file the Triton adapter knows the kernels that need no compile.
    mark = bundler.TritonKernelArtifact(_UNPACKED_MARK, b"")
    kernels = [dataclasses.replace(each, artifacts=[*each.artifacts, mark]) for each in bundle.kernel_artifacts]
    for kernel in kernels:
        _write_over_older_files(bundler, kernel)
    # A tuner that is left out here is compiled from its source, through the Triton adapter.
    tuners = [each for each in bundle.static_autotuners if _has_taken_its_binaries(each.kernel, kernels)]
    for tuner in tuners:
        if tuner.kernel.filename is not None:
            tuner.kernel.filename = _in_own_folder(tuner.kernel.filename)
    return original(dataclasses.replace(bundle, kernel_artifacts=kernels, static_autotuners=tuners))


def _write_over_older_files(bundler: Any, kernel: Any) -> None:
    """torch leaves a kernel's folder alone if there is one, whatever is in it."""
    from torch._inductor.codecache import write_atomic  # noqa: PLC0415 (as above)

    folder = os.path.join(bundler.triton_cache_dir(kernel.device), kernel.kernel_hash)
    if not os.path.isdir(folder):
        return
    for file in kernel.artifacts:
        data = file.payload
        if file.filename.endswith(".json"):
            data = data.replace(vars(bundler.TritonBundler)["_REPLACE_BYTES"], os.fsencode(folder))
        write_atomic(os.path.join(folder, file.filename), data)


def _has_taken_its_binaries(tuner: Any, kernels: list[Any]) -> bool:
    """Give each configuration its binary from the entry, and say whether the entry had them all."""
    from torch._inductor.runtime.runtime_utils import triton_hash_to_path_key  # noqa: PLC0415 (as above)
    from torch._inductor.utils import GPU_KERNEL_BIN_EXTS  # noqa: PLC0415

    suffixes = (".hsaco", *GPU_KERNEL_BIN_EXTS.values())
    binaries = {
        kernel.kernel_hash: file.payload
        for kernel in kernels
        for file in kernel.artifacts
        if file.filename.endswith(suffixes)
    }
    launched = [result.kernel for result in tuner.compile_results]
    for kernel in launched:
        kernel.cubin_raw = kernel.cubin_raw or binaries.get(triton_hash_to_path_key(kernel.hash))
    return all(kernel.cubin_raw for kernel in launched)


def _use_own_binary(original: Any, self: Any) -> None:
    """The launcher wants a path. It gets a file that only this process writes, and not one in Triton's folder."""
    binary = self.kernel.cubin_raw
    if binary is None:  # it is on the device already
        original(self)
        return
    name = f"{sha256(binary).hexdigest()}.bin"
    self.kernel.cubin_path = _cache.write({name: binary}, "static launcher")[name]


def _make_launcher(original: Any, self: Any) -> Any:
    if self.kernel.cubin_raw is not None:
        self.reload_cubin_path()
    return original(self)
