"""The runtimes that kcache goes under. Every Python of a job reads this at its start, so it imports nothing.

A row's adapter is the file or the folder of its name. A folder has one file for each feature, and each such file has a
`HOOK`. The file is imported when the program has imported the first of that feature's modules.
"""


class Row:
    """One runtime, which a program imports as `package`. `features` gives the modules that each feature patches.

    A version below `oldest` keeps its own cache. Above `tested_up_to`, each feature runs if its patches fit. An adapter
    that `sets_variables` has a function `variables()`, which `kcache exec` calls for programs that lack kcache.

    A runtime with no features has no adapter, and is only watched: it compiles in the functions of `builds_in`.

    Under the gate, `cache_variables` move a runtime's own cache to an empty `{folder}`; `{present}` is the user's
    value. A file there that fits one of the `outputs` shows a compile, even of native code or of another version.
    If it `has_common_variable`, whose name other programs may use, only a process that imports it gets that.
    """

    def __init__(
        self,
        package: str | None,
        features: dict[str, list[str]] | None = None,
        *,
        oldest: str | None = None,
        tested_up_to: str | None = None,
        sets_variables: bool = False,
        builds_in: tuple[str, ...] = (),
        cache_variables: dict[str, str] | None = None,
        has_common_variable: bool = False,
        outputs: tuple[str, ...] = (),
    ) -> None:
        self.package = package
        self.features = features or {}
        self.oldest = oldest
        self.tested_up_to = tested_up_to
        self.sets_variables = sets_variables
        self.builds_in = builds_in
        self.cache_variables = cache_variables or {}
        self.has_common_variable = has_common_variable
        self.outputs = outputs

    @property
    def modules(self) -> list[str]:
        """The modules that kcache patches or watches."""
        patched = [module for of_feature in self.features.values() for module in of_feature]
        return patched + [function.partition(":")[0] for function in self.builds_in]

    @property
    def why_not_cached(self) -> str:
        """The reason for a compile that the runtime has made by itself."""
        return "it has run its compiler without kcache-cc" if self.features else "kcache has no adapter for it"


_CODECACHE = "torch._inductor.codecache"
_HEURISTICS = "torch._inductor.runtime.triton_heuristics"
_TORCH = {
    "graphs": [
        *(_CODECACHE, _HEURISTICS, "torch._inductor.compile_fx", "torch._inductor.output_code"),
        *("torch._inductor.standalone_compile", "torch._inductor.triton_bundler"),
        "torch._functorch._aot_autograd.autograd_cache",
    ],
    "cpp": [_CODECACHE, "torch._inductor.cpu_vec_isa"],
    "autotune": ["torch._inductor.runtime.autotune_cache", "torch._inductor.codegen.triton"],
    "extensions": ["torch.utils.cpp_extension"],
    "hashes": [_CODECACHE, "torch._inductor.runtime.triton_compat"],
}
_TRITON = {name: ["triton"] for name in ("kernels", "modules", "autotune", "hashes")} | {"inductor": [_HEURISTICS]}

_CACHED = {
    "cupy": Row("cupy", {"kernels": ["cupy.cuda.compiler"]}, oldest="14.1", tested_up_to="14.3"),
    "cute_dsl": Row(
        "cutlass",
        {"kernels": ["cutlass.base_dsl.compiler", "cutlass.base_dsl.cache_helpers"]},
        oldest="4.8",
        tested_up_to="4.9",
        cache_variables={"CUTE_DSL_CACHE_DIR": "{folder}"},
    ),
    "deepgemm": Row(
        "deep_gemm",
        {"compiles": ["deep_gemm", "vllm.third_party.deep_gemm", "vllm.utils.deep_gemm"]},
        sets_variables=True,
        # SGLang sets the first from the second.
        cache_variables={"DG_JIT_CACHE_DIR": "{folder}", "SGLANG_DG_CACHE_DIR": "{folder}"},
        outputs=("*.cubin",),
    ),
    "flashinfer": Row(
        "flashinfer",
        {"compiles": ["flashinfer.jit.cpp_ext"]},
        sets_variables=True,
        cache_variables={"FLASHINFER_WORKSPACE_BASE": "{folder}"},
        outputs=("*.o",),
    ),
    "helion": Row(
        "helion",
        {"autotune": [f"helion.autotuner.{name}" for name in ("base_search", "base_cache", "local_cache")]},
        oldest="1.4",
        tested_up_to="1.5",
        cache_variables={"HELION_CACHE_DIR": "{folder}"},
        outputs=("*.best_config",),
    ),
    "jax": Row("jax", {"programs": ["jax._src.compiler"]}, oldest="0.6", tested_up_to="0.12"),
    "numba": Row("numba", {"functions": ["numba"]}, oldest="0.61", tested_up_to="0.68"),
    "numba_cuda": Row(
        "numba_cuda",
        {"kernels": [f"numba.cuda.cudadrv.{name}" for name in ("nvvm", "nvrtc", "driver")]},
        oldest="0.30",
        tested_up_to="0.30",
        cache_variables={"NUMBA_CACHE_DIR": "{folder}"},
    ),
    "sglang": Row(
        "sglang",
        {"extensions": ["sglang.kernels.jit.utils.compile.ninja"]},
        oldest="1.0",
        tested_up_to="1.0",
        cache_variables={"SGLANG_JIT_CACHE_DIR": "{folder}/jit", "SGLANG_CUTE_AOT_CACHE_DIR": "{folder}/cute"},
        outputs=("*.so",),
    ),
    "tilelang": Row(
        "tilelang",
        {
            "kernels": [
                "tilelang",
                "tilelang.cache.kernel_cache",
                "tilelang.cache.cuda_binary_cache",
                "tilelang.jit.kernel",
            ]
        },
        oldest="0.1.12",
        tested_up_to="0.1.16",
        cache_variables={"TILELANG_CACHE_DIR": "{folder}"},
    ),
    "tinygrad": Row(
        "tinygrad",
        {"kernels": ["tinygrad.device"]},
        oldest="0.14",
        tested_up_to="0.14",
        cache_variables={"CACHEDB": "{folder}/cache.db"},
        has_common_variable=True,
    ),
    "torch": Row(
        "torch", _TORCH, oldest="2.11", tested_up_to="2.16", cache_variables={"TORCH_EXTENSIONS_DIR": "{folder}"}
    ),
    "triton": Row("triton", _TRITON, oldest="3.2", tested_up_to="3.9"),
    "tvm_ffi": Row(
        "tvm_ffi",
        {"extensions": ["tvm_ffi.cpp.extension"]},
        oldest="0.1.11",
        tested_up_to="0.1.16",
        cache_variables={"TVM_FFI_CACHE_DIR": "{folder}"},
        # It builds this in an import, with no hook on the way.
        outputs=("libtorch_c_dlpack_addon*.so",),
    ),
    # It asks torch for no graph while its own folder has the model.
    "vllm": Row(
        "vllm",
        {"models": ["vllm.model_executor.models.registry"]},
        oldest="0.32",
        tested_up_to="0.32",
        cache_variables={"VLLM_CACHE_ROOT": "{folder}"},
    ),
    "warp": Row(
        "warp",
        {"modules": ["warp._src.build", "warp._src.context"]},
        oldest="1.20",
        tested_up_to="1.20",
        cache_variables={"WARP_CACHE_PATH": "{folder}"},
    ),
}

_WATCHED = {
    "pocl": Row(None, cache_variables={"POCL_CACHE_DIR": "{folder}"}, outputs=("*.so",)),
    "pyopencl": Row("pyopencl", builds_in=("pyopencl:Program.build", "pyopencl:Program.compile")),
    "pytensor": Row(
        "pytensor",
        builds_in=("pytensor.link.c.cmodule:GCC_compiler.compile_str",),
        cache_variables={"PYTENSOR_FLAGS": '{present},base_compiledir="{folder}",compiledir="{folder}/c"'},
        outputs=("*.so",),
    ),
    # It compiles in native code, which is asked at every launch. This function runs once for a new kernel.
    "taichi": Row(
        "taichi",
        builds_in=("taichi.lang.kernel_impl:_get_tree_and_ctx",),
        cache_variables={"TI_OFFLINE_CACHE_FILE_PATH": "{folder}"},
        outputs=("*.tic",),
    ),
    # torch compiles some of its own operators, such as `special.zeta`, when they are first used on a GPU.
    "torch_jiterator": Row(None, cache_variables={"PYTORCH_KERNEL_CACHE_PATH": "{folder}"}, outputs=("*",)),
}

RUNTIMES = _CACHED | _WATCHED
