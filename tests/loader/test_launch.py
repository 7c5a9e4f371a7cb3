import array

import numpy as np
import pytest

from kernel_cache import Address, ArgumentError, Kernel, KernelManager, KernelPack, LaunchKernel, read_manifest

from support.samples import ADD_ARGS, FIXTURES, compile_c, source_kernel

A, B = np.arange(4, dtype=np.float32), np.full(4, 10, np.float32)


@pytest.fixture(scope="module")
def add_library():
    return compile_c((FIXTURES / "cpu/add.c").read_text())


@pytest.fixture
def add(manager, add_library):
    return manager.load(KernelPack.create("add", add_library, ".so", args=ADD_ARGS))


def address_of(values):
    return Address(values.ctypes.data, values.nbytes)


def read_only(values):
    values = values.copy()
    values.flags.writeable = False
    return values


def test_example_kernels_agree_with_numpy(manager, need):
    need("c++")
    kernels = read_manifest(str(FIXTURES / "cpu")) + read_manifest(str(FIXTURES / "cpu/matmul.toml"))
    add, softmax, matmul = map(manager.load, kernels)
    generator = np.random.default_rng(0)
    a, b = generator.random((5, 70), np.float32), generator.random((70, 3), np.float32)
    np.testing.assert_array_equal(add(a[0], a[1]), a[0] + a[1])
    np.testing.assert_allclose(matmul(a, b), a @ b, rtol=1e-5)
    powers = np.exp(a / 2)
    for result in (softmax(a, 2.0), softmax(temperature=2, x=a)):
        np.testing.assert_allclose(result, powers / powers.sum(1, keepdims=True), rtol=1e-5)


def test_outputs_are_aligned_and_may_be_supplied_or_empty(add):
    assert all(add(A, B).ctypes.data % 64 == 0 for _ in range(20))
    mine = np.zeros(4, np.float32)
    assert add(read_only(A), B, c=mine) is mine
    assert mine.tolist() == [10, 11, 12, 13]
    assert add(A[:0], B[:0]).shape == (0,)


def test_buffers_and_dlpack_are_used_in_place(add):
    class Foreign:
        def __dlpack__(self, **options):
            return A.__dlpack__(**options)

        def __dlpack_device__(self):
            return A.__dlpack_device__()

    mine = array.array("f", [0] * 4)
    add(Foreign(), B, c=mine)
    assert mine.tolist() == [10, 11, 12, 13]


UNALIGNED = np.zeros(17, np.uint8)[1:].view(np.float32)


@pytest.mark.parametrize(
    ("args", "keywords", "message"),
    [
        ((A,), {}, r"argument 'b' is missing; the kernel takes 2 arguments \(a, b\)"),
        ((A, B, A), {}, r"takes 2 arguments \(a, b\), not 3"),
        ((A, B), {"a": A}, "argument 'a' is given twice"),
        ((A, B), {"cc": A}, "has no argument 'cc'; did you mean 'c'"),
        ((A, B.astype(np.float64)), {}, "argument 'b' has dtype float64, expected float32"),
        ((A, B.astype(B.dtype.newbyteorder())), {}, "argument 'b' has dtype [<>]f4"),
        ((A, B[:3]), {}, r"argument 'b' has shape \[3\], expected \[n=4\]"),
        ((A.reshape(2, 2), B), {}, r"argument 'a' has shape \[2, 2\], expected \[n\]"),
        ((A[::2], B[:2]), {}, "argument 'a' is not C-contiguous"),
        ((A, UNALIGNED), {}, "argument 'b' is not aligned"),
        ((A, [1.0] * 4), {}, "argument 'b' must be an array of float32 on this device or the host, not list"),
        ((A, B), {"c": read_only(A)}, "argument 'c' is read-only"),
        ((A, B), {"c": A[:2].copy()}, r"argument 'c' has shape \[2\]"),
        ((A, B), {"n": 400}, "argument 'n' is 400, but the inputs' shapes give 4"),
    ],
)
def test_wrong_argument_is_named(add, args, keywords, message):
    with pytest.raises(ArgumentError, match=f"^add: {message}"):
        add(*args, **keywords)


@pytest.fixture
def mixed(manager, tmp_path):
    source = """
    #include <stdint.h>
    void mixed(int8_t small, double *seen, float half, int32_t *state, uint64_t large, _Bool flag, int32_t m,
               char *filled) {
        seen[0] = small; seen[1] = half; seen[2] = large >> 60; seen[3] = flag;
        ++*state;
        for (int i = 0; i < m; i++) filled[i] = i;
    }"""
    args = ["small: int8", "out seen: float64[4]", "half: float32", "inout state: int32[]", "large: uint64"]
    return manager.load(source_kernel(tmp_path, source, "mixed.c", [*args, "flag: bool", "m: int32", "out f: int8[m]"]))


def test_scalars_inout_and_several_outputs(mixed):
    state = np.array(41, np.int32)
    seen, filled = mixed(-3, np.float32(0.5), state, 2**64 - 1, flag=True, m=np.int64(3))
    assert (seen.tolist(), filled.tolist(), state) == ([-3, 0.5, 15, 1], [0, 1, 2], 42)


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"small": 128}, "'small' is 128, which does not fit int8"),
        ({"small": 1.5}, "'small' must be an integer, not 1.5"),
        ({"half": "1"}, "'half' must be a number, not '1'"),
        ({"half": A}, "'half' must be a number, not an array"),
        ({"half": 1e300}, "'half' does not fit float32"),
        ({"flag": "no"}, "'flag' must be True or False"),
        ({"m": -1}, "'m' is a size, and cannot be -1"),
        ({"state": read_only(np.array(0, np.int32))}, "'state' is read-only"),
    ],
)
def test_nothing_runs_after_a_wrong_scalar(mixed, changed, message):
    state = np.array(0, np.int32)
    with pytest.raises(ArgumentError, match=message):
        mixed(**{"small": 0, "half": 0, "state": state, "large": 0, "flag": False, "m": 1, **changed})
    assert state == 0


def test_size_must_fit_its_scalar(manager, add_library):
    narrow = manager.load(KernelPack.create("add", add_library, ".so", args=[*ADD_ARGS[:3], "n: int8"]))
    with pytest.raises(ArgumentError, match="'n' is 200, which does not fit int8"):
        narrow(np.zeros(200, np.float32), np.zeros(200, np.float32))


def test_parameters_initialise_outputs_and_workspaces(manager):
    library = compile_c("void k(int *a, int *out, int *work) { out[0] += a[0] + work[1]; }")
    metadata = {"parameters": [1, 1, {"dtype": "int32", "init_value": 100}]}
    args = ["in a: int32[1]", "out out: int32[1]", "work work: int32[2]"]
    mod = manager.load(KernelPack.create("k", library, ".so", metadata, args=args))
    assert mod(np.array([5], np.int32), out=np.array([-9], np.int32))[0] == 105
    assert (mod.input_sizes, mod.output_sizes, mod.workspace_sizes) == ([4], [4], [8])


def test_launch_with_addresses(add):
    result = np.zeros(4, np.float32)
    inputs = [address_of(A), address_of(B)]
    assert add.input_sizes == [-1, -1]
    assert add.gen_parameters(inputs, [], [address_of(result)]) == [*(each.ctypes.data for each in (A, B, result)), 4]
    add.launch(inputs, [], [address_of(result)], scalars={"n": 2})
    assert result.tolist() == [10, 11, 0, 0]
    for arguments, message in [
        ((inputs, [], [address_of(result[:3])]), "'c' has 12 bytes, and needs 16"),
        (([address_of(A[:2]), inputs[1]], [], [address_of(result)]), "sizes disagree on 'n'"),
        ((inputs[:1], [], []), r"the inputs are \[a, b\], but 1 were given"),
        ((inputs, [], [result]), "takes Address objects, not ndarray"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            add.launch(*arguments)


def test_kernel_without_args_gets_inputs_outputs_then_workspaces(manager):
    library = compile_c("void k(int *in, int *out, int *work) { *work = 7; *out = *in + 1; }")
    mod = manager.load(KernelPack.create("k", library, ".so", {"workspace": {"num": 1, "size": [-1]}}))
    values = np.array([1, 0, 0], np.int32)
    mod.launch([address_of(values[:1])], [address_of(values[2:])], [address_of(values[1:2])])
    assert values.tolist() == [1, 2, 7]
    with pytest.raises(ArgumentError, match="takes addresses only"):
        mod(values)
    with LaunchKernel(mod) as launcher:
        with pytest.raises(ArgumentError, match="pass workspace_sizes"):
            launcher.launch([address_of(values)], output_sizes=[4])
        (output,) = launcher.launch([address_of(values)], output_sizes=[4], workspace_sizes=[4])
        assert np.frombuffer(mod.context.copy_to_host(output), np.int32)[0] == 2


def test_launch_kernel_frees_what_it_allocated_on_errors_too(manager):
    softmax = manager.load(read_manifest(str(FIXTURES / "cpu"))[1])
    device = manager.context
    data = device.allocate(24)
    device.copy_to_device(data, np.zeros((2, 3), np.float32))
    before = device.allocated_bytes
    with LaunchKernel(softmax) as launcher:
        with pytest.raises(ArgumentError, match="do not give 'n'"):
            launcher.launch([data], scalars={"temperature": 1})
        with pytest.raises(ArgumentError, match="'y' has 4 bytes"):
            launcher.launch([data], scalars={"temperature": 1, "n": 3}, output_sizes=[4])
        assert device.allocated_bytes == before
        (output,) = launcher.launch([data], scalars={"temperature": 1, "n": 3})
        assert (output.addr % 64, device.allocated_bytes) == (0, before + 64)
        np.testing.assert_allclose(np.frombuffer(device.copy_to_host(output), np.float32), [1 / 3] * 6)
    assert device.allocated_bytes == before
    device.free(data)
    with pytest.raises(ArgumentError, match="freed already"):
        device.free(data)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("in a: float32[n]", "args must be a list"),
        (["in a float32[n]"], "write a tensor as"),
        (["in a: float[n]"], "unknown dtype 'float'; write float32"),
        (["in a: flaot32[n]"], "did you mean 'float32'"),
        (["a: float32[n]"], "starts with in, out, inout or work"),
        (["in a: float32"], "a tensor needs a shape"),
        (["a: float8_e5m2"], "a scalar cannot be float8_e5m2"),
        (["a: int8", "a: int8"], "'a' is declared twice"),
        (["out c: int8[m]"], "nothing gives the size 'm'"),
        (["in a: int8[n]", "n: float32"], "must be an integer scalar"),
    ],
)
def test_bad_args_are_refused_before_compiling(args, message):
    with pytest.raises(ArgumentError, match=message):
        Kernel.from_file("absent.c", args=args)


def test_manager_uses_the_default_cache(tmp_path):
    manager = KernelManager()
    assert manager.load(Kernel.from_file(FIXTURES / "cpu/add.c", args=ADD_ARGS))(A, B)[3] == 13
    assert manager.cache.preload() == 1
