"""A repeated hit, which is answered from a receipt and must never differ from a look in the cache."""

import marshal
import os
import shutil
import sys
from pathlib import Path

import pytest

from kernel_cache import KernelCache
from kernel_cache.cc.main import START
from kernel_cache.compiler.watch.events import FROM_FOLDER
from kernel_cache.compiler.watch.trace import call, watch

from support.cc import LAUNCHER, behaviour, imports_of, run, stats
from support.samples import REPOSITORY, script, write_all

COMMAND = ["gcc", "@flags", "-Wall", "-Iearly", "-Iinclude", "-MD", "-c", "src/main.c", "-o", "build/m.o"]


@pytest.fixture(autouse=True)
def first_build():
    write_all(Path(), {"flags": "-O1", "early/.keep": ""})
    run(LAUNCHER, *COMMAND)


def receipts(root):
    return sorted(root.glob(".kcache/receipts/*/*"))


def is_repeated(*command, **variables):
    return "kernel_cache.store.cache" not in imports_of(*command, **variables)


def test_hit_after_a_build_imports_next_to_nothing(root):
    assert behaviour(LAUNCHER, *COMMAND) == behaviour(*COMMAND)
    (entry,) = root.glob("*.json")
    os.utime(entry, (1000, 1000))
    others = {name for name in imports_of(*COMMAND, POD="another") if not name.startswith("kernel_cache")}
    assert others <= {"fcntl", "_sha256", "_sha2"}
    assert stats()["hits"]["directory"] == 2 and entry.stat().st_mtime > 1000


def test_question_loads_no_cache():
    assert not imports_of("gcc", "--version") & {"kernel_cache.store.cache", "kernel_cache.pack.pack", "orjson"}


def test_miss_loads_none_of_the_slow_libraries():
    slow = {"orjson", "filelock", "dataclasses", "logging", "tempfile", "shutil", "kernel_cache.pack.json_info"}
    assert not imports_of(*COMMAND, "-DNEW") & slow


def test_receipt_has_every_path_that_the_look_touched(root, tmp_path):
    """The watcher sees the look's system calls, whichever way Python makes them."""
    shutil.rmtree(root / ".kcache/receipts")
    command = [sys.executable, "-ISc", START, str(REPOSITORY), LAUNCHER, *COMMAND]
    trace = watch(command, os.environ | {"PWD": os.getcwd()}, str(tmp_path), call)
    _, questions, stamped, hashed, *_ = marshal.loads(receipts(root)[0].read_bytes()[64:])
    subjects = [question[1] for question in questions] + [file[0] for file in (*stamped, *hashed)]
    noted = {os.path.abspath(subject) for subject in subjects if isinstance(subject, str)}
    touched = [os.path.normpath(event.path.replace(FROM_FOLDER, "/")) for event in trace.events]
    # The look starts with the cache's settings. Before that, Python has started.
    touched = set(touched[touched.index(str(root / "kcache.toml")) :])
    verified_when_used = {str(path) for path in root.glob("*.o")}
    aside = (
        f"{root}/.kcache",
        f"{os.getcwd()}/build/",
        str(REPOSITORY),
        sys.prefix,
        sys.base_prefix,
        "/proc/",
        "/dev/",
    )
    assert len(noted) > 100
    assert {path for path in touched - noted - verified_when_used if not path.startswith(aside)} <= {str(root)}


def rewrite_keeping_size_and_time(path, text):
    before = os.stat(path)
    Path(path).write_text(text)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def another_gcc():
    os.mkdir("tools")
    script(Path("tools/gcc"), f'exec {shutil.which("gcc")} "$@" -O0')
    return {"PATH": f"{os.getcwd()}/tools:{os.environ['PATH']}"}


def link_in_the_way():
    os.unlink("build/m.d")
    os.symlink("../elsewhere.d", "build/m.d")


CHANGES = {
    "header": lambda: rewrite_keeping_size_and_time("include/n.h", "#define N 2\n"),
    "source": lambda: Path("src/main.c").write_text("int other;") and None,
    "response file": lambda: rewrite_keeping_size_and_time("flags", "-O0"),
    "earlier header": lambda: write_all(Path(), {"early/n.h": "#define N 3"}),
    "deleted header": lambda: os.unlink("include/n.h"),
    "variable": lambda: write_all(Path(), {"more/stdio.h": "#error new"}) or {"CPATH": "more"},
    "compiler on PATH": another_gcc,
    "language of the warning": lambda: {"LC_ALL": "C" if os.environ.get("LC_ALL") != "C" else "C.UTF-8"},
}


@pytest.mark.parametrize("change", CHANGES)
def test_change_after_the_receipt_is_seen(change):
    assert is_repeated(*COMMAND)
    variables = CHANGES[change]() or {}
    expected = behaviour(*COMMAND, **variables)
    assert [behaviour(LAUNCHER, *COMMAND, **variables) for _ in range(2)] == [expected] * 2


def test_output_that_overwrites_a_header_is_a_change_of_that_header():
    command = [LAUNCHER, "gcc", "-Iinclude", "-S", "src/main.c", "-o"]
    run(*command, "plain.h")
    run(*command, "include/n.h")
    run(*command, "include/n.h", status=1)


def test_link_in_an_outputs_place_is_left_to_the_compiler():
    link_in_the_way()
    run(LAUNCHER, *COMMAND)
    assert os.path.islink("build/m.d") and "src/main.c" in Path("elsewhere.d").read_text()


@pytest.mark.parametrize("damaged", ["*.o", "*.json", "*.deps", ".kcache/receipts/*/*"])
def test_damage_is_never_repeated(root, damaged):
    (path,) = root.glob(damaged)
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    assert not is_repeated(*COMMAND)
    assert behaviour(LAUNCHER, *COMMAND) == behaviour(*COMMAND)


def test_the_caches_own_changes_are_seen(root, builds):
    builds()
    (root / "kcache.toml").write_text("disable = true")
    assert not is_repeated(*COMMAND) and stats()["hits"]["directory"] == 0
    (root / "kcache.toml").unlink()
    assert not is_repeated(*COMMAND, KCACHE_RECACHE="1") and builds() == 1
    with KernelCache(root) as cache:
        cache.clear()
    assert not receipts(root)
    assert "forbids" in run(LAUNCHER, *COMMAND, status=1, KCACHE_NO_COMPILE="1").stderr


def test_receipt_that_others_could_have_written_is_not_believed(root):
    receipts(root)[0].chmod(0o666)
    assert not is_repeated(*COMMAND) and is_repeated(*COMMAND)


def test_receipt_holds_no_value_of_a_variable(root, tmp_path):
    wrapper = script(tmp_path / "wrap", 'exec gcc "$@"')  # for which every variable is asked about
    command = [wrapper, *COMMAND[1:]]
    run(LAUNCHER, *command, TOKEN="made-up-secret")
    assert is_repeated(*command, TOKEN="made-up-secret") and not is_repeated(*command, TOKEN="another")
    assert not [path for path in receipts(root) if b"made-up-secret" in path.read_bytes()]


def test_old_receipts_make_way(root):
    for digit in "0123456789abcdef":
        write_all(root, {f".kcache/receipts/{digit}/old": "x" * (1 << 18)})
        os.utime(root / f".kcache/receipts/{digit}/old", (1000, 1000))
    run(LAUNCHER, *COMMAND, "-DNEW", KCACHE_MAX_SIZE="10M")
    assert [path.name for path in receipts(root)].count("old") == 15
