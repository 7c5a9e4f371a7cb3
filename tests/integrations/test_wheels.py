"""CPU kernels after the real auditwheel, patchelf and strip, and libraries that are found through $ORIGIN."""

import csv
import json
import os
import shutil
import sys
import zipfile
from base64 import urlsafe_b64encode
from functools import partial
from hashlib import sha256
from pathlib import Path

import pytest
from elftools.elf.elffile import ELFFile

from kernel_cache import KernelMeta, KernelPack, LoadError

from support.processes import run_with_kcache
from support.samples import FIXTURES, KCACHE, akg_cpu, compile_c, edit_json, write_pair

SOURCE = """
#include <stdlib.h>
static const int table[] = {40, 41, 42};
__thread int calls;
int offset = 1, zeros[100];
void answer(int *x) { *x = table[offset + atoi("1") + zeros[calls++]] + (getenv("NEVER_SET") != 0); }
"""
USE = """
import os, numpy, example_ops
scale = example_ops.kernels["scale_double"]
print(scale(numpy.ones(1000)).sum(), len(os.listdir("/proc/self/task")))
print(*{line.split(None, 5)[5].strip() for line in open("/proc/self/maps") if "libgomp" in line}, flush=True)
if os.fork() == 0:
    print(scale(numpy.ones(1000)).sum(), flush=True)
    os._exit(0)
os.wait()
"""


@pytest.fixture(autouse=True)
def tools_of_this_environment(monkeypatch):
    monkeypatch.setenv("PATH", f"{os.path.dirname(KCACHE)}:{os.environ['PATH']}")


run = partial(run_with_kcache, timeout=120)


def put(folder, binary, name="answer", **options):
    pack = KernelPack.create(name, binary, ".so", {"kernelName": "answer"}, args=["out x: int32[1]"], **options)
    write_pair(folder, name, binary, suffix=".so").write_bytes(pack.raw)
    return pack


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def flip(path, section, at=0):
    with open(path, "r+b") as file:
        file.seek(ELFFile(file).get_section_by_name(section)["sh_offset"] + at)
        byte = file.read(1)[0]
        file.seek(-1, os.SEEK_CUR)
        file.write(bytes([byte ^ 1]))


def test_openmp_kernel_ships_in_a_manylinux_wheel(kcache, need, tmp_path):
    need("patchelf")
    project = shutil.copytree(FIXTURES / "setuptools", "project")
    run(sys.executable, "-c", "from setuptools import build_meta; build_meta.build_wheel('../dist')", cwd=project)
    run(need("auditwheel"), "repair", "--strip", *Path("dist").iterdir())
    (wheel,) = Path("wheelhouse").glob("*-manylinux*.whl")
    assert "if strip or auditwheel rewrote it, run 'kcache reseal'" in kcache("verify", wheel, status=1).stdout
    assert kcache("reseal", wheel).stdout == "1 resealed, 0 unchanged, 0 refused\n"
    resealed = wheel.read_bytes()
    assert kcache("reseal", wheel).stdout == "0 resealed, 1 unchanged, 0 refused\n"
    assert (wheel.read_bytes(), os.listdir("wheelhouse")) == (resealed, [wheel.name])
    with zipfile.ZipFile(wheel) as archive:
        files = {name: archive.read(name) for name in archive.namelist() if not name.endswith("/")}
    rows = csv.reader(files.pop("example_ops-1.0.dist-info/RECORD").decode().splitlines())
    assert {name: (digest, int(size)) for name, digest, size in rows if digest} == {
        name: ("sha256=" + urlsafe_b64encode(sha256(data).digest()).decode().rstrip("="), len(data))
        for name, data in files.items()
    }
    # The kernel is in a wheel that is not installed, so no folder holds its OpenMP.
    refusal = run(KCACHE, "run", f"{wheel}/example_ops/kernel_meta/ops", "--entry", "scale_float", status=1)
    assert "libgomp-" in refusal and "install or unpack it" in refusal

    site = tmp_path / "fresh site"
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--target", site, wheel)
    (vendored,) = site.glob("example_ops.libs/libgomp-*")
    variables = {"PYTHONPATH": str(site), "OMP_NUM_THREADS": "5", "OPENBLAS_NUM_THREADS": "1", "PATH": "/absent"}
    variables |= {"HOME": str(tmp_path), "PYTHONWARNINGS": "ignore"}
    assert run(sys.executable, "-c", USE, env=variables).splitlines() == ["2000.0 5", str(vendored), "2000.0"]
    flip(site / "example_ops/kernel_meta/ops.so", ".text")
    assert "DamagedError" in run(sys.executable, "-c", USE, env=variables, status=1)


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
@pytest.mark.parametrize(
    "tools",
    [
        ["strip"],
        ["strip --strip-debug --remove-section=.comment"],
        ["patchelf --set-rpath $ORIGIN/libs --add-needed libm.so.6 --set-soname answer.so"],
        ["strip --strip-unneeded", "patchelf --force-rpath --set-rpath $ORIGIN/" + "long/" * 200, "strip"],
    ],
)
def test_rewritten_library_is_resealed_and_runs(kcache, manager, need, compiler, tools):
    before = put("built/cpu", compile_c(SOURCE, "-g", compiler=need(compiler)), files={"ir": b"text"})
    Path("built/cpu/answer.files").mkdir(), Path("built/cpu/answer.files/ir").write_bytes(b"text")
    shutil.copytree("built", "shipped")
    for tool, *flags in map(str.split, tools):
        run(need(tool), *flags, "shipped/cpu/answer.so")
    report = json.loads(kcache("reseal", "shipped", "--original", "built", "--json").stdout)
    assert report == {"resealed": ["shipped/cpu/answer"], "unchanged": 0, "problems": []}
    after = KernelMeta("shipped")["answer"]
    assert after.sha256 != before.sha256 and manager.load(after)()[0] == 42
    assert os.listdir("shipped") == ["cpu"]


@pytest.mark.parametrize(
    ("section", "at", "blamed"),
    [
        (".text", 9, "section .text"),
        (".rodata", 0, "section .rodata"),
        (".data", 8, "section .data"),
        (".rela.dyn", 16, "section .rela.dyn"),
        (".dynsym", 32, "section .dynsym"),
        (".dynstr", 2, "section .dynsym"),
        (".gnu.version_r", 16, "section .gnu.version_r"),
        (".dynamic", 16 * 4 + 8, "dynamic section"),
    ],
)
def test_one_flipped_bit_is_refused_and_nothing_changes(kcache, need, section, at, blamed):
    binary = compile_c(SOURCE)
    put("built", binary), put("shipped", binary), put("shipped", binary, "bad")
    run(need("strip"), "shipped/answer.so", "shipped/bad.so")
    flip("shipped/bad.so", section, at)
    before = contents("shipped")
    result = kcache("reseal", "shipped", "--original", "built", status=1)
    assert result.stderr == f"kcache: shipped/bad.so: cannot be resealed: its {blamed} differs from the original's\n"
    assert contents("shipped") == before


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda: os.truncate("shipped/answer.so", 5000), "it is cut short"),
        (lambda: Path("shipped/answer.so").write_text("text"), "it is not a 64-bit shared library"),
        (lambda: Path("shipped/answer.so").write_bytes(compile_c(SOURCE.replace("42", "43"))), ".rodata differs"),
        (lambda: os.unlink("shipped/answer.so"), "its binary is missing"),
        (lambda: edit_json("shipped/answer.json", lambda each: each.update(kernelName="x")), "metadata was changed"),
        (lambda: flip("built/answer.so", ".text"), "is not in built; name the wheel or directory"),
    ],
)
def test_other_damage_is_refused(kcache, need, harm, message):
    put("built", compile_c(SOURCE))
    shutil.copytree("built", "shipped")
    run(need("strip"), "shipped/answer.so")
    harm()
    assert message in kcache("reseal", "shipped", "--original", "built", status=1).stderr


def test_key_and_signature_are_dropped_and_foreign_json_stays_foreign(kcache, need):
    kcache("build", FIXTURES / "cpu")
    kcache("keygen", "key"), kcache("export", "signed.zip", "add", "--sign", "key")
    assert "is neither a directory nor a wheel" in kcache("reseal", "signed.zip", status=2).stderr
    zipfile.ZipFile("signed.zip").extractall("shipped")
    (name,) = KernelMeta("shipped")
    assert {"key", "signed_by"} <= KernelMeta("shipped")[name].member.keys()
    library = compile_c(SOURCE)
    for folder in ("shipped", "akg"):
        write_pair(folder, "fused", library, akg_cpu("fused", library, b""), ".so")
    run(need("strip"), *Path("shipped").glob("*.so"))
    result = kcache("reseal", "shipped", "--original", "signed.zip", "--original", "akg")
    assert result.stderr == f"kcache: shipped/{name}: is no longer signed\n"
    assert not {"key", "signed_by"} & KernelMeta("shipped")[name].member.keys()
    assert KernelMeta("shipped")["fused"].metadata == akg_cpu("fused", Path("shipped/fused.so").read_bytes(), b"")


@pytest.mark.parametrize(
    ("folder", "rpath"),
    [
        ("plain", "--enable-new-dtags,-rpath,/absent:${ORIGIN}/../libs"),
        ("a:b $LIB é", "--disable-new-dtags,-rpath,$ORIGIN/../libs"),
    ],
)
def test_origin_is_the_packs_folder(manager, tmp_path, folder, rpath):
    # Neither library has a soname, and the names are this test's own, since libraries stay loaded.
    libs, tag = tmp_path / folder / "libs", os.urandom(4).hex()
    libs.mkdir(parents=True)
    (libs / f"libdeep{tag}.so").write_bytes(compile_c("int deep(void) { return 40; }"))
    helper = "int deep(void); int helper(void) { return deep() + 2; }"
    (libs / f"libhelper{tag}.so").write_bytes(compile_c(helper, f"-L{libs}", f"-ldeep{tag}", "-Wl,-rpath,$ORIGIN"))
    source = "int helper(void); void answer(int *x) { *x = helper(); }"
    in_memory = put(libs.with_name("kernel_meta"), compile_c(source, f"-L{libs}", f"-lhelper{tag}", f"-Wl,{rpath}"))
    with pytest.raises(LoadError, match=rf"libhelper{tag}.so: cannot open .*its rpath has \$ORIGIN"):
        manager.load(in_memory)
    assert manager.load(KernelMeta(libs.with_name("kernel_meta"))["answer"])()[0] == 42
    (stack,) = [line for line in Path("/proc/self/maps").read_text().splitlines() if line.endswith("[stack]")]
    assert " rw-p " in stack


def test_library_beside_a_signed_kernel_is_not_loaded(kcache, manager, tmp_path):
    name = f"libhelper{os.urandom(4).hex()}.so"
    Path(name).write_bytes(compile_c("int helper(void) { return 1; }"))
    source = "int helper(void); void answer(int *x) { *x = helper(); }"
    put("built", compile_c(source, f"-L{tmp_path}", f"-l:{name}", "-Wl,-rpath,$ORIGIN"))
    kcache("keygen", "key"), kcache("--dir", "built", "export", "signed.zip", "--sign", "key")
    zipfile.ZipFile("signed.zip").extractall("layer")
    shutil.move(name, "layer")
    with pytest.raises(LoadError, match=f"{name}: cannot open"):
        manager.load(KernelMeta("layer", trusted_keys=["key.pub"])["answer"])
    assert manager.load(KernelMeta("layer")["answer"])()[0] == 1
