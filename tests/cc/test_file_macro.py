"""`__FILE__` ties a result to its checkout if it was expanded, whether or not the output shows the path."""

import pytest

from kernel_cache import Kernel, KernelManager

from support.cc import LAUNCHER, behaviour, run
from support.samples import script, write_all

# The compiler turns this name into a number.
USE = "int length(void) { return sizeof(%s); }"
NEVER_LOGS = '#include <stdio.h>\n#include <stdlib.h>\nvoid f(void) { if (0) fprintf(stderr, "%s", __FILE__); }'
EXPANDED = {
    "by a library's macro": ("k.c", "#include <logs.h>\n" + USE % "WHERE", []),
    "by a flag": ("k.c", USE % "HERE", ["-DHERE=__FILE__"]),
    "from pasted tokens": ("k.c", "#define JOIN(a, b) a##b\n" + USE % "JOIN(__FI, LE__)", []),
    "beside a map of another folder": ("k.c", USE % "__FILE__", ["-ffile-prefix-map={build}=."]),
    "under a map of half a name": ("k.c", USE % "__FILE__", ["-ffile-prefix-map={tmp}/check=."]),
    "by the compiler itself": ("k.cpp", "constexpr int n = __builtin_strlen(__builtin_FILE()); int m = n;", []),
    "under a flag that changes -E": ("k.c", USE % "__FILE__", ["-fdirectives-only"]),
    "under a flag that only -E heeds": ("k.c", USE % "__FILE__", ["-dM"]),
    "after a call that is never made": ("k.c", "int f(int x) { if (0) f(x); return sizeof(__FILE__); }", []),
}
UNUSED = {
    "in a macro that is off": ("k.c", "#ifdef TRACING\nchar *name = __FILE__;\n#endif\nint x;", []),
    "in a call that is never made": ("k.c", NEVER_LOGS, []),
    "under a map": ("k.c", USE % "__FILE__", ["-fmacro-prefix-map={checkout}=."]),
}


def build_in_two_checkouts(tmp_path, compiler, name, source, flags):
    write_all(tmp_path, {"env/site-packages/logs/logs.h": "#define WHERE __FILE__"})
    for checkout in (tmp_path / "checkout", tmp_path / "checkout-two"):
        write_all(checkout, {name: source, "work/build/.keep": ""})
        given = [flag.format(build=checkout / "work", checkout=checkout, tmp=tmp_path) for flag in flags]
        command = [compiler, "-O1", f"-I{tmp_path}/env/site-packages/logs", *given, "-c", checkout / name]
        command += ["-o", "build/k.o"]
        assert behaviour(LAUNCHER, *command, cwd=checkout / "work") == behaviour(*command, cwd=checkout / "work")


@pytest.mark.parametrize("case", EXPANDED)
def test_expanded_name_is_never_another_checkouts(tmp_path, builds, either_way, case):
    build_in_two_checkouts(tmp_path, "gcc", *EXPANDED[case])
    assert builds() == 2


@pytest.mark.parametrize("case", UNUSED)
@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_name_that_shapes_nothing_is_shared(tmp_path, builds, need, compiler, case):
    build_in_two_checkouts(tmp_path, need(compiler), *UNUSED[case])
    assert builds() == 1


def test_lambda_that_clang_names_by_its_file(tmp_path, need):
    source = "template <class T> constexpr int length() { return sizeof(__PRETTY_FUNCTION__); }"
    source += "auto lambda = [] {}; int n = length<decltype(lambda)>();"
    build_in_two_checkouts(tmp_path, need("clang++"), "k.cpp", source, [])


def test_wrapper_that_defines_the_macro(tmp_path):
    wrapper = script(tmp_path / "wrap", 'exec gcc -DHERE=__FILE__ "$@"')
    build_in_two_checkouts(tmp_path, wrapper, "k.c", USE % "HERE", [])


def test_nvcc_expands_it_for_the_host_alone(tmp_path, builds, need, either_way):
    source = '#ifndef __CUDA_ARCH__\n#include <stdio.h>\nint main() { printf("%zu", sizeof(__FILE__)); }\n#endif'
    for checkout in (tmp_path / "a", tmp_path / "another"):
        write_all(checkout, {"k.cu": source})
        run(LAUNCHER, need("nvcc"), "-c", checkout / "k.cu", cwd=checkout)
    assert builds() == 2


def test_kernel_whose_header_names_itself(tmp_path, cache):
    write_all(tmp_path, {"project/k.c": "#include <n.h>\nvoid k(int *out) { *out = length(); }"})
    for folder in (tmp_path / "env/include", tmp_path / "another-env/include"):
        write_all(folder, {"n.h": "static " + USE % "__FILE__"})
        kernel = Kernel.from_file(tmp_path / "project/k.c", args=["out n: int32[1]"], include_dirs=[folder])
        assert KernelManager("cpu", cache).load(kernel)()[0] == len(f"{folder}/n.h") + 1
