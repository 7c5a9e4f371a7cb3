"""No key changes by accident. A change on purpose costs everybody one more compile, and belongs in the changelog."""

import pytest

from support.pinned_keys import pinned_digests
from support.runtime_programs import write_program
from support.samples import FIXTURES, write_all

GUFUNC = """
import numba, numpy as np
@numba.guvectorize(["(int64[:], int64[:])"], "(n)->(n)", cache=True)
def copy(x, out): out[:] = x
"""
PROBE = """
from torch._inductor.cpu_vec_isa import VecAVX2
assert VecAVX2().check_build('extern "C" void __avx_chk_kernel() {}')
"""
SAME_EVERYWHERE = {"variant", "code", "processes", "module", "signature", "layout", "asserts"}
PINNED = {
    "torch": {
        "torch_autograd": "59ae1e2f44f9",
        "torch_cpp": "6b2cd23555b2",
        "torch_graph": "a93122a3d617",
        "torch_headers": "a84c8b924381",
    },
    "torch probe": {"torch_probe": "ef2455dc285c"},
    "torch autotune": {"double": "2b44775e7431", "torch_autotune": "eabf38343483"},
    "jax": {"jit__lambda": "b2a01bb2c339"},
    "numba": {"program.inner": "ad86e691213c", "program.outer": "ffd035075b77"},
    "numba gufunc": {"guf-gufunc.copy": "7593b1275e01", "gufunc.copy": "d359e614aa6d"},
    "cupy": {"fill": "fd1ba700deb3"},
}


@pytest.mark.parametrize("name", PINNED)
def test_each_kind_of_key_keeps_its_digest(node, tmp_path, name):
    write_all(tmp_path, {"gufunc.py": GUFUNC, "probe.py": PROBE})
    others = {
        "torch probe": [tmp_path / "probe.py"],
        "torch autotune": [FIXTURES / "runtimes/inductor_triton.py", "cold"],
        "numba gufunc": [tmp_path / "gufunc.py"],
    }
    one = node()
    one.run(*others.get(name) or [write_program(tmp_path, name)])
    # CuPy's files are the program's own. torch's are the headers that this processor needs.
    digests = pinned_digests(one.cache, SAME_EVERYWHERE | ({"files"} if name == "cupy" else set()))
    if name != "torch probe":
        digests.pop("torch_probe", None)  # whether torch probes, and with what code, depends on the processor
    assert digests == PINNED[name]
