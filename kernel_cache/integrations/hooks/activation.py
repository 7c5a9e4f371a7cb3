"""Switching the adapters on. No runtime is imported: each is hooked just after the program has imported it.

`kcache.pth` comes here at the start of every Python of a job, so this imports only what Python has loaded by then.
"""

import os
import sys

from kernel_cache.runtime_names import (
    IMPLIED_VARIABLE,
    NAMED_VARIABLE,
    PRESENCE_VARIABLE,
    chosen_runtimes,
    named_runtimes,
    split_names,
    why_unknown,
)

TYPE_CHECKING = False  # `typing` is slow to import, and type checkers go by the name
if TYPE_CHECKING:
    from collections.abc import Iterable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

# A runtime's module, its runtime, and the file in `integrations` with the function that hooks it.
HOOKED_MODULES = {
    "cupy.cuda.compiler": ("cupy", "cupy", "hook_disk_cache"),
    "deep_gemm": ("deepgemm", "jit_compilers", "hook_deepgemm"),
    "vllm.third_party.deep_gemm": ("deepgemm", "jit_compilers", "hook_deepgemm"),
    "flashinfer.jit.cpp_ext": ("flashinfer", "jit_compilers", "hook_flashinfer"),
    "jax._src.compiler": ("jax", "jax", "hook_compiler"),
    "numba": ("numba", "numba", "hook_cache_files"),
    "torch._inductor.codecache": ("torch", "torch_compile", "hook_code_caches"),
    "torch._inductor.compile_fx": ("torch", "torch_compile", "hook_compiles"),
    "torch._functorch._aot_autograd.autograd_cache": ("torch", "torch_compile", "hook_autograd_cache"),
    "torch._inductor.output_code": ("torch", "torch_compile", "hook_compiled_graphs"),
    "torch._inductor.runtime.triton_compat": ("torch", "torch_start", "hook_triton_imports"),
    "torch._inductor.runtime.autotune_cache": ("torch", "torch_triton", "hook_autotune_results"),
    "torch._inductor.codegen.triton": ("torch", "torch_triton", "hook_kernel_texts"),
    "torch._inductor.triton_bundler": ("torch", "torch_triton", "hook_bundler"),
    "torch._inductor.runtime.triton_heuristics": ("torch", "torch_triton", "hook_static_launcher"),
    "torch._inductor.cpu_vec_isa": ("torch", "torch_cpp", "hook_probes"),
    "torch.utils.cpp_extension": ("torch", "torch_extensions", "hook_builds"),
    "triton.runtime.cache": ("triton", "triton_start", "hook_start"),
    "triton.compiler.compiler": ("triton", "triton_start", "hook_start"),
}

_PACKAGES = {module.partition(".")[0] for module in HOOKED_MODULES}

_awaited: set[str] = set()
_hooked: set[str] = set()


def activate(runtimes: "str | Iterable[str] | None" = None) -> None:
    """Put the runtimes' compiles in kcache, in this process and in those that it starts from now on.

    `runtimes` is `all`, or names such as `torch`; `no_compile` then binds them. Without it, all are hooked.
    """
    if runtimes is None:
        os.environ[IMPLIED_VARIABLE] = "1"
    else:
        names = split_names(runtimes if isinstance(runtimes, str) else " ".join(map(str, runtimes)))
        if mistake := why_unknown(names):
            from kernel_cache.errors import ArgumentError  # noqa: PLC0415 (see the top of this file)

            raise ArgumentError(mistake)
        os.environ[NAMED_VARIABLE] = ",".join(sorted(names | named_runtimes())) or "none"
    hook_chosen()
    _fetch_ahead()


def hook_chosen() -> None:
    """Hook the runtimes that the environment chooses: now if they are imported, and else when they are."""
    chosen = chosen_runtimes()
    if mistake := why_unknown(chosen):
        sys.stderr.write(f"kcache: {NAMED_VARIABLE}: {mistake}\n")
    if presence := os.environ.get(PRESENCE_VARIABLE):
        try:  # noqa: SIM105 (`contextlib` is slow to import)
            os.close(os.open(presence, os.O_WRONLY | os.O_CREAT))
        except OSError:
            pass  # the job has outlived `kcache exec`
    # A build changes its folder, and so may the program.
    for name in ("KCACHE_DIR", "KCACHE_LAYERS"):
        if paths := os.environ.get(name):
            parts = paths.split(os.pathsep) if name == "KCACHE_LAYERS" else [paths]
            os.environ[name] = os.pathsep.join(os.path.abspath(os.path.expanduser(part)) for part in parts if part)
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())
    _awaited.update(module for module, (runtime, _, _) in HOOKED_MODULES.items() if runtime in chosen)
    for module in HOOKED_MODULES:
        if module in _awaited and module not in _hooked and module in sys.modules:
            _hook(sys.modules[module], module)


def _fetch_ahead() -> None:
    """Open the cache of a named job now, so that its kernels arrive while the program imports and loads."""
    if os.environ.get("KCACHE_JOB"):
        from kernel_cache.errors import KernelCacheError  # noqa: PLC0415 (see the top of this file)
        from kernel_cache.integrations.hooks.runtime_cache import default_cache  # noqa: PLC0415

        try:  # noqa: SIM105 (`contextlib` is slow to import too)
            default_cache()
        except KernelCacheError:
            pass  # a wrong setting is raised where the cache is first used


def _hook(module: "ModuleType", name: str) -> None:
    _hooked.add(name)
    runtime, file, function = HOOKED_MODULES[name]
    try:
        adapter = __import__(f"kernel_cache.integrations.{file}", fromlist=[function])
    except ImportError as error:
        sys.stderr.write(f"kcache: {runtime} keeps its own cache, because kcache is not whole: {error}\n")
    else:
        adapter.HOOK.install(getattr(adapter, function), module)


class _Finder:
    """Has the other finders find an awaited module, and wraps the loader that they give."""

    def find_spec(self, name: str, path: "Sequence[str] | None" = None, target: "Any" = None) -> "ModuleSpec | None":
        if name in _PACKAGES and any(module.startswith(name) for module in _awaited):
            _fetch_ahead()
        if name not in _awaited:
            return None
        # Only the later ones, since an earlier one may be asking us in the same way.
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if spec := hasattr(finder, "find_spec") and finder.find_spec(name, path, target):
                if hasattr(spec.loader, "exec_module"):
                    spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
                return spec
        return None


class _Loader:
    """Runs a module with its own loader, and then hooks it."""

    def __init__(self, loader: "Any") -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def exec_module(self, module: "Any") -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _hook(module, module.__spec__.name)
