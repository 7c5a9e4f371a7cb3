"""torch.compile: its FX and AOTAutograd graphs, and its autotune results. `torch_cpp.py` has its C++.

torch keeps several graphs under one key, each with guards that say which shapes it fits. They are numbered here. torch
reads them in order until one fits, and a new graph takes the first free number.
"""

import dataclasses
import itertools
import os
import pickle
import sys
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from kernel_cache import KernelCacheError, KernelKey, KernelPack, RuntimeCache
from kernel_cache.integrations.torch_cpp import HOOK, hook_libraries

Candidate = tuple[Any, bytes, bool]  # a graph, its pickle, and whether it is local

# Only such a graph depends on the processor, so a fleet of GPUs shares the others whatever its CPUs are.
_CPU_CODE = (b"cpp_fused", b"cpp_pybinding", b"CppWrapperCodeCache", b"ops.mkl")
_MOST_VARIANTS = 64
# The Triton adapter looks for a file of this name. Importing the name from there would import Triton.
_UNPACKED_MARK = "kcache-unpacked"

_cache = RuntimeCache("torch")
# The variant that each thread last looked at. If torch goes on to compile, that one was missing or of no use.
_last_looked: dict[tuple[int, str], KernelKey] = {}
# The keys that the program itself has put in torch's folder, with `load_cache_artifacts`.
_loaded_by_program: set[str] = set()


def hook_code_caches(codecache: Any) -> None:
    HOOK.replace(codecache.GuardedCache, "iterate_over_candidates", "cls local remote_cache key", _candidates)
    HOOK.replace(codecache.FxGraphCache, "_write_to_local_cache", "key content", partial(_save, "graph"))
    HOOK.replace(codecache, "torch_key", "", partial(_hash_of_torch, {}))
    hook_libraries(codecache)


def hook_autograd_cache(module: Any) -> None:
    HOOK.replace(module.AOTAutogradCache, "_write_to_local_cache", "key content", partial(_save, "autograd"))


def hook_autotune_results(module: Any) -> None:
    HOOK.replace(module.LocalAutotuneCache, "_backend_get", "self key", _load_best_config)
    HOOK.replace(module.LocalAutotuneCache, "_backend_put", "self key data", _save_best_config)


def hook_triton_bundler(module: Any) -> None:
    mark = module.TritonKernelArtifact(_UNPACKED_MARK, b"")
    HOOK.replace(module.TritonBundler, "read_and_emit", "bundle", partial(_unpack_with_mark, mark))


def hook_compiles(compile_fx: Any) -> None:
    HOOK.replace(compile_fx, "fx_codegen_and_compile", None, _count_what_is_not_cached)


def _count_what_is_not_cached(original: Any, *arguments: Any, **options: Any) -> Any:
    compiler = HOOK.caller(lambda frame: frame.f_code.co_name == "_compile_fx_inner")
    lookup = (compiler and compiler.f_locals["cache_info"]) or {}
    if lookup.get("cache_state") != "miss":
        _cache.uncacheable("a torch graph", str(lookup.get("cache_bypass_reason", "torch's graph cache is off")))
    return original(*arguments, **options)


def _unpack_with_mark(mark: Any, original: Any, bundle: Any) -> Any:
    """Unpack a graph's Triton kernels, each with one more file, by which the Triton adapter knows them."""
    kernels = [dataclasses.replace(each, artifacts=[*each.artifacts, mark]) for each in bundle.kernel_artifacts]
    return original(dataclasses.replace(bundle, kernel_artifacts=kernels))


def _candidates(original: Any, cls: Any, local: bool, remote_cache: Any, key: str) -> Iterator[Candidate]:
    kind = {"FxGraphCache": "graph", "AOTAutogradCache": "autograd"}[cls.__name__]
    # torch's folder may hold a graph for another processor, so only what the program has put there is read.
    is_loading = HOOK.caller(
        lambda frame: frame.f_code.co_filename.endswith("/standalone_compile.py") and "load" in frame.f_code.co_name
    )
    of_torch = original(cls, local and (key in _loaded_by_program or is_loading is not None), remote_cache, key)
    return itertools.chain(of_torch, _our_candidates(original, cls, kind, key) if local else ())


def _our_candidates(original: Any, cls: Any, kind: str, key: str) -> Iterator[Candidate]:
    try:
        for number in range(_MOST_VARIANTS):
            _last_looked[threading.get_ident(), key] = variant = _variant(kind, key, number)
            if (pack := _get(kind, variant)) is None:
                return
            if "isa" not in pack.metadata or pack.metadata["isa"] == _instruction_set():
                yield pickle.loads(pack.binary), pack.binary, True
    except KernelCacheError:
        raise
    except Exception as error:  # a generator runs after the hook's own guard has returned
        HOOK.step_aside(error)
        yield from original(cls, True, None, key)


def _get(kind: str, variant: KernelKey) -> KernelPack | None:
    # An autograd entry only names graphs, and is saved much later, after its backward pass has been compiled.
    compiler = HOOK.caller(lambda frame: frame.f_code.co_name == "_compile_fx_inner") if kind == "graph" else None
    distributed = sys.modules["torch"].distributed
    # A compile may hold a collective, and a rank that waited here would never join it.
    may_wait = not (distributed.is_available() and distributed.is_initialized())
    pack = _cache.get(variant, building_in=compiler if may_wait else None)
    if pack is None and compiler is not None and not may_wait:
        _cache.build_alone(variant)
    return pack


def _save(kind: str, original: Callable[[str, bytes], None], key: str, content: bytes) -> None:
    if HOOK.caller(lambda frame: frame.f_code.co_name == "populate_cache"):
        _loaded_by_program.add(key)  # nobody knows which processor it is for, so it is not shared
        return original(key, content)
    # A backward pass may be compiled by another thread than the one that looked.
    lookers = [looker for looker in list(_last_looked) if looker[1] == key]
    looker = min(lookers, key=lambda each: each[0] != threading.get_ident(), default=None)
    variant = _last_looked.pop(looker) if looker else _variant(kind, key, 0)
    metadata = {"isa": _instruction_set()} if any(mark in content for mark in _CPU_CODE) else {}
    _cache.put(variant, KernelPack.create(variant.label, content, ".bin", metadata), target=_target())
    return None


def _target() -> str:
    """The GPU that this process has begun to use, if any. Asking must not begin that."""
    torch = sys.modules["torch"]
    if not torch.cuda.is_initialized():
        return "cpu"
    gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
    return str(gpu.gcnArchName).partition(":")[0] if torch.version.hip else f"sm_{gpu.major}{gpu.minor}"


def _variant(kind: str, key: str, number: int) -> KernelKey:
    return _cache.key(f"torch_{kind}", {"the graph, its inputs or torch's settings": key, "variant": number})


def _instruction_set() -> str:
    """torch's key leaves this out, though its loops are written for one width of vector."""
    from torch._inductor.cpu_vec_isa import pick_vec_isa  # noqa: PLC0415 (torch is still importing when we are)

    return f"{os.uname().machine} {pick_vec_isa()}"


def _hash_of_torch(known: dict[str, str], original: Callable[[], bytes]) -> bytes:
    if not known:
        folder = os.path.dirname(str(sys.modules["torch"].__file__))
        known["hash"] = _cache.remembered("torch_key", folder, lambda: original().hex())
    return bytes.fromhex(known["hash"])


def _load_best_config(original: Any, self: Any, key: str) -> bytes | None:
    if pack := _cache.get(_best_config_key(key)):
        return pack.binary
    if data := original(self, key):
        _cache.put(_best_config_key(key), data)
    return bytes(data) if data else None


def _save_best_config(original: Any, self: Any, key: str, data: bytes) -> None:
    original(self, key, data)
    _cache.put(_best_config_key(key), data, seconds=0)


def _best_config_key(path: str) -> KernelKey:
    """The file's name is a hash of torch and of the kernel's text, which has the GPU's properties."""
    return _cache.key("torch_autotune", {"torch": os.path.basename(path)})
