"""What `enqueue` costs beside TVM FFI's checked call: an add of 16 floats on the CPU, with the output given.

The last rows are the host's share of a CUDA launch. The driver there is the tests' double, and CuPy is a stand-in.
"""

import ctypes
import shutil
import sys
import tempfile
import timeit
from pathlib import Path

import numpy as np
import torch
import tvm_ffi.cpp
from machine import describe_machine

from kernel_cache import KernelCache, KernelManager
from kernel_cache.loader.launch import repeats

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.drivers import Double, cuda_include_folder, example_kernels
from support.stand_ins import Allocator, cupy_on

ROUNDS, CALLS = 25, 2000
PEER = """
void add(tvm::ffi::TensorView a, tvm::ffi::TensorView b, tvm::ffi::TensorView c) {
    for (auto each : {a, b, c}) {
        TVM_FFI_ICHECK(each.ndim() == 1 && each.size(0) == a.size(0) && each.IsContiguous());
        TVM_FFI_ICHECK(each.dtype() == (DLDataType{kDLFloat, 32, 1}) && each.device().device_type == kDLCPU);
    }
    for (int64_t i = 0; i < a.size(0); i++)
        ((float *)c.data_ptr())[i] = ((float *)a.data_ptr())[i] + ((float *)b.data_ptr())[i];
}
"""


def compare(label, ours, peer, theirs, names):
    rounds = [[timeit.timeit(code, globals=names, number=CALLS) for code in (ours, theirs)] for _ in range(ROUNDS)]
    best = np.min(rounds, axis=0) / CALLS * 1e6
    print(f"{label}: {best[0]:.2f} µs, {peer} {best[1]:.2f} µs: {best[0] / best[1]:.2f}x")


def on_the_cpu(folder):
    peer = tvm_ffi.cpp.load_inline("peer", cpp_sources=PEER, functions="add", build_directory=f"{folder}/peer")
    native = repeats.native
    for repeats.native, how in ((None, ", without the C part"), (native, "")):
        add = KernelManager("cpu", KernelCache(folder)).load(example_kernels("cpu")[0])
        for label, ones in (("torch", torch.ones), ("NumPy", lambda size: np.ones(size, np.float32))):
            names = {"add": add, "theirs": peer.add, **{name: ones(16) for name in "abc"}}
            compare(label + how, "add.enqueue(a, b, c=c)", "TVM FFI", "theirs(a, b, c)", names)
    names = {"kept": add.with_options().enqueue, "theirs": peer.add, **{name: torch.ones(16) for name in "abc"}}
    compare("torch, put in a variable before its first call", "kept(a, b, c=c)", "TVM FFI", "theirs(a, b, c)", names)


def on_the_double(folder):
    Double("cuda.c", "libcuda.so.1", Path(folder), "-I", cuda_include_folder(shutil.which("nvcc")))
    from cuda.bindings import driver

    allocator = Allocator("cuda", 1)
    sys.modules["cupy"], array_type = cupy_on(allocator)
    add = KernelManager("cuda", KernelCache(folder)).load(example_kernels("cuda")[0])
    a = array_type((16,), "float32", 0)
    values = (ctypes.c_uint64 * 4)(*[a.address.addr] * 3, 16)
    pointers = (ctypes.c_void_p * 4)(*range(ctypes.addressof(values), ctypes.addressof(values) + 32, 8))
    driver.cuCtxPushCurrent(add.context.context)
    launch = (driver.CUfunction(add.stub.handle), 1, 1, 1, 64, 1, 1, 0, 0x70, ctypes.addressof(pointers), 0)
    names = {"add": add, "a": a, "driver": driver, "launch": launch}
    compare("CUDA's double", "add.enqueue(a, a, c=a)", "a bare cuLaunchKernel", "driver.cuLaunchKernel(*launch)", names)


if __name__ == "__main__":
    print(f"enqueue ({describe_machine()})")
    with tempfile.TemporaryDirectory(prefix="kcache-bench-") as scratch:
        on_the_cpu(scratch)
        on_the_double(scratch)
