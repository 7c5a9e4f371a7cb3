"""What kcache hands to the CUDA driver, as its double records it; and under `-m gpu`, real kernels."""

import ctypes
import struct
import subprocess

import numpy as np
import pytest

from kernel_cache import (
    ArgumentError,
    DeviceError,
    Kernel,
    KernelManager,
    KernelPack,
    LoadError,
    get_device,
)
from kernel_cache.loader import dlpack
from kernel_cache.pack.binary.cuda import runs_on

from support.drivers import EXAMPLES
from support.samples import ADD_ARGS, REPOSITORY

A, B = np.arange(1000, dtype=np.float32), np.ones(1000, np.float32)
DEFINES = {"LANES": 256, "TILE": 8}


@pytest.fixture
def driver(cuda_double):
    cuda_double.forget()
    yield cuda_double
    assert cuda_double.library.double_context_depth() == 0


@pytest.fixture(params=["driver", pytest.param("gpu", marks=pytest.mark.gpu)])
def any_gpu(request, cache):
    request.getfixturevalue(request.param)
    return KernelManager("cuda", cache)


@pytest.fixture(scope="module")
def binaries(need, tmp_path_factory):
    """As another tool would make them, with nothing recorded about their architectures."""
    folder, made = tmp_path_factory.mktemp("binaries"), {}
    for name in ("sm_80.cubin", "sm_90.cubin", "sm_90.ptx", "sm_90.fatbin"):
        arch, kind = name.split(".")
        command = [need("nvcc"), f"--{kind}", f"-arch={arch}", "-DLANES=256", "-DTILE=8", EXAMPLES / "kernels.cu"]
        subprocess.run([*command, "-o", folder / name], check=True)
        made[name] = (folder / name).read_bytes()
    return made


def foreign(name, binary, args=ADD_ARGS):
    return KernelPack.create("add", binary, name[name.index(".") :], args=args)


@pytest.fixture
def add(driver, binaries):
    return KernelManager("cuda").load(foreign(".cubin", binaries["sm_90.cubin"])).with_options(global_size=["n"])


def add_kernel(**options):
    return Kernel.from_file(EXAMPLES / "kernels.cu", name="add", args=ADD_ARGS, defines=DEFINES, **options)


@pytest.mark.parametrize("options", [{}, {"output": "ptx"}, {"output": "fatbin"}, {"compiler": "nvrtc"}])
def test_kernel_with_no_arch_is_built_for_the_device(any_gpu, options):
    mod = any_gpu.load(add_kernel(global_size=["n"], local_size=[128], **options))
    np.testing.assert_array_equal(mod(A, B), A + B)
    assert mod.json_info.needs.gpu_archs[0].partition("_")[2] == any_gpu.context.architecture.partition("_")[2]


def test_akg_pair_takes_its_grid_from_the_json_and_its_args_from_the_info(any_gpu):
    values = np.arange(4096, dtype=np.float32)
    mod = any_gpu.load(KernelPack.load(REPOSITORY / "kernel_meta/vector_add.json"))
    assert (mod.options.global_size, mod.options.local_size) == ((4096, 1, 1), (256, 1, 1))
    np.testing.assert_array_equal(mod(values, values), 2 * values)


def test_wrong_args_and_sizes_are_errors(any_gpu):
    mod = any_gpu.load(add_kernel(global_size=["n"]))
    with pytest.raises(DeviceError, match=r"^add: cuLaunchKernel failed: CUDA_ERROR_INVALID_VALUE$"):
        mod.with_options(local_size=2048)(A, B)
    np.testing.assert_array_equal(mod.with_options(shared_memory=60 << 10)(A, B), A + B)
    narrow = KernelPack.create("add", any_gpu.cache.search(mod.json_info.bin_file_name).binary, args=ADD_ARGS[:3])
    with pytest.raises(ArgumentError, match=r"arguments of \[8, 8, 8, 8\] bytes, and is given \[8, 8, 8\]"):
        any_gpu.load(narrow)(A, B)


def test_build_with_no_arch_and_no_device_says_what_is_missing(kcache, tmp_path, driver):
    result = kcache("build", EXAMPLES / "cuda.toml", status=1)
    assert 'add: a CUDA kernel needs an arch, such as ["sm_90"], or a CUDA device' in result.stderr


@pytest.mark.parametrize(
    ("options", "grid", "block"),
    [
        ({"local_size": 256}, "4,1,1", "256,1,1"),
        ({}, "4,1,1", "250,1,1"),
        ({"global_size": ["n", 5, 2], "local_size": [32, 2]}, "32,3,2", "32,2,1"),
    ],
)
def test_work_items_become_a_grid(add, driver, options, grid, block):
    add.with_options(**options)(A, B)
    (call,) = driver.calls("cuLaunchKernel")
    assert (call["grid"], call["block"]) == (grid, block)


def test_large_shared_memory_is_asked_for_first(add, driver):
    add.with_options(shared_memory="n")(A, B)
    add.with_options(shared_memory=200_000)(A, B)
    assert [call["shared"] for call in driver.calls("cuLaunchKernel")] == ["1000", "200000"]
    assert driver.calls("cuFuncSetAttribute") == [{"value": "200000"}]


@pytest.mark.parametrize("name", ["sm_90.cubin", "sm_90.ptx", "sm_90.fatbin"])
def test_each_kind_of_binary_loads_whole(driver, binaries, name):
    KernelManager("cuda").register(foreign(name, binaries[name]), force_reload=True)
    (call,) = driver.calls("cuModuleLoadDataEx")
    assert int(call["size"]) == len(binaries[name]) or name.endswith("cubin")


@pytest.mark.parametrize(
    ("device", "name", "change", "message"),
    [
        ("cuda:0", "sm_80.cubin", bytes, "the binary is for sm_80, and this GPU is sm_90; build it with 'sm_90' in"),
        ("cuda:1", "sm_90.ptx", bytes, "the binary is for compute_90, and this GPU is sm_75"),
        ("cuda:0", "sm_90.cubin", lambda data: data[:-200], "matches its sha256, but it is cut short"),
        ("cuda:0", "sm_90.fatbin", lambda data: data[:-8], "it is a fatbin that is cut short"),
        ("cuda:0", "sm_90.ptx", lambda data: b"text", "the binary is not a cubin, a fatbin or PTX"),
        # Before CUDA 12.8, the architecture was the first byte of the flags.
        (
            "cuda:0",
            "sm_90.cubin",
            lambda data: data[:8] + b"\7" + data[9:48] + struct.pack("<I", 0x560556) + data[52:],
            "for sm_86",
        ),
    ],
)
def test_binary_that_cannot_run_never_reaches_the_driver(driver, binaries, device, name, change, message):
    with pytest.raises(LoadError, match=message):
        KernelManager(device).load(foreign(name, change(binaries[name])))
    assert not driver.calls("cuModuleLoadDataEx")


def test_entry_for_another_gpu_stays_in_the_cache(driver, cache):
    for _ in range(2):
        with pytest.raises(LoadError, match="the binary is for sm_80, and this GPU is sm_90"):
            KernelManager("cuda", cache).load(add_kernel(arch="sm_80", compiler="nvrtc"))
    assert (cache.stats()["builds"], cache.stats()["invalidations"]) == (1, 0)


def test_which_architectures_run_where():
    runs = "sm_80:sm_86 sm_90a:sm_90 compute_80:sm_120 sm_100f:sm_103 compute_100f:sm_103"
    fails = "sm_86:sm_80 sm_89:sm_90 sm_100a:sm_103 compute_90a:sm_100 compute_100f:sm_120 compute_90:sm_89"
    assert all(runs_on(*pair.split(":")) for pair in runs.split())
    assert not any(runs_on(*pair.split(":")) for pair in fails.split())


def test_bad_ptx_comes_with_the_compilers_words(any_gpu):
    with pytest.raises(LoadError, match=r"cuModuleLoadDataEx failed: CUDA_ERROR_INVALID_PTX; ptxas.*nonsense"):
        any_gpu.load(foreign(".ptx", b".version 7.0\n.target sm_75\nnonsense"))


@pytest.mark.parametrize("function", ["cuMemAlloc", "cuMemcpyHtoDAsync", "cuLaunchKernel", "cuMemcpyDtoHAsync"])
def test_failed_call_has_the_drivers_name_and_frees_everything(add, driver, function):
    before = driver.live()
    driver.fail(function, 719)
    with pytest.raises(DeviceError, match=f"^add: {function} failed: CUDA_ERROR_LAUNCH_FAILED$"):
        add(A, B)
    assert driver.live() == before


class Interface:
    def __init__(self, array, **changes):
        self.array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__ | changes


class Producer:
    """A DLPack tensor on a GPU: NumPy's own capsule, with the place of the data changed."""

    def __init__(self, array, view=lambda host: host, number=0, *, is_old=False):
        self.array, self.number, self.is_old, self.streams = array, number, is_old, []
        self.whole = np.empty(array.shape, array.dtype)
        self.host = view(self.whole)

    def __dlpack_device__(self):
        return 2, self.number

    def __dlpack__(self, stream=None, **versions):
        if versions and self.is_old:
            raise TypeError("max_version")
        self.streams.append(stream)
        capsule = self.host.__dlpack__(**versions)
        name = dlpack._name_of(capsule)
        tensor = dlpack._pointer_of(capsule, name) + 32 * (name == b"dltensor_versioned")
        ctypes.c_uint64.from_address(tensor).value += self.array.address.addr - self.whole.ctypes.data
        return capsule


@pytest.mark.parametrize("wrap", [Interface, Producer, lambda array: Producer(array, is_old=True)])
def test_other_libraries_arrays_are_not_copied(add, driver, wrap):
    a, b = map(add.context.to_device, (A, B))
    driver.forget()
    result = add(wrap(a), wrap(b))
    assert driver.calls("cuLaunchKernel")[0]["first"] == str(a.address.addr)
    assert not driver.calls("cuMemcpyHtoDAsync") + driver.calls("cuMemcpyDtoHAsync")
    np.testing.assert_array_equal(result.get(), A + B)


def test_work_on_a_producers_stream_comes_first(add, driver):
    a = add.context.to_device(A)
    add.with_options(stream=0x40)(producer := Producer(a), Interface(a, stream=0x50))
    assert set(producer.streams) == {0x40}  # twice, if NumPy is from before DLPack had versions
    assert [call["stream"] for call in driver.calls("cuStreamSynchronize")][-2:] == [str(0x50), str(0x40)]


@pytest.mark.parametrize(
    ("wrap", "message"),
    [
        (lambda array: Producer(array, number=1), "is on device 1 of DLPack's type 2, not on cuda:0"),
        (lambda array: Producer(array, lambda host: host[::2]), "is not C-contiguous"),
        (lambda array: Producer(array, lambda host: host.view(np.int32)), "has dtype int32"),
        (lambda array: Interface(array, typestr=">f4"), "has dtype >f4"),
        (lambda array: Interface(array, strides=(8,)), "is not C-contiguous"),
        (lambda array: Interface(array, data=(array.address.addr, True)), "is read-only"),
        (lambda array: Interface(array, data=(array.address.addr + 1, False)), "is not aligned"),
        (lambda array: get_device("cuda:1").empty([1000], "float32"), "is on cuda:1, not cuda:0"),
    ],
)
def test_unusable_device_array_is_named(add, driver, wrap, message):
    with pytest.raises(ArgumentError, match=f"^add: argument 'c' {message}"):
        add(A, B, c=wrap(add.context.to_device(A)))
    assert not driver.calls("cuLaunchKernel")


def test_runtimes_own_context_and_stream_are_used_and_left_alone(driver, binaries):
    class Stream:
        def __cuda_stream__(self):
            return 0, 0x60

    with get_device("cuda", context=0x900, stream=Stream()) as device:
        KernelManager(device).load(foreign(".cubin", binaries["sm_90.cubin"])).with_options(global_size=1000)(A, B)
    assert (driver.calls("cuMemAlloc")[0]["context"], driver.calls("cuLaunchKernel")[0]["stream"]) == ("2304", "96")
    assert not driver.calls("cuDevicePrimaryCtxRetain") + driver.calls("cuDevicePrimaryCtxRelease")
    with pytest.raises(ArgumentError, match="the context is one of cuda:1, not of cuda:0"):
        get_device("cuda", context=0x901)
    with pytest.raises(ArgumentError, match="'fast' is not a CUDA stream"):
        get_device("cuda", stream="fast")


def test_run_picks_the_kernels_device(kcache, any_gpu):
    assert "float32[4096]" in kcache("run", REPOSITORY / "kernel_meta/vector_add.json").stdout
