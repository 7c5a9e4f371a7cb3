"""Comparing, merging and describing trees as TBE and AKG write them."""

import json
import os
import shutil
import sys
import zipfile
from pathlib import Path

import pytest

from kernel_cache import KernelPack

from support.samples import ASCEND_BINARY, akg_cpu, ascendc, edit_json, files_in, tbe, write_all, write_pair


def write_tbe(folder, name="add", binary=ASCEND_BINARY, op="Add", rank=0, **more):
    request = {"SocInfo": {"socVersion": "Ascend910A", "deviceId": str(rank)}, "op_list": [{"type": op}]}
    path = write_pair(folder, name, binary, tbe(Path(name).name, binary, **more))
    path.with_suffix(".info").write_text(json.dumps({"job_content": request}))


def write_akg(folder, name="Fused_1"):
    state, new, result = ({"tensor_name": each, "data_type": "float32", "shape": [4]} for each in ("s", "n", "r"))
    assign = {"name": "InplaceAssign", "input_desc": [[state], [new], [new]]}
    request = {"op": name, "input_desc": [[state], [new]], "output_desc": [result], "op_desc": [assign]}
    path = write_pair(folder, name, b"library", akg_cpu(name, b"library", b"object"), ".so")
    path.with_suffix(".o").write_bytes(b"object")
    path.with_suffix(".info").write_text(json.dumps(request | {"target_info": {"cpu": "core-avx2"}}))


@pytest.fixture
def origin(tmp_path):
    folder = tmp_path / "origin"
    write_tbe(folder, limit=float("nan"))
    write_tbe(folder, "deep/conv", op="Conv2D")
    write_pair(folder, "ascend910b/mul", metadata=ascendc("mul"))
    write_akg(folder)
    return folder


def differences(kcache, *paths):
    report = json.loads(kcache("diff", *paths, "--json", status=1).stdout)
    return [(each["name"], each["kind"], each["side"]) for each in report["differences"]]


def test_every_shipped_copy_equals_its_origin(kcache, origin, tmp_path):
    write_all(origin, {"buildPidInfo.json": "[]", "Initialize.info": "{}", "add.lock": ""})
    remote = f"file://{tmp_path}/remote"
    kcache("keygen", "key")
    kcache("add", "origin", "--dir", "added")
    kcache("export", "direct.zip", "--dir", "origin")
    kcache("export", "signed.zip", "--dir", "added", "--compress", "--sign", "key")
    kcache("import", "signed.zip", "--dir", "imported")
    kcache("push", "--dir", "imported", "--remote", remote)
    kcache("pull", "--dir", "pulled", "--remote", remote)
    for copy in ("added", "direct.zip", "signed.zip", "imported", "pulled"):
        assert kcache("diff", "origin", copy).stdout == "4 the same, 0 different\n"
    assert Path("pulled/add.json").read_bytes() != (origin / "add.json").read_bytes()
    assert json.loads(kcache("diff", "direct.zip/deep", "pulled/deep", "--json").stdout) == {
        "same": 1,
        "different": 0,
        "differences": [],
    }


@pytest.mark.parametrize("write, name", [(write_tbe, "add"), (write_akg, "Fused_1")])
def test_built_output_equals_what_the_compiler_wrote(kcache, tmp_path, write, name):
    write(tmp_path / "origin")
    compiler = f"import shutil, sys; shutil.copytree({str(tmp_path / 'origin')!r}, 'kernel_meta'); print('careful')"
    manifest = f'[[kernel]]\nname = "{name}"\nsource = "op.py"\ncommand = ["{sys.executable}", "{{source}}"]'
    write_all(tmp_path, {"kernels.toml": manifest, "op.py": compiler})
    kcache("build", "--out", "out")
    assert kcache("diff", "origin", "out").stdout == "1 the same, 0 different\n"
    assert {"add": "Ascend910A", "Fused_1": "inout"}[name] in kcache("show", name).stdout


CHANGES = {
    "binary": (lambda: write_tbe("copy", binary=b"new", limit=float("nan")), "binary", None, "(.o, 3 bytes)"),
    "launch": (lambda: write_tbe("copy", blockDim=8, limit=float("nan")), "metadata", None, "blockDim is 32 and 8"),
    "key added to a sealed JSON": (
        lambda: edit_json("copy/add.json", lambda document: document.update(coreType="MIX")),
        *("metadata", None, "coreType is absent and 'MIX'"),
    ),
    "info": (lambda: write_tbe("copy", rank=1, limit=float("nan")), "info", None, "SocInfo.deviceId is '0' and '1'"),
    "no info": (lambda: os.unlink("copy/add.info"), "info", None, "the .info is only in the first"),
    "info unreadable": (lambda: (os.unlink("copy/add.info"), os.mkdir("copy/add.info")), "damaged", "b", "add.info"),
    "missing": (lambda: os.unlink("copy/add.json"), "missing", "b", "add: is not in copy"),
    "no kernel": (lambda: Path("copy/add.json").write_text("[]"), "missing", "b", "not a kernel's"),
    "damaged": (lambda: Path("copy/add.o").write_bytes(b""), "damaged", "b", "copy/add.o: sha256 is"),
    "origin damaged": (lambda: os.unlink("origin/add.o"), "damaged", "a", "its binary is missing"),
}


@pytest.mark.parametrize("case", CHANGES)
def test_diff_says_what_differs(kcache, origin, case):
    change, kind, side, words = CHANGES[case]
    kcache("add", "origin", "--dir", "copy")
    change()
    text = kcache("diff", "origin", "copy", status=1).stdout
    assert words in text and text.endswith("\n3 the same, 1 different\n")
    assert differences(kcache, "origin", "copy") == [("add", kind, side)]
    assert differences(kcache, "copy", "origin") == [("add", kind, {"a": "b", "b": "a"}.get(side))]


def test_importing_again_with_replace_mends_an_info(kcache, origin):
    kcache("export", "all.zip", "--dir", "origin")
    kcache("import", "all.zip", "--dir", "copy")
    os.truncate("copy/add.info", 10)
    assert differences(kcache, "all.zip", "copy") == [("add", "info", None)]
    kcache("import", "all.zip", "--dir", "copy", "--replace")
    assert kcache("diff", "all.zip", "copy").stdout == "4 the same, 0 different\n"


def test_extra_files_and_arguments_are_compared(kcache, cache):
    cache.insert("a/k", KernelPack.create("k", b"code", files={"ir": b"1", "log": b""}, args=["out x: int32[1]"]))
    cache.insert("b/k", KernelPack.create("k", b"code", files={"ir": b"2"}, args=["out x: int32[2]"]))
    assert kcache("diff", "cache/a", "cache/b", status=1).stdout.splitlines() == [
        "k: the metadata differs: kcache.args[0] is 'out x: int32[1]' and 'out x: int32[2]'",
        "k: the extra file 'ir' differs",
        "k: the extra file 'log' is only in the first",
        "0 the same, 1 different",
    ]


def test_the_same_damage_on_both_sides_is_a_difference(kcache, origin):
    (origin / "Fused_1.o").write_bytes(b"")
    assert differences(kcache, "origin", "origin") == [("Fused_1", "damaged", "a"), ("Fused_1", "damaged", "b")]


def test_diff_of_single_kernels_and_of_what_is_no_tree(kcache, origin):
    kcache("export", "all.zip", "--dir", "origin")
    shutil.copy("origin/add.json", "origin/renamed.json")
    shutil.copy("origin/add.info", "origin/renamed.info")
    for paths in (("origin/add.o", "all.zip"), ("all.zip", "origin/add.json"), ("all.zip/add", "origin/renamed.json")):
        assert kcache("diff", *paths).stdout == "1 the same, 0 different\n"
    assert "typo: no such file" in kcache("diff", "origin", "typo", status=2).stderr
    Path("cut.zip").write_bytes(Path("all.zip").read_bytes()[:300])
    assert "cut.zip" in kcache("diff", "origin", "cut.zip", status=1).stderr
    with zipfile.ZipFile("outside.zip", "w") as archive:
        archive.writestr("../add.json", "{}")
    os.mkdir("empty")
    assert differences(kcache, "empty", "outside.zip") == [("../add.json", "damaged", "b")]
    assert "there are no kernels in empty or empty" in kcache("diff", "empty", "empty").stderr


def test_names_and_keys_stay_text(kcache):
    write_tbe("a", "k\x1b[2J", **{"\x1b]0;": 1})
    write_tbe("b", "k\x1b[2J", **{"\x1b]0;": 2})
    for result in (kcache("diff", "a", "b", status=1), kcache("add", "a", "b", status=1)):
        assert "\x1b" not in result.output and "\\x1b]0; is" in result.output


def test_ranks_merge_though_each_request_names_its_own_device(kcache):
    ranks = [f"rank_{rank}/kernel_meta" for rank in range(3)]
    for rank, folder in enumerate(ranks):
        write_tbe(folder, rank=rank)
        write_tbe(folder, f"own_{rank}", rank=rank)
    report = json.loads(kcache("add", "--dir", "merged", *ranks, "--json").stdout)
    assert (report["added"], report["present"], report["failed"]) == (4, 2, 0)
    assert differences(kcache, ranks[0], "merged") == [("own_1", "missing", "a"), ("own_2", "missing", "a")]


def test_each_conflict_names_both_sources(kcache, tmp_path):
    write_tbe("rank_0")
    write_tbe("rank_1", binary=b"other")
    write_tbe("rank_2", blockDim=8)
    write_tbe("rank_2", "last")
    ranks = ["rank_0", "rank_1", "rank_2"]
    before = {rank: files_in(rank) for rank in ranks}
    for _ in range(2):  # the second time, the first kernel is there already
        first, second = kcache("add", "--dir", "merged", *ranks, status=1).stderr.splitlines()
        assert first.startswith("kcache: rank_1/add.json: conflicts with rank_0/add.json, which is kept: the binary")
        assert second.startswith("kcache: rank_2/add.json: conflicts with rank_0/add.json")
        assert "blockDim is 8 and 32" in second
    assert differences(kcache, "rank_0", "merged") == [("last", "missing", "a")]
    assert before == {rank: files_in(rank) for rank in ranks}
    (problem,) = json.loads(kcache("add", "--dir", "merged", "rank_1", "--json", status=1).stdout)["problems"]
    assert problem["reason"].startswith(f"rank_1/add.json: conflicts with {tmp_path}/merged/add.json")
    kcache("add", "--dir", "merged", "rank_1", "--replace")
    kcache("diff", "rank_1/add.json", "merged")


@pytest.mark.parametrize("is_sealed", [False, True])
def test_files_of_no_kernel_are_listed_and_export_says_that_it_leaves_them_out(kcache, origin, tmp_path, is_sealed):
    folder = "sealed" if is_sealed else "origin"
    kcache("add", "origin", "--dir", "sealed")
    assert kcache("export", "clean.zip", "--dir", folder).stderr == ""
    others = ["add.cce", "cube_random_buff.o", "deep/conv.lock", "settings.json", "settings.txt"]
    write_all(tmp_path / folder, dict.fromkeys(others, "[]"))
    paths = [f"{folder}/{each}" for each in others]
    *listed, summary = kcache("verify", folder, "--litter").stdout.splitlines()
    assert listed == [f"{path}: belongs to no kernel" for path in paths]
    assert summary.endswith("1 other JSON file skipped, 4 files of no kernel")
    assert kcache("verify", folder).stdout == summary + "\n"
    assert json.loads(kcache("verify", folder, "--litter", "--json").stdout)["litter_files"] == paths
    for command in (["export", "all.zip"], ["push", "--remote", f"file://{tmp_path}/remote"]):
        assert "left out 5 files of no kernel, such as add.cce" in kcache(*command, "--dir", folder).stderr
        assert json.loads(kcache(*command, "--dir", folder, "--json").stdout)["left_out"] == others
    assert not set(others) & set(zipfile.ZipFile("all.zip").namelist())


def test_chip_is_given_wherever_the_kernel_is(kcache, origin, tmp_path):
    remote = ["--remote", f"file://{tmp_path}/remote"]
    kcache("export", "all.zip", "--dir", "origin")
    kcache("push", "--dir", "origin", *remote)
    for place in (["origin"], ["all.zip"], remote):
        chips = {row["name"]: row["target"] for row in json.loads(kcache("ls", *place, "--json").stdout)}
        assert chips == {
            "add": "Ascend910A",
            "deep/conv": "Ascend910A",
            "ascend910b/mul": "ascend910b",
            "Fused_1": None,
        }
    for kernel in (["origin/add.json"], ["all.zip/add"], ["add", *remote]):
        assert "\ntarget     Ascend910A\n" in kcache("show", *kernel).stdout
        assert json.loads(kcache("show", *kernel, "--json").stdout)["target"] == "Ascend910A"


def test_show_marks_what_an_akg_kernel_overwrites(kcache, origin):
    rows = kcache("show", "origin/Fused_1.json").stdout.partition("\ntensors\n")[2].splitlines()
    assert [row.split()[:2] for row in rows] == [["inout", "s"], ["in", "n"], ["out", "r"]]


def test_unknown_operator_suggests_near_names(kcache, origin, tmp_path):
    remote = ["--remote", f"file://{tmp_path}/remote"]
    kcache("add", "origin")
    kcache("push", *remote)
    hint = "there is no operator 'cnv2d'; did you mean 'Conv2D'?"
    for command in (["ls"], ["ls", "--json"], ["rm"], ["prune"], ["push", *remote], ["pull", *remote]):
        assert hint in kcache(*command, "--op", "cnv2d").stderr
    assert hint in kcache("export", "none.zip", "--op", "cnv2d", status=1).stderr
    assert "did you mean 'Conv2D'?" in kcache("ls", "--op", "con").stderr
    assert "found Add, Conv2D, Fused, mul" in kcache("ls", "--op", "zzz").stderr
    assert "no operator" not in kcache("ls", "--op", "conv2d", "--dtype", "int8").stderr
