"""torch.compile's FX and AOTAutograd graphs. `torch_cpp.py` has its C++, and `torch_triton.py` its GPU kernels.

Only a key that `torch_keys.py` has completed is looked up or stored. Under any other, torch goes on as it does on a
machine with empty caches.

torch keeps several graphs under one key, each with guards that say which shapes it fits. They are numbered here. torch
reads them in order until one fits, and a new graph takes the first free number.
"""

import itertools
import os
import pickle
import re
import sys
import threading
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from kernel_cache import KernelCacheError, KernelKey, KernelPack, RuntimeCache, UncacheableError
from kernel_cache.errors import printable
from kernel_cache.integrations.torch_cpp import HOOK, hook_libraries
from kernel_cache.integrations.torch_keys import autograd_digest, graph_digest
from kernel_cache.integrations.torch_start import hook_own_hashes
from kernel_cache.log import logger

Candidate = tuple[Any, bytes, bool]  # a graph, its pickle, and whether it is local
Keyed = tuple[str, list[str]]  # torch's key, and the lines that describe it

# Only such a graph depends on the processor, so a fleet of GPUs shares the others whatever its CPUs are.
_CPU_CODE = (b"cpp_fused", b"cpp_pybinding", b"CppWrapperCodeCache", b"ops.mkl")
_MOST_VARIANTS = 64
# In a completed key, this stands between torch's part and ours.
_COMPLETED = "_kcache_"


class _Compile(threading.local):
    """What one hook has learnt of this thread's compile, for another that runs later in it."""

    inner_compile: Any = None  # the function that the program has given `compile_fx`, if any
    why_not_shared = "its key is the program's own"  # for the last FX graph whose key was not completed
    names_own_files = False  # the graph that is being saved


_cache = RuntimeCache("torch")
_compile = _Compile()
# The variant that each thread last looked at. If torch goes on to compile, that one was missing or of no use.
_last_looked: dict[tuple[int, str], KernelKey] = {}
# The keys that the program itself has put in torch's folder, with `load_cache_artifacts`.
_loaded_by_program: set[str] = set()


def hook_code_caches(codecache: Any) -> None:
    HOOK.replace(codecache, "compiled_fx_graph_hash", "gm example_inputs fx_kwargs inputs_to_check", _graph_key)
    HOOK.replace(codecache.FxGraphCachePickler, "__init__", None, _hash_meshes_alike)
    HOOK.replace(codecache.GuardedCache, "iterate_over_candidates", "cls local remote_cache key", _candidates)
    HOOK.replace(codecache.FxGraphCache, "_write_to_local_cache", "key content", partial(_save, "graph"))
    HOOK.replace(codecache.InductorCacheArtifact, "populate_cache", "self", _note_loaded)
    hook_own_hashes(codecache)
    hook_libraries(codecache)


def hook_autograd_cache(module: Any) -> None:
    HOOK.replace(module, "autograd_cache_key", None, _autograd_key)
    HOOK.replace(module.AOTAutogradCache, "_write_to_local_cache", "key content", partial(_save, "autograd"))
    HOOK.replace(module.AOTAutogradCacheArtifact, "populate_cache", "self", _note_loaded)


def hook_compiled_graphs(module: Any) -> None:
    HOOK.replace(module.CompiledFxGraph, "prepare_for_serialization", "self", _prepare_for_other_nodes)
    HOOK.replace(module.CompiledFxGraph, "write_to_disk", "self", _write_code)


def hook_compiles(compile_fx: Any) -> None:
    HOOK.replace(compile_fx, "compile_fx", None, _note_inner_compile)
    HOOK.replace(compile_fx, "fx_codegen_and_compile", None, _count_what_is_not_cached)


def _graph_key(original: Any, gm: Any, example_inputs: Any, *more: Any, **options: Any) -> Keyed:
    key, lines = original(gm, example_inputs, *more, **options)
    if key in _loaded_by_program:
        return key, lines
    try:
        return key + _COMPLETED + graph_digest(gm, example_inputs), lines
    except UncacheableError as reason:
        _compile.why_not_shared = str(reason)
        return key, lines


def _autograd_key(original: Any, mod: Any, example_inputs: Any, config: Any, *more: Any, **options: Any) -> Keyed:
    key, lines = original(mod, example_inputs, config, *more, **options)
    if key in _loaded_by_program:
        return key, lines
    try:
        digest = autograd_digest(mod, example_inputs, config.decompositions, _compile.inner_compile)
    except UncacheableError as reason:
        logger().info("kcache: a torch graph is traced on each node, because %s", printable(str(reason)))
        return key, lines
    return key + _COMPLETED + digest, lines


def _hash_meshes_alike(original: Any, pickler: Any, *arguments: Any, **options: Any) -> None:
    """A DTensor's mesh remembers its `hash()`, which differs in each process, so its FX graph would never hit."""
    original(pickler, *arguments, **options)
    meshes = sys.modules.get("torch.distributed.device_mesh")
    if meshes is not None and type(pickler).__name__ == "FxGraphCachePickler":
        pickler.dispatch_table[meshes.DeviceMesh] = lambda mesh: (type(mesh), (), mesh.__getstate__() | {"_hash": 0})


def _is_shared(key: str) -> bool:
    """Nobody knows which processor a graph is for that the program has loaded."""
    return _COMPLETED in key and key not in _loaded_by_program


def _note_inner_compile(original: Any, *arguments: Any, **options: Any) -> Any:
    outer = _compile.inner_compile
    _compile.inner_compile = [outer, arguments[2:3], options.get("inner_compile")]
    try:
        return original(*arguments, **options)
    finally:
        _compile.inner_compile = outer


def _note_loaded(original: Any, self: Any) -> None:
    _loaded_by_program.add(self.key)
    original(self)


def _count_what_is_not_cached(original: Any, *arguments: Any, **options: Any) -> Any:
    compiler = HOOK.caller(lambda frame: frame.f_code.co_name == "_compile_fx_inner")
    lookup = (compiler and compiler.f_locals["cache_info"]) or {}
    if lookup.get("cache_state") != "miss":
        _cache.uncacheable("a torch graph", str(lookup.get("cache_bypass_reason", "torch's graph cache is off")))
    elif lookup["key"] in _loaded_by_program:
        _cache.uncacheable("a torch graph", "the program has loaded its own entries for it, and none fits")
    elif not _is_shared(lookup["key"]):
        _cache.uncacheable("a torch graph", _compile.why_not_shared)
    return original(*arguments, **options)


def _prepare_for_other_nodes(original: Any, self: Any) -> None:
    """torch calls this on the copy of a graph that it is about to save."""
    from torch._inductor.runtime.runtime_utils import cache_dir  # noqa: PLC0415 (torch is still importing when we are)

    original(self)
    # This script for a bug report has the values of many variables, such as DYNAMODB_PASSWORD.
    self.runnable_graph_str = ""
    # Code may name a binary in Inductor's folder or in Triton's, which is not in the entry.
    code = re.sub(r"(?m)^\s*(#|//) .*", "", self.source_code)
    folders = [cache_dir(), os.environ.get("TRITON_CACHE_DIR")]
    if any(os.path.join(folder, "") in code for folder in folders if folder):
        _compile.names_own_files = True


def _write_code(original: Any, self: Any) -> str:
    """torch would run whatever file has the name of the graph's code."""
    from torch._inductor.codecache import write_atomic  # noqa: PLC0415 (as above)

    path: str = original(self)
    if Path(path).read_bytes() != self.source_code.encode():
        write_atomic(path, self.source_code.encode())
    return path


def _candidates(original: Any, cls: Any, local: bool, remote_cache: Any, key: str) -> Iterator[Candidate]:
    kind = {"FxGraphCache": "graph", "AOTAutogradCache": "autograd"}[cls.__name__]
    # torch's folder may hold a graph for another processor, so only what the program has put there is read.
    is_loading = HOOK.caller(
        lambda frame: frame.f_code.co_filename.endswith("/standalone_compile.py") and "load" in frame.f_code.co_name
    )
    reads_folder = local and (key in _loaded_by_program or is_loading is not None)
    of_torch: Iterator[Candidate] = iter(original(cls, reads_folder, remote_cache, key))
    if not local or not _is_shared(key):
        return of_torch
    return itertools.chain(of_torch, _our_candidates(original, cls, kind, key))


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
    names_own_files = _compile.names_own_files
    _compile.names_own_files = False
    if not _is_shared(key):
        original(key, content)
        return
    variant = _variant_to_save(kind, key)
    if names_own_files:
        _cache.skip(variant)
        logger().warning("kcache: a torch graph: is not cached, because its code names files in this node's folders")
        return
    metadata = {"isa": _instruction_set()} if any(mark in content for mark in _CPU_CODE) else {}
    _cache.put(variant, KernelPack.create(variant.label, content, ".bin", metadata), target=_target())


def _variant_to_save(kind: str, key: str) -> KernelKey:
    lookers = [looker for looker in list(_last_looked) if looker[1] == key]
    if (threading.get_ident(), key) in lookers:
        return _last_looked.pop((threading.get_ident(), key))
    if lookers:  # a backward pass may be compiled by another thread than the one that looked
        return _last_looked.pop(lookers[0])
    return _variant(kind, key, 0)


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
