"""What a launch costs, beside ctypes and PyOpenCL, in one run. Contenders take turns, and the best round counts."""

import ctypes
import os
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path

import numpy as np
from machine import describe_machine

from kernel_cache import KernelCache, KernelManager, read_manifest

EXAMPLES = Path(__file__).parents[1] / "fixtures/devices"
ROUNDS = 15

# Each is a new process, timed from an existing context to the result in a NumPy array.
_BEFORE = """
import time, numpy as np, pyopencl as cl
context = cl.Context([cl.get_platforms()[0].get_devices()[0]])
queue, a = cl.CommandQueue(context), np.ones(4096, np.float32)
started = time.perf_counter()
{imports}
imported = time.perf_counter()
"""
_AFTER = """
ended = time.perf_counter()
assert (c == 2).all()
print(ended - imported, ended - started)
"""
_OURS = f"""
manager = KernelManager(get_device("opencl", stream=queue))
c = manager.load(read_manifest({str(EXAMPLES / "opencl.toml")!r})[0])(a, a)
"""
_THEIRS = f"""
add = cl.Program(context, open({str(EXAMPLES / "add.cl")!r}).read()).build().add
given = cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=a)
result, c = cl.Buffer(context, cl.mem_flags.WRITE_ONLY, a.nbytes), np.empty_like(a)
add(queue, a.shape, (64,), given, given, result, np.int64(a.size))
cl.enqueue_copy(queue, c, result)
"""
_OUR_IMPORTS = """
from kernel_cache import KernelManager, get_device, read_manifest
import kernel_cache.compiler.build, kernel_cache.compiler.toolchains.opencl, tomllib
import kernel_cache.loader.launch.calls, kernel_cache.loader.devices.opencl
"""
_THEIR_IMPORTS = "import pyopencl.invoker, pyopencl.characterize"
PROGRAMS = {
    "kcache": _BEFORE.format(imports=_OUR_IMPORTS) + _OURS + _AFTER,
    "PyOpenCL": _BEFORE.format(imports=_THEIR_IMPORTS) + _THEIRS + _AFTER,
}


def first_opencl_result(folder):
    def run(name):
        variables = os.environ | {"XDG_CACHE_HOME": f"{folder}/{name}", "KCACHE_DIR": f"{folder}/{name}/kcache"}
        output = subprocess.check_output([sys.executable, "-c", PROGRAMS[name]], env=variables, cwd=folder)
        return [float(word) * 1e3 for word in output.split()]

    for name in PROGRAMS:
        run(name)
    rounds = [[run(name) for name in PROGRAMS] for _ in range(ROUNDS)]
    ours, theirs = np.min(rounds, axis=0)
    for index, label in enumerate(("modules imported beforehand", "with each side's own imports")):
        ratio = ours[index] / theirs[index]
        print(f"OpenCL, {label}: {ours[index]:.1f} ms, PyOpenCL {theirs[index]:.1f} ms: {ratio:.2f}x")


def cpu_calls(folder):
    add = KernelManager("cpu", KernelCache(folder)).load(read_manifest(EXAMPLES / "cpu.toml")[0])
    pointer = np.ctypeslib.ndpointer(np.float32, 1, flags="C_CONTIGUOUS")
    checked = ctypes.CFUNCTYPE(None, pointer, pointer, pointer, ctypes.c_int64)(add.stub.handle)
    raw = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3, ctypes.c_int64)(add.stub.handle)
    a, b, c = (np.ones(16, np.float32) for _ in range(3))
    x, y, z = (each.ctypes.data for each in (a, b, c))
    names = {"np": np, "bound": add.bind(a, b, c=c)} | locals()
    for label, ours, peer, theirs in (
        ("checked call, new output", "add(a, b)", "ndpointer", "checked(a, b, np.empty_like(a), a.size)"),
        ("checked call, given output", "add(a, b, c=c)", "ndpointer", "checked(a, b, c, a.size)"),
        ("bound launch", "bound()", "raw ctypes", "raw(x, y, z, 16)"),
    ):
        rounds = [[timeit.timeit(code, globals=names, number=5000) for code in (ours, theirs)] for _ in range(ROUNDS)]
        best = np.min(rounds, axis=0) / 5000 * 1e6
        print(f"CPU, {label}: {best[0]:.2f} µs, {peer} {best[1]:.2f} µs: {best[0] / best[1]:.2f}x")


if __name__ == "__main__":
    print(f"Launches ({describe_machine()})")
    with tempfile.TemporaryDirectory(prefix="kcache-bench-") as scratch:
        cpu_calls(scratch)
        first_opencl_result(scratch)
