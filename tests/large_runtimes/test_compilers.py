"""TileLang, Warp and the other compilers give under kcache what they give with empty caches."""

import shutil

import pytest

from support.compiler_programs import CHOSEN, PROGRAMS, files_of
from support.differential import check_seed, seeds
from support.drivers import cuda_include_folder
from support.nodes import builds
from support.samples import write_all

GATE = {"options": ["--fail-on-miss"]}


def only_with(program):
    """Leave a test out where that program's runtime is not installed, since CI lets none skip."""
    return lambda test: test if program in CHOSEN else None


def main_of(folder, name, before="", after="", **choice):
    files = files_of(name, **choice)
    write_all(folder, files | {"main.py": f"{before}\n{files['main.py']}\n{after}"})
    return folder / "main.py"


@pytest.mark.parametrize("seed", seeds(1))
@pytest.mark.parametrize("name", CHOSEN)
def test_differential(tmp_path, name, seed):
    knobs = {"header": [2, 3, 4]} if "header()" in PROGRAMS[name] else {}
    knobs |= {"factor": [2, 3, 4], "size": [1, 2]}
    # Some of them print times and paths.
    quiet = "import os, sys\nsys.results = os.fdopen(os.dup(1), 'w')\nos.dup2(2, 1)\n"

    def write_program(choice, _chance):
        files = files_of(name, **choice)
        return files | {
            "main.py": quiet + files["main.py"].replace("found)\n", "found, file=sys.results, flush=True)\n")
        }

    check_seed(tmp_path, seed, knobs, write_program)


@pytest.mark.parametrize("name", [name for name in CHOSEN if "header()" in PROGRAMS[name]])
def test_changed_header_is_a_miss_on_a_node_whose_own_cache_is_warm(node, tmp_path, name):
    one = node()
    one.run(main_of(tmp_path, name))
    assert builds(one.run(main_of(tmp_path, name, header=3))) > 0
    assert builds(one.run(main_of(tmp_path, name))) == 0


ANOTHER_PROCESSOR = "import kernel_cache; kernel_cache.describe_cpu = lambda: 'another'"


@pytest.mark.parametrize("name", sorted({"warp", "tinygrad", "tilelang for the CPU"}.intersection(CHOSEN)))
def test_code_for_the_processor_is_not_given_to_another(node, tmp_path, name):
    one = node()
    each_once = builds(one.run(main_of(tmp_path, name)))
    assert builds(one.run(main_of(tmp_path, name, before=ANOTHER_PROCESSOR))) == each_once


@only_with("tinygrad")
def test_tinygrad_compiles_again_with_another_clang(node, tmp_path):
    one, program = node(CC=tmp_path / "clang"), main_of(tmp_path, "tinygrad")
    for flag in ("-O2", "-fno-vectorize"):
        write_all(tmp_path, {"clang": f'#!/bin/sh\nexec {shutil.which("clang")} "$@" {flag}'})
        (tmp_path / "clang").chmod(0o755)
        assert not one.run(program)["tinygrad"]["hits"]


@only_with("tinygrad")
def test_tinygrad_compiler_that_kcache_does_not_know_fails_the_gate(node):
    job = """
from tinygrad.device import Compiler
class Mine(Compiler):
    def compile(self, source): return source.upper().encode()
assert Mine("mine").compile_cached("a") == b"A"
"""
    assert node().run("-c", job, status=1, **GATE)["tinygrad"]["unhooked"]


@only_with("tilelang")
def test_tilelang_kernel_whose_source_the_program_rewrites_is_not_shared(node, tmp_path):
    rewrite = """
import tilelang.engine.callback
tilelang.engine.callback.register_cuda_postproc(lambda code, _target: code.replace("n() from_header", "n() 3"))
"""
    first = node()
    first.run(main_of(tmp_path, "tilelang"))
    second = node(KCACHE_LAYERS=first.export())
    program = main_of(tmp_path, "tilelang", before=rewrite)
    program.write_text(program.read_text().replace("+ header()]", "+ 3]"))
    (unkept,) = second.run(program)["tilelang"]["not_kept"]
    assert unkept["reason"] == "the program has registered tilelang_callback_cuda_postproc"


EXPONENTIAL = """
import tilelang, tilelang.language as T
from tilelang import tvm
@T.prim_func
def kernel(x: T.Tensor((32,), "float32")):
    with T.Kernel(1, threads=32):
        for at in T.Parallel(32):
            x[at] = T.exp(x[at])
target = {"kind": "cuda", "arch": "sm_80"}
"""


@only_with("tilelang")
def test_tilelang_kernel_under_the_programs_own_rule_is_not_given_to_others(node, tmp_path):
    rule = "tvm.ir.register_intrin_lowering('tirx.exp', 'cuda', f=lambda op: op.args[0], level=99)\n"
    report = "print('expf' in tilelang.compile(kernel, target=target).get_kernel_source())"
    write_all(tmp_path, {"ruled.py": EXPONENTIAL + rule + report, "plain.py": EXPONENTIAL + report})
    for name, has_exponential in (("ruled.py", "False"), ("plain.py", "True")):
        one = node(KCACHE_REMOTE=f"file://{tmp_path}/remote")
        one.run(tmp_path / name)
        assert one.stdout.split()[-1] == has_exponential


@only_with("tilelang")
def test_tilelang_compile_outside_its_cache_of_kernels_fails_the_gate(node, tmp_path):
    lower = "with tvm.target.Target(target) as chosen: tilelang.lower(kernel, chosen, enable_device_compile=True)"
    write_all(tmp_path, {"main.py": EXPONENTIAL + lower})
    assert node().run(tmp_path / "main.py", status=1, **GATE)["tilelang"]["not_kept"]


@only_with("tilelang")
def test_nodes_that_share_tilelangs_folder_leave_each_others_builds_alone(node, tmp_path):
    program, builds_of_first = main_of(tmp_path, "tilelang"), {}
    for one in (node(TILELANG_CACHE_DIR=tmp_path / "shared") for _ in range(2)):
        assert builds(one.run(program)) == 1
        found = {path: path.stat().st_ino for path in (tmp_path / "shared").rglob("executable.so")}
        assert builds_of_first.items() < found.items()
        builds_of_first = found


@only_with("tilelang")
@pytest.mark.parametrize("executor", ["thread", "process"])
def test_tilelang_matrix_product_compiled_in_parallel(node, tmp_path, executor):
    job = """
import inspect, sys, tilelang, tilelang.language as T
def product(side):
    @T.prim_func
    def main(a: T.Tensor((side, side), "float16"), c: T.Tensor((side, side), "float32")):
        with T.Kernel(1, threads=128):
            shared, total = T.alloc_shared((side, side), "float16"), T.alloc_fragment((side, side), "float32")
            T.copy(a, shared)
            T.clear(total)
            T.gemm(shared, shared, total)
            T.copy(total, c)
    return main
if __name__ == "__main__":
    has_processes = "executor" in inspect.signature(tilelang.par_compile).parameters
    options = {"executor": sys.argv[1]} if has_processes else {}
    kernels = tilelang.par_compile([product(32), product(64)], target={"kind": "cuda", "arch": "sm_80"}, **options)
    assert all("mma" in kernel.get_kernel_source() for kernel in kernels)
"""
    write_all(tmp_path, {"main.py": job})
    first = node()
    assert builds(first.run(tmp_path / "main.py", executor)) == 2
    second = node(KCACHE_LAYERS=first.export())
    assert second.run(tmp_path / "main.py", executor, **GATE)["tilelang"]["hits"] == {"layer": 2}


@only_with("cute_dsl")
def test_cute_dsl_writes_the_files_that_it_is_asked_for(node, tmp_path):
    one = node(CUTE_DSL_DUMP_DIR=tmp_path)
    one.run(program := main_of(tmp_path, "cute_dsl"))
    program.write_text(program.read_text().replace("compile(launch)", "compile(launch, options='--keep-ptx')"))
    for _ in range(2):
        assert one.run(program)["cute_dsl"]["not_kept"]
        (ptx,) = tmp_path.glob("*.ptx")
        ptx.unlink()


@only_with("helion")
def test_helion_searches_again_when_it_is_told_to_and_says_so(node, tmp_path):
    one, program = node(), main_of(tmp_path, "helion")
    one.run(program)
    assert one.run(program, status=1, HELION_FORCE_AUTOTUNE="1", **GATE)["helion"]["not_kept"]


@only_with("helion")
def test_helion_ranks_that_search_together_do_not_wait_for_each_other(node, tmp_path):
    start = f"""
import datetime, os, sys, torch, helion.autotuner.benchmark_provider as provider
options = {{"rank": int(sys.argv[1]), "world_size": 2, "timeout": datetime.timedelta(seconds=120)}}
torch.distributed.init_process_group("gloo", "file://{tmp_path}/meeting", **options)
provider._triton_compile = lambda *arguments, **options: True  # it needs a GPU
"""
    program = main_of(tmp_path, "helion", before=start)
    text = program.read_text().replace("def scale(x)", "def scale(x, group: 'hl.ProcessGroupName')")
    program.write_text(text.replace("256 * 1))", "256), torch.distributed.group.WORLD.group_name)"))
    variables = {"KCACHE_REMOTE": f"file://{tmp_path}/remote", "GLOO_SOCKET_IFNAME": "lo", "KCACHE_RUNTIMES": "helion"}
    ranks = [node(**variables) for _ in range(2)]
    processes = [each.start(program, number) for number, each in enumerate(ranks)]
    for each, process in zip(ranks, processes, strict=True):
        assert each.finish(process)["helion"]["not_kept"][0]["reason"] == "its ranks search together"


@only_with("warp with tiles")
def test_warp_product_whose_aligned_form_may_be_rejected_passes_the_gate(node, tmp_path):
    """A stand-in rejects it, as cuBLASDx does for some shapes."""
    reject = """
import warp._src.build as build
ask = build._build_lto_base
def ask_with_rejections(symbol, compile, *more):
    return ask(symbol, (lambda _paths: (False, {})) if "_al0_0_0" not in symbol else compile, *more)
build._build_lto_base = ask_with_rejections
"""
    program, first = main_of(tmp_path, "warp with tiles", before=reject), node()
    first.run(program)
    assert "cuBLASDx rejected" in first.stdout + first.stderr
    node(KCACHE_LAYERS=first.export()).run(program, **GATE)


@only_with("sglang")
def test_sglang_cuda_module_with_a_generated_wrapper(node, tmp_path):
    """Stand-ins name the GPU, and take the place of loading the library."""
    job = """
import os, torch
from sglang.kernels.jit.utils import load_jit
from sglang.kernels.jit.utils.compile import loader
loader._load = lambda library: library.read_bytes()
torch.cuda.current_device, torch.cuda.get_device_capability = lambda: 0, lambda device=None: (9, 0)
source = os.path.dirname(__file__) + "/csrc/fill.cuh"
built = load_jit("fill", cuda_files=[source], cuda_wrappers=[("launch", "launch")])
assert b"fill_kernel" in built
"""
    kernel = "__global__ void fill_kernel(int *x) { *x = 7; }\nvoid launch() { fill_kernel<<<1, 1>>>(nullptr); }"
    write_all(tmp_path, {"main.py": job, "csrc/fill.cuh": kernel})
    # The nvcc on PATH may be a script, beside which SGLang would not find the toolkit's libraries.
    toolkit = {"CUDA_HOME": cuda_include_folder("nvcc").partition("/bin/..")[0]}
    first = node(**toolkit)
    assert builds(first.run(tmp_path / "main.py")) == 2
    assert node(KCACHE_LAYERS=first.export(), **toolkit).run(tmp_path / "main.py", **GATE)["sglang"]["hits"] == {
        "layer": 2
    }
