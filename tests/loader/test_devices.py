"""What every device must do. CUDA and Ascend run against doubles of their drivers, and CUDA on a GPU too."""

import gc
import os
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from kernel_cache import (
    Address,
    ArgumentError,
    DeviceContextKey,
    DeviceError,
    KernelCache,
    KernelManager,
    KernelPack,
    LaunchKernel,
    LoadError,
    get_device,
)

from support.drivers import check_examples, example_kernels

A, B = np.arange(100, dtype=np.float32), np.full(100, 0.5, np.float32)
_DRIVERS = {"cpu": None, "opencl": "opencl", "cuda": "cuda_double", "ascend": "ascend_double", "gpu": "gpu"}


@pytest.fixture(scope="module", params=["cpu", "opencl", "cuda", "ascend", pytest.param("gpu", marks=pytest.mark.gpu)])
def driver(request):
    """The kind of device, and its double if it is one."""
    name = _DRIVERS[request.param]
    found = name and request.getfixturevalue(name)
    return request.param.replace("gpu", "cuda"), found if name and name.endswith("double") else None


@pytest.fixture(scope="module")
def packs(driver, tmp_path_factory):
    kind = driver[0]
    kernels = example_kernels(kind)
    if kind == "ascend":
        return kernels
    folder = tmp_path_factory.mktemp("examples")
    with KernelCache(folder) as cache, KernelManager(kind, cache) as manager:
        for kernel in kernels:
            manager.load(kernel)
    return [KernelPack.load(next(folder.glob(f"{kernel.name}_*.json"))) for kernel in kernels]


@pytest.fixture
def device(driver, packs):
    """A context of its own. A double must have seen no bad access, and be left holding nothing."""
    kind, double = driver
    gc.collect()
    before = double and (double.forget() or double.live())
    with type(get_device(kind))(DeviceContextKey(kind)) as context:
        yield context
        gc.collect()
    assert context.allocated_bytes == 0
    if double:
        assert double.count("faults") == 0
        assert all(count <= before[name] + (name == "contexts") for name, count in double.live().items())


@pytest.fixture
def mods(device, packs):
    with KernelManager(device) as manager:
        loaded = list(map(manager.load, packs))
        yield loaded
        for mod in loaded:
            mod.close()


def floats(device, address, stream=None):
    return np.frombuffer(device.copy_to_host(address, stream), np.float32)


def uploaded(device, values):
    address = device.allocate(values.nbytes)
    device.copy_to_device(address, values)
    return address


def test_examples_agree_with_numpy(mods):
    check_examples(*mods)


def test_one_context_per_key(driver):
    kind = driver[0]
    assert get_device(kind) is get_device(f"{kind.upper()}:0") is get_device(DeviceContextKey(kind))
    assert type(get_device(kind)).list_devices()
    with pytest.raises(DeviceError, match=f"^there is no device {kind}:99; this machine has"):
        get_device(f"{kind}:99")


def test_copies_and_fills(device):
    first, second = uploaded(device, A), device.allocate(A.nbytes)
    device.copy_on_device(second, first)
    np.testing.assert_array_equal(floats(device, second), A)
    for pattern in (b"\0\0", b"\7", b"ab", b"abc", b"abcd", b"abcdefgh"):
        device.fill(first, pattern)
        assert device.copy_to_host(first).startswith(pattern * (A.nbytes // len(pattern)))
    device.copy_to_device(second, A[::-1])
    np.testing.assert_array_equal(floats(device, second), A[::-1])
    empty = device.allocate(0)
    device.copy_to_device(empty, A[:0])
    assert device.copy_to_host(empty) == b""
    with pytest.raises(ArgumentError, match="400 bytes do not fit a buffer of 0"):
        device.copy_to_device(empty, A)
    device.free(first)
    with pytest.raises(ArgumentError, match="freed already"):
        device.free(first)
    with pytest.raises(DeviceError, match=r"out of memory|_OUT_OF_MEMORY|CL_INVALID_BUFFER_SIZE|_MEMORY_ALLOCATION"):
        device.allocate(1 << 55)


def test_sizes_are_aligned_as_each_device_needs(device):
    device.initialize()
    step = device.alignment
    expected = {"cpu": [64, 64, 512, 512], "cuda": [16, 32, 480, 496], "ascend": [512, 512, 512, 1024]}
    sizes = [0, 17, 480, 481]
    default = [max(1, -(-size // step)) * step for size in sizes]
    assert list(map(device.aligned_size, sizes)) == expected.get(device.key.device_name, default)


def test_continuous_buffers_share_one_allocation_until_the_last_is_freed(device, mods):
    a, nothing, b, c = buffers = device.allocate_continuous([400, 0, 400, 400])
    total = 3 * device.aligned_size(400) + device.aligned_size(0)
    assert ([each.size for each in buffers], device.allocated_bytes) == ([400, 0, 400, 400], total)
    if device.key.device_name != "opencl":
        assert (nothing.addr - a.addr, c.addr - b.addr) == (device.aligned_size(400),) * 2
    device.copy_to_device(a, A)
    device.copy_to_device(b, B)
    mods[0].launch([a, b], [], [c])
    for each in (a, nothing, b):
        device.free(each)
    np.testing.assert_array_equal(floats(device, c), A + B)
    assert device.allocated_bytes == total
    device.free(c)
    assert device.allocated_bytes == 0
    whole, start = device.allocate_continuous([400, 4], offsets=[0, 0])
    device.copy_to_device(whole, B)
    assert floats(device, start) == [0.5]
    with pytest.raises(ArgumentError, match="one multiple of"):
        device.allocate_continuous([4], offsets=[1])


def test_work_on_a_stream_is_in_order(device, mods):
    stream = device.create_stream()
    a, b, c, d = (uploaded(device, values) for values in (A, B, 0 * A, 0 * A))
    mods[0].launch([a, b], [], [c], stream)
    mods[0].with_options(stream=stream).launch([c, b], [], [d])
    device.sync_stream(stream)
    np.testing.assert_array_equal(floats(device, d), A + 1)
    np.testing.assert_array_equal(mods[0].with_options(stream=stream)(A, B), A + B)
    device.destroy_stream(stream)
    with pytest.raises(ArgumentError, match="destroyed already"):
        device.destroy_stream(stream)
    device.create_stream()  # left for close()


def test_host_arrays_are_copied_in_and_out(device, mods):
    add, total, _ = mods
    mine, dirty = A.copy(), np.array(99, np.int32)
    assert add(mine, B, c=mine) is mine
    np.testing.assert_array_equal(mine, A + B)
    assert total(np.arange(5, dtype=np.int32), total=dirty) == 10
    assert add(A[:0], B[:0]).shape == (0,)
    with pytest.raises(ArgumentError, match=r"^add: argument 'b' has shape \[3\]"):
        add(A, B[:3])
    assert device.allocated_bytes == 0


def test_device_arrays_are_used_in_place(device, mods):
    add = mods[0]
    a, mine = device.to_device(A), device.empty([100], "float32")
    assert add(a, B, c=mine) is mine
    result = add(mine, a)
    assert type(result) is type(a)
    np.testing.assert_array_equal(device.to_host(result), 2 * A + B)
    assert device.to_host(mods[1](device.to_device(np.zeros(0, np.int32)))) == 0
    with pytest.raises(ArgumentError, match="argument 'a' has dtype int32, expected float32"):
        add(device.empty([100], np.int32), B)


def test_bound_launch_sees_new_contents_and_clears_each_time(device, mods):
    counts = device.to_device(np.arange(5, dtype=np.int32))
    bound = mods[1].bind(counts)
    mods[1].close()
    for _ in range(3):
        bound()
    assert device.to_host(bound.outputs) == 10
    if not device.shares_host_memory:
        with pytest.raises(ArgumentError, match=f"argument 'a' must be on {device} to be bound"):
            mods[0].bind(A, B)


def test_launch_kernel_frees_what_it_allocated(device, mods):
    counts = uploaded(device, np.arange(1000, dtype=np.int32))
    before = device.allocated_bytes
    with LaunchKernel(mods[1]) as launcher:
        with pytest.raises(ArgumentError, match="'partial' has 4 bytes, and needs 1,024"):
            launcher.launch([counts], workspace_sizes=[4])
        with pytest.raises(ArgumentError, match="no launch option 'blok_dim'; did you mean 'block_dim'"):
            launcher.launch([counts], blok_dim=4)
        assert device.allocated_bytes == before
        (total,) = launcher.launch([counts])
        assert np.frombuffer(device.copy_to_host(total), np.int32) == 499500
    assert device.allocated_bytes == before


def test_closed_context_keeps_what_is_still_held_and_opens_again(device, packs):
    add, array = KernelManager(device).load(packs[0]), device.to_device(A)
    device.allocate(8)
    device.close()
    assert device.allocated_bytes == 0
    np.testing.assert_array_equal(device.to_host(add(array, B)), A + B)
    del add, array
    device.close()
    lone = device.to_device(B)
    device.close()
    np.testing.assert_array_equal(device.to_host(KernelManager(device).load(packs[0])(A, lone)), A + B)


def test_what_close_has_freed_is_refused(device, mods):
    buffer, launcher = uploaded(device, A), LaunchKernel(mods[0])
    launcher.launch([buffer, buffer])
    there = device.to_device(A)
    bound = mods[0].with_options(stream=device.create_stream()).bind(there, there)
    bound()
    np.testing.assert_array_equal(device.to_host(bound.outputs), 2 * A)
    device.close()
    newer = uploaded(device, B)
    launcher.close()
    np.testing.assert_array_equal(floats(device, newer), B)
    for use in (lambda: floats(device, buffer), lambda: mods[0].launch([buffer, buffer], [], [newer])):
        with pytest.raises(ArgumentError, match="is freed already"):
            use()
    if not device.shares_host_memory:
        with pytest.raises(ArgumentError, match="has been destroyed"):
            bound()


def test_close_takes_nothing_from_a_running_call(device, mods):
    with ThreadPoolExecutor(1) as thread:
        calls = thread.submit(lambda: all((mods[0](A, B) == A + B).all() for _ in range(200)))
        while not calls.done():
            device.close()
    assert calls.result()


def test_binary_is_unloaded_only_after_its_queued_work(device, packs):
    a, b, c = (uploaded(device, values) for values in (A, B, 0 * A))
    stream = device.create_stream()
    KernelManager(device).load(packs[0]).launch([a, b], [], [c], stream)
    assert not device._modules
    np.testing.assert_array_equal(floats(device, c), A + B)


def test_refusals_name_the_cause(device, packs):
    manager = KernelManager(device)
    with pytest.raises(LoadError, match="has no function 'adds'"):
        manager.load(packs[0], "adds")
    with pytest.raises(LoadError, match=f"is a kernel for aicpu, and this device is {device}"):
        manager.load(KernelPack.create("other", b"code", ".bin", processor="aicpu"))
    with pytest.raises(ArgumentError, match="takes Address objects, not int"):
        manager.load(packs[0]).launch([1, 2], [], [Address(0, 0)])


def test_threads_share_a_kernel(mods):
    start = threading.Barrier(4)

    def work(number):
        start.wait()
        return all((mods[0](A + number, B) == A + number + B).all() for _ in range(50))

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(work, range(4)))


def test_forked_child_gets_an_error_and_not_a_hang(device, mods):
    pid = os.fork()
    if pid == 0:
        try:
            type(device)(device.key).allocate(1)
            mods[0](A, B)
            os._exit(0)
        except DeviceError as error:
            os._exit(7 if "before a fork" in str(error) else 1)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == (0 if device.shares_host_memory else 7)


def test_launches_and_loads_leave_nothing_behind(device, packs):
    """benchmarks/leaks.py does this ten times as often, and watches the process's size too."""

    def cycle(launches, loads):
        manager = KernelManager(device)
        add = manager.load(packs[0])
        for _ in range(launches):
            add(A, B)
        manager.unload(packs[0])
        del add
        for _ in range(loads):
            manager.load(packs[0])(A, B)
            manager.unload(packs[0])
        gc.collect()
        return len(os.listdir("/proc/self/fd")), Path("/proc/self/maps").read_text().count("memfd:")

    before = cycle(10, 10)
    tracemalloc.start()
    try:
        after = cycle(1000, 100)
        kept = sum(each.count for each in tracemalloc.take_snapshot().statistics("filename"))
    finally:
        tracemalloc.stop()
    assert after == before
    assert kept < 100
    assert not device._modules and not getattr(device, "_buffers", None)
