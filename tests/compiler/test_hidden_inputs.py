"""Inputs that no flag shows. Watched, each change causes one compile; unwatched, it never gives the old answer."""

import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from kernel_cache.compiler.build import build_kernel
from kernel_cache.compiler.includes import scan
from kernel_cache.compiler.watch.events import READ
from kernel_cache.compiler.watch.trace import call, watch

from support.samples import answer_source, script, source_kernel, write_all


@pytest.fixture
def follows(outcome, either_way):
    """A function that checks that the kernel's answer follows `change(1)` and `change(2)`."""

    def check(kernel, change):
        for value in (1, 2):
            change(value)
            assert outcome(kernel) == (value, True)
            answer, compiled = outcome(kernel)
            assert answer == value and not (compiled and either_way == "watched")

    return check


def writes(folder, name, text):
    return lambda value: write_all(folder, {name: text % value})


def test_precompiled_header(follows, tmp_path, need):
    def precompile(value):
        write_all(tmp_path, {"all.h": '#include "n.h"', "n.h": f"#define N {value}"})
        subprocess.run([need("gcc"), "-O2", "-fPIC", "all.h"], cwd=tmp_path, check=True)
        write_all(tmp_path, {"n.h": "#define N 0"})

    follows(source_kernel(tmp_path, answer_source("N"), compiler="gcc", flags=["-include", "all.h"]), precompile)


@pytest.mark.parametrize(
    ("compiler", "flags", "name", "text"),
    [
        ("gcc", ["-Btools/", "--specs=board.specs"], "tools/board.specs", "*cpp:\n+ -DN=%d\n\n"),
        ("gcc", ["-specs", "board.specs"], "board.specs", "*cpp:\n+ -DN=%d\n\n"),
        ("gcc", ["--include", "n.h"], "n.h", "#define N %d"),
        ("gcc", ["-Wp,@more"], "more", "-DN=%d"),
        ("clang", ["--config", "./board.cfg"], "board.cfg", "-DN=%d\n"),
    ],
)
def test_file_of_options(follows, tmp_path, need, compiler, flags, name, text):
    kernel = source_kernel(tmp_path, answer_source("N"), compiler=need(compiler), flags=flags)
    follows(kernel, writes(tmp_path, name, text))


def test_variable_that_a_specs_file_reads(follows, tmp_path, monkeypatch):
    write_all(tmp_path, {"board.specs": "*cpp:\n+ -DN=%:getenv(BOARD +0)\n\n"})
    kernel = source_kernel(tmp_path, answer_source("N"), compiler="gcc", flags=["-specs=board.specs"])
    follows(kernel, lambda value: monkeypatch.setenv("BOARD", str(value)))


def test_configuration_that_appears_beside_clang(follows, tmp_path, need):
    (tmp_path / "tools/bin").mkdir(parents=True)
    clang = shutil.copy(need("clang"), tmp_path / "tools/bin" / f"{os.uname().machine}-pc-linux-gnu-clang")
    kernel = source_kernel(tmp_path, answer_source("N", "#ifndef N\n#define N 1\n#endif"), compiler=clang)
    follows(kernel, lambda value: value == 2 and write_all(tmp_path, {f"{clang}.cfg": "-DN=2\n"}))


def test_library_of_the_compiler_that_is_replaced(cache, tmp_path, monkeypatch, either_way, need):
    loaded = subprocess.check_output(["ldd", need("as")], text=True)
    library = re.search(r"=> (\S+/libbfd\S+)", loaded)[1]
    kernel = source_kernel(tmp_path, answer_source(1), compiler="gcc")
    (libraries := tmp_path.parent / f"{tmp_path.name}-libraries").mkdir()
    compiled = [build_kernel(kernel, cache).compiled]
    monkeypatch.setenv("LD_LIBRARY_PATH", str(libraries))
    copy = shutil.copy(library, libraries)
    for addition in (b"", b"rebuilt", b"", b"again"):
        with open(copy, "ab") as file:
            file.write(addition)
        compiled.append(build_kernel(kernel, cache).compiled)
    assert compiled == [True, False, True, False, True]


def test_file_that_a_linker_script_includes(follows, tmp_path):
    write_all(tmp_path, {"main.ld": "SECTIONS { .table : { table = .; INCLUDE rows.ld } } INSERT AFTER .data;"})
    kernel = source_kernel(tmp_path, answer_source("table", "extern int table;"), flags=["-Lld", "-Wl,-T,main.ld"])
    follows(kernel, writes(tmp_path, "ld/rows.ld", "LONG(%d)"))


def test_directive_in_two_strings_and_a_member_named_like_it(follows, outcome, tmp_path):
    embed = f'__asm__(".data\\n.hidden data\\ndata: .inc" "bin \\"{tmp_path}/data\\"\\n.text"); extern char data;'
    follows(source_kernel(tmp_path, answer_source("data - 48", embed)), writes(tmp_path, "data", "%d"))
    member = source_kernel(tmp_path, answer_source("s.incbin", "static struct { int incbin; } s;"))
    assert [outcome(member), outcome(member)] == [(0, True), (0, False)]


WRAPPERS = {
    "flag": 'exec cc -DN="$SITE" "$@"',
    "name that is worked out": 'name=SI; eval "value=\\$${name}TE"; exec cc -DN=$value "$@"',
    "search path": 'CPATH="$(dirname "$0")/$SITE" exec cc -include n.h "$@"',
}


@pytest.mark.parametrize("case", WRAPPERS)
def test_variable_that_a_wrapper_reads(follows, tmp_path, monkeypatch, case):
    write_all(tmp_path, {"1/n.h": "#define N 1", "2/n.h": "#define N 2"})
    kernel = source_kernel(tmp_path, answer_source("N"), compiler=script(tmp_path / "wrapper", WRAPPERS[case]))
    follows(kernel, lambda value: monkeypatch.setenv("SITE", str(value)))


def test_compiled_wrapper_with_a_compilers_name(follows, tmp_path, monkeypatch, need):
    source = f"""#include <stdlib.h>
    #include <unistd.h>
    int main(int count, char **words) {{
        char *more[200] = {{"{need("gcc")}", getenv("SITE")}};
        for (int i = 1; i < count; i++) more[i + 1] = words[i];
        return execv(more[0], more);
    }}"""
    subprocess.run(["cc", "-xc", "-", "-o", tmp_path / "gcc"], input=source.encode(), check=True)
    kernel = source_kernel(tmp_path, answer_source("N"), compiler=tmp_path / "gcc")
    follows(kernel, lambda value: monkeypatch.setenv("SITE", f"-DN={value}"))


def test_program_beside_a_wrapper_and_a_folder_that_it_lists(follows, tmp_path):
    wrapper = script(tmp_path / "cc", 'here=$(dirname "$0"); exec "$(ls -d "$here"/versions/* | tail -n 1)" "$@"')
    (tmp_path / "versions").mkdir()
    kernel = source_kernel(tmp_path / "ops", answer_source("N"), compiler=wrapper)
    follows(kernel, lambda value: script(tmp_path / f"versions/{value}", f'exec cc -DN={value} "$@"'))


def test_compiler_that_ccache_picks(follows, tmp_path, monkeypatch, need):
    monkeypatch.setenv("CCACHE_DIR", str(tmp_path / "ccache"))
    source = answer_source("N", "#ifdef __clang__\n#define N 2\n#else\n#define N 1\n#endif")
    kernel = source_kernel(tmp_path, source, compiler=f"{need('ccache')} cc")
    follows(kernel, lambda value: monkeypatch.setenv("CCACHE_COMPILER", need(("gcc", "clang")[value - 1])))


def test_unrelated_variable_costs_a_wrapper_one_question(outcome, tmp_path, monkeypatch):
    body = f'echo "rank $RANK" >&2; echo "$RANK $*" >> {tmp_path}/log; exec cc "$@"'
    kernel = source_kernel(tmp_path, answer_source(1), compiler=script(tmp_path / "wrapper", body))
    assert outcome(kernel) == (1, True)
    (tmp_path / "log").write_text("")
    monkeypatch.setenv("RANK", "7")
    assert [outcome(kernel), outcome(kernel)] == [(1, False), (1, False)]
    (question,) = (tmp_path / "log").read_text().splitlines()
    assert "-###" in question.split()


def test_wrapper_that_talks_to_a_server_is_not_cached(cache, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        call = f"import socket; socket.create_connection({server.getsockname()})"
        wrapper = script(tmp_path / "wrapper", f'{sys.executable} -c "{call}"; exec cc "$@"')
        build = build_kernel(source_kernel(tmp_path, answer_source(1), compiler=wrapper), cache)
    assert build.uncached == "it talks to a server, whose work cannot be watched"


def test_process_that_a_wrapper_leaves_behind_goes_on_working(cache, tmp_path):
    os.mkfifo(orders := tmp_path / "orders")
    os.mkfifo(answers := tmp_path / "answers")
    server = f"(sleep 1; read name < {orders}; cat $name > {answers}) > /dev/null 2>&1 &"
    wrapper = script(tmp_path / "wrapper", f'case "$*" in *-shared*) {server} ;; esac; exec cc "$@"')
    build = build_kernel(source_kernel(tmp_path, answer_source(1), compiler=wrapper), cache)
    orders.write_text(f"{tmp_path}/answer.c\n")
    assert (build.uncached, answers.read_text()) == ("it leaves a process running", answer_source(1))


def test_split_debug_information_is_kept_in_the_library(cache, tmp_path):
    binary = build_kernel(source_kernel(tmp_path, answer_source(1), flags=["-g", "-gsplit-dwarf"]), cache).pack.binary
    assert b".dwo" not in binary and b".debug_info" in binary


def test_many_comments_in_a_directive_are_scanned_at_once():
    assert not scan(b"#include " + b"/**/ " * 5000 + b";\n" + b"/* " * 50_000).included


def test_folder_with_an_accent_in_an_ascii_locale(tmp_path):
    manifest = '[[kernel]]\nsource = "answer.c"\ninclude_dirs = ["café"]'
    write_all(
        tmp_path,
        {"café/n.h": "#define N 1", "answer.c": answer_source("N", "#include <n.h>"), "kernels.toml": manifest},
    )
    variables = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [sys.executable, "-m", "kernel_cache.cli", "build"]
    printed = [subprocess.check_output(command, cwd=tmp_path, env=variables).splitlines()[-1] for _ in range(2)]
    assert printed == [b"1 built, 0 cached, 0 failed", b"0 built, 1 cached, 0 failed"]


def test_real_refusal_is_reported_and_plain_builds_are_still_cached(tmp_path):
    """A process tree can have only one listener, so under a watcher Linux itself refuses."""
    write_all(tmp_path, {"answer.c": answer_source(1), "kernels.toml": '[[kernel]]\nsource = "answer.c"'})
    script(tmp_path / "wrapper", 'exec cc "$@"')
    kcache = f"{sys.executable} -m kernel_cache.cli"
    lines = f"{kcache} doctor; {kcache} build; {kcache} build; CC=./wrapper {kcache} build"
    command = ["sh", "-c", f"cd {tmp_path}; ({lines}) > printed 2>&1"]
    assert watch(command, os.environ, str(tmp_path), call).status == 0
    printed = (tmp_path / "printed").read_text()
    assert "note: compilers cannot be watched here (seccomp: Device or resource busy)" in printed
    assert re.findall(r"(\d) built", printed) == ["1", "0", "1"]
    assert (
        "answer: is not cached, because wrapper is not gcc, clang or nvcc itself, and it cannot be watched" in printed
    )


def test_searching_path_for_a_command_adds_none_of_the_watchers_own_files(tmp_path):
    def files_read(program):
        trace = watch([program], os.environ, str(tmp_path), call)
        assert trace.status == 0
        return [event.path for event in trace.events if event.action == READ]

    assert files_read("true") == files_read(shutil.which("true"))


def test_watcher_runs_under_every_later_python_that_is_here(tmp_path, monkeypatch):
    """What Python does behind a call differs by version, and one held call with its lock taken would hang."""
    home = Path(sys.base_prefix).parent
    found = [*home.glob("3.1[2-9]*/bin/python3"), *Path("/usr/bin").glob("python3.1[1-9]")]
    for python in [sys.executable, *map(str, found)]:
        monkeypatch.setattr(sys, "executable", python)
        for command, status in ((["sh", "-c", "exit 3"], 3), (["/nonexistent"], 127), (["sh", "-c", "sleep 1 &"], 0)):
            trace = watch(
                command, os.environ, str(tmp_path), lambda words, env: subprocess.call(words, env=env, timeout=60)
            )
            assert trace.status == status, python
