"""Static hosts, S3 and Redis, as they answer when they are not set up just as we would like."""

import gzip
import json
import os
import threading
import time
from pathlib import Path

import pytest
import redis

from kernel_cache import KernelCache, KernelKey

from support.processes import eventually, tagged_pack
from support.samples import make_pack
from support.servers import KEY_ID, SECRET, answering, free_port, redis_server, web_server

KEYS = [KernelKey("k", {"n": number}) for number in range(150)]
pytestmark = pytest.mark.usefixtures("dummy_keys")


def file_of(request, missing=404):
    path = Path(request.directory, request.path.removeprefix("/moved").lstrip("/"))
    return (200, {}, path.read_bytes()) if path.is_file() else (missing, {}, b"")


def compressed(request):
    status, _, body = file_of(request)
    return status, {"Content-Encoding": "gzip"}, gzip.compress(body)


def moved_behind_a_password(request):
    if "Authorization" not in request.headers:
        return 401, {}, b""
    return file_of(request) if request.path.startswith("/moved") else (302, {"Location": "/moved" + request.path}, b"")


@pytest.mark.parametrize("answer", [lambda request: file_of(request, 403), compressed, moved_behind_a_password])
def test_static_host(answer, cache, root, tmp_path, warnings):
    cache.insert(KEYS[0], tagged_pack(0))
    with web_server(root, handler=answering(answer)) as server:
        node = KernelCache(
            tmp_path / "node", remote=server.url.replace("//", "//me:secret@") + "?readonly=1", strict=True
        )
        assert [node.search(KEYS[0]), node.search(KEYS[1]), warnings()] == [tagged_pack(0), None, []]


def test_password_is_not_told_to_another_server_and_a_refusal_of_it_is_mentioned(root, warnings):
    with web_server(root, handler=answering(lambda _: (403, {}, b""))) as other:
        redirect = answering(lambda request: (302, {"Location": other.url + request.path}, b""))
        with web_server(root, handler=redirect) as server:
            node = KernelCache(root, remote=server.url.replace("//", "//me:secret@"))
            assert [node.search(key) for key in KEYS[:2]] == [None, None]
    assert other.requests and not any("Authorization" in request.headers for request in other.requests)
    assert ["check the credentials" in warning for warning in warnings()] == [True]


def test_compressed_answer_is_not_inflated_past_the_limit(root, warnings):
    bomb = (200, {"Content-Encoding": "gzip"}, gzip.compress(bytes(50 << 20)))
    with web_server(root, handler=answering(lambda each: bomb if ".json" in each.path else (404, {}, b""))) as server:
        assert KernelCache(root, remote=server.url).search(KEYS[0]) is None
    assert "past the limit of 4 MiB" in warnings()[0]


def test_s3_url_outranks_the_environment(s3_endpoint, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("AWS_SESSION_TOKEN", "dummy-token-of-other-keys")
    url = f"s3://{KEY_ID}:{SECRET}@kernels/outranks?endpoint={s3_endpoint}"
    KernelCache(tmp_path / "a", remote=url, strict=True).get_or_build(KEYS[0], make_pack)
    assert KernelCache(tmp_path / "b", remote=url, strict=True).search(KEYS[0]) == make_pack()


def test_s3_denies_a_missing_key_to_whoever_may_not_list(root, warnings):
    denied = answering(lambda _: (403, {}, b"<Error><Code>AccessDenied</Code></Error>"))
    with web_server(root, handler=denied) as server:
        node = KernelCache(root, remote=f"s3://b?endpoint={server.url}", strict=True)
        assert [node.search(key) for key in KEYS[:2]] == [None, None] and len(server.requests) == 2
    assert ["s3:ListBucket" in warning for warning in warnings()] == [True]


def test_foreign_key_does_not_fail_a_listing(root, kcache):
    """MinIO cannot hold such a key, so a double gives S3's answer."""
    keys = ("p/a.kpack", "p/logs//x", "p/../up", "p/z.kpack")
    rows = "".join(
        f"<Contents><Key>{key}</Key><Size>5</Size><LastModified>2020-01-01T00:00:00.000Z</LastModified></Contents>"
        for key in keys
    )
    page = f'<ListBucketResult xmlns="http://s3.amazonaws.com/doc/2006-03-01/">{rows}</ListBucketResult>'.encode()
    only_listing = answering(lambda request: (200, {}, page) if "list-type" in request.path else (404, {}, b""))
    with web_server(root, handler=only_listing) as server:
        planned = kcache("pull", "--dry-run", "--json", "--remote", f"s3://b/p?endpoint={server.url}").stdout
    assert json.loads(planned)["names"] == ["a", "z"]


@pytest.mark.parametrize("site", ["s3"], indirect=True)
def test_our_own_listing_of_a_bucket_agrees_with_obstores(site):
    for number in range(1003):  # more than a page
        site.remote.put(f"é +~/{number}", b"x", replace=True)
    assert site.remote.list_despite_foreign_key("") == site.remote.list_objects()


@pytest.fixture
def server(need, tmp_path):
    with redis_server(need("redis-server"), tmp_path, "--proto-max-bulk-len", "1mb") as (port, _):
        yield f"redis://127.0.0.1:{port}", redis.Redis("127.0.0.1", port, protocol=2)


def test_server_that_takes_no_more_than_a_mebibyte_holds_larger_entries(server, kcache, cache, tmp_path):
    url, _ = server
    many = {f"part{number}": os.urandom(60_000) for number in range(40)}
    packs = [make_pack(os.urandom(3 << 20)), make_pack(files=many)]
    for node in (cache, KernelCache(tmp_path / "job", remote=url + "?prefix=job", strict=True)):
        for key, pack in zip(KEYS, packs, strict=False):
            node.insert(key, pack)
    assert kcache("push", "--remote", url).stdout.startswith("2 pushed")
    for prefix in ("kcache", "job"):
        assert (
            list(map(KernelCache(tmp_path / f"{prefix}2", remote=f"{url}?prefix={prefix}").search, KEYS[:2])) == packs
        )


def test_push_renews_the_expiry(server, kcache, cache):
    url, client = server
    cache.insert(KEYS[0], make_pack())
    for expiry in ("1h", "30d"):
        kcache("push", "--remote", f"{url}?expire={expiry}")
    assert client.ttl(*client.keys()) > 3600


def test_many_threads_at_once(server, tmp_path):
    url, client = server
    for key in KEYS:
        KernelCache(tmp_path / "a", remote=url).insert(key, make_pack())
    node, hits = KernelCache(tmp_path / "b", remote=url, remote_timeout=100), []
    client.client_pause(1000)
    threads = [threading.Thread(target=lambda key=key: hits.append(node.search(key))) for key in KEYS]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert hits == [make_pack()] * len(KEYS)


def test_lease_is_renewed_with_no_transactions_and_a_failure_to_is_said(server, root, kcache, warnings):
    url, client = server
    client.execute_command("ACL", "SETUSER", "default", "-@transaction", "-@scripting")
    with KernelCache(root, remote=url + "?lease=1s").reserve(KEYS[0]) as reservation:
        time.sleep(1.5)
        assert len(client.keys("*.lease")) == 1 and not warnings()
        client.execute_command("ACL", "SETUSER", "default", "-pexpire")
        eventually(warnings)
        reservation.store(make_pack())
    assert "the lease is not renewed" in warnings()[0]
    assert "1 already there" in kcache("push", "--remote", url).stdout
