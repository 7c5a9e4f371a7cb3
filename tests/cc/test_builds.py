"""kcache-cc, as a real process under real build systems."""

import json
import os
import random
import shlex
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from support.cc import KERNEL, LAUNCHER, MAIN, outputs, run
from support.processes import eventually
from support.samples import files_in, script, write_all


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_second_checkout_gets_its_own_depfile_and_warnings(tmp_path, builds, need, either_way, compiler):
    shutil.copytree(tmp_path / "one", tmp_path / "二 two#")
    for checkout, compiles in ((tmp_path / "one", 1), (tmp_path / "二 two#", 0)):
        command = [
            need(compiler),
            "-Wall",
            f"-I{checkout}/include",
            "-MD",
            "-MF",
            "m.d",
            "-c",
            f"{checkout}/src/main.c",
            "-o",
            "m.o",
        ]
        cached = run(LAUNCHER, *command, cwd=checkout / "build"), outputs(checkout / "build")
        fresh = run(*command, cwd=checkout / "build"), outputs(checkout / "build")
        assert builds() == compiles and "unused" in fresh[0].stderr
        assert (cached[0].stderr, cached[1]["m.d"]) == (fresh[0].stderr, fresh[1]["m.d"])
        assert compiler == "clang" or cached[1]["m.o"] == fresh[1]["m.o"]
        assert bytes(tmp_path / "one") not in cached[1]["m.o"]


SPELLINGS = {
    "debug information": ("", ["-g"]),
    "compressed debug information": ("", ["-g", "-gz"]),
    "part of a path": ("", ["-g", "-ffile-prefix-map=/=x/"]),
    "name of a profile": ("int f(void) { return 1; }", ["-fprofile-generate=/nonexistent", "-frandom-seed=1"]),
    "assert": ("#include <assert.h>\nvoid check(int x) { assert(x); }", []),
    "name in instructions": ("void show(char *); void name(void) { char text[] = __FILE__; show(text); }", ["-O2"]),
}


@pytest.mark.parametrize("case", SPELLINGS)
def test_path_in_an_output_is_never_another_checkouts(tmp_path, builds, case):
    text, flags = SPELLINGS[case]
    for name, compiles in (("one", 1), ("two", 1), ("one", 0)):
        write_all(tmp_path / name, {"src/a.c": f"{text}\nint x;", "build/.keep": ""})
        command, build = ["gcc", *flags, "-c", f"{tmp_path}/{name}/src/a.c"], tmp_path / name / "build"
        run(LAUNCHER, *command, cwd=build)
        cached = outputs(build)
        run(*command, cwd=build)
        assert (cached, builds()) == (outputs(build), compiles)


def test_source_that_names_itself_in_the_working_folder(tmp_path):
    text = "#include <stdio.h>\nint main(void) { char text[] = __FILE__; puts(text); }"
    for folder in (tmp_path / "one", tmp_path / "two"):
        write_all(folder, {"a.c": text})
        run(LAUNCHER, "gcc", "-O2", folder / "a.c", "-o", "a", cwd=folder)
        assert run(folder / "a").stdout == f"{folder}/a.c\n"


def test_project_folder_that_is_named_like_the_systems_data(tmp_path):
    for value in (1, 2):
        write_all(tmp_path, {"libs/locale/n.h": f"#define N {value}"})
        run(LAUNCHER, "gcc", f"-I{tmp_path}/libs/locale", "src/main.c", "-o", "main")
        assert run("./main").stdout == f"{value}\n"


def test_clangs_precompiled_header_fits_a_touched_file(need):
    for time in (1000, 2000):
        os.utime("include/n.h", (time, time))
        run(LAUNCHER, need("clang"), "-xc-header", "include/n.h", "-o", "n.pch")
        assert run("clang", "-include-pch", "n.pch", "-Iinclude", "-c", "src/main.c").stderr == ""


def test_equal_relocatable_cuda_sources_can_be_linked_together(tmp_path, need):
    for folder in (tmp_path / "a", tmp_path / "b"):
        write_all(folder, {"k.cu": "static __global__ void k() {}\nstatic int ran = (k<<<1, 1>>>(), 0);"})
        run(LAUNCHER, need("nvcc"), "-dc", folder / "k.cu", "-o", "k.o", cwd=folder)
    assert run("nvcc", "-dlink", tmp_path / "a/k.o", tmp_path / "b/k.o", "-o", "linked.o").stderr == ""


@pytest.mark.parametrize(
    "flag", ["-Wl,--version-script=exports", "-Wl,-M", "-Wa,-alh=build/list", "-fopt-info-all=build/notes"]
)
def test_flag_that_names_a_file_or_prints(either_way, flag):
    for exported in ("main", "main", "none"):
        write_all(Path(), {"exports": f"{{ global: {exported}; local: *; }};"})
        results = []
        for launcher in ([], [LAUNCHER]):
            shutil.rmtree("build"), os.mkdir("build")
            printed = run(
                *launcher, "gcc", "-O2", "-shared", "-Iinclude", "src/main.c", flag, "-o", "build/m.so"
            ).stdout
            results.append((bool(printed), files_in("build"), Path("build/m.so").read_bytes()))
        assert results[0] == results[1]


def test_debug_information_with_a_prefix_map_is_shared(tmp_path, builds):
    shutil.copytree(tmp_path / "one", tmp_path / "two")
    for checkout in (tmp_path / "one", tmp_path / "two"):
        flags = ["-g", f"-ffile-prefix-map={checkout}=.", f"-I{checkout}/include"]
        run(LAUNCHER, "gcc", *flags, "-c", f"{checkout}/src/main.c", cwd=checkout / "build")
    assert builds() == 1


def test_debug_information_is_shared_if_pwd_names_no_folder(tmp_path, builds):
    shutil.copytree(tmp_path / "one", tmp_path / "two")
    command = ["gcc", "-g", "-Iinclude", "-c", "src/main.c", "-o", "build/m.o"]
    for name, pwd, compiles in (("one", "/proc/self/cwd", 1), ("two", "/proc/self/cwd", 0), ("two", "", 1)):
        run(LAUNCHER, *command, cwd=tmp_path / name, PWD=pwd)
        cached = outputs(tmp_path / name / "build")
        run(*command, cwd=tmp_path / name, PWD=pwd)
        assert (cached, builds()) == (outputs(tmp_path / name / "build"), compiles)


@pytest.mark.parametrize("flags", [["--serialize-diagnostics", "build/m.dia"], ["-Wp,-MD,build/m.d"]])
def test_questions_after_a_compile_leave_its_files_alone(tmp_path, need, flags):
    command = [need("clang"), "-Wall", "-Iinclude", *flags, "-c", f"{tmp_path}/one/src/main.c", "-o", "build/m.o"]
    run(*command)
    expected = outputs("build")
    for _ in range(2):
        for name in expected.keys() - {".keep"}:
            os.unlink(f"build/{name}")
        run(LAUNCHER, *command)
        run("kcache", "explain", "--", *command, NEW_VARIABLE="1")
        assert outputs("build") == expected


@pytest.mark.parametrize("swapped", ["link", "folder", "link to a system header"])
def test_header_that_is_swapped_during_the_compile_is_not_stored(tmp_path, either_way, swapped):
    write_all(Path(), {f"{n}/v.h": f'char *v = "version {n}";' for n in "12"})
    is_folder = swapped == "folder"
    (os.rename if is_folder else os.symlink)("1", "the-current-one")
    swap = "mv the-current-one 1; mv 2 the-current-one" if is_folder else "ln -sfn 2 the-current-one"
    # The header has been read once the first assembly is written, and the rest takes a while.
    slow = "".join(f"int f{n}(int x) {{ return x * {n} + x / 3; }}\n" for n in range(1500))
    Path("v.c").write_text(f"#include <v.h>\n{slow}")
    option = "-isystem" if "system" in swapped else "-I"
    command = [LAUNCHER, "gcc", "-O1", f"{option}{tmp_path}/one/the-current-one", "-c", "v.c"]
    os.mkdir("tmp")
    with subprocess.Popen(command, env=os.environ | {"TMPDIR": os.path.abspath("tmp")}):
        eventually(lambda: any(path.stat().st_size for path in Path("tmp").glob("*/*.s")), pause=0.005)
        run("sh", "-c", swap)
    assert b"version 1" in Path("v.o").read_bytes()
    run(*command)
    assert b"version 2" in Path("v.o").read_bytes()


def test_link_restores_a_program_and_follows_its_objects(builds, either_way):
    for value, compiles in ((1, 2), (2, 2), (1, 0)):
        write_all(Path(), {"include/n.h": f"#define N {value}"})
        run(LAUNCHER, "gcc", "-Iinclude", "-c", "src/main.c")
        assert run(LAUNCHER, "gcc", "main.o", "-lm", "-o", "build/main").stdout == ""
        assert (run("build/main").stdout, builds()) == (f"{value}\n", compiles)
        os.unlink("build/main")


def test_every_output_is_restored(builds):
    command = ["gcc", "-Iinclude", "-g", "-gsplit-dwarf", "-fstack-usage", "-MMD", "-shared", "-fPIC", "src/main.c"]
    seen = []
    for _ in range(2):
        run(LAUNCHER, *command, "-Wl,-Map=build/map", "-o", "build/lib.so")
        seen.append(outputs("build"))
        shutil.rmtree("build"), os.mkdir("build")
    seen[0].pop(".keep", None)
    assert seen[0] == seen[1] and builds() == 1
    assert {Path(name).suffix for name in seen[0]} == {".so", ".dwo", ".su", ".d", ""}


@pytest.mark.parametrize(
    "flags",
    [["--cubin", "-arch=sm_80"], ["--ptx"], ["-c", *(f"-gencode=arch=compute_{n},code=sm_{n}" for n in (80, 90))]],
    ids=["cubin", "ptx", "two architectures"],
)
def test_nvcc(tmp_path, builds, need, either_way, flags):
    shutil.copytree(tmp_path / "one", tmp_path / "two")

    def build(name):
        checkout = tmp_path / name
        depfile = ["--generate-dependencies-with-compile", "--dependency-output", "k.d"]
        command = [need("nvcc"), *flags, *depfile, f"-I{checkout}/include", f"{checkout}/src/k.cu", "-o", "k"]
        run(LAUNCHER, *command, cwd=checkout / "build", POD=name)
        assert f"{checkout}/include/n.h" in (checkout / "build/k.d").read_text()
        return (checkout / "build/k").read_bytes(), builds()

    first, _ = build("one")
    assert build("two") == (first, 0)
    write_all(tmp_path, {"two/include/n.h": "#define N 2"})
    assert build("two")[1] == 1


@pytest.mark.parametrize(
    "arguments",
    [
        ["--version"],
        ["-E", "-Iinclude", "src/main.c"],
        ["-c", "src/main.c"],
        ["-xc", "-S", "-", "-o-"],
        ["-c", "no.c"],
        [],
    ],
    ids=["version", "preprocessing", "failure", "stdin", "no source", "nothing"],
)
def test_what_is_no_build_passes_through(root, arguments):
    def result(*command):
        ended = subprocess.run(
            [*command, *arguments], capture_output=True, input=b"int x;", env={**os.environ, "LANG": "C", "LC_ALL": ""}
        )
        return ended.returncode, ended.stdout, ended.stderr

    assert result(LAUNCHER, "gcc") == result("gcc")
    assert not list(root.glob("*.json"))


def test_signals_go_both_ways(tmp_path, either_way):
    assert run(LAUNCHER, script(tmp_path / "crash", "kill -SEGV $$"), "-c", "src/main.c", status=-signal.SIGSEGV)
    waiting = script(tmp_path / "wait", "trap 'echo ended; exit 9' TERM; echo ready; while :; do sleep 0.05; done")
    with subprocess.Popen([LAUNCHER, waiting, "-c", "src/main.c"], stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"ready\n"
        process.terminate()
        assert (process.stdout.read(), process.wait()) == (b"ended\n", 9)


def test_link_named_like_the_compiler(tmp_path, builds):
    (tmp_path / "links").mkdir()
    (tmp_path / "links/gcc").symlink_to(LAUNCHER)
    path = f"{tmp_path}/links:{os.environ['PATH']}"
    run("gcc", "-Iinclude", "-c", "src/main.c", PATH=path)
    run(tmp_path / "links/gcc", "-Iinclude", "-c", "src/main.c")
    run(LAUNCHER, "gcc", "-Iinclude", "-c", "src/main.c", PATH=path)
    run(LAUNCHER, "kcache-cc", LAUNCHER, "gcc", "-Iinclude", "-c", "src/main.c")
    assert builds() == 1
    assert "symbolic link" in run(shutil.copy(LAUNCHER, tmp_path / "cc"), status=127).stderr
    assert "there is no compiler 'no-cc' on PATH" in run(LAUNCHER, "no-cc", status=127).stderr


def test_eight_at_once_compile_once_and_other_nodes_not_at_all(tmp_path, builds, redis_url):
    command = [LAUNCHER, "gcc", "-Iinclude", "-c", "src/main.c"]
    remote = {"KCACHE_REMOTE": redis_url}
    processes = [subprocess.Popen(command, env=os.environ | remote) for _ in range(8)]
    assert ([process.wait() for process in processes], builds()) == ([0] * 8, 1)
    run("kcache", "export", tmp_path / "k.zip")
    for node, source in {"a": remote, "b": {"KCACHE_LAYERS": str(tmp_path / "k.zip")}}.items():
        os.unlink("main.o")
        run(*command, KCACHE_DIR=str(tmp_path / node), KCACHE_NO_COMPILE="1", **source)
        assert os.path.exists("main.o")
    assert "KCACHE_NO_COMPILE forbids compiling it" in run(*command, "-O1", status=1, KCACHE_NO_COMPILE="1").stderr


def test_cache_that_cannot_be_written_and_output_that_cannot():
    command = ["gcc", "-Iinclude", "-c", "src/main.c", "-o", "build/m.o"]
    run(LAUNCHER, *command, KCACHE_DIR="/dev/null/cache")
    run(LAUNCHER, *command)
    shutil.rmtree("build")
    assert "can't create build/m.o" in run(LAUNCHER, *command, status=1).stderr


def test_explain_names_the_file_or_flag(tmp_path):
    command = ["gcc", f"-I{tmp_path}/one/include", "-c", "src/main.c"]

    def reasons(*more):
        (explanation,) = json.loads(run("kcache", "explain", "--json", "--", *command, *more).stdout)
        return explanation["reasons"]

    run(LAUNCHER, *command)
    assert (reasons(), reasons("-funroll-loops")) == ([], ['flags: added "-funroll-loops"'])
    write_all(Path(), {"include/n.h": "#define N 2"})
    assert reasons() == [f"{tmp_path}/one/include/n.h changed"]
    write_all(Path(), {"include/n.h": "#define N 1\n", "src/main.c": MAIN + "char *now = __TIME__;"})
    assert reasons() == ["src/main.c changed", "it is never cached while src/main.c uses __TIME__"]
    assert reasons("-E") == ["it is never cached, because -E asks a question"]


PROJECTS = {
    "CMakeLists.txt": """cmake_minimum_required(VERSION 3.20)
set(CMAKE_CUDA_ARCHITECTURES 80)
project(example CXX CUDA)
add_executable(main src/main.cpp src/k.cu)
target_include_directories(main PRIVATE include)""",
    "src/main.cpp": """#include <iostream>
#include "n.h"
int from_cuda();
int main() { std::cout << N * from_cuda() << std::endl; }""",
    "Makefile": """build/main: main.o ; $(CC) $^ -o $@
main.o: src/main.c ; $(CC) -Iinclude -MMD -c $<
-include main.d""",
    "meson.build": "project('example', 'c')\nexecutable('main', 'src/main.c', include_directories: 'include')",
}
CMAKE = "cmake -B build -DCMAKE_CXX_COMPILER_LAUNCHER=kcache-cc -DCMAKE_CUDA_COMPILER_LAUNCHER=kcache-cc"
SYSTEMS = {
    "CMake with Ninja": (f"{CMAKE} -G Ninja", "cmake --build build", None),
    "CMake with Make": (CMAKE, "cmake --build build", None),
    "Make": ("make --version", "make", "kcache-cc gcc"),
    "Meson": ("meson setup build --buildtype=release", "ninja -C build", "kcache-cc gcc"),
}


@pytest.mark.parametrize("system", SYSTEMS)
def test_unchanged_project_compiles_nothing_in_a_second_checkout(tmp_path, builds, need, monkeypatch, system):
    configure, build, cc = SYSTEMS[system]
    need(configure.split()[0])
    monkeypatch.setenv("CC", cc or "cc")
    write_all(Path(), PROJECTS)
    second = shutil.copytree(tmp_path / "one", tmp_path / "elsewhere/two")
    for checkout, compiles in ((tmp_path / "one", 2), (second, 0)):
        run(*configure.split(), cwd=checkout)
        builds()
        run(*build.split(), cwd=checkout)
        assert (run(checkout / "build/main").stdout, builds()) == ("1\n", compiles)
    # The build system knows this checkout's headers from the restored depfiles.
    shutil.rmtree(second.parent.parent / "one/include")
    write_all(second, {"include/n.h": "#define N 0"})
    run(*build.split(), cwd=second)
    assert run(second / "build/main").stdout == "0\n"


def test_exec_puts_it_under_flashinfer_and_deepgemm(tmp_path, builds, need):
    """The commands are written as those runtimes write them; neither runs here."""
    need("nvcc")
    for name in ("tmp/3f2a", "tmp/9c41"):
        write_all(tmp_path / name, {"kernel.cu": KERNEL})
        stage = shlex.quote(f"{tmp_path}/{name}")
        flashinfer = "$FLASHINFER_CXX_LAUNCHER gcc -Iinclude -c src/main.c"
        deepgemm = f'"$DG_JIT_NVCC_COMPILER" {stage}/kernel.cu -I{tmp_path}/one/include --cubin -o {stage}/{name[4:]}'
        summary = run("kcache", "exec", "--", "sh", "-ec", f"{flashinfer}; {deepgemm}").stderr
        assert (tmp_path / name / name[4:]).exists()
    assert builds() == 2 and summary.startswith("kcache: 2 hits, 0 builds")
    run("kcache", "exec", "--", "sh", "-c", f"{flashinfer} -O1", status=1, KCACHE_NO_COMPILE="1")
    assert (
        run("kcache", "exec", "printenv", "FLASHINFER_NVCC_LAUNCHER", FLASHINFER_NVCC_LAUNCHER="mine").stdout
        == "mine\n"
    )


def test_deepgemms_compiler_outlasts_exec_and_is_chosen_when_it_runs(tmp_path):
    """A server's workers get the variable, and may run later and on another node."""
    for name in ("first", "second"):
        write_all(tmp_path, {f"{name}/bin/nvcc": f"#!/bin/sh\necho {name}"})
        (tmp_path / name / "bin/nvcc").chmod(0o755)
    compiler = run("kcache", "exec", "printenv", "DG_JIT_NVCC_COMPILER", CUDA_HOME=f"{tmp_path}/first").stdout.strip()
    assert run(compiler, "--version", CUDA_HOME=f"{tmp_path}/second").stdout == "second\n"


def random_edit(chance, folder, flags, variables):
    name = chance.choice(["src", "early", "include", "extra"]) + chance.choice(["/n.h", "/m.h", "/optional.h"])
    path, kind = folder / name, chance.randrange(7)
    path.parent.mkdir(exist_ok=True)
    if kind < 3 and name != "include/n.h":
        path.unlink(missing_ok=True)
    if kind in (1, 3, 4):
        also = '#include "m.h"\n' if chance.random() < 0.5 and not name.endswith("m.h") else ""
        path.write_text(f"{also}#undef N\n#define N {chance.randrange(3)}\n")
        os.utime(path, (1000, 1000))
    elif kind == 2 and not path.exists():
        path.symlink_to("../include/n.h")
    elif kind == 5:
        flags[:] = chance.sample(["-O1", "-DMORE=1", "-Iearly", "@options", "-fPIC"], 2)
        (folder / "options").write_text(f"-DOPTION={chance.randrange(2)}")
    elif kind == 6:
        variables["CPATH"] = chance.choice(["", "extra", "early"])


@pytest.mark.parametrize("seed", [1, 2])
def test_random_edits_give_what_a_fresh_compile_gives(tmp_path, builds, either_way, seed):
    chance, flags, variables = random.Random(seed), [], {}
    optional = '#if __has_include("optional.h")\n#include "optional.h"\n#endif\n'
    options = "#if OPTION || MORE\nint more;\n#endif\n"
    write_all(Path(), {"src/main.c": f'#include "n.h"\n{optional}{options}int n = N;', "include/m.h": "int m;"})
    for step in range(25):
        random_edit(chance, tmp_path / "one", flags, variables)
        command, results = ["gcc", *flags, "-Iinclude", "-MD", "-c", "src/main.c", "-o", "build/m.o"], []
        for launcher in ([], [LAUNCHER]):
            shutil.rmtree("build"), os.mkdir("build")
            ended = subprocess.run([*launcher, *command], capture_output=True, env=os.environ | variables)
            results.append((ended.returncode, ended.stderr, outputs("build")))
        assert results[0] == results[1], step
    assert 3 < builds() < 22
