"""How servers compile with torch: `aot_compile`, `standalone_compile(aot=True)` and their own compilers."""

import pytest

from support.differential import check_change
from support.nodes import builds
from support.samples import write_all

GATE = {"options": ["--fail-on-miss"]}
QUICK = {"TORCHINDUCTOR_VEC_ISA_OK": 1, "TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS": 0}

# What the operator mutates is in none of torch's keys. A product of matrices needs no C++.
MODEL = """
import torch, torch._inductor
@torch.library.custom_op("test::grow", mutates_args=MUTATED)
def grow(x: torch.Tensor) -> None:
    x += 5
grow.register_fake(lambda x: None)
def model(x):
    grow(x)
    return x @ x
def in_pieces(graph, inputs):
    piece = torch.fx.GraphModule(graph, graph.graph)
    compiled = torch._inductor.standalone_compile(piece, inputs, dynamic_shapes="from_graph", aot=True)
    return type(compiled).deserialize(compiled.serialize())
"""
WAYS = {
    "aot_compile": "torch.compile(model, fullgraph=True).aot_compile(((torch.eye(2),), {}))",
    "standalone_compile": "torch.compile(model, backend=in_pieces)",
}


def program(way, mutated='["x"]'):
    return {"main.py": MODEL.replace("MUTATED", mutated) + f"print({WAYS[way]}(torch.eye(2)).tolist())"}


@pytest.mark.parametrize("way", WAYS)
def test_differential_of_a_bundled_graph_with_a_custom_operator(tmp_path, way):
    check_change(tmp_path, program(way), program(way, "[]"), **QUICK)


def test_replicas_of_one_rank_each_compile_a_bundled_graph_once_and_count_it(node, tmp_path):
    """A server makes a process group even with one GPU. Each replica waits in its compile for the other to ask."""
    start = f"""
import pathlib, sys, time, torch, torch._inductor.graph, torch._inductor.codecache as own
torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
asking = pathlib.Path({str(tmp_path)!r})
lower, load = torch._inductor.graph.GraphLowering.run, own.FxGraphCache.load_with_key
def ask(*arguments, **options):
    (asking / f"asked by {{sys.argv[1]}}").touch()
    return load(*arguments, **options)
def wait_and_lower(*arguments):
    deadline = time.monotonic() + 120
    while len(list(asking.glob("asked by *"))) < 2 and time.monotonic() < deadline:
        time.sleep(0.1)
    time.sleep(1)
    return lower(*arguments)
own.FxGraphCache.load_with_key, torch._inductor.graph.GraphLowering.run = staticmethod(ask), wait_and_lower
"""
    write_all(tmp_path, {"main.py": start + program("standalone_compile")["main.py"]})
    replicas = [node(KCACHE_REMOTE=f"file://{tmp_path}/remote", GLOO_SOCKET_IFNAME="lo", **QUICK) for _ in range(2)]
    processes = [each.start(tmp_path / "main.py", number) for number, each in enumerate(replicas)]
    reports = [each.finish(process)["torch"] for each, process in zip(replicas, processes, strict=True)]
    assert sorted(did["builds"] for did in reports) == [0, 1]
    assert max(did["seconds_spent"] for did in reports) >= 1 and not any(did["not_kept"] for did in reports)


def test_program_that_notes_a_graphs_key_finds_the_graph_in_torchs_folder(node):
    """vLLM's InductorAdaptor does so when it restarts."""
    job = """
import pathlib, torch
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.runtime.runtime_utils import cache_dir
keys = []
def inner(*arguments, **options):
    compiled = compile_fx_inner(*arguments, **options)
    keys.append(compiled._fx_graph_cache_key)
    return compiled
torch._functorch.config.enable_autograd_cache = False
torch.compile(lambda x: x @ x, backend=lambda graph, inputs: compile_fx(graph, inputs, inner))(torch.eye(2))
assert list(pathlib.Path(cache_dir(), "fxgraph").glob(f"*/{keys[0]}/*"))
"""
    first = node(**QUICK)
    assert builds(first.run("-c", job)) > 0
    node(KCACHE_LAYERS=first.export(), **QUICK).run("-c", job, **GATE)


def test_threads_probe_the_processor_one_at_a_time(node):
    """A probe changes torch's flags while it runs. The stand-in only takes its time, as a real one does."""
    job = """
import time, torch._inductor.cpu_vec_isa as isa
from concurrent.futures import ThreadPoolExecutor
running, most = [], []
def probe(self):
    running.append(self)
    most.append(len(running))
    time.sleep(0.2)
    running.pop()
    return True
for each in isa.supported_vec_isa_list:
    type(each).__bool__ = probe
with ThreadPoolExecutor(4) as pool:
    list(pool.map(lambda _: isa.valid_vec_isa_list(), range(4)))
print(max(most))
"""
    one = node()
    one.run("-c", job)
    assert one.stdout == "1\n"
    assert int(one.run_alone("-c", job)) > 1
