"""Credentials as operators have them. The services that hand out a workload's keys are doubles on loopback."""

import json
import sys
from urllib.parse import parse_qs, urlsplit

import pytest
import redis

from kernel_cache import KernelCache, KernelKey, RemoteError

from support.samples import make_pack, write_all
from support.servers import AZURE_ACCOUNT, AZURE_KEY, KEY_ID, SECRET, answering, redis_server, web_server
from support.sites import PASSWORD, numbers

KEY = KernelKey("k", {})
pytestmark = pytest.mark.usefixtures("no_keys")


@pytest.fixture
def check_shared(tmp_path, kcache, caplog):
    """One node stores a kernel, another fetches it, and no secret is in what they say or leave."""

    def check(url):
        nodes = tmp_path / f"nodes{next(numbers)}"
        KernelCache(nodes / "a", remote=url, strict=True).get_or_build(KEY, make_pack)
        assert KernelCache(nodes / "b", remote=url, strict=True).search(KEY) == make_pack()
        shown = [kcache("stats", "--remote", url).output, caplog.text]
        shown += [path.read_text(errors="replace") for path in nodes.rglob("*") if path.is_file()]
        assert not [text for text in shown for secret in (PASSWORD, SECRET, AZURE_KEY) if secret in text]

    return check


@pytest.fixture
def bucket(s3_endpoint):
    return f"s3://kernels/login{next(numbers)}?endpoint={s3_endpoint}"


@pytest.mark.parametrize(
    ("ending", "encoding"), [("", "ascii"), ("\n", "ascii"), ("\r\n", "utf-8-sig"), ("\r\n", "utf-16")]
)
def test_password_file_however_it_was_saved(redis_port, tmp_path, check_shared, ending, encoding):
    (tmp_path / "pass word").write_bytes((PASSWORD + ending).encode(encoding))
    check_shared(
        f"redis://default@127.0.0.1:{redis_port}?prefix=file{next(numbers)}&password_file={tmp_path}/pass%20word"
    )


def test_password_file_holds_a_buckets_key_too(bucket, az_endpoint, tmp_path, check_shared):
    write_all(tmp_path, {"s3": SECRET, "az": AZURE_KEY})
    check_shared(bucket.replace("s3://", f"s3://{KEY_ID}@") + f"&password_file={tmp_path}/s3")
    check_shared(f"az://kernels/login?account={AZURE_ACCOUNT}&endpoint={az_endpoint}&password_file={tmp_path}/az")


def test_static_host_is_sent_the_password_and_not_its_files_name(tmp_path):
    (tmp_path / "password").write_text("secret")
    with web_server(tmp_path) as server:
        KernelCache(
            tmp_path / "a", remote=server.url.replace("//", "//me@") + f"?password_file={tmp_path}/password"
        ).search(KEY)
    assert {(each.headers["Authorization"], urlsplit(each.path).query) for each in server.requests} == {
        ("Basic bWU6c2VjcmV0", "")
    }


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "cannot be read: No such file"),
        (b"", "has 0 lines"),
        (b"user\nhunter", "has 2 lines"),
        (b"hunter\xff", "Unicode text"),
    ],
)
def test_unusable_password_file_is_named_and_fails_no_job(tmp_path, warnings, redis_port, text, cause):
    if text is not None:
        (tmp_path / "password").write_bytes(text)
    cache = KernelCache(
        tmp_path / "a", remote=f"redis://127.0.0.1:{redis_port}?password_file={tmp_path}/password", job="j"
    )
    assert cache.get_or_build(KEY, make_pack) == make_pack()
    (warning,) = warnings()
    assert "its password_file" in warning and cause in warning and "hunter" not in warning


def test_password_that_is_replaced_while_a_job_runs_is_read_again(need, tmp_path):
    (tmp_path / "password").write_text("first")
    with redis_server(need("redis-server"), tmp_path, "--requirepass", "first") as (port, _):
        cache = KernelCache(
            tmp_path / "a", remote=f"redis://127.0.0.1:{port}?password_file={tmp_path}/password", strict=True
        )
        assert cache.search(KEY) is None
        (tmp_path / "password").write_text("")
        assert cache.search(KEY) is None
        client = redis.Redis("127.0.0.1", port, password="first", single_connection_client=True)
        client.config_set("requirepass", "second"), client.client_kill_filter(_type="normal", skipme=True)
        (tmp_path / "password").write_text("second")
        cache.insert(KEY, make_pack())
        assert len(client.keys()) == 1


def test_new_password_reaches_a_host_that_answers_a_wrong_one_as_it_does_a_miss(tmp_path):
    with web_server(tmp_path, handler=answering(lambda _: (403, {}, b""))) as server:
        cache = KernelCache(tmp_path / "a", remote=f"{server.url}?password_file={tmp_path}/password")
        for password in ("first", "second"):
            (tmp_path / "password").write_text(password)
            cache.search(KEY)
    assert len({each.headers["Authorization"] for each in server.requests}) == 2


@pytest.mark.parametrize("way", ["default", "variable", "option", "program"])
def test_aws_profile(s3_endpoint, tmp_path, monkeypatch, check_shared, way):
    name, url = "default" if way == "default" else "team", f"s3://kernels/profile{next(numbers)}"
    settings = (
        f"[{'default' if way == 'default' else 'profile team'}]\nendpoint_url = {s3_endpoint}\nregion = us-east-1\n"
    )
    keys = f"[{name}]\naws_access_key_id = {KEY_ID}\naws_secret_access_key = {SECRET}\n"
    if way == "program":
        (tmp_path / "keys").write_text(json.dumps({"Version": 1, "AccessKeyId": KEY_ID, "SecretAccessKey": SECRET}))
        settings, keys = f"{settings}credential_process = cat {tmp_path}/keys\n", ""
    write_all(tmp_path / "home/.aws", {"config": settings, "credentials": keys})
    if way == "option":
        url += "?profile=team"
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", "dummy-of-another-account")
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "dummy-of-another-account")
    elif way != "default":
        monkeypatch.setenv("AWS_PROFILE", name)
    check_shared(url)


def test_absent_profile_and_absent_extras_are_named(bucket, tmp_path, monkeypatch):
    def cause(url):
        with pytest.raises(RemoteError) as raised:
            KernelCache(tmp_path / "a", remote=url, strict=True).search(KEY)
        return str(raised.value)

    assert "(team) could not be found" in cause(bucket + "&profile=team")
    endpoint = bucket.partition("?")[2]
    assert "names no storage account" in cause(f"az://kernels?{endpoint}")
    monkeypatch.setitem(sys.modules, "obstore", None)
    for scheme, extra in {"s3": "s3", "gs": "gcs", "az": "azure"}.items():
        assert f"kernel-cache[{extra}]" in cause(f"{scheme}://kernels?{endpoint}")


def test_eks_pod_identity(bucket, tmp_path, monkeypatch, check_shared):
    keys = {"AccessKeyId": KEY_ID, "SecretAccessKey": SECRET, "Token": "", "Expiration": "2999-01-01T00:00:00Z"}
    (tmp_path / "token").write_text("dummy-pod-token")
    with web_server(tmp_path, handler=answering(lambda _: (200, {}, json.dumps(keys).encode()))) as agent:
        monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", agent.url)
        monkeypatch.setenv("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", str(tmp_path / "token"))
        check_shared(bucket)
    assert agent.requests[0].headers["Authorization"] == "dummy-pod-token"


@pytest.mark.parametrize("is_refused", [False, True])
def test_role_of_a_service_account(bucket, tmp_path, monkeypatch, check_shared, certificate, is_refused):
    keys = (
        f"<AccessKeyId>{KEY_ID}</AccessKeyId><SecretAccessKey>{SECRET}</SecretAccessKey><SessionToken></SessionToken>"
    )
    result = f"<Credentials>{keys}<Expiration>2999-01-01T00:00:00Z</Expiration></Credentials>"
    text = f"<Response><AssumeRoleWithWebIdentityResult>{result}</AssumeRoleWithWebIdentityResult></Response>".encode()
    (tmp_path / "token").write_text("dummy-web-token")
    with web_server(
        tmp_path, certificate, answering(lambda _: (400 if is_refused else 200, {}, b"" if is_refused else text))
    ) as sts:
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        monkeypatch.setenv("AWS_ENDPOINT_URL_STS", sts.url)
        monkeypatch.setenv("AWS_ROLE_ARN", "arn:aws:iam::000000000000:role/dummy")
        monkeypatch.setenv("AWS_WEB_IDENTITY_TOKEN_FILE", str(tmp_path / "token"))
        if is_refused:
            with pytest.raises(RemoteError, match="400") as raised:
                check_shared(bucket)
            assert "dummy-web-token" not in str(raised.value)
        else:
            check_shared(bucket)
    assert "dummy-web-token" in sts.requests[0].path


def test_gke_workload_identity(gs_endpoint, tmp_path, monkeypatch, check_shared):
    token = json.dumps({"access_token": SECRET, "expires_in": 3600}).encode()
    with web_server(tmp_path, handler=answering(lambda _: (200, {}, token))) as metadata:
        monkeypatch.setenv("GCE_METADATA_HOST", urlsplit(metadata.url).netloc)
        check_shared(f"gs://kernels/login?endpoint={gs_endpoint}")


def test_aks_workload_identity(tmp_path, monkeypatch):
    """Azurite takes a token only over TLS and from Microsoft's issuers, so here the storage is a double too."""
    token = json.dumps({"access_token": "dummy-access-token", "expires_in": 3600}).encode()
    (tmp_path / "token").write_text("dummy-federated-token")
    with web_server(
        tmp_path, handler=answering(lambda each: (200, {}, token) if each.body else (404, {}, b""))
    ) as server:
        variables = {"AUTHORITY_HOST": server.url, "FEDERATED_TOKEN_FILE": str(tmp_path / "token")}
        for name, value in (variables | {"CLIENT_ID": "dummy", "TENANT_ID": "dummy"}).items():
            monkeypatch.setenv(f"AZURE_{name}", value)
        assert (
            KernelCache(tmp_path / "a", remote=f"az://c?account=a&endpoint={server.url}", strict=True).search(KEY)
            is None
        )
    login, read = server.requests
    assert parse_qs(login.body)[b"client_assertion"] == [b"dummy-federated-token"]
    assert read.headers["Authorization"] == "Bearer dummy-access-token"
