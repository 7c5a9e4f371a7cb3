"""A small program for each runtime that kcache only watches, as what it imports and what it then does.

Each checks its own result. Those for a GPU compile without one, unless they are in `NEED_A_GPU`.
"""

from support.samples import write_all

PROGRAMS = {
    "warp": (
        "import warp as wp; wp.init()",
        """
@wp.kernel
def twice(x: wp.array(dtype=float)):
    x[wp.tid()] = 2.0 * x[wp.tid()]
x = wp.array([1.0, 2.0], dtype=float, device="cpu")
wp.launch(twice, dim=2, inputs=[x], device="cpu")
assert x.numpy().tolist() == [2, 4]
""",
    ),
    "tinygrad": ("from tinygrad import Tensor", "assert (Tensor([1.0, 2.0], device='CPU') * 2).tolist() == [2, 4]"),
    "taichi": (
        "import taichi as ti; ti.init(arch=ti.cpu)",
        """
@ti.kernel
def twice(x: ti.i32) -> ti.i32:
    return 2 * x
assert twice(2) == 4
""",
    ),
    "tvm_ffi": (
        "import tvm_ffi.cpp",
        """
module = tvm_ffi.cpp.load_inline("ops", cpp_sources="int twice(int x) { return 2 * x; }", functions="twice")
assert module.twice(2) == 4
""",
    ),
    "pytensor": (
        "import pytensor, pytensor.tensor as pt",
        "x = pt.dscalar(); assert pytensor.function([x], 2 * x, mode='C')(2) == 4",
    ),
    "pyopencl": (
        "import pyopencl as cl; context = cl.create_some_context(interactive=False)",
        "assert cl.Program(context, 'kernel void one(global int *x) { *x = 1; }').build().kernel_names == 'one'",
    ),
    "numba_cuda": (
        "from numba import cuda, int32",
        "assert '.version' in cuda.compile_ptx(lambda x: 2 * x, (int32,), device=True, cc=(9, 0))[0]",
    ),
    "cute_dsl": (
        "import os; os.environ['CUTE_DSL_ARCH'] = 'sm_90'\nimport cutlass.cute as cute",
        """
@cute.kernel
def greet():
    cute.printf("hello")
@cute.jit
def launch():
    greet().launch(grid=(1, 1, 1), block=(1, 1, 1))
assert cute.compile(launch) is not None
""",
    ),
    "tilelang": (
        "import tilelang, tilelang.language as T",
        """
@T.prim_func
def twice(x: T.Tensor((32,), "float32")):
    with T.Kernel(1, threads=32):
        for at in T.Parallel(32):
            x[at] = 2 * x[at]
assert "__global__" in tilelang.compile(twice, target={"kind": "cuda", "arch": "sm_90"}).get_kernel_source()
""",
    ),
    "helion": (
        "import torch, helion, helion.language as hl",
        """
@helion.kernel(configs=[helion.Config(block_sizes=[size]) for size in (32, 64)])
def twice(x):
    y = torch.empty_like(x)
    for tile in hl.tile(x.size(0)):
        y[tile] = 2 * x[tile]
    return y
x = torch.arange(256.0, device="cuda")
assert torch.equal(twice(x), 2 * x)
""",
    ),
    "torch_jiterator": (
        "import torch; x = torch.full([4], 2.0, device='cuda')",
        "assert abs(torch.special.zeta(x, x / 2)[0].item() - torch.pi**2 / 6) < 1e-4",
    ),
}
NEED_A_GPU = ("helion", "torch_jiterator")


def write_programs(folder, name):
    """Return a program that only imports the runtime, and one that compiles."""
    imports, work = PROGRAMS[name]
    write_all(folder, {"importing.py": imports, "compiling.py": f"{imports}\n{work}"})
    return folder / "importing.py", folder / "compiling.py"
