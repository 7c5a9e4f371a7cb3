"""What a file or an archive says of sizes and depths is checked before anything large is read or built."""

import os
import struct
import tracemalloc
import zipfile
from contextlib import contextmanager

import pytest
from xxhash import xxh3_64_hexdigest

from kernel_cache import DamagedError, KernelCache, KernelMeta, KernelPack

from support.samples import make_pack, write_pair


@contextmanager
def allocating_little():
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < 20 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("file", ["k.o", "k.files/ir"])
def test_file_that_has_grown_is_not_read(cache, root, file):
    cache.insert("k", make_pack(files={"ir": b"text"}))
    os.truncate(root / file, 900 << 20)
    with allocating_little():
        with pytest.raises(DamagedError, match=r"far larger than it should be, and is not read; k.json says \d bytes"):
            KernelPack.load(root / "k.json")
        assert cache.get_or_build("k", make_pack) == make_pack()


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_member_that_the_archive_cannot_hold(tmp_path, method):
    json = write_pair(tmp_path / "meta")
    with zipfile.ZipFile(tmp_path / "k.zip", "w", method) as archive:
        archive.write(json, "add.json")
        archive.write(json.with_suffix(".o"), "add.o")
    data = bytearray((tmp_path / "k.zip").read_bytes())
    struct.pack_into("<I", data, data.rindex(b"PK\1\2") + 24, 900 << 20)
    (tmp_path / "k.zip").write_bytes(data)
    with pytest.raises(DamagedError, match="cannot hold the 943,718,400 bytes"):
        KernelMeta(tmp_path / "k.zip").get("add")


def test_deep_member_is_refused_and_the_rest_are_listed(tmp_path, kcache):
    json = write_pair(tmp_path / "meta")
    with zipfile.ZipFile("deep.zip", "w") as archive:
        archive.writestr("a/" * 32000 + "a.json", "{}")
        for path in (json, json.with_suffix(".o")):
            archive.write(path, path.name)
    with allocating_little():
        result = kcache("ls", "deep.zip", status=1)
    assert "add" in result.stdout and "past the limit of 64 levels" in result.stderr and len(result.stderr) < 300


def test_trailer_with_too_few_numbers(tmp_path, root, warnings):
    trailer = b"kcache index 1 1 1 " + b"%049x" % 1084
    (tmp_path / "t.zip").write_bytes(bytes(1000) + trailer + xxh3_64_hexdigest(trailer).encode())
    assert KernelCache(root, layers=[tmp_path / "t.zip"]).search("a") is None and "index is damaged" in warnings()[0]
