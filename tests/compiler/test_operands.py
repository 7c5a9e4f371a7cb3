"""Kernels made of a body and operands. They run on the CPU and on OpenCL, and compile for CUDA."""

import json

import numpy as np
import pytest

from kernel_cache import (
    Address,
    ArgumentError,
    CompileError,
    Kernel,
    KernelArgument,
    KernelCache,
    KernelManager,
    KernelPack,
    ScalarOperand,
    TensorOperand,
    TileOperand,
    read_manifest,
)

from support.samples import FIXTURES, write_all

GRID = np.arange(12 * 10, dtype=np.float32).reshape(12, 10)
VIEWS = {
    "contiguous": lambda x: x[:6].reshape(10, 6),
    "transposed": lambda x: x.T[:, :6],
    "sliced": lambda x: x[1:11, 3:9],
    "stepped": lambda x: x[::-2].T,
}


def blend(language=None, **options):
    kernel = Kernel(language, "blend", **options)
    kernel.register_operand(TensorOperand("a", np.float32, ["m", "n"]))
    kernel.register_operand("in b: float32[m, n]")
    kernel.register_operand(TensorOperand("c", "float32", ("m", "n"), "out"))
    kernel.register_operand(ScalarOperand("scale", "float32"))
    kernel.register_operand(TileOperand("weights", "float32", [2], [0.25, 2]))
    kernel.register_operand(TileOperand("terms", "float32", [2, 1]))
    kernel.body = """
        terms[0][0] += a(gid0, gid1) * weights[0];
        terms[1][0] += b(gid0, n - 1 - gid1) * weights[1];
        c(gid0, gid1) = max(terms[0][0], 1.0f) * scale + terms[1][0];  // no newline follows"""
    return kernel


def blended(a, b, scale):
    return np.maximum(a / 4, 1) * scale + 2 * b[:, ::-1]


@pytest.fixture(scope="module", params=["cpu", "opencl", pytest.param("gpu", marks=pytest.mark.gpu)])
def manager(request, tmp_path_factory):
    device = "cpu" if request.param == "cpu" else request.getfixturevalue(request.param)
    with KernelCache(tmp_path_factory.mktemp("cache")) as cache:
        yield KernelManager(device, cache)


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_one_body_agrees_with_numpy_on_any_view(manager, view):
    mod, a, b = manager.load(blend()), view(GRID), VIEWS["transposed"](GRID)
    np.testing.assert_array_equal(mod(a, b, 3), blended(a, b, 3))
    whole, expected = np.zeros_like(GRID), np.zeros_like(GRID)
    view(expected)[...] = blended(a, b, 3)
    mod(a, b, scale=3, c=view(whole))
    np.testing.assert_array_equal(whole, expected)
    assert mod(a[:0], b[:0], 1).shape == (0, 6)


@pytest.mark.parametrize("manager", ["opencl"], indirect=True)
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_views_of_device_arrays_are_not_copied(manager, view, monkeypatch):
    device, mod = manager.context, manager.load(blend())
    there, result, expected = device.to_device(GRID), device.to_device(0 * GRID), 0 * GRID
    for name in ("allocate_memory", "write_memory", "read_memory"):
        monkeypatch.setattr(device, name, None)
    mod(view(there), view(there), 2, c=view(result))
    view(expected)[...] = blended(view(GRID), view(GRID), 2)
    np.testing.assert_array_equal(result.get(), expected)


@pytest.mark.parametrize("compiler", [None, "nvrtc"])
def test_body_compiles_for_cuda(kcache, tmp_path, need, compiler):
    need("nvcc")
    half = 'name = "half_of"\nargs = ["in x: float16[n]", "out y: float16[n]"]\n'
    half += 'body = "y(gid0) = min((float)x(gid0), INFINITY);"'
    defaults = '[defaults]\nlanguage = "cuda"\narch = "sm_90"\n' + 'compiler = "nvrtc"\n' * bool(compiler)
    write_all(
        tmp_path,
        {
            "kernels.toml": defaults
            + (FIXTURES / "graph/kernels.toml").read_text()
            + f"[[kernel]]\n{half}\n" * (not compiler)
        },
    )
    kcache("build")
    shown = json.loads(kcache("show", "relu", "--json").stdout)
    assert (shown["suffix"], shown["global_size"], shown["local_size"]) == (".cubin", ["m*n"], [256])


def test_arguments_are_each_storage_and_then_the_components_that_are_used():
    kernel = Kernel("opencl", args=["in a: int8[h, w]", "k: int32", "in unused: int8[4]", "out b: int8[4]"])
    kernel.body = "b[gid0] = a[gid0 * a_stride0 + w]; /* b(0), a_offset */"
    assert kernel.name == "unnamed"
    assert kernel.arguments() == [
        KernelArgument("a", "buffer", "a", 0),
        KernelArgument("a_stride0", "stride", "a", 0, 0),
        KernelArgument("a_dim1", "dim", "a", 0, 1),
        KernelArgument("k", "scalar", "k"),
        KernelArgument("unused", "buffer", "unused", 1),
        KernelArgument("b", "buffer", "b", 2),
    ]
    assert [each.name for each in blend().arguments()][:6] == [
        "a",
        "a_offset",
        "a_stride0",
        "a_stride1",
        "a_dim0",
        "a_dim1",
    ]


def test_args_of_a_source_file_are_the_same_operands():
    (add, _) = read_manifest(FIXTURES / "cpu")
    assert add.operands[2:] == [TensorOperand("c", "float32", ["n"], "out"), ScalarOperand("n", "int64")]
    assert Kernel.from_file(FIXTURES / "cpu/add.c", args=add.operands).args == add.args
    assert [each.kind for each in add.arguments()] == ["buffer", "buffer", "buffer", "scalar"]


@pytest.mark.parametrize("manager", ["cpu"], indirect=True)
def test_view_is_refused_in_the_axes_whose_strides_are_not_used(manager):
    kernel = Kernel("c", "rows", args=["in a: float32[m, n]", "out c: float32[m]"], clear=["c"])
    kernel.body = "for (long i = 0; i < n; i++) c(gid0) += a[gid0 * a_stride0 + i];"
    mod = manager.load(kernel)
    np.testing.assert_array_equal(mod(GRID[::2, 1:4]), GRID[::2, 1:4].sum(1))
    with pytest.raises(ArgumentError, match="'a' is not dense in the axes whose strides its kernel does not use"):
        mod(GRID.T)
    with pytest.raises(ArgumentError, match="'c' is cleared before the launch, so it cannot be a view"):
        mod(GRID, c=GRID.copy()[:, 0])
    with pytest.raises(ArgumentError, match="has no argument 'a_stride0'"):
        mod(GRID, a_stride0=1000)
    result = np.ones(12, np.float32)
    mod.launch([Address(GRID.ctypes.data, GRID.nbytes)], [], [Address(result.ctypes.data, 48)], scalars={"m": 12})
    np.testing.assert_array_equal(result, GRID.sum(1))


def test_min_max_and_abs_take_any_types_and_a_kernel_may_be_named_like_a_function(manager):
    kernel = Kernel(name="exp", args=["in x: float32[n]", "out y: float32[n]"])
    kernel.body = "y(gid0) = abs(x(max(gid0 - 1, 0))) + min(x(gid0), 0) + exp(0.0f);"
    assert manager.load(kernel)(np.float32([-1.5, 2, -3])).tolist() == [1, 2.5, 0]
    kernel.body = "y(gid0) = x[gid0] + x(0);"
    with pytest.raises(ArgumentError, match="which takes any view, and x"):
        manager.load(kernel)


@pytest.mark.parametrize("manager", ["opencl"], indirect=True)
def test_host_views_that_would_be_copied_back_over_each_other_are_refused(manager):
    mod, whole = (
        manager.load(Kernel(args=["inout a: int8[n]", "inout b: int8[n]"], body="a(gid0) = 1; b(gid0) = 2;")),
        np.zeros(4, np.int8),
    )
    mod(whole[::2], whole[1::2])
    assert whole.tolist() == [1, 2, 1, 2]
    with pytest.raises(ArgumentError, match="'a' and 'b' overlap, and both are written"):
        mod(whole[:3], whole[1:])


def test_other_ranks_types_and_index_spaces(manager):
    args = ["in x: int8[a, 2, b, 3]", "inout big: uint64[]", "out y: bool[a, 2, b, 3]", "flip: bool"]
    kernel = Kernel(name="sign", args=[*args, TileOperand("most", "uint64", (), 2**64 - 1)], global_size=["a", "b"])
    kernel.body = """for (long i = 0; i < 6; i++)
            y(gid0, i / 3, gid1, i % 3) = (x(gid0, i / 3, gid1, i % 3) < 0) != flip;
        if (gid0 || gid1) return;
        big() = most;"""
    x, big = np.random.default_rng(0).integers(-9, 9, (5, 2, 7, 3), np.int8), np.zeros((), np.uint64)
    np.testing.assert_array_equal(manager.load(kernel)(x, big, True), x >= 0)
    assert big == 2**64 - 1


@pytest.mark.parametrize("manager", ["opencl"], indirect=True)
def test_images(manager):
    operands = [TensorOperand("a", "float32", ["h", "w"], storage="image"), "out b: float32[h, w, 4] image"]
    kernel = Kernel(name="spread", args=operands, global_size=["h", "w"])
    kernel.body = "b_write(gid0, gid1, a(gid0, gid1) * (float4)(1, 2, 3, 4));"
    mod = manager.load(kernel)
    assert [each.kind for each in kernel.arguments()] == ["image", "dim", "dim", "image"]
    np.testing.assert_array_equal(mod(GRID.T), GRID.T[..., None] * [1, 2, 3, 4])
    import pyopencl as cl

    image, result = mod(cl.image_from_array(manager.context.context, GRID)), np.empty((12, 10, 4), np.float32)
    cl.enqueue_copy(manager.context.queue, result, image, origin=(0, 0), region=(10, 12))
    np.testing.assert_array_equal(result[..., 3], 4 * GRID)
    with pytest.raises(ArgumentError, match="'a' must be a 2-D image of this context, with"):
        mod(image)
    with pytest.raises(ArgumentError, match="only an OpenCL kernel takes an image"):
        KernelManager("cpu", manager.cache).load(kernel)


def test_compile_error_points_at_the_line_of_the_body(manager):
    kernel = Kernel(name="bad", args=["out x: int32[1]"], body="\r\nx(0) = 1;\r\nx(0) = missing;\r\n")
    with pytest.raises(CompileError, match=r"bad\.body[:(]3\b"):
        manager.load(kernel)


@pytest.mark.parametrize("manager", ["cpu"], indirect=True)
def test_body_its_headers_and_its_operands_are_in_the_key(manager, tmp_path):
    kernel = Kernel(args=["out x: int32[1]"], include_dirs=[tmp_path / "a", tmp_path / "b"], root=tmp_path)
    for number, (header, body) in enumerate([("b", "V"), ("b", "V"), ("a", "V"), ("a", "V + 0")]):
        write_all(tmp_path, {f"{header}/v.h": f"#define V {number}"})
        kernel.body = f'#include "v.h"\nx(0) = {body};'
        assert manager.load(kernel)() == [number]


def test_linked_bodies_keep_what_is_cleared(kcache, tmp_path):
    body = 'body = "x(gid0) += 1;"\nargs = ["out x: int32[2]"]\n'
    write_all(
        tmp_path, {"kernels.toml": f'[[kernel]]\nname = "one"\n{body}clear = ["x"]\n[[kernel]]\nname = "more"\n{body}'}
    )
    kcache("build", "--link", "ops", "--out", "out")
    mods = KernelManager().load_all(KernelPack.load("out/ops.json"))
    assert [mod(x=np.full(2, 5, np.int32)).tolist() for mod in mods.values()] == [[1, 1], [6, 6]]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: "in a: int8[n]", "'a' is registered twice"),
        (lambda: TileOperand("a", "int8"), "'a' is registered twice"),
        (
            lambda: ScalarOperand("a_stride0", "int64"),
            "'a_stride0' names both the operand 'a_stride0' and a part of 'a'",
        ),
        (lambda: TileOperand("n", "int8"), "'n' names both the operand 'n' and a size"),
        (lambda: TensorOperand("global", "int8", [1]), "'global' cannot name the operand"),
        (lambda: TensorOperand("b", "int8", ["gid0"]), "'gid0' cannot name a size"),
        (lambda: TensorOperand("x[1]; int y", "int8", [1]), "is not an operand's name"),
        (lambda: TensorOperand("b", "int8", "mn"), "a shape is a list of numbers and symbols"),
        (lambda: TensorOperand("b", "int8", [2, 2], storage="image"), "an image is 'in' or 'out', of float32"),
        (lambda: TensorOperand("b", "int8", [2], "sideways"), "starts with in, out, inout or work"),
        (lambda: TileOperand("t", "int8", [2], [1, 200]), "200 is not a finite int8"),
        (lambda: TileOperand("t", "float32", [3], [1, 2]), "has 2 values for a shape of"),
        (lambda: TileOperand("t", "float32", [64, 64]), "for 1 to 1,024 values"),
        (lambda: 5, "expected an operand, not 5"),
    ],
)
def test_wrong_operand_is_refused_and_changes_nothing(make, message):
    kernel = Kernel(args=["in a: int8[n]"])
    with pytest.raises(ArgumentError, match=message):
        kernel.register_operand(make())
    assert kernel.args == ("in a: int8[n]",) and len(kernel.operands) == 1
