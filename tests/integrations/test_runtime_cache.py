"""RuntimeCache, under a runtime of the test's own whose hook asks first and stores later."""

import shutil
import sys
import threading
import time
import weakref
from pathlib import Path

import pytest

from kernel_cache import ArgumentError, KernelCache, MissError, RuntimeCache, Scope, UncacheableError, included_files

from support.processes import PATIENCE, Child, together
from support.samples import write_all

FILES = {"k.json": b"{}", "k.cubin": b"code", "k.ptx": b"a longer text"}


def compile_function(runtime, name, work=bytes):
    key = runtime.key(name, {"version": 1})
    pack = runtime.get(key, building_in=sys._getframe())
    return (pack or runtime.put(key, work())).binary


def test_bytes_and_named_files_come_back(cache, root):
    runtime = RuntimeCache("toy", cache)
    plain, named = runtime.key("a/b <lambda>", {}), runtime.key("k", {})
    assert runtime.get(plain) is None and plain.label == "a_b__lambda_"
    runtime.put(plain, b"bytes")
    runtime.put(named, runtime.pack("k", FILES, processor="cuda", needs={"gpu_archs": ["sm_90"]}), seconds=2)
    assert runtime.files(runtime.get(plain)) == {"binary.bin": b"bytes"}
    pack = runtime.get(named)
    assert (pack.binary, pack.suffix, pack.json_info.needs.gpu_archs) == (b"code", ".cubin", ("sm_90",))
    assert (cache.stats()["builds"], cache.stats()["saved_seconds"]) == (1, 2)
    paths = runtime.paths(pack)
    shutil.rmtree(root)
    assert {name: Path(path).read_bytes() for name, path in paths.items()} == FILES == runtime.files(pack)


@pytest.mark.parametrize("wrong", [{}, {"../k.so": b""}, {"k.so": b"", "a/b": b""}, {"k.so": "text"}, "text", None])
def test_wrong_build_is_refused_by_name(cache, wrong):
    runtime = RuntimeCache("toy", cache)
    with pytest.raises(ArgumentError, match=r"^k: "):
        runtime.put(runtime.key("k", {}), wrong)


def test_four_processes_compile_two_nested_functions_twice(root):
    def work(_index):
        runtime = RuntimeCache("toy", KernelCache(root, strict=True))

        def outer():
            inner = compile_function(runtime, "inner", lambda: b"inner")
            time.sleep(0.3)
            return inner + b" outer"

        return compile_function(runtime, "outer", outer)

    assert together(4, work) == [b"inner outer"] * 4
    assert KernelCache(root).stats()["builds"] == 2


def test_failed_compile_lets_the_next_process_go_on(root):
    runtime = RuntimeCache("toy", KernelCache(root, strict=True, lock_timeout=PATIENCE // 2))
    with pytest.raises(ZeroDivisionError) as kept:
        compile_function(runtime, "k", lambda: 1 / 0)
    assert Child(compile_function, runtime, "k", lambda: b"second").result() == b"second" and kept.value


def test_build_without_a_key_is_counted_and_obeys_no_compile(cache, root, warnings):
    for _ in range(2):
        RuntimeCache("toy", cache).uncacheable("k", "it reads the clock")
    assert warnings() == ["kcache: k: is not cached, because it reads the clock"]
    assert cache.stats()["misses"]["uncacheable"] == 2
    with pytest.raises(MissError):
        RuntimeCache("toy", KernelCache(root, no_compile=True)).uncacheable("k", "it reads the clock")


def test_included_files_follow_content_and_not_the_checkout(tmp_path):
    write_all(tmp_path, {"a/v.h": "1", "b/v.h": "1", "c/v.h": "2", "d/v.h": "__TIME__"})
    a, b, c = (included_files(b"#include <v.h>", flags=[f"-I{tmp_path / each}"]) for each in "abc")
    assert a == b != c
    with pytest.raises(UncacheableError, match=r"v\.h uses __TIME__"):
        included_files(b"#include <v.h>", [str(tmp_path / "d")])


def test_leaving_a_scope_ends_its_reservations_and_no_others(cache, root):
    runtime, scope = RuntimeCache("toy", cache), Scope()
    with scope.enter("outer"):
        assert runtime.get(runtime.key("outer", {}), building_in=scope) is None
        with pytest.raises(ZeroDivisionError), scope.enter("inner"):
            assert runtime.get(runtime.key("inner", {}), building_in=scope) is None
            assert (scope.current(), len(list(root.glob(".kcache/locks/*")))) == ("inner", 2)
            raise ZeroDivisionError
        assert (scope.current(), len(list(root.glob(".kcache/locks/*")))) == ("outer", 1)
    assert scope.get() is None and not runtime.is_reserving()


def test_compile_that_is_tried_again_at_once_holds_the_lock(cache, root):
    runtime = RuntimeCache("toy", cache)

    def look_for_the_lock():
        time.sleep(0.2)  # the first try's watcher ends meanwhile
        return b"%d" % len(list(root.glob(".kcache/locks/*")))

    with pytest.raises(ZeroDivisionError) as kept:
        compile_function(runtime, "k", lambda: 1 / 0)
    assert compile_function(runtime, "k", look_for_the_lock) == b"1" and kept.value


def test_put_after_its_reservation_has_ended_replaces(cache):
    runtime = RuntimeCache("toy", cache)
    first, second = (runtime.key(name, {}) for name in "ab")
    for key in (first, second):
        assert runtime.get(key, building_in=sys._getframe()) is None
    RuntimeCache("toy", cache).put(first, b"theirs")
    assert runtime.put(first, b"ours").binary == b"ours"


def test_runtimes_objects_are_freed_as_soon_as_its_build_is_stored(cache):
    runtime = RuntimeCache("toy", cache)

    def build():
        module = threading.Event()  # stands for a compiler's large, natively bound objects
        key = runtime.key("k", {})
        assert runtime.get(key, building_in=sys._getframe()) is None
        time.sleep(0.01)  # so that the watching thread has taken its first look
        runtime.put(key, b"binary")
        return weakref.ref(module)

    assert build()() is None


@pytest.mark.parametrize("shape", ["bytes", "a file among others", "too many files"])
def test_artefact_past_a_limit_is_not_cached_and_the_job_goes_on(root, tmp_path, monkeypatch, warnings, shape):
    """The limits are lowered here, since the real one takes a gibibyte to pass."""
    monkeypatch.setattr("kernel_cache.pack.pack.MAX_BINARY_BYTES", 1000)
    monkeypatch.setattr("kernel_cache.pack.pack.MAX_JSON_BYTES", 10_000)
    built = {
        "bytes": bytes(1001),
        "a file among others": {"kernel.cubin": b"code", "kernel.ir": bytes(1001)},
        "too many files": {f"file{number}": b"code" for number in range(200)},
    }[shape]
    with KernelCache(root, remote=f"file://{tmp_path}/remote") as cache:
        adapter = RuntimeCache("toy", cache)
        key = adapter.key("huge", {})
        with cache.reserve(key) as reservation:
            files = adapter.files(reservation.store(adapter.pack("huge", built)))
        assert files == (built if shape != "bytes" else {"binary.bin": built})
        adapter.put(key, built)
        assert adapter.get(key) is None
    assert "past the limit" in warnings()[0]
    assert not [*root.glob("huge*.json"), *tmp_path.glob("remote/huge*")]
