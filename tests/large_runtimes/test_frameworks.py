"""`enqueue` and `as_op` with the real torch, JAX and CuPy. The tests marked `gpu` have not run on one yet."""

import importlib.util

import numpy as np
import pytest
import torch
import torch._inductor.config
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing._internal.two_tensor import TwoTensor

from kernel_cache import ArgumentError, Kernel, KernelGraph, KernelManager
from kernel_cache.integrations.torch import as_op
from kernel_cache.loader.frameworks import Torch

from support.drivers import example_kernels
from support.samples import source_kernel

pytestmark = pytest.mark.usefixtures("with_and_without_c")
gpu_only = pytest.mark.gpu
DOUBLE = Kernel(body="y_write(gid0, 2.01f * x(gid0));", args=["in x: bfloat16[n]", "out y: bfloat16[n]"], name="twice")
UPDATE = Kernel(
    body="x(gid0) += step; y(gid0) = x(gid0);",
    args=["inout x: float32[n]", "step: float32", "out y: float32[n]"],
    name="update",
)


@pytest.fixture(scope="module", autouse=True)
def empty_torch_cache(tmp_path_factory):
    """With a graph from an earlier run, torch would not compile today's operators."""
    with pytest.MonkeyPatch.context() as patch, torch._inductor.config.patch(cpp_cache_precompile_headers=False):
        # torch keeps precompiled headers in its default folder, whatever this says.
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path_factory.mktemp("inductor")))
        yield


@pytest.fixture(params=["cpu", "opencl", pytest.param("gpu", marks=gpu_only)])
def device(request, cache):
    """Its manager, and where torch keeps its tensors."""
    kind = {"gpu": "cuda"}.get(request.param, request.param)
    if kind != "cpu":
        request.getfixturevalue(request.param)
    return KernelManager(kind, cache), "cuda" if kind == "cuda" else "cpu"


@pytest.fixture
def jnp(unavailable):
    """JAX is imported only here, since a machine that runs the GPU tests may have torch alone."""
    if not importlib.util.find_spec("jax"):
        unavailable("jax is not installed")
    return importlib.import_module("jax.numpy")


def examples(manager):
    return list(map(manager.load, example_kernels(manager.context.key.device_name)))


@pytest.fixture
def add_on_gpu(gpu, cache):
    return examples(KernelManager("cuda", cache))[0]


def test_torch_tensors_and_parameters(device):
    (add, total, _), place = examples(device[0]), device[1]
    for _ in range(3):
        weight, x = torch.nn.Parameter(torch.rand(100, device=place)), torch.rand(101, device=place)[1:]
        result = add.enqueue(weight, x)
        assert type(result) is torch.Tensor and not result.requires_grad and torch.equal(result, weight + x)
        assert add.enqueue(x, x, c=weight) is weight and torch.equal(weight, 2 * x)
        assert total.enqueue(torch.ones(999, dtype=torch.int32, device=place)).item() == 999


def test_torch_tensors_are_checked_each_time(manager):
    add, x = examples(manager)[0], torch.ones(8)
    add.enqueue(x, x), add.enqueue(x, x)
    for wrong, cause in [
        (x.double(), "has dtype float64"),
        (torch.ones(16)[::2], "is not C-contiguous"),
        (torch.ones(1).expand(8), "is not C-contiguous"),
        (x[:7], "has shape"),
        (x.to("meta"), "is on meta:0"),
        (x.to_sparse(), "is sparse"),
        (torch._efficientzerotensor(8), "has no memory"),
    ]:
        with pytest.raises(ArgumentError, match=f"add: argument 'b' {cause}"):
            add.enqueue(x, wrong)


def ways_to_add(manager, place):
    """Return functions that each hand one tensor of 8 floats to kcache."""
    add, good = examples(manager)[0], torch.ones(8, device=place)
    graph = KernelGraph()
    graph.add_node(example_kernels(manager.context.key.device_name)[0], [graph.add_input("x", "float32", [8])] * 2, "y")
    ways = [lambda x: add(good, x), lambda x: add(good, good, c=x), graph.prepare(manager)]
    ways += [lambda x: add.enqueue(good, x), lambda x: add.enqueue(good, good, c=x)]
    if place == "cpu":
        ways += [lambda x: KernelGraph().add_constant("w", x), manager.context.to_device]
    return ways


@pytest.mark.parametrize("bytes_left", [0, 4, 4 * 16 - 1])
def test_freed_or_shrunk_storage_is_refused(device, bytes_left):
    operator = as_op(examples(device[0])[0])
    for way in [*ways_to_add(*device), lambda x: operator(x, x)]:
        for _ in range(2):
            way(torch.ones(16, device=device[1])[8:])
        view = torch.ones(16, device=device[1])[8:]
        view.untyped_storage().resize_(bytes_left)
        with pytest.raises(ArgumentError, match=f"needs 64 bytes of a storage that has {bytes_left}; it was freed"):
            way(view)
    strided = torch.ones(16, device=device[1])[1::2]
    strided.untyped_storage().resize_(bytes_left)
    with pytest.raises(ArgumentError, match="argument 'a' needs 64 bytes"):
        operator(strided, strided)


def test_what_is_left_of_a_storage_can_be_used(manager):
    add, whole = examples(manager)[0], torch.arange(16.0)
    front, empty = whole[2:4], whole[9:9]
    whole.untyped_storage().resize_(16)
    for call in (add, add.enqueue, add.enqueue):
        assert (call(front, front).tolist(), call(empty, empty).tolist()) == ([4, 6], [])


@pytest.mark.filterwarnings("ignore:Accessing the data pointer of FakeTensor")
def test_tensors_that_never_had_memory_are_refused(manager):
    x = torch.ones(16)
    with FakeTensorMode():
        fake = torch.ones(16)
    wholes = [fake, x.to("meta"), torch._efficientzerotensor(16), TwoTensor(x, x), torch._to_functional_tensor(x)]
    hollow = [whole[start : start + 8] for whole in wholes for start in (0, 8)]
    for way in ways_to_add(manager, "cpu"):
        way(torch.ones(8)), way(torch.ones(8))
        for tensor in [*hollow, torch.nn.UninitializedParameter()]:
            with pytest.raises(ArgumentError, match=r"has no memory|is on meta"):
                way(tensor)
        with pytest.raises(ArgumentError, match="has no memory"):
            torch.vmap(way)(torch.ones(2, 8))


def test_bound_launch_notices_that_a_storage_has_gone(manager):
    x = torch.ones(8)
    again = examples(manager)[0].bind(x, x)
    again()
    assert again.outputs.tolist() == [2] * 8
    x.untyped_storage().resize_(0)
    with pytest.raises(ArgumentError, match="storage was freed, shrunk or moved"):
        again()


def test_repeated_call_with_torch_tensors_runs_no_python(manager, monkeypatch, with_and_without_c):
    add, x, views = examples(manager)[0], torch.ones(8), []
    add.enqueue(x, x)
    monkeypatch.setattr(Torch, "view", lambda self, array, view=Torch.view: views.append(array) or view(self, array))
    assert add.enqueue(x, x).tolist() == [2] * 8
    assert bool(views) == (with_and_without_c == "python")


def test_lazy_negative_is_refused_after_its_twin_has_passed(manager):
    add, z = examples(manager)[0], torch.tensor([1 + 2j])
    assert [add.enqueue(each, each).item() for each in (z.imag, z.real, torch.ones(2)[1:])] == [4, 2, 2]
    for call in (add, add.enqueue):
        with pytest.raises(ArgumentError, match="lazy"):
            call(z.conj().imag, z.conj().imag)


def test_output_that_jax_would_narrow_is_refused(manager, jnp):
    widen = manager.load(Kernel(body="y(gid0) = x(gid0);", args=["in x: int32[n]", "out y: int64[n]"]))
    with pytest.raises(ArgumentError, match="would turn its int64 into int32"):
        widen.enqueue(jnp.arange(3))


def test_bfloat16(device):
    twice, x = device[0].load(DOUBLE), torch.randn(1000, device=device[1]).bfloat16()
    x[:2] = torch.tensor([torch.nan, torch.inf])
    expected, given = (x.float() * 2.01).bfloat16(), torch.empty_like(x)
    twice(x, y=given)
    for result in (twice.enqueue(x), twice.enqueue(x), given):
        torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)


def test_float8(manager, tmp_path, jnp):
    source = "void answer(const char *x, char *y) { for (int i = 0; i < 4; i++) y[i] = x[i] ^ 0x80; }"
    negate = manager.load(source_kernel(tmp_path, source, args=["in x: float8_e4m3fn[4]", "out y: float8_e4m3fn[4]"]))
    x = torch.tensor([1, 2, -3, 0.5]).to(torch.float8_e4m3fn)
    for result in (
        negate.enqueue(x),
        negate.enqueue(x),
        negate(x),
        negate.enqueue(jnp.array(x.float(), jnp.float8_e4m3fn)),
    ):
        assert list(map(float, result)) == [-1, -2, 3, -0.5]
    with pytest.raises(ArgumentError, match="has dtype float8_e5m2, expected float8_e4m3fn"):
        negate.enqueue(x.to(torch.float8_e5m2))


@pytest.mark.parametrize("device", ["cpu", "opencl"], indirect=True)
def test_jax_arrays_are_read_and_never_written(device, jnp):
    add, x = examples(device[0])[0], jnp.arange(100.0)
    for result, expected in [
        (add.enqueue(x, x), 2 * x),
        (device[0].load(DOUBLE).enqueue(jnp.ones(4, jnp.bfloat16)), 2.015625),
    ]:
        assert type(result) is type(x) and (result == expected).all()
    for call in (add, add.enqueue):
        with pytest.raises(ArgumentError, match="'c' is read-only"):
            call(x, x, c=x)
    assert (np.asarray(x) == np.arange(100)).all()


def test_operators_pass_opcheck(device):
    (add, total, matmul), place = map(as_op, examples(device[0])), device[1]
    x = torch.rand(3, 4, device=place)
    torch.library.opcheck(add, (x[0], x[1].clone().requires_grad_()))
    torch.library.opcheck(total, (x[0].int(),))
    torch.library.opcheck(matmul, (x, x.T))
    torch.library.opcheck(as_op(device[0].load(UPDATE)), (x[0].clone(), 1.5))


def test_operators_inside_a_whole_graph(device):
    (add, _, matmul), update = map(as_op, examples(device[0])), as_op(device[0].load(UPDATE))
    weight = torch.nn.Parameter(torch.rand(4, 5, device=device[1]))

    def model(x, state):
        rows = matmul(x.sin(), weight).sum(1)
        return add(rows, update(state, 0.5)) + state

    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    for count in (3, 8):
        x, state = torch.rand(count, 4, device=device[1]), torch.zeros(count, device=device[1])
        torch.testing.assert_close(compiled(x, state), (x.sin() @ weight).sum(1).detach() + 1)
        assert (state == 0.5).all()


def test_operator_with_no_input_and_two_outputs(manager):
    args = ["n: int64", "out x: int32[n]", "out y: int32[n]"]
    count = as_op(manager.load(Kernel(body="x(gid0) = gid0; y(gid0) = -gid0;", args=args, name="count")))
    torch.library.opcheck(count, (3,))
    assert torch.stack(count(2)).tolist() == [[0, 1], [0, -1]]


@gpu_only
def test_side_stream(add_on_gpu):
    side, x = torch.cuda.Stream(), torch.zeros(1 << 20, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        add_on_gpu.enqueue(x.add_(0), x), side.synchronize()  # loading a kernel or growing a pool can wait
        torch.cuda._sleep(1 << 30)
        result = add_on_gpu.enqueue(x.add_(1), x)
        assert not side.query(), "it waited"
    side.synchronize()
    assert (result == 2).all()


@gpu_only
def test_graph_capture(gpu, cache):
    add, total, _ = examples(KernelManager("cuda", cache))
    x, graph = torch.zeros(1000, device="cuda"), torch.cuda.CUDAGraph()
    total.enqueue(add.enqueue(x, x).int())
    with torch.cuda.graph(graph):
        result = total.enqueue(add.enqueue(x, x).int())
    for value in (1, 2):
        x.fill_(value), graph.replay()
        assert result.item() == 2000 * value


@gpu_only
def test_second_device(add_on_gpu):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    x = torch.ones(1000, device="cuda:1")
    result = add_on_gpu.enqueue(x, x)
    assert result.device == x.device and (result == 2).all() and torch.cuda.current_device() == 0


@gpu_only
def test_cupy_arrays(add_on_gpu):
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True):
        x = cupy.ones(1000, "float32")
        result = add_on_gpu.enqueue(x, x)
        assert type(result) is cupy.ndarray and (result == 2).all()


@gpu_only
def test_our_own_arrays(add_on_gpu):
    own = add_on_gpu.context.to_device(np.ones(1000, np.float32))
    assert (torch.from_dlpack(add_on_gpu.enqueue(own, own)) == 2).all()
