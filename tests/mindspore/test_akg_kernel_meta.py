"""Real MindSpore on the CPU writes AKG kernels, and reads directories that kcache wrote."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from kernel_cache import KernelMeta

from support.samples import FIXTURES

FOLDER = "akg_kernel_meta"


def run_model(folder):
    """Run the model in `folder`, and return its inputs and results."""
    os.makedirs(folder, exist_ok=True)
    command = [sys.executable, FIXTURES / "mindspore/model.py", "results.npz"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-3000:]
    with np.load(Path(folder, "results.npz")) as saved:
        return dict(saved)


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    return folder / FOLDER, run_model(folder)


def check_accepted(folder, expected):
    """MindSpore writes a kernel's files whenever it compiles it, so untouched files mean that it hit."""

    def stamps():
        return {path.name: (path.stat().st_ino, path.stat().st_mtime_ns) for path in Path(folder, FOLDER).iterdir()}

    before = stamps()
    np.testing.assert_equal(run_model(folder), expected)
    assert stamps() == before


@pytest.mark.parametrize("route", ["add", "bundle", "remote"])
def test_restored_directory_is_accepted(kcache, first_run, tmp_path, route):
    origin, expected = first_run
    copy, remote = f"node/{FOLDER}", ["--remote", f"file://{tmp_path}/remote"]
    send, receive = {
        "add": (["verify"], ["add", origin]),
        "bundle": (["export", "kernels.zip"], ["import", "kernels.zip"]),
        "remote": (["push", *remote], ["pull", *remote]),
    }[route]
    kcache(*send, "--dir", origin)
    kcache(*receive, "--dir", copy)
    assert kcache("diff", origin, copy).stdout == "4 the same, 0 different\n"
    check_accepted("node", expected)


def test_repaired_directory_is_accepted(kcache, first_run):
    origin, expected = first_run
    kcache("export", "kernels.zip", "--dir", origin)
    copy = Path(shutil.copytree(origin, f"node/{FOLDER}"))
    for name, suffix in zip(KernelMeta(copy), (".json", ".so", ".o"), strict=False):
        (path := copy / (name + suffix)).chmod(0o644)
        os.truncate(path, 100)
    assert kcache("verify", copy, status=1).stdout.endswith(" 3 damaged\n")
    assert kcache("import", "kernels.zip", "--dir", copy).stdout.startswith("3 imported")
    kcache("diff", origin, copy)
    check_accepted("node", expected)


def test_pruned_kernel_is_compiled_again_beside_restored_ones(kcache, first_run):
    origin, expected = first_run
    copy = Path("node", FOLDER)
    kcache("add", origin, "--dir", copy)
    os.truncate(copy / f"{next(iter(KernelMeta(copy)))}.json", 100)
    kcache("prune", "--damaged", "--force", "--dir", copy)
    assert kcache("verify", copy).stdout.startswith("3 ok")
    np.testing.assert_equal(run_model("node"), expected)
    assert kcache("verify", copy).stdout.startswith("4 ok")


@pytest.mark.parametrize("is_restored", [False, True])
def test_kernels_give_mindspores_results_through_the_manager(kcache, manager, first_run, is_restored):
    origin, expected = first_run
    kcache("export", "kernels.zip", "--dir", origin)
    meta, x, y = KernelMeta("kernels.zip" if is_restored else origin), expected["x"], expected["y"]
    for op, result, inputs in [
        ("Fused_Mul_Add_Exp_Sub_fusion", "elementwise", (x, y)),
        ("Fused_Mul_Add_ReduceSum_fusion", "row_sums", (x, y)),
        ("Fused_Add_Sqrt_Mul_fusion", "broadcast", (x, y[0])),
        ("Fused_Mul_Add_fusion", "update", (y, x)),
    ]:
        np.testing.assert_array_equal(manager.load(meta.select(op))(*inputs), expected[result])
