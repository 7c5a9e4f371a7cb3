"""No value of a variable gets into a directory, a remote or a bundle. The values here are made up."""

import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from support.samples import answer_source, script, write_all

SECRET = 'made-up-"7f3a91c4"'
PLAIN_SECRET = "made_up_5be20d17"
CHATTY = 'echo "signing in with $SERVICE_PASSWORD" >&2; env >&2; exec {} "$@"'


@pytest.fixture
def leaks(kcache, tmp_path, monkeypatch, root):
    """Set two secrets and a remote, and return a function that lists the stored files that hold either."""
    monkeypatch.setenv("SERVICE_PASSWORD", SECRET)
    monkeypatch.setenv("SERVICE_TOKEN", PLAIN_SECRET)
    monkeypatch.setenv("KCACHE_REMOTE", f"file://{tmp_path}/remote")
    monkeypatch.setenv("KCACHE_JOB", "nightly")

    def search():
        kcache("export", "bundle.zip")
        folders = (root, tmp_path / "remote")
        stored = {str(path): path.read_bytes() for each in folders for path in each.rglob("*") if path.is_file()}
        with zipfile.ZipFile("bundle.zip") as bundle:
            stored |= {name: bundle.read(name) for name in bundle.namelist()}
        assert any(name.startswith(str(tmp_path / "remote")) for name in stored)
        return [name for name, data in stored.items() if b"7f3a91c4" in data or b"5be20d17" in data]

    return search


def build(kcache, **options):
    lines = (f"{name} = {json.dumps(value)}" for name, value in options.items())
    Path("kernels.toml").write_text("\n".join(["[[kernel]]", *lines]))
    (kernel,) = json.loads(kcache("build", "--json").stdout)["kernels"]
    return kernel


def launch(*command):
    launcher = Path(sys.executable).with_name("kcache-cc")
    return subprocess.run([launcher, *command], check=True, capture_output=True, text=True).stderr


@pytest.mark.parametrize("toolchain", ["cc", "nvcc", "nvrtc", "opencl"])
def test_each_toolchain_stores_no_value(kcache, leaks, tmp_path, need, request, toolchain):
    name, source = {
        "cc": ("answer.c", answer_source(1)),
        "opencl": ("answer.cl", "kernel void answer(global int *x) { *x = 1; }"),
    }.get(toolchain, ("answer.cu", 'extern "C" __global__ void answer(int *x) { *x = 1; }'))
    write_all(tmp_path, {name: source})
    options = {"source": name, "env": ["SERVICE_PASSWORD"], "flags": [f"-DUNUSED={PLAIN_SECRET}"], "arch": "sm_80"}
    if toolchain == "opencl":
        request.getfixturevalue("opencl")
    else:
        options["compiler"] = "nvrtc" if toolchain == "nvrtc" else need(toolchain)
    assert build(kcache, **options)["uncached"] is None
    assert leaks() == []


def test_what_a_wrapper_prints_is_masked(kcache, leaks, tmp_path):
    write_all(tmp_path, {"answer.c": answer_source(1), ".env": f"SERVICE_TOKEN={PLAIN_SECRET}"})
    wrapper = script(tmp_path / "wrapper", f". {tmp_path}/.env; {CHATTY.format('cc')}")
    build(kcache, source="answer.c", compiler=wrapper)
    again = build(kcache, source="answer.c", compiler=wrapper)
    assert again["status"] == "cached" and "signing in with <SERVICE_PASSWORD " in again["warnings"]
    command = [wrapper, f"-DUNUSED={PLAIN_SECRET}", "-c", "answer.c"]
    assert SECRET in launch(*command)
    assert "signing in with <SERVICE_PASSWORD " in launch(*command)
    assert leaks() == []


def test_word_that_only_looks_like_a_value_is_left_alone(kcache, tmp_path, monkeypatch):
    monkeypatch.setenv("OWN_LOG_LEVEL", "warning")
    monkeypatch.setenv("OWN_PROJECT", "answer")
    write_all(tmp_path, {"answer.c": answer_source(1, "#warning old")})
    kernel = build(kcache, source="answer.c", compiler=script(tmp_path / "wrapper", 'exec cc "$@"'))
    assert kernel["uncached"] is None and "answer.c:1:2: warning" in kernel["warnings"]


TOOLS = {
    "binary": 'echo "$SERVICE_TOKEN" > out.bin; : > log',
    "extra output": "echo code > out.bin; env | grep PASSWORD > log",
    "path that is looked for": 'test -e "/$SERVICE_TOKEN"; echo code > out.bin; : > log',
}


@pytest.mark.parametrize("where", TOOLS)
def test_result_that_holds_a_value_is_not_cached(kcache, leaks, tmp_path, where):
    write_all(tmp_path, {"answer.c": answer_source(1)})
    build(kcache, source="answer.c")
    options = {
        "source": "answer.c",
        "command": [script(tmp_path / "tool", TOOLS[where])],
        "outputs": ["out.bin", "log"],
    }
    assert build(kcache, **options)["uncached"].startswith("it holds the value of the variable SERVICE_")
    assert leaks() == []


def test_object_into_which_a_wrapper_compiles_a_value_is_not_cached(kcache, leaks, tmp_path):
    write_all(tmp_path, {"answer.c": answer_source(1), "key.c": "const char *key = KEY;"})
    launch("cc", "-c", "answer.c")
    launch(script(tmp_path / "wrapper", 'exec cc "-DKEY=\\"$SERVICE_TOKEN\\"" "$@"'), "-c", "key.c")
    assert os.fsencode(PLAIN_SECRET) in Path("key.o").read_bytes()
    assert leaks() == []


def test_variable_that_a_kernel_names_may_be_compiled_in(kcache, tmp_path, monkeypatch):
    monkeypatch.setenv("BOARD", "Ascend910B3")
    write_all(tmp_path, {"op.dsl": ""})
    options = {
        "command": [script(tmp_path / "tool", "echo $BOARD > out.bin")],
        "outputs": ["out.bin"],
        "env": ["BOARD"],
    }
    assert [build(kcache, source="op.dsl", **options)["status"] for _ in range(2)] == ["built", "cached"]
