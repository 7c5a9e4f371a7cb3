"""Each large runtime, for real, on nodes that start empty. Every program checks its own result."""

import json

import pytest

from support.nodes import builds
from support.runtime_programs import write_program
from support.samples import FIXTURES, write_all

GATE = {"options": ["--fail-on-miss"]}


def compiled(report):
    """The number of torch's graphs and C++ libraries that were missing."""
    names = {miss["name"] for miss in report["torch"]["misses"]}
    return sum(name.startswith(("torch_graph", "torch_cpp")) for name in names)


def test_transformers_model_forward_and_backward(node):
    first, model = node(), (FIXTURES / "runtimes/torch_model.py", "llama", 2)
    assert builds(first.run(*model)) > 2
    second = node(KCACHE_LAYERS=first.export())
    assert not second.run(*model, **GATE)["torch"]["misses"]
    assert not list(first.cache.glob("*.gch")) and list(first.folder.rglob("*.gch"))
    assert not list(second.folder.rglob("*.gch")), "a node that compiles nothing precompiles nothing"


QUICK_TORCH = """
import sys, torch, torch._inductor.config as config
from torch._dynamo.utils import counters
config.cpp.vec_isa_ok, config.cpp_cache_precompile_headers = True, False
"""


def test_graph_for_another_instruction_set_is_a_miss(node):
    program = (
        QUICK_TORCH
        + """
x = torch.arange(64.0)
torch.testing.assert_close(torch.compile(lambda x: x * 2 + 1)(x), x * 2 + 1)
"""
    )
    one = node()
    seen = [
        compiled(one.run("-c", program, ATEN_CPU_CAPABILITY=each)) for each in ("avx2", "default", "avx2", "default")
    ]
    assert seen == [2, 2, 0, 0]


def test_guard_variants_of_one_key_all_hit(node):
    program = (
        QUICK_TORCH
        + """
def run(rows):
    torch._dynamo.reset()
    x = torch.ones(rows, 4)
    with config.patch(unroll_reductions_threshold=0):
        assert torch.compile(lambda x: x.sum(), dynamic=True)(x) == rows * 4
run(8), run(100_000)
"""
    )
    first = node()
    first.run("-c", program)
    assert any('"variant":1' in path.read_text() for path in first.cache.glob("torch_graph_*.info"))
    assert builds(node(KCACHE_LAYERS=first.export()).run("-c", program, **GATE)) == 0


def test_ranks_whose_compile_holds_a_collective_do_not_wait(node, tmp_path):
    program = (
        QUICK_TORCH
        + f"""
import torch.distributed as distributed
from torch._inductor import compile_fx
distributed.init_process_group("gloo", init_method="file://{tmp_path}/meeting", rank=int(sys.argv[1]), world_size=2)
compile_graph = compile_fx.fx_codegen_and_compile
compile_fx.fx_codegen_and_compile = lambda *a, **k: (distributed.barrier(), compile_graph(*a, **k))[1]
assert torch.compile(lambda x: x + 1)(torch.ones(4)).sum() == 8
"""
    )
    settings = {"KCACHE_DIR": tmp_path / "shared", "KCACHE_LOCK_TIMEOUT": "100s", "KCACHE_STRICT": 1}
    ranks = [node(GLOO_SOCKET_IFNAME="lo", **settings) for _ in range(2)]
    processes = [rank.start("-c", program, number) for number, rank in enumerate(ranks)]
    # Each compiles the graph, and one of them its C++.
    assert sum(compiled(rank.finish(process)) for rank, process in zip(ranks, processes, strict=True)) == 3


def test_saved_artifacts_load_as_in_stock(node, tmp_path):
    program = (
        QUICK_TORCH
        + f"""
from torch._inductor import CompiledArtifact, standalone_compile
from torch.fx.experimental.proxy_tensor import make_fx
x = torch.ones(4)
if sys.argv[1] == "save":
    artifact = standalone_compile(make_fx(lambda x: (x + 1,))(x), [x], dynamic_shapes="from_example_inputs")
    for kind in ("binary", "unpacked"):
        artifact.save(path="{tmp_path}/" + kind, format=kind)
else:
    assert CompiledArtifact.load(path="{tmp_path}/" + sys.argv[1], format=sys.argv[1])(x)[0].sum() == 8
"""
    )
    for step in ("save", "binary", "unpacked"):
        assert not node().run("-c", program, step)["torch"]["unhooked"]


def test_jax_with_its_own_cache_folder_on_each_node(node, tmp_path):
    program, first = write_program(tmp_path / "job", "jax"), node(JAX_COMPILATION_CACHE_DIR=tmp_path / "a")
    first.run(program)
    assert builds(node(JAX_COMPILATION_CACHE_DIR=tmp_path / "b", KCACHE_LAYERS=first.export()).run(program)) == 0


def test_activate_after_the_import_and_the_variable_alone(node, tmp_path):
    program, one = write_program(tmp_path / "job", "numba"), node()
    program.write_text(
        program.read_text().replace("as np", "as np, kernel_cache, sys; sys.argv[1:] and kernel_cache.activate()")
    )
    one.run_alone(program, "activate")
    node(KCACHE_LAYERS=one.export()).run_alone(program, KCACHE_RUNTIMES="numba", KCACHE_NO_COMPILE="1")
    assert len(list(one.cache.glob("*.bin"))) == 2 and not list(tmp_path.rglob("*.nbc"))


def test_doctor_lists_each_runtime(kcache):
    runtimes = json.loads(kcache("doctor", "--json").stdout)["runtimes"]
    hooked = ["cupy", "jax", "numba", "tinygrad", "torch", "triton", "tvm_ffi", "warp"]
    assert [each["name"] for each in runtimes if not each["problem"]] == hooked
    assert runtimes[hooked.index("torch")]["hooked"] == "graphs, cpp, autotune, extensions, hashes"


def test_numba_function_follows_what_it_takes_from_other_files(node, tmp_path):
    program = """import numba, conf, helpers
@numba.njit(cache=True)
def answer(): return conf.SCALE * helpers.base()
print(answer())"""
    one, seen = node(), []
    for number, (scale, base) in enumerate([(2, 1), (3, 1), (3, 10), (2, 1)]):
        files = {"conf.py": f"SCALE = {scale}", "helpers.py": f"import numba\n@numba.njit\ndef base(): return {base}"}
        write_all(tmp_path / str(number), files | {"k.py": program})
        seen.append((builds(one.run(tmp_path / f"{number}/k.py")), int(one.stdout)))
    assert seen == [(1, 2), (1, 3), (1, 30), (0, 2)]


def test_numba_functions_that_call_each_other_do_not_deadlock(node, tmp_path):
    program = f"""import numba, os, sys, time
from numba.core.dispatcher import _FunctionCompiler as Compiler
@numba.njit(cache=True)
def even(n): return True if n == 0 else odd(n - 1)
@numba.njit(cache=True)
def odd(n): return False if n == 0 else even(n - 1)
def together(*arguments, compile=Compiler.compile):
    open("{tmp_path}/" + sys.argv[1], "w").close()
    while not (os.path.exists("{tmp_path}/even") and os.path.exists("{tmp_path}/odd")):
        time.sleep(0.01)
    return compile(*arguments)
Compiler.compile = together
print(globals()[sys.argv[1]](4))"""
    write_all(tmp_path, {"k.py": program})
    nodes = {name: node(KCACHE_DIR=tmp_path / "shared", KCACHE_LOCK_TIMEOUT="30s") for name in ("even", "odd")}
    for each, process in [(each, each.start(tmp_path / "k.py", name)) for name, each in nodes.items()]:
        each.finish(process)
    assert [(each.stdout, "waiting" in each.stderr) for each in nodes.values()] == [
        ("True\n", False),
        ("False\n", False),
    ]


UNCACHED = {
    "numba": "import numba, numpy\nBIG = numpy.ones(10**6)\nnumba.njit(cache=True)(lambda: BIG[0])()",
    "jax": "import jax\njax.config.update('jax_enable_compilation_cache', False)\njax.jit(lambda x: x + 1)(1)",
    "torch": QUICK_TORCH + "config.fx_graph_cache = False\ntorch.compile(lambda x: x @ x)(torch.ones(2, 2))",
}


@pytest.mark.parametrize("runtime", UNCACHED)
def test_gate_sees_what_a_runtime_compiles_without_its_cache(node, tmp_path, runtime):
    write_all(tmp_path, {"k.py": UNCACHED[runtime]})
    did = node().run(tmp_path / "k.py", status=1, **GATE)[runtime]
    assert "uncacheable" in [miss["reason"] for miss in did["misses"]] and not did["unhooked"]
