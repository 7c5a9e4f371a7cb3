"""No key changes by accident. A change on purpose costs everybody one more compile, and belongs in the changelog."""

import pytest

from support.nodes import Node
from support.pinned_keys import pinned_digests
from support.runtime_programs import PROGRAMS
from support.samples import write_all

TRITON = PROGRAMS["triton"].replace("FACTOR", "2").replace("SIZE", "1")
TRITON += """
import types
from triton.runtime import driver
from triton.runtime.build import compile_module_from_src
@triton.jit
def known_by_its_ir(x):
    tl.store(x, getattr(tl, "zeros")((), tl.int32))
triton.compile(ASTSource(known_by_its_ir, {"x": "*i32"}), target=GPUTarget("cuda", 90, 32))
compile_module_from_src('''#include <Python.h>
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "launcher", "", -1};
PyMODINIT_FUNC PyInit_launcher(void) { return PyModule_Create(&module); }''', "launcher")

driver.set_active(types.SimpleNamespace(get_current_target=lambda: types.SimpleNamespace(backend="cpu")))
triton.compiler.compiler.make_backend = lambda target: types.SimpleNamespace(hash=lambda: "a back end")
tuner = triton.autotune([triton.Config({})], key=[], cache_results=True)(fill)
tuner.nargs, tuner.configs_timings = {}, {tuner.configs[0]: 1.0}
tuner.check_disk_cache((1,), tuner.configs, lambda: None)
"""
CUDA_CORE = """
from cuda.core import Program, ProgramOptions
from kernel_cache.integrations.cuda_core import ProgramCache
source = 'extern "C" __global__ void nothing() {}'
Program(source, "c++", ProgramOptions(arch="sm_90")).compile("cubin", cache=ProgramCache())
"""
PYOPENCL = """
import pyopencl as cl
from kernel_cache.integrations.pyopencl import build_program
build_program(cl.create_some_context(False), "kernel void one(global int *x) { *x = ONE; }", "-DONE=1")
"""
SOURCES = {"triton": TRITON, "cuda_core": CUDA_CORE, "pyopencl": PYOPENCL}
SAME_EVERYWHERE = {"group", "files", "sources", "variables"}
PINNED = {
    "triton": {
        "fill": "f861ade8b32b",
        "fill.autotune": "5722daa79a54",
        "known_by_its_ir": "abd13d51d299",
        "launcher": "5b6bc12d9d89",
    },
    "cuda_core": {"cuda_core": "ed4f7666e8ef"},
    "pyopencl": {"one": "6e8a4c43fba6"},
}


@pytest.mark.parametrize("name", PINNED)
def test_each_kind_of_key_keeps_its_digest(tmp_path, opencl, name):
    write_all(tmp_path, {"program.py": SOURCES[name]})
    node = Node(tmp_path / "node")
    node.run(tmp_path / "program.py")
    assert pinned_digests(node.cache, SAME_EVERYWHERE) == PINNED[name]
