import os
import shutil
import subprocess

import pytest

from kernel_cache import CompileError, Kernel, KernelCache, KernelManager, KernelMeta, LoadError
from kernel_cache.compiler import hashes
from kernel_cache.compiler.batch import Options, build_batch
from kernel_cache.compiler.build import build_kernel
from kernel_cache.hardware import cpu as host_cpu

from support.clocks import JumpingClock
from support.processes import together
from support.samples import answer_source, compile_c, files_in, script, source_kernel, write_all


@pytest.fixture(params=["gcc", "clang"])
def compiler(request, need, monkeypatch, either_way):
    monkeypatch.setenv("CC", need(request.param))
    return request.param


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
    assert len({build_kernel(source_kernel(tmp_path, source, **each), cache).pack.name for each in options}) == len(
        options
    )


def test_another_compiler_behind_the_same_name_rebuilds(outcome, tmp_path):
    for value in (1, 2):
        wrapper = script(tmp_path / "mycc", f'exec cc "$@" -Wl,--defsym=unused={value}')
        assert outcome(source_kernel(tmp_path, answer_source(7), compiler=wrapper)) == (7, True)


def test_same_compiler_through_a_symlink_hits(outcome, tmp_path):
    (tmp_path / "alias").symlink_to(shutil.which("cc"))
    assert outcome(source_kernel(tmp_path, answer_source(1), compiler=tmp_path / "alias")) == (1, True)
    (tmp_path / "alias").unlink()
    assert outcome(source_kernel(tmp_path, answer_source(1))) == (1, False)


@pytest.mark.parametrize(
    "flags", [["-L.", "-lhelper"], ["libhelper.a"], ["helper.o"], ["-fuse-ld=gold", "-L.", "-lhelper"]]
)
def test_changed_link_input_rebuilds(compiler, outcome, tmp_path, flags):
    kernel = source_kernel(tmp_path, answer_source("helper()", "int helper(void);"), flags=flags)
    for value in (1, 2):
        (tmp_path / "helper.c").write_text(helper := f"int helper(void) {{ return {value}; }}")
        (tmp_path / "helper.o").write_bytes(compile_c(helper, "-c"))
        subprocess.run(["ar", "rcs", "libhelper.a", "helper.o"], cwd=tmp_path, check=True)
        assert [outcome(kernel), outcome(kernel)] == [(value, True), (value, False)]


def test_files_behind_a_thin_archive_or_assembly_are_never_stale(outcome, tmp_path, either_way):
    (tmp_path / "a=b").mkdir()
    (tmp_path / "a=b/data.s").write_text('.data\n.globl data\n.include "data.inc"\n.section .note.GNU-stack\n')
    source = answer_source("data", "extern int data;")
    for value in (1, 2):
        (tmp_path / "data.inc").write_text(f"data: .long {value}\n")
        (tmp_path / "data.o").write_bytes(compile_c(f"int data = {value};", "-c"))
        subprocess.run(["ar", "rcsT", "libthin.a", "data.o"], cwd=tmp_path, check=True)
        (tmp_path / "data.c").write_text(f"int data = {value};")
        for flags in (["a=b/data.s", "-I."], ["-L.", "-lthin"], ["data.c"]):
            assert outcome(source_kernel(tmp_path, source, flags=flags)) == (value, True)


INCBIN = """__asm__(".section .rodata\\ndata: .incbin \\"FOLDER/data.bin\\"\\n.text");
extern const char data[] __attribute__((visibility("hidden")));"""


@pytest.mark.parametrize(
    ("prelude", "expression", "flags", "reason"),
    [
        (INCBIN, "data[0] - 48", [], "answer.c reads a file with .incbin"),
        ("", "N", ["@flags"], "the flag @flags reads"),
        ('#include "time.h"', "sizeof NOW / 9 * VALUE", [], "time.h uses __TIME__"),
        ('#include "n.h"', "sizeof NOW / 12 * VALUE", ["-DNOW=__DATE__"], "the flag -DNOW=__DATE__ uses __DATE__"),
        ('#define H "n.h"\n#if __has_include(H)\n#include H\n#endif', "VALUE", [], "passes a macro to __has_include"),
    ],
    ids=["incbin", "response file", "time", "date", "has_include"],
)
def test_what_cannot_be_keyed_is_built_every_time(
    cache, tmp_path, root, either_way, prelude, expression, flags, reason
):
    """Only the clock is out of a watcher's sight."""
    is_cached = either_way == "watched" and " uses " not in reason
    kernel = source_kernel(tmp_path, answer_source(expression, prelude.replace("FOLDER", str(tmp_path))), flags=flags)
    for value in (1, 2):
        for name, text in [("data.bin", value), ("flags", f"-DN={value}"), ("n.h", f"#define VALUE {value}")]:
            (tmp_path / name).write_text(str(text))
        (tmp_path / "time.h").write_text('#include "n.h"\n#define NOW __TIME__')
        build = build_kernel(kernel, cache)
        assert (KernelManager("cpu", cache).load(build.pack)()[0], build.compiled) == (value, True)
        assert not build_kernel(kernel, cache).compiled if is_cached else reason in build.uncached
    assert (len(list(KernelMeta(root))), cache.stats()["misses"]["uncacheable"]) == ((2, 0) if is_cached else (0, 2))


def test_time_in_a_comment_is_no_reason(outcome, tmp_path):
    kernel = source_kernel(tmp_path, answer_source(1, '// __TIME__ "\n/* .incbin */'))
    assert [outcome(kernel), outcome(kernel)] == [(1, True), (1, False)]


@pytest.mark.parametrize("edited", ["answer.c", "n.h"])
@pytest.mark.parametrize("moment", ["before", "after"])
def test_file_edited_during_the_compile_is_not_stored_under_the_old_key(outcome, tmp_path, edited, moment):
    """Whichever text the compiler saw, each text afterwards gives its own answer."""
    edit = f'case "$*" in *-shared*) rm {tmp_path}/once 2>/dev/null && sed -i s/100/200/ {tmp_path}/{edited};; esac'
    body = f'{edit}\nexec cc "$@"' if moment == "before" else f'cc "$@" || exit\n{edit}\ntrue'
    (tmp_path / "n.h").write_text("#define N 100")
    (tmp_path / "once").touch()
    source = answer_source("N + 100", '#include "n.h"')
    kernel = source_kernel(tmp_path, source, compiler=script(tmp_path / "mycc", body))
    assert [outcome(kernel), outcome(kernel)] == [(300, True), (300, False)]
    (tmp_path / edited).write_text((tmp_path / edited).read_text().replace("200", "100"))
    assert outcome(kernel) == (200, True)


def test_file_that_keeps_changing_is_not_stored(cache, tmp_path, root):
    body = f'cc "$@" || exit\ncase "$*" in *-shared*) echo >> {tmp_path}/answer.c;; esac'
    build = build_kernel(source_kernel(tmp_path, answer_source(1), compiler=script(tmp_path / "mycc", body)), cache)
    assert (build.uncached, list(KernelMeta(root))) == ("answer.c changed while it was compiled", [])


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
        ("answer.cpp", f"namespace ops {{ {answer_source(1)} }}", "so give the whole name"),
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


@pytest.fixture
def settled(monkeypatch, cache):
    """Files count as old at once, so that their hashes are remembered between runs as real headers' are."""
    cache.tiers.clock = JumpingClock(ahead=10)
    monkeypatch.setattr(hashes, "_SMALL_BYTES", 8)


def test_deep_header_with_the_same_size_and_an_older_mtime_rebuilds(compiler, outcome, tmp_path, settled):
    write_all(tmp_path, {"a.h": '#include "sub/b.h"', "sub/b.h": '#include "c d.h"', "sub/c d.h": "#define N 1"})
    kernel = source_kernel(tmp_path, answer_source("N", '#include "a.h"'))
    deep = tmp_path / "sub/c d.h"
    os.utime(deep, (1000, 1000))
    assert [outcome(kernel), outcome(kernel)] == [(1, True), (1, False)]
    deep.write_text("#define N 2")
    os.utime(deep, (1000, 1000))
    assert outcome(kernel) == (2, True)


HAS_NEW = "#if __has_include(<extra/new.h>)\n#define N 2\n#else\n#define N 1\n#endif"
ONE, TWO = "#define N 1", "#define N 2"
SHADOWS = {
    "earlier folder": ("#include <n.h>", {"late/n.h": ONE}, "early/n.h", TWO),
    "subfolder": ("#include <x/y/n.h>", {"late/x/y/n.h": ONE, "early/x/other.h": ""}, "early/x/y/n.h", TWO),
    "beside the source": ('#include "n.h"', {"late/n.h": ONE}, "src/n.h", TWO),
    "beside a header": ("#include <x/a.h>", {"late/x/a.h": '#include "n.h"', "early/n.h": ONE}, "late/x/n.h", TWO),
    "through a macro": ('#define H "n.h"\n#include H', {"late/n.h": ONE}, "src/n.h", TWO),
    "system header": ("#include <limits.h>\n#define N (CHAR_BIT / 8)", {}, "late/limits.h", "#define CHAR_BIT 16"),
    "include_next": ("#include <n.h>", {"early/n.h": "#include_next <n.h>", "last/n.h": ONE}, "late/n.h", TWO),
    "skipped for pragma once": (
        '#include "../late/n.h"\n#include "n.h"',
        {"late/n.h": f"#pragma once\n{ONE}"},
        "src/n.h",
        f"#undef N\n{TWO}",
    ),
    "has_include": (HAS_NEW, {}, "late/extra/new.h", ""),
    "folder that was not there": ("#include <n.h>", {"late/n.h": ONE}, "absent/n.h", TWO),
}


@pytest.mark.parametrize("case", SHADOWS)
def test_new_header_that_shadows_rebuilds_and_an_unrelated_one_hits(compiler, outcome, tmp_path, case):
    prelude, files, shadow, text = SHADOWS[case]
    write_all(tmp_path, {"early/.keep": "", "late/.keep": "", "src/answer.c": answer_source("N", prelude), **files})
    folders = ["absent", "early", "late", "last"]
    kernel = Kernel.from_file("src/answer.c", args=["out x: int32[1]"], include_dirs=folders, root=tmp_path)
    assert outcome(kernel) == (1, True)
    write_all(tmp_path, {"early/unrelated.h": "", "src/unrelated.h": ""})
    assert outcome(kernel) == (1, False)
    write_all(tmp_path, {shadow: text})
    assert outcome(kernel) == (2, True)
    (tmp_path / shadow).unlink()
    assert outcome(kernel)[0] == 1


def test_forced_header_that_is_shadowed_rebuilds(compiler, outcome, tmp_path):
    write_all(tmp_path, {"inc/n.h": ONE})
    kernel = source_kernel(tmp_path, answer_source("N"), flags=["-Iinc", "-include", "n.h"])
    assert [outcome(kernel), outcome(kernel)] == [(1, True), (1, False)]
    write_all(tmp_path, {"n.h": TWO})
    assert outcome(kernel) == (2, True)


def test_link_to_system_headers_that_is_turned_elsewhere_rebuilds(compiler, outcome, tmp_path):
    write_all(tmp_path, {"1/n.h": ONE, "2/n.h": TWO})
    kernel = source_kernel(
        tmp_path / "ops", answer_source("N", "#include <n.h>"), flags=["-isystem", f"{tmp_path}/current"]
    )
    for value in (1, 2):
        (tmp_path / "current").unlink(missing_ok=True)
        (tmp_path / "current").symlink_to(str(value))
        assert outcome(kernel) == (value, True)


def test_ccache_behind_the_compiler_gives_no_stale_result(cache, tmp_path, monkeypatch, need):
    monkeypatch.setenv("CCACHE_DIR", str(tmp_path / "ccache"))
    options = {"compiler": f"{need('ccache')} gcc", "flags": ["-Ia", "-Ib"]}
    kernel = source_kernel(tmp_path, answer_source("N", "#include <n.h>"), **options)
    for value, folder in ((1, "b"), (2, "a")):
        write_all(tmp_path, {f"{folder}/n.h": f"#define N {value}", "a/.keep": ""})
        monkeypatch.setenv("CCACHE_SLOPPINESS", "include_file_mtime,include_file_ctime")
        linked = build_batch([kernel], cache, Options(link="all"))[-1].build.pack
        assert KernelManager("cpu", cache).load(linked)()[0] == value


def test_file_that_a_wrapper_sources_and_declared_inputs_rebuild(outcome, tmp_path):
    body = f'. "$(dirname "$0")/flags.sh"; exec cc $FLAGS -DB=$(cat {tmp_path}/b) "$@"'
    kernel = source_kernel(
        tmp_path, answer_source("A + B"), compiler=script(tmp_path / "mycc", body), inputs=[tmp_path / "b"]
    )
    for a, b in [(1, 10), (2, 10), (2, 20)]:
        write_all(tmp_path, {"flags.sh": f"FLAGS=-DA={a}", "b": str(b)})
        assert [outcome(kernel), outcome(kernel)] == [(a + b, True), (a + b, False)]


def test_flags_copied_from_a_makefile(compiler, outcome, tmp_path):
    source = 'extern "C" ' + answer_source("int(3.5)")
    kernel = source_kernel(tmp_path, source, flags=["-MMD", "-MP", "-MF", "x.d", "-x", "c++", "-Werror"])
    assert [outcome(kernel), outcome(kernel)] == [(3, True), (3, False)]


def test_new_library_that_shadows_rebuilds(outcome, tmp_path, either_way):
    kernel = source_kernel(tmp_path, answer_source("helper()", "int helper(void);"), flags=["-L", "a", "-Lb", "-lh"])
    for value, folder in enumerate("ba"):
        (tmp_path / folder).mkdir()
        (tmp_path / "h.o").write_bytes(compile_c(f"int helper(void) {{ return {value}; }}", "-c"))
        subprocess.run(["ar", "rcs", f"{folder}/libh.a", "h.o"], cwd=tmp_path, check=True)
        assert [outcome(kernel), outcome(kernel)] == [(value, True), (value, False)]


REACHED_BY = {
    "parent folder": ('#include "../common/n.h"', {}),
    "include_dirs": ("#include <n.h>", {"include_dirs": ["../common"]}),
    "-I": ("#include <n.h>", {"flags": ["-I../common"]}),
    "-isystem": ("#include <n.h>", {"flags": ["-isystem", "../ops/" * 30 + "../common"]}),  # long, so gcc resolves it
    "up from -isystem": ("#include <up.h>", {"flags": ["-isystem", "../ops/" * 30 + "../common/sub"]}),
    "-include": ("", {"flags": ["-include", "../common/n.h"]}),
}


@pytest.mark.parametrize("case", REACHED_BY)
def test_each_checkout_gets_its_own_header_from_outside_the_project(compiler, outcome, tmp_path, case):
    prelude, options = REACHED_BY[case]
    for checkout, value, compiled in [("one", 1, True), ("two", 2, True), ("three", 1, False)]:
        write_all(
            tmp_path / checkout, {"common/n.h": f"#define N {value}", "ops/answer.c": answer_source("N", prelude)}
        )
        write_all(tmp_path / checkout, {"common/sub/up.h": '#include "../n.h"'})
        kernel = Kernel.from_file("answer.c", args=["out x: int32[1]"], root=tmp_path / checkout / "ops", **options)
        assert outcome(kernel) == (value, compiled)


@pytest.mark.parametrize("way", ["flags", "include_dirs", "CPATH"])
def test_absolute_paths_hit_from_another_prefix(compiler, outcome, tmp_path, monkeypatch, way):
    for prefix, value, compiled in [("one", 1, True), ("a/b c", 1, False), ("three", 2, True)]:
        write_all(tmp_path / prefix, {"neighbour/include/n.h": f"#define N {value}"})
        folder = f"{tmp_path}/{prefix}/neighbour/include"
        monkeypatch.setenv("CPATH", folder if way == "CPATH" else "")
        options = {"flags": {"flags": [f"-I{folder}"]}, "include_dirs": {"include_dirs": [folder]}}.get(way, {})
        kernel = source_kernel(tmp_path / prefix / "ops", answer_source("N", "#include <n.h>"), **options)
        assert outcome(kernel) == (value, compiled)


def test_warm_hit_starts_no_process_whatever_was_touched(cache, tmp_path, monkeypatch):
    (tmp_path / "n.h").write_text("#include <math.h>")
    kernel = source_kernel(tmp_path, answer_source(1, '#include "n.h"'))
    build_kernel(kernel, cache)
    for name in ("n.h", "answer.c"):
        (tmp_path / name).touch()
    monkeypatch.setenv("UNRELATED", "1")
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setattr(subprocess, "Popen", None)
    assert not build_kernel(kernel, cache).compiled


def test_wrapper_that_finds_another_compiler_rebuilds(cache, tmp_path, monkeypatch, need):
    kernel = source_kernel(tmp_path, answer_source(1), compiler=script(tmp_path / "wrapper", 'exec inner "$@"'))
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    compiled = []
    for real in ("gcc", "clang", "gcc"):
        (tmp_path / "inner").unlink(missing_ok=True)
        (tmp_path / "inner").symlink_to(need(real))
        compiled.append(build_kernel(kernel, cache).compiled)
    assert compiled == [True, True, False]


def test_another_assembler_on_path_rebuilds(outcome, either_way, tmp_path, monkeypatch, need):
    kernel = source_kernel(tmp_path, answer_source(1), compiler=need("gcc"))
    assert outcome(kernel) == (1, True)
    script(tmp_path / "as", f'exec {need("as")} "$@"')
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    assert outcome(kernel) == (1, True)


def test_native_build_is_for_this_processor_only(cache, tmp_path, monkeypatch):
    native = source_kernel(tmp_path, answer_source(1), flags=["-march=native"])
    portable = source_kernel(tmp_path, answer_source(1))
    pack, _ = (build_kernel(kernel, cache).pack for kernel in (native, portable))
    needed = pack.json_info.needs.cpu_features
    assert needed and KernelManager("cpu", cache).load(pack)()[0] == 1
    older = dict.fromkeys(("flags", "Features"), " ".join(host_cpu._features() - {needed[0]}))
    monkeypatch.setattr(host_cpu, "_cpuinfo", lambda real=host_cpu._cpuinfo(): real | older)  # noqa: B008
    with pytest.raises(LoadError, match=f"the binary needs {needed[0]}, which this processor lacks"):
        KernelManager("cpu", cache).load(pack)
    assert [build_kernel(kernel, cache).compiled for kernel in (native, portable)] == [True, False]


def test_warnings_are_shown_again_on_a_hit(manager, tmp_path, warnings):
    kernel = source_kernel(tmp_path, answer_source(1, "static int unused;"), flags=["-Wall"])
    manager.load(kernel), manager.load(kernel)
    first, again = warnings()
    assert first == again and first.startswith("answer.c:1:")


def test_compiler_leaves_nothing_in_the_project(outcome, tmp_path):
    assert outcome(source_kernel(tmp_path / "ops", answer_source(1), flags=["-save-temps=cwd"])) == (1, True)
    assert files_in(tmp_path / "ops") == ["answer.c"]


def test_precompiled_header_is_not_trusted_unwatched(cache, tmp_path, need, unwatched):
    (tmp_path / "n.h").write_text("#define N 1")
    subprocess.run([need("gcc"), "-O2", "-fPIC", "n.h"], cwd=tmp_path, check=True)
    kernel = source_kernel(tmp_path, answer_source("N", '#include "n.h"'), compiler="gcc")
    assert build_kernel(kernel, cache).uncached.startswith("n.h has a precompiled header")


def test_processes_compile_a_source_once(root, tmp_path):
    kernel = source_kernel(tmp_path, answer_source(1))
    assert sum(together(6, lambda _: build_kernel(kernel, KernelCache(root, strict=True)).compiled)) == 1


@pytest.mark.parametrize("harm", [lambda data: data[:50], lambda data: data.replace(b'"files":{"a', b'"files":{"b')])
def test_damaged_record_is_a_miss(outcome, tmp_path, root, harm):
    kernel = source_kernel(tmp_path, answer_source(1))
    outcome(kernel)
    (record,) = root.glob("*.deps")
    record.write_bytes(harm(record.read_bytes()))
    assert [outcome(kernel), outcome(kernel)] == [(1, True), (1, False)]


def test_record_serves_from_a_layer_and_holds_no_path_of_the_project(root, tmp_path):
    kernel = source_kernel(tmp_path, answer_source(1, "#include <math.h>"))
    build_kernel(kernel, KernelCache(tmp_path / "layer"))
    assert not build_kernel(kernel, KernelCache(root, layers=[tmp_path / "layer"], no_compile=True)).compiled
    assert all(bytes(tmp_path) not in path.read_bytes() for path in (tmp_path / "layer").glob("answer_*"))


def test_records_go_with_their_entries(root, tmp_path):
    cache = KernelCache(root, max_entries=2)
    for number in range(5):
        build_kernel(source_kernel(tmp_path, answer_source(number)), cache)
    assert len(list(root.glob("*.deps"))) == cache.stats()["entries"] == 1
    assert cache.stats()["bytes"] == sum(path.stat().st_size for path in root.glob("answer_*"))
    assert [verdict.status for verdict in KernelMeta(root).scan()] == ["ok"]
    cache.clear()
    assert not list(root.glob("answer_*"))


def test_debug_log_has_the_misses_of_source_builds_too(outcome, tmp_path, caplog):
    caplog.set_level("DEBUG", "kernel_cache")
    kernel = source_kernel(tmp_path, answer_source(1))
    assert [outcome(kernel), outcome(kernel)] == [(1, True), (1, False)]
    assert [message.rpartition(": ")[2] for message in caplog.messages] == ["miss, absent", "hit, directory"]
