"""Real remotes: a redis-server, a MinIO, a folder, and a static host over TLS."""

import os

import pytest

from support.servers import KEY_ID, SECRET, make_certificate, minio_server, redis_server, web_server
from support.sites import PASSWORD, Site, numbers


@pytest.fixture(scope="session")
def certificate(need, tmp_path_factory):
    return make_certificate(need("openssl"), tmp_path_factory.mktemp("tls"))


@pytest.fixture(scope="session")
def redis_port(need, tmp_path_factory):
    with redis_server(need("redis-server"), tmp_path_factory.mktemp("redis"), "--requirepass", PASSWORD) as (port, _):
        yield port


@pytest.fixture(scope="session")
def s3_endpoint(need, tmp_path_factory):
    with minio_server(need("minio"), tmp_path_factory.mktemp("minio")) as endpoint:
        yield endpoint


@pytest.fixture
def dummy_keys(monkeypatch):
    for name in list(os.environ):
        if name.startswith("AWS_") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY_ID)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)


@pytest.fixture(params=["redis", "s3", "file", "https"])
def site(request, tmp_path, monkeypatch, dummy_keys):
    prefix = f"test{next(numbers)}"
    if request.param == "file":
        yield Site(tmp_path, f"file://{tmp_path}/shared%20folder?lease=1s")
        return
    if request.param == "s3":
        yield Site(tmp_path, f"s3://kernels/{prefix}?lease=1s&endpoint={request.getfixturevalue('s3_endpoint')}")
        return
    url = f"redis://:{PASSWORD}@127.0.0.1:{request.getfixturevalue('redis_port')}/1?lease=1s&prefix={prefix}"
    if request.param == "redis":
        yield Site(tmp_path, url)
        return
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate := request.getfixturevalue("certificate")))
    with web_server(tmp_path / "www", certificate) as server:
        yield Site(tmp_path, url, server.url)
