"""`KernelCache.reserve`: the right to build one entry, held for as long as the caller likes."""

import gc
import logging
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from kernel_cache import ArgumentError, KernelCache, KernelCacheError, KernelKey, MissError

from support.processes import Child, tag_of, tagged_pack, together
from support.samples import files_in, make_pack

KEY, INNER = KernelKey("outer", {}), KernelKey("inner", {})


def is_held(root, key=KEY, **settings):
    """Ask in another process, which will not wait."""

    def ask():
        try:
            with KernelCache(root, lock_timeout=0, strict=True, **settings).reserve(key):
                return False
        except KernelCacheError as error:
            return "still holds" in str(error)

    return Child(ask).result()


def test_miss_is_built_and_stored_and_then_hits(cache, root):
    with cache.reserve(KEY) as reservation:
        assert reservation.pack is None and is_held(root)
        stored = reservation.store(make_pack())
        assert reservation.pack is stored and stored.name == KEY.name and not is_held(root)
    with cache.reserve(KEY) as reservation:
        assert reservation.pack == stored == reservation.store(make_pack(b"too late"))
    stats = cache.stats()
    assert (stats["misses"]["absent"], stats["builds"], stats["stores"]) == (1, 1, 1)


def test_nested_builds_keep_the_outer_reservation(root, tmp_path):
    def compile_function(cache, key):
        with cache.reserve(key) as reservation:
            if reservation.pack is None:
                if key is KEY:
                    compile_function(cache, INNER)
                time.sleep(0.1)
                with open(tmp_path / "log", "a") as log:
                    log.write(key.label + "\n")
                reservation.store(make_pack())

    together(4, lambda _: compile_function(KernelCache(root, strict=True), KEY))
    assert (tmp_path / "log").read_text().split() == ["inner", "outer"]


@pytest.mark.parametrize("ending", ["close", "skip", "store", "drop", "error", "wrong value"])
def test_every_ending_lets_go_from_any_thread(cache, root, ending):
    held = [cache.reserve(KEY)]
    assert is_held(root)

    def fail():
        with pytest.raises(ZeroDivisionError), held[0]:
            raise ZeroDivisionError

    def store_bytes():
        with pytest.raises(ArgumentError, match="expected a KernelPack, not bytes"), held[0]:
            held[0].store(b"binary")

    endings = {
        "close": lambda: [held[0].close(), held[0].close()],
        "skip": lambda: held[0].skip(),
        "store": lambda: held[0].store(make_pack()),
        "drop": lambda: (held.clear(), gc.collect()),
        "error": fail,
        "wrong value": store_bytes,
    }
    with ThreadPoolExecutor() as pool:
        pool.submit(endings[ending]).result()
    stats = cache.stats()
    assert {reason for reason, count in stats["misses"].items() if count} - {"absent"} == (
        {"uncacheable"} if ending == "skip" else set()
    )
    assert stats["builds"] == (ending in ("skip", "store"))
    assert not is_held(root) and bool(files_in(root)) == (ending == "store")


def test_replace_builds_what_is_cached_again(cache):
    cache.insert(KEY, tagged_pack("old"))
    with cache.reserve(KEY, replace=True) as reservation:
        assert reservation.pack is None and tag_of(cache.search(KEY)) == "old"
        reservation.store(tagged_pack("new"))
    assert tag_of(cache.search(KEY)) == "new"


def test_no_compile_refuses_before_the_build_and_holds_nothing(root):
    with pytest.raises(MissError, match="no_compile forbids"):
        KernelCache(root, no_compile=True).reserve(KEY)
    assert not is_held(root)


def test_reservation_holds_the_lease_so_another_host_waits(tmp_path, redis_url):
    remote = redis_url
    reservation = KernelCache(tmp_path / "first", remote=remote).reserve(KEY)
    assert is_held(tmp_path / "second", remote=remote)
    reservation.store(make_pack())
    assert KernelCache(tmp_path / "second", remote=remote).reserve(KEY).pack == make_pack()


def test_debug_logging_can_be_turned_on_later(cache, caplog):
    cache.search(KEY)
    caplog.set_level(logging.DEBUG, "kernel_cache")
    cache.get_or_build(KEY, make_pack)
    cache.search(KEY)
    assert caplog.messages == [f"kcache: {KEY.name}: miss, absent", f"kcache: {KEY.name}: hit, directory"]


@pytest.mark.parametrize("ending", ["close", "skip"])
def test_reservation_that_has_ended_stores_nothing(cache, ending):
    reservation = cache.reserve(KEY, replace=True)
    getattr(reservation, ending)()
    with pytest.raises(ArgumentError, match="has ended"):
        reservation.store(make_pack())
    assert not reservation.is_held and cache.search(KEY) is None


def test_build_in_an_exit_handler_lets_go_and_forked_children_count_no_miss(root):
    program = f"""if True:
        import atexit, os, sys
        atexit.register(lambda: (cache.get_or_build("late", make), cache.flush()))
        from kernel_cache import KernelCache, KernelPack
        cache, make = KernelCache({str(root)!r}), lambda: KernelPack.create("k", b"")
        with cache.reserve("forking") as reservation:
            if not os.fork():
                sys.exit()
            os.wait()
            reservation.store(make())
    """
    subprocess.run([sys.executable, "-c", program], check=True)
    assert files_in(root) == ["forking.json", "forking.o", "late.json", "late.o"]
    assert KernelCache(root).stats()["misses"]["absent"] == 2
