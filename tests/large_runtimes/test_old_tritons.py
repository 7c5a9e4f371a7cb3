"""The versions of Triton that have no `knobs`."""

import subprocess
import sys

import pytest

from support.nodes import Node, builds
from support.samples import write_all

PROGRAM = """
import sys, types, triton, triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
assert triton.__version__ == sys.argv[1]
conf = types.ModuleType("conf")
conf.VALUE = tl.constexpr(int(sys.argv[2]))
@triton.jit
def known_by_its_values(x):
    tl.store(x, conf.VALUE)
@triton.jit
def known_by_its_ir(x):
    tl.store(x, getattr(conf, "VALUE"))
for kernel in (known_by_its_values, known_by_its_ir):
    assert sys.argv[2] in triton.compile(ASTSource(kernel, {"x": "*i32"}), target=GPUTarget("cuda", 90, 32)).asm["ptx"]
"""


@pytest.mark.parametrize("version", ["3.2.0", "3.3.1"])
def test_second_node_compiles_only_what_has_changed(tmp_path, version):
    install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-compile", "--target", tmp_path / "old"]
    subprocess.run([*install, f"triton=={version}"], check=True, capture_output=True)
    write_all(tmp_path, {"program.py": PROGRAM})
    first = Node(tmp_path / "first", PYTHONPATH=tmp_path / "old")
    program = (tmp_path / "program.py", version)
    assert builds(first.run(*program, 70017001)) == 2
    second = Node(tmp_path / "second", PYTHONPATH=tmp_path / "old", KCACHE_LAYERS=first.export())
    assert second.run(*program, 70017001, options=["--fail-on-miss"])["triton"]["hits"] == {"layer": 2}
    assert builds(second.run(*program, 70027002)) == 2
