"""OpenCL for real, on whichever driver is first. The checks for compiles are PoCL's."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

from kernel_cache import (
    ArgumentError,
    CompileError,
    DeviceError,
    Kernel,
    KernelCache,
    KernelManager,
    KernelPack,
    LoadError,
    get_device,
    read_manifest,
)
from kernel_cache.compiler.includes import scan

from support.drivers import EXAMPLES
from support.samples import write_all

A = np.arange(512, dtype=np.float32)


@pytest.fixture(scope="module")
def add_cache(opencl, tmp_path_factory):
    with KernelCache(tmp_path_factory.mktemp("add")) as cache:
        KernelManager(opencl, cache).load(read_manifest(EXAMPLES / "opencl.toml")[0])
        yield cache


@pytest.fixture
def add_pack(add_cache):
    return KernelPack.load(next(entry.path for entry in os.scandir(add_cache.path) if entry.name.endswith(".json")))


def test_warm_process_compiles_nothing_and_needs_no_home(add_cache, tmp_path):
    shutil.copytree(EXAMPLES, tmp_path / "another checkout")
    program = """if True:
        import numpy as np
        from kernel_cache import KernelManager, read_manifest
        add = KernelManager("opencl").load(read_manifest("another checkout/opencl.toml")[0])
        for size in (100, 100_000):
            assert add(np.ones(size, "f"), np.ones(size, "f")).sum() == 2 * size
        print("warm", flush=True)
        add.with_options(local_size=32)(np.ones(1, "f"), np.ones(1, "f"))
    """
    variables = {"KCACHE_DIR": add_cache.path, "KCACHE_NO_COMPILE": "1", "HOME": "/proc/none", "POCL_DEBUG": "llvm"}
    variables |= {"POCL_CACHE_DIR": str(tmp_path / "pocl"), "PATH": os.environ["PATH"]}
    command = [sys.executable, "-c", program]
    output = subprocess.run(command, cwd=tmp_path, env=variables, stdout=-1, stderr=-2, text=True, check=True).stdout
    before, _, after = output.partition("warm\n")
    assert "Generating an object file" in after, "a new work-group size shows what a compile looks like"
    assert "Generating an object file" not in before


def test_key_holds_the_device_the_options_and_the_headers(opencl, kcache, tmp_path, root):
    manifest = """[[kernel]]
    source = "answer.cl"
    args = ["out x: int32[2]"]
    global_size = [1]
    include_dirs = ["my headers"]
    flags = ["-I other -cl-mad-enable"]
    defines = { EXTRA = "(1 + 1)" }
    """
    source = '#include "value.h"\n#include <more.h>\n'
    source += "kernel void answer(global int *x) { x[0] = VALUE + EXTRA; x[1] = MORE; }"
    headers = {"my headers/value.h": "#define VALUE 40", "other/more.h": "#define MORE 1"}
    write_all(tmp_path, {"kernels.toml": manifest, "answer.cl": "\ufeff" + source, **headers})

    def answer():
        built = json.loads(kcache("build", "--json").stdout)["built"]
        return built, json.loads(kcache("run", "answer", "--json").stdout)["outputs"][0]["first"]

    assert [answer(), answer()] == [(1, [42, 1]), (0, [42, 1])]
    fields = json.loads(next(root.glob("answer_*.info")).read_text())["fields"]
    assert fields["compiler"] == opencl.identity and all(opencl.identity.values())
    write_all(tmp_path, {"other/more.h": "#define MORE 2"})
    assert "other/more.h changed" in kcache("explain").stdout
    write_all(tmp_path, {"value.h": "#define VALUE 7"})
    assert answer() == (1, [9, 2])


def test_header_that_the_drivers_variable_finds_is_in_the_key(opencl, cache, tmp_path, monkeypatch):
    monkeypatch.setenv("POCL_EXTRA_BUILD_FLAGS", f"-I{tmp_path}/extra")
    write_all(tmp_path, {"own/k.cl": '#include "v.h"\nkernel void k(global int *x) { *x = V; }'})
    kernel = Kernel.from_file(tmp_path / "own/k.cl", args=["out x: int32[]"], global_size=[1])
    for value in (1, 2):
        write_all(tmp_path, {"extra/v.h": f"#define V {value}"})
        assert KernelManager(opencl, cache).load(kernel)() == value


@pytest.mark.parametrize(
    "line", ['#/* x */include "v.h"', '#include /* a\n b */ "v.h"', '%:include "v.h"', '#include \\ \n"v.h"']
)
def test_oddly_spelt_include_is_seen(line):
    assert ("v.h", True) in scan(line.encode()).included


def test_args_that_would_crash_the_launch_fail_the_build(opencl, cache):
    args = ["n: int64", "in b: float32[n]", "out c: float32[n]", "in a: float32[n]"]
    with pytest.raises(CompileError, match="args has 'n: int64' where the kernel has a pointer"):
        KernelManager(opencl, cache).load(Kernel.from_file(EXAMPLES / "add.cl", args=args))


def test_compile_error_points_at_the_users_line(opencl, cache, tmp_path):
    write_all(tmp_path, {"bad.cl": "\nkernel void bad(global int *x) { x[0] = missing; }"})
    with pytest.raises(CompileError, match=r"(?s)bad: the OpenCL compiler failed\n.*[ /]bad\.cl:2:\d+: .*'missing'"):
        KernelManager(opencl, cache).load(Kernel.from_file(tmp_path / "bad.cl", defines={"A": 1}))


def test_shared_memory_is_a_last_local_pointer(opencl, cache, tmp_path):
    source = """kernel void flip(global float *x, uchar twice, local float *held) {
        held[get_local_id(0)] = x[get_global_id(0)];
        barrier(CLK_LOCAL_MEM_FENCE);
        x[get_global_id(0)] = held[get_local_size(0) - 1 - get_local_id(0)] * (twice ? 2 : 1);
    }"""
    write_all(tmp_path, {"flip.cl": source})
    kernel = Kernel.from_file(tmp_path / "flip.cl", args=["inout x: float32[n]", "twice: bool"])
    flip, values = KernelManager(opencl, cache).load(kernel), A[:4].copy()
    with pytest.raises(ArgumentError, match="its function takes 3 arguments, and is given 2"):
        flip(values, True)
    with pytest.raises(ArgumentError, match="has no global_size"):
        flip.with_options(shared_memory=16)(values, True)
    flip.with_options(global_size=["n"], local_size=["n"], shared_memory=16)(values, True)
    assert values.tolist() == [6, 4, 2, 0]
    with pytest.raises(ArgumentError, match="shared_memory is 1,073,741,824 bytes, and opencl:0 has"):
        flip.with_options(global_size=4, shared_memory=1 << 30)(values, True)
    with pytest.raises(DeviceError, match=r"^flip: clEnqueueNDRangeKernel failed: CL_INVALID_WORK_(GROUP|ITEM)_SIZE$"):
        flip.with_options(global_size=1, local_size=1 << 20, shared_memory=16)(values, True)


def test_binary_of_another_device_or_no_binary_is_refused(opencl, add_pack):
    manager = KernelManager(opencl)
    with pytest.raises(LoadError, match=r"the binary is for Other \(Vendor 1\), and opencl:0 is "):
        manager.load(add_pack.sealed("add", needs={"device": "Other (Vendor 1)"}))
    with pytest.raises(LoadError, match="failed: CL_INVALID_BINARY"):
        manager.load(KernelPack.create("add", b"no binary of any driver", ".clbin"))
    with pytest.raises(LoadError, match="add: is a kernel for cpu, and this device is opencl:0"):
        manager.load(read_manifest(EXAMPLES / "cpu.toml")[0])


def test_runtimes_own_queue_and_arrays(opencl, add_pack):
    import pyopencl as cl
    from pyopencl.array import to_device

    queue = cl.CommandQueue(cl.Context([opencl.device]))
    array, step = to_device(queue, A), opencl.alignment // 4
    with get_device("opencl", stream=queue) as device:
        add = KernelManager(device).load(add_pack)
        assert (device.context, device.queue) == (queue.context, queue)
        add(array[:step], array[step : 2 * step], c=array[:step])
        np.testing.assert_array_equal(array.get()[: 2 * step], [*(2 * A[:step] + step), *A[step : 2 * step]])
        for wrong, message in [
            (array[1:3], f"'a' starts 4 bytes into its buffer, not a multiple of {opencl.alignment}"),
            (array[::2], "'a' is not C-contiguous"),
            (opencl.to_device(A), "'a' is of another OpenCL context"),
        ]:
            with pytest.raises(ArgumentError, match=message):
                add(wrong, wrong)
        with pytest.raises(ArgumentError, match="the queue is of another context"):
            add.with_options(stream=opencl.queue)(A, A)
    assert array.get()[-1] == 511
    with pytest.raises(ArgumentError, match="a stream must run in order"):
        get_device("opencl", stream=cl.CommandQueue(queue.context, properties=1))
