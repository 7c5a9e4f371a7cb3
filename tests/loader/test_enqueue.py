"""`enqueue` with NumPy, and on the drivers' doubles. tests/large_runtimes has it with the real torch and JAX."""

import gc
import random
import sys
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

from kernel_cache import ArgumentError, DeviceArray, Kernel, KernelCacheError, KernelManager, KernelPack, get_device
from kernel_cache.loader import dlpack

from support.drivers import example_kernels
from support.processes import Child
from support.samples import source_kernel
from support.stand_ins import Allocator, cupy_on, torch_on

A, B = np.arange(100, dtype=np.float32), np.ones(100, np.float32)
pytestmark = pytest.mark.usefixtures("with_and_without_c")


@pytest.fixture
def add(manager):
    return manager.load(example_kernels("cpu")[0])


def test_repeated_calls_give_what_a_call_gives(manager):
    add, total, matmul = map(manager.load, example_kernels("cpu"))
    for size in (100, 100, 7, 100, 0, 0, 7):
        a, given, square = A[:size] + 1, np.empty(size, np.float32), np.ones((size, 3), np.float32)
        assert add.enqueue(a, a, c=given) is given and (given == 2 * a).all()
        assert (add.enqueue(a, b=a) == 2 * a).all() and (add.enqueue(b=B[:size], a=a, c=None) == a + 1).all()
        assert total.enqueue(a.astype(np.int32)) == a.sum()  # it has a workspace, and its output is cleared
        assert (matmul.enqueue(square, square.T.copy()) == 3).all()


def test_known_call_does_not_come_to_python(add, with_and_without_c):
    given, entered = B.copy(), []
    add.enqueue(A, B, c=given)
    sys.setprofile(lambda frame, event, _: event == "call" and entered.append(frame.f_code.co_name))
    add.enqueue(B, A, c=given)
    sys.setprofile(None)
    assert (entered == []) == (with_and_without_c == "native")


def read_only(array):
    return np.lib.stride_tricks.as_strided(array, writeable=False)


@pytest.mark.parametrize(
    "wrong",
    [
        {"c": read_only(B.copy())},
        {"c": np.ones(200, np.float32)[::2]},
        {"c": np.ones(100, np.int32)},
        {"c": np.ones(100, ">f4")},
        {"c": np.ones(99, np.float32)},
        {"c": np.ones((100, 1), np.float32)},
        {"c": np.zeros(401, np.uint8)[1:].view(np.float32)},
        {"c": [0.0] * 100},
        {"c": B.copy(), "n": 99},
        {"c": B.copy(), "a": A},
        {"d": B.copy()},
    ],
    ids=range(11),
)
def test_checks_hold_after_a_call_that_passed(add, wrong):
    for _ in range(2):
        add.enqueue(A, B, c=B.copy()), add.enqueue(A, B, c=B.copy(), n=100)
    with pytest.raises(ArgumentError) as of_a_call:
        add(A, B, **wrong)
    with pytest.raises(ArgumentError) as of_enqueue:
        add.enqueue(A, B, **wrong)
    assert str(of_enqueue.value) == str(of_a_call.value)


C_TYPES = {f"{kind}{bits}": f"{kind}{bits}_t" for kind in ("int", "uint") for bits in (8, 16, 32, 64)}
C_TYPES |= {"float32": "float", "float64": "double", "bool": "_Bool"}


@pytest.mark.parametrize(("count", "compiler"), [(11, "gcc"), (24, "clang"), (31, "gcc"), (40, "gcc")])
def test_scalars_of_every_type_arrive_in_registers_and_on_the_stack(manager, tmp_path, count, compiler, need):
    chance = random.Random(count)
    dtypes = chance.sample(list(C_TYPES) * 4, count)
    parameters = "".join(f", {C_TYPES[dtype]} x{at}" for at, dtype in enumerate(dtypes))
    body = "".join(f"y[{at}] = x{at};" for at in range(count))
    source = f"#include <stdint.h>\nvoid answer(double *y{parameters}) {{{body}}}"
    args = [f"out y: float64[{count}]", *(f"x{at}: {dtype}" for at, dtype in enumerate(dtypes))]
    mod = manager.load(source_kernel(tmp_path, source, args=args, compiler=need(compiler)))

    def number(dtype):
        if "int" not in dtype:
            return chance.random() < 0.5 if dtype == "bool" else chance.choice([-1.5, 3, float("inf")])
        return chance.choice([int(np.iinfo(dtype).min), int(np.iinfo(dtype).max), 1])

    for _ in range(20):
        values = list(map(number, dtypes))
        assert mod.enqueue(*values).tolist() == list(map(float, values))
    for at, dtype in enumerate(dtypes):
        too_large = [int(np.iinfo(dtype).max) + 1, int(np.iinfo(dtype).min) - 1] if "int" in dtype else []
        for wrong in too_large + {"float32": [1e39], "float64": [10**400], "bool": [2]}.get(dtype, [0.5]):
            with pytest.raises(ArgumentError, match=f"'x{at}'"):
                mod.enqueue(*values[:at], wrong, *values[at + 1 :])


def test_strides_that_a_kernel_is_told_are_each_calls_own(manager):
    double = manager.load(
        Kernel(body="y(gid0) = 2 * x(gid0);", args=["in x: float32[n]", "out y: float32[n]"], name="double_")
    )
    for view in (A[:10], A[:20:2], A[:10], A[9::-1], A[:20:2]):
        assert (double.enqueue(view) == 2 * view).all()


def test_enqueue_is_one_function_before_and_after_its_first_call_and_only_a_call_fails(add):
    kept = add.with_options().enqueue  # its KernelMod is gone by now
    gc.collect()
    assert (kept(A, B) == A + B).all() and (kept(B, B) == B + B).all()
    before = add.enqueue
    before(A, B)
    assert add.enqueue is before and (type(add).enqueue(add, A, B) == A + B).all()
    closed = add.with_options()
    closed.close()
    late = closed.enqueue
    with pytest.raises(KernelCacheError, match="is closed"):
        late(A, B)


def test_nothing_is_kept_alive_and_a_closed_kernel_does_not_run(manager, add):
    add.enqueue(A, B)
    enqueue, array = add.enqueue, A.copy()
    watched = [weakref.ref(each) for each in (array, enqueue(array, array), enqueue(array, array), add.stub)]
    manager.close(), add.close()
    del array
    gc.collect()
    assert [each() for each in watched] == [None] * 4
    with pytest.raises(KernelCacheError, match="is closed"):
        enqueue(A, B)


def test_forked_child_runs_an_openmp_kernel_that_its_parent_ran(manager, tmp_path):
    source = (
        "#include <omp.h>\nvoid answer(int *x) {\n#pragma omp parallel num_threads(3)\nx[omp_get_thread_num()] = 1; }"
    )
    mod = manager.load(source_kernel(tmp_path, source, args=["out x: int32[3]"], compiler="gcc", flags=["-fopenmp"]))
    assert [mod().sum(), Child(lambda: mod().sum()).result(), mod.enqueue().sum()] == [3, 3, 3]


def test_float8_arguments_are_stored(cache):
    pack = cache.insert("k", KernelPack.create("k", b"code", args=["in x: float8_e4m3fn[n]", "out y: float8_e5m2[n]"]))
    assert cache.search("k").json_info.args == pack.json_info.args


def test_opencl_arrays_are_queued_and_host_arrays_come_back(opencl, cache):
    add, total, _ = map(KernelManager(opencl, cache).load, example_kernels("opencl"))
    there = opencl.to_device(A)
    assert (add.enqueue(add.enqueue(there, there), there).get() == 3 * A).all()
    assert total.enqueue(opencl.to_device(np.ones(999, np.int32))).get() == 999
    assert (
        add.with_options(stream=opencl.create_stream()).enqueue(there, there, c=opencl.to_device(B)).get() == 2 * A
    ).all()
    assert (add.enqueue(A, B) == A + B).all() and (add.enqueue(A, there).get() == 2 * A).all()


def give_storage(tensor_type):
    """Have a stand-in for torch's tensors say that each is dense, and fills a storage of its own."""
    tensor_type.stride = lambda self: np.empty(self.shape, "u1").strides
    tensor_type.storage_offset = lambda self: 0
    tensor_type.element_size = lambda self: 4
    tensor_type.numel = lambda self: self.address.size // 4
    tensor_type.untyped_storage = lambda self: SimpleNamespace(nbytes=lambda: self.address.size, data_ptr=self.data_ptr)


@pytest.fixture(params=["torch", "cupy", "torch_npu"])
def framework(request, monkeypatch, cache):
    kind = "ascend" if request.param == "torch_npu" else "cuda"
    double = request.getfixturevalue(f"{kind}_double")
    allocator = Allocator(kind, 2 if kind == "cuda" else 1)
    module, array_type = (
        cupy_on(allocator) if request.param == "cupy" else torch_on(allocator, "cuda" if kind == "cuda" else "npu")
    )
    if request.param != "cupy":
        give_storage(array_type)
    monkeypatch.setitem(sys.modules, request.param.removesuffix("_npu"), module)
    monkeypatch.setitem(
        sys.modules, "torch_npu", SimpleNamespace(get_npu_format=lambda each: getattr(each, "format", 2))
    )
    add, total, _ = example_kernels(kind)
    mods = map(KernelManager(kind, cache).load, (add, total))
    yield SimpleNamespace(kind=kind, double=double, allocator=allocator, type=array_type, mods=list(mods))
    allocator.close()


def launches(framework):
    return framework.double.calls("cuLaunchKernel") + framework.double.calls("aclrtLaunchKernelWithHostArgs")


def test_framework_gives_the_stream_and_the_memory_and_nothing_waits(framework):
    allocator, (add, total) = framework.allocator, framework.mods
    a, ones = (allocator.upload(framework.type, each) for each in (A, np.ones(300, np.int32)))
    allocator.streams[0] = 0x60
    add.enqueue(a, a), total.enqueue(ones), allocator.devices[0].synchronize()
    allocator.streams[0] = 0x70
    framework.double.forget()
    doubled = add.enqueue(a, a)
    allocator.streams[0] = 0x99
    count = total.enqueue(ones)
    assert [call["stream"] for call in launches(framework)] == [str(0x70), str(0x99)]
    called = {line.split()[0] for line in framework.double.library.double_calls().decode().splitlines()[1:]}
    assert not [
        name
        for name in called
        if any(word in name for word in ("Synchronize", "alloc", "Alloc", "Free", "Memcpy", "Event"))
    ]
    assert allocator.made[5:] == [(0, "float32"), (0, "int32"), (0, "int32")] and type(doubled) is framework.type
    allocator.devices[0].synchronize()
    assert (allocator.download(doubled) == 2 * A).all() and allocator.download(count) == 300


@pytest.mark.parametrize("framework", ["torch", "cupy"], indirect=True)
def test_tensors_on_another_gpu_get_that_gpus_build(framework):
    allocator, (add, _) = framework.allocator, framework.mods
    here, there = (allocator.upload(framework.type, A, number) for number in (0, 1))
    framework.double.forget()
    result = add.enqueue(there, there)
    assert (framework.double.count("double_last_device"), launches(framework)[0]["stream"]) == (1, str(0x71))
    assert result.number == 1 and (allocator.download(result) == 2 * A).all()
    with pytest.raises(ArgumentError, match="argument 'b' is on cuda:1, not cuda:0"):
        add.enqueue(here, there)


@pytest.mark.parametrize("framework", ["torch_npu"], indirect=True)
def test_torch_npu_tensors_pass_in_a_plain_call_unless_their_format_is_private(framework):
    a, (add, _) = framework.allocator.upload(framework.type, A), framework.mods
    assert (add(a, a).get() == 2 * A).all()
    a.format = 29
    with pytest.raises(ArgumentError, match="argument 'a' is in a private format"):
        add.enqueue(a, a)


def test_other_arrays_are_held_until_the_kernel_has_run(cuda_double, cache):
    add = KernelManager("cuda", cache).load(example_kernels("cuda")[0])
    array = add.context.to_device(A)
    cuda_double.forget()
    watched, result = weakref.ref(array), add.enqueue(array, array)
    del array
    assert watched() is not None and not cuda_double.calls("cuStreamSynchronize")
    add.context.synchronize()
    assert watched() is None and isinstance(result, DeviceArray) and (result.get() == 2 * A).all()


def test_own_arrays_choose_the_gpu_and_are_read_after_a_launch_on_another_stream(cuda_double, cache):
    add = KernelManager("cuda", cache).load(example_kernels("cuda")[0])
    here, there = (get_device(f"cuda:{number}").to_device(A) for number in (0, 1))
    assert add.enqueue(there, there).context is there.context
    assert (add.with_options(stream=0x40).enqueue(here, here, c=here).get() == 2 * A).all()
    add.context.synchronize(), there.context.synchronize()


@pytest.mark.parametrize("framework", ["torch"], indirect=True)
def test_given_stream_comes_after_the_frameworks(framework):
    a = framework.allocator.upload(framework.type, A)
    framework.double.forget()
    framework.mods[0].with_options(stream=0x40).enqueue(a, a)
    assert framework.double.calls("cuStreamWaitEvent")[0] == {"stream": str(0x40), "after": str(0x70)}
    framework.mods[0].context.synchronize()


def test_immutable_array_is_refused_as_an_output_on_a_device(cuda_double, cache):
    add = KernelManager("cuda", cache).load(example_kernels("cuda")[0])
    own = add.context.to_device(A)
    methods = {"__dlpack__": lambda _, **options: own.__dlpack__(), "__dlpack_device__": lambda _: (2, 0)}
    frozen = type("ArrayImpl", (), {"__module__": "jaxlib._jax", **methods})()
    for call in (add, add.enqueue):
        assert (call(frozen, frozen).get() == 2 * A).all()
        with pytest.raises(ArgumentError, match="'c' is read-only"):
            call(own, own, c=frozen)


@pytest.mark.parametrize("options", [{}, {"max_version": (1, 0)}])
def test_device_array_has_dlpack(cuda_double, options):
    array = get_device("cuda:1").empty([2, 3], "float16", stream=0x40)
    cuda_double.forget()
    capsule, watched = array.__dlpack__(stream=0x50, **options), weakref.ref(array)
    tensor = dlpack._tensor_in(capsule)[0]
    assert (tensor.data, tensor.device_type, tensor.device_id) == (array.address.addr, *array.__dlpack_device__())
    assert (tensor.dtype, tensor.layout()[0], tensor.device_id) == ("float16", (2, 3), 1)
    assert cuda_double.calls("cuStreamWaitEvent") == [{"stream": str(0x50), "after": str(0x40)}]
    del array, tensor
    assert watched() is not None
    del capsule
    assert watched() is None
