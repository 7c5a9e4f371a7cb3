import json
import os
import shutil
import stat
import subprocess
import zipfile
from pathlib import Path

import pytest

from kernel_cache import ArgumentError, KernelCache, KernelKey, KernelMeta, KernelPack, UntrustedError
from kernel_cache.pack.member import seal
from kernel_cache.store.formats.deps import Result, parse_record
from kernel_cache.store.formats.signatures import signers_of

from support.processes import Child, tagged_pack
from support.samples import answer_source, digest, make_pack, never_build, write_all, write_pair

KEY = KernelKey("matmul", {"n": 1})


@pytest.fixture
def keys(kcache):
    """`ci.key` and `other.key` in the working directory, and the public key of the first."""
    kcache("keygen", "other.key")
    return kcache("keygen", "ci.key").stdout.strip()


def exported(name, signing_key, pack=None):
    with KernelCache(name, signing_key=signing_key) as cache:
        cache.get_or_build(KEY, lambda: pack or tagged_pack(1))
        cache.export(name + ".zip")
    with zipfile.ZipFile(name + ".zip") as archive:
        archive.extractall(name + "-unzipped")
    return name + ".zip"


def trusting(name="reader", **settings):
    return KernelCache(name, trusted_keys="ci.key.pub", **settings)


def reseal(path, change):
    """As a forger would, who can compute every checksum."""
    document = json.loads(Path(path).read_text())
    change(document)
    Path(path).write_bytes(seal(document, {"covers": None} if "more" in document else {})[0])


def test_keygen_writes_a_private_file_and_overwrites_nothing(kcache, keys):
    assert stat.S_IMODE(os.stat("ci.key").st_mode) == 0o600 and Path("ci.key.pub").read_text() == keys + "\n"
    assert "never overwritten" in kcache("keygen", "ci.key", status=2).stderr


def test_signature_stays_with_the_entry_wherever_it_is_copied(kcache, keys):
    bundle = exported("ci", "ci.key")
    KernelCache("imported").import_bundle(bundle)
    KernelCache("imported", signing_key="other.key").export("again.zip")
    for layer in (bundle, "ci-unzipped", "imported", "again.zip"):
        assert trusting(layers=[layer], strict=True).get_or_build(KEY, never_build) == tagged_pack(1)
    assert trusting("imported", strict=True).search(KEY) == tagged_pack(1)
    assert len(json.loads(kcache("show", "again.zip", "--json").stdout)["signed_by"]) == 2
    assert Path(exported("twin", "ci.key")).read_bytes() == Path(bundle).read_bytes()


@pytest.mark.parametrize(("signer", "cause"), [(None, "is not signed"), ("other.key", "is signed only by ed25519-")])
def test_unsigned_entry_is_refused_even_after_another_process_has_copied_it(
    kcache, keys, warnings, monkeypatch, signer, cause
):
    bundle = exported("stranger", signer)
    for layer in (bundle, "stranger", "stranger-unzipped"):
        assert trusting(layers=[layer]).search(KEY) is None
    KernelCache("a").import_bundle(bundle)
    KernelCache("b").insert(KEY, KernelCache("none", layers=["stranger"]).search(KEY))
    KernelCache("c").get_or_build(KEY, lambda: KernelMeta(bundle)[KEY.name])
    KernelCache("d").insert(KEY, KernelPack.deserialize(tagged_pack(1).serialize()))
    kcache("--dir", "e", "add", bundle)
    for folder in "abcde":
        assert trusting(folder).search(KEY) is None
    monkeypatch.setenv("KCACHE_TRUSTED_KEYS", keys)
    with pytest.raises(UntrustedError, match=cause):
        KernelMeta(bundle)[KEY.name]
    for words in (["import", bundle], ["verify", bundle], ["run", bundle], ["--dir", "a", "run", "matmul"]):
        assert cause in kcache(*words, status=1).output
    assert cause in kcache("--dir", "a", "export", "laundered.zip", "--sign", "ci.key", status=1).stderr
    with KernelCache("a") as cache:
        assert cache.get_or_build(KEY, lambda: tagged_pack(2)) == cache.search(KEY) == tagged_pack(2)
        assert cache.stats()["misses"]["untrusted"] >= 1
    assert all("so trusted_keys rules it out" in warning for warning in warnings())


def swap_binary(document):
    Path(f"ci-unzipped/{KEY.name}.o").write_bytes(b"evil")
    document["sha256"], document["kcache"]["size"] = digest(b"evil"), 4


def swap_file(document):
    Path(f"ci-unzipped/{KEY.name}.files/a").write_bytes(b"evil")
    document["kcache"]["files"]["a"] = {"sha256": digest(b"evil"), "size": 4}


@pytest.mark.parametrize(
    "change",
    [
        swap_binary,
        swap_file,
        lambda document: document.update(blockDim=9),
        lambda document: document["kcache"].update(args=["n: int8"]),
        lambda document: document["kcache"].update(info_sha256=digest(b"")),
        lambda document: document["kcache"].update(signed_by=dict.fromkeys(document["kcache"]["signed_by"], 5)),
    ],
)
def test_forgery_with_fresh_checksums_is_refused(keys, change):
    exported("ci", "ci.key")
    reseal(
        f"ci-unzipped/{KEY.name}.json", lambda document: (change(document), document["kcache"].update(origin="built"))
    )
    assert KernelCache("naive", layers=["ci-unzipped"]).search(KEY) is not None
    with pytest.raises(UntrustedError, match="was changed or renamed after it was signed"):
        trusting(layers=["ci-unzipped"], strict=True).search(KEY)


def test_signed_entry_under_another_name_is_refused(keys):
    exported("ci", "ci.key")
    shutil.copytree("ci-unzipped", "layer/chip")
    assert trusting(layers=["layer"]).search(f"chip/{KEY.name}") is None


def test_what_was_made_here_needs_no_signature(keys):
    with trusting(strict=True) as cache:
        cache.get_or_build(KEY, make_pack)
        cache.insert("added", KernelPack.load(write_pair("compiler")))
        write_pair("reader", "in_place")
        assert all(map(cache.search, (KEY, "added", "in_place")))


def test_forged_record_cannot_lead_to_another_signed_build(kcache, keys, tmp_path, monkeypatch):
    manifest = '[[kernel]]\nsource = "answer.c"\nargs = ["out x: int32[1]"]'
    write_all(tmp_path, {"kernels.toml": manifest, "answer.c": answer_source("V", '#include "v.h"')})
    for value in (1, 2):
        write_all(tmp_path, {"v.h": f"#define V {value}"})
        kcache("build")
    kcache("export", "both.zip", "--sign", "ci.key")
    zipfile.ZipFile("both.zip").extractall("layer")
    monkeypatch.setenv("KCACHE_TRUSTED_KEYS", keys)
    monkeypatch.setenv("KCACHE_LAYERS", "layer")
    assert "0 built" in kcache("--dir", "honest", "build").stdout
    (record,) = Path("layer").glob("*.deps")
    forged = parse_record(record.read_bytes(), "")
    first, second = forged.results
    forged.results[:] = [Result(first.digest, second.groups), Result(second.digest, first.groups)]
    record.write_bytes(forged.text())
    assert "1 built" in kcache("--dir", "cheated", "build").stdout


def test_uploads_are_signed_and_replace_an_unsigned_entry(keys, redis_url):
    remote = redis_url
    KernelCache("stranger", remote=remote).get_or_build(KEY, lambda: tagged_pack("evil"))
    assert KernelCache("shared", remote=remote).search(KEY) == tagged_pack("evil")
    assert trusting("shared", remote=remote).search(KEY) is None
    assert trusting("puller", remote=remote).pull().problems
    trusting("ci", remote=remote, signing_key="ci.key").get_or_build(KEY, lambda: tagged_pack("good"))
    assert trusting("shared", remote=remote).get_or_build(KEY, never_build) == tagged_pack("good")
    assert trusting("shared").search(KEY) == tagged_pack("good")


def test_layer_is_not_believed_about_its_origin_by_any_route(kcache, keys, monkeypatch):
    KernelCache("layer").get_or_build(KEY, make_pack)
    monkeypatch.setenv("KCACHE_TRUSTED_KEYS", keys)
    assert KernelMeta("layer")[KEY.name]
    with pytest.raises(UntrustedError):
        KernelMeta("layer", trusted_keys=keys)[KEY.name]
    monkeypatch.setenv("KCACHE_LAYERS", "layer")
    for words in (["run", f"layer/{KEY.name}.json"], ["verify", "layer"], ["add", "layer"]):
        assert "is not signed" in kcache(*words, status=1).output
    with pytest.raises(UntrustedError):
        KernelMeta("layer")[KEY.name]


def test_build_from_a_worker_process_is_one_of_ours(keys):
    trusting().get_or_build(KEY, lambda: Child(make_pack).result())
    assert trusting(strict=True).search(KEY)


def test_push_adds_a_new_keys_signature_and_repairs_a_forgery(kcache, cache, keys, redis_url):
    cache.get_or_build(KEY, lambda: make_pack(b"good"))
    url = redis_url
    pushed = [kcache("push", "--remote", url, "--sign", key).stdout[0] for key in ("other.key", "ci.key", "ci.key")]
    assert pushed == ["1", "1", "0"]
    theirs = trusting("a", remote=url).search(KEY)
    assert KernelCache("b", remote=url, trusted_keys="other.key.pub").search(KEY) == theirs == make_pack(b"good")
    forged = make_pack(b"evil").sealed(KEY.name, key=KEY.digest, signed_by=dict(signers_of(theirs)))
    KernelCache("forger").insert(KEY, forged)
    KernelCache("forger", remote=url).push(replace=True)
    assert trusting("c", remote=url).search(KEY) is None
    assert kcache("push", "--remote", url, "--sign", "ci.key").stdout.startswith("1 pushed")
    assert trusting("c", remote=url).search(KEY) == theirs
    trusting("d", remote=url).get_or_build(unshared := KernelKey("other", {}), make_pack)
    assert KernelCache("e", remote=url).search(unshared) is None
    assert "it is empty" in kcache("export", "x.zip", "--sign", "", status=2).stderr


def test_keys_are_read_however_they_were_saved(keys, need):
    bundle = exported("ci", Path("ci.key").read_text().replace("\n", "\\n"))
    subprocess.run([need("openssl"), "pkey", "-in", "ci.key", "-pubout", "-out", "ci.pem"], check=True)
    Path("windows.txt").write_text(f"# the fleet's keys\r\n\r\n{keys.upper()}  build host\r\n", "utf-16")
    for given in (keys, "ci.pem", "windows.txt", f"other.key.pub:{keys}", f"other.key.pub, {keys}", [Path("ci.pem")]):
        assert KernelMeta(bundle, trusted_keys=given)[KEY.name] == tagged_pack(1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"trusted_keys": "absent.pub"}, "absent.pub: No such file"),
        ({"trusted_keys": "ci.key"}, "ci.key: is not an Ed25519 public key"),
        ({"trusted_keys": "ed25519-12"}, "a public key is ed25519- and 64 hex digits"),
        ({"trusted_keys": ":"}, "names no key"),
        ({"signing_key": "ci.key.pub"}, "ci.key.pub: is not an unencrypted Ed25519 private key"),
        ({"signing_key": "MC4CAQAwBQ"}, "^signing_key: the signing key: No such file"),
    ],
)
def test_key_that_cannot_be_read_is_an_error_and_not_a_way_in(keys, settings, message):
    with pytest.raises(ArgumentError, match=message):
        KernelCache(**settings)
