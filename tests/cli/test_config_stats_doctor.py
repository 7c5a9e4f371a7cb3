"""Settings, `kcache config`, `kcache stats` and `kcache doctor`."""

import fcntl
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from kernel_cache import ArgumentError, KernelCache, KernelKey
from kernel_cache.store.local.probe import find_mount

from support.samples import make_pack, write_pair

KEY = KernelKey("k", {})


def test_argument_beats_environment_beats_file(root, monkeypatch):
    root.mkdir()
    (root / "kcache.toml").write_bytes('max_size = "1 GiB"\r\nmax_entries = 7\r\n'.encode("utf-16"))
    assert KernelCache(root).stats()["max_size"] == 1 << 30
    monkeypatch.setenv("KCACHE_MAX_SIZE", "1.5k")
    assert KernelCache(root).stats()["max_size"] == 1536
    stats = KernelCache(root, max_size=0).stats()
    assert (stats["max_size"], stats["max_entries"]) == (None, 7)


@pytest.mark.parametrize(("variable", "value"), [("KCACHE_MAX_SIZE", "10 gigs"), ("KCACHE_STRICT", "maybe")])
def test_wrong_variable_is_named(monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    with pytest.raises(ArgumentError, match=f"{variable}: '{value}' is n"):
        KernelCache()


def test_one_bad_value_in_the_file_leaves_the_others_in_force(root, warnings):
    root.mkdir()
    (root / "kcache.toml").write_text('lock_timeout = "soon"\nmax_entries = 5')
    assert KernelCache(root).stats()["max_entries"] == 5
    assert "kcache.toml: lock_timeout: 'soon' is not a duration" in warnings()[0]


def test_layer_in_the_file_is_relative_to_the_directory(root, tmp_path):
    write_pair(tmp_path / "base")
    root.mkdir()
    (root / "kcache.toml").write_text('layers = ["../base"]')
    assert KernelCache(root).search("add")


def test_log_setting_shows_hits_and_misses(root):
    script = "from kernel_cache import KernelCache as C; c = C(); c.search('add'); c.search('mul')"
    write_pair(root)
    environment = os.environ | {"KCACHE_DIR": str(root), "KCACHE_LOG": "debug"}
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert result.stderr == "kcache: add: hit, directory\nkcache: mul: miss, absent\n"


def test_config_stores_settings_and_keeps_comments(kcache, root, monkeypatch):
    assert kcache("config", "max-size", "500G").stdout == "max_size  500.0 GiB  kcache.toml\n"
    (root / "kcache.toml").write_text("# for the cluster\n" + (root / "kcache.toml").read_text() + "future = 1\n")
    kcache("config", "max_entries=9", "readonly=yes")
    kcache("config", "--unset", "readonly")
    stored = '# for the cluster\nmax_size = "500G"\nfuture = 1\nmax_entries = 9\n'
    assert (root / "kcache.toml").read_text() == stored
    assert "did you mean 'max_size'" in kcache("config", "max_sise=1G", status=2).stderr
    assert "is not a size" in kcache("config", "max_entries=1", "max_size=lots", status=2).stderr
    assert "not a setting of a directory" in kcache("config", "colour=red", status=2).stderr
    assert (root / "kcache.toml").read_text() == stored
    monkeypatch.setenv("KCACHE_MAX_ENTRIES", "3")
    assert (
        kcache("config", "max_entries=9").stderr
        == "kcache: max_entries is stored, but KCACHE_MAX_ENTRIES overrides it here\n"
    )
    shown = json.loads(kcache("config", "--json").stdout)
    assert shown["max_entries"] == {"value": 3, "source": "KCACHE_MAX_ENTRIES"}
    assert shown["lock_timeout"] == {"value": 600, "source": "default"}


def test_config_does_not_overwrite_a_file_that_it_cannot_read(kcache, root):
    root.mkdir()
    (root / "kcache.toml").write_text("max_size = 5G")
    assert "not valid TOML" in kcache("config", "max_entries=1", status=2).stderr
    assert (root / "kcache.toml").read_text() == "max_size = 5G"


@pytest.fixture
def used(root):
    """A cache that has had a build, a hit from each of two other processes, and a repair."""
    with KernelCache(root) as cache:
        pack = cache.get_or_build(KEY, lambda: time.sleep(0.02) or make_pack())
        script = f"from kernel_cache import KernelCache; c = KernelCache({str(root)!r}); c.search({KEY.name!r})"
        for _ in range(2):
            subprocess.run([sys.executable, "-c", script], check=True)
        Path(pack.path).with_suffix(".o").unlink()
        cache.get_or_build(KEY, make_pack)
    write_pair(root)
    return pack.metadata["kcache"]["build_ms"]


def test_stats_sum_over_processes(kcache, root, used):
    stats = json.loads(kcache("stats", "--json").stdout)
    assert (stats["entries"], stats["foreign_entries"], stats["max_size"]) == (2, 1, 10 << 30)
    assert stats["bytes"] == sum(path.stat().st_size for path in root.glob("[ak]*.*"))
    assert (stats["hits"]["directory"], stats["misses"]["absent"], stats["misses"]["damaged"]) == (2, 1, 1)
    assert (stats["builds"], stats["repairs"], stats["saved_seconds"]) == (2, 1, 2 * used / 1000)
    assert used >= 20
    assert "hits           2, 50% (directory 2)\nmisses         2 (absent 1, damaged 1)\n" in kcache("stats").stdout
    kcache("stats", "--zero")
    after = json.loads(kcache("stats", "--json").stdout)
    assert (after["builds"], after["hits"]["directory"], after["entries"]) == (0, 0, 2)


def test_prometheus_parses_the_stats(kcache, root, used):
    odd = root.rename(root.with_name('a"b\\c'))
    text = kcache("--dir", odd, "stats", "--prometheus").stdout
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    assert {sample.labels.pop("directory") for sample in samples} == {str(odd)}
    values = {(sample.name, *sample.labels.values()): sample.value for sample in samples}
    assert values["kcache_hits_total", "directory"] == values[("kcache_entries",)] == 2
    assert values["kcache_misses_total", "damaged"] == values[("kcache_repairs_total",)] == 1


def test_doctor_leaves_nothing_behind(kcache, root):
    report = json.loads(kcache("doctor", "--json").stdout)
    assert [report[name] for name in ("exists", "writable", "lockable", "problems")] == [False, True, True, []]
    assert report["settings"]["dir"] == {"value": str(root), "source": "KCACHE_DIR"}
    assert os.listdir(root.parent) == []


def test_doctor_finds_trouble(kcache, root, monkeypatch):
    root.mkdir()
    root.chmod(0o777)
    (root / "kcache.toml").write_text('remote = "redis://user:secret@127.0.0.1"\nlayers = ["absent"]')
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    text = kcache("doctor", status=1).stdout
    for line in [
        "lockable       no",
        "other writers  everybody",
        f"problem: the layer {root}/absent is not a directory",
        "note: locks do not work (flock succeeds for everybody)",
        "note: kcache.toml has names that a directory cannot set: remote",
    ]:
        assert line in text
    assert "secret" not in text
    assert "nothing can be stored" in kcache("--dir", "/proc/kcache", "doctor", status=1).stdout


def test_mount_table_gives_the_innermost_file_system():
    table = (
        b"21 1 8:1 / / rw,relatime shared:1 - ext4 /dev/sda1 rw\n"
        b"40 21 0:35 / /mnt/team\\040share rw - nfs4 files:/export rw,vers=4.2,local_lock=flock\n"
        b"41 21 0:36 / /mnt/team rw - tmpfs none rw\n"
    )
    assert find_mount(Path("/mnt/team share/cache"), table) == ("nfs4", {"rw", "vers=4.2", "local_lock=flock"})
    assert find_mount(Path("/mnt/teammate"), table) == ("ext4", {"rw"})
