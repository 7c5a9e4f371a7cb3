"""Inductor's own steps for a GPU kernel, which need no GPU. Nothing is launched, and a GPU's name is a stand-in."""

import hashlib
import json
import os
import shutil

from support.nodes import builds
from support.samples import FIXTURES

GATE = {"options": ["--fail-on-miss"]}
INDUCTOR_TRITON = FIXTURES / "runtimes/inductor_triton.py"


def test_static_launcher_bundler_and_autotune_results(node):
    first = node()
    assert builds(first.run(INDUCTOR_TRITON, "cold")) == 2
    node(KCACHE_LAYERS=first.export()).run(INDUCTOR_TRITON, "warm", **GATE)


def test_inductor_kernel_from_before_kcache_is_compiled_and_shared(node):
    first = node()
    first.run_alone(INDUCTOR_TRITON, "cold")
    assert builds(first.run(INDUCTOR_TRITON, "warm")) == 1
    # Nobody knows which GPU the old autotune result is for, so it stays on its node.
    assert node(KCACHE_LAYERS=first.export()).run(INDUCTOR_TRITON, "cold")["triton"]["builds"] == 0


def test_damage_in_inductors_folder_is_neither_used_nor_shared(node, tmp_path):
    first = node()
    first.run_alone(INDUCTOR_TRITON, "cold")
    (cubin,), (autotuned,) = (list(first.folder.rglob(pattern)) for pattern in ("*.cubin", "*.best_config"))
    whole = cubin.read_bytes()
    os.truncate(cubin, 100), os.truncate(autotuned, 10)
    assert builds(first.run(INDUCTOR_TRITON, "cold", "--bundle-to", tmp_path / "kernels")) == 2
    assert whole in (tmp_path / "kernels").read_bytes()
    node(KCACHE_LAYERS=first.export()).run(INDUCTOR_TRITON, "warm", **GATE)


def test_inductor_kernel_that_came_with_a_graph_is_not_compiled(node, tmp_path):
    node().run_alone(INDUCTOR_TRITON, "cold", "--bundle-to", tmp_path / "kernels")
    did = node().run(INDUCTOR_TRITON, "cold", "--unpack-from", tmp_path / "kernels")
    assert did["triton"]["builds"] == 0 and not did["torch"]["unhooked"]


def test_autotune_results_do_not_cross_models_of_gpu(node, tmp_path):
    for model, autotuning in (("NVIDIA H100", "cold"), ("NVIDIA H200", "cold"), ("NVIDIA H100", "warm")):
        did = node(KCACHE_REMOTE=f"file://{tmp_path}/remote").run(INDUCTOR_TRITON, autotuning, "--model", model)
        assert not did["torch"]["unhooked"]


def test_graphs_tuner_needs_no_folder_of_its_builder_and_runs_the_entrys_binary(node, tmp_path):
    builder, other = node(), node(TORCHINDUCTOR_CACHE_DIR=tmp_path / "inductor")
    builder.run(INDUCTOR_TRITON, "cold", "--bundle-to", tmp_path / "kernels")
    right = sorted(hashlib.sha256(path.read_bytes()).hexdigest() for path in builder.cache.glob("*.cubin"))
    shutil.rmtree(builder.folder)
    builder.folder.write_text("a file, so that not even root can make the folder again")

    for _ in range(2):
        other.run(INDUCTOR_TRITON, "any", "--unpack-from", tmp_path / "kernels", "--use-tuner")
        assert json.loads(other.stdout) == right
        (cubin,) = (tmp_path / "inductor").rglob("*.cubin")
        cubin.write_bytes(b"what another program has left under this name")


def test_kernels_of_a_graph_that_has_hit_can_be_saved_in_an_aot_artifact(node, tmp_path):
    node().run(INDUCTOR_TRITON, "cold", "--bundle-to", tmp_path / "graph")
    hit, loading = node(), node()
    hit.run(
        INDUCTOR_TRITON, "any", "--unpack-from", tmp_path / "graph", "--save-again", tmp_path / "aot", "--use-tuner"
    )
    loading.run(INDUCTOR_TRITON, "any", "--unpack-from", tmp_path / "aot", "--use-tuner")
    assert json.loads(loading.stdout) == json.loads(hit.stdout) != []
