import json
import os
import shutil
import sys
import venv

import pytest

from kernel_cache import CompileError, Kernel, KernelPack
from kernel_cache.compiler.build import build_kernel

from support.samples import answer_source, files_in, script, source_kernel, write_all

# Stands in for a TBE style compiler: it writes a pair and its request under kernel_meta/, under its own name.
PAIR_WRITER = """
import hashlib, json, os, pathlib, sys
binary = b"".join(open(path, "rb").read() for path in sys.argv[1:]) + os.environ.get("SOC", "").encode()
folder = pathlib.Path("kernel_meta")
folder.mkdir()
(folder / "op_123.o").write_bytes(binary)
(folder / "op_123.info").write_text('{"op_info": {}}')
(folder / "op_123.json").write_text(json.dumps({
    "binFileName": "op_123", "binFileSuffix": ".o", "blockDim": 8, "kernelName": "op_123__kernel0",
    "magic": "RT_DEV_BINARY_MAGIC_ELF", "sha256": hashlib.sha256(binary).hexdigest(),
}))
"""


def test_any_compiler_with_a_depfile(manager, cache, tmp_path):
    template = ["cc", "-shared", "{flags}", "-D{defines}", "-I{include_dirs}", "-MD", "-MF", "{depfile}", "{source}"]
    options = {"flags": ["-O1", "-fPIC"], "defines": {"A": 10, "B": "1 + 0"}, "include_dirs": [tmp_path / "inc"]}
    source = answer_source("A + B + N", "#include <n.h>")
    kernel = source_kernel(tmp_path, source, command=[*template, "-o{output}"], outputs=["{name}.so"], **options)
    seen = []
    for value in (100, 100, 200):
        write_all(tmp_path, {"inc/n.h": f"#define N {value}"})
        build = build_kernel(kernel, cache)
        seen.append((manager.load(build.pack)()[0], build.compiled))
    assert seen == [(111, True), (111, False), (211, True)]


def test_includes_are_followed_where_there_is_no_depfile(manager, tmp_path):
    command = ["cc", "-shared", "-Iinc", "{source}", "-o", "{output}"]
    kernel = source_kernel(tmp_path, answer_source("N", "#include <n.h>"), command=command, outputs=["k.so"])
    for value in (1, 2):
        write_all(tmp_path, {"inc/n.h": f"#define N {value}"})
        assert manager.load(kernel)()[0] == value


def test_pair_that_a_tbe_style_compiler_writes(kcache, tmp_path, monkeypatch):
    manifest = f"""[[kernel]]
    source = "op.dsl"
    command = ["{sys.executable}", "compile.py", "{{source}}", "{{inputs}}"]
    inputs = ["table.txt"]
    env = ["SOC"]"""
    write_all(tmp_path, {"kernels.toml": manifest, "compile.py": PAIR_WRITER, "op.dsl": "op;", "table.txt": "1;"})

    def build():
        built = json.loads(kcache("build", "--out", "out", "--json").stdout)["built"]
        return built, KernelPack.load("out/op.json").binary

    assert [build(), build()] == [(1, b"op;1;"), (0, b"op;1;")]
    info = KernelPack.load("out/op.json").json_info
    assert (info.dialect, info.block_dim, info.kernel_name) == ("tbe", 8, "op_123__kernel0")
    assert files_in("out") == ["op.info", "op.json", "op.o"]
    write_all(tmp_path, {"table.txt": "2;"})
    assert build() == (1, b"op;2;")
    monkeypatch.setenv("SOC", "910B")
    assert build() == (1, b"op;2;910B")
    write_all(tmp_path, {"compile.py": PAIR_WRITER.replace('b"".join', 'b"+".join')})
    assert build() == (1, b"op;+2;910B")


def test_extra_outputs_and_text_that_stays_text(cache, tmp_path):
    compiler = script(tmp_path / "compile", 'printf %s "$1" > out/k.spv; echo listing > k.lst')
    kernel = source_kernel(tmp_path, "", "k.glsl", command=[compiler, "$(id); {{x}} *"], outputs=["out/k.spv", "k.lst"])
    pack = build_kernel(kernel, cache).pack
    assert (pack.binary, pack.suffix, pack.files) == (b"$(id); {x} *", ".spv", {"k.lst": b"listing\n"})


def test_depfile_of_real_paths_does_not_tie_another_checkout_to_this_one(cache, tmp_path):
    body = 'data=$(realpath "$(dirname "$1")/data"); cp "$data" k.bin; echo "k.bin: $data" > "$2"'
    command = [script(tmp_path / "compile", body), "{source}", "{depfile}"]
    for checkout in ("one", "two"):
        write_all(tmp_path / checkout, {"k.dsl": "", "data": checkout})
        kernel = Kernel.from_file("k.dsl", command=command, outputs=["k.bin"], root=tmp_path / checkout)
        assert build_kernel(kernel, cache).pack.binary == checkout.encode()


@pytest.mark.parametrize(
    ("body", "outputs", "message"),
    [
        ("echo 'line 3: no such op'; exit 4", [], "compile failed with status 4\nline 3: no such op"),
        ("kill -SEGV $$", [], "was killed by signal 11"),
        ("true", ["k.o"], "succeeded but did not write k.o"),
        ("true", [], "should write one JSON and binary pair, and wrote none"),
        ("""echo '{"kernelName": "k", "magic": "m"}' > k.json""", [], "k.json: has no sha256"),
    ],
)
def test_failure_stores_nothing(cache, root, tmp_path, body, outputs, message):
    kernel = source_kernel(tmp_path, "", "k.dsl", command=[script(tmp_path / "compile", body)], outputs=outputs)
    with pytest.raises(CompileError, match=message):
        build_kernel(kernel, cache)
    assert files_in(root) == []


PYTHON_COMPILER = """
import os, pathlib, site_tables
try:
    from plugin import EXTRA
except ImportError:
    EXTRA = ""
tiles = sorted(os.listdir(pathlib.Path(__file__).with_name("tiles")))
pathlib.Path("k.bin").write_text(site_tables.SOC + EXTRA + os.environ.get("LEVEL", "") + "".join(tiles))
"""


def test_compiler_in_python_from_any_checkout_and_virtual_environment(cache, tmp_path, monkeypatch):
    def set_up(name):
        venv.create(tmp_path / name / "env", symlinks=True)
        (packages,) = (tmp_path / name).glob("env/lib/python*/site-packages")
        write_all(packages, {"site_tables.py": 'SOC = "910"'})
        write_all(tmp_path / name / "ops", {"compile.py": PYTHON_COMPILER, "tiles/a": "", "k.dsl": ""})
        command = [tmp_path / name / "env/bin/python", "compile.py"]
        return packages, Kernel.from_file("k.dsl", command=command, outputs=["k.bin"], root=tmp_path / name / "ops")

    def build():
        result = build_kernel(kernel, cache)
        return result.pack.binary.decode(), result.compiled

    _, kernel = set_up("one")
    assert build() == ("910a", True)
    shutil.rmtree(tmp_path / "one")
    packages, kernel = set_up("deeper/two")
    monkeypatch.setenv("RANK", "3")
    write_all(tmp_path / "deeper/two/ops", {"notes.txt": "", "out/old": ""})
    assert build() == ("910a", False)
    write_all(packages, {"site_tables.py": 'SOC = "310"'})
    assert build() == ("310a", True)
    write_all(tmp_path / "deeper/two/ops", {"plugin.py": 'EXTRA = "+"'})
    assert build() == ("310+a", True)
    write_all(tmp_path / "deeper/two/ops", {"tiles/b": ""})
    assert build() == ("310+ab", True)
    monkeypatch.setenv("LEVEL", "2")
    assert [build(), build()] == [("310+2ab", True), ("310+2ab", False)]


def test_interpreter_that_is_found_on_path(cache, tmp_path, monkeypatch):
    write_all(tmp_path, {"compile": "#!/usr/bin/env python3\nimport soc\nopen('k.bin', 'w').write(soc.NAME)"})
    (tmp_path / "compile").chmod(0o755)
    kernel = source_kernel(tmp_path / "ops", "", "k.dsl", command=[tmp_path / "compile"], outputs=["k.bin"])
    seen = []
    for name, soc in [("one", "910"), ("two", "310"), ("three", "910")]:
        venv.create(tmp_path / name, symlinks=True)
        write_all(next((tmp_path / name).glob("lib/python*/site-packages")), {"soc.py": f"NAME = '{soc}'"})
        with monkeypatch.context() as patch:
            patch.setenv("PATH", f"{tmp_path / name}/bin:{os.environ['PATH']}")
            build = build_kernel(kernel, cache)
        seen.append((build.pack.binary, build.compiled))
    assert seen == [(b"910", True), (b"310", True), (b"910", False)]


def test_file_that_a_tool_finds_by_climbing_out_of_the_project(cache, tmp_path):
    command = [script(tmp_path / "compile", 'cp "$(dirname "$(dirname "$(realpath "$1")")")/data" k.bin'), "{source}"]
    for checkout in ("one", "two"):
        write_all(tmp_path / checkout, {"ops/k.dsl": "", "data": checkout})
        kernel = Kernel.from_file("k.dsl", command=command, outputs=["k.bin"], root=tmp_path / checkout / "ops")
        assert build_kernel(kernel, cache).pack.binary == checkout.encode()


def test_tool_that_spells_out_one_checkout_reads_that_one_from_any(cache, tmp_path):
    command = [script(tmp_path / "compile", f"cp {tmp_path}/one/data k.bin")]
    for checkout, data in (("one", "first"), ("two", "second")):
        write_all(tmp_path, {f"{checkout}/k.dsl": "", f"{checkout}/data": "first"})
        write_all(tmp_path, {"one/data": data})
        kernel = Kernel.from_file("k.dsl", command=command, outputs=["k.bin"], root=tmp_path / checkout)
        assert build_kernel(kernel, cache).pack.binary == data.encode()
