"""The on-disk format, as docs/format.md states it."""

import json
import math
import os
from pathlib import Path

import pytest
from xxhash import xxh3_64_hexdigest

from kernel_cache import DamagedError, KernelCache, KernelKey, KernelPack
from kernel_cache.pack.canonical import encode
from kernel_cache.pack.member import seal

from support.samples import ASCEND_BINARY, digest, edit_json, files_in, make_pack, never_build, tbe, write_pair

KEY = KernelKey("add", {"arch": "sm_90", "source": "x" * 5000, "blob": b"\0"})


@pytest.fixture
def stored(cache):
    metadata = {"magic": "RT_DEV_BINARY_MAGIC_ELF", "blockDim": 32, "scale": 1.0, "tiny": 1e-7, "text": "é\n"}
    return Path(cache.insert(KEY, make_pack(ASCEND_BINARY, metadata=metadata, files={"ir": b"text"})).path)


def test_layout(root, stored):
    assert files_in(root) == [KEY.name + suffix for suffix in (".files/ir", ".info", ".json", ".o")]
    assert (root / "CACHEDIR.TAG").read_bytes().startswith(b"Signature: 8a477f597d28d172789f06886806bc55")
    assert all(os.fsencode(root) not in (root / name).read_bytes() for name in files_in(root))


def test_mindspore_and_cann_find_the_binary(root, stored):
    document = json.loads(stored.read_text())
    for stem in (stored.stem, document["binFileName"]):
        assert digest((root / (stem + document["binFileSuffix"])).read_bytes()) == document["sha256"]


def test_member_and_checksums(stored):
    raw = stored.read_bytes()
    document = json.loads(raw)
    member = document["kcache"]
    assert (member["format"], member["requires"], member["key"], member["origin"]) == (1, [], KEY.digest, "built")
    assert member["files"] == {"ir": {"sha256": digest(b"text"), "size": 4}}
    assert member.pop("file_checksum") == xxh3_64_hexdigest(raw[:-20]) == raw[-20:-4].decode()
    assert sorted(member["covers"]) == sorted(set(document) - {"kcache"})
    assert member.pop("checksum") == xxh3_64_hexdigest(encode(document | {"scale": 1}))


def test_info_holds_the_keys_fields(root, stored):
    fields = {
        "arch": "sm_90",
        "source": {"sha256": digest(b"x" * 5000), "size": 5000},
        "blob": {"sha256": digest(b"\0"), "size": 1},
    }
    assert json.loads(stored.with_suffix(".info").read_text()) == {"label": "add", "key": KEY.digest, "fields": fields}
    stored.with_suffix(".info").unlink()
    assert KernelCache(root).search(KEY)


def test_every_foreign_key_and_value_is_kept(cache, tmp_path):
    metadata = tbe(bounds=[-math.inf, math.inf], seed=2**70 + 1, key=2**64 - 1, compileInfo={"a": [None, 0.1]})
    cache.insert("add", KernelPack.load(write_pair(tmp_path / "source", metadata=metadata)))
    for read in (json.loads(Path(cache.path, "add.json").read_text()), dict(cache.search("add").metadata)):
        assert read.pop("kcache")["origin"] == "added"
        assert read == metadata


def test_reformatting_is_not_damage(cache, stored):
    before = cache.search(KEY)
    edit_json(stored, lambda document: document.update(scale=1))
    stored.write_bytes(stored.read_text().replace("1e-07", "0.0000001").replace("\n", "\r\n").encode("utf-16"))
    assert cache.search(KEY) == before


def test_key_added_later_is_kept_but_never_affects_a_launch(cache, stored, tmp_path):
    before = cache.search(KEY).json_info
    edit_json(stored, lambda document: document.update(opParaSize=64, kernelList=[{"kernelName": "other"}]))
    pack = cache.search(KEY)
    copied = KernelCache(tmp_path / "copy")
    copied.insert(KEY, pack)
    for each in (pack, copied.search(KEY)):
        assert (each.metadata["opParaSize"], each.json_info) == (64, before)


@pytest.mark.parametrize(
    "change",
    [
        lambda document: document.update(blockDim=64),
        lambda document: document.update(scale=True),
        lambda document: document.pop("blockDim"),
        lambda document: document["kcache"].pop("files"),
        lambda document: document["kcache"]["covers"].remove("blockDim"),
        lambda document: document["kcache"].update(args=[]),
        lambda document: document.update(kcache=None),
    ],
)
def test_changed_metadata_is_damage(stored, change):
    edit_json(stored, change)
    with pytest.raises(DamagedError, match="the metadata was changed"):
        KernelPack.load(stored)


def test_no_flipped_bit_changes_what_is_read(stored):
    """A flip is damage, or harmless; it never passes for an entry of a later format, which is left alone."""
    raw, pack = stored.read_bytes(), KernelPack.load(stored)
    for index in range(len(raw)):
        for bit in (1, 2, 32):
            stored.write_bytes(raw[:index] + bytes([raw[index] ^ bit]) + raw[index + 1 :])
            try:
                assert KernelPack.load(stored) == pack
            except DamagedError:
                continue


@pytest.mark.parametrize("fields", [{"format": 2}, {"requires": ["zstd"]}])
@pytest.mark.parametrize("reindented", [False, True])
def test_entry_that_needs_something_newer_is_left_alone(cache, stored, fields, reindented, warnings):
    stored.write_bytes(seal(json.loads(stored.read_text()), fields)[0])
    if reindented:
        edit_json(stored, lambda document: None)
    before = stored.read_bytes()
    assert cache.get_or_build(KEY, lambda: make_pack(b"new")).binary == b"new"
    assert stored.read_bytes() == before
    assert stored.with_suffix(".o").read_bytes() == ASCEND_BINARY
    (warning,) = warnings()
    assert "upgrade kcache" in warning


def test_unknown_field_of_the_member_is_carried(cache, stored):
    stored.write_bytes(seal(json.loads(stored.read_text()), {"future": [1]})[0])
    assert cache.insert("copy", cache.get_or_build(KEY, never_build)).metadata["kcache"]["future"] == [1]


@pytest.mark.parametrize("fields", [{"suffix": "/../outside.o"}, {"files": {"../outside.o": {"sha256": ""}}}])
def test_valid_checksums_do_not_let_a_path_out(root, cache, fields):
    path = Path(cache.insert("add", make_pack(b"secret")).path)
    (root / "add").mkdir()
    (root / "outside.o").write_bytes(b"secret")
    path.write_bytes(seal(json.loads(path.read_text()), fields)[0])
    with pytest.raises(DamagedError, match=r"not a (plain file name|binary's suffix)"):
        KernelPack.load(path)
    assert cache.remove("add")
    assert (root / "outside.o").exists()


def test_files_follow_the_umask_and_only_the_default_directory_is_private(root):
    previous = os.umask(0o027)
    try:
        for cache in (KernelCache(root), KernelCache()):
            cache.insert(KEY, make_pack(files={"ir": b""}))
    finally:
        os.umask(previous)
    assert {path.stat().st_mode & 0o777 for path in [root, *root.rglob("*")]} == {0o640, 0o750}
    assert os.stat(cache.path).st_mode & 0o777 == 0o700
