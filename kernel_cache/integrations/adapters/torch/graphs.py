"""torch.compile's FX and AOTAutograd graphs. `graph_kernels.py` has the GPU kernels that come with them.

Only a key that `keys.py` has completed is looked up or stored. Under any other, torch goes on as it does on a
machine with empty caches.
"""

import inspect
import itertools
import os
import pickle
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from kernel_cache import KernelCacheError, RuntimeCache, RuntimeHook, Scope, UncacheableError
from kernel_cache.errors import printable
from kernel_cache.log import logger

from . import bundled, graph_kernels, variants
from .details import Details, without_text
from .keys import autograd_additions, check_own_key, digest_of, graph_additions, nodes_of
from .state import inductor

Candidate = tuple[Any, bytes, bool]  # a graph, its pickle, and whether it is local
Keyed = tuple[str, list[str]]  # torch's key, and the lines that describe it

# In a completed key, this stands between torch's part and ours.
_COMPLETED = "_kcache_"
# These stand in a saved graph, in the place of its script for a bug report.
_NAMES_OWN_FILES = "kcache: its code names files in this node's folders"
_HAS_NO_SHARED_KEY = "kcache: it was compiled under no shared key"

_AUTOGRAD = "torch._functorch._aot_autograd.autograd_cache"
_CODECACHE = "torch._inductor.codecache"
_COMPILE_FX = "torch._inductor.compile_fx"
_STATIC_LAUNCHER = "torch._inductor.runtime.triton_heuristics:StaticTritonCompileResult"
HOOK = RuntimeHook(
    "torch", feature="graphs", builds_in=[f"{_COMPILE_FX}:compile_fx", f"{_COMPILE_FX}:compile_fx_inner"]
)


@dataclass
class _Compile:
    """One FX graph on its way through Inductor."""

    why_not_cached: str | None = "torch's graph cache is off"
    has_key: bool = False


_cache = RuntimeCache("torch")
_compiling: Scope[_Compile] = Scope()
# The functions that the program has given `compile_fx`, which calls itself.
_inner_compiles: Scope[list[Any]] = Scope()
# Whether the program has asked for a graph by a key that it noted earlier, as opposed to torch with a key just made.
_asked_by_program: Scope[bool] = Scope()
# The keys that the program itself has put in torch's folder, with `load_cache_artifacts`.
_loaded_by_program: set[str] = set()

HOOK.around(f"{_CODECACHE}:FxGraphHashDetails.__init__")(check_own_key)
HOOK.around("torch._inductor.triton_bundler:TritonBundler.read_and_emit")(graph_kernels.unpack)
HOOK.around(f"{_STATIC_LAUNCHER}.reload_cubin_path", knows="")(graph_kernels.use_own_binary)
HOOK.around(f"{_STATIC_LAUNCHER}.make_launcher")(graph_kernels.make_launcher)


@HOOK.around(f"{_COMPILE_FX}:compile_fx")
def _note_inner_compile(original: Any, inner_compile: Any) -> Any:
    with _inner_compiles.enter([*(_inner_compiles.get() or []), inner_compile]):
        return original()


@HOOK.around(f"{_COMPILE_FX}:_compile_fx_inner")
def _compile_graph(original: Any, gm: Any) -> Any:
    with _compiling.enter(_Compile()) as graph:
        if not bundled.is_on():
            return original()
        if bundled.has_nothing_to_compile(gm):
            graph.why_not_cached = None
            return original()
        with bundled.through_the_graph_cache():
            return original()


@HOOK.around(f"{_CODECACHE}:FxGraphCache.prepare_key")
def _note_why_not_cached(original: Any) -> Any:
    graph = _compiling.get() or _Compile()
    graph.why_not_cached = "its key is the program's own"  # unless `_graph_key` runs, and knows better
    keyed, lookup = original()
    graph.has_key = keyed is not None
    if keyed is None:
        graph.why_not_cached = str(lookup.get("cache_bypass_reason"))
    elif _is_shared(keyed[0]):
        graph.why_not_cached = None
    elif keyed[0] in _loaded_by_program:
        graph.why_not_cached = "the program has loaded its own entries for it, and none fits"
    return keyed, lookup


@HOOK.around(f"{_COMPILE_FX}:fx_codegen_and_compile")
def _count_what_is_not_cached(original: Any) -> Any:
    graph = _compiling.get() or _Compile()
    if graph.why_not_cached is None:
        return original()
    with _cache.uncacheable("a torch graph", graph.why_not_cached):
        return original() if graph.has_key else bundled.compile_with_kernels(original)


@HOOK.around(f"{_CODECACHE}:compiled_fx_graph_hash")
def _graph_key(original: Any, gm: Any, example_inputs: Any) -> Keyed:
    key, lines = original()
    if key in _loaded_by_program:
        return key, lines
    try:
        additions = graph_additions(gm, example_inputs)
    except UncacheableError as reason:
        (_compiling.get() or _Compile()).why_not_cached = str(reason)
        return key, lines
    return _completed(key, lines, gm, example_inputs, additions)


@HOOK.around(f"{_AUTOGRAD}:autograd_cache_key")
def _autograd_key(original: Any, example_inputs: Any, config: Any, mod: Any = None, gm: Any = None) -> Keyed:
    """torch 2.11 calls the graph `gm`, and later versions `mod`."""
    key, lines = original()
    if key in _loaded_by_program:
        return key, lines
    try:
        additions = autograd_additions(mod or gm, example_inputs, config, _inner_compiles.get())
    except UncacheableError as reason:
        logger().info("kcache: a torch graph is traced on each node, because %s", printable(str(reason)))
        return key, lines
    return _completed(key, lines, mod or gm, example_inputs, additions)


def _completed(key: str, lines: list[str], graph: Any, inputs: Any, additions: dict[str, Any]) -> Keyed:
    key += _COMPLETED + digest_of(additions)
    variants.describe(key, Details(lines, nodes_of(graph), inputs, additions))
    return key, list(map(without_text, lines))


@HOOK.around(f"{_CODECACHE}:FxGraphCachePickler.__init__")
def _hash_meshes_alike(original: Any, self: Any) -> None:
    """A DTensor's mesh remembers its `hash()`, which differs in each process, so its FX graph would never hit."""
    original()
    meshes = sys.modules.get("torch.distributed.device_mesh")
    if meshes is not None and type(self).__name__ == "FxGraphCachePickler":
        self.dispatch_table[meshes.DeviceMesh] = lambda mesh: (type(mesh), (), mesh.__getstate__() | {"_hash": 0})


def _is_shared(key: str) -> bool:
    """Nobody knows which processor a graph is for that the program has loaded."""
    return _COMPLETED in key and key not in _loaded_by_program


@HOOK.around(f"{_CODECACHE}:InductorCacheArtifact.populate_cache")
@HOOK.around(f"{_AUTOGRAD}:AOTAutogradCacheArtifact.populate_cache")
def _note_loaded(original: Any, self: Any) -> Any:
    _loaded_by_program.add(self.key)
    return original()


@HOOK.around("torch._inductor.standalone_compile:CacheCompiledArtifact._load_impl")
def _load_artifact(original: Any) -> Any:
    with _asked_by_program.enter(True):
        return original()


@HOOK.around(f"{_CODECACHE}:FxGraphCache.load_with_key")
def _load_for_torch(original: Any) -> Any:
    with _asked_by_program.enter(bool(_asked_by_program.get())):
        return original()


@HOOK.around(f"{_CODECACHE}:FxGraphCache._lookup_graph")
def _look_up(original: Any) -> Any:
    """vLLM's InductorAdaptor calls this itself, and asserts that the graph is in the folder beside its note."""
    with _asked_by_program.enter(_asked_by_program.get() is not False):
        return original()


@HOOK.around("torch._inductor.output_code:CompiledFxGraph.prepare_for_serialization")
def _prepare_for_other_nodes(original: Any, self: Any) -> None:
    """torch calls this on the copy of a graph that it is about to save."""
    original()
    # This script has the values of many variables, such as DYNAMODB_PASSWORD.
    self.runnable_graph_str = ""
    # Code may name a binary in Inductor's folder or in Triton's, which is not in the entry.
    code = re.sub(r"(?m)^\s*(#|//) .*", "", self.source_code)
    folders = [inductor("runtime.runtime_utils").cache_dir(), os.environ.get("TRITON_CACHE_DIR")]
    if any(os.path.join(folder, "") in code for folder in folders if folder):
        self.runnable_graph_str = _NAMES_OWN_FILES
    # An autograd entry that has such a graph inside it must not carry it to other nodes.
    if not _is_shared(getattr(self, "_fx_graph_cache_key", None) or ""):
        self.runnable_graph_str = _HAS_NO_SHARED_KEY


@HOOK.around("torch._inductor.output_code:CompiledFxGraph.write_to_disk")
def _write_code(original: Any, self: Any) -> str:
    """torch would run whatever file has the name of the graph's code."""
    path: str = original()
    if Path(path).read_bytes() != self.source_code.encode():
        inductor("codecache").write_atomic(path, self.source_code.encode())
    return path


@HOOK.around(f"{_CODECACHE}:GuardedCache.iterate_over_candidates", knows="remote_cache")
def _candidates(original: Any, cls: Any, local: bool, key: str) -> Iterator[Candidate]:
    kind = {"FxGraphCache": "graph", "AOTAutogradCache": "autograd"}[cls.__name__]
    # torch's folder may hold a graph for another processor, so only what the program has put there is read.
    is_programs_own = key in _loaded_by_program or bool(_asked_by_program.get())
    of_torch: Iterator[Candidate] = iter(original(local=local and is_programs_own))
    if not local or not _is_shared(key):
        return of_torch
    return itertools.chain(of_torch, _our_candidates(original, kind, key))


def _our_candidates(original: Any, kind: str, key: str) -> Iterator[Candidate]:
    try:
        # An autograd entry only names graphs, and is saved much later, after its backward pass has been compiled.
        building_in = _compiling if kind == "graph" and _compiling.get() is not None else None
        for content in variants.read(kind, key, building_in):
            if kind == "graph" and _may_note_keys():
                _write_in_torchs_folder(key, content)
            yield pickle.loads(content), content, True
    except KernelCacheError:
        raise
    except Exception as error:  # a generator runs after the hook's own guard has returned
        HOOK.step_aside(error)
        yield from original(remote_cache=None)


def _save(kind: str, original: Any, key: str, content: bytes) -> None:
    if not _is_shared(key) or (kind == "graph" and _may_note_keys()):
        original()
    if not _is_shared(key):
        return
    if _HAS_NO_SHARED_KEY.encode() in content:
        variants.skip(kind, key)
    elif _NAMES_OWN_FILES.encode() in content:
        variants.skip(kind, key)
        logger().warning("kcache: a torch graph: is not cached, because its code names files in this node's folders")
    else:
        variants.save(kind, key, content)


HOOK.around(f"{_CODECACHE}:FxGraphCache._write_to_local_cache", knows="")(partial(_save, "graph"))
HOOK.around(f"{_AUTOGRAD}:AOTAutogradCache._write_to_local_cache", knows="")(partial(_save, "autograd"))


def _may_note_keys() -> bool:
    """A program that compiles with a function of its own sees each key, and may ask torch's folder for it later."""
    given = _inner_compiles.get()
    return given is not None and given[0] is not inductor("compile_fx").compile_fx_inner


def _write_in_torchs_folder(key: str, content: bytes) -> None:
    inspect.unwrap(inductor("codecache").FxGraphCache._write_to_local_cache)(key, content)  # noqa: SLF001 (no public way)
