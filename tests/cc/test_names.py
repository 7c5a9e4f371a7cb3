"""The names of the output and the depfile count only where they shape the result."""

import os
import random
import shutil
from pathlib import Path

import pytest

from kernel_cache.cc.wrapping import wrapped

from support.cc import LAUNCHER, behaviour, run
from support.samples import script, write_all

LONG = "build/CMakeFiles/library.dir/a/rather/long/path/of/a/checkout/main.c.o"
WAYS = [
    "-MD -MT {0} -MF {0}.d -o {0}",
    "-MMD -MP -o {0}",
    "-MD -MQ{0} -MF{0}.deps -o{0}",
]


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
@pytest.mark.parametrize("way", WAYS)
def test_other_names_hit_and_give_the_compilers_own_bytes(builds, need, either_way, compiler, way):
    os.makedirs(os.path.dirname(LONG))
    for name in ("build/m.o", LONG):
        command = [need(compiler), "-Iinclude", "-c", "src/main.c", *way.format(name).split()]
        assert behaviour(LAUNCHER, *command) == behaviour(*command)
    assert builds() == 1


def test_nvccs_depfile_names_its_own_target(builds, need):
    os.mkdir("build/deep")
    for name in ("one.ptx", "build/deep/two.ptx"):
        command = [need("nvcc"), "--ptx", "-Iinclude", "-MD", "src/k.cu", "-o", name]
        cached = behaviour(LAUNCHER, *command)
    assert cached == behaviour(*command) and builds() == 1


SHAPING = {
    "a profile's name": ["gcc", "-c", "-fprofile-arcs", "-frandom-seed=1"],
    "a second file": ["gcc", "-c", "-g", "-gsplit-dwarf"],
    "the recorded command": ["clang", "-c", "-frecord-command-line"],
    "a library's versions": ["gcc", "-shared", "-fPIC", "-Wl,--default-symver"],
    "a wrapper": ["./wrap", "-c"],
}


@pytest.mark.parametrize("case", SHAPING)
def test_name_that_shapes_the_result_counts(builds, need, case):
    script(Path("wrap"), 'for last; do :; done; exec gcc "$@" -DN=$(echo "$last" | wc -c) -w -Ubad -include sized.h')
    write_all(Path(), {"sized.h": "int size = N;"})
    need("clang")
    for name, compiles in (("first", 1), ("the-second", 1), ("first", 0)):
        command = [*SHAPING[case], "-Iinclude", "src/main.c", "-o", f"build/{name}.o"]
        assert (behaviour(LAUNCHER, *command), builds()) == (behaviour(*command), compiles)


@pytest.mark.parametrize(
    "names", ["-MF build/m.d -o src/main.c", "-MF /dev/stdout -o build/m.o", "-MF build/m.d -o ./build/$m.o"]
)
def test_odd_name_is_not_answered_with_a_plain_ones_files(names):
    start = ["gcc", "-Iinclude", "-MD", "-c", "src/main.c"]
    run(LAUNCHER, *start, "-MF", "build/plain.d", "-o", "build/plain" + os.path.splitext(names)[1])
    expected = behaviour(*start, *names.split())
    assert [behaviour(LAUNCHER, *start, *names.split()) for _ in range(2)] == [expected] * 2


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_depfile_is_broken_into_lines_as_the_compiler_does(need, compiler):
    chance = random.Random(compiler)
    for _ in range(12):
        headers = [f"{n}{'x' * chance.randrange(40)}{chance.choice(['', '', ' ', '$', '#'])}.h" for n in range(25)]
        write_all(Path(), dict.fromkeys(headers, "") | {"all.c": "".join(f'#include "{each}"\n' for each in headers)})
        depfile = run(need(compiler), "-MM", "-MP", "-MT", "t" * chance.randrange(1, 90), "all.c").stdout
        assert wrapped(depfile.replace(" \\\n", ""), compiler) == depfile


def test_cmake_hits_wherever_the_checkout_and_its_build_folder_are(tmp_path, builds, need):
    """CMake spells the path of a source outside its own folder in the object's name."""
    project = (
        "cmake_minimum_required(VERSION 3.16)\nproject(p C)\nadd_library(p ${CMAKE_SOURCE_DIR}/../../src/main.c)\n"
    )
    project += "target_include_directories(p PRIVATE ${CMAKE_SOURCE_DIR}/../../include)"
    write_all(Path(), {"build/cmake/CMakeLists.txt": project})
    two = shutil.copytree(tmp_path / "one", tmp_path / "deep/er/two")
    for checkout, out, compiles in ((tmp_path / "one", "out", 1), (two, "out", 0), (two, tmp_path / "away/out", 0)):
        configure = ["-G", "Ninja", "-S", "build/cmake", "-B", out, "-DCMAKE_C_COMPILER_LAUNCHER=kcache-cc"]
        run(need("cmake"), *configure, cwd=checkout)
        run("ninja", "-C", out, cwd=checkout)
        assert builds() == compiles
        assert f"{checkout}/include/n.h" in run("ninja", "-C", out, "-t", "deps", cwd=checkout).stdout


@pytest.mark.parametrize("more", [["-o", ""], ["-o"], ["-MT"]])
def test_name_that_the_compiler_refuses_is_refused(more):
    command = ["gcc", "-Iinclude", "-c", "src/main.c", "-o", "build/m.o"]
    run(LAUNCHER, *command)
    assert behaviour(LAUNCHER, *command, *more) == behaviour(*command, *more)


def test_assembly_is_written_through_its_other_name():
    command = [LAUNCHER, "gcc", "-Iinclude", "-S", "src/main.c"]
    run(*command)
    Path("main.s").write_text("old")
    os.link("main.s", "other.s")
    run(*command)
    assert "printf" in Path("other.s").read_text()
