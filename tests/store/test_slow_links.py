"""A slow link is not a dead one, a dead one is soon given up, and a busy service is asked again."""

import glob
import os
import random
import struct
import subprocess
import sys
import threading

import pytest

from kernel_cache import KernelCache, KernelKey
from kernel_cache.store.formats.kpack import encode_object
from kernel_cache.store.formats.portable import portable_files

from support.processes import PATIENCE, eventually, tagged_pack, together
from support.samples import make_pack, never_build
from support.servers import answering, redis_server, relay, web_server
from support.sites import on_a_server

LARGE, SMALL, OTHER = (KernelKey(label, {}) for label in ("large", "small", "other"))
SIZE = 9_000_000
# The large entry takes half as long again as the timeout. Random bytes do not compress.
LINK, TIMEOUT = {"bytes_per_second": 3e6}, 2
pytestmark = pytest.mark.usefixtures("dummy_keys")
on_redis = pytest.mark.parametrize("site", ["redis"], indirect=True)
on_redis_and_s3 = pytest.mark.parametrize("site", ["redis", "s3"], indirect=True)


def large_pack(seed=0, size=SIZE):
    return make_pack(random.Random(seed).randbytes(size))


def as_first_version(cache, key, pack):
    """Return the object as 0.2.0 stored it."""
    files = portable_files(key.name, cache.insert(key, pack), None)
    parts = [part for path, data in files for part in (path.encode(), data)]
    return b"kcache pack 1\n" + b"".join(struct.pack("<Q", len(part)) + part for part in parts)


@on_a_server
def test_entry_that_takes_longer_than_the_timeout_goes_up_and_comes_down(site):
    with site.behind(**LINK) as network:
        for build in (large_pack, never_build):
            node = site.host(remote=network.url, remote_timeout=TIMEOUT, strict=True)
            assert node.get_or_build(LARGE, build) == large_pack()
    assert SIZE < network.uploaded < 1.1 * SIZE and SIZE < network.downloaded < 1.1 * SIZE


@on_redis_and_s3
def test_so_does_one_that_is_a_single_object_and_push_does_not_store_it_again(site, cache, kcache):
    site.put(LARGE.name + ".kpack", as_first_version(cache, LARGE, large_pack()))
    with site.behind(**LINK) as network:
        assert site.host(remote=network.url, remote_timeout=TIMEOUT, strict=True).search(LARGE) == large_pack()
    assert "1 already there" in kcache("push", "--remote", site.url).stdout and not site.pieces()
    assert "8.6 MiB" in kcache("ls", "--remote", site.url).stdout


def test_so_does_one_from_a_static_host(cache, root, tmp_path):
    cache.insert(LARGE, large_pack())
    with web_server(root) as server, relay(server.server_port, **LINK) as network:
        url = f"http://127.0.0.1:{network.port}"
        assert (
            KernelCache(tmp_path / "node", remote=url, remote_timeout=TIMEOUT, strict=True).search(LARGE)
            == large_pack()
        )


@on_redis_and_s3
def test_processes_that_share_the_link_each_take_longer_than_the_timeout_over_one_piece(site):
    def run(rank):
        key, pack = KernelKey("k", {"n": rank}), large_pack(rank, 1_000_000)
        site.host(remote=network.url, remote_timeout=TIMEOUT, strict=True).insert(key, pack)
        return site.host(remote=network.url, remote_timeout=TIMEOUT, strict=True).search(key) == pack

    with site.behind(bytes_per_second=2e6) as network:
        assert together(6, run) == [True] * 6


def test_piece_that_never_ends_is_given_up_though_the_remote_answers(cache, tmp_path, warnings):
    stored, ended = (
        encode_object(portable_files(LARGE.name, cache.insert(LARGE, large_pack()), None)),
        threading.Event(),
    )

    def answer(request):
        if request.path.endswith(".piece"):
            ended.wait(PATIENCE)
        return (200, {}, stored.data) if request.path.endswith(".kpack") else (404, {}, b"")

    with web_server(tmp_path, handler=answering(answer)) as server:
        assert KernelCache(tmp_path / "node", remote=server.url, remote_timeout=0.5).search(LARGE) is None
        ended.set()
    assert ["no answer within" in warning for warning in warnings()] == [True]


@on_redis_and_s3
def test_naming_the_job_costs_no_build_and_fetches_nothing_twice(site):
    keys = [KernelKey("k", {"n": number}) for number in range(6)]
    with site.host(job="serve") as first:
        for number, key in enumerate(keys):
            first.get_or_build(key, lambda number=number: large_pack(number, 1_500_000))
    with site.behind(**LINK) as network:
        with site.host(remote=network.url, remote_timeout=TIMEOUT, strict=True, job="serve") as node:
            eventually(lambda: network.downloaded > 100_000)
            assert all(node.get_or_build(key, never_build) for key in reversed(keys))
        assert network.downloaded < 1.05 * SIZE


JOB = """
import sys, kernel_cache
print(len(kernel_cache.KernelCache(no_compile=True).get_or_build(kernel_cache.KernelKey(sys.argv[1], {}), None).binary))
"""


@on_redis
@pytest.mark.parametrize("wanted", [LARGE, OTHER], ids=["what is coming", "something else"])
def test_another_process_waits_for_what_is_coming_and_goes_before_the_rest(site, wanted):
    site.seed(LARGE, large_pack(size=3 * SIZE), job="serve")
    site.seed(OTHER, large_pack(1))
    with site.behind(bytes_per_second=6e6) as network:
        settings = {"remote": network.url, "job": "serve", "remote_timeout": "2s"}
        with site.host(**settings) as fetching:
            eventually(lambda: network.downloaded > 100_000)
            variables = {f"KCACHE_{name.upper()}": value for name, value in (settings | {"dir": fetching.path}).items()}
            job = subprocess.run(
                [sys.executable, "-c", JOB, wanted.label], env=os.environ | variables, capture_output=True
            )
            assert (int(job.stdout), job.stderr) == (SIZE * (3 if wanted is LARGE else 1), b"")
            assert wanted is LARGE or not glob.glob(f"{fetching.path}/large*.json")
            eventually(lambda: glob.glob(f"{fetching.path}/large*.json"))
        assert network.downloaded < 1.05 * SIZE * (3 if wanted is LARGE else 4)


@on_redis_and_s3
@pytest.mark.parametrize("fault", ["silent", "cut"])
def test_transfer_that_stops_costs_one_warning_and_goes_on_later(site, cache, kcache, warnings, fault):
    def through_a_failing_link(build):
        with site.behind() as network:
            network.stays_cut = True
            setattr(network, f"{fault}_at", SIZE * 0.6)
            node = site.host(remote=network.url.replace("lease=1s", "lease=9m"), remote_timeout=TIMEOUT)
            assert node.get_or_build(LARGE, build) == node.search(LARGE) == build()

    through_a_failing_link(large_pack)
    site.remote.delete([LARGE.name + ".lease"])  # which would have run out
    assert len(warnings()) == 1 and site.host(strict=True).search(LARGE) is None
    had = sum(site.pieces().values())
    cache.insert(LARGE, large_pack())
    with site.behind() as network:
        kcache("push", "--remote", network.url)
    assert had and network.uploaded < 1.05 * SIZE - had
    through_a_failing_link(lambda: tagged_pack("built here"))
    assert len(warnings()) == 2 and site.host(strict=True).search(LARGE) == large_pack()
    assert fault == "cut" or all("no answer within 2 s" in warning for warning in warnings())


@pytest.mark.parametrize(
    "scheme", ["http://{}", "s3://b?endpoint=http://{}", "gs://b?endpoint=http://{}", "az://b?endpoint=http://{}"]
)
@pytest.mark.parametrize("status", [429, 503])
def test_busy_service_is_asked_again_and_at_last_quoted(scheme, status, cache, tmp_path, warnings):
    stored = as_first_version(cache, SMALL, make_pack())
    found = (200, {"ETag": '"1"', "Last-Modified": "Wed, 01 Jan 2020 00:00:00 GMT"}, stored)
    busy = (status, {}, b"<Error><Code>SlowDown</Code></Error>")
    answers = iter([busy] * 4 + [found])
    with web_server(tmp_path, handler=answering(lambda _: next(answers, busy))) as server:
        url = scheme.format(server.url.removeprefix("http://"))
        assert KernelCache(tmp_path / "a", remote=url, remote_timeout=60, strict=True).search(SMALL) == make_pack()
        if scheme.startswith("http"):
            assert KernelCache(tmp_path / "b", remote=url, remote_timeout=2).search(SMALL) is None
            assert f"HTTP status {status}" in warnings()[0]


def test_service_that_asks_for_more_patience_than_we_have_is_not_asked_again(tmp_path, warnings):
    with web_server(tmp_path, handler=answering(lambda _: (429, {"Retry-After": "3600"}, b""))) as server:
        assert KernelCache(tmp_path / "a", remote=server.url).search(SMALL) is None
    assert len(server.requests) == 1 and "HTTP status 429" in warnings()[0]


def test_s3s_conflict_is_not_taken_for_a_name_that_is_taken(tmp_path):
    conflicts = iter([(409, {}, b"<Error><Code>ConditionalRequestConflict</Code></Error>")])
    with web_server(tmp_path, handler=answering(lambda _: next(conflicts, (200, {"ETag": '"1"'}, b"")))) as server:
        cache = KernelCache(tmp_path / "a", remote=f"s3://b?endpoint={server.url}", strict=True)
        cache.insert(SMALL, make_pack())
    assert cache.stats()["uploads"] == 1 and [each.command for each in server.requests] == ["PUT", "PUT"]


def test_redis_that_is_busy_with_a_script_is_asked_again(need, tmp_path):
    import redis

    with redis_server(need("redis-server"), tmp_path, "--busy-reply-threshold", "10") as (port, _):
        node = KernelCache(tmp_path / "b", remote=f"redis://127.0.0.1:{port}", remote_timeout=60, strict=True)
        KernelCache(tmp_path / "a", remote=f"redis://127.0.0.1:{port}").insert(SMALL, make_pack())
        script = "local start = redis.call('TIME')[1]; while redis.call('TIME')[1] - start < 2 do end"
        client = redis.Redis("127.0.0.1", port, protocol=2)
        (running := threading.Thread(target=client.eval, args=[script, 0])).start()
        eventually(lambda: "BUSY" in subprocess.check_output(["redis-cli", "-p", str(port), "get", "k"], text=True))
        assert node.search(SMALL) == make_pack()
        running.join()


@pytest.mark.parametrize("site", ["cluster"], indirect=True)
def test_cluster_spreads_the_entries_and_any_of_its_servers_will_do(site, cluster_ports, cache, kcache):
    import redis

    keys = [KernelKey("k", {"n": number}) for number in range(30)]
    for key in keys:
        cache.insert(key, tagged_pack(key.name))
    kcache("push", "--remote", site.url)
    for port in cluster_ports:
        url = site.url.replace(f":{cluster_ports[0]}?", f":{port}?")
        own = redis.Redis("127.0.0.1", port, password=site.remote.url.password).keys(site.remote._prefix + "*")
        assert 0 < len(own) < 30 and "30 ok" in kcache("verify", "--remote", url).stdout
        assert all(map(site.host(remote=url, strict=True).search, keys))
