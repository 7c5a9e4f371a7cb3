"""A deleting command never takes an empty, huge or ambiguous value to mean more."""

import json
import os
import time

import pytest

from kernel_cache import ArgumentError, KernelCache, KernelKey

from support.samples import make_pack

KEY = KernelKey("add", {}, runtime="triton")
REFUSED = [
    (["prune", "--max-age", "6M"], "could be months or minutes; write 180d for months, or 6m for minutes"),
    (["rm", "--older-than", "6M"], "could be months or minutes"),
    (["rm", "--used-since", "6M"], "could be months or minutes"),
    (["prune", "--max-age", "30"], "give it a unit"),
    (["rm", "--older-than", "30"], "give it a unit"),
    (["rm", "--older-than", "2999-01-01"], "is in the future"),
    (["rm", "--older-than", "1700000000000"], "is in the future"),
    (["prune", "--max-size", "5"], "has no unit"),
    (["config", "max_size=500"], "has no unit"),
    (["prune", "--max-entries", "0.000"], "is not a whole number"),
    (["prune", "--max-age", ""], "is not a duration"),
    (["prune", "--max-size", ""], "is not a size"),
    (["prune", "--max-entries", ""], "is not a whole number"),
    (["rm", "--runtime", "triton="], "has an empty part"),
    (["rm", "--runtime", "=3.2"], "has an empty part"),
    (["rm", "--device", "cpu:"], "for a kind of device"),
    (["rm", ""], "empty"),
    (["--dir", "", "clear"], "empty text"),
    (["prune", "--dir", "", "--max-size", "0"], "empty text"),
]


@pytest.fixture
def is_kept(cache):
    """Store a kernel that was used an hour ago, and give a function that says whether it is still there."""
    path = cache.insert(KEY, make_pack()).path
    os.utime(path, (time.time() - 3600,) * 2)
    return lambda: os.path.exists(path)


@pytest.mark.parametrize(("words", "message"), REFUSED, ids=[" ".join(words) for words, _ in REFUSED])
def test_unclear_value_is_refused(kcache, is_kept, words, message):
    assert message in " ".join(kcache(*words, status=2).output.split())
    assert is_kept()


@pytest.mark.parametrize("age", ["11000d", "36500d", "9999w", "999999999999d"])
def test_huge_age_is_a_long_time_ago(kcache, is_kept, age):
    kcache("prune", "--older-than", age), kcache("prune", "--max-age", age), kcache("rm", "--older-than", age)
    assert is_kept() and len(json.loads(kcache("ls", "--used-since", age, "--json").stdout)) == 1


@pytest.mark.parametrize("words", [["rm", "--older-than", "6m"], ["prune", "--max-size", "5B"]])
def test_clear_value_still_deletes(kcache, is_kept, words):
    kcache(*words)
    assert not is_kept()


def test_empty_variable_does_not_mean_the_usual_cache(kcache, monkeypatch):
    monkeypatch.setenv("KCACHE_DIR", "")
    usual = KernelCache()
    usual.insert(KEY, make_pack())
    for words in (["clear"], ["rm", "add"], ["prune", "--max-size", "0"], ["config", "max_entries=1"]):
        assert "KCACHE_DIR is empty" in kcache(*words, status=2).output
    with pytest.raises(ArgumentError, match="KCACHE_DIR is empty"):
        usual.remove(KEY)
    assert usual.search(KEY)


def test_empty_option_of_a_remote_does_not_mean_its_default(kcache, tmp_path, redis_url):
    KernelCache(tmp_path / "one", remote=redis_url).get_or_build(KEY, make_pack)
    assert "prefix is empty" in kcache("rm", "add", "--remote", f"{redis_url}?prefix=", status=2).output
    assert KernelCache(tmp_path / "other", remote=redis_url).search(KEY)
