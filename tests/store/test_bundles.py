import json
import os
import random
import struct
import subprocess
import time
import zipfile
from pathlib import Path

import pytest

from kernel_cache import ArgumentError, DamagedError, KernelCache, KernelCacheError, KernelKey, KernelMeta
from kernel_cache.store.formats.bundle_index import TRAILER_BYTES

from support.processes import Child, at_each_file_call, kill_self, tagged_pack
from support.samples import ASCEND_BINARY, FIXTURES, files_in, make_pack, never_build, tbe, write_all, write_pair

KEYS = [KernelKey("matmul", {"size": size}) for size in range(3)]
PLAIN = {
    "chip/é a/op": make_pack(b"nested"),
    "large": make_pack(random.Random(0).randbytes(70_000)),
    "extra": tagged_pack(1),
}
NAMES = sorted([*PLAIN, "foreign", *(key.name for key in KEYS)])


def fill(cache):
    for key in KEYS:
        cache.get_or_build(key, lambda key=key: make_pack(key.digest.encode(), suffix=".cubin"))
    for name, pack in PLAIN.items():
        cache.insert(name, pack)
    write_pair(cache.path, "foreign").with_suffix(".info").write_text('{"op_info": {}}')


@pytest.fixture
def bundle(cache, tmp_path):
    fill(cache)
    assert cache.export(tmp_path / "all.zip").copied == len(NAMES)
    return tmp_path / "all.zip"


def zipped(path, members, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return path


def pair(name, stem="add"):
    return {name + ".json": json.dumps(tbe(stem)), name + ".o": ASCEND_BINARY}


@pytest.mark.parametrize("options", [[], ["--compress"]])
def test_bundle_reads_in_place_unzips_and_imports(kcache, cache, root, tmp_path, need, options):
    fill(cache)
    kcache("export", "out/all.zip", *options)
    subprocess.run([need("unzip"), "-q", "out/all.zip", "-d", "unzipped"], check=True, env={"LC_ALL": "C.UTF-8"})
    assert json.loads(kcache("--dir", "imported", "import", "out/all.zip", "--json").stdout)["imported"] == len(NAMES)
    for place in ("out/all.zip", "unzipped", "imported"):
        meta = KernelMeta(place)
        assert list(meta) == NAMES == [row["name"] for row in json.loads(kcache("ls", place, "--json").stdout)]
        assert all(meta[name] == KernelMeta(root)[name] for name in NAMES)
        assert meta["op"].binary == b"nested" and meta.get("absent") is None
        assert kcache("verify", place).stdout.endswith(", 0 damaged\n")
    assert Path("imported/foreign.info").read_text() == '{"op_info": {}}'
    assert kcache("--dir", "imported", "import", "out/all.zip").stdout.startswith("0 imported (0 B), 7 already there")
    assert os.listdir("out") == ["all.zip"]


def test_same_kernels_give_the_same_bytes(bundle, tmp_path, monkeypatch):
    monkeypatch.setattr(time, "monotonic", iter(range(0, 10**6, 7)).__next__)
    with KernelCache(tmp_path / "other") as other:
        fill(other)
        other.export(tmp_path / "other.zip")
    monkeypatch.undo()
    with KernelCache(tmp_path / "third") as third:
        third.import_bundle(bundle)
        third.export(tmp_path / "third.zip")
    assert bundle.read_bytes() == (tmp_path / "other.zip").read_bytes() == (tmp_path / "third.zip").read_bytes()


def test_export_chooses_by_name_glob_device_and_use(kcache, cache, root):
    fill(cache)
    for path in root.rglob("*.json"):
        os.utime(path, (1e9, 1e9))
    cache.search("large")

    def exported(*words):
        kcache("export", "some.zip", *words)
        return list(KernelMeta("some.zip"))

    assert exported("matmul") == exported("mat*") == exported("--device", "cuda:0") == sorted(key.name for key in KEYS)
    assert exported("chip", "extra") == ["chip/é a/op", "extra"]
    assert exported("--device", "ascend") == ["foreign"]
    assert exported("--used-since", "1h") == exported("--used-since", "2020-01-01") == ["large"]
    misspelt = kcache("export", "some.zip", "matmull", status=1).stderr
    assert "there is no entry 'matmull' in " in misspelt and "; did you mean 'matmul'" in misspelt
    assert "nothing to export" in kcache("export", "some.zip", "--device", "opencl", status=1).stderr
    assert "'soon' is not a time" in kcache("export", "some.zip", "--used-since", "soon", status=2).stderr
    assert list(KernelMeta("some.zip")) == ["large"]
    zipped("weights.npz", {"a": "mine"})
    assert "neither a bundle nor named *.zip" in kcache("export", "weights.npz", status=2).stderr
    (root / "large.o").write_bytes(b"damaged")
    assert "large.o: sha256 is" in kcache("export", "some.zip", status=1).stderr
    assert len(list(KernelMeta("some.zip"))) == len(NAMES) - 1


def test_bundle_is_synced_before_it_appears_and_a_failure_keeps_the_old_one(cache, bundle, monkeypatch):
    before, events = bundle.read_bytes(), []

    def full_disk(_descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(KernelCacheError, match=r"all\.zip: No space left on device"):
        cache.export(bundle, ["large"])
    assert bundle.read_bytes() == before and not list(bundle.parent.glob(".all*"))
    monkeypatch.setattr(os, "fsync", lambda _: events.append(bundle.read_bytes() == before))
    cache.export(bundle, ["large"])
    assert events == [True, False]


def test_bundle_as_the_only_layer_gives_hits_and_is_opened_again_when_replaced(bundle, cache, tmp_path):
    with KernelCache(tmp_path / "empty", layers=[bundle], no_compile=True, strict=True) as reader:
        assert [reader.get_or_build(key, never_build).binary for key in KEYS] == [key.digest.encode() for key in KEYS]
        assert reader.explain(KernelKey("matmul", {"size": 9})).reasons[0].endswith("-> 9")
        cache.insert("later", make_pack())
        cache.export(bundle)
        assert reader.search("later") == make_pack()
        assert reader.preload() == len(NAMES) + 1 and reader.search("extra") == PLAIN["extra"]
    assert not files_in(tmp_path / "empty")
    assert str(bundle) not in [os.path.realpath(f"/proc/self/fd/{each}") for each in os.listdir("/proc/self/fd")]


def test_a_hit_or_a_miss_reads_no_list_of_members(cache, tmp_path, monkeypatch):
    for number in range(300):
        cache.insert(f"k{number}", make_pack(b"%d" % number))
    cache.export(tmp_path / "many.zip")
    monkeypatch.setattr(zipfile, "ZipFile", None)
    meta = KernelMeta(tmp_path / "many.zip")
    assert all(meta[f"k{number}"].binary == b"%d" % number for number in range(300))
    assert not any(meta.get(f"other{number}") for number in range(300))


def test_zip64_offsets_and_counts(cache, tmp_path, monkeypatch, need):
    """With the limits lowered; benchmarks/bundles.py passes the real ones."""
    fill(cache)
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 80_000 - 5000)
    monkeypatch.setattr(zipfile, "ZIP_FILECOUNT_LIMIT", 5)
    cache.export(tmp_path / "large.zip")
    assert b"PK\6\6" in (tmp_path / "large.zip").read_bytes()
    assert [verdict.name for verdict in KernelMeta(tmp_path / "large.zip").scan() if verdict.ok] == NAMES
    subprocess.run([need("unzip"), "-tq", tmp_path / "large.zip"], check=True)


def test_source_builds_travel_with_their_records_and_run_in_place(kcache, tmp_path, monkeypatch):
    kcache("build", FIXTURES / "cpu")
    kcache("export", "add.zip", "add")
    assert "float32[256]" in kcache("run", "add.zip").stdout
    assert "imported" in kcache("show", "add.zip/add").stdout
    kcache("export", "all.zip")
    assert "holds 2 kernels; name one" in kcache("run", "all.zip", status=2).stderr
    monkeypatch.setenv("KCACHE_NO_COMPILE", "1")
    kcache("--dir", "imported", "import", "all.zip")
    assert "0 built, 2 cached" in kcache("--dir", "imported", "build", FIXTURES / "cpu").stdout
    monkeypatch.setenv("KCACHE_LAYERS", "all.zip")
    assert "0 built, 2 cached" in kcache("--dir", "empty", "build", FIXTURES / "cpu").stdout
    assert "float32[256]" in kcache("--dir", "empty", "run", "add").stdout


def test_any_other_zip_is_read_as_its_maker_meant(kcache, tmp_path):
    members = {**pair("./pkg/add"), **pair("pkg\\win\\op", "op"), "pkg/config.json": "{}", "__MACOSX/._add.json": "x"}
    wheel = zipped(tmp_path / "ops.whl", members)
    assert list(KernelMeta(wheel)) == ["pkg/add", "pkg/win/op"]
    assert KernelMeta(wheel / "pkg")["add"].binary == KernelCache(layers=[wheel / "pkg"]).search("win/op").binary
    assert kcache("verify", "ops.whl").stdout == "2 ok (218 B), 0 damaged, 1 other JSON file skipped\n"
    assert kcache("add", "ops.whl/pkg").stdout.startswith("2 added")
    assert "has no folder other/" in kcache("ls", "ops.whl/other", status=1).stderr


def test_bundle_that_another_tool_has_added_to_is_read_without_its_index(bundle):
    with zipfile.ZipFile(bundle, "a") as archive:
        for name, data in pair("add").items():
            archive.writestr(name, data)
    assert list(KernelMeta(bundle)) == sorted([*NAMES, "add"])


def test_no_flipped_byte_or_cut_gives_wrong_bytes_a_false_miss_or_a_crash(cache, tmp_path):
    packs = {"a": make_pack(b"first"), "b": tagged_pack(2)}
    for name, pack in packs.items():
        cache.insert(name, pack)
    for compress in (False, True):
        cache.export(tmp_path / "good.zip", compress=compress)
        good = (tmp_path / "good.zip").read_bytes()
        flips = [
            good[:at] + bytes([good[at] ^ 1 << at % 8]) + good[at + 1 :] for at in range(0, len(good), 1 + compress)
        ]
        for data in flips + [good[:size] for size in range(0, len(good) - TRAILER_BYTES, 37)]:
            (tmp_path / "bad.zip").write_bytes(data)
            meta = KernelMeta(tmp_path / "bad.zip")
            verdicts = meta.scan()
            for name, pack in packs.items():
                try:
                    assert meta[name] == pack
                except DamagedError:
                    assert any(verdict.status == "damaged" for verdict in verdicts)


def damage_index(data):
    table = int(data[-TRAILER_BYTES:].split()[3], 16)
    return data[:table] + bytes(24 * 20) + data[table + 24 * 20 :]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data[: len(data) // 2], "the ZIP file is cut short or damaged"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "is not a ZIP file; the file is a Git LFS"),
        (lambda data: b"", "is not a ZIP file; the file is empty"),
        (lambda data: data[:-30] + b"x" + data[-29:], "its index is damaged"),
        (damage_index, "its index is damaged"),
    ],
)
def test_damaged_bundle_is_an_error_when_named_and_one_warning_as_a_layer(kcache, bundle, warnings, change, message):
    bundle.write_bytes(change(bundle.read_bytes()))
    for command in ("ls", "verify", "import"):
        assert message in kcache(command, bundle, status=1).output
    with KernelCache("other", layers=[bundle]) as cache:
        for name in NAMES:
            cache.search(name)
    (warning,) = warnings()
    assert message in warning


def test_members_that_point_outside_or_inflate_too_far_are_refused(kcache, tmp_path, root):
    members = {**pair("../out"), **pair(f"{tmp_path}/absolute"), **pair("good"), **pair("bomb"), **pair("huge")}
    path = zipped(tmp_path / "bad.zip", members | {"bomb.o": bytes(10**7)})
    data = bytearray(path.read_bytes())
    for name, size in ((b"bomb.o", 100), (b"huge.o", 2**31)):
        struct.pack_into("<I", data, data.rindex(name) - 22, size)
    path.write_bytes(data)
    errors = kcache("import", path, status=1).stderr
    assert errors.count("points outside the archive") == 4
    assert "bomb.o: inflates past its stated size of 100 bytes" in errors
    assert "huge.o: is 2,147,483,648 bytes, past the limit of 1,024 MiB" in errors
    assert files_in(tmp_path) == [
        "bad.zip",
        *(
            f"cache/{name}"
            for name in (".kcache/CACHEDIR.TAG", ".kcache/tally.json", "CACHEDIR.TAG", "good.json", "good.o")
        ),
    ]
    with pytest.raises(DamagedError, match="has compression method 12"):
        KernelMeta(zipped(tmp_path / "other.zip", pair("add"), zipfile.ZIP_BZIP2))["add"]
    with pytest.raises(ArgumentError):
        KernelMeta(path).get("../out")


def test_import_that_is_killed_at_any_step_can_be_run_again(cache, tmp_path):
    cache.insert(KEYS[0], tagged_pack(1))
    cache.insert("plain", make_pack())
    cache.export(tmp_path / "two.zip")

    def run(folder, fatal_step):
        with at_each_file_call(folder, lambda step, _: step == fatal_step and kill_self()) as calls:
            KernelCache(folder).import_bundle(tmp_path / "two.zip")
        return len(calls)

    for step in range(0, run(tmp_path / "counted", -1), 7):
        folder = tmp_path / f"killed{step}"
        Child(run, folder, step).result()
        with KernelCache(folder, strict=True) as again:
            result = again.import_bundle(tmp_path / "two.zip")
            assert (result.copied + result.present, result.problems) == (2, {})
            assert (again.search(KEYS[0]), again.search("plain")) == (tagged_pack(1), make_pack())


def test_import_overwrites_no_file_of_the_users(kcache, cache, root, tmp_path):
    (mine := tmp_path / "mine").mkdir()
    write_all(mine, {"model_config.json": "{}", "k.info": "notes"})
    cache.insert("model_config", make_pack().sealed("model_config", key="config"))
    cache.insert("k", make_pack())
    cache.save_info("k", "theirs")
    cache.export("both.zip")
    assert "0 imported" in kcache("--dir", mine, "import", "both.zip", status=1).stdout
    assert [(mine / name).read_text() for name in files_in(mine)] == ["notes", "{}"]


def test_import_keeps_to_the_limits_and_says_so(kcache, bundle, monkeypatch):
    monkeypatch.setenv("KCACHE_MAX_ENTRIES", "3")
    assert "the cache's limits evicted" in kcache("--dir", "small", "import", bundle).stderr
    assert 0 < len(list(KernelMeta("small"))) <= 3
