"""A small program for each runtime of `make test-compilers`, which checks its own result and prints it.

`FACTOR` stands for the source, `SIZE` for a shape, and `N` for what `n.h` defines, which `header()` reads. A kernel for
a GPU cannot run here, so its result is a constant that is looked for in its binary.
"""

import os

_COMMON = """
import os, pathlib
here = os.path.dirname(os.path.abspath(__file__))
def header(): return int(pathlib.Path(here, "n.h").read_text().split()[-1])
def constants_in(binary):
    return [n for n in range(200) if (70017000 + n).to_bytes(4, "little") in binary or b"%d" % (70017000 + n) in binary]
def check(found, wanted):
    assert found == wanted, (found, wanted)
    print("result", found)
"""

_WARP = """
import warp as wp
wp.config.log_level = wp.LOG_WARNING
@wp.func_native('#include "n.h"\\nreturn N;')
def n() -> int: ...
@wp.kernel
def fill(x: wp.array(dtype=int)):
    x[wp.tid()] = 70017000 + FACTOR * 20 + SIZE * 5 + n()
options = wp.ModuleBuildOptions(extra_cpu_include_dirs=[here], extra_cuda_include_dirs=[here])
wp.set_module_options({"extra_build_options": options})
"""
_TILELANG = """
import tilelang, tilelang.language as T
PRELUDE = '#include "n.h"\\nconstexpr int from_header = N;\\n#undef N\\n#define n() from_header\\n'
"""
_EXPORTED = """
#include <tvm/ffi/function.h>
#include "n.h"
int answer() { return A * 20 + B * 5 + N; }
TVM_FFI_DLL_EXPORT_TYPED_FUNC(answer, answer)
"""

PROGRAMS = {
    "warp": _WARP
    + """
x = wp.zeros(2, dtype=int, device="cpu")
wp.launch(fill, dim=2, inputs=[x], device="cpu")
check(x.numpy().tolist(), [70017000 + FACTOR * 20 + SIZE * 5 + header()] * 2)
""",
    "warp for CUDA": _WARP
    + """
import tempfile
folder = tempfile.mkdtemp()
wp.compile_aot_module(fill.module, arch=90, module_dir=folder, use_ptx=True)
binary = next(pathlib.Path(folder).glob("*.ptx")).read_bytes()
check(constants_in(binary), [FACTOR * 20 + SIZE * 5 + header()])
""",
    "warp with tiles": """
import tempfile, warp as wp
wp.config.log_level = wp.LOG_WARNING
wp.set_module_options({"enable_backward": False})
SIDE = wp.constant(8 * SIZE)
@wp.kernel
def square(x: wp.array2d(dtype=float), y: wp.array(dtype=int)):
    tile = wp.tile_load(x, shape=(SIDE, SIDE))
    wp.tile_store(x, wp.tile_matmul(tile, tile))
    y[0] = 70017000 + FACTOR * 20 + SIZE * 5
folder = tempfile.mkdtemp()
wp.compile_aot_module(square.module, arch=90, module_dir=folder, use_ptx=False)
binary = next(pathlib.Path(folder).glob("*.cubin")).read_bytes()
check(constants_in(binary), [FACTOR * 20 + SIZE * 5])
""",
    "tinygrad with its other compilers": """
import importlib.util
libraries = os.path.join(importlib.util.find_spec("nvidia.cu13").submodule_search_locations[0], "lib")
os.environ |= {"NVRTC_PATH": libraries + "/libnvrtc.so.13", "NVJITLINK_PATH": libraries + "/libnvJitLink.so.13"}
from tinygrad.runtime.support.compiler_cuda import NVPTXCompiler, NVRTCCompiler
from tinygrad.runtime.support.compiler_llvm import CPULLVMCompiler
source = 'extern "C" __global__ void fill(int *x) { *x = 70017000 + FACTOR * 20 + SIZE * 5; }'
ptx = NVRTCCompiler("sm_90").compile_cached(source)
cubin = NVPTXCompiler("sm_90").compile_cached(ptx.decode().rstrip("\\0"))
code = "define i32 @n() { ret i32 %d }" % (70017000 + FACTOR * 20 + SIZE * 5)
for binary in (ptx, cubin, CPULLVMCompiler([os.uname().machine, "native"]).compile_cached(code)):
    check(constants_in(binary), [FACTOR * 20 + SIZE * 5])
""",
    "tinygrad": """
from tinygrad import Device, Tensor
check((Tensor([1, 2] * SIZE, device="CPU") * FACTOR).tolist(), [FACTOR, 2 * FACTOR] * SIZE)
os.environ["CPATH"] = here
binary = Device["CPU"].compiler.compile_cached("#include <n.h>\\nint n() { return 70017000 + N; }")
check(constants_in(binary), [header()])
""",
    "tvm_ffi": """
import tvm_ffi.cpp
source = '#include <assert.h>\\n#include "n.h"\\n'
source += 'int answer(int x) { assert(x); return x * FACTOR * 20 + SIZE * 5 + N; }'
module = tvm_ffi.cpp.load_inline("ops", cpp_sources=source, functions="answer", extra_include_paths=[here])
check(module.answer(1), FACTOR * 20 + SIZE * 5 + header())
""",
    "tilelang": _TILELANG
    + """
@T.prim_func
def fill(x: T.Tensor((32 * SIZE,), "int32")):
    with T.Kernel(1, threads=32, prelude=PRELUDE):
        for at in T.Parallel(32 * SIZE):
            x[at] = 70017000 + FACTOR * 20 + SIZE * 5 + T.call_extern("int32", "n")
kernel = tilelang.compile(fill, target={"kind": "cuda", "arch": "sm_90"}, compile_flags=["-I" + here])
binary = pathlib.Path(kernel._tilelang_cache_path, "executable.so").read_bytes()
check(constants_in(binary), [FACTOR * 20 + SIZE * 5 + header()])
""",
    "tilelang for the CPU": _TILELANG
    + """
import torch
@T.prim_func
def scale(x: T.Tensor((4 * SIZE,), "int32")):
    with T.Kernel(1):
        for at in T.serial(4 * SIZE):
            x[at] = x[at] * FACTOR
x = torch.ones(4 * SIZE, dtype=torch.int32)
tilelang.compile(scale, target="c", target_host="c", execution_backend="cython")(x)
check(x.tolist(), [FACTOR] * 4 * SIZE)
""",
    "cute_dsl": """
os.environ["CUTE_DSL_ARCH"] = "sm_90"
import io, cutlass, cutlass.cute as cute
@cute.kernel
def show():
    cute.printf("%d", cutlass.Int32(70017000 + FACTOR * 20 + SIZE * 5))
@cute.jit
def launch():
    show().launch(grid=(SIZE, 1, 1), block=(1, 1, 1))
written = io.BytesIO()
cute.compile(launch).ir_module.operation.write_bytecode(written)
check(constants_in(written.getvalue()), [FACTOR * 20 + SIZE * 5])
""",
    "cute_dsl on the host": """
os.environ["CUTE_DSL_ARCH"] = "sm_90"
import numpy as np, cutlass.cute as cute
@cute.jit
def scale(x: cute.Tensor):
    for at in range(4 * SIZE):
        x[at] = x[at] * FACTOR
x = np.ones(4 * SIZE, np.int32)
scale(cute.runtime.from_dlpack(x))
check(x.tolist(), [FACTOR] * 4 * SIZE)
""",
    # A launch needs a GPU, so this links in the way that a launch does. A stand-in names the device.
    "numba_cuda": """
from numba import cuda, int32, void
from numba.cuda.cudadrv import devices, driver
from types import SimpleNamespace
context = SimpleNamespace(device=SimpleNamespace(compute_capability=(9, 0), id=0))
devices.get_context = cuda.api.current_context = lambda *_: context
cuda.config.CUDA_NVRTC_EXTRA_SEARCH_PATHS = here
n = cuda.declare_device("n", int32())
# numba-cuda hands the compiler a kernel's callees in an order that follows their addresses.
one, two, three, four = (cuda.jit(device=True)(each) for each in (lambda: 1, lambda: 2, lambda: 3, lambda: 4))
def fill(x):
    x[0] = 70017000 + FACTOR * 20 + SIZE * 5
    x[1] = n()
    x[2] = one() + two() + three() + four()
linker = driver._Linker(cc=(9, 0), lto=True)
linker.add_ltoir(cuda.compile(fill, void(int32[::1]), cc=(9, 0), device=False, abi="numba", output="ltoir")[0])
linker.add_cu('#include "n.h"\\nextern "C" __device__ int n(int *x) { *x = 70017000 + N; return 0; }', "n.cu")
check(constants_in(linker.complete().code), [header(), FACTOR * 20 + SIZE * 5])
assert "LTOIR" in linker.info_log
""",
    # With no GPU, Helion can search only in the interpreter of JAX's Pallas.
    "helion": """
os.environ |= {"HELION_PALLAS_INTERPRET": "1", "JAX_PLATFORMS": "cpu"}
import torch, helion, helion.language as hl
from helion.autotuner import FiniteSearch, LocalAutotuneCache
def search(kernel, arguments, **options):
    return LocalAutotuneCache(FiniteSearch(kernel, arguments, [helion.Config(block_sizes=[n]) for n in (128, 256)]))
@helion.kernel(backend="pallas", autotuner_fn=search)
def scale(x):
    y = torch.empty_like(x)
    for tile in hl.tile(x.size(0)):
        y[tile] = x[tile] * FACTOR
    return y
check(scale(torch.ones(256 * SIZE)).sum().item(), 256 * SIZE * FACTOR)
""",
    "sglang": """
from sglang.kernels.jit.utils import load_jit
flags = ["-DA=FACTOR", "-DB=SIZE"]
module = load_jit("ops", cpp_files=[here + "/ops.cpp"], extra_cflags=flags, header_only=False)
check(module.answer(), FACTOR * 20 + SIZE * 5 + header())
""",
}
RUNTIMES = sorted({name.split()[0] for name in PROGRAMS})
# `make test-compilers` names them all. CI has only these few, since the others pin versions of their own.
ASKED = os.environ.get("COMPILERS", "").split()
CHOSEN = [name for name in PROGRAMS if name.split()[0] in ASKED] or ["warp", "tinygrad", "tvm_ffi"]


def files_of(name, factor=2, size=1, header=2):
    """Return a program's files by name."""
    text = _COMMON + PROGRAMS[name].replace("FACTOR", str(factor)).replace("SIZE", str(size))
    return {"main.py": text, "n.h": f"#define N {header}", "ops.cpp": _EXPORTED}
