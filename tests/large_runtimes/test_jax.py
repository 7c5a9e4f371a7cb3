"""JAX on new nodes: what its key must tell apart, what is never cached, and jobs of several processes."""

import json
import shutil
import socket
from importlib.util import find_spec
from pathlib import Path

import pytest

from kernel_cache import KernelCache, KernelMeta, KernelPack

from support.differential import check_seed, seeds

KNOBS = {
    "scope": ["attention", "mlp"],
    "constant": [3, 5, 7],
    "dtype": ["float32", "float16", "bfloat16"],
    "callee": ["jnp.tanh(x)", "jnp.abs(x)", "jax.nn.relu(x - 2)"],
    "option": [True, False],
    "parameter": ["tokens", "pixels"],
    "donated": [(), (0,)],
    "devices": [2, 4],
    "flag": [0, 3],
}
PARTITIONED = """
@custom_partitioning
def scale(x): return x
def partition(mesh, arguments, result):
    return mesh, lambda x: x * FACTOR, result.sharding, (arguments[0].sharding,)
scale.def_partition(partition=partition, sharding_rule="i -> i")
"""
PASS = """
from jaxlib import _hlo
def rewrite(serialized):
    module = _hlo.HloModule.from_serialized_hlo_module_proto(serialized)
    text = module.to_string().replace(" tan(", " OPERATION(")
    return _hlo.hlo_module_from_text(text).as_serialized_hlo_module_proto()
jax.extend.xla.register_hlo_module_transformation(rewrite, name="rewrite")
"""
EXTENDED = """
import jax, jax.extend, numpy as np
from jax.experimental.custom_partitioning import custom_partitioning
jax.config.update("jax_num_cpu_devices", 2)
sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "i"), jax.sharding.PartitionSpec("i"))
x = jax.device_put(np.ones(4, np.float32), sharding)
"""


def generate(choice, chance):
    steps = "".join(
        f"    x = x {chance.choice('+-')} {chance.randrange(1, 4)} / 8\n" for _ in range(chance.randrange(4))
    )
    main = f"""
import os, re
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=3 --xla_backend_optimization_level={choice["flag"]}"
import jax, jax.numpy as jnp, numpy as np, layers
jax.config.update("jax_num_cpu_devices", {choice["devices"]})
def model({choice["parameter"]}):
    with jax.named_scope("{choice["scope"]}"):
        return layers.layer({choice["parameter"]})
sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "i"), jax.sharding.PartitionSpec("i"))
x = jax.device_put(np.arange(-4, 4).astype(jnp.{choice["dtype"]}), sharding)
options = {{"xla_disable_hlo_passes": "{"algsimp" if choice["option"] else "none"}"}}
program = jax.jit(model, donate_argnums={choice["donated"]}).lower(x).compile(options)
text = program.as_text()
print(sorted(set(re.findall(r'op_name="(.*?)"', text))), text.count(" multiply("), text.splitlines()[0])
print(np.asarray(program(x)).tolist())
print(jax.jit(lambda a: a * a - 1)(np.float32(1 + 2**-13)))  # only optimised code fuses these, and rounds once
"""
    layers = f"""
import jax, jax.numpy as jnp, settings
def layer(x):
    x = {choice["callee"]} * settings.FACTOR * 1
{steps}    return x
"""
    return {"main.py": main, "layers.py": layers, "settings.py": f"FACTOR = {choice['constant']}"}


@pytest.mark.parametrize("seed", seeds(2))
def test_differential(tmp_path, seed):
    check_seed(tmp_path, seed, KNOBS, generate)


def test_python_that_xla_calls_is_compiled_on_every_node(node, tmp_path):
    """Neither a partitioner's code nor a pass's is in the module, so JAX's key is the same for both nodes."""
    remote = {"KCACHE_REMOTE": f"file://{tmp_path}/remote", "JAX_REMOVE_CUSTOM_PARTITIONING_PTR_FROM_CACHE_KEY": "1"}
    answers = []
    for factor, operation in ((2, "sine"), (3, "cosine")):
        program = EXTENDED + PARTITIONED.replace("FACTOR", str(factor)) + "print(np.asarray(jax.jit(scale)(x))[0])"
        program += PASS.replace("OPERATION", operation) + "print(jax.jit(jax.lax.tan)(np.float32(0)))"
        one = node(**remote)
        misses = one.run("-c", program)["jax"]["misses"]
        assert [miss["reason"] for miss in misses].count("uncacheable") == 2
        answers.append(one.stdout.split())
    assert answers == [["2.0", "0.0"], ["3.0", "1.0"]]


def test_program_that_calls_back_into_python_calls_this_nodes_function(node, tmp_path):
    """From JAX 0.11 such a program is kept, and before that it is compiled on each node."""
    program = """
import sys, jax, numpy as np
scale = lambda x: np.float32(x * int(sys.argv[1]))
print(jax.jit(lambda x: jax.pure_callback(scale, jax.ShapeDtypeStruct((), np.float32), x) + 1)(np.float32(5)))
print(jax.__version_info__ >= (0, 11))
"""
    for factor, answer in ((2, "11.0"), (3, "16.0")):
        one = node(KCACHE_REMOTE=f"file://{tmp_path}/remote")
        did = one.run("-c", program, factor)["jax"]
        assert one.stdout.split()[0] == answer and not did["unhooked"]
    assert (not did["misses"]) == (one.stdout.split()[1] == "True")


@pytest.mark.parametrize("part", ["_hash_computation", "_hash_serialized_compile_options"])
def test_newer_jax_whose_key_has_lost_a_part_shares_nothing(node, part):
    program = f"""
import jax
jax.__version__, jax._src.cache_key.{part} = "99.0", lambda *arguments, **options: None
assert jax.jit(lambda x: x + 1)(1) == 2
"""
    one = node()
    assert "its key no longer holds" in one.run("-c", program)["jax"]["unhooked"][0]
    assert not list(one.cache.glob("jit*"))


# Runs each line of its argument as a step, and prints how many programs XLA compiled for it.
STEPS = """
import contextlib, json, os, pathlib, sys, jax, numpy as np
from jax._src import compiler
compiles, stock = [], compiler.backend_compile_and_load
compiler.backend_compile_and_load = lambda *arguments: compiles.append(1) or stock(*arguments)
def run(factor=2, **options):
    program = jax.jit(lambda x: factor * x).lower(np.float32(3)).compile(options)
    assert float(program(np.float32(3))) == 3 * factor
def run_with(name, value, factor=2, **options):
    before = getattr(jax.config, name)
    jax.config.update(name, value)
    run(factor, **options)
    jax.config.update(name, before)
counts = []
for step in json.loads(sys.argv[1]):
    jax.clear_caches()
    compiles.clear()
    exec(step)
    counts.append(len(compiles))
print(json.dumps(counts))
"""


def check_steps(one, steps, **variables):
    """`steps` pairs each line of Python with the number of compiles that it must take."""
    report = one.run("-c", STEPS, json.dumps([step for step, _ in steps]), **variables)
    assert list(zip([step for step, _ in steps], json.loads(one.stdout), strict=True)) == steps
    assert not report["jax"]["unhooked"]
    return report


def test_what_hits_and_what_compiles_again(node, tmp_path):
    tuned, dumps = tmp_path / "tuned.txt", tmp_path / "dumps"
    with_file = f"run(xla_gpu_load_autotune_results_from='{tuned}')"
    steps = [
        ("run()", 1),
        ("run()", 0),
        ("(lambda: run())()", 0),
        ("run_with('jax_compilation_cache_dir', '')", 1),
        ("run_with('jax_enable_compilation_cache', False)", 1),
        ("run_with('jax_compilation_cache_max_size', 0)", 1),
        ("run_with('jax_compilation_cache_dir', '', 9)", 1),
        ("run(9)", 1),
        (f"pathlib.Path('{tuned}').write_text('one'); {with_file}", 1),
        (with_file, 0),
        (f"pathlib.Path('{tuned}').write_text('two'); {with_file}", 1),
        (f"run(xla_dump_to='{dumps}')", 1),
        ("run_with('jax_enable_pgle', True, 5, fdo_profile=b'a profile')", 1),
        ("run_with('jax_compilation_cache_expect_pgle', True, 5)", 0),
        ("run_with('jax_enable_pgle', True, 5)", 0),
        ("jax.config.update('jax_persistent_cache_enable_xla_caches', 'all')", 0),
        (f"run_with('jax_compilation_cache_dir', '{tmp_path}/a', 7)", 1),
        (f"run_with('jax_compilation_cache_dir', '{tmp_path}/b', 7)", 0),
    ]
    one = node()
    check_steps(one, steps)
    assert list(dumps.iterdir())
    check_steps(one, [("run()", 1)], JAX_COMPILATION_CACHE_DIR="")


def spoil(cache_folder, label):
    """Put bytes that XLA cannot load in the entries of this label, as entries that verify."""
    with KernelCache(cache_folder) as cache:
        for name in [name for name in KernelMeta(cache_folder) if name.startswith(label)]:
            spoilt = KernelPack.create(name, b"no executable", ".bin").sealed(key=cache.search(name).key_digest)
            cache.insert(name, spoilt, replace=True)


def test_entry_that_fails_to_load_is_replaced_and_another_jaxlib_misses(node, tmp_path):
    one = node()
    check_steps(one, [("run()", 1)])
    spoil(one.cache, "jit_")
    check_steps(one, [("run()", 1), ("run()", 0)])
    assert one.stderr.count("JAX cannot load it") == 1

    installed = Path(find_spec("jaxlib").origin).parent
    shutil.copytree(installed, tmp_path / "site/jaxlib", copy_function=lambda source, to: Path(to).symlink_to(source))
    check_steps(one, [("run()", 0)], PYTHONPATH=str(tmp_path / "site"))
    library = tmp_path / "site/jaxlib/cpu_feature_guard.so"
    library.unlink()
    library.write_bytes((installed / library.name).read_bytes() + b"another build")
    check_steps(one, [("run()", 1)], PYTHONPATH=str(tmp_path / "site"))


# The compile of a program that spans processes needs them all, as it does on a GPU: here through a barrier, or with
# `shared` through JAX's own sharing of binaries, for which the processes must have one key.
JOB = """
import collections, functools, json, sys, threading, jax, numpy as np
from jax._src import cache_key, compiler, distributed
from jax._src.lib import _jax
from kernel_cache.integrations.adapters.jax import program as jax_program
address, count, rank, is_shared, steps = sys.argv[1], *map(json.loads, sys.argv[2:])
_jax.make_gloo_tcp_collectives = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
on_loopback = {"coordinator_bind_address": address, "cluster_detection_method": "deactivate"}
jax.distributed.initialize(address, count, rank, **on_loopback)
client, compiled, stock = distributed.global_state.client, collections.Counter(), compiler.backend_compile_and_load
if is_shared:
    hash_options = cache_key._hash_serialized_compile_options
    cache_key._hash_serialized_compile_options = lambda digest, options, **_: hash_options(digest, options, True)
    cache_key._hash_accelerator_config = lambda *_: None
    jax.config.update("jax_share_binary_between_hosts", True)
    jax.config.update("jax_share_binary_between_hosts_timeout_ms", 60_000)
else:
    jax_program._SOLITARY_PLATFORMS = ()
def compile_together(backend, module, devices, *more):
    name, ranks = module.operation.attributes["sym_name"].value[4:], [each.process_index for each in devices]
    compiled[name] += 1
    if not is_shared and len(ranks) > 1 and name != "lone":
        client.wait_at_barrier(f"{name} {compiled[name]}", 60_000, ranks)
    return stock(backend, module, devices, *more)
compiler.backend_compile_and_load = compile_together
def build(name, ranks=range(count)):
    def function(x): return x.sum() * len(name)
    function.__name__ = name
    mesh = jax.sharding.Mesh([jax.devices()[each] for each in ranks], "i")
    sharding = jax.NamedSharding(mesh, jax.sharding.PartitionSpec("i"))
    return jax.jit(function).lower(jax.ShapeDtypeStruct((6,), np.float32, sharding=sharding)).compile(), sharding
def run(name, ranks=range(count)):
    if rank in ranks:
        program, sharding = build(name, ranks)
        x = jax.make_array_from_callback((6,), sharding, lambda part: np.arange(6, dtype=np.float32)[part])
        assert float(program(x).addressable_data(0)) == 15 * len(name)
def in_threads(*names):
    threads = [threading.Thread(target=build, args=[name]) for name in (names[::-1] if rank else names)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
def lone():
    waits = jax_program._SHORT_WAIT, jax_program._WAIT_FOR_HIT
    jax_program._SHORT_WAIT = jax_program._WAIT_FOR_HIT = 0.1
    rank or build("lone")
    jax_program._SHORT_WAIT, jax_program._WAIT_FOR_HIT = waits
try:
    exec(steps)
except Exception as error:
    compiled[type(error).__name__] += 1
print(json.dumps(compiled))
"""


def run_job(nodes, steps, is_shared=False, first=None):
    """Run one process on each node, and return what each compiled or raised. `first` has variables for rank 0."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    processes = []
    for rank, one in enumerate(nodes):
        arguments = map(json.dumps, (len(nodes), rank, is_shared, steps))
        variables = first if first and rank == 0 else {}
        processes.append(one.start("-c", JOB, address, *arguments, JAX_PLATFORMS="cpu", **variables))
    try:
        reports = [one.finish(process) for one, process in zip(nodes, processes, strict=True)]
    finally:
        for process in processes:
            process.terminate()
    assert not any(report["jax"]["unhooked"] for report in reports), nodes[0].stderr
    return [json.loads(one.stdout.splitlines()[-1]) for one in nodes]


def test_processes_of_a_program_all_hit_or_all_compile(node):
    nodes = [node(), node(), node()]
    steps = """
run("kept"), run("evicted"), run("spoilt"), run("pair", [1, 2]), run("own", [rank]), in_threads("left", "right")
jax.clear_caches()
run("kept"), run("evicted"), lone()
"""
    everywhere = dict.fromkeys(["kept", "evicted", "spoilt", "own", "left", "right"], 1)
    assert run_job(nodes, steps) == [everywhere | {"lone": 1}, everywhere | {"pair": 1}, everywhere | {"pair": 1}]

    for number, label in ((1, "jit_evicted"), (2, "jit_left"), (0, "jit_own")):
        for path in nodes[number].cache.glob(f"{label}_*.json"):
            path.unlink()
    spoil(nodes[2].cache, "jit_spoilt")
    again = dict.fromkeys(["evicted", "spoilt", "left"], 1)
    assert run_job(nodes, steps) == [again | {"own": 1, "lone": 1}, again, again]


def test_shared_binary_is_stored_by_all_and_a_refusal_reaches_all(node):
    nodes = [node(), node()]
    assert run_job(nodes, "run('one'), run('two')", is_shared=True) == [{"one": 1, "two": 1}, {}]
    for path in nodes[1].cache.glob("jit_two_*.json"):
        path.unlink()
    forbidden = {"KCACHE_NO_COMPILE": "1", "KCACHE_RUNTIMES": "jax"}
    steps = "run('one'); compiled['ran'] += 1; run('two')"
    assert run_job(nodes, steps, is_shared=True, first=forbidden) == [{"ran": 1, "MissError": 1}] * 2
    assert run_job(nodes, "run('two')", is_shared=True) == [{"two": 1}, {}]
