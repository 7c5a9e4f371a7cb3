"""`recache` builds everything again, and what it builds takes the place of the old entries everywhere."""

import subprocess
import sys

import pytest

from kernel_cache import KernelCache, KernelKey, MissError
from kernel_cache.compiler.build import build_kernel

from support.nodes import Node, builds
from support.samples import answer_source, make_pack, never_build, source_kernel, write_pair
from support.sites import writable

KEY = KernelKey("add", {"n": 1})
WRONG, RIGHT = make_pack(b"wrong"), make_pack(b"right")


@writable
def test_wrong_entry_is_replaced_here_and_on_the_remote(site):
    site.seed(KEY, WRONG)
    with site.host() as infected:
        assert infected.get_or_build(KEY, never_build).binary == b"wrong"

    with KernelCache(infected.path, remote=site.url, recache=True, strict=True) as curing:
        assert curing.search(KEY) is None
        assert curing.get_or_build(KEY, lambda: RIGHT).binary == b"right"
        assert curing.get_or_build(KEY, never_build).binary == b"right", "a job builds each entry once"
        assert curing.stats()["misses"]["recache"] == 2

    for cache in (KernelCache(infected.path), site.host()):
        with cache:
            assert cache.get_or_build(KEY, never_build).binary == b"right"


def test_every_writable_remote_is_cured_and_no_other(tmp_path):
    urls = [f"file://{tmp_path}/{name}" for name in ("first", "second", "kept")]
    KernelCache(tmp_path / "old", remote=" ".join(urls)).get_or_build(KEY, lambda: WRONG)
    KernelCache(tmp_path / "new", remote=" ".join(urls) + "?readonly=1", recache=True).get_or_build(KEY, lambda: RIGHT)
    found = [KernelCache(tmp_path / str(number), remote=url).search(KEY).binary for number, url in enumerate(urls)]
    assert found == [b"right", b"right", b"wrong"]


def test_layer_is_passed_over_and_a_foreign_kernel_is_not(tmp_path, root):
    old = KernelCache(tmp_path / "old")
    old.insert(KEY, WRONG)
    old.export(tmp_path / "old.zip")
    foreign = write_pair(root, "mul")
    before = foreign.read_bytes()
    with KernelCache(root, layers=[tmp_path / "old.zip"], recache=True) as curing:
        assert curing.get_or_build(KEY, lambda: RIGHT).binary == b"right"
        assert curing.get_or_build("mul", never_build).name == "mul"
    assert foreign.read_bytes() == before
    assert KernelCache(root, layers=[tmp_path / "old.zip"]).search(KEY).binary == b"right"


def test_failed_build_leaves_the_old_entry(root, cache):
    cache.insert(KEY, WRONG)
    with pytest.raises(ZeroDivisionError):
        KernelCache(root, recache=True).get_or_build(KEY, lambda: 1 / 0)
    assert cache.search(KEY).binary == b"wrong"


def test_settings_that_forbid_the_cure_say_so(root, cache, warnings):
    cache.insert(KEY, WRONG)
    with pytest.raises(MissError, match="recache asks for it again, and no_compile forbids compiling it"):
        KernelCache(root, recache=True, no_compile=True).get_or_build(KEY, never_build)
    assert KernelCache(root, recache=True, readonly=True).get_or_build(KEY, lambda: RIGHT).binary == b"right"
    assert "replaces nothing under readonly" in warnings()[-1] and cache.search(KEY).binary == b"wrong"


def test_directorys_file_cannot_switch_it_on(root, cache):
    cache.insert(KEY, RIGHT)
    (root / "kcache.toml").write_text("recache = true")
    assert KernelCache(root).get_or_build(KEY, never_build).binary == b"right"


def test_build_with_dependencies_is_compiled_again(tmp_path, monkeypatch):
    kernel, remote = source_kernel(tmp_path, answer_source(7)), f"file://{tmp_path}/remote"

    def is_compiled(folder):
        with KernelCache(tmp_path / folder, remote=remote) as cache:
            return build_kernel(kernel, cache).compiled

    assert [is_compiled("a"), is_compiled("a"), is_compiled("b")] == [True, False, False]
    monkeypatch.setenv("KCACHE_RECACHE", "1")
    assert [is_compiled("a"), is_compiled("c")] == [True, True]
    monkeypatch.delenv("KCACHE_RECACHE")
    assert [is_compiled("a"), is_compiled("d")] == [False, False]


def test_processes_of_one_job_build_each_entry_once(tmp_path):
    worker = (
        "from kernel_cache import KernelCache, KernelKey, KernelPack; "
        "KernelCache().get_or_build(KernelKey('add', {}), lambda: KernelPack.create('add', b'code'))"
    )
    job = f"import subprocess, sys; [subprocess.run([sys.executable, '-c', {worker!r}], check=True) for _ in range(3)]"
    node = Node(tmp_path)
    subprocess.run([sys.executable, "-c", worker], env=node.variables, check=True)
    assert [builds(node.run("-c", job, KCACHE_RECACHE=value)) for value in "0110"] == [0, 1, 1, 0]
