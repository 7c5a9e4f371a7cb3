"""Two real NFS clients with default options, on one directory. `make test-nfs` runs this inside `guest.py`."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
from guest import CLIENTS, SERVER, mount_point

from kernel_cache import ArgumentError, KernelCache, KernelKey, KernelMeta
from kernel_cache.pack.fresh import is_there
from kernel_cache.store.local.directory import Directory

from support.processes import FORK, PATIENCE, tag_of, tagged_pack, together
from support.samples import FIXTURES, never_build

KEYS = [KernelKey("k", {"n": number}) for number in range(40)]


@pytest.fixture(params=CLIENTS)
def kind(request):
    return request.param


@pytest.fixture
def folders(kind):
    """One folder as each client sees it, and as the server does. It is not there yet, and both have been told so."""
    name = os.urandom(4).hex()
    paths = [mount_point(kind, 0) / name, mount_point(kind, 1) / name, Path(SERVER, name)]
    assert not any(map(os.path.exists, paths))
    let_the_clock_tick()
    return paths


def let_the_clock_tick():
    """A client notices that a folder has changed by its time, which the server keeps to 10 ms."""
    time.sleep(0.03)


def race(caches, keys, seconds=0.2):
    """Both hosts want each key at the same moment. Returns how many builds that took, and what each host got."""
    builds, start = FORK.Value("i", 0), FORK.Barrier(2)

    def build():
        with builds.get_lock():
            builds.value += 1
        time.sleep(seconds)
        return tagged_pack(os.urandom(4).hex())

    def host(number):
        with caches(number) as cache:
            return [tag_of((start.wait(PATIENCE), cache.get_or_build(key, build))[1]) for key in keys]

    answers = together(2, host)
    return builds.value, answers


def test_each_key_is_built_once_and_both_hosts_get_those_bytes(kind, folders):
    builds, (first, second) = race(lambda number: KernelCache(folders[number], strict=True), KEYS[:10])
    assert first == second == [tag_of(KernelCache(folders[2]).search(key)) for key in KEYS[:10]]
    assert builds == 10 or kind == "nolock"
    assert KernelCache(folders[2]).stats()["repairs"] == 0


def test_file_remote_builds_once_even_without_locks(folders, tmp_path):
    def cache(number):
        return KernelCache(tmp_path / str(number), remote=f"file://{folders[number]}", strict=True)

    builds, (first, second) = race(cache, KEYS[:10])
    assert (builds, first) == (10, second)
    assert sorted(os.listdir(folders[2])) == sorted(key.name + ".kpack" for key in KEYS[:10])


@pytest.mark.parametrize("name", ["plain", "chip/plain"])
def test_what_a_host_has_missed_is_seen_once_it_is_there_and_not_overwritten(folders, name):
    one, other = (KernelCache(folder, strict=True) for folder in folders[:2])
    reader, meta = KernelCache(folders[1], readonly=True, no_compile=True), KernelMeta(folders[1])
    one.insert("seed", tagged_pack(0))
    for number, look in enumerate([other.search, meta.get, lambda name: reader.get_or_build(name, never_build), None]):
        let_the_clock_tick()
        entry = f"{name}{number}"
        assert other.search(entry) is None
        let_the_clock_tick()
        one.insert(entry, tagged_pack(1))
        assert look is None or tag_of(look(entry)) == "1"
    with pytest.raises(ArgumentError, match="already holds a kernel"):
        other.insert(entry, tagged_pack(2))
    assert tag_of(KernelCache(folders[2]).search(entry)) == "1"


def test_entry_that_came_in_the_tick_of_a_look_is_not_replaced(folders):
    server, client = KernelCache(folders[2]), KernelCache(folders[1], strict=True)
    server.insert("seed", tagged_pack(0))
    for key in KEYS[:5]:
        json = Path(server.insert(key, tagged_pack("first")).path)
        json.rename(aside := folders[2] / ".kcache/aside")  # as if it were half published
        assert not is_there(str(folders[1] / json.name))
        aside.rename(json)
        assert tag_of(client.insert(key, tagged_pack("second"))) == "first"


def test_hosts_that_create_one_cache_at_the_same_moment_both_use_it(folders):
    folders[2].mkdir()
    start = FORK.Barrier(2)

    def host(number):
        failures = []
        for attempt in range(60):
            directory = Directory(f"{folders[number]}/{attempt}")
            start.wait(PATIENCE)
            try:
                directory.make_folder(directory.lock_folder)
            except OSError as error:
                failures.append(str(error))
        return failures

    assert together(2, host) == [[], []]
    assert sorted(os.listdir(folders[2]), key=int) == [str(attempt) for attempt in range(60)]


def test_damage_is_repaired_by_one_host_for_both(folders):
    one, other = map(KernelCache, folders[:2])
    one.insert(KEYS[0], tagged_pack("old"))
    assert other.search(KEYS[0])
    let_the_clock_tick()
    (folders[2] / f"{KEYS[0].name}.o").write_bytes(b"torn")
    assert other.search(KEYS[0]) is None
    assert tag_of(one.get_or_build(KEYS[0], lambda: tagged_pack("new"))) == "new"
    assert tag_of(other.get_or_build(KEYS[0], never_build)) == "new"
    one.close(), other.close()
    assert KernelCache(folders[2]).stats()["repairs"] == 1


def test_replaced_entry_is_not_taken_for_damage(folders):
    one, other = (KernelCache(folder, strict=True) for folder in folders[:2])
    for number in range(3):
        one.insert("plain", tagged_pack(number), replace=True)
        assert tag_of(other.search("plain")) == str(number)
        let_the_clock_tick()


def test_eviction_spares_what_the_other_host_has_used(folders):
    one, other = (KernelCache(folder, max_entries=10, strict=True) for folder in folders[:2])
    for number, key in enumerate(KEYS[:10]):
        os.utime(one.insert(key, tagged_pack(number)).path, (1000 + number,) * 2)
    one.stats()  # so this client knows each entry's old time
    let_the_clock_tick()
    assert other.search(KEYS[0])
    one.insert(KEYS[10], tagged_pack(10))
    assert [number for number in range(11) if other.search(KEYS[number])] == [0, *range(4, 11)]


def test_two_writers_keep_to_the_limit_and_leave_nothing_damaged(kind, folders):
    def write(number):
        with KernelCache(folders[number], max_entries=20, strict=True) as cache:
            for index in range(60):
                assert tag_of(cache.insert(KernelKey("k", {"n": [number, index]}), tagged_pack(index))) == str(index)

    together(2, write)
    verdicts = KernelMeta(folders[2]).scan()
    assert {verdict.status for verdict in verdicts} == {"ok"}
    # Without locks, one host can overwrite the other's update of the count.
    assert 10 <= len(verdicts) <= (30 if kind == "nolock" else 22)


def test_sweep_goes_by_what_the_server_has(folders):
    """A writer died just after publishing, and left a second name of its JSON among the drafts."""
    one, other = map(KernelCache, folders[:2])
    one.insert("seed", tagged_pack(0))
    assert other.search(KEYS[0]) is None
    let_the_clock_tick()
    os.link(one.insert(KEYS[0], tagged_pack(1)).path, folders[0] / f".kcache/tmp/{KEYS[0].name}.0123.json")
    other.prune()
    assert tag_of(KernelCache(folders[2], strict=True).search(KEYS[0])) == "1"


def test_bundle_that_is_replaced_under_a_job_is_opened_again(folders, tmp_path):
    source = KernelCache(tmp_path / "source")
    source.insert(KEYS[0], tagged_pack(0))
    source.export(folders[0] / "k.zip")
    job = KernelCache(tmp_path / "job", layers=[folders[1] / "k.zip"], strict=True)
    assert tag_of(job.search(KEYS[0])) == "0"
    for number in (1, 2):
        source.insert(KEYS[number], tagged_pack(number))
        source.export(folders[0] / "k.zip")
        if number == 2:  # the client forgets its pages, so it must read from a file that the server has lost
            Path("/proc/sys/vm/drop_caches").write_text("1")
        assert [tag_of(job.search(key)) for key in KEYS[: number + 1]] == list(map(str, range(number + 1)))


def test_triton_on_two_hosts(kind, folders):
    def start(folder):
        variables = os.environ | {"KCACHE_DIR": str(folder), "KCACHE_RUNTIMES": "triton", "KCACHE_STRICT": "1"}
        command = [sys.executable, FIXTURES / "triton/kernels.py", "add"]
        return subprocess.Popen(command, env=variables, stdout=subprocess.PIPE)

    jobs = list(map(start, folders[:2]))
    first, second = (job.communicate()[0] for job in jobs)
    assert [job.returncode for job in jobs] == [0, 0] and first == second
    stats = KernelCache(folders[2]).stats()
    assert (stats["entries"], stats["repairs"]) == (2, 0), "the kernel, and Triton's hash of itself"
    assert stats["builds"] == 1 or kind == "nolock"
