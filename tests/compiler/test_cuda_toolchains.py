"""nvcc and NVRTC, which compile without a GPU. Nothing here is launched."""

import os
import subprocess

import pytest

from kernel_cache import CompileError, LoadError
from kernel_cache.compiler.build import build_kernel
from kernel_cache.pack.binary.symbols import functions_of

from support.samples import script, source_kernel, write_all


def source(expression, prelude=""):
    return f'{prelude}\nextern "C" __global__ void answer(int *x) {{ x[0] = {expression}; }}\n'


@pytest.fixture(params=["nvcc", "nvrtc"])
def build(request, cache, tmp_path, need, unavailable):
    def run(text, arch="sm_80", **options):
        kernel = source_kernel(tmp_path, text, "answer.cu", compiler=request.param, arch=arch, **options)
        try:
            return build_kernel(kernel, cache)
        except CompileError as error:
            if "there is no NVRTC" in str(error):
                unavailable(str(error))
            raise

    if request.param == "nvcc":
        need("nvcc")
    return run


def test_cubin_records_what_it_needs_and_a_hit_starts_nothing(build, manager, monkeypatch):
    text = source(1, "__device__ void helper() { int unused; }")
    first = build(text, args=["out x: int32[n]", "n: int32"], global_size=["n"], local_size=[64])
    info = first.pack.json_info
    assert (first.pack.suffix, info.processor, info.needs.gpu_archs) == (".cubin", "cuda", ("sm_80",))
    assert (info.global_size, info.local_size) == (("n",), (64,))
    assert "answer" in functions_of(first.pack.binary, ".cubin")
    assert first.warnings.startswith("answer.cu(1): warning")
    monkeypatch.setattr(subprocess, "Popen", None)
    again = build(text, args=["out x: int32[n]", "n: int32"], global_size=["n"], local_size=[64])
    assert (again.compiled, again.pack, again.warnings) == (False, first.pack, first.warnings)
    with pytest.raises(LoadError, match="the binary is for CUDA"):
        manager.load(first.pack)


def test_ptx_follows_its_headers(build, tmp_path, either_way):
    def value():
        result = build(
            source("N", "#include <a.h>"), output="ptx", include_dirs=[tmp_path / "early", tmp_path / "late"]
        )
        assert result.pack.json_info.needs.gpu_archs == ("compute_80",)
        return next(number for number in (1111, 2222, 3333) if b"%d" % number in result.pack.binary), result.compiled

    write_all(tmp_path, {"late/a.h": '#include "n.h"', "late/n.h": "#define N 1111", "early/.keep": ""})
    assert [value(), value()] == [(1111, True), (1111, False)]
    write_all(tmp_path, {"late/n.h": "#define N 2222"})
    assert value() == (2222, True)
    write_all(tmp_path, {"early/a.h": "#define N 3333"})
    assert value() == (3333, True)


def test_defines_stay_text(build, tmp_path):
    text = f'"a, b $(touch {tmp_path}/pwned) `id` \\\\ \\" \'c\'"'
    length = len(text) - 2 - 2 + 1  # its quotes and two escapes go, and a NUL comes
    pack = build(source("7000 + sizeof TEXT"), output="ptx", defines={"TEXT": text}).pack
    assert b"%d" % (7000 + length) in pack.binary
    assert not (tmp_path / "pwned").exists()


def test_failure_shows_the_compilers_words(build):
    with pytest.raises(CompileError, match=r'answer.cu\(2\): error: identifier "oops" is undefined'):
        build(source("oops"))
    with pytest.raises(CompileError, match="so give the whole name"):
        build("namespace ops { __global__ void answer(int *x) {} }")


def test_header_that_only_one_architecture_includes(cache, tmp_path, need, either_way):
    need("nvcc")
    text = source("N", '#if __CUDA_ARCH__ == 800\n#include "old.h"\n#else\n#include "new.h"\n#endif')
    kernel = source_kernel(tmp_path, text, "answer.cu", arch=["sm_80", "sm_90"])
    builds = []
    for old, new in [(1, 1), (2, 1), (2, 2), (1, 1)]:
        write_all(tmp_path, {"old.h": f"#define N {old}", "new.h": f"#define N {new}"})
        builds.append(build_kernel(kernel, cache))
    assert [build.compiled for build in builds] == [True, True, True, False]
    assert len({build.pack.sha256 for build in builds}) == 3
    assert (builds[0].pack.suffix, builds[0].pack.json_info.needs.gpu_archs) == (".fatbin", ("sm_80", "sm_90"))


def test_each_checkout_gets_its_own_system_header_through_nvcc(cache, tmp_path, need, either_way):
    need("nvcc")
    flags = ["-isystem", "../ops/" * 30 + "../third", "-Ia,b"]
    for value in (1111, 2222):
        write_all(tmp_path / str(value), {"third/n.h": f"#define N {value}", "ops/b/m.h": "#include <n.h>"})
        options = {"arch": "compute_80", "flags": flags}
        kernel = source_kernel(tmp_path / str(value) / "ops", source("N", "#include <m.h>"), "answer.cu", **options)
        assert b"%d" % value in build_kernel(kernel, cache).pack.binary


def test_explain_names_both_versions_of_nvcc(kcache, tmp_path, need):
    """The older nvcc is the real one behind a script that gives another version."""
    real = need("nvcc")
    manifest = '[[kernel]]\nsource = "answer.cu"\narch = "sm_80"\ncompiler = "./mynvcc"'
    write_all(tmp_path, {"answer.cu": source(1), "kernels.toml": manifest})
    script(tmp_path / "mynvcc", f'[ "$1" = --version ] && echo "release 1.2, V1.2.3" && exit\nexec {real} "$@"')
    kcache("build")
    script(tmp_path / "mynvcc", f'exec {real} "$@"')
    version = subprocess.check_output([real, "--version"], text=True).partition(", V")[2].split()[0]
    assert kcache("explain").stdout.splitlines()[1:] == [f"  nvcc 1.2.3 -> {version}"]


def test_path_that_nvcc_would_hand_to_a_shell_is_refused(cache, tmp_path, need):
    need("nvcc")
    with pytest.raises(CompileError, match=r"nvcc would misread the \$"):
        build_kernel(source_kernel(tmp_path, source(1), "$(id).cu", entry="answer", arch="sm_80"), cache)


@pytest.mark.parametrize("variable", ["SYSTEM_INCLUDES", "NVCC_APPEND_FLAGS"])
def test_what_nvcc_takes_from_the_environment(cache, tmp_path, need, monkeypatch, either_way, variable):
    need("nvcc")
    kernel = source_kernel(tmp_path, source("N", "#include <n.h>"), "answer.cu", arch="compute_80")
    for value in (1111, 2222):
        write_all(tmp_path, {f"{value}/n.h": f"#define N {value}", "more": f"-I{tmp_path}/{value}"})
        monkeypatch.setenv(variable, f"-I{tmp_path}/{value}" if "INCLUDES" in variable else f"-optf {tmp_path}/more")
        assert b"%d" % value in build_kernel(kernel, cache).pack.binary
    monkeypatch.setenv("POD_NAME", "another")
    assert build_kernel(kernel, cache).compiled == (either_way == "unwatched")


def test_host_compiler_that_is_switched(cache, tmp_path, need, monkeypatch, either_way):
    need("nvcc")
    text = source("N", "#ifdef __clang__\n#define N 1111\n#else\n#define N 2222\n#endif")
    kernel = source_kernel(tmp_path, text, "answer.cu", arch="compute_80", flags=["-ccbin", "c++"])
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    for real, value in (("clang++", b"1111"), ("g++", b"2222")):
        (tmp_path / "c++").unlink(missing_ok=True)
        (tmp_path / "c++").symlink_to(need(real))
        assert value in build_kernel(kernel, cache).pack.binary


def test_line_tables_name_this_checkouts_source(build, cache, tmp_path):
    first = build(source(1), flags=["-lineinfo"])
    assert b"kcache-" not in first.pack.binary and not build(source(1), flags=["-lineinfo"]).compiled
    kernel = source_kernel(
        tmp_path.with_name("other" + tmp_path.name), source(1), "answer.cu", arch="sm_80", flags=["-lineinfo"]
    )
    assert bytes(tmp_path) not in build_kernel(kernel, cache).pack.binary


def test_long_depfile_flags(cache, tmp_path, need):
    need("nvcc")
    flags = ["--generate-dependencies-with-compile", "--dependency-output", "k.d"]
    kernel = source_kernel(tmp_path, source(1), "answer.cu", arch="compute_80", flags=flags)
    assert [build_kernel(kernel, cache).compiled for _ in range(2)] == [True, False]
