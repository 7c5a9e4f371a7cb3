"""Nothing overwrites a file that kcache did not write, unless the caller asks to replace it."""

import os

import pytest

from kernel_cache import KernelCache, KernelCacheError, KernelKey

from support.samples import files_in, make_pack, never_build, write_all

PACK = make_pack(b"what the compiler wrote", suffix=".o", files={"log.txt": b"the compiler's"})
USERS_FILES = {
    "a binary": {"add.o": "mine"},
    "an extra file": {"add.files/log.txt": "mine"},
    "other JSON": {"add.json": '{"name": "mine"}', "add.o": "mine"},
    "JSON with a comment": {"add.json": "{} // mine", "add.o": "mine"},
}


def reserve_and_store(cache):
    with cache.reserve("add") as reservation:
        return reservation.store(PACK)


@pytest.fixture(params=["the user's folder", "a folder that kcache made"])
def folder(request, root):
    if request.param == "the user's folder":
        root.mkdir()
    else:
        KernelCache(root).insert(KernelKey("other", {}), make_pack())
    return root


@pytest.mark.parametrize("files", USERS_FILES.values(), ids=USERS_FILES)
def test_file_under_a_plain_name_stays(folder, cache, warnings, files):
    write_all(folder, files)
    assert cache.get_or_build("add", lambda: PACK).binary == PACK.binary
    assert reserve_and_store(cache).binary == PACK.binary
    assert KernelCache(folder, recache=True).get_or_build("add", lambda: PACK).binary == PACK.binary
    assert any(str(folder / "add") in warning for warning in warnings())
    with pytest.raises(KernelCacheError, match=r"add\."):
        cache.insert("add", PACK)
    assert {name: (folder / name).read_text() for name in files} == files


def test_import_and_add_leave_the_users_file(folder, kcache, tmp_path):
    other = KernelCache(tmp_path / "other")
    other.insert("add", PACK)
    other.export(tmp_path / "kernels.zip")
    write_all(folder, {"add.o": "mine"})
    for command in (["import", "kernels.zip"], ["add", "other"]):
        assert "add.o" in kcache(*command, status=1).output
    assert (folder / "add.o").read_text() == "mine"
    kcache("add", "other", "--replace")
    assert (folder / "add.o").read_bytes() == PACK.binary


def test_users_info_stays_and_our_own_is_replaced(folder, cache):
    write_all(folder, {"add.info": "mine"})
    for request in ("first", "second"):
        cache.save_info("add", request), cache.save_info("mul", request)
    assert [(folder / name).read_text() for name in ("add.info", "mul.info")] == ["mine", "second"]


def test_our_own_binary_that_lost_its_json_is_replaced(folder, cache, unavailable):
    cache.insert("add", make_pack(b"an earlier build", suffix=".o"))
    if not os.listxattr(folder / "add.o"):
        unavailable("this file system keeps no extended attributes")
    (folder / "add.json").unlink()
    cache.get_or_build("add", lambda: PACK)
    assert cache.get_or_build("add", never_build).binary == PACK.binary


def test_our_own_binary_that_the_user_has_since_rewritten_stays(folder, cache):
    cache.insert("add", make_pack(b"an earlier build", suffix=".o"))
    (folder / "add.json").unlink()
    (folder / "add.o").write_text("mine")
    cache.get_or_build("add", lambda: PACK)
    assert (folder / "add.o").read_text() == "mine"


def test_file_in_the_place_of_a_jobs_list_stays(tmp_path, root, warnings):
    write_all(tmp_path, {"remote/train.job": "#!/bin/sh\nsrun train.py\n"})
    with KernelCache(root, remote=f"file://{tmp_path}/remote", job="train") as cache:
        cache.get_or_build(KernelKey("add", {}), make_pack)
    assert (tmp_path / "remote/train.job").read_text().startswith("#!/bin/sh")
    assert any("is not a job's list" in warning for warning in warnings())
    assert any(name.endswith(".kpack") for name in files_in(tmp_path / "remote"))
