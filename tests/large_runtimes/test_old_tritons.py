"""The versions of Triton that have no `knobs`."""

import subprocess
import sys

import pytest

from support.nodes import Node, builds
from support.samples import write_all

PROGRAM = """
import sys, triton, triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
assert triton.__version__ == sys.argv[1]
@triton.jit
def double(x):
    tl.store(x, 2 * tl.load(x))
assert triton.compile(ASTSource(double, {"x": "*fp32"}), target=GPUTarget("cuda", 90, 32)).asm["cubin"]
"""


@pytest.mark.parametrize("version", ["3.2.0", "3.3.1"])
def test_second_node_compiles_nothing(tmp_path, version):
    install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-compile", "--target", tmp_path / "old"]
    subprocess.run([*install, f"triton=={version}"], check=True, capture_output=True)
    write_all(tmp_path, {"program.py": PROGRAM})
    first = Node(tmp_path / "first", PYTHONPATH=tmp_path / "old")
    assert builds(first.run(tmp_path / "program.py", version)) == 1
    second = Node(tmp_path / "second", PYTHONPATH=tmp_path / "old", KCACHE_LAYERS=first.export())
    assert second.run(tmp_path / "program.py", version, options=["--fail-on-miss"])["triton"]["hits"] == {"layer": 1}
