"""`kcache build` as a build engineer uses it, and `kcache explain`."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

from kernel_cache import KernelCache, KernelKey, KernelMeta, KernelPack

from support.samples import KCACHE, digest, files_in, make_pack, write_all, write_pair

MANIFEST = """
[defaults]
include_dirs = ["include"]

[[kernel]]
source = "scale.cpp"
args = ["in x: T[n]", "out y: T[n]", "n: int64"]
variants = { T = ["float", "double"], FACTOR = [2, 3] }
global_size = ["n"]
local_size = [64]

[[kernel]]
source = "root.c"
args = ["out y: float64[]", "x: float64"]
flags = ["-Wall", "-lm"]
"""
# `factor` and `helper` are defined differently by every variant and kernel.
PROJECT = {
    "kernels.toml": MANIFEST,
    "include/tile.h": "#define OFFSET 0\n",
    "scale.cpp": """#include "tile.h"
        __attribute__((noinline)) inline int factor() { static volatile int value = FACTOR; return value; }
        extern "C" __attribute__((noinline)) int helper() { return OFFSET; }
        extern "C" void scale(const T *x, T *y, long n) { while (n--) y[n] = x[n] * factor() + helper(); }""",
    "root.c": """#include <math.h>
        __attribute__((noinline)) int helper(void) { return 100; }
        void root(double *y, double x) { *y = cbrt(x) + helper(); }""",
}


@pytest.fixture(autouse=True)
def project(tmp_path, need):
    need("c++")
    write_all(tmp_path, PROJECT)
    return tmp_path


def counts(result):
    report = json.loads(result.stdout)
    return report["built"], report["cached"], report["failed"]


@pytest.mark.parametrize("compilers", [("gcc", "g++"), ("clang", "clang++")])
def test_linked_kernels_each_run_their_own_code(kcache, manager, project, monkeypatch, need, compilers):
    monkeypatch.setenv("CC", need(compilers[0]))
    monkeypatch.setenv("CXX", need(compilers[1]))
    command = ("build", "--link", "ops", "--out", "out", "--json")
    assert counts(kcache(*command)) == (5, 0, 0)
    assert files_in("out") == ["ops.json", "ops.so"]
    mods = manager.load_all(KernelPack.load("out/ops.json"))
    assert len({mod.stub.module for mod in mods.values()}) == 1
    for name, dtype in [("float", np.float32), ("double", np.float64)]:
        assert [mods[f"scale_{name}_{factor}"](np.ones(2, dtype)).tolist() for factor in (2, 3)] == [[2, 2], [3, 3]]
    assert mods["root"](8) == 102
    assert json.loads(kcache(*command).stdout)["link"]["status"] == "cached"

    write_all(project, {"root.c": PROJECT["root.c"].replace("100", "200")})
    assert counts(kcache(*command)) == (1, 4, 0)
    assert "y  float64[]  202" in kcache("run", "out/ops.json", "--entry", "root", "8").stdout


@pytest.mark.parametrize("name", ["cbrt", "other"])
def test_link_refuses_a_kernel_whose_name_would_capture_a_call(kcache, project, name):
    extra = f"name = '{name}'\nentry = 'root'\n[[kernel]]\nsource = 'own.c'\nentry = 'own'"
    write_all(
        project, {"own.c": "void own(void) {}", "kernels.toml": MANIFEST + extra + "\nname = 'cbrt'" * (name != "cbrt")}
    )
    assert (
        f"{name} calls a function cbrt, and would get the kernel" in kcache("build", "--link", "ops", status=1).stderr
    )


def test_link_refuses_one_library_name_for_two_files(kcache, project):
    tables = [
        f"[[kernel]]\nsource = 'root.c'\nentry = 'root'\nname = '{each}'\nflags = ['-L{each}', '-lh']" for each in "ab"
    ]
    write_all(project, {"kernels.toml": "\n".join(tables), "a/libh.a": "!<arch>\n", "b/libh.a": "!<arch>\n"})
    assert "-lh means different files" in kcache("build", "--link", "ops", status=1).stderr


def test_embed_does_not_overwrite_a_source(kcache, project):
    assert "root.c: was not written by kcache" in kcache("build", "--embed", "root", status=2).stderr
    assert (project / "root.c").read_text() == PROJECT["root.c"]


def test_explain_a_kernel_that_is_never_cached(kcache, project):
    write_all(project, {"include/tile.h": "#define OFFSET sizeof __TIME__"})
    assert kcache("explain", "scale_float_2").stdout.endswith("never cached while include/tile.h uses __TIME__\n")


def test_failed_kernel_stops_the_link_only(kcache, project):
    write_all(project, {"root.c": "oops"})
    result = kcache("build", "--link", "ops", "--out", "out", "--json", status=1)
    assert counts(result) == (4, 0, 2)
    assert "ops: is not linked, because a kernel of it failed" in result.stderr
    assert not os.path.exists("out")


def test_check_lists_what_is_missing_without_compiling(kcache, project, monkeypatch, cache):
    kcache("build")
    assert kcache("build", "--check").stdout == "0 missing, 5 cached, 0 failed\n"
    write_all(project, {"root.c": PROJECT["root.c"] + "\n"})
    monkeypatch.setattr(subprocess, "Popen", None)
    assert (
        kcache("build", "--check", "--out", "out", status=1).stdout == "missing  root\n1 missing, 4 cached, 0 failed\n"
    )
    assert (os.path.exists("out"), cache.stats()["hits"]["directory"]) == (False, 0)


def test_no_compile_names_the_kernel(kcache, monkeypatch):
    monkeypatch.setenv("KCACHE_NO_COMPILE", "1")
    assert "kcache: root: is not in the cache" in kcache("build", status=1).stderr


def test_warnings_are_shown_on_a_hit_and_stay_out_of_the_output(kcache, project):
    write_all(project, {"root.c": "static int unused;\n" + PROJECT["root.c"]})
    first, again = (kcache("build", "--out", "out").stderr for _ in range(2))
    assert first == again and first.startswith("root.c:1:")
    assert KernelMeta("out")["root"].files == {}


def test_unchanged_outputs_are_untouched(kcache, project):
    def stamps():
        kcache("build", "--out", "out", "--embed", "out/table", "--depfile", "out/reads.d")
        return {name: os.stat(f"out/{name}").st_ctime_ns for name in os.listdir("out")}

    before = stamps()
    assert stamps() == before
    write_all(project, {"root.c": PROJECT["root.c"].replace("100", "200")})
    assert {name for name, stamp in stamps().items() if stamp != before[name]} == {"root.json", "root.so", "table.c"}


def test_depfile_drives_make(project, root, need):
    rule = f"stamp:\n\t{KCACHE} --dir {root} build --out 'o t' --depfile reads.d --depfile-target $@\n\ttouch $@\n"
    write_all(project, {"Makefile": rule + "-include reads.d\n"})

    def make():
        return subprocess.check_output([need("make"), "-s", "stamp"], cwd=project, text=True).splitlines()[-1:]

    assert [make(), make()] == [["5 built, 0 cached, 0 failed"], []]
    write_all(project, {"include/tile.h": "#define OFFSET 1\n"})
    assert [make(), make()] == [["4 built, 1 cached, 0 failed"], []]
    write_all(project, {"include/math.h": "#define cbrt(x) x\n"})
    assert [make(), make()] == [["1 built, 4 cached, 0 failed"], []]
    (project / "include/math.h").unlink()
    assert make() == ["0 built, 5 cached, 0 failed"]


READER = """
#include <stdio.h>
#include "my-table.h"
int main(int count, char **words) {
    const kcache_stub *stub = my_table_find(words[1]);
    if (count != 2 || !stub || my_table_find("absent") || (size_t)stub->bytes % 64) return 1;
    fprintf(stderr, "%d of %d %s %s %d %s %d", (int)stub->id, (int)my_table_stub_count, stub->entry, stub->sha256,
            (int)stub->rank, stub->rank ? stub->global_size[0].symbol : "-", (int)stub->local_size[0].value);
    return fwrite(stub->bytes, 1, stub->size, stdout) != stub->size;
}"""


@pytest.mark.parametrize("compiler", [["cc", "-std=c99"], ["c++", "-x", "c++"]])
def test_embedded_table_holds_the_binaries(kcache, project, compiler):
    odd = 'r"o\\ot ??! é'
    write_all(project, {"main.c": READER, "kernels.toml": f"{MANIFEST}\nname = '{odd}'\nentry = 'root'"})
    kcache("build", "--out", "out", "--embed", "gen/my-table")
    subprocess.run(
        [*compiler, "-Wall", "-Wextra", "-pedantic", "-Werror", "-Igen", "main.c", "gen/my-table.c"], check=True
    )
    for name, described in [("scale_float_3", "5 of 5 scale {} 1 n 64"), (odd, "1 of 5 root {} 0 - 0")]:
        result = subprocess.run(["./a.out", name], capture_output=True, check=True)
        assert result.stdout == KernelMeta("out")[name].binary
        assert result.stderr.decode() == described.format(digest(result.stdout))


def test_warm_build_imports_nothing_heavy(kcache):
    kcache("build")
    script = """
import sys
from kernel_cache.cli import main
main(["build", "--out", "out"], standalone_mode=False)
print([name for name in ("numpy", "filelock", "subprocess", "logging", "ctypes") if name in sys.modules])"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).endswith("5 cached, 0 failed\n[]\n")


CHANGES = {
    "header": ({"include/tile.h": "#define OFFSET 1\n"}, ["include/tile.h changed"]),
    "shadow": ({"tile.h": ""}, ["tile.h is new, and is looked at first"]),
    "source": ({"scale.cpp": "// new\n" + PROJECT["scale.cpp"]}, ["scale.cpp changed"]),
    "several": (
        {"include/tile.h": "", "kernels.toml": MANIFEST.replace("[64]", '[32]\nflags = ["-g"]\ndefines = {X = 1}')},
        ["include/tile.h changed", "defines.X: unset -> 1", "local_size: [64] -> [32]", 'flags: unset -> ["-g"]'],
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_explain_a_manifests_kernel(kcache, project, change):
    files, reasons = CHANGES[change]
    assert kcache("explain", "root").stdout == "root: miss\n  no build of it is in the cache\n"
    entry = json.loads(kcache("build", "--json").stdout)["kernels"][0]["entry"]
    write_all(project, files)
    assert kcache("explain", "kernels.toml", "scale_float_2", "root").stdout.splitlines() == [
        f"scale_float_2: miss, against {entry}",
        *(f"  {reason}" for reason in reasons),
        "root: hit",
    ]


def test_explain_another_compiler_environment_and_damage(kcache, root, monkeypatch, need):
    def reasons():
        return json.loads(kcache("explain", "root", "--json").stdout)[0]["reasons"]

    monkeypatch.setenv("CC", need("gcc"))
    kcache("build")
    with monkeypatch.context() as changed:
        changed.setenv("CC", need("clang"))
        changed.setenv("CPATH", "/opt")
        versions = [subprocess.check_output([each, "-dumpversion"], text=True).strip() for each in ("gcc", "clang")]
        compiler, environment = reasons()
        assert compiler.startswith(f"gcc {versions[0]}") and f" -> clang {versions[1]}" in compiler
        assert environment == "environment.CPATH: unset -> /opt"
    os.truncate(next(root.glob("root_*.so")), 0)
    assert reasons()[0].endswith("the file is empty")


def test_explain_takes_a_folder_and_names_link_and_the_likelier_change(kcache, project):
    write_all(project / "k", PROJECT)
    kcache("build", "k", "--link", "ops")
    assert kcache("explain", "k", "root").stdout.splitlines()[1:] == ["  it was built with --link"]
    write_all(project / "k", {"tile.h": "#define OFFSET 1"})
    kcache("build", "k", "--link", "ops")
    (project / "k/tile.h").unlink()
    write_all(project / "k", {"include/tile.h": "#define OFFSET 2"})
    explained = kcache("explain", "k", "scale_float_2", "--link", "ops")
    assert explained.stdout.splitlines()[1:] == ["  include/tile.h changed"]


def test_remove_stale_deletes_only_earlier_outputs(kcache, project):
    kcache("build", "--out", "out")
    write_pair(project / "out", "foreign")
    keyed = KernelCache("out").insert(KernelKey("keyed", {}), make_pack()).name
    KernelCache("out").insert("mine", make_pack())
    write_all(project, {"out/notes.json": "{}", "root.c": "oops"})
    kcache("build", "--out", "out", "--link", "ops", "--remove-stale", status=1)
    assert "scale_float_2" in KernelMeta("out")
    write_all(project, PROJECT)
    kcache("build", "--out", "out", "--link", "ops", "--remove-stale")
    assert list(KernelMeta("out")) == ["foreign", keyed, "mine", "ops"] and os.path.exists("out/notes.json")
    assert not list(project.glob("out/root*"))


def test_explain_any_key(kcache, cache, project):
    fields = {"arch": "sm_80", "source": "x" * 5000, "tile": {"m": 1, "n": 2}, "flags": ["-DA=" + "1" * 40, "-g"]}
    near = cache.insert(KernelKey("mm", fields), make_pack()).name
    cache.insert(KernelKey("mm", {"other": 1}), make_pack())
    assert cache.explain(KernelKey("mm", fields)).hit
    assert cache.explain(KernelKey("new", {})).reasons == ["no other entry has the label 'new'"]

    changed = {"arch": "sm_90", "source": "y" * 5000, "tile": {"m": 1.0, "n": 2}, "flags": fields["flags"][:1]}
    key = KernelKey("mm", changed)
    reasons = ["arch: sm_80 -> sm_90", "source changed", "tile.m: 1 -> 1.0", 'flags: removed "-g"']
    explanation = cache.explain(key)
    assert (explanation.hit, explanation.nearest, explanation.reasons) == (False, near, reasons)
    expected = [{"name": key.name, "hit": False, "nearest": near, "reasons": reasons}]
    cache.save_info(key)
    assert json.loads(kcache("explain", f"{cache.path}/{key.name}.info", "--json").stdout) == expected
    cache.insert(key, make_pack())
    assert json.loads(kcache("explain", key.name, "--json").stdout) == expected


def test_depfile_lists_equal_headers_of_two_absolute_folders(kcache, tmp_path):
    tables = [f'[[kernel]]\nname = "{name}"\nflags = ["-I{tmp_path}/{name}"]' for name in ("one", "two")]
    manifest = "\n".join(['[defaults]\nsource = "k.c"\nentry = "k"', *tables])
    write_all(tmp_path, {"p/kernels.toml": manifest, "p/k.c": "#include <n.h>\nvoid k(void) {}"})
    write_all(tmp_path, {"one/n.h": "", "two/n.h": ""})
    kcache("build", "p", "--out", "out", "--depfile", "reads.d")
    assert all(f"{tmp_path}/{name}/n.h" in (tmp_path / "reads.d").read_text() for name in ("one", "two"))
