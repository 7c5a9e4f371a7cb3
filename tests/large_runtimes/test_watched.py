"""Real runtimes that have no adapter: the gate names each one that compiles, whatever its own cache holds.

`make test-runtimes` has those of `IN_CI`. `make test-compilers` has PyTensor, and names it in the variable WATCHED.
"""

import importlib.util
import json
import os

import pytest

from kernel_cache.integrations.adapters.table import RUNTIMES

from support.watched_programs import NEED_A_GPU, write_programs

GATE = {"options": ["--fail-on-miss"]}
IN_CI = ("taichi", "pyopencl")
CHOSEN = os.environ.get("WATCHED", "").split() or IN_CI
# For these, kcache cannot tell whether their own cache has the kernel.
REFUSED_WHEN_WARM = ("pyopencl", "taichi")


def files_of(node):
    return {path: path.read_bytes() for path in (node.folder / "home").rglob("*") if path.is_file()}


def check_gate(node, tmp_path, name):
    importing, compiling = write_programs(tmp_path, name)
    warm = node()
    warm.run_alone(compiling)
    before = files_of(warm)

    assert warm.run(importing, **GATE) == {}
    report = warm.run(compiling, status=1, **GATE)
    assert report[name]["unhooked"] == ["kcache has no adapter for it"]
    assert name in warm.stderr.splitlines()[-1].partition("; not cached: ")[2]
    assert f"--fail-on-miss: {name}: it compiled outside kcache" in warm.stderr
    assert files_of(warm) == before
    return warm


@pytest.mark.parametrize("name", CHOSEN)
def test_compile_fails_the_gate_and_is_refused_under_no_compile(node, tmp_path, name):
    warm = check_gate(node, tmp_path, name)
    compiling, forbidden = tmp_path / "compiling.py", {"KCACHE_NO_COMPILE": "1"}
    if name not in REFUSED_WHEN_WARM:
        assert warm.run(compiling, **forbidden) == {}

    empty = node()
    assert empty.run(compiling, status=1, **forbidden)[name]["refused"]
    assert f"{name}: a kernel is not cached (kcache has no adapter for it), and KCACHE_NO_COMPILE" in " ".join(
        empty.stderr.split()
    )
    stats = json.loads(empty.run_alone("-m", "kernel_cache.cli", "stats", "--json"))
    assert stats["runtimes"][name]["refused"] > 0


@pytest.mark.gpu
@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize("name", NEED_A_GPU)
def test_compile_on_a_gpu_fails_the_gate(node, tmp_path, name):
    if not importlib.util.find_spec(RUNTIMES[name].package or "torch"):
        pytest.skip(f"{name} is not installed")
    check_gate(node, tmp_path, name)
