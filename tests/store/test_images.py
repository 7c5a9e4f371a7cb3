"""Kernels as OCI images, in a real registry. skopeo is the independent client."""

import base64
import gzip
import io
import json
import os
import random
import subprocess
import sys
import tarfile
import time
from hashlib import sha256

import bcrypt
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, utils

from kernel_cache import ArgumentError, KernelCache, KernelKey, KernelMeta, RemoteError
from kernel_cache.store.remotes.oci import Repository
from kernel_cache.store.remotes.oci_reference import ImageReference

from support.samples import FIXTURES, make_pack, never_build, script, write_all
from support.servers import answering, free_port, registry_server, relay, web_server
from support.sites import PASSWORD, numbers

BINARY = random.Random(0).randbytes(1_000_000)
KEYS = [KernelKey("k", {"n": number}) for number in range(5)]
pytestmark = pytest.mark.usefixtures("no_keys")


@pytest.fixture(scope="module")
def registry(need, tmp_path_factory):
    with registry_server(need("docker-registry"), tmp_path_factory.mktemp("registry")) as host:
        yield host


@pytest.fixture
def image(registry):
    return f"oci://{registry}/team/kernels{next(numbers)}:v1"


@pytest.fixture
def filled(cache):
    for key in KEYS:
        cache.insert(key, make_pack(BINARY, files={"ir": key.name.encode()}))
    cache.insert(f"chip/é {'long' * 40}", make_pack())
    return cache


@pytest.fixture
def skopeo(need):
    def run(command, *arguments):
        plain = ["--tls-verify=false"] if command != "copy" else ["--src-tls-verify=false", "--dest-tls-verify=false"]
        words = [str(each).replace("oci://", "docker://") for each in arguments]
        return subprocess.check_output([need("skopeo"), "--insecure-policy", command, *plain, *words])

    return run


def ask(kcache, *words, status=0):
    return json.loads(kcache(*words, "--json", status=status).stdout)


def behind(image, network):
    return f"oci://127.0.0.1:{network.port}/{image.split('/', 3)[3]}"


def port_of(image):
    return int(image.split("/")[2].partition(":")[2])


def test_export_and_import_by_tag_and_by_digest(filled, image, kcache, skopeo):
    kcache("build", FIXTURES / "cpu")
    key = kcache("keygen").stdout.strip()
    digest = ask(kcache, "export", image, "--sign", "kcache.key")["digest"]
    assert json.loads(skopeo("inspect", image))["Digest"] == digest
    assert ask(kcache, "--dir", "tag", "import", image, "k") | {"bytes": 0} == {
        "imported": 5,
        "digest": digest,
        "problems": [],
        **dict.fromkeys(("present", "skipped", "bytes", "evicted", "failed"), 0),
    }
    kcache("export", image, "add")  # the tag moves, and the digest stays
    node = KernelCache("digest", trusted_keys=key, strict=True)
    assert node.import_bundle(image.replace(":v1", f"@{digest}")).copied == 8
    assert all(node.get_or_build(key, never_build).binary == BINARY for key in KEYS)
    assert "0 built, 2 cached" in kcache("--dir", "digest", "build", FIXTURES / "cpu").stdout
    refusal = KernelCache("unsigned", trusted_keys=key).import_bundle(image)
    assert refusal.copied == 0 and all(problem.startswith(image) for problem in refusal.problems.values())


def test_layer_unpacks_to_a_folder_for_kcache_layers(filled, image, skopeo, tmp_path):
    filled.export(image)
    skopeo("copy", image, f"dir:{tmp_path}/copy")
    (layer,) = json.loads((tmp_path / "copy/manifest.json").read_text())["layers"]
    blob = tmp_path / "copy" / layer["digest"].removeprefix("sha256:")
    plain = f"sha256:{sha256(gzip.decompress(blob.read_bytes())).hexdigest()}"
    assert json.loads(skopeo("inspect", "--config", image))["rootfs"]["diff_ids"] == [plain]
    (volume := tmp_path / "volume").mkdir()
    subprocess.run(["tar", "-xf", blob, "-C", volume], check=True)
    assert list(KernelMeta(volume)) == list(KernelMeta(filled.path)) and layer["size"] < 1.1 * len(BINARY)
    assert all(map(KernelCache(tmp_path / "pod", layers=[volume], strict=True).search, KEYS))


def test_same_entries_give_the_same_digest_and_a_second_push_sends_nothing(filled, image, tmp_path):
    digest = filled.export(image).digest
    other = KernelCache(tmp_path / "other")
    for name in reversed(list(KernelMeta(filled.path))):
        other.insert(name, filled.search(name))
    with relay(port_of(image)) as network:
        assert other.export(behind(image, network)).digest == digest
    assert network.uploaded < 4000


@pytest.mark.parametrize("options", [["--format", "v2s2"], ["--dest-compress-format", "zstd", "--dest-compress"]])
def test_image_that_another_tool_has_rewritten(filled, image, skopeo, tmp_path, options):
    filled.export(image)
    skopeo("copy", *options, image, f"dir:{tmp_path}/copy")
    skopeo("copy", "--preserve-digests", f"dir:{tmp_path}/copy", copy := image.replace("team", "copy"))
    imported = KernelCache(tmp_path / "node").import_bundle(copy)
    assert imported.copied == 6 and imported.digest != filled.export(image).digest


def layer_of(members):
    """A member is a file's bytes, a link's target as text, or None for a folder."""
    with tarfile.open(fileobj=(written := io.BytesIO()), mode="w") as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            if isinstance(content, str):
                member.type, member.linkname, content = tarfile.SYMTYPE, content, b""
            elif content is None:
                member.type, content = tarfile.DIRTYPE, b""
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return written.getvalue()


def serving(*layers):
    """A handler for a registry that has these layers under any tag, behind an index as buildx makes one."""
    blobs = {}

    def listed(data, **more):
        blobs[digest := f"sha256:{sha256(data).hexdigest()}"] = data
        return {"mediaType": "any", "digest": digest, "size": len(data), **more}

    manifest = json.dumps({"layers": list(map(listed, layers))}).encode()
    index = json.dumps({"manifests": [listed(manifest, platform={"architecture": "other"})]}).encode()
    return answering(lambda request: (200, {}, blobs.get(request.path.rpartition("/")[2], index))), blobs


def test_later_layers_replace_and_delete_and_no_link_leads_out(cache, root, kcache, tmp_path):
    for name in ("kept", "revoked", "old/gone", "linked", "outside"):
        cache.insert(name, make_pack(name.encode()))
    files = {str(path.relative_to(root)): path.read_bytes() for path in root.rglob("*.[jo]*") if path.is_file()}
    upper = {"old/new.txt": b"", "old/.wh..wh..opq": b"", ".wh.revoked.json": b"", "outside.o": str(root / "outside.o")}
    files["opt"], upper["opt"], upper["opt/file"] = b"a file that becomes a folder", None, b""
    upper |= {"linked.o": ".shared/binary", ".shared/binary": b"linked"}
    with web_server(tmp_path, handler=serving(layer_of(files), layer_of(upper))[0]) as server:
        report = ask(kcache, "--dir", "node", "import", server.url.replace("http", "oci") + "/k", status=1)
    assert list(KernelMeta("node")) == ["kept", "linked"] and report["failed"] == 1


@pytest.mark.parametrize(
    ("layer", "cause"),
    [
        (layer_of({"../../escaped": b"x"}), "points outside"),
        (b"some other artifact", "not a whole tar file"),
        (layer_of({"etc/hosts": b"x"}), "holds no kernels"),
        (None, "does not match its digest"),
    ],
    ids=range(4),
)
def test_image_of_something_else_is_refused(kcache, root, tmp_path, layer, cause):
    handler, blobs = serving(layer or b"right")
    blobs |= {digest: b"wrong" for digest, data in blobs.items() if data == b"right"}
    with web_server(tmp_path, handler=handler) as server:
        assert cause in kcache("import", server.url.replace("http", "oci") + "/k", status=1).stderr
    assert not root.exists()


def test_cut_transfers(filled, image, kcache):
    digest = ask(kcache, "export", image, "chip")["digest"]
    with relay(port_of(image)) as network:
        network.cut_at = 500_000
        assert "oci://127.0.0.1" in kcache("export", behind(image, network), status=1).stderr
    assert ask(kcache, "--dir", "a", "import", image)["digest"] == digest
    kcache("export", image)
    with relay(port_of(image)) as network:
        network.cut_at = 500_000
        assert ask(kcache, "--dir", "b", "import", behind(image, network))["imported"] == 6
        assert network.cut_at > 1e9 and network.downloaded < 1.3 * len(BINARY)
    with relay(port_of(image)) as network:
        network.cut_at, network.stays_cut = 500_000, True
        assert "closed connection" in kcache("--dir", "c", "import", behind(image, network), status=1).stderr
    assert not os.path.exists("c")


def save_login(tmp_path, host, password, way="auths"):
    pair = {"Username": "me", "Secret": password}
    settings = {"auths": {f"https://{host}": {"auth": base64.b64encode(f"me:{password}".encode()).decode()}}}
    if way != "auths":
        script(tmp_path / "docker-credential-test", f"echo '{json.dumps(pair)}'")
        settings = {way: {host: "test"} if way == "credHelpers" else "test"}
    write_all(tmp_path / "home/.docker", {"config.json": json.dumps(settings)})


def check_login(kcache, tmp_path, host, way):
    image = f"oci://{host}/kernels"
    assert f"run: docker login {host}" in kcache("export", image, status=1).stderr
    save_login(tmp_path, host, "wrong-password", way)
    refusal = kcache("export", image, status=1).output
    assert "were refused" in refusal and "wrong-password" not in refusal
    save_login(tmp_path, host, PASSWORD, way)
    assert ask(kcache, "export", image)["exported"] == ask(kcache, "--dir", "node", "import", image)["imported"] == 6


@pytest.mark.parametrize("way", ["auths", "credsStore", "credHelpers"])
def test_dockers_credentials_over_tls(filled, kcache, need, tmp_path, certificate, monkeypatch, way):
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    (tmp_path / "users").write_bytes(b"me:" + bcrypt.hashpw(PASSWORD.encode(), bcrypt.gensalt(4)))
    auth = {"htpasswd": {"realm": "test", "path": str(tmp_path / "users")}}
    with registry_server(need("docker-registry"), tmp_path, certificate, auth=auth) as host:
        assert "CERTIFICATE_VERIFY_FAILED" in kcache("export", f"oci://{host}/kernels", status=1).stderr
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        check_login(kcache, tmp_path, host, way)


def test_registry_that_takes_tokens(filled, kcache, need, tmp_path, certificate):
    """The registry is real, and checks each token. The server that issues them is a double."""
    key = serialization.load_pem_private_key(certificate.read_bytes(), None)
    chain = x509.load_pem_x509_certificate(certificate.read_bytes()).public_bytes(serialization.Encoding.DER)
    (tmp_path / "issuer.pem").write_bytes(
        x509.load_der_x509_certificate(chain).public_bytes(serialization.Encoding.PEM)
    )

    def encoded(data):
        return base64.urlsafe_b64encode(data).rstrip(b"=")

    def issue(request):
        if request.headers["Authorization"] != "Basic " + base64.b64encode(f"me:{PASSWORD}".encode()).decode():
            return 401, {}, b""
        access = {"type": "repository", "name": "kernels", "actions": ["pull", "push"][: 1 + ("push" in request.path)]}
        claims = {"iss": "test", "aud": "test", "exp": int(time.time()) + 600, "access": [access]}
        head = {"alg": "ES256", "typ": "JWT", "x5c": [base64.b64encode(chain).decode()]}
        signed = b".".join(encoded(json.dumps(part).encode()) for part in (head, claims))
        halves = utils.decode_dss_signature(key.sign(signed, ec.ECDSA(hashes.SHA256())))
        signature = b"".join(half.to_bytes(32) for half in halves)
        return 200, {}, json.dumps({"token": (signed + b"." + encoded(signature)).decode()}).encode()

    with web_server(tmp_path, handler=answering(issue)) as issuer:
        token = {
            "realm": issuer.url,
            "service": "test",
            "issuer": "test",
            "rootcertbundle": str(tmp_path / "issuer.pem"),
        }
        with registry_server(need("docker-registry"), tmp_path, auth={"token": token}) as host:
            check_login(kcache, tmp_path, host, "auths")


def test_plain_http_is_for_loopback_only(tmp_path, monkeypatch):
    """A second address of loopback stands for another host."""
    monkeypatch.setattr("kernel_cache.store.remotes.oci.is_loopback", lambda host: host == "localhost")
    with web_server(tmp_path, handler=serving()[0]) as other:
        with pytest.raises(RemoteError, match="SSL"):
            Repository(ImageReference.parse(other.url.replace("http", "oci") + "/k"), 30, to_push=False).layers()
        for answer in [
            (307, {"Location": other.url}, b""),
            (401, {"WWW-Authenticate": f'Bearer realm="{other.url}"'}, b""),
        ]:
            with web_server(tmp_path, handler=answering(lambda _, answer=answer: answer)) as server:
                reference = ImageReference.parse(f"oci://localhost:{server.server_port}/k")
                with pytest.raises(RemoteError, match="without HTTPS"):
                    Repository(reference, 30, to_push=False).layers()
    assert not [request for request in other.requests if getattr(request, "command", None)]


def test_mistakes_are_named(filled, kcache, image, monkeypatch):
    assert "there is no such image" in kcache("import", image, status=1).stderr
    assert "Connection refused" in kcache("import", f"oci://127.0.0.1:{free_port()}/k", status=1).stderr
    assert "export to a tag" in kcache("export", image.replace(":v1", "@sha256:" + "0" * 64), status=2).stderr
    assert "in lower case" in kcache("export", image.replace("team", "Team"), status=2).stderr
    assert "'kcache import' fetches one" in kcache("ls", image, status=2).stderr
    with pytest.raises(ArgumentError, match="mount it as a volume"):
        KernelCache(layers=image)
    refusal = kcache("export", image.replace("//", "//me:hunter@"), status=2).stderr
    assert "docker login" in refusal and "hunter" not in refusal
    monkeypatch.setitem(sys.modules, "requests", None)
    monkeypatch.delitem(sys.modules, "kernel_cache.store.remotes.oci")
    assert "kernel-cache[oci]" in kcache("export", image, status=1).stderr
