import json
import shutil
import subprocess
import sys

import pytest

from kernel_cache import ArgumentError, KernelCache, KernelCacheError, KernelKey, KernelPack

from support.samples import ASCEND_BINARY, akg_cpu, files_in, make_pack, never_build, tbe, write_pair

KEY = KernelKey("add", {"arch": "sm_90"})


def test_miss_then_hit(cache, root):
    assert cache.search(KEY) is None
    assert not root.exists()
    built = cache.get_or_build(KEY, lambda: make_pack(files={"ir": b"text"}))
    hit = KernelCache(root).get_or_build(KEY, never_build)
    assert (hit.name, hit.binary, hit.files, hit.metadata) == (KEY.name, b"binary", {"ir": b"text"}, built.metadata)
    assert cache.search(KEY.name) == hit


def test_first_insert_under_a_key_wins(cache):
    cache.insert(KEY, make_pack(b"first"))
    assert cache.insert(KEY, make_pack(b"second")).binary == b"first"
    assert cache.insert(KEY, make_pack(b"third"), replace=True).binary == b"third"
    assert cache.search(KEY).binary == b"third"


def test_other_content_under_a_plain_name_needs_replace(cache, root):
    cache.insert("ops/add", make_pack(b"first", files={"old": b""}))
    assert cache.insert("ops/add", make_pack(b"first", files={"old": b""})).binary == b"first"
    for other in (make_pack(b"second"), make_pack(b"first", files={"old": b""}, metadata={"blockDim": 2})):
        with pytest.raises(ArgumentError, match="pass replace=True"):
            cache.insert("ops/add", other)
    cache.insert("ops/add", make_pack(b"second", suffix=".so"), replace=True)
    assert files_in(root) == ["ops/add.json", "ops/add.so"]


def test_users_own_files_are_not_overwritten(tmp_path):
    (tmp_path / "package.json").write_text('{"name": "mine"}')
    (tmp_path / "main.o").write_bytes(b"mine")
    cache = KernelCache(tmp_path)
    with pytest.raises(ArgumentError, match="is not a kernel's JSON"):
        cache.insert("package", make_pack(), replace=True)
    with pytest.raises(ArgumentError, match="with other bytes and no JSON"):
        cache.insert("main", make_pack())
    assert cache.get_or_build("package", make_pack).binary == b"binary"
    assert (tmp_path / "package.json").read_text() == '{"name": "mine"}'
    assert (tmp_path / "main.o").read_bytes() == b"mine"


def test_foreign_pair_hits_by_name_and_processor(root):
    write_pair(root)
    cache = KernelCache(root)
    assert cache.search("add", processor="aicore").binary == ASCEND_BINARY
    assert cache.search("add", processor="cuda") is None


def test_hit_compares_the_full_digest(cache, root):
    """The name holds only half of it."""
    cache.insert(KEY, make_pack())
    twin = KernelKey("add", {"arch": "other"})
    twin._name = KEY.name
    assert cache.search(twin) is None


@pytest.mark.parametrize("key", [KEY, "add"])
def test_pair_that_a_compiler_wrote_in_place(cache, root, key, warnings):
    name = getattr(key, "name", key)
    cache.save_info(key, {"op_info": {}})
    write_pair(root, name)
    inode = (root / f"{name}.o").stat().st_ino
    assert cache.insert(key).metadata["kcache"]["origin"] == "built"
    assert cache.search(key).binary == ASCEND_BINARY
    assert (root / f"{name}.o").stat().st_ino == inode
    assert json.loads((root / f"{name}.info").read_text()) == {"op_info": {}}
    assert warnings() == []


@pytest.mark.parametrize("finish", [KernelPack.load, None])
def test_build_may_write_in_place(cache, root, finish):
    def build():
        path = write_pair(root, KEY.name, b"object", akg_cpu(KEY.name, b"library", b"object"))
        path.with_suffix(".so").write_bytes(b"library")
        return finish(path) if finish else cache.insert(KEY)

    cache.get_or_build(KEY, build)
    assert cache.get_or_build(KEY, never_build).binary == b"library"
    assert files_in(root) == [KEY.name + suffix for suffix in (".info", ".json", ".o", ".so")]
    assert cache.remove(KEY)
    assert files_in(root) == []


def test_in_place_pair_is_verified(cache, root):
    write_pair(root, metadata=tbe(binary=b"other"))
    with pytest.raises(KernelCacheError, match="sha256 is"):
        cache.insert("add")


def test_info_travels_with_an_import_and_goes_with_a_replacement(cache, root, tmp_path):
    path = write_pair(tmp_path / "first")
    path.with_suffix(".info").write_text('{"op": "add"}')
    cache.insert("add", KernelPack.load(path))
    assert (root / "add.info").read_text() == '{"op": "add"}'
    cache.insert("add", KernelPack.load(write_pair(tmp_path / "second", binary=b"other")), replace=True)
    assert files_in(root) == ["add.json", "add.o"]


def test_saved_info_outlives_the_insert(cache, root):
    cache.save_info(KEY, '{"op_info": {}}')
    cache.insert(KEY, make_pack())
    assert (root / f"{KEY.name}.info").read_text() == '{"op_info": {}}'


def test_invalidate_leaves_a_newer_entry_alone(cache):
    rejected = cache.insert(KEY, make_pack(b"old"))
    cache.insert(KEY, make_pack(b"new"), replace=True)
    assert not cache.invalidate(KEY, rejected)
    assert cache.invalidate(KEY, cache.search(KEY))
    assert cache.search(KEY) is None


def test_remove_leaves_a_binary_that_another_json_claims(root):
    shutil.copy(write_pair(root), root / "alias.json")
    cache = KernelCache(root)
    assert cache.remove("alias")
    assert not cache.remove("alias")
    assert files_in(root) == ["add.json", "add.o"]


def test_remove_leaves_a_binary_that_renamed_json_files_share(root):
    shutil.copy(write_pair(root).rename(root / "first.json"), root / "second.json")
    assert KernelCache(root).remove("first")
    assert files_in(root) == ["add.o", "second.json"]


def test_preload_serves_from_memory_within_its_budget(cache, root):
    keys = [KernelKey("k", {"n": number}) for number in range(3)]
    for key in keys:
        cache.insert(key, make_pack(bytes(10_000)))
    assert cache.preload() == 3
    assert cache.preload(keys, max_size=25_000) == 2
    shutil.rmtree(root)
    assert [cache.search(key) is not None for key in keys] == [True, True, False]


def test_preloaded_plain_name_sees_a_replacement(cache, root):
    cache.insert("add", make_pack(b"old"))
    cache.preload()
    KernelCache(root).insert("add", make_pack(b"new"), replace=True)
    assert cache.search("add").binary == b"new"


@pytest.mark.parametrize("name", ["../add", "/add", ".kcache/add", "x.files/add", "", 3])
def test_name_cannot_leave_the_cache_or_hide_in_it(cache, name):
    with pytest.raises(ArgumentError):
        cache.insert(name, make_pack())


def test_build_must_return_a_pack(cache):
    with pytest.raises(ArgumentError, match="expected a KernelPack, not bytes"):
        cache.get_or_build(KEY, lambda: b"binary")


def test_hit_loads_no_heavy_module(cache, root):
    cache.insert("add", make_pack())
    script = f"""
import sys, kernel_cache
assert not [name for name in sys.modules if name.startswith("kernel_cache.")]
assert kernel_cache.KernelCache({str(root)!r}).search("add").binary == b"binary"
print([name for name in ("numpy", "click", "filelock", "ctypes", "subprocess", "logging") if name in sys.modules])
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"
