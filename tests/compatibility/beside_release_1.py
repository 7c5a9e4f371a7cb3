"""The real release 1 and this tree, each reading what the other wrote. It needs the repository's history."""

import json
import shutil
import zipfile

import pytest

from support.releases import RELEASE_1, Release, real_nvcc
from support.samples import FIXTURES, answer_source, script, write_all

ADAPTERS = {
    "triton": f"""
import os, runpy
os.environ["TRITON_CACHE_MANAGER"] = "kernel_cache.integrations.triton:CacheManager"
runpy.run_path({str(FIXTURES / "triton/kernels.py")!r})["compile_kernel"]("add")""",
    "cuda_core": """
from cuda.core import Program, ProgramOptions
from kernel_cache.integrations.cuda_core import ProgramCache
source = 'extern "C" __global__ void nothing() {}'
Program(source, "c++", ProgramOptions(arch="sm_90")).compile("cubin", cache=ProgramCache())""",
    "pyopencl": """
import pyopencl as cl
from kernel_cache.integrations.pyopencl import build_program
build_program(cl.create_some_context(False), "kernel void one(global int *x) { *x = ONE; }", "-DONE=1")""",
}
BUILDS = {"cpu": ["cpu"], "linked": ["graph", "--link", "ops"], "opencl": ["devices/opencl.toml"], "cuda": ["k.toml"]}
BUILDS |= {"one source": ["devices/cpu.toml"], "one source, linked": ["devices/cpu.toml", "--link", "ops"]}
CUDA = """
[defaults]
source = "cuda/relu.cu"
arch = "sm_90"
entry = "relu_kernel0"
[[kernel]]
name = "by_nvcc"
compiler = "NVCC"
[[kernel]]
name = "by_nvrtc"
compiler = "nvrtc"
"""


@pytest.fixture(scope="module")
def releases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("releases")
    return Release(folder / "old", RELEASE_1), Release(folder / "new")


@pytest.fixture(params=["release 1 writes", "release 1 reads"])
def writer_and_reader(releases, request):
    return releases if request.param == "release 1 writes" else releases[::-1]


@pytest.mark.parametrize("project", BUILDS)
def test_builds_hit_from_a_directory_a_bundle_and_a_remote(writer_and_reader, project, tmp_path, opencl, redis_url):
    writer, reader = writer_and_reader
    sources = shutil.copytree(FIXTURES, tmp_path / "sources")
    (sources / "k.toml").write_text(CUDA.replace("NVCC", real_nvcc()))
    build = ["build", sources / BUILDS[project][0], *BUILDS[project][1:], "--json"]
    remote = {"KCACHE_REMOTE": redis_url}
    built = json.loads(writer.kcache(*build, KCACHE_DIR=tmp_path / "first", **remote))["built"]
    writer.kcache("export", tmp_path / "k.zip", KCACHE_DIR=tmp_path / "first")
    for folder, source in {"first": {}, "a": {"KCACHE_LAYERS": tmp_path / "k.zip"}, "b": remote}.items():
        hits = reader.kcache(*build, KCACHE_DIR=tmp_path / folder, KCACHE_NO_COMPILE=1, KCACHE_STRICT=1, **source)
        assert json.loads(hits)["cached"] == built > 0


@pytest.mark.parametrize("adapter", ADAPTERS)
def test_adapters_entry_under_a_weak_key_no_longer_hits_and_still_copies(releases, adapter, tmp_path, opencl):
    old, new = releases
    cache = {"KCACHE_DIR": tmp_path / "cache", "KCACHE_STRICT": 1}
    for release in (old, new, new):
        release.python("-c", ADAPTERS[adapter], **cache)
    stats = json.loads(new.kcache("stats", "--json", **cache))
    assert (stats["builds"], stats["hits"]["directory"]) == (2, 1)
    new.kcache("export", tmp_path / "k.zip", **cache)
    for release in releases:
        assert json.loads(release.kcache("verify", tmp_path / "k.zip", "--json"))["ok"] == 2


def test_both_write_the_same_bytes(releases, tmp_path):
    """A bundle holds every file of every entry, less the build times."""
    store = """from kernel_cache import *
key, cache = KernelKey("k", {"source": b"text", "arch": 90}), KernelCache()
cache.save_info(key)
cache.insert(key, KernelPack.create("k", b"binary", ".cubin", {"blockDim": 4}, {"ir": b"text"}))"""
    bundles = []
    for release in releases:
        settings = {"KCACHE_DIR": tmp_path / "cache"}
        release.python("-c", store, **settings)
        release.kcache("export", tmp_path / "k.zip", **settings)
        with zipfile.ZipFile(tmp_path / "k.zip") as bundle:
            files = {name: bundle.read(name) for name in bundle.namelist() if name != ".kcache/index"}
        bundles.append(files)
        shutil.rmtree(tmp_path / "cache")
    assert bundles[0] == bundles[1]


@pytest.mark.parametrize("work", ["cpu", "linked"])
def test_both_build_the_same_binaries(releases, work, tmp_path):
    outputs = []
    for number, release in enumerate(releases):
        out = tmp_path / f"out{number}"
        release.kcache("build", FIXTURES / BUILDS[work][0], *BUILDS[work][1:], "--out", out, KCACHE_DIR=out / ".cache")
        outputs.append({path.name: path.read_bytes() for path in out.glob("*.*") if path.is_file()})
    assert outputs[0] == outputs[1] != {}


@pytest.mark.parametrize(
    ("options", "built"),
    [
        ('flags = ["-I{0}/include", "-O3", "-march=native", "-Wl,--as-needed", "-lm"]', 0),
        ('compiler = "clang"\nflags = ["-isystem", "{0}/include", "-include", "n.h"]', 0),
        ('compiler = "./wrapper"\ninclude_dirs = ["include"]', 1),
        ('flags = ["-Iinclude", "-specs=empty.specs"]', 1),
    ],
    ids=["absolute path", "clang", "wrapper", "specs"],
)
def test_record_of_release_1_is_trusted_only_for_a_plain_build(releases, tmp_path, options, built):
    old, new = releases
    manifest = f'[[kernel]]\nsource = "answer.c"\n{options.format(tmp_path)}'
    write_all(tmp_path, {"kernels.toml": manifest, "answer.c": answer_source("N", "#include <n.h>")})
    write_all(tmp_path, {"include/n.h": "#define N 1", "empty.specs": ""})
    script(tmp_path / "wrapper", 'exec cc -O1 "$@"')
    old.kcache("build", tmp_path, KCACHE_DIR=tmp_path / "old")
    old.kcache("export", tmp_path / "k.zip", KCACHE_DIR=tmp_path / "old")
    settings = {"KCACHE_DIR": tmp_path / "new", "KCACHE_LAYERS": tmp_path / "k.zip", "KCACHE_STRICT": 1}
    assert [json.loads(new.kcache("build", tmp_path, "--json", **settings))["built"] for _ in range(2)] == [built, 0]


def test_release_1_checks_the_signature_of_a_watched_build_and_passes_on_the_launchers(releases, tmp_path):
    old, new = releases
    write_all(tmp_path, {"kernels.toml": '[[kernel]]\nsource = "answer.c"', "answer.c": answer_source(1)})
    launch = ["-c", "from kernel_cache.cc.main import main; import sys; main(sys.argv)", "cc", "-c", "answer.c"]
    public = json.loads(new.kcache("keygen", tmp_path / "key", "--json"))["public_key"]
    signing = {"KCACHE_DIR": tmp_path / "new", "KCACHE_SIGNING_KEY": tmp_path / "key", "cwd": tmp_path}
    new.kcache("build", **signing)
    new.python(*launch, **signing)
    old.kcache("export", tmp_path / "k.zip", **signing)
    trusting = {"KCACHE_LAYERS": tmp_path / "k.zip", "KCACHE_TRUSTED_KEYS": public, "KCACHE_NO_COMPILE": 1}
    assert json.loads(old.kcache("build", "--json", cwd=tmp_path, **trusting))["cached"] == 1
    (tmp_path / "answer.o").unlink()
    new.python(*launch, cwd=tmp_path, **trusting)
    assert (tmp_path / "answer.o").exists()


def test_release_1_works_on_a_signed_remote_with_a_jobs_list_and_on_its_bundle(releases, tmp_path, redis_url):
    old, new = releases
    public = json.loads(new.kcache("keygen", tmp_path / "key", "--json"))["public_key"]
    build, trusting = ["build", FIXTURES / "cpu", "--json"], {"KCACHE_TRUSTED_KEYS": public, "KCACHE_STRICT": 1}
    remote = {"KCACHE_REMOTE": redis_url, "KCACHE_JOB": "train"}
    new.kcache(*build, KCACHE_DIR=tmp_path / "a", KCACHE_SIGNING_KEY=tmp_path / "key", **remote)
    assert json.loads(old.kcache("pull", "--json", KCACHE_DIR=tmp_path / "b", **remote, **trusting))["pulled"] == 2
    new.kcache("export", tmp_path / "k.zip", KCACHE_DIR=tmp_path / "b")
    assert b'"built":{' not in (tmp_path / "k.zip").read_bytes()
    hits = old.kcache(*build, KCACHE_DIR=tmp_path / "c", KCACHE_LAYERS=tmp_path / "k.zip", **trusting)
    assert json.loads(hits)["cached"] == 2


def test_both_releases_take_turns_at_filling_one_directory(releases, tmp_path):
    fill = """import os; from kernel_cache import *
cache = KernelCache(max_entries=3000, strict=True)
for _ in range(2100):
    cache.insert(KernelKey("k", {"n": os.urandom(8)}), KernelPack.create("k", b"binary"))"""
    for release in (*releases, *releases):
        release.python("-c", fill, KCACHE_DIR=tmp_path)
    assert 2300 <= len(list(tmp_path.glob("*.json"))) <= 3080


def test_release_1_leaves_alone_a_kernel_whose_args_it_cannot_read(releases, tmp_path):
    old, new = releases
    store = "from kernel_cache import *\n"
    store += "KernelCache().insert('k', KernelPack.create('k', b'x', args=['in x: float8_e5m2[n]']))"
    new.python("-c", store, KCACHE_DIR=tmp_path)
    assert json.loads(old.kcache("prune", "--damaged", "--json", KCACHE_DIR=tmp_path))["removed"] == []


def test_release_1_works_beside_each_new_kind_of_entry(releases, tmp_path):
    old, new = releases
    cache = {"KCACHE_DIR": shutil.copytree(FIXTURES / "format1/release2/directory", tmp_path / "cache")}
    assert json.loads(old.kcache("build", FIXTURES / "cpu", "--json", **cache))["built"] == 2
    assert json.loads(old.kcache("prune", "--damaged", "--force", "--json", **cache))["removed"] == []
    assert json.loads(new.kcache("verify", "--json", **cache))["ok"] == 6
