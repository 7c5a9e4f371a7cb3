"""The runtimes that kcache goes under. Every Python of a job reads this at its start, so it imports nothing.

A row's adapter is the file or the folder of its name. A folder has one file for each feature, and each such file has a
`HOOK`. The file is imported when the program has imported the first of that feature's modules.
"""


class Row:
    """One runtime. `features` gives the modules that each feature patches.

    A version below `oldest` keeps its own cache. Above `tested_up_to`, each feature runs if its patches fit. An adapter
    that `sets_variables` has a function `variables(folder)`, which `kcache exec` calls for programs that lack kcache.
    """

    def __init__(
        self,
        features: dict[str, list[str]],
        oldest: str | None = None,
        tested_up_to: str | None = None,
        sets_variables: bool = False,
    ) -> None:
        self.features = features
        self.oldest = oldest
        self.tested_up_to = tested_up_to
        self.sets_variables = sets_variables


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

RUNTIMES = {
    "cupy": Row({"kernels": ["cupy.cuda.compiler"]}, oldest="14.1", tested_up_to="14.3"),
    "deepgemm": Row({"compiles": ["deep_gemm", "vllm.third_party.deep_gemm"]}, sets_variables=True),
    "flashinfer": Row({"compiles": ["flashinfer.jit.cpp_ext"]}, sets_variables=True),
    "jax": Row({"programs": ["jax._src.compiler"]}, oldest="0.6", tested_up_to="0.12"),
    "numba": Row({"functions": ["numba"]}, oldest="0.61", tested_up_to="0.68"),
    "torch": Row(_TORCH, oldest="2.11", tested_up_to="2.16"),
    "triton": Row(_TRITON, oldest="3.2", tested_up_to="3.9"),
}
