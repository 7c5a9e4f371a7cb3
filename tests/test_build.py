import shutil
import subprocess

import pytest
from support import answer_source, compile_c, files_in, source_kernel

from kernel_cache import ArgumentError, CompileError, Kernel, KernelManager
from kernel_cache.compiler.build import build_kernel
from kernel_cache.compiler.manifest import read_manifest


@pytest.fixture(params=["gcc", "clang"])
def compiler(request, need, monkeypatch):
    monkeypatch.setenv("CC", need(request.param))
    return request.param


@pytest.fixture
def outcome(cache):
    """A function that builds and runs a kernel, and gives its answer and whether it was compiled."""

    def run(kernel):
        build = build_kernel(kernel, cache)
        return KernelManager("cpu", cache).load(build.pack)()[0], build.compiled

    return run


def script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return str(path)


def test_header_edit_rebuilds_and_going_back_hits(compiler, outcome, tmp_path):
    kernel = source_kernel(tmp_path, answer_source("N", '#include "n.h"'), flags=["-Werror", "-Wall", "-lm"])
    seen = []
    for value in (1, 1, 2, 1):
        (tmp_path / "n.h").write_text(f"#define N {value}\n")
        seen.append(outcome(kernel))
    assert seen == [(1, True), (1, False), (2, True), (1, False)]


def test_shadowing_header_and_cpath_rebuild(compiler, outcome, tmp_path, monkeypatch):
    for value, folder in enumerate(["first", "second", "third"], 1):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "n.h").write_text(f"#define N {value}\n")
    kernel = source_kernel(tmp_path, answer_source("N", "#include <n.h>"), include_dirs=[tmp_path / "early"])
    monkeypatch.setenv("CPATH", str(tmp_path / "first"))
    assert outcome(kernel) == (1, True)
    monkeypatch.setenv("CPATH", str(tmp_path / "second"))
    assert outcome(kernel) == (2, True)
    (tmp_path / "third").rename(tmp_path / "early")
    assert outcome(kernel) == (3, True)


@pytest.mark.parametrize("flags", [[], ["-g"]])
def test_another_checkout_hits(compiler, cache, tmp_path, flags):
    builds = []
    for checkout in (tmp_path / "one", tmp_path / "二 two"):
        (checkout / "include").mkdir(parents=True)
        (checkout / "include/n.h").write_text("#define N 1\n")
        source = answer_source("N", "#include <n.h>")
        builds.append(
            build_kernel(source_kernel(checkout, source, include_dirs=[checkout / "include"], flags=flags), cache)
        )
    assert [build.compiled for build in builds] == [True, False]
    assert bytes(tmp_path) not in builds[0].pack.binary


def test_each_option_is_in_the_key(cache, tmp_path):
    source = answer_source(1) + "void other(int *x) {}"
    options = [{}, {"flags": ["-O0"]}, {"defines": {"X": 1}}, {"args": ["out y: int32[1]"]}, {"entry": "other"}]
    assert len({build_kernel(source_kernel(tmp_path, source, **each), cache).key for each in options}) == len(options)


def test_another_compiler_behind_the_same_name_rebuilds(outcome, tmp_path):
    for value in (1, 2):
        wrapper = script(tmp_path / "mycc", f'exec cc "$@" -Wl,--defsym=unused={value}')
        assert outcome(source_kernel(tmp_path, answer_source(7), compiler=wrapper)) == (7, True)


def test_same_compiler_through_a_symlink_hits(outcome, tmp_path):
    (tmp_path / "alias").symlink_to(shutil.which("cc"))
    assert outcome(source_kernel(tmp_path, answer_source(1))) == (1, True)
    assert outcome(source_kernel(tmp_path, answer_source(1), compiler=tmp_path / "alias")) == (1, False)


@pytest.mark.parametrize(
    "flags", [["-L.", "-lhelper"], ["libhelper.a"], ["helper.o"], ["helper.c"], ["-fuse-ld=gold", "-L.", "-lhelper"]]
)
def test_changed_link_input_rebuilds(compiler, outcome, tmp_path, flags):
    kernel = source_kernel(tmp_path, answer_source("helper()", "int helper(void);"), flags=flags)
    for value in (1, 2):
        (tmp_path / "helper.c").write_text(helper := f"int helper(void) {{ return {value}; }}")
        (tmp_path / "helper.o").write_bytes(compile_c(helper, "-c"))
        subprocess.run(["ar", "rcs", "libhelper.a", "helper.o"], cwd=tmp_path, check=True)
        assert [outcome(kernel), outcome(kernel)] == [(value, True), (value, False)]


def test_files_behind_a_thin_archive_or_assembly_are_never_stale(outcome, tmp_path):
    (tmp_path / "a=b").mkdir()
    (tmp_path / "a=b/data.s").write_text('.data\n.globl data\n.include "data.inc"\n.section .note.GNU-stack\n')
    source = answer_source("data", "extern int data;")
    for value in (1, 2):
        (tmp_path / "data.inc").write_text(f"data: .long {value}\n")
        (tmp_path / "data.o").write_bytes(compile_c(f"int data = {value};", "-c"))
        subprocess.run(["ar", "rcsT", "libthin.a", "data.o"], cwd=tmp_path, check=True)
        for flags in (["a=b/data.s"], ["-L.", "-lthin"]):
            assert outcome(source_kernel(tmp_path, source, flags=flags)) == (value, True)


def test_what_cannot_be_keyed_is_built_every_time(outcome, tmp_path, root, warnings):
    included = '__asm__(".section .rodata\\ndata: .incbin \\"data.bin\\"\\n.text");\n'
    declared = 'extern const char data[] __attribute__((visibility("hidden")));'
    embedding = source_kernel(tmp_path, answer_source("data[0]", included + declared))
    responding = source_kernel(tmp_path, answer_source("N"), "other.c", entry="answer", flags=["@flags"])
    for value in (1, 2):
        (tmp_path / "data.bin").write_bytes(bytes([value]))
        (tmp_path / "flags").write_text(f"-DN={value}")
        assert outcome(embedding) == outcome(responding) == (value, True)
    assert "because it reads a file with .incbin" in warnings()[0]
    assert files_in(root) == []


def test_file_edited_during_the_compile_is_not_stored(outcome, tmp_path, root):
    edit = 'case "$*" in *-shared*) sed -i s/111/222/ answer.c;; esac\nexec cc "$@"'
    kernel = source_kernel(tmp_path, answer_source(111), compiler=script(tmp_path / "mycc", edit))
    assert outcome(kernel) == (222, True)
    assert files_in(root) == []


def test_users_text_stays_text(outcome, tmp_path):
    text = "\"$(touch pwned); `id` 'x'\""
    kernel = source_kernel(
        tmp_path / "a b;c", answer_source("sizeof TEXT"), "-o @x.c", entry="answer", defines={"TEXT": text}
    )
    assert outcome(kernel) == (len(text) - 1, True)
    assert files_in(tmp_path / "a b;c") == ["-o @x.c"]


def test_cc_may_hold_arguments(outcome, tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "cc -DN=9")
    assert outcome(source_kernel(tmp_path, answer_source("N"))) == (9, True)


@pytest.mark.parametrize(
    ("name", "source", "message"),
    [
        ("answer.c", answer_source("oops"), r"(?s)answer: cc failed with status 1\n.*answer.c:2:.*oops"),
        ("answer.c", '#include "absent.h"', "absent.h"),
        ("answer.c", answer_source("f()", "int f(void);"), "undefined reference"),
        ("answer.c", "void other(void) {}", "no function 'answer'; it exports other"),
        ("answer.cpp", answer_source(1), 'declare it extern "C"'),
    ],
)
def test_failure_shows_the_cause_and_stores_nothing(cache, root, tmp_path, need, name, source, message):
    need("c++" if name.endswith("pp") else "cc")
    with pytest.raises(CompileError, match=message):
        build_kernel(source_kernel(tmp_path, source, name), cache)
    assert files_in(root) == []


def test_missing_source_or_compiler(cache, tmp_path):
    with pytest.raises(CompileError, match=r"absent\.c does not exist"):
        build_kernel(Kernel.from_file(tmp_path / "absent.c"), cache)
    with pytest.raises(CompileError, match="there is no compiler 'no-such-cc'"):
        build_kernel(source_kernel(tmp_path, "", compiler="no-such-cc"), cache)


MANIFEST = """# Ядра
[defaults]
flags = ["-O3"]

[[kernel]]
source = 'src\\add.c'
include_dirs = ["include"]
defines = { SCALE = 2, FAST = true }

[[kernel]]
name = "slow"
entry = "add"
source = "src/add.c"
flags = []
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_manifest_with_defaults_as_windows_saves_it(tmp_path, encoding):
    (tmp_path / "kernels.toml").write_bytes(MANIFEST.replace("\n", "\r\n").encode(encoding))
    first, second = read_manifest(str(tmp_path))
    assert (first.name, first.source, first.flags, first.include_dirs) == ("add", "src/add.c", ("-O3",), ("include",))
    assert first.defines == (("FAST", "1"), ("SCALE", "2"))
    assert (second.name, second.entry, second.flags, second.root) == ("slow", "add", (), str(tmp_path))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[[kernel]\n", "not valid TOML: .*line 1"),
        ("", "lists no kernel"),
        ("[kernel]\nsource = 'a.c'", "in double brackets"),
        ("[[kernels]]", "unknown key 'kernels'; did you mean 'kernel'"),
        ("[[kernel]]\nname = 'a'\nsorce = 'a.c'", "kernel 'a': unknown key 'sorce'; did you mean 'source'"),
        ("[[kernel]]\nname = 'a'", "kernel 'a': has no source"),
        ("[[kernel]]\nsource = 'a.rs'", "kernel 1: a.rs: cannot tell its language"),
        ("[[kernel]]\nsource = 'a.c'\nflags = '-O3'", "flags: expected a list"),
        ("[[kernel]]\nsource = 'a.c'\ndefines = {X = [1]}", "defines: X is"),
        ("[[kernel]]\nsource = 'a.c'\nname = '../a'", "is not an entry's name"),
        ("[[kernel]]\nsource = 'a.c'\n[[kernel]]\nsource = 'a.c'", "kernel 2: an earlier kernel is named 'a' too"),
        ("x = " + "[" * 5000, "nests too deeply|not valid TOML"),
    ],
    ids=lambda value: value[:30],
)
def test_mistake_in_a_manifest(tmp_path, text, message):
    (tmp_path / "kernels.toml").write_text(text)
    with pytest.raises(ArgumentError, match=f"kernels.toml: .*({message})"):
        read_manifest(str(tmp_path))
