"""A small program for each runtime that kcache only watches, as what it imports and what it then does.

Each checks its own result. Those in `NEED_A_GPU` cannot compile without one.
"""

from support.samples import write_all

PROGRAMS = {
    "taichi": (
        "import taichi as ti; ti.init(arch=ti.cpu)",
        """
@ti.kernel
def twice(x: ti.i32) -> ti.i32:
    return 2 * x
assert twice(2) == 4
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
    "torch_jiterator": (
        "import torch; x = torch.full([4], 2.0, device='cuda')",
        "assert abs(torch.special.zeta(x, x / 2)[0].item() - torch.pi**2 / 6) < 1e-4",
    ),
}
NEED_A_GPU = ("torch_jiterator",)


def write_programs(folder, name):
    """Return a program that only imports the runtime, and one that compiles."""
    imports, work = PROGRAMS[name]
    write_all(folder, {"importing.py": imports, "compiling.py": f"{imports}\n{work}"})
    return folder / "importing.py", folder / "compiling.py"
