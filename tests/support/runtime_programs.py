"""A small program for each runtime, which checks its own result.

`SIZE` stands for a shape or a type, and `FACTOR` and `n.h` for the source.
"""

from support import compiler_programs
from support.samples import write_all

PROGRAMS = {
    "torch": """
import torch._inductor.config
torch._inductor.config.cpp.vec_isa_ok = True    # most probes are left to the test of a whole model
torch._inductor.config.cpp_cache_precompile_headers = False
x = torch.arange(8.0 * SIZE)
torch.testing.assert_close(torch.compile(lambda x: x * FACTOR + 1)(x), x * FACTOR + 1)
""",
    "torch extension": """
import ctypes, os
from torch.utils.cpp_extension import load_inline
source = '#include <assert.h>\\n#include "n.h"\\nextern "C" int answer(int x) { assert(x); return N * SIZE; }'
here = os.path.dirname(__file__)
path = load_inline("ops", source, extra_include_paths=[here], is_python_module=False, no_implicit_headers=True)
assert ctypes.CDLL(path).answer(1) == int(open(here + "/n.h").read().split()[-1]) * SIZE
""",
    "triton": """
import triton, triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
@triton.jit
def fill(x):
    tl.store(x + tl.arange(0, 32 * SIZE), 7001700FACTOR)
assert "7001700FACTOR" in triton.compile(ASTSource(fill, {"x": "*i32"}), target=GPUTarget("cuda", 90, 32)).asm["ptx"]
""",
    "jax": """
import jax, numpy as np
x = np.arange(8.0 * SIZE, dtype=np.float32)
assert (np.asarray(jax.jit(lambda x: x * FACTOR + 1)(x)) == x * FACTOR + 1).all()
""",
    "numba": """
import numba, numpy as np
@numba.njit(cache=True)
def inner(x): return x * FACTOR
@numba.njit(cache=True)
def outer(x): return inner(x) + 1
assert outer(np.int64(3) if SIZE == 1 else 3.0) == 3 * FACTOR + 1
""",
    # With no GPU, CuPy can make LTO-IR and cannot load a kernel.
    "cupy": """
import os
from cupy.cuda import compiler
compiler._get_arch_for_options_for_nvrtc = lambda arch: ("-arch=sm_80", "cubin")
source = '#include "n.h"\\nextern "C" __global__ void fill(int *x) { *x = N * SIZE; }'
assert compiler._compile_module_with_cache(source, ("-I" + os.path.dirname(__file__),), arch="80", to_ltoir=True)
""",
}


def write_program(folder, name, factor=2, size=1):
    if name in compiler_programs.PROGRAMS:
        write_all(folder, compiler_programs.files_of(name, factor, size))
        return folder / "main.py"
    text = PROGRAMS[name].replace("FACTOR", str(factor)).replace("SIZE", str(size))
    write_all(folder, {"program.py": text, "n.h": f"#define N {factor}"})
    return folder / "program.py"
