"""What kernels take from a CMake project, for this machine and another; and Meson and scikit-build-core."""

import shutil
import sys
import zipfile

import numpy as np
import pytest

from kernel_cache import KernelMeta
from kernel_cache.pack.binary.elf import read_header

from support.processes import run_with_kcache as run
from support.samples import FIXTURES, script, write_all

ANSWER = """
#include "project.h"
#include "made.h"
const char *where = HEADER;
_Static_assert(sizeof (int[]){PAIR} == 8 && 2 ARROW 1, "");
void answer(long *x) {
#ifdef NDEBUG
    x[0] = 1;
#else
    x[0] = 0;
#endif
    x[1] = __STDC_VERSION__, x[2] = FROM_FLAGS, x[3] = FROM_OPTIONS, x[4] = sizeof LATE;
    x[5] = MADE, x[6] = OWN + GIVEN;
}
"""
PROJECT = {
    "CMakeLists.txt": """
        cmake_minimum_required(VERSION 3.20)
        project(example C CXX)
        find_package(kcache REQUIRED)
        set(CMAKE_C_STANDARD 99)
        string(APPEND CMAKE_C_FLAGS " -DFROM_FLAGS=2 -fvisibility=hidden")
        add_compile_options($<$<COMPILE_LANGUAGE:C>:-DFROM_OPTIONS=3> $<$<COMPILE_LANGUAGE:CXX>:-fno-such-flag>)
        add_compile_definitions("PAIR=1,2" OWN=0 "ARROW=>")
        add_compile_options(-Wa,--noexecstack)
        include_directories(include)
        kcache_add_kernels(ops MANIFEST kernels EMBED ops INHERIT
                           DEFINES GIVEN=10 INCLUDE_DIRS "${CMAKE_BINARY_DIR}/made")
        add_compile_definitions(LATE="a b")
        add_custom_target(header "${CMAKE_COMMAND}" -E sleep 0.5
            COMMAND "${CMAKE_COMMAND}" -E copy_if_different "${CMAKE_SOURCE_DIR}/made.in" made/made.h)
        add_dependencies(ops header)
    """,
    "made.in": "#define MADE 5\nstatic inline const char *made(void) { return __FILE__; }",
    "include/project.h": "static const char HEADER[] = __FILE__;",
    "kernels/answer.c": ANSWER + "const char *(*other)(void) = made;",
    "kernels/kernels.toml": '[[kernel]]\nsource = "answer.c"\nargs = ["out x: int64[7]"]\ndefines = { OWN = 6 }',
}


def test_kernels_inherit_the_projects_settings_and_hit_from_another_checkout(tmp_path, manager, configure):
    def build(checkout, folder, build_type, generator):
        write_all(tmp_path / checkout, PROJECT)
        configure(tmp_path / checkout, tmp_path / folder, f"-DCMAKE_BUILD_TYPE={build_type}", "-G", generator)
        output = run("cmake", "--build", tmp_path / folder, "-j2")
        return "1 built" in output, manager.load(KernelMeta(tmp_path / folder / "kernel_meta")["answer"])().tolist()

    settings = [199901, 2, 3, 4, 5, 16]
    assert build("one", "one/build", "RelWithDebInfo", "Ninja") == (True, [1, *settings])
    assert build("the other", "elsewhere/out", "RelWithDebInfo", "Unix Makefiles") == (False, [1, *settings])
    assert build("one", "one/build", "Debug", "Ninja") == (True, [0, *settings])


def test_cuda_architectures_flags_and_generated_files(tmp_path, configure, need):
    lists = """
        cmake_minimum_required(VERSION 3.20)
        project(example C)
        find_package(kcache REQUIRED)
        set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
        add_custom_command(OUTPUT made.h COMMAND "${CMAKE_COMMAND}" -E touch made.h)
        kcache_add_kernels(ops INHERIT FLAGS $<$<COMPILE_LANGUAGE:C>:-march=x> DEPENDS made.h
                           DEFINES $<$<COMPILE_LANGUAGE:CUDA>:GIVEN=1> INCLUDE_DIRS "${CMAKE_BINARY_DIR}")
    """
    manifest = '[defaults]\nsource = "k.cu"\nentry = "k"\n[[kernel]]\n[[kernel]]\nname = "own"\narch = "sm_86"'
    kernel = '#include "made.h"\n__global__ void k(int *x) { *x = GIVEN; }'
    write_all(tmp_path, {"CMakeLists.txt": lists, "kernels.toml": manifest, "k.cu": kernel})
    need("nvcc")
    configure(tmp_path, tmp_path / "build", "-G", "Ninja Multi-Config")
    run("cmake", "--build", tmp_path / "build", "--config", "Release")
    built = KernelMeta(tmp_path / "build/kernel_meta")
    assert [built[name].json_info.needs.gpu_archs for name in built] == [("compute_90", "sm_80", "sm_90"), ("sm_86",)]


@pytest.mark.parametrize("inherit", ["", "INHERIT"])
@pytest.mark.parametrize(
    "options",
    [
        ["-DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc", "-DCMAKE_SYSTEM_NAME=Linux"],
        ["-DCMAKE_C_COMPILER=clang", "-DCMAKE_C_FLAGS=-Wall --target=aarch64-linux-gnu"],
        ["-DCMAKE_C_COMPILER=clang", "-DCMAKE_C_FLAGS=-target aarch64-linux-gnu"],
    ],
    ids=["gcc", "clang", "two-words"],
)
def test_cross_compiling_gives_the_targets_kernels(tmp_path, configure, need, options, inherit):
    need("aarch64-linux-gnu-gcc"), need("clang")
    source, build = shutil.copytree(FIXTURES / "cmake", tmp_path / "project"), tmp_path / "build"
    lists = (source / "CMakeLists.txt").read_text().replace(" MANIFEST ", f" {inherit} MANIFEST ")
    write_all(source, {"CMakeLists.txt": lists})
    configure(source, build, *options)
    run("cmake", "--build", build)
    packs = [KernelMeta(build / "kernel_meta")["ops"], KernelMeta(build / "separate")["scale_float"]]
    assert [read_header(pack.binary).machine_name for pack in packs] == ["AArch64"] * 2
    assert packs[1].sha256 in run(need("qemu-aarch64"), "-L", "/usr/aarch64-linux-gnu", build / "list_kernels")


def test_cross_build_refuses_a_kernel_whose_language_is_not_enabled(tmp_path, configure, need):
    lists = "cmake_minimum_required(VERSION 3.20)\nproject(p C)\nfind_package(kcache)\nkcache_add_kernels(ops)"
    write_all(
        tmp_path, {"CMakeLists.txt": lists, "kernels.toml": '[[kernel]]\nsource = "k.cpp"', "k.cpp": "void k() {}"}
    )
    compiler = f"-DCMAKE_C_COMPILER={need('aarch64-linux-gnu-gcc')}"
    configure(tmp_path, tmp_path / "build", compiler, "-DCMAKE_SYSTEM_NAME=Linux", "-G", "Ninja")
    assert "add CXX to its languages" in run("cmake", "--build", tmp_path / "build", status=1)


def test_meson(tmp_path, need, monkeypatch):
    # Meson uses any sccache that it finds. This one starts no server, and notes what it is given.
    (tmp_path / "bin").mkdir()
    script(tmp_path / "bin/sccache", '[ "$1" = --version ] && exit\necho "$@" >>"$0.log"\nexec "$@"')
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=":")
    source, build = shutil.copytree(FIXTURES / "meson", tmp_path / "my project"), tmp_path / "build"
    run(need("meson"), "setup", build, source)

    def listed_after_building():
        run("meson", "compile", "-C", build)
        assert "no work to do" in run("meson", "compile", "-C", build)
        return run(build / "list_kernels")

    first = listed_after_building()
    write_all(source, {"kernels/include/factor.h": "#define FACTOR 3"})
    assert first.startswith("scale_double ") and listed_after_building() != first
    given = (tmp_path / "bin/sccache.log").read_text()
    assert "list_kernels.c" in given and "-shared" not in given


def test_scikit_build_core_finds_the_package(tmp_path, manager, need):
    need("cmake")
    source = shutil.copytree(FIXTURES / "scikit-build", tmp_path / "project")
    run(sys.executable, "-c", "from scikit_build_core.build import build_wheel; build_wheel('dist')", cwd=source)
    (wheel,) = (source / "dist").iterdir()
    assert "example_ops/kernel_meta/ops.so" in zipfile.ZipFile(wheel).namelist()
    assert manager.load(KernelMeta(wheel)["ops"], "scale_double")(np.ones(1))[0] == 2
