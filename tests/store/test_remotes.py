"""One suite for every remote: each that conftest.py starts."""

import json
import os
import shutil
import signal
import time
import traceback
from functools import partial

import pytest

from kernel_cache import ArgumentError, KernelCache, KernelKey, MissError, RemoteError
from kernel_cache.store.outages import PAUSE_SECONDS

from support.clocks import JumpingClock
from support.processes import FORK, PATIENCE, Child, tagged_pack, together
from support.samples import FIXTURES, make_pack, never_build
from support.servers import AZURE_ACCOUNT, AZURE_KEY, KEY_ID, SECRET, Quiet, free_port, redis_server, web_server
from support.sites import PASSWORD, Site, writable

KEY, OTHER = KernelKey("matmul", {"n": 1}), KernelKey("matmul", {"n": 2})
pytestmark = pytest.mark.usefixtures("dummy_keys")


def test_hit_is_verified_and_kept(site):
    site.seed(KEY, tagged_pack(1))
    for look in (lambda cache: cache.search(KEY), lambda cache: cache.get_or_build(KEY, never_build)):
        with site.host(no_compile=True, strict=True) as cache:
            assert look(cache) == tagged_pack(1) and cache.search(OTHER) is None
            assert cache.search(KEY).metadata["kcache"]["origin"] == "imported"
            assert cache.stats()["hits"] == {"memory": 0, "directory": 1, "layer": 0, "remote": 1}
            assert cache.explain(OTHER).reasons == ["n: 1 -> 2"]
            with pytest.raises(MissError):
                cache.get_or_build(OTHER, never_build)
    with site.host(readonly=True) as cache:
        assert cache.search(KEY) == tagged_pack(1) and not os.path.exists(cache.path)


@pytest.mark.parametrize(
    "change",
    [
        lambda site, own: site.rewrite(KEY.name, b"1" * 20, b"2" * 20),
        lambda site, own: site.rewrite(KEY.name, b'"fields"', b'"fieldz"'),
        lambda site, own: site.rewrite(KEY.name, OTHER.name.encode() + b".", KEY.name.encode() + b".", OTHER.name),
        lambda site, own: site.put(KEY.name + ".kpack", site.remote.get(OTHER.name + ".kpack")),
        lambda site, own: site.put(KEY.name + ".kpack", own[:-9]),
        lambda site, own: site.put(KEY.name + ".kpack", b"<html>Please log in</html>"),
        lambda site, own: site.put(KEY.name + ".kpack", b""),
    ],
)
def test_wrong_or_damaged_object_costs_one_warning_and_is_replaced(site, warnings, change):
    site.seed(KEY, tagged_pack(1))
    site.seed(OTHER, tagged_pack(3))
    change(site, site.remote.get(KEY.name + ".kpack"))
    assert site.host().get_or_build(KEY, lambda: tagged_pack(4)) == tagged_pack(4)
    assert len(warnings()) == 1
    assert site.host().search(KEY) == (tagged_pack(4) if site.url == site.write_url else None)


def test_build_from_another_checkout_on_another_host(site, kcache, tmp_path, monkeypatch, need):
    need("c++")
    monkeypatch.setenv("KCACHE_REMOTE", site.write_url)
    assert "1 built" in kcache("build", FIXTURES / "cpu/matmul.toml").stdout
    site.mirror()
    shutil.copytree(FIXTURES / "cpu", tmp_path / "checkout")
    monkeypatch.setenv("KCACHE_REMOTE", site.url)
    build = partial(kcache, "--dir", "second", "build", "checkout/matmul.toml")
    assert "0 missing" in build("--check").stdout and not os.path.exists("second/matmul")
    assert "0 built, 1 cached" in build().stdout
    monkeypatch.setenv("KCACHE_REMOTE", "none")
    assert "0 built, 1 cached" in build().stdout
    monkeypatch.setenv("KCACHE_REMOTE", site.url)
    with open("checkout/include/tile.h", "a") as header:
        header.write("// changed\n")
    assert "1 built" in build().stdout
    assert "0 built" in kcache("--dir", "third", "build", FIXTURES / "cpu/matmul.toml").stdout


@writable
def test_only_keyed_builds_of_a_writer_are_shared(site):
    for settings in ({"remote_readonly": True}, {"readonly": True}, {"disable": True}):
        site.host(**settings).get_or_build(KEY, make_pack)
    site.host().get_or_build("plain", make_pack)
    assert site.remote.list_objects() == {}
    site.host().insert(KEY, make_pack())
    assert list(site.remote.list_objects()) == [KEY.name + ".kpack"]


@writable
def test_push_and_pull(site, kcache, cache, root, monkeypatch):
    kcache("build", FIXTURES / "cpu")
    for number in range(100):
        cache.insert(f"chip/é {number}", tagged_pack(number))
    monkeypatch.setenv("KCACHE_REMOTE", site.url)

    def counts(*words, status=0):
        report = json.loads(kcache(*words, "--json", status=status).stdout)
        return report.get("pushed", report.get("pulled")), report["present"], report["failed"]

    assert [counts("push", "add"), counts("push")] == [(1, 0, 0), (101, 1, 0)]
    assert [counts("--dir", "b", "pull", "chip/é 1?"), counts("--dir", "b", "pull")] == [(10, 0, 0), (92, 10, 0)]
    assert KernelCache("b").search("chip/é 7") == tagged_pack(7)
    assert "0 built" in kcache("--dir", "b", "build", FIXTURES / "cpu", "--check").stdout.replace("missing", "built")
    cache.insert("chip/é 7", tagged_pack("new"), replace=True)
    assert "already holds another kernel; --replace" in kcache("push", status=1).stderr
    assert counts("push", "--replace", "chip/é 7") == (1, 0, 0)
    site.put("chip/é 8.kpack", b"junk")
    assert counts("--dir", "b", "pull", status=1) == (0, 100, 2)
    assert counts("push") == (1, 101, 0)
    assert counts("--dir", "b", "pull", "--replace", "chip") == (100, 0, 0)


@writable
def test_eight_hosts_cause_one_build_even_if_it_outlasts_the_lease(site):
    builds = FORK.Value("i", 0)

    def build():
        with builds.get_lock():
            builds.value += 1
        time.sleep(2.5)
        return tagged_pack(os.getpid())

    site.host().search(OTHER)  # a client that the children inherit
    packs = together(8, lambda _: site.host(strict=True, remote_timeout=60).get_or_build(KEY, build))
    assert builds.value == 1 and all(pack == packs[0] for pack in packs)
    assert list(site.remote.list_objects()) == [KEY.name + ".kpack"]


@writable
@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGSTOP])
def test_another_host_takes_over_from_a_dead_holder(site, ending):
    started = FORK.Event()
    holder = Child(lambda: site.host().get_or_build(KEY, lambda: (started.set(), time.sleep(PATIENCE))))
    try:
        assert started.wait(PATIENCE)
        os.kill(holder.process.pid, ending)
        assert site.host(strict=True, lock_timeout=PATIENCE).get_or_build(KEY, make_pack) == make_pack()
    finally:
        holder.kill()


@writable
def test_failed_build_gives_the_lease_back_and_a_rejected_entry_is_replaced(site):
    with pytest.raises(ZeroDivisionError):
        site.host().get_or_build(KEY, lambda: 1 / 0)
    assert site.remote.list_objects() == {}
    site.seed(KEY, tagged_pack("bad"))
    cache = site.host()
    cache.invalidate(KEY, cache.search(KEY))
    assert cache.get_or_build(KEY, lambda: tagged_pack("good")) == site.host().search(KEY) == tagged_pack("good")


def test_redis_expiry_is_put_off_by_a_hit_and_tls_is_checked(need, tmp_path, certificate):
    with redis_server(need("redis-server"), tmp_path, certificate=certificate) as (port, _):
        site = Site(tmp_path, f"rediss://127.0.0.1:{port}?expire=1h&ssl_ca_certs={certificate}")
        site.seed(KEY, make_pack())
        client, name = site.remote._client._server, f"kcache:{KEY.name}.kpack"
        assert 3500 < client.ttl(name) <= 3600
        client.expire(name, 100)
        assert site.host().search(KEY) and client.ttl(name) > 3500
        with pytest.raises(RemoteError, match="CERTIFICATE_VERIFY_FAILED"):
            site.host(remote=f"rediss://127.0.0.1:{port}", strict=True).search(KEY)


def test_static_host_may_serve_a_plain_directory(kcache, cache, root, tmp_path):
    cache.get_or_build(KEY, lambda: tagged_pack(1))
    cache.insert("a b/c#", make_pack())
    with web_server(tmp_path) as server:
        url = server.url.replace("//", "//me:secret@") + "/cache?token=abc"
        assert KernelCache("b", remote=url, strict=True).search(KEY) == tagged_pack(1)
        assert all(each.path.endswith("?token=abc") and each.headers["Authorization"] for each in server.requests)
        assert kcache("--dir", "b", "pull", "--remote", url, "a b/c#").stdout.startswith("1 pulled")
        assert "a static host, cannot be listed" in kcache("pull", "--remote", url, status=1).stderr
        assert "as it is a static host" in kcache("push", "--remote", url, status=2).stderr
    assert os.path.exists(f"b/{KEY.name}.info")


class Trickling(Quiet):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        for _ in range(200):
            self.wfile.write(b"x")
            time.sleep(0.05)


@pytest.fixture(
    params=[
        *("redis down", "s3 down", "http down", "redis stopped", "redis refusing", "s3 refusing", "redis full"),
        *("no bucket", "trickling", "not redis", "unknown certificate"),
        *("gs down", "gs refusing", "no gs bucket", "az down", "az refusing", "no container", "cluster refusing"),
    ]
)
def broken(request, need, tmp_path, dummy_keys, monkeypatch):
    """A URL with a secret in it, and what the warning must say."""
    kind, nowhere, fixture = request.param, f"127.0.0.1:{free_port()}", request.getfixturevalue
    if kind in ("redis stopped", "redis full"):
        with redis_server(need("redis-server"), tmp_path, "--requirepass", PASSWORD, "--maxmemory", "1") as (
            port,
            server,
        ):
            if kind == "redis stopped":
                server.send_signal(signal.SIGSTOP)
            yield (
                f"redis://:{PASSWORD}@127.0.0.1:{port}",
                "no answer within" if kind == "redis stopped" else "maxmemory",
            )
    elif kind in ("trickling", "not redis", "unknown certificate"):
        with web_server(tmp_path, fixture("certificate") if "cert" in kind else None, Trickling) as server:
            url = server.url.replace("//", f"//user:{PASSWORD}@").replace(
                "http", "redis" if "redis" in kind else "http"
            )
            yield url, {"trickling": "no answer within", "not redis": ""}.get(kind, "CERTIFICATE_VERIFY_FAILED")
    else:
        if kind == "gs refusing":
            monkeypatch.setenv("GOOGLE_BEARER_TOKEN", PASSWORD)
        yield {
            "gs down": lambda: (f"gs://kernels?endpoint=http://{nowhere}", "Connection refused"),
            "gs refusing": lambda: (f"gs://kernels?endpoint={fixture('gs_endpoint')}", "AuthenticationRequired"),
            "no gs bucket": lambda: (f"gs://absent?endpoint={fixture('gs_endpoint')}", "no such bucket"),
            "az down": lambda: (f"az://kernels?endpoint=http://{nowhere}", "Connection refused"),
            "az refusing": lambda: (
                f"az://{AZURE_ACCOUNT}:d3Jvbmcta2V5@kernels?endpoint={fixture('az_endpoint')}",
                "Authoriz",
            ),
            "no container": lambda: (f"az://absent?endpoint={fixture('az_endpoint')}", "no such bucket or container"),
            "cluster refusing": lambda: (f"redis://:{PASSWORD}x@127.0.0.1:{fixture('cluster_ports')[0]}", "password"),
            "redis down": lambda: (f"redis://:{PASSWORD}@{nowhere}", "Connection refused"),
            "s3 down": lambda: (f"s3://{KEY_ID}:{PASSWORD}@kernels?endpoint=http://{nowhere}", "Connection refused"),
            "http down": lambda: (f"http://{nowhere}/kernels?signature={PASSWORD}", "Connection refused"),
            "redis refusing": lambda: (f"redis://:{PASSWORD}x@127.0.0.1:{fixture('redis_port')}", "password"),
            "s3 refusing": lambda: (f"s3://{KEY_ID}:{PASSWORD}@kernels?endpoint={fixture('s3_endpoint')}", "Signature"),
            "no bucket": lambda: (f"s3://absent?endpoint={fixture('s3_endpoint')}", "no such bucket"),
        }[kind]()


def test_broken_remote_costs_one_call_and_one_warning_and_shows_no_secret(broken, kcache, root, warnings, monkeypatch):
    url, cause = broken
    monkeypatch.setenv("KCACHE_REMOTE", url)
    monkeypatch.setenv("KCACHE_REMOTE_TIMEOUT", "0.5" if cause in ("no answer within", "") else "30")
    with KernelCache() as cache:
        for number in range(5):
            assert cache.get_or_build(KernelKey("k", {"n": number}), make_pack) == make_pack()
        assert (cache.stats()["errors"], cache.stats()["stores"]) == (1, 5)
    (warning,) = warnings()
    assert cause in warning
    with pytest.raises(RemoteError) as raised:
        KernelCache(strict=True).get_or_build(KEY, make_pack)
    shown = [warning, *traceback.format_exception(raised.value), kcache("config", "--json").output]
    shown += [kcache("doctor", status=int(cause != "maxmemory")).output]
    shown += [path.read_text(errors="replace") for path in root.rglob("*") if path.is_file()]
    assert not [
        text for text in shown for secret in (PASSWORD, SECRET, KEY_ID, AZURE_KEY, "d3Jvbmcta2V5") if secret in text
    ]


@pytest.mark.parametrize("site", ["redis"], indirect=True)
def test_remote_is_tried_again_after_the_pause(site):
    site.seed(KEY, make_pack())
    cache = site.host(clock=(clock := JumpingClock()))
    cache.tiers.remote.stores[0]._pause(RemoteError("down"), reads_too=True)
    assert cache.search(KEY) is None
    clock.sleep(PAUSE_SECONDS)
    assert cache.search(KEY) == make_pack()


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("redis://:hunter/2@host", "percent-encode"),
        ("redis://:12/hunter@host", "percent-encode"),
        ("https://host/?signature=hunter\x01", "has a space or a control character"),
        ("hunter@host:6379", "must start with redis://"),
        ("redis://host/hunter", "is a database's number"),
        ("redis://:hunter@host?password_file=/secret", "both a password and a password_file"),
        ("redis://host?password_file=hunter", "needs an absolute path"),
        ("gs://me:hunter@bucket", "takes no password"),
        ("oci://me:hunter@host/kernels", "names an image, which is no remote"),
        ("redis://:hunter@host?expiry=1h", "unknown option; did you mean 'expire'"),
    ],
)
def test_wrong_url_is_explained_and_not_quoted(url, message):
    with pytest.raises(ArgumentError, match=message) as raised:
        KernelCache(remote=url)
    assert "hunter" not in str(raised.value)


def test_directory_cannot_choose_a_remote_or_keys(kcache, root):
    assert "a directory cannot set it" in kcache("config", "remote=redis://127.0.0.1:1", status=2).stderr
    root.mkdir()
    (root / "kcache.toml").write_text('remote = "redis://127.0.0.1:1"\ntrusted_keys = "x"\nsigning_key = "y"')
    assert "cannot set: remote, trusted_keys, signing_key" in kcache("doctor").stdout
    assert "there is no remote" in kcache("pull", status=2).stderr
