"""The Triton binaries that come with a graph. These patches are a part of the feature in `graphs.py`."""

import copy
import dataclasses
import os
from hashlib import sha256
from typing import Any

from kernel_cache import RuntimeCache

from . import bundled
from .state import in_own_folder, inductor

# The Triton adapter looks for a file of this name. Importing the name from there would import Triton.
_UNPACKED_MARK = "kcache-unpacked"

_cache = RuntimeCache("torch")


def unpack(original: Any, bundle: Any) -> Any:
    """Unpack a graph's kernels, so that the bytes which run are those of its entry."""
    if bundled.will_be_saved_again():
        bundle = copy.deepcopy(bundle)  # a tuner that has been loaded can no longer be pickled
    # By this one more file the Triton adapter knows the kernels that need no compile.
    mark = inductor("triton_bundler").TritonKernelArtifact(_UNPACKED_MARK, b"")
    kernels = [dataclasses.replace(each, artifacts=[*each.artifacts, mark]) for each in bundle.kernel_artifacts]
    for kernel in kernels:
        _write_over_older_files(kernel)
    # A tuner that is left out here is compiled from its source, through the Triton adapter.
    tuners = [each for each in bundle.static_autotuners if _has_taken_its_binaries(each.kernel, kernels)]
    for tuner in tuners:
        if tuner.kernel.filename is not None:
            tuner.kernel.filename = in_own_folder(tuner.kernel.filename)
    return original(bundle=dataclasses.replace(bundle, kernel_artifacts=kernels, static_autotuners=tuners))


def _write_over_older_files(kernel: Any) -> None:
    """torch leaves a kernel's folder alone if there is one, whatever is in it."""
    bundler = inductor("triton_bundler")
    folder = os.path.join(bundler.triton_cache_dir(kernel.device), kernel.kernel_hash)
    if not os.path.isdir(folder):
        return
    for file in kernel.artifacts:
        data = file.payload
        if file.filename.endswith(".json"):
            data = data.replace(vars(bundler.TritonBundler)["_REPLACE_BYTES"], os.fsencode(folder))
        inductor("codecache").write_atomic(os.path.join(folder, file.filename), data)


def _has_taken_its_binaries(tuner: Any, kernels: list[Any]) -> bool:
    """Give each configuration its binary from the entry, and say whether the entry had them all."""
    folder_of = inductor("runtime.runtime_utils").triton_hash_to_path_key
    suffixes = (".hsaco", *inductor("utils").GPU_KERNEL_BIN_EXTS.values())
    binaries = {
        kernel.kernel_hash: file.payload
        for kernel in kernels
        for file in kernel.artifacts
        if file.filename.endswith(suffixes)
    }
    launched = [result.kernel for result in tuner.compile_results]
    for kernel in launched:
        kernel.cubin_raw = kernel.cubin_raw or binaries.get(folder_of(kernel.hash))
    return all(kernel.cubin_raw for kernel in launched)


def use_own_binary(original: Any, self: Any) -> None:
    """The launcher wants a path. It gets a file that only this process writes, and not one in Triton's folder."""
    binary = self.kernel.cubin_raw
    if binary is None:  # it is on the device already
        original()
        return
    name = f"{sha256(binary).hexdigest()}.bin"
    self.kernel.cubin_path = _cache.write({name: binary}, "static launcher")[name]


def make_launcher(original: Any, self: Any) -> Any:
    if self.kernel.cubin_raw is not None:
        self.reload_cubin_path()
    return original()
