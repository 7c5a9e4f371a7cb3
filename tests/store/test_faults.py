"""Trouble in the cache never fails the job."""

import errno
import itertools
import os
import pwd
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from kernel_cache import KernelCache, KernelCacheError, KernelKey, KernelMeta, MissError

from support.clocks import JumpingClock, SleepOnlyClock
from support.processes import Child, at_each_file_call, tag_of, tagged_pack
from support.samples import files_in, make_pack, never_build

KEY = KernelKey("k", {})
KEYS = [KernelKey("k", {"n": number}) for number in range(3)]


def build():
    return tagged_pack("right")


def cut_binary(cache):
    os.truncate(Path(cache.insert(KEY, tagged_pack("wrong")).path).with_suffix(".o"), 1)


# How the cache is prepared, and how many warnings that alone causes.
SITUATIONS = {
    "new directory": (lambda cache: None, 0),
    "hit": (lambda cache: cache.insert(KEY, build()), 0),
    "repair": (cut_binary, 1),
    "eviction": (lambda cache: [cache.insert(key, make_pack()) for key in KEYS[:2]], 0),
}


@pytest.mark.parametrize("lasting", [False, True], ids=["once", "from then on"])
@pytest.mark.parametrize("situation", SITUATIONS)
@pytest.mark.parametrize("name", ["ENOSPC", "EDQUOT", "EIO", "ESTALE", "EBUSY", "EROFS", "EACCES"])
def test_each_error_at_each_file_call(tmp_path, caplog, warnings, name, situation, lasting):
    """The caller gets its kernel and at most one warning, and always one if the kernel was not cached.
    Strict mode raises wherever there would be a warning. Afterwards the cache works."""
    number = getattr(errno, name)
    prepare, usual_warnings = SITUATIONS[situation]
    prepare(KernelCache(tmp_path / "prepared"))

    def attempt(step, strict):
        def fail(index, _name):
            if index == step or (lasting and index > step):
                raise OSError(number, os.strerror(number))

        # A new path each time: an earlier cache flushes when it is collected, and must not add to the calls.
        root = tmp_path / f"attempts/{step}-{strict}/cache"
        shutil.rmtree(tmp_path / "attempts", ignore_errors=True)
        root.parent.mkdir(parents=True)
        if (tmp_path / "prepared").exists():
            shutil.copytree(tmp_path / "prepared", root)
        # A step must be the same call in both attempts, and by a real clock a slow insert reads its limits again.
        with (
            at_each_file_call(root.parent, fail) as calls,
            KernelCache(root, clock=SleepOnlyClock(), max_entries=2, strict=strict, lock_timeout=0.02) as cache,
        ):
            assert tag_of(cache.get_or_build(KEY, build)) == "right"
        return root, len(calls)

    warned_steps = 0
    for step in itertools.count():
        caplog.clear()
        root, call_count = attempt(step, strict=False)
        given = warnings()
        assert len(given) <= usual_warnings + 1, (step, given)
        healthy = KernelCache(root, clock=JumpingClock(), lock_timeout=0)
        assert given or healthy.search(KEY), step
        assert tag_of(healthy.get_or_build(KEY, build)) == "right"
        assert healthy.search(KEY)
        if given:
            warned_steps += 1
            with pytest.raises(KernelCacheError):
                attempt(step, strict=True)
        if step >= call_count:
            break
    assert warned_steps > 0


def in_own_mounts(script, root, need, unavailable):
    """Run a shell script, with `$1` the directory and `$2` a job on it, where it may mount things."""
    job = """
import sys
from kernel_cache import KernelCache, KernelCacheError, KernelKey, KernelPack
def ask(cache, n):
    return cache.get_or_build(KernelKey("k", {"n": n}), lambda: KernelPack.create("k", bytes([n]) * 100_000))
cache = KernelCache(sys.argv[1])
print([len(ask(cache, n).binary) for n in range(20)] == [100_000] * 20, cache.stats()["entries"])
try:
    ask(KernelCache(sys.argv[1], strict=True), 99)
except KernelCacheError:
    print("strict raises")
"""
    unshare = [need("unshare"), "--map-root-user", "--mount"]
    if subprocess.run([*unshare, "mount", "-t", "tmpfs", "none", root], capture_output=True).returncode:
        unavailable("this machine does not allow private mounts")
    command = [*unshare, "sh", "-ec", f'{script}; "$3" -c "$2" "$1"', "sh", root, job, sys.executable]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    return result.stdout, result.stderr.splitlines()


def test_really_full_disk(tmp_path, need, unavailable):
    output, (warning,) = in_own_mounts('mount -t tmpfs -o size=400k none "$1"', tmp_path, need, unavailable)
    assert output == "True 3\nstrict raises\n"
    assert warning.startswith(f"kcache: {tmp_path}: No space left on device")


def test_really_read_only_file_system(tmp_path, need, unavailable):
    KernelCache(tmp_path).insert(KernelKey("k", {"n": 0}), make_pack(bytes(100_000)))
    output, (warning,) = in_own_mounts('mount --bind -o ro "$1" "$1"', tmp_path, need, unavailable)
    assert output == "True 1\nstrict raises\n"
    assert "Read-only file system" in warning


def test_file_where_the_directory_should_be(root, warnings):
    root.write_text("mine")
    assert [tag_of(KernelCache(root).get_or_build(KEY, build)), root.read_text()] == ["right", "mine"]
    assert warnings() == [f"kcache: {root}: Not a directory; kernels may not be cached"]


@pytest.mark.parametrize("moment", ["between calls", "during the build"])
def test_directory_deleted_while_in_use(root, warnings, moment):
    def ask(cache):
        cache.insert("first", make_pack())
        if moment == "between calls":
            shutil.rmtree(root)
        return cache.get_or_build(KEY, lambda: shutil.rmtree(root, ignore_errors=moment == "between calls") or build())

    with pytest.raises(KernelCacheError, match="deleted while in use"):
        ask(KernelCache(root, strict=True))
    assert tag_of(ask(KernelCache(root))) == "right"
    assert warnings() == [f"kcache: {root}: the cache was deleted while in use; starting it again"]
    assert KernelCache(root).search(KEY)
    assert (root / "CACHEDIR.TAG").exists()


def test_link_to_purged_scratch_space_recovers(root, tmp_path):
    root.symlink_to(tmp_path / "scratch/kcache")
    assert KernelCache(root, strict=True).get_or_build(KEY, build).path


def test_relative_path_from_a_deleted_working_directory(tmp_path, monkeypatch, warnings):
    (tmp_path / "gone").mkdir()
    monkeypatch.chdir(tmp_path / "gone")
    (tmp_path / "gone").rmdir()
    assert (tag_of(KernelCache("cache").get_or_build(KEY, build)), len(warnings())) == ("right", 1)


def test_closing_does_not_bring_a_deleted_directory_back(root):
    with KernelCache(root) as cache:
        cache.insert(KEY, build())
        cache.search(KEY)
        shutil.rmtree(root)
    assert not root.exists()


def test_no_home_and_no_passwd_entry(monkeypatch, warnings, tmp_path):
    def no_entry(uid):
        raise KeyError(uid)

    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.delenv("HOME", raising=False)
    monkeypatch.setattr(pwd, "getpwuid", no_entry)
    monkeypatch.chdir(tmp_path)
    cache = KernelCache()
    assert [tag_of(cache.get_or_build(key, build)) for key in KEYS] == ["right"] * 3
    assert warnings() == ["kcache: there is no home directory to keep a cache in: set KCACHE_DIR; nothing is cached"]
    assert files_in(tmp_path) == []
    with pytest.raises(KernelCacheError, match="set KCACHE_DIR"):
        KernelCache(strict=True)


def test_home_that_is_no_directory(monkeypatch, warnings):
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setenv("HOME", "/dev/null")
    cache = KernelCache()
    assert [tag_of(cache.get_or_build(key, build)) for key in KEYS] == ["right"] * 3
    assert len(warnings()) == 1


def snapshot(folder):
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in folder.rglob("*")}


def test_layers_are_searched_in_order_and_never_written(root, tmp_path, monkeypatch, warnings):
    first, second = tmp_path / "first", tmp_path / "second"
    cut_binary(KernelCache(first))
    KernelCache(first).insert(KEYS[0], tagged_pack("first"))
    for key in (KEY, KEYS[0]):
        KernelCache(second).insert(key, tagged_pack("second"))
    before = snapshot(first), snapshot(second)
    monkeypatch.setenv("KCACHE_LAYERS", f"{tmp_path}/absent:{first}:{second}")
    with KernelCache(root) as cache:
        assert [tag_of(cache.get_or_build(key, build)) for key in (KEY, *KEYS[:2])] == ["second", "first", "right"]
        assert cache.stats()["hits"] == {"memory": 0, "directory": 0, "layer": 2, "remote": 0}
    assert list(KernelMeta(root)) == [KEYS[1].name]
    assert (snapshot(first), snapshot(second)) == before
    assert len(warnings()) == 2  # the damaged entry, and the absent layer


@pytest.mark.parametrize("layer", ["absent", "absent.zip", "absent.whl/kernel_meta"])
def test_absent_layer_is_named_once_when_it_costs_a_build(root, tmp_path, warnings, layer):
    cache = KernelCache(root, layers=[tmp_path / layer])
    for key in KEYS[:2]:
        cache.get_or_build(key, build)
    assert warnings() == [f"kcache: {tmp_path / layer}: there is no such layer; going on without it"]
    strict = KernelCache(root, layers=[tmp_path / layer], strict=True)
    assert tag_of(strict.get_or_build(KEYS[0], build)) == "right"
    with pytest.raises(KernelCacheError, match="there is no such layer"):
        strict.get_or_build(KEY, build)


@pytest.mark.parametrize(("variable", "found"), [("KCACHE_READONLY", "stored"), ("KCACHE_DISABLE", "right")])
def test_readonly_and_disabled_write_nothing(root, monkeypatch, warnings, variable, found):
    stored = KernelCache(root).insert(KEY, tagged_pack("stored"))
    before = snapshot(root)
    monkeypatch.setenv(variable, "1")
    with KernelCache(root) as cache:
        assert [tag_of(cache.get_or_build(key, build)) for key in (KEY, KEYS[0])] == [found, "right"]
        assert cache.insert("plain", build()).path is None
        cache.save_info(KEYS[1])
        assert not cache.invalidate(KEY, stored)
        with pytest.raises(KernelCacheError, match="is not changed while"):
            cache.clear()
    assert (snapshot(root), warnings()) == (before, [])


def test_no_compile_names_the_kernel(root, monkeypatch):
    monkeypatch.setenv("KCACHE_NO_COMPILE", "yes")
    cache = KernelCache(root)
    cache.insert(KEY, build())
    assert cache.get_or_build(KEY, never_build)
    with pytest.raises(MissError, match=f"{KEYS[0].name}: .*KCACHE_NO_COMPILE forbids"):
        cache.get_or_build(KEYS[0], never_build)
    assert KernelCache(root, no_compile=False).get_or_build(KEYS[0], build)


@pytest.mark.parametrize("transfer", [shutil.move, shutil.copytree])
def test_moved_or_copied_cache_hits(root, tmp_path, transfer):
    KernelCache(root).insert(KEY, build())
    assert KernelCache(transfer(root, tmp_path / "новое место"), strict=True).get_or_build(KEY, never_build)


@pytest.fixture
def shared(unavailable):
    """A folder that other users can reach, and a function that runs a job as one of them."""
    if os.geteuid():
        unavailable("acting as other users needs root")
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        # Other users may not be able to read this Python's modules, so load all that the jobs need.
        warm = KernelCache(Path(folder, "warm"), max_entries=1)
        cut_binary(warm)
        for key in (KEY, *KEYS):
            warm.get_or_build(key, build)
        warm.stats()

        def as_user(uid, umask, job):
            def run():
                os.setgroups([5000])
                os.setgid(uid)
                os.setuid(uid)
                os.umask(umask)
                return job()

            return Child(run).result()

        yield Path(folder, "cache"), as_user


def test_cache_filled_by_root_is_readable_by_another_user(shared, warnings, caplog):
    root, as_user = shared
    as_user(0, 0o022, lambda: KernelCache(root).insert(KEY, tagged_pack("root's")).name)

    def job():
        caplog.clear()
        with KernelCache(root, strict=True) as cache:
            hit = tag_of(cache.get_or_build(KEY, never_build))
        cache = KernelCache(root)
        return hit, [tag_of(cache.get_or_build(key, build)) for key in KEYS], len(warnings())

    assert as_user(5001, 0o022, job) == ("root's", ["right"] * 3, 1)


def test_rejected_entry_that_cannot_be_deleted_does_not_come_back(shared):
    root, as_user = shared
    as_user(0, 0o022, lambda: KernelCache(root).insert(KEY, tagged_pack("rejected")).name)

    def job():
        cache = KernelCache(root)
        return cache.invalidate(KEY, cache.search(KEY)), tag_of(cache.get_or_build(KEY, build)), cache.search(KEY)

    assert as_user(5001, 0o022, job) == (False, "right", None)


def test_group_shares_a_setgid_directory(shared):
    root, as_user = shared
    root.mkdir()
    os.chown(root, 0, 5000)
    root.chmod(0o2770)
    as_user(0, 0o022, lambda: KernelCache(root).remove(KernelCache(root).insert("by_root", build()).name))
    as_user(5001, 0o007, lambda: [cut_binary(cache := KernelCache(root)), cache.insert(KEYS[0], build()).name])

    def repair_and_evict():
        cache = KernelCache(root, max_entries=2)
        cache.get_or_build(KEYS[0], never_build)
        for key in (KEY, KEYS[1]):
            cache.get_or_build(key, build)
        stats = cache.stats()
        return stats["repairs"], stats["evictions"], stats["not_stored"], stats["stores"]

    assert as_user(5002, 0o007, repair_and_evict) == (1, 2, 0, 5)
    assert as_user(5001, 0o007, lambda: tag_of(KernelCache(root, strict=True).search(KEYS[1]))) == "right"
    assert {path.stat().st_gid for path in root.rglob("*")} == {5000}


@pytest.mark.parametrize("is_folder_closed", [False, True])
def test_group_member_with_umask_022_shuts_nobody_out(shared, is_folder_closed):
    root, as_user = shared
    root.mkdir()
    os.chown(root, 0, 5000)
    root.chmod(0o2775)

    def store(keys, **settings):
        with KernelCache(root, strict=True, **settings) as cache:
            return [cache.get_or_build(key, build).path is not None for key in keys]

    as_user(5001, 0o022, lambda: store([KEY]))
    if is_folder_closed:
        (root / f"{KEY.name}.files").chmod(0o755)
    os.utime(root / f"{KEY.name}.json", (1000, 1000))
    assert as_user(5002, 0o002, lambda: store([KEY])) == [True]
    assert (root / f"{KEY.name}.json").stat().st_mtime > 1000
    assert as_user(5002, 0o002, lambda: store([*KEYS, KEY], max_entries=1)) == [True] * 4
    as_user(5001, 0o022, lambda: KernelCache(root).clear().bytes)
    assert os.listdir(root) == [".kcache"]


def test_closed_folder_that_a_dead_writer_left_does_not_keep_the_name(shared):
    root, as_user = shared
    root.mkdir()
    os.chown(root, 0, 5000)
    root.chmod(0o2775)
    as_user(5001, 0o022, (root / f"{KEY.name}.files").mkdir)
    as_user(5002, 0o002, lambda: KernelCache(root, strict=True).insert(KEY, build()).name)
    assert tag_of(KernelCache(root).search(KEY)) == "right" and len(list(root.glob(".kcache-removed-*"))) == 1
