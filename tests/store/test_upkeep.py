"""Bounds as a program computes them, and `prune`, `clear` and `preload` at their edges."""

import os
import time

import pytest

from kernel_cache import ArgumentError, KernelCache, KernelKey

from support.clocks import JumpingClock
from support.samples import answer_source, files_in, make_pack, write_all


def test_computed_numbers_are_taken_as_numbers(root, tmp_path):
    cache = KernelCache(root, lock_timeout=1 / 3, remote_timeout=1e-5, max_size=10**6 / 3)
    cache.insert("a", make_pack())
    assert cache.stats()["max_size"] == 333_333
    assert cache.export(tmp_path / "a.zip", used_since=100 + 1 / 7).copied == 1
    assert cache.prune(max_age=100 + 1 / 7).removed == []
    for wrong in (float("nan"), -1 / 3):
        with pytest.raises(ArgumentError, match="lock_timeout"):
            KernelCache(root, lock_timeout=wrong)


@pytest.mark.parametrize("limit", ["unlimited", "none"])
def test_preload_without_a_limit_takes_everything(cache, limit):
    for name in "abc":
        cache.insert(name, make_pack())
    assert cache.preload(max_size=limit) == 3


def test_dry_run_names_what_the_real_run_deletes_after_a_hit(cache):
    for age, name in ((20, "a"), (10, "b")):
        os.utime(cache.insert(name, make_pack()).path, (time.time() - age,) * 2)
    cache.search("a")
    assert cache.prune(max_entries=1, dry_run=True).removed == ["b"] == cache.prune(max_entries=1).removed


def test_clear_takes_dependency_records_in_subfolders(kcache, root, tmp_path):
    write_all(tmp_path, {"kernels.toml": '[[kernel]]\nsource = "answer.c"', "answer.c": answer_source(1)})
    kcache("--dir", "tree/rank_0", "build")
    kcache("add", "tree")
    assert list(root.glob("rank_0/*.deps"))
    KernelCache(root).clear()
    assert files_in(root) == []


def test_store_that_keeps_losing_is_counted_and_warned_of(root, warnings, monkeypatch):
    def lose(draft, path):
        """Another writer's binary gets there first each time."""
        with open(path, "wb"):
            raise FileExistsError

    monkeypatch.setattr(os, "link", lose)
    cache = KernelCache(root, clock=JumpingClock())
    assert cache.get_or_build(KernelKey("k", {}), make_pack).path is None
    (warning,) = warnings()
    assert "other writers got in the way" in warning and cache.stats()["not_stored"] == 1
