"""Switching adapters on, their guards, and the report of a job. The large runtimes have a test group of their own."""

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


@pytest.mark.parametrize(
    ("version", "caching", "reason"),
    [
        ("9.0.0", "", "its version is 9.0.0, and kcache knows"),
        (
            "0.68.0",
            "class Cache:\n    def load_overload(self, key, more): ...\nNullCache = Cache",
            "load_overload takes (self key more)",
        ),
    ],
)
def test_runtime_that_is_not_recognised_is_left_alone_and_fails_the_gate(tmp_path, version, caching, reason):
    files = {"numba/__init__.py": f"__version__ = '{version}'", "numba/core/__init__.py": ""}
    write_all(tmp_path, files | {"numba/core/caching.py": f"_hash_source_file = None\n{caching}"})
    node = Node(tmp_path / "node", PYTHONPATH=tmp_path)
    (problem,) = node.run("-c", "import numba.core.caching")["numba"]["unhooked"]
    assert reason in problem and node.stderr.count("numba keeps its own cache") == 1
    node.run("-c", "import numba.core.caching", status=1, **GATE)


@pytest.mark.parametrize("moment", ["before", "after"])
def test_surprise_in_a_call_leaves_the_runtime_on_its_own_with_one_warning(warnings, moment):
    calls = []
    runtime = types.SimpleNamespace(compile=lambda source: calls.append(source) or source.upper())

    def replacement(original, source):
        if moment == "after":
            original(source)
        raise AttributeError("no such thing")

    RuntimeHook("toy").replace(runtime, "compile", "source", replacement)
    assert ([runtime.compile("a"), runtime.compile("b")], calls) == (["A", "B"], ["a", "b"])
    assert warnings() == ["kcache: toy keeps its own cache: AttributeError: no such thing"]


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
    assert json.loads((tmp_path / "report.json").read_text()) == {"status": 7, "compiled_nothing": True, "runtimes": {}}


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


def test_flashinfer_gets_the_launcher_when_it_is_imported(tmp_path):
    write_all(tmp_path, {f"flashinfer/{name}.py": "" for name in ("__init__", "jit/__init__", "jit/cpp_ext")})
    program = "import os, flashinfer.jit.cpp_ext; print(os.environ['FLASHINFER_NVCC_LAUNCHER'])"
    printed = Node(tmp_path / "node", PYTHONPATH=tmp_path).run_alone("-c", program, KCACHE_RUNTIMES="flashinfer")
    assert printed == f"{os.path.dirname(sys.executable)}/kcache-cc --runtime=flashinfer\n"


def test_gate_fails_if_the_jobs_python_has_no_kcache(kcache, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    failed = kcache("exec", "--fail-on-miss", "--", tmp_path / "bare/bin/python", "-c", "", status=1)
    assert "--fail-on-miss: " in failed.stderr and "ran no Python that has kcache" in failed.stderr
    assert "ran no Python" in kcache("exec", "--", tmp_path / "bare/bin/python", "-c", "").stderr
    assert "ran no Python" not in kcache("exec", "--fail-on-miss", "--", sys.executable, "-c", "").stderr
