import os

import pytest

from kernel_cache import ArgumentError, DamagedError, KernelCacheError, KernelMeta

from support.samples import ASCEND_BINARY, make_pack, write_pair


@pytest.fixture
def tree(tmp_path):
    """Kernels among the litter that real directories have."""
    for name in ("top", "rank_0/kernel_meta/add", "rank_1/kernel_meta/add", "rank_0/kernel_meta/gather_loc"):
        write_pair(tmp_path, name)
    folder = tmp_path / "rank_0/kernel_meta"
    write_pair(folder, "cut").write_text('{"binFileName": "cut", "bin')
    for name, text in {
        "tbe_prebuild_res/gather_loc.json": '{"op_pattern": "", "op_params": {}}',
        "buildPidInfo.json": "[[1, 2]]",
        "settings.json": "// a comment\n{}",
        "cube_random_buff.o": "",
        "add.lock": "",
        "version.info": "not JSON",
        ".ipynb_checkpoints/add-checkpoint.json": (folder / "add.json").read_text(),
        "kernel_meta_temp_1/add.json": (folder / "add.json").read_text(),
    }.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    return tmp_path


def test_names_are_relative_paths_of_kernels_only(tree):
    prefix = "rank_0/kernel_meta/"
    expected = [prefix + "add", prefix + "cut", prefix + "gather_loc", "rank_1/kernel_meta/add", "top"]
    assert list(KernelMeta(tree)) == expected


def test_scan_gives_a_verdict_per_file(tree):
    found = {}
    for verdict in KernelMeta(tree).scan():
        found.setdefault(verdict.status, []).append(verdict.name.removeprefix("rank_0/kernel_meta/"))
    assert found == {
        "ok": ["add", "gather_loc", "rank_1/kernel_meta/add", "top"],
        "damaged": ["cut"],
        "skipped": ["buildPidInfo", "settings", "tbe_prebuild_res/gather_loc"],
        "litter": ["add.lock", "cube_random_buff.o", "version.info"],
    }


def test_scan_never_raises(tmp_path):
    write_pair(tmp_path)
    os.mkfifo(tmp_path / "pipe.json")
    (tmp_path / "dangling.json").symlink_to("nowhere")
    (tmp_path / "loop.json").symlink_to("loop.json")
    (tmp_path / "cycle").symlink_to(".")
    statuses = {verdict.name: verdict.status for verdict in KernelMeta(tmp_path).scan()}
    assert statuses == {"add": "ok", "pipe": "skipped", "dangling": "damaged", "loop": "damaged", "cycle": "litter"}
    assert "No such file" in KernelMeta(tmp_path / "absent").scan()[0].reason


def test_extra_files_are_not_entries(cache, root):
    cache.insert("outer", make_pack(files={"inner.json": write_pair(root.parent).read_bytes()}))
    assert [(verdict.name, verdict.status) for verdict in KernelMeta(root).scan()] == [("outer", "ok")]


def test_absent_and_damaged_differ(tree):
    meta = KernelMeta(tree)
    assert meta.get("nothing") is None
    assert meta.get("buildPidInfo") is None
    assert "nothing" not in meta
    with pytest.raises(KeyError):
        meta["nothing"]
    with pytest.raises(DamagedError, match="cut short"):
        meta.get("cut")


def test_bare_name_finds_the_one_subfolder(tree):
    """JSON that is only named like the kernel does not make the name ambiguous."""
    assert KernelMeta(tree)["gather_loc"].binary == ASCEND_BINARY


def test_bare_name_in_several_subfolders_lists_them(tree):
    with pytest.raises(KernelCacheError, match="name one of: rank_0/kernel_meta/add, rank_1/kernel_meta/add"):
        KernelMeta(tree)["add"]


def test_later_subfolder_is_seen(tree):
    meta = KernelMeta(tree)
    assert meta.get("new") is None
    write_pair(tree, "rank_0/more/new")
    assert meta["new"].name == "new"


def test_opening_and_looking_up_do_not_scan(tree, monkeypatch):
    warmed = KernelMeta(tree)
    warmed.get("nothing")
    monkeypatch.setattr(os, "scandir", None)
    meta = KernelMeta(tree)
    assert meta["top"].name == "top"
    assert meta["rank_1/kernel_meta/add"].name == "add"
    assert meta.get("rank_1/nothing") is None
    assert warmed["gather_loc"].name == "gather_loc"


def test_no_pack_is_kept(tmp_path):
    write_pair(tmp_path, binary=bytes(1 << 20))
    meta = KernelMeta(tmp_path)
    first = meta["add"]
    (tmp_path / "add.o").write_bytes(b"changed")
    with pytest.raises(DamagedError):
        meta["add"]
    assert len(first.binary) == 1 << 20


def test_missing_directory_is_named(tmp_path):
    meta = KernelMeta(tmp_path / "typo")
    for use in (list, lambda opened: opened.get("add")):
        with pytest.raises(KernelCacheError, match=r"typo/?: No such file"):
            use(meta)


@pytest.mark.parametrize("name", ["../add", "/etc/add", "a/../../add", "", "a//b", "nul\0"])
def test_name_cannot_leave_the_tree(tmp_path, name):
    write_pair(tmp_path)
    with pytest.raises(ArgumentError):
        KernelMeta(tmp_path / "inner").get(name)
