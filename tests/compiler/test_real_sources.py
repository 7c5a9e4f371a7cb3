"""Sources as their authors write them: C++ names, many kernels to a file, several files to a kernel."""

import json
import os

import numpy as np
import pytest

from kernel_cache import ArgumentError, CompileError, Kernel, KernelManager, KernelMeta, read_manifest
from kernel_cache.compiler.build import build_kernel
from kernel_cache.pack.binary.elf import TYPE_OBJECT, read_header

from support.samples import write_all

OPS = """
typedef float real;
enum Mode { quiet, loud };
namespace ops {
template <class T, int N = 3> KERNEL void fill(T *x) { x[0] = N; }
template <Mode M> KERNEL void mode(float *x) { x[0] = 10 + M; }
KERNEL void plain(float *x) { x[0] = 20; }
}
KERNEL void mangled(float *x) { x[0] = 21; }
static KERNEL void hidden(float *x) { x[0] = 22; }
namespace { KERNEL void unnamed(float *x) { x[0] = 23; } }
KERNEL void both(float *x) { x[0] = 24; }
KERNEL void both(int *x) { x[0] = 25; }
extern "C" KERNEL void in_c(float *x) { x[0] = 26; }
"""
ANSWERS = {
    "ops::fill<float, 4>": 4,
    "ops::fill<real>": 3,
    "ops::fill< float, (8 > 2) + 4 >": 5,
    "ops::mode<loud>": 11,
    "::ops::plain": 20,
    "mangled": 21,
    "hidden": 22,
    "unnamed": 23,
    "both(float *)": 24,
    "in_c": 26,
}


def write_manifest(folder, entries, **defaults):
    lines = ["[defaults]", *(f"{key} = {json.dumps(value)}" for key, value in defaults.items())]
    for number, entry in enumerate(entries):
        lines += ["[[kernel]]", f'name = "k{number}"', f"entry = {json.dumps(entry)}"]
    write_all(folder, {"kernels.toml": "\n".join(lines)})


def compiles(kcache):
    return json.loads(kcache("stats", "--json").stdout)["builds"]


@pytest.mark.parametrize("compiler", ["g++", "clang++"])
@pytest.mark.parametrize("link", [[], ["--link", "ops"]])
def test_cpp_names_share_one_compile(kcache, manager, tmp_path, need, compiler, link, either_way):
    write_all(tmp_path, {"ops.cpp": OPS})
    flags = ["-DKERNEL=", "-std=c++11", "-Wall", "-Wextra", "-Werror", "-Wno-unused-function"]
    write_manifest(
        tmp_path, ANSWERS, source="ops.cpp", compiler=need(compiler), flags=flags, args=["out x: float32[1]"]
    )
    assert f"{len(ANSWERS)} built" in kcache("build", "--out", "out", *link).stdout
    assert compiles(kcache) == 1 + bool(link)
    out, names = KernelMeta("out"), [f"k{number}" for number in range(len(ANSWERS))]
    mods = [manager.load(out["ops"], name) if link else manager.load(out[name]) for name in names]
    assert [mod()[0] for mod in mods] == list(ANSWERS.values())
    assert f"{len(ANSWERS)} cached" in kcache("build", *link).stdout
    if not link:
        assert (mods[0].name, out["k5"].operators[0].op) == ("ops::fill<float, 4>", "k5")
        assert manager.load(out["k0"], "ops::fill<float, 4>")()[0] == 4
        for folder in ("out", "cache"):
            assert len({path.stat().st_ino for path in (tmp_path / folder).glob("*.so")}) == 1


@pytest.mark.parametrize(
    "target",
    [
        {"compiler": "nvcc", "arch": "90-real"},
        {"compiler": "nvcc", "arch": [80, "90-real"]},
        {"compiler": "nvcc", "arch": "90-virtual", "flags": ["-lineinfo"]},
        {"compiler": "nvcc", "arch": "sm_90", "flags": ["-rdc=true"]},
        {"compiler": "nvrtc", "arch": 90},
    ],
    ids=str,
)
def test_cuda_names_find_their_symbols(kcache, tmp_path, need, target):
    need("nvcc")
    write_all(tmp_path, {"ops.cu": OPS.replace("KERNEL", "__global__")})
    write_manifest(tmp_path, ANSWERS, source="ops.cu", **target)
    kcache("build", "--out", "out")
    packs = [KernelMeta("out")[f"k{number}"] for number in range(len(ANSWERS))]
    ends = ["fillIfLi4EEEvPT_", "fillIfLi3EEEvPT_", "fillIfLi5EEEvPT_", "modeIL4Mode1EEEvPf", "_ZN3ops5plainEPf"]
    ends += ["_Z7mangledPf", "6hiddenPf", "7unnamedEPf", "_Z4bothPf", "in_c"]
    assert [pack.json_info.kernel_name[-len(end) :] for pack, end in zip(packs, ends, strict=True)] == ends
    assert (compiles(kcache), len({pack.sha256 for pack in packs})) == (1, 1)
    assert f"{len(ANSWERS)} cached" in kcache("build").stdout


@pytest.mark.parametrize("compiler", ["g++", "clang++", "nvcc", "nvrtc"])
def test_one_wrong_entry_fails_alone(kcache, tmp_path, need, compiler):
    need(compiler.replace("nvrtc", "nvcc"))
    source, keyword = ("ops.cu", "__global__") if compiler.startswith("nv") else ("ops.cpp", "")
    write_all(tmp_path, {source: OPS.replace("KERNEL", keyword)})
    entries = ["ops::fill<nothing>", "ops::fill<int>", "mangld", "ops::fill<void>", "hidden"]
    write_manifest(tmp_path, entries, source=source, compiler=compiler, arch="sm_90")
    kernels = json.loads(kcache("build", "--json", status=1).stdout)["kernels"]
    assert [each["status"] for each in kernels] == ["failed", "built", "failed", "failed", "built"]
    assert "nothing" in kernels[0]["error"] and "no function 'mangld'" in kernels[2]["error"]


def test_source_that_fails_is_compiled_once(kcache, tmp_path):
    write_all(tmp_path, {"ops.cpp": "#error broken"})
    write_manifest(tmp_path, ["a", "b<1>", "c"], source="ops.cpp")
    result = kcache("build", status=1)
    assert "3 failed" in result.stdout and result.stderr.count("error: #error broken") == 1


@pytest.mark.parametrize(
    "entry", ["f<1>; int g", "f<1", "f<>>", "f</*", 'f<"x">', "f<1>\n#if", "1f<2>", "a b", "f<{}>"]
)
def test_entry_is_only_ever_a_name(entry):
    with pytest.raises(ArgumentError, match="is not the name of a function"):
        Kernel.from_file("ops.cpp", entry=entry)


def test_variants_fill_a_template(kcache, manager, tmp_path):
    manifest = """[[kernel]]
        source = "ops.cpp"
        name = "fill"
        entry = "ops::fill<T, N>"
        args = ["out x: T[N + 1]"]
        variants = { T = ["float", "int"], N = [1, 2] }"""
    write_all(tmp_path, {"ops.cpp": OPS.replace("KERNEL", ""), "kernels.toml": manifest})
    results = {kernel.name: manager.load(kernel)() for kernel in read_manifest(tmp_path)}
    assert {name: (str(x.dtype), x.size, x[0]) for name, x in results.items()} == {
        "fill_float_1": ("float32", 2, 1),
        "fill_float_2": ("float32", 3, 2),
        "fill_int_1": ("int32", 2, 1),
        "fill_int_2": ("int32", 3, 2),
    }
    manager.cache.close()
    assert compiles(kcache) == 1


def test_shared_binary_follows_its_headers_and_is_repaired(kcache, cache, tmp_path, outcome):
    source = '#include "n.h"\nvoid a(int *x) { *x = N; }\nvoid b(int *x) { *x = -N; }'
    write_all(tmp_path, {"two.c": source, "n.h": "#define N 1"})

    def answers():
        return [outcome(Kernel.from_file("two.c", name=name, args=["out x: int32[1]"]))[0] for name in "ab"]

    assert answers() == [1, -1]
    write_all(tmp_path, {"n.h": "#define N 2"})
    assert answers() == [2, -2]
    for path in (tmp_path / "cache").glob("a_*.so"):
        os.truncate(path, 100)
    assert answers() == [2, -2]
    cache.close()
    assert compiles(kcache) == 3


def test_binary_that_the_loader_rejected_is_not_shared(cache, tmp_path):
    write_all(tmp_path, {"two.c": "void a(void) {}\nvoid b(void) {}"})
    write_manifest(tmp_path, ["a", "b"], source="two.c")
    first, second = read_manifest(tmp_path)
    build_kernel(first, cache)
    shared = build_kernel(second, cache)
    cache.invalidate(shared.pack.name, shared.pack)
    assert shared.donor is not None and build_kernel(second, cache).donor is None


@pytest.mark.parametrize("link", [[], ["--link", "ops"]])
def test_several_sources_in_c_and_cpp(kcache, manager, tmp_path, link, either_way):
    main = 'extern "C" int helper(void);\ntemplate <int N> void answer(int *x) { *x = N + helper(); }'
    write_all(
        tmp_path, {"main.cpp": main, "lib/helper.c": '#include "n.h"\nint helper(void) { int new = N; return new; }'}
    )
    write_manifest(
        tmp_path,
        ["answer<10>"],
        source=["main.cpp", "lib/helper.c"],
        flags=["-std=c++17", "-std=c99", "-Werror"],
        args=["out x: int32[1]"],
    )
    for number, status in ((1, "1 built"), (1, "1 cached"), (2, "1 built")):
        write_all(tmp_path, {"lib/n.h": f"#define N {number}"})
        assert status in kcache("build", "--out", "out", *link).stdout
        assert manager.load(KernelMeta("out")["ops" if link else "k0"])()[0] == 10 + number


def test_linked_kernel_may_have_the_name_of_another_function(kcache, manager, tmp_path):
    source = """namespace ops { template <int N> void fill(int *x) { *x = N; } }
        void fill(int *x) { *x = -7; }
        int fill(float *) { return 0; }
        extern "C" void scale(int *x) { *x = 1; }
        extern "C" void scale_v2(int *x) { *x = 2; }"""
    entries = {"fill": "ops::fill<4>", "plain": "fill(int *)", "scale": "scale_v2", "old": "scale", "again": "scale"}
    tables = "".join(f'[[kernel]]\nname = "{name}"\nentry = "{entry}"\n' for name, entry in entries.items())
    manifest = f'[defaults]\nsource = "k.cpp"\nargs = ["out x: int32[1]"]\n{tables}'
    write_all(tmp_path, {"k.cpp": source, "kernels.toml": manifest})
    kcache("build", "--link", "all", "--out", "out")
    assert [manager.load(KernelMeta("out")["all"], name)()[0] for name in entries] == [4, -7, 2, 1, 1]
    write_all(tmp_path, {"kernels.toml": f'{manifest}[[kernel]]\nname = "new"\nentry = "again"'})
    assert "no function 'again'" in kcache("build", "--link", "all", status=1).stderr


def test_device_function_is_no_kernel(cache, tmp_path, need):
    write_all(tmp_path, {"k.cu": "__device__ __noinline__ int dev(int) { return 1; }\n__global__ void k() { dev(1); }"})
    with pytest.raises(CompileError, match="no function 'dev'"):
        build_kernel(
            Kernel.from_file(tmp_path / "k.cu", entry="dev", compiler=need("nvcc"), arch=80, flags=["-G"]), cache
        )


def test_device_link(cache, tmp_path, need):
    need("nvcc")
    caller = 'extern __device__ int helper();\nextern "C" __global__ void answer(int *x) { *x = helper(); }'
    write_all(tmp_path, {"k.cu": caller, "lib/k.cu": "__device__ int helper() { return 1; }"})

    def build(*sources, **options):
        kernel = Kernel.from_file(list(sources), root=tmp_path, **{"name": "answer", "arch": "sm_90"} | options)
        return build_kernel(kernel, cache).pack

    assert read_header(build("k.cu", "lib/k.cu").binary).file_type != TYPE_OBJECT
    assert build("k.cu", "lib/k.cu", arch=[80, 90]).json_info.needs.gpu_archs == ("sm_80", "sm_90")
    for options, cause in (
        ({}, "Undefined reference"),
        ({"output": "ptx"}, "_Z6helperv is not defined"),
        ({"compiler": "nvrtc"}, "the cubin is relocatable"),
    ):
        with pytest.raises(CompileError, match=cause):
            build("k.cu", flags=["-rdc=true"], **options)
    with pytest.raises(CompileError, match="no function 'answr'; did you mean 'answer'"):
        build("k.cu", "lib/k.cu", name="answr", arch=["sm_80", "sm_90"])
    with pytest.raises(CompileError, match="cannot make PTX"):
        build("k.cu", "lib/k.cu", arch="compute_90")


def test_language_overrides_the_suffix(outcome, tmp_path):
    source = "#ifdef __cplusplus\n#define N 2\n#else\n#define N 1\n#endif\nvoid answer(int *x) { *x = N; }"
    write_all(tmp_path, {"answer.c": source, "answer.inc": source})
    for file, language, expected in (("answer.c", None, 1), ("answer.c", "CXX", 2), ("answer.inc", "c", 1)):
        kernel = Kernel.from_file(tmp_path / file, language=language, compiler="gcc", args=["out x: int32[1]"])
        assert outcome(kernel)[0] == expected
    manifest = '[defaults]\nlanguage = "opencl"\n[[kernel]]\nsource = "a.c"\n[[kernel]]\nsource = "b.opencl"'
    write_all(tmp_path, {"kernels.toml": manifest})
    assert [kernel.language for kernel in read_manifest(tmp_path)] == ["c", "opencl"]


@pytest.mark.parametrize(
    ("given", "archs", "output"),
    [
        ({"arch": 80}, ("compute_80", "sm_80"), "fatbin"),
        ({"arch": "80", "output": "cubin"}, ("sm_80",), "cubin"),
        ({"arch": "90a-real"}, ("sm_90a",), "cubin"),
        ({"arch": "80-real;90-virtual"}, ("compute_90", "sm_80"), "fatbin"),
        ({"arch": "all-major"}, ("all-major",), "fatbin"),
        ({"arch": ["native", "80-real"]}, ("sm_80", "sm_86"), "fatbin"),
        ({"arch": "native"}, ("sm_86",), "cubin"),
    ],
)
def test_architectures_as_cmake_spells_them(given, archs, output):
    kernel = Kernel.from_file("k.cu", **given)
    kernel = kernel.for_architecture("sm_86") if "native" in kernel.arch else kernel
    assert (kernel.arch, kernel.output) == (archs, output)


def test_opencl_files_in_raw_strings_share_a_program(kcache, cache, tmp_path, opencl, either_way):
    common = '// For the host\'s #include.\r\nR"(\r\n#define N 7\r\n)"\r\n'
    kernels = "".join(f"kernel void {name}(global int *x) {{ *x = N + {at}; }}\n" for at, name in enumerate("ab"))
    write_all(tmp_path, {"common.opencl": common, "two.opencl": kernels})
    sources, args = ["common.opencl", "two.opencl"], ["out x: int32[1]"]
    write_manifest(tmp_path, "ab", source=sources, language="opencl", args=args, global_size=[1])
    kcache("build")
    assert compiles(kcache) == 1
    assert [KernelManager(opencl, cache).load(kernel)()[0] for kernel in read_manifest(tmp_path)] == [7, 8]
    assert np.array_equal(json.loads(kcache("run", "k1", "--json").stdout)["outputs"][0]["first"], [8])
