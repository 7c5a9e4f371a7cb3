import errno
import fcntl
import os
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier, Event

import pytest

from kernel_cache import KernelCache, KernelCacheError, KernelKey, KernelMeta
from kernel_cache.store.local.locks import EntryLock

from support.clocks import JumpingClock
from support.processes import FORK, PATIENCE, Child, at_each_file_call, kill_self, tag_of, tagged_pack, together
from support.samples import files_in, make_pack, never_build

KEY = KernelKey("k", {})
KEYS = [KernelKey("k", {"n": number}) for number in range(10)]


def want_all(cache, worker, log):
    def build():
        with open(log, "a") as file:
            file.write("built\n")
        time.sleep(0.02)
        return tagged_pack(worker)

    return [tag_of(cache.get_or_build(key, build)) for key in KEYS]


def holder_of(root, key=KEY, before_waiting=lambda: None):
    """A child that is in the middle of building `key`."""
    building = FORK.Event()

    def build():
        before_waiting()
        building.set()
        time.sleep(PATIENCE * 2)

    child = Child(lambda: KernelCache(root).get_or_build(key, build))
    assert building.wait(PATIENCE)
    return child


def test_16_processes_build_10_kernels_once_each(root, tmp_path):
    answers = together(16, lambda worker: want_all(KernelCache(root, strict=True), worker, tmp_path / "log"))
    assert (tmp_path / "log").read_text() == "built\n" * 10
    assert answers == [answers[0]] * 16
    stats = KernelCache(root).stats()
    assert (stats["builds"], stats["misses"]["absent"], stats["hits"]["directory"]) == (10, 10, 150)
    assert not [name for name in files_in(root) if name.startswith(".kcache")]
    assert sorted(os.listdir(root.parent)) == ["cache", "log"]


def test_16_threads_build_10_kernels_once_each(cache, tmp_path):
    barrier = Barrier(16)

    def work(worker):
        barrier.wait()
        return want_all(cache, worker, tmp_path / "log")

    with ThreadPoolExecutor(16) as pool:
        answers = list(pool.map(work, range(16)))
    assert (tmp_path / "log").read_text() == "built\n" * 10
    assert answers == [answers[0]] * 16
    assert cache.stats()["hits"]["directory"] == 150


def test_unrelated_keys_never_wait(root):
    """With a timeout of zero and strict set, any wait would raise."""
    with holder_of(root):
        cache = KernelCache(root, lock_timeout=0, strict=True)
        assert all(cache.get_or_build(KernelKey("k", {"n": number}), make_pack) for number in range(300))


def test_build_may_use_the_cache(root):
    cache = KernelCache(root, lock_timeout=0, strict=True)

    def outer():
        inner = cache.get_or_build(KEYS[1], lambda: make_pack(b"inner"))
        return KernelCache(root, strict=True).get_or_build(KEY, lambda: make_pack(inner.binary + b" outer"))

    assert cache.get_or_build(KEY, outer).binary == b"inner outer"


def test_waiter_takes_over_from_a_killed_holder(root):
    with holder_of(root) as holder, ThreadPoolExecutor() as pool:
        waiter = pool.submit(KernelCache(root, strict=True, lock_timeout=PATIENCE).get_or_build, KEY, make_pack)
        time.sleep(0.1)
        assert not waiter.done()
        holder.kill()
        assert waiter.result().binary == b"binary"


def test_process_forked_by_a_build_does_not_keep_its_lock(root):
    released = FORK.Event()

    def fork_a_helper():
        if os.fork() == 0:
            released.wait(PATIENCE)
            os._exit(0)

    holder = holder_of(root, before_waiting=fork_a_helper)
    try:
        os.kill(holder.process.pid, signal.SIGKILL)
        assert KernelCache(root, strict=True, lock_timeout=30).get_or_build(KEY, make_pack)
    finally:
        released.set()
        holder.kill()


def test_stopped_holder_is_named_and_then_passed(root, warnings, monkeypatch):
    with holder_of(root) as holder:
        os.kill(holder.process.pid, signal.SIGSTOP)
        who = f"process {holder.process.pid} on {os.uname().nodename}"
        with pytest.raises(KernelCacheError, match="still holds its lock"):
            KernelCache(root, lock_timeout=0, strict=True).get_or_build(KEY, never_build)
        monkeypatch.setenv("KCACHE_LOCK_TIMEOUT", "30s")
        assert KernelCache(root, clock=JumpingClock()).get_or_build(KEY, make_pack).binary == b"binary"
        assert warnings() == [
            f"kcache: {KEY.name}: waiting up to 30 s for {who}, which is building or fetching it",
            f"kcache: {KEY.name}: {who} still holds its lock after 30 s (KCACHE_LOCK_TIMEOUT); building it here",
        ]
        assert KernelCache(root).get_or_build(KEY, never_build)


def test_waiter_takes_what_another_stored_meanwhile(root):
    with holder_of(root), ThreadPoolExecutor() as pool:
        waiter = pool.submit(KernelCache(root, strict=True, lock_timeout=PATIENCE).get_or_build, KEY, never_build)
        time.sleep(0.05)
        KernelCache(root, lock_timeout=0).get_or_build(KEY, make_pack)
        assert waiter.result().binary == b"binary"


def test_slow_holder_does_not_rewrite_the_entry_that_overtook_it(root):
    building, overtaken = Event(), Event()

    def slow():
        building.set()
        overtaken.wait(PATIENCE)
        return tagged_pack("slow")

    with ThreadPoolExecutor() as pool:
        holder = pool.submit(KernelCache(root).get_or_build, KEY, slow)
        building.wait(PATIENCE)
        before = os.stat(KernelCache(root, lock_timeout=0).get_or_build(KEY, lambda: tagged_pack("quick")).path)
        overtaken.set()
        assert tag_of(holder.result()) == "quick"
    assert os.path.samestat(before, os.stat(holder.result().path))


@pytest.mark.parametrize("error", [ValueError("no"), KeyboardInterrupt(), OSError(errno.ENOSPC, "the build's own")])
def test_failed_build_frees_the_lock_and_stores_nothing(cache, root, error, warnings):
    def build():
        raise error

    with pytest.raises(type(error)) as caught:
        cache.get_or_build(KEY, build)
    assert (caught.value, files_in(root), warnings()) == (error, [], [])
    assert Child(lambda: KernelCache(root, lock_timeout=0, strict=True).get_or_build(KEY, make_pack).name).result()


def test_waiters_do_not_queue_for_a_kernel_that_cannot_be_stored(root):
    """After two holders have failed to store it, the rest build side by side."""
    started, barrier = FORK.Value("i"), FORK.Barrier(3)

    def build():
        with started.get_lock():
            started.value += 1
            is_late = started.value > 2
        barrier.wait(PATIENCE) if is_late else time.sleep(1.5)
        return make_pack(bytes(5000))

    assert together(5, lambda _: len(KernelCache(root, max_size=1000).get_or_build(KEY, build).binary)) == [5000] * 5


def test_cache_works_in_forked_children_and_counts_each_hit_once(cache, tmp_path):
    cache.insert(KEY, make_pack())
    assert cache.search(KEY)
    together(4, lambda worker: (cache.search(KEY).name, want_all(cache, worker, tmp_path / "log")))
    assert (tmp_path / "log").read_text() == "built\n" * 10
    assert cache.stats()["hits"]["directory"] == 1 + 4 + 30


def failing(number):
    def fail(*_arguments, **_keywords):
        raise OSError(number, os.strerror(number))

    return fail


BROKEN_LOCKS = {"ENOSYS": failing(errno.ENOSYS), "ENOLCK": failing(errno.ENOLCK), "no-op": lambda *_: None}


@pytest.mark.parametrize("links", [True, False], ids=["links", "no links"])
@pytest.mark.parametrize("locks", BROKEN_LOCKS)
def test_race_without_locks_never_gives_a_mixed_entry(root, monkeypatch, locks, links):
    """The writers also share a process id, as containers do."""
    keys = [KernelKey("k", {"n": number}) for number in range(40)]
    barrier = FORK.Barrier(4)

    def race(worker):
        def build():
            barrier.wait(PATIENCE)
            return tagged_pack(worker)

        monkeypatch.setattr(fcntl, "flock", BROKEN_LOCKS[locks])
        monkeypatch.setattr(os, "getpid", lambda: 1)
        if not links:
            monkeypatch.setattr(os, "link", failing(errno.EPERM))
        cache = KernelCache(root)
        return [tag_of(cache.get_or_build(key, build)) for key in keys]

    answers = together(4, race)
    if links:
        assert answers == [answers[0]] * 4
        assert [verdict.status for verdict in KernelMeta(root).scan()] == ["ok"] * 40
    cache = KernelCache(root)
    assert all(tag_of(cache.get_or_build(key, lambda: tagged_pack("again"))) for key in keys)
    assert not [name for name in files_in(root) if name.startswith(".kcache")]


def test_folder_that_a_rival_makes_at_any_moment_is_not_set_aside(tmp_path):
    def insert(root, moment):
        def rival(index, _):
            if index == moment:
                (root / f"{KEY.name}.files").mkdir(exist_ok=True)

        root.mkdir()
        with KernelCache(root, strict=True) as cache, at_each_file_call(root, rival) as calls:
            cache.insert(KEY, tagged_pack("whole"))
        assert tag_of(KernelCache(root).search(KEY)) == "whole" and not list(root.glob(".kcache-removed-*"))
        return len(calls)

    for moment in range(insert(tmp_path / "alone", None)):
        insert(tmp_path / str(moment), moment)


def test_missing_flock_is_one_warning(cache, monkeypatch, warnings, root):
    monkeypatch.setattr(fcntl, "flock", BROKEN_LOCKS["ENOSYS"])
    for key in KEYS:
        cache.get_or_build(key, make_pack)
    assert all(map(cache.search, KEYS))
    assert warnings() == [f"kcache: {root}: Function not implemented; kernels may be built more than once"]


def test_hit_takes_no_lock_and_writes_nothing(cache, root):
    cache.insert(KEY, make_pack())
    with at_each_file_call(root, lambda *_: None) as calls:
        cache.get_or_build(KEY, never_build)
    assert calls == ["open", "fstat", "pread", "close", "open", "pread", "close"]


def test_state_folder_may_be_deleted_at_any_moment(root):
    done = FORK.Event()

    def work(worker):
        if worker == 0:
            while not done.is_set():
                shutil.rmtree(root / ".kcache", ignore_errors=True)
                time.sleep(0.001)
            return None
        cache = KernelCache(root, max_entries=5)
        try:
            return [tag_of(cache.get_or_build(KEYS[n % 10], lambda n=n: tagged_pack(n % 10))) for n in range(200)]
        finally:
            done.set()

    assert together(3, work)[1:] == [[str(n % 10) for n in range(200)]] * 2


def test_process_forked_during_a_replacement_does_not_keep_its_lock(root):
    released = FORK.Event()

    def fork_and_die():
        with EntryLock(KernelCache(root).tiers.local.directory, KEY.name) as lock:
            assert lock.try_acquire()
            if os.fork() == 0:
                released.wait(PATIENCE)
                os._exit(0)
            kill_self()

    holder = FORK.Process(target=fork_and_die)
    holder.start()
    try:
        os.waitid(os.P_PID, holder.pid, os.WEXITED | os.WNOWAIT)
        assert KernelCache(root, strict=True, lock_timeout=5).get_or_build(KEY, make_pack)
    finally:
        released.set()
        holder.join()


def test_builds_do_not_overlap_while_their_entries_are_deleted_at_once(root):
    building, overlaps = FORK.Value("i", 0), FORK.Value("i", 0)

    def work(_):
        cache = KernelCache(root)
        for _ in range(10):
            with cache.reserve("k", replace=True) as reservation:  # so no waiter ever finds the entry
                with building.get_lock():
                    overlaps.value += building.value
                    building.value += 1
                time.sleep(0.02)
                with building.get_lock():
                    building.value -= 1
                reservation.store(tagged_pack(0))

    together(6, work)
    assert overlaps.value == 0
