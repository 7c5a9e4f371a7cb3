import errno
import os
import random
import shutil
import time
from dataclasses import astuple
from pathlib import Path

import pytest

from kernel_cache import ArgumentError, KernelCache, KernelCacheError, KernelKey, KernelMeta
from kernel_cache.store.local import eviction as limits
from kernel_cache.store.local.eviction_round import EvictionRound
from kernel_cache.store.local.locks import EntryLock
from kernel_cache.store.local.walk import Walk

from support.clocks import JumpingClock, StoppedClock
from support.processes import FORK, Child, at_each_file_call, kill_self, together
from support.samples import files_in, make_pack, write_all, write_pair


def key(number):
    return KernelKey("k", {"n": number})


def fill(cache, numbers, size=10):
    """Insert entries that were last used in this order, long ago."""
    for number in numbers:
        os.utime(cache.insert(key(number), make_pack(bytes(size))).path, (1000 + number, 1000 + number))


def present(root, numbers):
    return [number for number in numbers if (root / f"{key(number).name}.json").exists()]


@pytest.fixture
def scans(monkeypatch):
    """The number of entries that each scan for eviction met."""
    sizes, real = [], EvictionRound.scan_one

    def counting(round_, *arguments):
        real(round_, *arguments)
        if round_.is_scanned:
            sizes.append(round_.count)

    monkeypatch.setattr(EvictionRound, "scan_one", counting)
    return sizes


def test_least_recently_used_go_first(root):
    cache = KernelCache(root, max_entries=10)
    fill(cache, range(10))
    assert cache.search(key(0))
    Child(lambda: KernelCache(root).search(key(2)).name).result()
    fill(cache, [10])
    assert present(root, range(11)) == [0, 2, 5, 6, 7, 8, 9, 10]
    assert cache.stats()["evictions"] == 3


def test_job_that_hits_and_is_killed_has_still_marked_its_entries(root):
    fill(KernelCache(root), range(2))
    Child(lambda: kill_self(cache := KernelCache(root), cache.search(key(0)))).result()
    assert KernelCache(root).prune(max_age="1 hour").removed == [key(1).name]


def test_layers_and_other_caches_inside_the_directory_are_left_alone(root):
    cache = KernelCache(root, max_entries=5, layers=[root / "base"])
    fill(cache, [100])
    (root / "base").mkdir()
    for inner in ("base", "team/cache"):
        fill(KernelCache(root / inner), range(3))
    fill(cache, range(10, 30))
    cache.clear(force=True)
    assert present(root / "base", range(3)) == present(root / "team/cache", range(3)) == [0, 1, 2]


def test_saved_info_counts_towards_the_limit(root):
    cache = KernelCache(root, max_size=100_000)
    for number in range(30):
        cache.save_info(key(number), "x" * 10_000)
        fill(cache, [number])
    assert cache.stats()["bytes"] <= 100_000


def test_limit_holds_after_pruning_what_was_copied_in(root, tmp_path):
    cache = KernelCache(root, max_entries=10)
    fill(cache, [0])
    fill(KernelCache(tmp_path / "other"), range(100, 150))
    shutil.copytree(tmp_path / "other", root, dirs_exist_ok=True, ignore=shutil.ignore_patterns(".kcache"))
    cache.prune()
    fill(cache, range(1, 20))
    assert cache.stats()["entries"] <= 10


def test_oversized_pair_written_in_place_evicts_nothing(root, warnings):
    cache = KernelCache(root, max_size=10_000)
    fill(cache, range(3))
    write_pair(root, "big", bytes(50_000))
    assert len(cache.insert("big").binary) == 50_000
    assert (present(root, range(3)), len(warnings())) == ([0, 1, 2], 1)


def test_default_limit_outlives_rm_star(cache, root):
    fill(cache, [0])
    for path in root.glob("[!.]*"):
        path.unlink()
    assert cache.stats()["max_size"] == 10 << 30


def test_json_beside_a_file_of_its_stem_is_not_thereby_a_kernel(root):
    cache = KernelCache(root, max_entries=2)
    fill(cache, [0])
    mine = {
        "weights.json": '{"kcache": "0.1", "sha256": "00"}',
        "data.json": '{"url": "x", "sha256": "00"}',
        "cfg.json": '// mine\n{"debug": true}',
        "model.json": '{"vocabulary": "' + "x" * (5 << 20) + '"}',
    }
    write_all(root, mine | dict.fromkeys(["weights.bin", "data.bin", "cfg.so", "model.bin"], "mine"))
    before = [name for name in files_in(root) if not name.startswith("k_")]
    fill(cache, range(1, 5))
    cache.prune(damaged=True, force=True)
    cache.clear(force=True)
    assert files_in(root) == before


def test_clear_frees_a_disk_too_full_for_a_folder(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    write_pair(tmp_path)
    monkeypatch.setattr(os, "mkdir", full)
    assert (KernelCache(tmp_path).clear(force=True).removed, files_in(tmp_path)) == (["add"], [])


def test_clearing_does_not_fail_a_writer(root):
    done = FORK.Event()
    fill(KernelCache(root), [0])

    def work(worker):
        cache = KernelCache(root, strict=True)
        try:
            while worker and not done.is_set():
                cache.clear()
            return worker or all(cache.get_or_build(f"a/k{number}", make_pack).path for number in range(300))
        finally:
            done.set()

    assert together(2, work) == [True, 1]


@pytest.mark.parametrize("limit", [{"max_entries": 100}, {"max_size": 1_000_000}])
def test_limits_hold_across_4_writers_without_failing_a_reader(root, limit):
    finished = FORK.Semaphore(0)
    KernelCache(root).save_info("created", "{}")

    def write(worker):
        cache, sizes = KernelCache(root, strict=True, **limit), random.Random(worker)
        try:
            for number in range(300):
                cache.insert(key(4 * number + worker), make_pack(bytes(sizes.randrange(15_000))))
        finally:
            finished.release()

    def watch():
        cache, most_entries, most_bytes = KernelCache(root, strict=True), 0, 0
        while finished.get_value() < 4:
            stems = [name.removesuffix(".json") for name in os.listdir(root) if name.endswith(".json")]
            sizes = [len(pack.binary) + len(pack.raw) for stem in stems if (pack := cache.search(stem))]
            most_entries, most_bytes = max(most_entries, len(sizes)), max(most_bytes, sum(sizes))
        return {"max_entries": most_entries, "max_size": most_bytes}

    peaks = together(5, lambda worker: watch() if worker == 4 else write(worker))[4]
    stats = KernelCache(root).stats()
    ((name, bound),) = limit.items()
    assert 0.5 * bound < peaks[name] <= 1.1 * bound
    assert 0.7 * bound < stats["entries" if name == "max_entries" else "bytes"] <= bound
    assert stats["entries"] + stats["evictions"] == 1200


def test_no_scan_per_insert(root, scans):
    fill(KernelCache(root, max_entries=200), range(200))
    assert scans == [1]
    for number in range(200, 400):
        fill(KernelCache(root, max_entries=200), [number])
    assert scans[1:] == [201] * 5


def test_running_count_follows_every_kind_of_change(cache, root, tmp_path):
    fill(cache, range(5))
    cache.insert("plain", make_pack(files={"ir": bytes(50)}))
    cache.insert("plain", make_pack(bytes(99)), replace=True)
    cache.insert(key(0), make_pack(bytes(77)), replace=True)
    cache.invalidate(key(1), cache.search(key(1)))
    cache.remove(key(2))
    write_pair(root, "adopted")
    cache.insert("adopted")
    stats = cache.stats()
    assert limits._usage(cache.tiers.counters.totals()) == (stats["bytes"], stats["entries"])


@pytest.mark.parametrize(
    "harm", [Path.unlink, lambda path: path.write_text("{tor"), lambda path: path.write_text("[]")]
)
def test_lost_tally_is_counted_again(root, harm):
    cache = KernelCache(root, max_entries=10, strict=True)
    fill(cache, range(10))
    harm(root / ".kcache/tally.json")
    fill(cache, [10])
    assert cache.stats()["entries"] == 8


def test_entries_deleted_by_hand_cost_no_others(root):
    cache = KernelCache(root, max_entries=10)
    fill(cache, range(10))
    for number in range(5):
        (root / f"{key(number).name}.json").unlink()
    fill(cache, [10])
    assert present(root, range(11)) == [5, 6, 7, 8, 9, 10]


def test_entry_larger_than_the_limit_is_returned_but_not_stored(root, warnings):
    cache = KernelCache(root, max_size="10K")
    fill(cache, [0])
    for number in (1, 2):
        assert len(cache.get_or_build(key(number), lambda: make_pack(bytes(20_000))).binary) == 20_000
    assert present(root, range(3)) == [0]
    (warning,) = warnings()
    assert "more than the cache's limit of 10,240" in warning
    with pytest.raises(KernelCacheError, match="max_size"):
        KernelCache(root, max_size="10K", strict=True).insert(key(1), make_pack(bytes(20_000)))


def test_newest_entry_stays_even_if_it_nearly_fills_the_cache(root):
    cache = KernelCache(root, max_size=10_000)
    fill(cache, [0, 1], size=9000)
    assert present(root, range(2)) == [1]


def test_default_limit_applies_only_where_kcache_made_the_directory(root, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "DEFAULT_MAX_SIZE", 10_000)
    (users := tmp_path / "users").mkdir()
    (users / "CACHEDIR.TAG").write_text("Signature: 8a477f597d28d172789f06886806bc55\n# another tool's\n")
    for folder in (root, users):
        fill(KernelCache(folder), range(20), size=1000)
    assert len(present(root, range(20))) < 7
    assert len(present(users, range(20))) == 20


def test_eviction_touches_only_entries_that_kcache_wrote(tmp_path, scans):
    for number in range(5):
        os.utime(write_pair(tmp_path, f"foreign{number}"), (1, 1))
    (tmp_path / "half.json").write_text('{"binFileName": "half", ')
    (tmp_path / "notes.txt").write_text("mine")
    before = files_in(tmp_path)
    fill(KernelCache(tmp_path, max_entries=5), range(6))
    assert set(before) < set(files_in(tmp_path))
    assert (present(tmp_path, range(6)), len(scans)) == ([2, 3, 4, 5], 2)


def test_stored_limit_protects_a_shared_cache_from_default_settings(root, kcache, monkeypatch):
    monkeypatch.setattr(limits, "DEFAULT_MAX_SIZE", 10_000)
    already_running = KernelCache(root)
    fill(already_running, [0])
    kcache("config", "max_size=1M")
    for cache, numbers in ((already_running, range(1, 20)), (KernelCache(root), range(20, 40))):
        fill(cache, numbers, size=1000)
    assert len(present(root, range(40))) == 40


def test_unreadable_settings_stop_the_default_limit(root, monkeypatch, warnings):
    monkeypatch.setattr(limits, "DEFAULT_MAX_SIZE", 10_000)
    fill(KernelCache(root), [0])
    (root / "kcache.toml").write_text("max_size = 500G")
    fill(KernelCache(root), range(1, 20), size=1000)
    assert len(present(root, range(20))) == 20
    (warning,) = warnings()
    assert "kcache.toml: not valid TOML" in warning


def test_eviction_skips_an_entry_that_is_being_rebuilt(root):
    cache = KernelCache(root, max_entries=2)
    fill(cache, range(2))
    with EntryLock(cache.tiers.local.directory, key(0).name) as lock:
        lock.try_acquire()
        Child(fill, cache, [2]).result()
    assert present(root, range(3)) == [0, 2]


def test_stopped_evictor_holds_nobody_up_for_long(root):
    cache = KernelCache(root, max_entries=10, clock=JumpingClock())
    with EntryLock(cache.tiers.local.directory, limits._EVICTION_LOCK) as lock:
        lock.try_acquire()
        Child(fill, cache, range(30)).result()
    assert len(present(root, range(30))) <= 10


def test_entries_that_cannot_be_deleted_do_not_cause_a_scan_per_insert(root, scans, warnings, monkeypatch):
    def refuse(_directory, _item):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(limits, "remove_if_unchanged", refuse)
    fill(KernelCache(root, max_entries=50), range(100))
    assert len(scans) < 10
    assert len(warnings()) == 1


def test_prune_by_age_count_and_size(cache, root):
    fill(cache, range(10), size=10_000)
    os.utime(root / f"{key(9).name}.json", (time.time() - 3600,) * 2)
    cache.search(key(0))
    assert cache.prune(max_entries=8).removed == [key(1).name, key(2).name]
    assert len(cache.prune(max_size=55_000).removed) == 3
    assert cache.prune(max_size="none").removed == []
    assert len(cache.prune(max_age="2h").removed) == 3
    assert present(root, range(10)) == [0, 9]


def test_prune_with_no_rule_applies_the_limits(root):
    fill(KernelCache(root), range(5))
    assert len(KernelCache(root, max_entries=3).prune().removed) == 2


def test_prune_damaged(cache, root):
    cache.insert(key(1), make_pack(suffix=".spv"))
    fill(cache, range(5))
    os.truncate(root / f"{key(0).name}.o", 1)
    os.truncate(root / f"{key(1).name}.json", 0)
    os.unlink(root / f"{key(2).name}.json")

    def unreadable(_index, name):
        if name == "read":
            raise OSError(errno.EIO, "Input/output error")

    with at_each_file_call(root / key(3).name, unreadable):
        assert sorted(cache.prune(damaged=True).removed) == sorted(key(number).name for number in range(3))
    assert [verdict.status for verdict in KernelMeta(root).scan()] == ["ok", "ok"]


def test_clear_needs_force_for_foreign_kernels_and_keeps_what_it_does_not_know(tmp_path, kcache):
    folder = tmp_path / "kernel_meta"
    write_pair(folder, "chip/add").with_suffix(".info").write_text("{}")
    write_pair(folder, "cut").write_text('{"binFileName": "cut", "binFileSuffix": ".o", "blo')
    write_pair(tmp_path, "outside")
    for suffix in (".json", ".o"):
        (folder / f"linked{suffix}").symlink_to(tmp_path / f"outside{suffix}")
    unknown = ["Initialize.info", "chip/add.c", "config.json", "cube_random_buff.o", "cut.so", "x.files/note"]
    (folder / "x.files").mkdir()
    for name in unknown:
        (folder / name).write_text("{}")
    KernelCache(folder).insert("x", make_pack(files={"ir": b""}))
    before = files_in(folder)

    dry = kcache("--dir", folder, "clear", "--force", "--dry-run").stdout.splitlines()
    assert (sorted(dry[:-1]), files_in(folder)) == (["chip/add", "cut", "linked", "x"], before)
    result = kcache("--dir", folder, "clear", status=1)
    assert result.stdout.startswith("removed 1 entry")
    assert result.stderr == "kcache: kept 3 kernels that kcache is not known to have written; --force deletes them\n"
    assert kcache("--dir", folder, "prune", "--damaged", "--force").stdout.startswith("removed 1 entry")
    assert kcache("--dir", folder, "clear", "--force").stdout.startswith("removed 2 entries")
    assert files_in(folder) == unknown
    assert (tmp_path / "outside.o").exists()


def test_clear_empties_its_own_directory(cache, root, kcache):
    cache.insert("a/b/c", make_pack(files={"ir": b""}))
    fill(cache, range(2))
    kcache("config", "max_size=1G")
    kcache("clear")
    assert sorted(os.listdir(root)) == [".kcache", "CACHEDIR.TAG", "kcache.toml"]
    shutil.rmtree(root)
    assert kcache("clear").stdout == "removed 0 entries (0 B)\n"
    assert not root.exists()
    kcache("--dir", "typo", "clear", status=2)


@pytest.mark.parametrize("rule", [{"max_size": "big"}, {"max_entries": -1}, {"max_age": "soon"}, {"max_size": 0.5}])
def test_wrong_rule_deletes_nothing(cache, rule):
    fill(cache, [0])
    with pytest.raises(ArgumentError):
        cache.prune(**rule)
    assert cache.search(key(0))


def test_prune_command_wants_a_unit_on_an_age(kcache, cache):
    cache.insert("a", make_pack())
    assert "give it a unit, as in 30d or 30s" in kcache("prune", "--max-age", "30", status=2).stderr
    assert kcache("prune", "--max-age", "30d").stdout.startswith("removed 0 entries")
    assert kcache("prune", "--max-age", "0").stdout.startswith("removed 1 entry")


def test_children_forked_during_a_run_of_inserts_keep_to_the_limit(root):
    with KernelCache(root, max_entries=400, clock=StoppedClock()) as cache:
        fill(cache, range(390))
        together(4, lambda worker: fill(cache, range(1000 + 50 * worker, 1050 + 50 * worker)))
    assert len(list(KernelMeta(root))) <= 400 * 1.02 + 4 * 2


class SlowClock(JumpingClock):
    """A millisecond passes at each reading, so a turn of eviction has time for a hundred steps."""

    now = 0.0

    def monotonic(self):
        self.now += 0.001
        return self.now


def test_large_cache_is_evicted_in_turns_by_processes_that_each_store_one_entry(root):
    fill(KernelCache(root, max_entries=1200), range(1200))
    for number in range(1200, 1500):
        with (
            at_each_file_call(root, lambda *_: None) as calls,
            KernelCache(root, max_entries=1200, clock=SlowClock()) as cache,
        ):
            fill(cache, [number])
        assert len(calls) < 4000 and len(list(root.glob("*.json"))) <= 1200 * 1.02
    left = present(root, range(1500))
    assert left == list(range(left[0], 1500)) and len(left) >= 1200 * 0.79
    assert limits._usage(cache.tiers.counters.totals())[1] == pytest.approx(len(left), abs=15)


@pytest.mark.parametrize("harm", [lambda path: path.write_bytes(path.read_bytes()[:-9]), Path.unlink])
def test_round_of_eviction_that_is_lost_begins_again(root, harm):
    fill(KernelCache(root, max_entries=600), range(600))
    cache = KernelCache(root, max_entries=600, clock=SlowClock(), strict=True)
    fill(cache, range(600, 602))
    harm(root / ".kcache/eviction")
    fill(cache, range(602, 620))
    left = present(root, range(620))
    assert left == list(range(left[0], 620)) and 480 <= len(left) <= 600


def test_walk_that_is_saved_after_every_file_lists_each_once(cache, root):
    names = {f"{folder}{'x' * 100}{number}.json" for folder in ("", "a/b/") for number in range(900)}
    write_all(root, dict.fromkeys([*names, ".hidden.json", "x.files/y.json", "x.o"], ""))
    walk, files, most = Walk(), [], 0
    while file := walk.next_file(cache.tiers.local.directory):
        walk, most = Walk(*astuple(walk)), max(most, len(walk.files))
        files.append(file)
    assert sorted(files) == sorted(names) and most < 500


@pytest.mark.parametrize("ahead", [10, 3600, 10**9])
def test_entries_dated_in_the_future_go_before_those_in_use(root, ahead):
    cache = KernelCache(root, max_entries=20)
    for number in range(20):
        os.utime(cache.insert(key(number), make_pack()).path, (time.time() + ahead,) * 2)
    time.sleep(0.02)
    for number in range(20, 30):
        cache.insert(key(number), make_pack())
    assert present(root, range(20, 30)) == list(range(20, 30))


def test_default_limit_outlives_emptied_tags(cache, root):
    fill(cache, [0])
    for tag in root.rglob("CACHEDIR.TAG"):
        tag.write_bytes(b"")
    assert cache.stats()["max_size"] == 10 << 30


def test_binary_whose_json_was_deleted_goes_by_force_unless_it_is_new_or_borrowed(cache, root):
    for name in ("old", "new"):
        os.unlink(cache.insert(name, make_pack()).path)
    write_pair(root, "lent").rename(root / "borrower.json")
    for name in ("old", "lent"):
        os.utime(root / f"{name}.o", (1000, 1000))
    assert [cache.prune(damaged=True, force=force).removed for force in (False, True)] == [[], ["old"]]


@pytest.mark.parametrize("small", [10, 200, 400, 600])
def test_large_entries_do_not_outrun_the_eviction_of_small_ones(root, small):
    fill(KernelCache(root), range(1000), size=small)
    cache = KernelCache(root, max_size="1M", clock=SlowClock())
    for number in range(1000, 1010):
        fill(cache, [number], size=300_000)
        assert cache.stats()["bytes"] <= 1.1 * (1 << 20)
