"""KCACHE_JOB: a job's list on the remote, and fetching ahead by it."""

import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from kernel_cache import KernelCache, KernelKey
from kernel_cache.store.formats.job_list import MOST_USES, Use, list_name, merged_list, parse_uses

from support.clocks import JumpingClock
from support.processes import Child, eventually, tag_of, tagged_pack, together
from support.samples import FIXTURES, KCACHE, never_build
from support.sites import writable

KEYS = [KernelKey("k", {"n": number}) for number in range(24)]
JOB = "team/train: v1"
on_a_folder = pytest.mark.parametrize("site", ["file"], indirect=True)


def run_job(site, keys=KEYS, **settings):
    with site.host(job=JOB, **settings) as cache:
        for key in keys:
            cache.get_or_build(key, lambda key=key: tagged_pack(key.name))


def listed(site):
    return {use.entry for use in parse_uses(site.remote.get(list_name(JOB)))}


def fetched_ahead(site, **settings):
    cache = site.host(job=JOB, **settings)
    eventually(lambda: "kcache-fetch-ahead" not in [thread.name for thread in threading.enumerate()])
    return cache


@writable
def test_ranks_add_up_to_one_list_and_a_new_node_has_it_all_before_it_asks(site):
    site.seed(KernelKey("of_another_job", {}), tagged_pack(0))
    together(8, lambda rank: run_job(site, KEYS[rank::8]))
    assert listed(site) == {key.name for key in KEYS}
    with fetched_ahead(site, strict=True) as node:
        assert [tag_of(node.get_or_build(key, never_build)) for key in KEYS] == [key.name for key in KEYS]
        stats = node.stats()
    assert (stats["entries"], stats["fetched_ahead"], stats["hits"]["remote"]) == (24, 24, 0)
    assert not [name for name in site.remote.list_objects() if not name.endswith((".kpack", ".job"))]


@writable
def test_job_that_asks_or_forks_or_ends_at_once(site):
    run_job(site)
    with site.host(job=JOB, strict=True) as node:
        child = Child(lambda: tag_of(node.get_or_build(KEYS[-1], never_build)))
        assert [tag_of(node.search(key)) for key in KEYS] == [key.name for key in KEYS]
        assert child.result() == KEYS[-1].name
    variables = os.environ | {"KCACHE_REMOTE": site.url, "KCACHE_JOB": JOB}
    for number in range(4):
        program = f"import kernel_cache, time; c = kernel_cache.KernelCache('{number}'); time.sleep({number / 20})"
        ended = subprocess.run([sys.executable, "-c", program], env=variables, cwd=site.folder, capture_output=True)
        assert (ended.returncode, ended.stderr, list(site.folder.glob(f"{number}/.kcache/tmp/*"))) == (0, b"", [])


@on_a_folder
@pytest.mark.parametrize(
    "text",
    [
        bytes(100),
        b'{"uses":' + b"[" * 100_000,
        b'{"uses": 5}',
        json.dumps({"uses": [None, [], ["../../x", None, 1, 1], ["k", "../y.deps", 1, 1], [7, 7, 7, 7]]}).encode(),
        json.dumps(
            {"uses": [[name, None, 10**15, 1] for name in ("plain", KEYS[0].name, KEYS[1].name, "gone")]}
        ).encode(),
    ],
    ids=range(5),
)
def test_wrong_list_costs_nothing(site, text, warnings):
    run_job(site, KEYS[:1])
    with site.host() as other:
        other.insert("plain", tagged_pack(0))
        other.push()
    site.rewrite(KEYS[1].name, KEYS[0].name.encode() + b".", KEYS[1].name.encode() + b".", KEYS[0].name)
    site.put(list_name(JOB), text)
    with fetched_ahead(site) as node:
        assert {path.stem for path in Path(node.path).glob("*.json")} <= {KEYS[0].name} and not warnings()
        assert tag_of(node.search(KEYS[0])) == KEYS[0].name and node.search(KEYS[1]) is None
    assert listed(site) == {KEYS[0].name}


@on_a_folder
def test_unsigned_entries_are_not_fetched_ahead_for_a_node_that_wants_signatures(site, kcache):
    run_job(site)
    assert fetched_ahead(site, trusted_keys=kcache("keygen").stdout.strip()).stats()["entries"] == 0


@on_a_folder
@pytest.mark.parametrize("settings", [{"max_entries": 5}, {"readonly": True}])
def test_what_the_directory_cannot_take_waits_in_memory(site, settings):
    run_job(site)
    node = fetched_ahead(site, **settings)
    assert node.stats()["evictions"] == 0
    site.remote.delete([key.name + ".kpack" for key in KEYS])
    assert [tag_of(node.search(key)) for key in KEYS] == [key.name for key in KEYS]


@on_a_folder
def test_list_is_bounded_and_forgets_what_is_no_longer_used(site):
    run_job(site, KEYS[:2], clock=JumpingClock(-20 * 86400))
    run_job(site, KEYS[1:3])
    assert listed(site) == {KEYS[1].name, KEYS[2].name}
    old = [Use(f"{'x' * 190}{number}", f"{'x' * 150}_{number:032}.deps", 1, 99) for number in range(2 * MOST_USES)]
    uses = parse_uses(merged_list(old, [Use("new", None, 1, 100)], 100))
    assert (len(uses), uses[0].entry) == (MOST_USES, "new")


@on_a_folder
def test_dead_writers_lease_on_the_list_is_waited_for_once(site):
    assert site.remote.acquire(list_name(JOB), "dead") == "dead"
    run_job(site, KEYS[:1], clock=JumpingClock())
    assert listed(site) == {KEYS[0].name} and len(site.remote.list_objects()) == 2


@on_a_folder
def test_builds_arrive_with_their_records_while_the_program_starts_but_not_for_upkeep(site, kcache, monkeypatch):
    monkeypatch.setenv("KCACHE_REMOTE", site.url)
    monkeypatch.setenv("KCACHE_JOB", JOB)
    kcache("build", FIXTURES / "cpu")
    assert json.loads(kcache("stats", "--remote", "-", "--json").stdout)["jobs"] == [JOB]
    kcache("rm", "--dir", "new", "--runtime", "torch")
    assert not os.path.exists("new")
    waiting = "while [ $(ls new/*.deps 2>/dev/null | wc -l) != 2 ]; do sleep 0.05; done"
    subprocess.run([KCACHE, "exec", "--dir", "new", "--", "timeout", "100", "sh", "-c", waiting], check=True)
    monkeypatch.delenv("KCACHE_REMOTE")
    assert "0 built, 2 cached" in kcache("build", FIXTURES / "cpu", "--dir", "new").stdout


@on_a_folder
def test_importing_a_runtime_starts_the_fetch(site, tmp_path):
    run_job(site)
    (tmp_path / "jax.py").write_text("")
    program = f"import jax, glob, time\nwhile len(glob.glob('new/*.json')) < {len(KEYS)}: time.sleep(0.02)"
    variables = {"KCACHE_REMOTE": site.url, "KCACHE_JOB": JOB, "KCACHE_RUNTIMES": "jax", "KCACHE_DIR": "new"}
    subprocess.run([sys.executable, "-c", program], env=os.environ | variables, cwd=tmp_path, check=True, timeout=100)


@on_a_folder
def test_server_that_only_hits_publishes_everything_and_then_has_no_thread(site, cache, root, tmp_path):
    cache.insert(KEYS[0], tagged_pack(0))
    cache.export(tmp_path / "k.zip")
    path = cache.insert(KEYS[1], tagged_pack(1)).path
    os.utime(path, (marked := os.stat(path).st_mtime - 60,) * 2)

    def serve():
        own = KernelCache(root, remote=site.url, job=JOB)
        pod = KernelCache(tmp_path / "pod", layers=[tmp_path / "k.zip"])
        eventually(lambda: threading.active_count() == 1)
        assert own.search(KEYS[1]) and pod.search(KEYS[0])
        eventually(lambda: threading.active_count() == 1)
        os._exit(0)

    Child(serve).result()
    assert (
        cache.stats()["hits"]["directory"] == 1 and os.stat(path).st_mtime > marked and listed(site) == {KEYS[1].name}
    )
    stats = KernelCache(tmp_path / "pod", layers=[tmp_path / "k.zip"]).stats()
    assert (stats["hits"]["layer"], stats["layers"][0]["entries"]) == (1, 1)


@writable
def test_new_process_that_forks_and_ends_at_once_records_its_hit(site, cache, root):
    cache.insert(KEYS[0], tagged_pack(0))
    program = "from kernel_cache import *; import os\n"
    program += "cache = KernelCache(); cache.search(KernelKey('k', {'n': 0})); os.fork() or os._exit(0)"
    variables = os.environ | {"KCACHE_REMOTE": site.url, "KCACHE_JOB": JOB, "KCACHE_DIR": str(root)}
    ended = subprocess.run([sys.executable, "-W", "ignore", "-c", program], env=variables, capture_output=True)
    assert (ended.stderr, listed(site)) == (b"", {KEYS[0].name})
