"""The gate passes only if a new node would compile nothing, and `stats` says what each runtime does meanwhile.

The runtimes here are stand-ins, apart from Triton, PoCL and gcc. `large_runtimes/test_watched.py` has real ones.
"""

import json
import os
import signal
import subprocess
import sys
import time

import pytest
from prometheus_client.parser import text_string_to_metric_families

from kernel_cache import KernelCache, MissError, RuntimeCache

from support.nodes import BIN, Node
from support.processes import PATIENCE
from support.samples import FIXTURES, write_all

GATE = {"options": ["--fail-on-miss"]}
TRITON = FIXTURES / "triton/kernels.py"
BUILD = """from kernel_cache import KernelCache, KernelKey, KernelPack
KernelCache().get_or_build(KernelKey("k", {}), lambda: KernelPack.create("k", b"code", ".bin"))
"""
# It compiles what its own folder lacks, through the function that the table names.
TAICHI = {
    "taichi/__init__.py": """
import os, pathlib
from .lang import kernel_impl
folder = pathlib.Path(os.environ.get("TI_OFFLINE_CACHE_FILE_PATH") or os.path.expanduser("~/taichi"))
def launch():
    if not (folder / "k.tic").exists():
        kernel_impl._get_tree_and_ctx(folder)
""",
    "taichi/lang/__init__.py": "",
    "taichi/lang/kernel_impl.py": """
import time
def _get_tree_and_ctx(folder):
    time.sleep(0.2)
    folder.mkdir(exist_ok=True)
    (folder / "k.tic").write_text("code")
""",
}
LAUNCH = "import taichi; taichi.launch()"


@pytest.fixture
def node(tmp_path):
    (tmp_path / "site").mkdir()
    return Node(tmp_path / "node", PYTHONPATH=tmp_path / "site")


def failures(node):
    return json.loads((node.folder / "report.json").read_text())["failures"]


def gate(node, *command, status):
    """Run a command that need not be a Python."""
    words = [BIN / "kcache", "exec", "--fail-on-miss", "--report", node.folder / "report.json", "--", *command]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return node.finish(subprocess.Popen(words, env=node.variables, cwd=node.folder, **pipes), status)


def test_runtime_with_no_adapter_is_named_with_its_time(node, tmp_path):
    write_all(tmp_path / "site", TAICHI)
    assert node.run("-c", "import taichi", **GATE) == {}
    (compiled,) = node.run("-c", LAUNCH)["taichi"]["not_kept"]
    assert (compiled["reason"], compiled["count"]) == ("kcache has no adapter for it", 1) and compiled["seconds"] >= 0.2
    assert node.stderr.startswith("kcache: 0 hits, 0 builds, 0 s saved; not cached: taichi (")


@pytest.mark.parametrize("named_by", ["default", "the caller", "a launch script", "the program"])
def test_warm_folder_hides_nothing_and_is_left_alone(node, tmp_path, named_by):
    write_all(tmp_path / "site", TAICHI)
    warm = node.folder / "home/taichi"
    write_all(warm, {"k.tic": "the user's"})
    command = [sys.executable, "-c", LAUNCH]
    if named_by == "the caller":
        node.variables["TI_OFFLINE_CACHE_FILE_PATH"] = str(warm)
    elif named_by == "a launch script":
        command = ["env", f"TI_OFFLINE_CACHE_FILE_PATH={warm}", *command]
    elif named_by == "the program":
        command[-1] = f"import os; os.environ['TI_OFFLINE_CACHE_FILE_PATH'] = {str(warm)!r}; {LAUNCH}"
    gate(node, *command, status=1)
    assert failures(node) == ["taichi: it compiled outside kcache: kcache has no adapter for it"]
    assert [each.read_text() for each in warm.iterdir()] == ["the user's"]
    assert not list((node.folder / "tmp").iterdir())


def test_version_that_compiles_elsewhere_is_seen_by_its_outputs_or_else_doubted(node, tmp_path):
    moved = {name.replace("lang", "core"): text.replace("lang", "core") for name, text in TAICHI.items()}
    write_all(tmp_path / "site", moved | {"pyopencl/__init__.py": ""})
    assert node.run("-c", "import taichi", **GATE) == {}
    assert node.run("-c", LAUNCH, status=1, **GATE)["taichi"]["not_kept"][0]["name"] == "k.tic"
    node.run("-c", "import pyopencl", status=1, **GATE)
    assert failures(node) == [
        "pyopencl: its builds were not seen: kcache has no adapter for it, and cannot watch this version"
    ]


def test_servers_start_with_empty_folders(node):
    names = "VLLM_CACHE_ROOT DG_JIT_CACHE_DIR FLASHINFER_WORKSPACE_BASE SGLANG_JIT_CACHE_DIR SGLANG_DG_CACHE_DIR"
    warm = dict.fromkeys(names.split(), str(FIXTURES))
    listing = f"import glob, os; print([glob.glob(os.environ[name] + '/*') for name in {names.split()}])"
    node.run("-c", listing, **GATE, **warm)
    assert node.stdout == "[[], [], [], [], []]\n"
    node.run("-c", listing, **warm)
    assert "triton" in node.stdout, "only the gate moves them"


def test_compile_that_goes_round_the_launcher_fails_the_gate(node):
    write_all(node.folder, {"a.c": "int a;"})
    build = 'cd "$FLASHINFER_WORKSPACE_BASE" && cp "$OLDPWD/a.c" . && $FLASHINFER_CXX_LAUNCHER gcc -c a.c'
    gate(node, "sh", "-c", build, status=1)
    assert gate(node, "sh", "-c", build, status=0)["flashinfer"]["hits"]
    gate(node, "sh", "-c", f"{build} && gcc -c a.c -o b.o", status=1)
    assert failures(node) == ["flashinfer: it compiled outside kcache: it has run its compiler without kcache-cc"]


def test_pocl_fails_the_gate_only_where_it_compiles(node, opencl):
    source = "kernel void one(global int *x) { *x = 1; }"
    building = f"""import pyopencl as cl
from kernel_cache.integrations.pyopencl import build_program
context = cl.create_some_context(interactive=False)
program = build_program(context, {source!r})
"""
    node.run("-c", building)
    assert list(node.run("-c", building, **GATE)) == ["pyopencl"], "to unpack kcache's binary is no compile"
    launching = "queue = cl.CommandQueue(context); program.one(queue, (7,), (7,), cl.Buffer(context, 0, 4)).wait()"
    for _ in ("cold", "warm"):
        assert node.run("-c", building + launching, status=1, **GATE)["pocl"]["unhooked"]
        node.run("-c", building + launching)


def test_runtime_that_is_left_out_fails_the_gate_and_is_not_refused(node):
    node.run(TRITON, "add", status=1, KCACHE_RUNTIMES="torch", KCACHE_NO_COMPILE="1", **GATE)
    assert failures(node) == ["triton: it compiled outside kcache: KCACHE_RUNTIMES leaves it out"]
    node.run(TRITON, "add")
    choosing = f"import kernel_cache, runpy, triton; kernel_cache.activate('triton'); runpy.run_path('{TRITON}')"
    assert node.run("-c", choosing + "['compile_kernel']('add')", KCACHE_RUNTIMES="torch", **GATE)["triton"]["hits"]


def test_child_whose_choice_of_runtimes_was_emptied_is_still_watched(node):
    gate(node, "env", "KCACHE_RUNTIMES=", sys.executable, TRITON, "add", status=1)
    assert failures(node) == ["triton: it compiled outside kcache: KCACHE_RUNTIMES leaves it out"]


def test_gate_waits_a_while_for_processes_that_outlive_the_program(node):
    late = ["sh", "-c", '(sleep 1; "$@") &', "sh", sys.executable, "-c", BUILD]
    assert gate(node, *late, status=1)["kcache"]["builds"] == 1
    gate(node, *late, status=0)
    gate(node, sys.executable, "-c", "import os; os.system('sleep 100 >/dev/null 2>&1 & echo $!')", status=1)
    os.kill(int(node.stdout), signal.SIGKILL)
    assert failures(node) == ["kcache cannot tell what was compiled: sleep is still running"]


def test_variable_with_a_common_name_is_left_alone_until_its_runtime_is_imported(node):
    node.run("-c", "import os; print(os.environ['CACHEDB'])", CACHEDB="mine", **GATE)
    assert node.stdout == "mine\n"


def test_run_inside_a_run_counts_for_both(node):
    inner = [BIN / "kcache", "exec", "--", sys.executable, "-c", BUILD]
    assert gate(node, *inner, status=1)["kcache"]["builds"] == 1
    assert node.stderr.count("0 hits, 1 build") == 2
    assert gate(node, *inner, status=0)["kcache"]["hits"] == {"directory": 1}
    assert not list((node.folder / "tmp").iterdir())


def test_run_inside_a_run_that_is_killed_still_counts(node):
    killing = BUILD + "import os, signal; os.kill(os.getppid(), signal.SIGKILL)"
    assert gate(node, "sh", "-c", '"$@"; true', "sh", "kcache", "exec", sys.executable, "-c", killing, status=1)


@pytest.mark.parametrize(
    "mishap",
    [
        "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))",
        "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (20, 20))",
        "import os; os.system('rm -r $TMPDIR/*')",
    ],
    ids=["no room", "room for half a line", "emptied"],
)
def test_gate_fails_if_a_note_was_lost(node, mishap):
    node.run("-c", f"{mishap}\n{BUILD}", status=1, **GATE)
    assert "cannot tell what was compiled: its notes in " in failures(node)[-1]


def test_gate_fails_if_nothing_of_the_job_has_kcache(node, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    bare = [tmp_path / "bare/bin/python", "-c", ""]
    for command in (bare, ["env", *bare], ["kcache", "exec", "--", *bare]):
        gate(node, *command, status=1)
        assert "ran no Python that has kcache installed" in failures(node)[0]
    gate(node, "env", sys.executable, "-c", "", status=0)


@pytest.mark.parametrize("name", ["srun", "mpirun.openmpi", "mpiexec"])
def test_gate_fails_around_a_launcher_and_passes_inside_it(node, tmp_path, name):
    (launcher := tmp_path / name).symlink_to("/usr/bin/env")
    gate(node, launcher, sys.executable, "-c", "", status=1)
    assert f"{name} may start tasks on other hosts" in failures(node)[0]
    inside = [launcher, "kcache", "exec", "--fail-on-miss", "--", sys.executable, "-c", ""]
    assert subprocess.run(inside, env=node.variables).returncode == 0


def test_compile_that_kcache_cc_passes_through_fails_the_gate_and_a_question_does_not(node):
    write_all(node.folder, {"a.c": "int a;"})
    python = f"{sys.executable} -c '' && "
    assert gate(node, "sh", "-c", python + "kcache-cc gcc --version && kcache-cc gcc -E a.c", status=0) == {}
    for command, failure in {
        "kcache-cc gcc -xc -c - <a.c": "the standard input cannot be cached, because it reads or writes a stream",
        "kcache-cc gcc -v -c a.c": "a.c cannot be cached, because -v asks a question",
        "KCACHE_DISABLE=1 kcache-cc gcc -c a.c": "a.c cannot be cached, because the cache is disabled",
    }.items():
        gate(node, "sh", "-c", command, status=1)
        assert failures(node) == [f"kcache-cc: {failure}"]


OLD_CUPY = {
    "cupy/__init__.py": "__version__ = '13.6'",
    "cupy/cuda/__init__.py": "",
    "cupy/cuda/compiler.py": "def _compile_module_with_cache(source): print('compiling')",
}
SURPRISED = """import kernel_cache, types
toy = types.SimpleNamespace(compile=lambda: print("compiling"))
kernel_cache.RuntimeHook("toy").replace(toy, "compile", "", lambda original: 1 / 0)
toy.compile()
"""


@pytest.mark.parametrize(
    ("runtime", "program"),
    [
        ("cupy", "from cupy.cuda import compiler; compiler._compile_module_with_cache('')"),
        ("taichi", LAUNCH),
        ("toy", SURPRISED),
        ("triton", f"import runpy; runpy.run_path('{TRITON}')['compile_kernel']('add'); print('compiling')"),
    ],
    ids=["too old", "no adapter", "stepping aside", "a manager of its own"],
)
def test_runtime_that_is_not_hooked_is_refused_under_no_compile(node, tmp_path, runtime, program):
    write_all(tmp_path / "site", OLD_CUPY | TAICHI)
    pod = node.variables | {"KCACHE_RUNTIMES": "all", "KCACHE_NO_COMPILE": "1"}
    pod["TRITON_CACHE_MANAGER"] = "triton.runtime.cache:FileCacheManager"
    ended = subprocess.run([sys.executable, "-c", program], env=pod, capture_output=True, text=True)
    assert (ended.returncode, ended.stdout) == (1, "")
    assert f"MissError: {runtime}: a kernel is not cached (" in ended.stderr
    assert KernelCache(node.cache).stats()["runtimes"][runtime]["refused"] == 1


def test_stats_count_by_runtime_while_a_server_runs(node, tmp_path, kcache):
    write_all(tmp_path / "site", TAICHI)
    node.run(TRITON, "add")
    serving = f"import runpy; runpy.run_path('{TRITON}')['compile_kernel']('add'); {LAUNCH}; print(flush=True); input()"
    pod = node.variables | {"KCACHE_RUNTIMES": "all"}
    with subprocess.Popen([sys.executable, "-c", serving], env=pod, stdin=-1, stdout=-1) as server:
        server.stdout.readline()
        deadline = time.monotonic() + PATIENCE
        while not KernelCache(node.cache).stats()["runtimes"].get("taichi", {}).get("not_kept_seconds"):
            assert time.monotonic() < deadline
            time.sleep(0.05)
        server.kill()

    families = text_string_to_metric_families(kcache("--dir", node.cache, "stats", "--prometheus").stdout)
    samples = [each for family in families for each in family.samples if "runtime" in each.labels]
    counts = {(each.labels["runtime"], each.name): each.value for each in samples if "seconds" not in each.name}
    assert {pair: value for pair, value in counts.items() if value} == {
        ("triton", "kcache_runtime_hits_total"): 1,
        ("triton", "kcache_runtime_misses_total"): 1,
        ("triton", "kcache_runtime_builds_total"): 1,
        ("taichi", "kcache_runtime_unhooked_total"): 1,
    }
    assert "hits 1, misses 1, builds 1" in kcache("--dir", node.cache, "stats", "--zero").stdout
    assert not any(any(did.values()) for did in KernelCache(node.cache).stats()["runtimes"].values())


def test_compile_with_no_key_is_counted_under_any_name_of_a_runtime(root):
    with RuntimeCache('my "toy".é', cache := KernelCache(root)).uncacheable("k", "it reads the clock"):
        time.sleep(0.02)
    cache.close()
    with pytest.raises(MissError):
        RuntimeCache("toy", KernelCache(root, no_compile=True)).uncacheable("k", "it reads the clock")
    counted = KernelCache(root).stats()["runtimes"]
    assert counted["my__toy___"]["uncacheable"] == 1 and counted["my__toy___"]["not_kept_seconds"] >= 0.02
    assert (counted["toy"]["refused"], counted["toy"]["not_kept_seconds"]) == (1, 0)


def test_repeated_hits_of_kcache_cc_count_for_their_runtime(node):
    write_all(node.folder, {"a.c": "int a;"})
    gate(node, "sh", "-c", "for _ in 1 2 3 4; do kcache-cc --runtime=toy gcc -c a.c; done", status=1)
    counted = KernelCache(node.cache).stats()["runtimes"]["toy"]
    assert (counted["builds"], counted["hits"]) == (1, 3)
