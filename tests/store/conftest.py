"""Remotes: Redis alone and as a cluster, MinIO, Azurite, a double of Google's, a folder, and a static host over TLS."""

import os

import pytest

from support.servers import (
    AZURE_ACCOUNT,
    AZURE_KEY,
    KEY_ID,
    SECRET,
    azurite_server,
    free_port,
    gcs_double,
    make_certificate,
    minio_server,
    redis_cluster,
    redis_server,
    web_server,
)
from support.sites import PASSWORD, WRITABLE, Site, numbers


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


@pytest.fixture(scope="session")
def cluster_ports(need, tmp_path_factory):
    with redis_cluster(need("redis-server"), tmp_path_factory.mktemp("cluster"), PASSWORD) as ports:
        yield ports


@pytest.fixture(scope="session")
def az_endpoint(need, tmp_path_factory):
    with azurite_server(need("azurite-blob"), tmp_path_factory.mktemp("azurite")) as endpoint:
        yield endpoint


@pytest.fixture(scope="session")
def gs_endpoint():
    with gcs_double() as endpoint:
        yield endpoint


@pytest.fixture
def no_keys(monkeypatch, tmp_path):
    """No client finds the user's credentials. One that looks for the machine's, or for a cloud, finds a closed port."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "AZURE_", "GOOGLE_", "IDENTITY_", "DOCKER_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    nowhere = f"127.0.0.1:{free_port()}"
    monkeypatch.setenv("no_proxy", "127.0.0.1,localhost")
    for name in (
        "http_proxy",
        "https_proxy",
        "AWS_METADATA_ENDPOINT",
        "AWS_EC2_METADATA_SERVICE_ENDPOINT",
        "AZURE_MSI_ENDPOINT",
    ):
        monkeypatch.setenv(name, f"http://{nowhere}")
    for name in ("GCE_METADATA_HOST", "GCE_METADATA_IP"):
        monkeypatch.setenv(name, nowhere)


@pytest.fixture
def dummy_keys(monkeypatch, no_keys):
    monkeypatch.setenv("GOOGLE_BEARER_TOKEN", SECRET)
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_NAME", AZURE_ACCOUNT)
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_KEY", AZURE_KEY)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY_ID)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)


@pytest.fixture(params=[*WRITABLE, "https"])
def site(request, tmp_path, monkeypatch, dummy_keys):
    prefix = f"test{next(numbers)}"
    if request.param == "file":
        yield Site(tmp_path, f"file://{tmp_path}/shared%20folder?lease=1s")
        return
    if request.param in ("s3", "gs", "az"):
        endpoint = request.getfixturevalue(f"{request.param}_endpoint")
        yield Site(tmp_path, f"{request.param}://kernels/{prefix}?lease=1s&endpoint={endpoint}")
        return
    if request.param == "cluster":
        port = request.getfixturevalue("cluster_ports")[0]
        yield Site(tmp_path, f"redis://:{PASSWORD}@127.0.0.1:{port}?lease=1s&prefix={prefix}")
        return
    url = f"redis://:{PASSWORD}@127.0.0.1:{request.getfixturevalue('redis_port')}/1?lease=1s&prefix={prefix}"
    if request.param == "redis":
        yield Site(tmp_path, url)
        return
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate := request.getfixturevalue("certificate")))
    with web_server(tmp_path / "www", certificate) as server:
        yield Site(tmp_path, url, server.url)
