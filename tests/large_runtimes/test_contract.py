"""What every adapter promises, with the real runtime. `make test-versions` runs this at each end of a row's range."""

import json
import os
import re
import shutil

import pytest

from kernel_cache.integrations.adapters.table import RUNTIMES

from support import compiler_programs
from support.nodes import builds
from support.processes import PATIENCE
from support.runtime_programs import PROGRAMS, write_program
from support.samples import write_all

GATE = {"options": ["--fail-on-miss"]}
# The rows with no program here only set a variable, or are vLLM's, which has tests of its own.
ROWS = compiler_programs.ASKED or [name for name in RUNTIMES if name in PROGRAMS]
each_row = pytest.mark.parametrize("runtime", ROWS)
FLEETS = compiler_programs.CHOSEN + ([] if compiler_programs.ASKED else list(PROGRAMS))
# These run their compilers through kcache-cc, so that Ninja words the errors.
THROUGH_NINJA = ("sglang", "tvm_ffi")
# A step of each runtime's compiler, which comes after its cache has missed.
COMPILING_STEPS = {
    "cupy": "cupy.cuda.compiler._compile_using_nvrtc_no_warning",
    "cute_dsl": "cutlass.base_dsl.diagnostics.CompilerDiagnosticSession",
    "helion": "helion.autotuner.finite_search.FiniteSearch._autotune",
    "jax": "jax._src.compiler._compile_and_write_cache",
    "numba": "numba.core.dispatcher._FunctionCompiler.compile",
    "numba_cuda": "numba.cuda.cudadrv.nvvm.CompilationUnit.compile",
    "tilelang": "tilelang.contrib.nvcc.compile_cuda",
    "tinygrad": "subprocess.check_output",
    "torch": "torch._inductor.graph.GraphLowering.run",
    "triton": "triton.compiler.code_generator.CodeGenerator.visit_Module",
    "warp": "warp._src.build._get_extra_include_dirs",
}
# These features have no builds of their own, or the runtime's other features see them.
HIDE_NO_BUILDS = {"torch hashes", "triton hashes", "triton inductor", "triton modules", "triton autotune"}
# Some versions lack these, or have another function to patch in their place.
MAY_BE_ABSENT = {"backend_compile_and_load", "register_xla_transform", "register_xla_transform_c_api", "triton_key"}
MAY_BE_ABSENT |= {"_publish_kernel_to_disk"}


@pytest.mark.parametrize("name", FLEETS)
def test_fleet(node, redis_url, tmp_path, name):
    program = write_program(tmp_path / "job", name)
    first, remote = node(), {"KCACHE_REMOTE": redis_url}
    each_once = builds(first.run(program))
    assert each_once > 0 and "kcache: " not in first.stderr.rpartition("kcache: ")[0]

    cold = [node(**remote) for _ in range(4)]
    processes = [each.start(program) for each in cold]
    assert sum(builds(each.finish(process)) for each, process in zip(cold, processes, strict=True)) == each_once

    for source, tier in (({"KCACHE_LAYERS": first.export()}, "layer"), (remote, "remote")):
        report = node(KCACHE_NO_COMPILE=1, **source).run(program, **GATE)
        assert name.split()[0] in report and all(list(did["hits"]) == [tier] for did in report.values())

    damaged = node()
    shutil.copytree(first.cache, damaged.cache)
    for binary in (
        path for suffix in ("bin", "so", "o", "txt", "cubin", "ptx") for path in damaged.cache.glob(f"*.{suffix}")
    ):
        os.truncate(binary, 3)
    assert builds(damaged.run(program)) == each_once

    for change in ({"factor": 3}, {"size": 2}):
        assert builds(first.run(write_program(tmp_path / "job", name, **change))) > 0


# SGLang's own folder stays in front of kcache-cc.
@pytest.mark.parametrize("name", [name for name in FLEETS if name != "sglang"])
def test_node_that_was_warm_before_kcache_still_fills_it(node, tmp_path, name):
    program = write_program(tmp_path / "job", name)
    first = node(JAX_COMPILATION_CACHE_DIR=tmp_path / "jax", JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS=0)
    first.run_alone(program)
    assert builds(first.run(program)) > 0
    assert builds(node(KCACHE_LAYERS=first.export()).run(program, **GATE)) == 0


@each_row
def test_no_compile_binds_it_unless_it_is_left_out(node, tmp_path, runtime):
    program, one = write_program(tmp_path / "job", runtime), node(KCACHE_NO_COMPILE=1)
    did = one.run(program, status=1)[runtime]
    assert did["refused"] and not did["builds"] and ("MissError" in one.stderr or runtime in THROUGH_NINJA)
    if runtime != "torch":  # which takes long, and is left out in the same way
        assert one.run(program, KCACHE_RUNTIMES="flashinfer") == {}


@pytest.mark.parametrize("runtime", [name for name in ROWS if name not in THROUGH_NINJA])
def test_failed_compile_frees_those_who_wait(node, tmp_path, runtime):
    job = f"""
import os, pathlib, runpy, sys, time, unittest.mock, {RUNTIMES[runtime].package}
locks = lambda: list(pathlib.Path(os.environ["KCACHE_DIR"]).glob(".kcache/locks/*"))
def fail(*arguments, **options):
    print(len(locks()), file=sys.__stdout__)
    raise ArithmeticError
with unittest.mock.patch({COMPILING_STEPS[runtime]!r}, fail):
    try:
        runpy.run_path({str(write_program(tmp_path / "job", runtime))!r})
    except Exception as error:
        kept = error  # with its frames
deadline = time.monotonic() + {PATIENCE}
while locks() and time.monotonic() < deadline:
    time.sleep(0.01)
print(len(locks()))
"""
    one = node()
    assert not one.run("-c", job)[runtime]["unhooked"]
    assert re.findall(r"(?m)^\d+$", one.stdout) == ["1", "0"]


def posing_as(version, runtime, program=""):
    """Return the arguments of a job in which the installed runtime has another version."""
    package = RUNTIMES[runtime].package
    job = f"import runpy, kernel_cache, {package}\n{package}.__version__ = {version!r}\nkernel_cache.activate('all')\n"
    return "-c", job + (program and f"runpy.run_path({str(program)!r}, run_name='__main__')")


@each_row
def test_version_above_the_tested_ones_is_served(node, tmp_path, runtime):
    job = posing_as("99.0.0", runtime, write_program(tmp_path / "job", runtime))
    first = node(KCACHE_RUNTIMES="none")
    assert builds(first.run(*job)) > 0
    second = node(KCACHE_RUNTIMES="none", KCACHE_LAYERS=first.export())
    assert second.run(*job, **GATE)[runtime]["hits"] and "keeps its own" not in second.stderr


@each_row
def test_version_below_the_floor_is_reported_and_fails_the_gate_only_if_it_compiles(node, tmp_path, runtime):
    one = node(KCACHE_RUNTIMES="none")
    assert one.run(*posing_as("0.1.0", runtime), **GATE) == {}
    assert one.stderr.count(f"{runtime} keeps its own cache: its version is 0.1.0") == 1
    did = one.run(*posing_as("0.1.0", runtime, write_program(tmp_path / "job", runtime)), status=1, **GATE)[runtime]
    assert did["unhooked"] == [f"its version is 0.1.0, and kcache knows {RUNTIMES[runtime].oldest} and later"]
    assert "Traceback" not in one.stderr and not did["builds"]


# Imports the runtime once, and then has a child for each patch, which finds that function missing.
WITHOUT_EACH_PATCH = """
import importlib, importlib.util, inspect, json, os, runpy, sys, tempfile, traceback
import kernel_cache
from kernel_cache.integrations.adapters.table import RUNTIMES
from kernel_cache.integrations.start.features import hook_of
from kernel_cache.store import run_log, run_report

runtime, programs = sys.argv[1], json.loads(sys.argv[2])
for modules in RUNTIMES[runtime].features.values():
    for module in modules:
        if importlib.util.find_spec(module.partition(".")[0]):
            importlib.import_module(module)
kernel_cache.activate(runtime)
hooks = {feature: hook_of(runtime, feature) for feature in RUNTIMES[runtime].features}
patches = [(feature, patch) for feature, hook in hooks.items() for patch in hook.patches]
assert not any(hook.why_off for hook in hooks.values())
assert not any(inspect.getattr_static(patch.owner, patch.name) is patch.stock for _, patch in patches)
for hook in hooks.values():
    hook.undo()
assert all(inspect.getattr_static(patch.owner, patch.name) is patch.stock for _, patch in patches)

def run_without(feature, patch):
    os.environ["KCACHE_RUN_COUNTS"] = tempfile.mkdtemp()
    if runtime != "torch":  # whose extension is one of the hits
        for name, value in RUNTIMES[runtime].cache_variables.items():
            os.environ[name] = value.format(folder=tempfile.mkdtemp())
    if patch:
        setattr(patch.owner, patch.name, None)
    for hook in hooks.values():
        hook.apply()
    if patch:
        setattr(patch.owner, patch.name, patch.stock)
    for program in {programs[runtime], programs.get(feature, programs[runtime])}:
        runpy.run_path(program, run_name="__main__")
    did = run_report.by_runtime(run_report.read_events(run_log.RunLog.of_this_job())).get(runtime, {})
    off = {name: len(hook.patches) for name, hook in hooks.items() if hook.why_off}
    print("\\ntrial", json.dumps([feature, patch and patch.name, off, did]), flush=True)

for feature, patch in [(None, None), *patches]:
    if os.fork() == 0:
        try:
            run_without(feature, patch)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    assert os.wait()[1] == 0, (feature, patch and patch.name)
"""
AUTOTUNE = """
from torch._inductor.runtime.autotune_cache import AutotuneCache
from torch._inductor.runtime.runtime_utils import cache_dir
assert AutotuneCache.create({}, cache_dir() + "/ab/kernel.py", "configs").read_best({}, []) is None
"""


@each_row
def test_undo_restores_the_runtime_and_a_missing_function_costs_only_its_feature(node, tmp_path, runtime):
    write_all(tmp_path, {"autotune.py": AUTOTUNE})
    programs = {runtime: write_program(tmp_path / "job", runtime)}
    if runtime == "torch":
        programs["extensions"] = write_program(tmp_path / "extension", "torch extension")
        programs["autotune"] = tmp_path / "autotune.py"
    printed = node().run_alone("-c", WITHOUT_EACH_PATCH, runtime, json.dumps(programs, default=str))
    whole, *trials = map(json.loads, re.findall(r"(?m)^trial (.*)", printed))
    assert whole[3]["builds"] > 0 and not whole[3]["unhooked"] and trials

    for feature, name, off, did in trials:
        if not off and name in MAY_BE_ABSENT:
            continue
        assert off == {feature: 0}, f"without {name}, only its feature is off, with none of its patches left"
        # From 2.15, torch's key for a graph has Triton's hash even with no GPU, unless this feature spares it that.
        assert did["builds"] <= (1 if f"{runtime} {feature}" == "torch hashes" else 0), name
        assert bool(did["unhooked"]) == (f"{runtime} {feature}" not in HIDE_NO_BUILDS), name
        if runtime == "torch" or not did["unhooked"]:
            assert did["hits"], f"without {name}, the other features hit"


@pytest.mark.parametrize("runtime", {"triton"}.intersection(ROWS))
def test_drivers_of_triton_build_their_launchers_through_kcache(node, runtime):
    job = """
import sys, triton
for backend in triton.backends.backends.values():
    imported = backend.driver.__init__.__globals__
    if "get_cache_manager" not in imported:
        imported = vars(triton.runtime.build)
    print(type(imported["get_cache_manager"]("ab" * 32)).__module__)
"""
    (module,) = set(node(KCACHE_RUNTIMES=runtime).run_alone("-c", job).split())
    assert module.startswith("kernel_cache.")
