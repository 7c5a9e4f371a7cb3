"""Switching adapters on, their guards, and the report of a job. The large runtimes have a test group of their own."""

import itertools
import json
import os
import subprocess
import sys
import types

import pytest

from kernel_cache import ArgumentError, KernelCache, MissError, RuntimeCache, RuntimeHook, activate
from kernel_cache.store.run_log import BUILD, RunLog
from kernel_cache.store.run_report import by_runtime, read_events

from support.clocks import JumpingClock
from support.nodes import Node
from support.samples import FIXTURES, write_all

TRITON = FIXTURES / "triton/kernels.py"
GATE = {"options": ["--fail-on-miss"]}


def test_start_of_a_job_imports_only_the_table(tmp_path):
    node, loaded = Node(tmp_path), "import sys; print(*sys.modules)"
    added = set(node.run_alone("-c", loaded, KCACHE_RUNTIMES="all").split()) - set(node.run_alone("-c", loaded).split())
    leaves = {name.rpartition(".")[2] for name in added}
    assert leaves == {"kernel_cache", "integrations", "start", "activation", "adapters", "table", "runtime_names"}


def test_variable_reaches_children_and_imports_no_runtime(tmp_path):
    node = Node(tmp_path)
    loaded = "import sys; print(*(name for name in sys.modules if name.startswith(('triton', 'numpy', 'orjson'))))"
    assert node.run_alone("-c", loaded, KCACHE_RUNTIMES="all") == "\n"
    parent = f"import kernel_cache, os, sys; kernel_cache.activate(); os.system(sys.executable + ' {TRITON} add')"
    node.run_alone("-c", parent)
    assert len(list(node.cache.glob("add_*.cubin"))) == 1 and not list(tmp_path.glob("home/.triton/cache/*"))


def test_runtime_that_is_not_chosen_keeps_its_own_cache(tmp_path):
    node = Node(tmp_path)
    assert node.run(TRITON, "add", KCACHE_RUNTIMES="torch, jax") == {}
    assert list(tmp_path.glob("home/.triton/cache/*/add.cubin"))


def test_node_starts_empty_whatever_cache_the_environment_names(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "outside"))
    Node(tmp_path / "node").run_alone(TRITON, "add")
    assert list(tmp_path.glob("node/home/.triton/cache/*/add.cubin")) and not (tmp_path / "outside").exists()


def test_unknown_name(tmp_path, kcache, monkeypatch):
    with pytest.raises(ArgumentError, match="'pytorch' is not a runtime; choose among cupy, "):
        activate(["pytorch"])
    node = Node(tmp_path)
    assert node.run_alone("-c", "print('ran')", KCACHE_RUNTIMES="pytorch") == "ran\n"
    assert node.stderr.startswith("kcache: KCACHE_RUNTIMES: 'pytorch' is not a runtime")


STAND_IN_FOR_CUPY = {
    "cupy/__init__.py": "__version__ = '{version}'",
    "cupy/cuda/__init__.py": "",
    "cupy/cuda/{module}.py": "def _compile_module_with_cache(source): print(source)",
}


@pytest.mark.parametrize(
    ("version", "reason"),
    [
        ("14.0.1", "its version is 14.0.1, and kcache knows 14.1 and later"),
        ("99.0.0", "kernels: cupy.cuda.compiler has no _compile_with_cache_hip"),
    ],
)
def test_runtime_that_does_not_fit_is_reported_and_fails_the_gate_once_it_compiles(tmp_path, version, reason):
    write_all(
        tmp_path,
        {name.format(module="compiler"): text.format(version=version) for name, text in STAND_IN_FOR_CUPY.items()},
    )
    node = Node(tmp_path / "node", PYTHONPATH=tmp_path)
    assert node.run("-c", "import cupy.cuda.compiler", **GATE) == {}
    assert node.stderr.count(f"cupy keeps its own cache: {reason}") == 1
    job = "from cupy.cuda.compiler import _compile_module_with_cache as compile; compile('a'), compile('b')"
    assert node.run("-c", job, status=1, **GATE)["cupy"]["unhooked"] == [reason] and node.stdout == "a\nb\n"


def test_newer_runtime_that_has_moved_its_compiler_fails_the_gate(tmp_path):
    """Nothing is left by which to tell whether it compiles."""
    write_all(
        tmp_path, {name.format(module="moved"): text.format(version="99.0") for name, text in STAND_IN_FOR_CUPY.items()}
    )
    node = Node(tmp_path / "node", PYTHONPATH=tmp_path)
    assert node.run("-c", "import cupy.cuda.moved", status=1, **GATE)["cupy"]["unhooked"]


def test_doctor_says_which_runtime_is_newer_than_tested(tmp_path, kcache, monkeypatch):
    stand_in = """
def _compile_with_cache_cuda(source): ...
def _compile_with_cache_hip(source): ...
class _DiskKernelCacheBackend:
    def load(self, name): ...
    def save(self, name, cubin, source): ...
"""
    files = {"cupy/__init__.py": "__version__ = '99.0'", "cupy/cuda/__init__.py": "", "cupy/cuda/compiler.py": stand_in}
    write_all(tmp_path / "site", files)
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    lines = {line.split()[0]: line for line in kcache("doctor", "--import").stdout.splitlines() if line}
    assert lines["cupy"].endswith("under kcache exec: kernels (newer than tested)")
    assert lines["triton"].endswith("under kcache exec: kernels, modules, autotune, hashes")


def test_doctor_imports_no_runtime_and_gives_a_command_for_missing_bytecode(tmp_path):
    site = tmp_path / "my site"
    files = {f"{package}/__init__.py": "raise SystemExit(9)" for package in ("cupy", "taichi", "jax")}
    for published, package, version in [
        ("cupy_cuda12x", "cupy", "13.6"),
        ("jax", "jax", "99.0"),
        ("jaxtyping", "x", "1"),
    ]:
        files[f"{published}-{version}.dist-info/RECORD"] = f"{package}/__init__.py,,\n"
        files[f"{published}-{version}.dist-info/METADATA"] = f"Name: {published}\nVersion: {version}\n"
    write_all(site, files)
    node = Node(tmp_path / "node", PYTHONPATH=site)

    def survey():
        found = json.loads(node.run_alone("-m", "kernel_cache.cli", "doctor", "--json"))
        return {each["name"]: each for each in found["runtimes"]}, found["notes"]

    runtimes, notes = survey()
    assert (runtimes["cupy"]["version"], runtimes["cupy"]["hooked"]) == ("13.6", None)
    assert runtimes["jax"]["hooked"] == "programs" and runtimes["jax"]["is_newer_than_tested"]
    assert "taichi keeps its own cache: kcache has no adapter for it" in notes
    assert notes[-1].startswith("there is no bytecode for cupy, jax, ")
    subprocess.run(notes[-1].partition("; run: ")[2], shell=True, check=True)
    assert all(each["has_bytecode"] for each in survey()[0].values())


@pytest.mark.parametrize(("version", "is_hooked"), [("0.9", False), ("1.0.3", True), ("1.2rc1", True), ("1.10", False)])
def test_hook_of_another_package_keeps_to_its_oldest_and_newest(monkeypatch, version, is_hooked):
    toy = types.SimpleNamespace(__version__=version, compile=lambda source: "stock")
    monkeypatch.setitem(sys.modules, "toy", toy)
    hook = RuntimeHook("toy", "1.0", "1.2")
    hook.install(lambda module: hook.replace(module, "compile", "source", lambda _original, source: "ours"), toy)
    assert (toy.compile("a"), hook.why_off is None) == ("ours" if is_hooked else "stock", is_hooked)


def test_replacement_of_a_function_with_no_parameters_checks_that_too():
    with pytest.raises(TypeError, match=r"takes \(source\), where kcache expects \(\)"):
        RuntimeHook("toy").replace(types.SimpleNamespace(compile=lambda source: None), "compile", "", print)


def test_builds_are_watched_in_a_module_that_has_no_patch(tmp_path):
    write_all(tmp_path, {"toy/__init__.py": "from . import cache\ndef compile(): ...", "toy/cache.py": ""})
    job = """import kernel_cache, toy
hook = kernel_cache.RuntimeHook("toy", builds_in=["toy:compile"])
hook.around("toy.cache:gone")(lambda original: None)
hook.apply()
"""
    node = Node(tmp_path / "node", PYTHONPATH=tmp_path)
    assert node.run("-c", job, **GATE) == {}
    assert node.run("-c", job + "toy.compile()", status=1, **GATE)["toy"]["unhooked"] == ["toy.cache has no gone"]


def test_child_that_is_forked_while_an_adapter_is_imported_is_hooked(tmp_path):
    job = f"""import os, runpy, sys, threading
parent, importing, forked = os.getpid(), threading.Event(), threading.Event()
def pause(event, arguments):
    if event == "import" and arguments[0].endswith("kit.patch") and os.getpid() == parent:
        importing.set(), forked.wait()
sys.addaudithook(pause)
threading.Thread(target=__import__, args=["triton"]).start()
importing.wait()
if os.fork() == 0:
    runpy.run_path("{TRITON}")["compile_kernel"]("add")
    os._exit(0)
forked.set()
assert os.wait()[1] == 0
"""
    assert Node(tmp_path).run("-c", job)["triton"]["builds"] == 1


def test_patch_gets_arguments_by_name_and_checks_what_it_reads_or_knows(warnings):
    def attempt(patch, **options):
        toy = types.ModuleType("toy")
        toy.compile = lambda source, level=2, *, is_fast=False: (source, level)
        hook = RuntimeHook("toy", feature="kernels")
        hook.around("toy:compile", **options)(patch)
        hook.apply({"toy": toy}), hook.apply({"toy": toy})
        with pytest.raises(TypeError, match="missing 1 required"):
            toy.compile()
        return hook.why_off or toy.compile("a")

    assert attempt(lambda original, level, gone=7: original(level=level + gone)) == ("a", 9)
    assert attempt(lambda original, level: [original(level=9), 1 / 0]) == ("a", 2), (
        "a surprise leaves the call as it was meant"
    )
    assert attempt(lambda original, level: original(gone=1)) == ("a", 2) and "no longer takes gone" in warnings()[-1]
    assert attempt(lambda original, gone: None) == "kernels: compile no longer takes gone"
    assert attempt(lambda original, source: source, knows="level is_fast") == "a"
    assert attempt(lambda original, source: source, knows="level").endswith("is_fast, which kcache does not know")


@pytest.mark.parametrize("moment", ["before", "after"])
def test_surprise_in_a_call_leaves_the_runtime_on_its_own_with_one_warning(warnings, moment):
    calls = []
    runtime = types.SimpleNamespace(compile=lambda source: calls.append(source) or source.upper())

    def replacement(original, source):
        if moment == "after":
            original(source)
        raise AttributeError(f"no such thing {moment}")

    RuntimeHook("toy").replace(runtime, "compile", "source", replacement)
    assert ([runtime.compile("a"), runtime.compile("b")], calls) == (["A", "B"], ["a", "b"])
    assert warnings() == [f"kcache: toy keeps its own cache: AttributeError: no such thing {moment}"]


@pytest.mark.parametrize("error", [SyntaxError, MissError])
def test_runtimes_own_error_and_a_refusal_are_the_programs_to_see(warnings, error):
    def fail(source):
        raise error(source)

    runtime, hook = types.SimpleNamespace(compile=fail), RuntimeHook("toy")
    hook.replace(runtime, "compile", "source", lambda own, source: (own if error is SyntaxError else fail)(source))
    with pytest.raises(error):
        runtime.compile("a")
    assert (hook.why_off, warnings()) == (None, [])


def test_gate_and_report(tmp_path):
    node = Node(tmp_path)
    cold = node.run(TRITON, "add", status=1, **GATE)["triton"]
    assert (cold["builds"], cold["misses"][0]["reason"]) == (1, "absent") and cold["seconds_spent"] > 0
    warm = node.run(TRITON, "add", **GATE)["triton"]
    assert (warm["hits"], warm["seconds_saved"]) == ({"directory": 1}, pytest.approx(cold["seconds_spent"], abs=0.002))
    swallowing = f"import runpy\ntry: runpy.run_path('{TRITON}')['compile_kernel']('matmul')\nexcept Exception: pass"
    assert len(node.run("-c", swallowing, status=1, KCACHE_NO_COMPILE="1", **GATE)["triton"]["refused"]) == 1
    assert "0 builds, 1 refused" in node.stderr
    node.run("-c", "raise SystemExit(7)", status=7, **GATE)
    assert json.loads((tmp_path / "report.json").read_text()) == {
        "status": 7,
        "compiled_nothing": True,
        "failures": [],
        "runtimes": {},
    }


def test_nested_compiles_count_once(root, tmp_path):
    log = RunLog(str(tmp_path))
    for runtime, start, end in [("triton", 2, 5), ("triton", 4, 6), ("torch", 0, 10), ("jax", 20, 21)]:
        log.add(BUILD, runtime, "k", at=end, seconds=end - start)
    report = by_runtime(read_events(log))
    assert {name: did["seconds_spent"] for name, did in report.items()} == {"jax": 1, "torch": 6, "triton": 4}

    cache = KernelCache(root)
    cache.tiers.clock = cache.tiers.counters._clock = clock = JumpingClock()
    toy = RuntimeCache("toy", cache)
    with cache.reserve(toy.key("outer", {})) as outer:
        clock.sleep(10)
        with cache.reserve(toy.key("inner", {})) as inner:
            clock.sleep(30)
            packs = [inner.store(toy.pack("inner", b"1"))]
        packs.append(outer.store(toy.pack("outer", b"2")))
    assert [round(pack.build_ms, -4) for pack in packs] == [30_000, 10_000]


def test_hash_of_a_runtime_is_remembered_until_a_file_changes(cache, tmp_path):
    write_all(tmp_path, {"toy/deep/a.py": "1"})
    toy, worked_out = RuntimeCache("toy", cache), []

    def answer():
        return toy.remembered("hash", str(tmp_path / "toy"), lambda: worked_out.append(1) or str(len(worked_out)))

    assert [answer(), answer()] == ["1", "2"], "a file that is so new could change again and keep its times"
    cache.tiers.clock = JumpingClock(ahead=10)
    assert [answer(), answer()] == ["3", "3"]
    before = (tmp_path / "toy/deep/a.py").stat()
    write_all(tmp_path, {"toy/deep/a.py": "2"})
    os.utime(tmp_path / "toy/deep/a.py", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert answer() == "4"


def test_hash_of_a_runtime_is_shared_between_hosts_whose_files_have_the_same_bytes(tmp_path):
    worked_out, numbers = [], itertools.count()

    def answer_on_a_new_host(files, ahead=10, meanwhile=None):
        host = tmp_path / f"host{next(numbers)}"
        write_all(host / "toy", files)

        def work_out():
            write_all(host / "toy", meanwhile or {})
            worked_out.append(host)
            return str(len(worked_out))

        with KernelCache(host / "cache", remote=f"file://{tmp_path}/remote", strict=True) as cache:
            cache.tiers.clock = JumpingClock(ahead=ahead)
            answer = RuntimeCache("toy", cache).shared("hash", str(host / "toy"), work_out, left_out=("bin",))
            assert not any(cache.tiers.counters.totals_of_runtimes().values()), "it is no hit, miss or build"
        return answer

    (tmp_path / "remote").mkdir()
    files = {"deep/a.py": "1", "b.so": "x" * 300_000 + "1"}
    assert answer_on_a_new_host(files, ahead=0) == "1", "a file that is so new could change again and keep its times"
    assert answer_on_a_new_host(files, meanwhile={"deep/a.py": "22"}) == "2"
    assert [answer_on_a_new_host(files), answer_on_a_new_host(files | {"bin/tool": ""})] == ["3", "3"]
    others = [{"b.so": "x" * 300_000 + "2"}, {"deep/a.py": "2"}, {"c.py": ""}]
    assert [answer_on_a_new_host(files | other) for other in others] == ["4", "5", "6"]
    assert answer_on_a_new_host({"deep/b.py": "1", "b.so": files["b.so"]}) == "7"


def test_flashinfer_gets_the_launcher_when_it_is_imported(tmp_path):
    write_all(tmp_path, {f"flashinfer/{name}.py": "" for name in ("__init__", "jit/__init__", "jit/cpp_ext")})
    program = "import os, flashinfer.jit.cpp_ext; print(os.environ['FLASHINFER_NVCC_LAUNCHER'])"
    printed = Node(tmp_path / "node", PYTHONPATH=tmp_path).run_alone("-c", program, KCACHE_RUNTIMES="flashinfer")
    assert printed == f"{os.path.dirname(sys.executable)}/kcache-cc --runtime=flashinfer\n"


def test_exec_says_when_the_jobs_python_has_no_kcache(kcache, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    assert "ran no Python" in kcache("exec", "--", tmp_path / "bare/bin/python", "-c", "").stderr
    assert "ran no Python" not in kcache("exec", "--", sys.executable, "-c", "").stderr
