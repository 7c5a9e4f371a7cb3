import json
import os
import pty
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest
from kernel_cache.cli.main import COMMANDS

import kernel_cache

from support.samples import FIXTURES, KCACHE, REPOSITORY, ascendc, digest, files_in, tbe, write_pair


@pytest.fixture
def project(tmp_path):
    shutil.copytree(FIXTURES / "cpu", tmp_path, dirs_exist_ok=True)
    return tmp_path


def test_version(kcache):
    assert kcache("--version").stdout == f"kcache {kernel_cache.__version__}\n"


def test_ls(kcache, tmp_path):
    write_pair(tmp_path / "meta", "算子/add")
    write_pair(tmp_path / "meta", "mul", metadata=ascendc("mul"))
    (tmp_path / "meta/config.json").write_text("{}")
    for path in (tmp_path / "meta").rglob("*.json"):
        os.utime(path, (time.time() - 7300,) * 2)
    assert kcache("ls", "meta").stdout == (
        "NAME      RUNTIME  TARGET     SIZE  USED  BUILT\n"
        "mul       ascendc  aicore  1.4 KiB    2h\n"
        "算子/add  tbe      aicore    420 B    2h\n"
    )  # fmt: skip
    assert [row["entries"] for row in json.loads(kcache("ls", "meta", "--json").stdout)] == [
        ["mul_7", "mul_x"],
        ["add__kernel0"],
    ]


def test_example_directory_and_empty_cache(kcache, root):
    assert kcache("verify", REPOSITORY / "kernel_meta").stdout.startswith("2 ok")
    assert kcache("ls").stderr == f"kcache: there are no kernels in {root}\n"
    assert kcache("verify").stdout == "0 ok (0 B), 0 damaged\n"
    assert kcache("verify", "typo", status=2).stderr == "kcache: typo: no such file or directory\n"


@pytest.mark.parametrize("jobs", [1, 3])
def test_verify_goes_on_after_damage(kcache, tmp_path, jobs):
    for number in range(40):
        write_pair(tmp_path / "meta", f"rank_{number % 2}/k{number}", b"code")
    (tmp_path / "meta/rank_0/k2.o").write_bytes(b"")
    (tmp_path / "meta/buildPidInfo.json").write_text("[]")
    (tmp_path / "meta/lone.o").touch()
    reason = f"meta/rank_0/k2.o: sha256 is e3b0c442…, k2.json says {digest(b'code')[:8]}…; the file is empty"
    summary = "39 ok (156 B), 1 damaged, 1 other JSON file skipped, 1 file of no kernel"
    assert kcache("verify", "meta", "-j", jobs, status=1).stdout == f"{reason}\n{summary}\n"
    report = json.loads(kcache("verify", "meta", "--json", "-j", jobs, status=1).stdout)
    assert (report["ok"], report["damaged"], report["skipped"], report["litter"]) == (39, 1, 1, 1)
    assert report["problems"] == [{"name": "rank_0/k2", "reason": reason}]
    assert kcache("verify", "meta/rank_1", "meta/rank_0/k0.o").stdout.startswith("21 ok")


def test_progress_shows_on_a_terminal_only(tmp_path):
    for number in range(3):
        write_pair(tmp_path, f"k{number}")
    assert subprocess.run([KCACHE, "verify", tmp_path], capture_output=True).stderr == b""
    screen, terminal = pty.openpty()
    subprocess.run([KCACHE, "verify", tmp_path], stdout=subprocess.DEVNULL, stderr=terminal, check=True)
    shown = os.read(screen, 4096)
    os.close(screen)
    os.close(terminal)
    assert b"verifying" in shown


def test_show(kcache, tmp_path):
    path = write_pair(tmp_path, metadata=tbe(limit=float("inf")))
    edge = {"name": "x", "dtype": "float16", "shape": [2, 3], "format": "ND"}
    absent = {"name": "bias", "data_type": 0, "shape": "NULL", "valid": False}
    nodes = [{"type": "Data", "output_desc": [each]} for each in (edge, absent)]
    nodes += [
        {"type": "Neg", "input_desc": [edge], "output_desc": [edge | {"name": "between"}]},
        {"type": "Exp", "input_desc": [edge | {"name": "between"}], "output_desc": [edge | {"name": "y"}]},
    ]
    path.with_suffix(".info").write_text(json.dumps({"job_content": {"op_list": nodes}}))
    assert kcache("show", "add.json").stdout == (
        "name       add\n"
        "path       add.json\n"
        "dialect    tbe\n"
        "processor  aicore\n"
        "binary     .o for Ascend, 109 B\n"
        f"sha256     {tbe()['sha256']}\n"
        "operator   Neg+Exp\n"
        "magic      RT_DEV_BINARY_MAGIC_ELF\n"
        "blocks     32\n"
        "\nentries\n  add__kernel0\n"
        "\ntensors\n  in   x  float16  [2, 3]  ND\n  out  y  float16  [2, 3]  ND\n"
    )
    report = json.loads(kcache("show", "add.o", "--json").stdout, parse_constant=pytest.fail)
    assert report["metadata"]["limit"] == "Infinity"


def test_control_characters_never_reach_the_terminal(kcache, tmp_path):
    name = "a\x1b]0;x\x07\n\x9b\udcff"
    write_pair(tmp_path / "meta", name)
    write_pair(tmp_path / "meta", name + "bad", metadata=tbe(binary=b"other"))
    for arguments, status in [
        (["ls", "meta"], 0),
        (["ls", "meta", "--json"], 0),
        (["verify", "meta"], 1),
        (["show", f"meta/{name}.json"], 0),
        (["add", "meta"], 1),
        (["run", name, "--device", "cpu"], 1),
        (["rm", name], 0),
    ]:
        output = kcache(*arguments, status=status).output
        assert output.replace("\n", "").isprintable()
        assert r"\x07\n" in output or r"\u0007\n" in output


def test_add_and_rm(kcache, tmp_path, root):
    write_pair(tmp_path / "meta", "chip/add").with_suffix(".info").write_text("{}")
    write_pair(tmp_path / "meta", "mul")
    write_pair(tmp_path / "other", "mul", b"other")
    assert kcache("add", "meta").stdout == "2 added (840 B), 0 already there, 0 failed\n"
    assert kcache("add", "meta/mul.json").stdout == "0 added (0 B), 1 already there, 0 failed\n"
    assert "--replace replaces it" in kcache("add", "other", status=1).stderr
    assert json.loads(kcache("add", "other", "--replace", "--json").stdout)["added"] == 1
    (root / "chip/add.c").write_text("mine")
    assert kcache("rm", "--dry-run", "add").stdout == "would remove chip/add\n"
    assert files_in(root) == ["chip/add.c", "chip/add.info", "chip/add.json", "chip/add.o", "mul.json", "mul.o"]
    result = kcache("rm", "mull", "add", status=1)
    assert (result.stdout, result.stderr) == (
        "removed chip/add\n",
        f"kcache: there is no entry 'mull' in {root}; did you mean 'mul'?\n",
    )
    assert files_in(root) == ["chip/add.c", "mul.json", "mul.o"]
    kcache("rm", "../meta/mul", status=2)


def test_build_then_run(kcache, project):
    def counts(*arguments):
        report = json.loads(kcache("build", "--json", *arguments).stdout)
        return report["built"], report["cached"], report["failed"]

    assert [counts(), counts("kernels.toml"), counts("--force")] == [(2, 0, 0), (0, 2, 0), (2, 0, 0)]
    np.save("a.npy", np.arange(6, dtype=">f4"))
    np.save("b.npy", np.ones(6, np.float32))
    assert kcache("run", "add", "a.npy", "b=b.npy", "--out", "results").stdout.startswith(
        "c  float32[6]  1 2 3 4 ...\n"
    )
    assert np.load("results/c.npy").tolist() == [1, 2, 3, 4, 5, 6]
    report = json.loads(kcache("run", "softmax", "rows=2", "temperature=0.5", "--size", 5, "--json").stdout)
    assert (report["outputs"][0]["shape"], report["calls"]) == ([2, 5], 10)
    assert 0 < report["best_seconds"] <= report["median_seconds"]


def test_run_says_what_is_wrong(kcache, project):
    kcache("build")
    np.save("doubles.npy", np.ones(3))
    for arguments, message in [
        (["softmax"], "the scalar 'temperature: float32' needs a value"),
        (["softmax", "temprature=1"], "did you mean 'temperature'"),
        (["softmax", "temperature=hot"], "must be float32, not 'hot'"),
        (["add", "doubles.npy"], "argument 'a' has dtype float64, expected float32"),
        (["add", "add.c"], "add.c: is not a .npy file"),
        (["add", "absent.npy"], "absent.npy: No such file"),
        (["add", "a", "b", "c"], "'c' is one value too many"),
        (["add", "n=-1"], "cannot be -1"),
        (["add", "n=999999999999999999"], "too large to allocate"),
    ]:
        assert message in kcache("run", *arguments, status=2).stderr


def test_label_means_the_build_that_was_used_last(kcache, project, root):
    original = (project / "add.c").read_text()
    for text in (original, original.replace("+ b", "- b"), original):
        for path in root.glob("*.json"):
            os.utime(path, (1, 1))
        (project / "add.c").write_text(text)
        entry = json.loads(kcache("build", "--json").stdout)["kernels"][0]["entry"]
        result = kcache("show", "add")
        assert entry in result.stdout
    assert result.stderr == f"kcache: add has 2 builds; taking the last used, {entry}\n"
    assert entry in kcache("show", entry[:10]).stdout
    assert "there is no entry" in kcache("rm", entry[:5], status=1).stderr
    write_pair(root, "add")
    assert "taking the entry named add, and not a build" in kcache("show", "add").stderr


def test_negative_number_is_a_value(kcache, project):
    kcache("build")
    np.save("x.npy", np.ones((1, 2), np.float32))
    assert "softmax: best" in kcache("run", "softmax", "x.npy", "-0.5").stdout
    assert "No such option" in kcache("run", "softmax", "--sede", status=2).stderr


def test_verify_says_when_it_checked_nothing(kcache, tmp_path):
    write_pair(tmp_path / "real")
    (tmp_path / "tree").mkdir()
    (tmp_path / "tree/rank_0").symlink_to("../real")
    assert kcache("verify", "tree").stderr == (
        "kcache: tree/rank_0: is a link to a folder, which is followed only when it is named\n"
        "kcache: there are no kernels in tree\n"
    )
    assert kcache("verify", "tree/rank_0", "tree/rank_0/").stdout.startswith("1 ok")


def test_out_does_not_replace_a_foreign_kernel(kcache, project):
    before = write_pair(project / "out").read_text()
    assert "kcache did not write" in kcache("build", "--out", "out", status=1).stderr
    assert (project / "out/add.json").read_text() == before


def test_out_is_a_plain_directory_that_needs_no_compiler(kcache, project, monkeypatch):
    kcache("build", "--out", "out")
    assert sorted(os.listdir("out")) == ["add.json", "add.so", "softmax.json", "softmax.so"]
    before = os.stat("out/add.json")
    kcache("build", "--out", "out")
    assert os.path.samestat(before, os.stat("out/add.json"))
    kcache("--dir", "second", "build", "--out", "again")
    assert (project / "again/add.json").read_bytes() == (project / "out/add.json").read_bytes()
    monkeypatch.setenv("PATH", "")
    assert "add: best" in kcache("run", "out/add.json").stdout


def test_failed_kernel_lets_the_others_finish(kcache, project):
    (project / "add.c").write_text("void add(void) { oops }")
    result = kcache("build", status=1)
    assert result.stdout.endswith("1 built, 0 cached, 1 failed\n")
    assert "oops" in result.stderr


def test_bash_completes_commands_and_names(kcache, root, need):
    write_pair(root, "addition")
    script = """eval "$(kcache completion bash)"
    try() {
        COMPREPLY=(); COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1))
        _kcache_completion kcache; echo "${COMPREPLY[@]}"
    }
    try kcache ver; try kcache show add"""
    environment = os.environ | {"PATH": f"{os.path.dirname(KCACHE)}:{os.environ['PATH']}"}
    assert subprocess.check_output([need("bash"), "-c", script], env=environment) == b"verify\naddition\n"


def test_closed_pipe_is_quiet(tmp_path):
    write_pair(tmp_path)
    reading, writing = os.pipe()
    os.close(reading)
    result = subprocess.run([KCACHE, "ls", tmp_path], stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert result.stderr == b""


def test_every_command_starts_without_the_extras():
    program = """if True:
        import sys, click
        sys.modules.update(dict.fromkeys(["cryptography", "redis", "obstore", "pyopencl", "cuda", "triton"]))
        from kernel_cache.cli import main
        context = click.Context(main)
        print(sum(bool(main.get_command(context, name)) for name in main.list_commands(context)))
    """
    assert int(subprocess.check_output([sys.executable, "-c", program])) == len(COMMANDS)
