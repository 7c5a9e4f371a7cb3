"""Changes that leave no trace in a compiler's reads: variables, the loader's index, and a file server's lag."""

import os
import re
import shutil
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest

from kernel_cache.compiler import hashes
from kernel_cache.compiler.build import build_kernel
from kernel_cache.compiler.dependencies import facts, loader_cache
from kernel_cache.compiler.hashes import FileHashes

from support.samples import answer_source, script, source_kernel, write_all

IN_C = """#include <stdio.h>
#include <stdlib.h>
int main(void) { return fputs(getenv("SITE") ? getenv("SITE") : "", fopen("out.bin", "w")) < 0; }"""
IN_PYTHON = "import os\nname = 'si'.upper() + 'TE'\nopen('out.bin', 'w').write(os.environ.get(name, ''))"


def tool_in(language, folder):
    """Return the command of a tool that writes the value of SITE."""
    if language == "c":
        subprocess.run(["cc", "-xc", "-", "-o", folder / "tool"], input=IN_C.encode(), check=True)
        return [folder / "tool"]
    if language == "awk":
        return [script(folder / "tool", """awk 'BEGIN { printf "%s", ENVIRON["SITE"] }' > out.bin""")]
    if language == "shell":
        return [script(folder / "tool", 'name=SI; eval "printf %s \\"\\$${name}TE\\"" > out.bin')]
    write_all(folder, {"tool.py": IN_PYTHON})
    return [sys.executable, "-S", "tool.py"]


@pytest.mark.parametrize("language", ["c", "awk", "shell", "python"])
def test_variable_that_a_tool_reads_and_nobody_names(cache, tmp_path, monkeypatch, language):
    kernel = source_kernel(tmp_path, "", command=list(map(str, tool_in(language, tmp_path))), outputs=["out.bin"])
    seen = []
    for value in ("1", None, "2", "1", None):
        monkeypatch.delenv("SITE", raising=False)
        if value:
            monkeypatch.setenv("SITE", value)
        build = build_kernel(kernel, cache)
        seen.append((build.pack.binary, build.compiled))
    assert seen == [(b"1", True), (b"", True), (b"2", True), (b"1", False), (b"", False)]


def test_variable_that_a_compiled_tool_does_not_mention_hits(cache, tmp_path, monkeypatch):
    kernel = source_kernel(tmp_path, "", command=[str(*tool_in("c", tmp_path))], outputs=["out.bin"])
    build_kernel(kernel, cache)
    for name in ("RANK", "POD_NAME", "HOSTNAME", "TERM"):
        monkeypatch.setenv(name, "7")
    assert not build_kernel(kernel, cache).compiled


@pytest.mark.parametrize("pattern", ["*answer.c*", "*-DTUNED*"])
def test_variable_that_a_wrapper_reads_for_certain_kernels(outcome, tmp_path, monkeypatch, pattern):
    wrapper = script(tmp_path / "wrapper", f'case "$*" in {pattern}) set -- -DN=$SITE "$@" ;; esac; exec cc "$@"')
    kernel = source_kernel(tmp_path, answer_source("N"), compiler=wrapper, defines={"TUNED": 1})
    seen = []
    for value in "121":
        monkeypatch.setenv("SITE", value)
        seen.append(outcome(kernel))
    assert seen == [(1, True), (2, True), (1, False)]


def test_variable_that_a_wrapper_of_nvcc_reads_for_certain_files(cache, tmp_path, monkeypatch, need):
    body = f'case "$*" in *answer.cu*) set -- -DSITE=$SITE "$@" ;; esac; exec {need("nvcc")} "$@"'
    source = 'extern "C" __global__ void answer(int *x) { *x = SITE; }'
    options = {"compiler": script(tmp_path / "wrapper", body), "arch": "compute_80"}
    kernel, seen = source_kernel(tmp_path, source, "answer.cu", **options), []
    for value in ("1234", "5678", "1234"):
        monkeypatch.setenv("SITE", value)
        build = build_kernel(kernel, cache)
        seen.append((value.encode() in build.pack.binary, build.compiled))
    assert seen == [(True, True), (True, True), (True, False)]


def test_tool_that_asks_about_the_processor(cache, tmp_path, monkeypatch):
    tool = script(tmp_path / "tool", "grep -c avx /proc/cpuinfo > out.bin; true")
    kernel = source_kernel(tmp_path, "", command=[tool], outputs=["out.bin"])
    assert [build_kernel(kernel, cache).compiled for _ in range(2)] == [True, False]
    monkeypatch.setattr(facts, "describe_cpu", lambda: "another processor")
    assert build_kernel(kernel, cache).compiled


def test_library_that_ldconfig_puts_first(cache, tmp_path, monkeypatch, need):
    """The real ldconfig indexes a root of the test's own, and kcache is shown that index."""
    library = re.search(r"=> (\S+/libbfd\S+)", subprocess.check_output(["ldd", need("as")], text=True))[1]
    ldconfig = shutil.which("ldconfig") or need("/sbin/ldconfig")
    write_all(image := tmp_path / "image", {"etc/ld.so.conf": "/first\n/second\n", "first/a": "", "second/a": ""})
    monkeypatch.setattr(loader_cache, "PATH", str(image / "etc/ld.so.cache"))
    kernel = source_kernel(tmp_path / "ops", answer_source(1), compiler="gcc")
    unrelated = subprocess.check_output(["cc", "-print-file-name=libgomp.so.1"], text=True).strip()
    compiled = []
    for source, folder in [(library, "second"), (unrelated, "first"), (library, "first")]:
        shutil.copy(source, image / folder)
        subprocess.run([ldconfig, "-r", image], check=True, capture_output=True)
        compiled.append(build_kernel(kernel, cache).compiled)
    assert compiled == [True, False, True]


def test_edit_during_a_compile_on_a_server_whose_clock_is_behind(outcome, tmp_path, monkeypatch):
    monkeypatch.setattr(FileHashes, "start_of_compile", lambda self: time.time_ns() + 3600 * 10**9)
    write_all(tmp_path, {"n.h": "#define N 1"})
    kernel = source_kernel(tmp_path, answer_source("N", '#include "n.h"'))
    unchanged_since, edits = FileHashes.unchanged_since, iter(["#define N 2"])

    def after_an_edit(self, *args, **keywords):
        for text in edits:
            write_all(tmp_path, {"n.h": text})
        return unchanged_since(self, *args, **keywords)

    monkeypatch.setattr(FileHashes, "unchanged_since", after_an_edit)
    assert [outcome(kernel), outcome(kernel)] == [(2, True), (2, False)]


def test_remembered_hash_is_not_believed_on_a_stale_stat(tmp_path, monkeypatch):
    (header := tmp_path / "n.h").write_text("1")
    file_hashes = FileHashes(None, SimpleNamespace(time=lambda: time.time() + 60))
    before, stale = file_hashes.digest(str(header), remember=True), os.stat(header)
    header.write_text("22")
    with monkeypatch.context() as patch:
        patch.setattr(hashes.os, "stat", lambda path: stale)  # as an NFS client answers
        file_hashes.begin_again()
    assert file_hashes.digest(str(header)) != before


@pytest.mark.parametrize(
    ("name", "text"), [("answer.so", "mine"), ("answer.json", '{"mine": 1}'), ("answer.json", "{")]
)
def test_output_never_replaces_a_file_of_the_users(kcache, tmp_path, name, text):
    write_all(tmp_path, {"answer.c": answer_source(1), "kernels.toml": '[[kernel]]\nsource = "answer.c"'})
    write_all(tmp_path / "out", {name: text})
    assert f"out/{name}: " in kcache("build", "--out", "out", status=1).output
    assert (tmp_path / "out" / name).read_text() == text
