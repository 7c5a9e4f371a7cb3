from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, strategies as st

from kernel_cache import (
    ArgumentError,
    GraphSteps,
    Kernel,
    KernelCache,
    KernelCacheError,
    KernelGraph,
    KernelManager,
    KernelMeta,
    KernelPack,
    SelectionError,
    read_manifest,
)
from kernel_cache.graph.memory_plan import Lifetime, plan_offsets

from support.drivers import ascend_binary
from support.samples import FIXTURES, ascendc

KERNELS = read_manifest(FIXTURES / "graph")
generator = np.random.default_rng(0)
X, W1, B1, W2, B2 = (generator.standard_normal(shape, np.float32) for shape in [(64, 20), (20, 48), 48, (48, 10), 10])


def network():
    graph = KernelGraph()
    value = graph.add_input("x", "float32", X.shape)
    for layer, (weights, bias) in enumerate([(W1, B1), (W2, B2)]):
        value = graph.add_node("matmul", [value, graph.add_constant(f"w{layer}", weights)], f"product{layer}")
        value = graph.add_node("bias_add", [value, graph.add_constant(f"b{layer}", bias)], f"sum{layer}")
        value = graph.add_node("relu", value, f"y{layer}")
    return graph


def expected(x):
    return np.maximum(np.maximum(x @ W1 + B1, 0) @ W2 + B2, 0)


@pytest.fixture(scope="module", params=["cpu", "opencl", pytest.param("gpu", marks=pytest.mark.gpu)])
def manager(request, tmp_path_factory):
    device = "cpu" if request.param == "cpu" else request.getfixturevalue(request.param)
    with KernelCache(tmp_path_factory.mktemp("cache")) as cache:
        yield KernelManager(device, cache)


on_cpu = pytest.mark.parametrize("manager", ["cpu"], indirect=True)


def test_two_layer_network_agrees_with_numpy_in_less_memory_than_its_tensors(manager, monkeypatch):
    device, before = manager.context, manager.context.allocated_bytes
    with network().prepare(manager, KERNELS) as run:
        assert device.allocated_bytes - before == run.memory_size < run.tensor_size
        there, moved = device.to_device(-X), []
        for name in ("read_memory", "write_memory"):
            real = getattr(device, name)
            monkeypatch.setattr(device, name, lambda *given, real=real: moved.append(1) or real(*given))
        for owner, name in ((device, "allocate_memory"), (manager, "register"), (manager.cache.tiers.lookup, "find")):
            monkeypatch.setattr(owner, name, None)
        for x in (X, np.asfortranarray(2 * X)):
            np.testing.assert_allclose(run(x), expected(x), rtol=1e-4, atol=1e-3)
        assert len(moved) == 4, "only x and the result cross"
        np.testing.assert_allclose(run(x=there), expected(-X), rtol=1e-4, atol=1e-3)
        run.launch()
        np.testing.assert_allclose(run.read("y1"), expected(-X), rtol=1e-4, atol=1e-3)
        monkeypatch.undo()
    assert device.allocated_bytes == before
    with pytest.raises(KernelCacheError, match="is closed"):
        run.launch()


@on_cpu
def test_kernels_may_come_from_a_linked_directory(manager, kcache):
    kcache("build", FIXTURES / "graph", "--out", "out", "--link", "ops")
    np.testing.assert_allclose(network().prepare(manager, KernelMeta("out"))(X), expected(X), rtol=1e-4, atol=1e-3)
    assert manager.context.allocated_bytes == 0


@on_cpu
def test_unused_nodes_are_dropped_but_an_update_in_place_is_a_use(manager):
    double = Kernel(name="twice", args=["inout x: float32[m, n]"], body="x(gid0, gid1) *= 2;")
    graph = network()
    graph.add_node("no_such_operator", "x", "unused")
    graph.add_node("twice", "y0")
    graph.add_node("twice", "y1")
    graph.set_outputs("y0", "product0")
    run = graph.prepare(manager, [*KERNELS, double])
    assert list(map(str, run.nodes))[2:] == ["y0 = relu(sum0)", "twice(y0)"]
    hidden, product = run(X)
    np.testing.assert_allclose(hidden, 2 * np.maximum(X @ W1 + B1, 0), atol=1e-3)
    np.testing.assert_allclose(product, X @ W1, atol=1e-3)


@on_cpu
def test_single_operator_with_a_workspace_a_scalar_and_a_cleared_output(manager):
    softmax, total = read_manifest(FIXTURES / "cpu")[1], read_manifest(FIXTURES / "devices/cpu.toml")[1]
    graph = KernelGraph()
    graph.add_node(softmax, graph.add_input("x", "float32", (1, 2)), "y", scalars={"temperature": 1})
    assert graph.prepare(manager)(np.zeros((1, 2), np.float32)).tolist() == [[0.5, 0.5]]
    graph = KernelGraph()
    graph.add_node(total, graph.add_constant("x", np.arange(5, dtype=np.int32)), "total")
    run = graph.prepare(manager)
    assert [run(), run()] == [10, 10]


@on_cpu
def test_formats_and_sizes_of_a_node_must_be_its_kernels(manager):
    kernel = Kernel(
        name="copy", args=["in x: int8[n]", "out y: int8[n]"], body="y(gid0) = x(gid0);", formats={"x": "NHWC"}
    )

    def prepared(op, layout, **more):
        graph = KernelGraph()
        graph.add_node(op, graph.add_input("x", "int8", [3], layout), "y", **more)
        return graph.prepare(manager, [kernel])

    assert prepared("copy", "NHWC")(np.int8([1, 2, 3])).tolist() == [1, 2, 3]
    with pytest.raises(SelectionError):
        prepared("copy", "ND")
    with pytest.raises(ArgumentError, match="x has the format ND, and its kernel takes NHWC"):
        prepared(kernel, "ND")
    with pytest.raises(ArgumentError, match="'n' is 2, but the inputs' shapes give 3"):
        prepared(kernel, "NHWC", scalars={"n": 2})


@on_cpu
def test_device_may_override_each_step(manager, monkeypatch):
    class Steps(GraphSteps):
        def plan_memory(self, buffers):
            sizes = [each.size for each in buffers.values()]
            return {name: sum(sizes[:at]) for at, name in enumerate(buffers)}

    monkeypatch.setattr(manager.context, "graph_steps", Steps)
    run = network().prepare(manager, KERNELS)
    assert run.memory_size >= run.tensor_size
    np.testing.assert_allclose(run(X), expected(X), rtol=1e-4, atol=1e-3)


def test_ascend_node_takes_what_its_json_leaves_open(ascend_double):
    pack = KernelPack.create("op", ascend_binary("op_7", "op_x"), metadata=ascendc("op") | {"parameters": []})
    settings = {"entry": 7, "workspace_sizes": [100], "block_dim": 4, "tiling": b"t"}

    def prepared(outputs, **changes):
        graph = KernelGraph()
        graph.add_node("op", graph.add_input("x", "float16", [8]), outputs, **settings | changes)
        return graph.prepare("ascend", [pack])

    with pytest.raises(ArgumentError, match=r"^y = op\(x\): its kernel does not give the type of y"):
        prepared("y")
    with pytest.raises(ArgumentError, match="pass workspace_sizes"):
        prepared({"y": ("float16", [8])}, workspace_sizes=None)
    ascend_double.forget()
    with prepared({"y": ("float16", [8])}) as run:
        assert run(np.zeros(8, np.float16)).shape == (8,)
    assert [(call["name"], call["blocks"]) for call in ascend_double.calls("aclrtLaunchKernelWithHostArgs")] == [
        ("op_7", "4")
    ]
    assert [call["size"] for call in ascend_double.calls("aclrtMalloc")] == ["1536"]


@on_cpu
def test_mistakes_are_named_and_leak_nothing(manager):
    graph = network()
    for wrong, message in [
        (lambda: graph.add_node("relu", "y2", "z"), "has no tensor 'y2'"),
        (lambda: graph.add_node("relu", "x", {"z": "float32"}), r"not \(dtype, shape\)"),
        (lambda: graph.prepare(manager, KERNELS[0]), "kernels: expected a list"),
        (lambda: graph.add_node("relu", "x", "y1"), "'y1' has a source already"),
        (
            lambda: graph.prepare(manager, KERNELS)(X[:3]),
            r"the input 'x' is float32\[3, 20\], expected float32\[64, 20\]",
        ),
        (lambda: graph.prepare(manager, KERNELS)(X, x=X), r"takes each of \(x\) once"),
        (lambda: graph.prepare(manager, KERNELS).read("sum0"), "no input or output 'sum0'"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            wrong()
    graph.add_node("matmul", ["y1", "w0"], "z")
    with pytest.raises(SelectionError, match=r"^z = matmul\(y1, w0\): matmul: no kernel fits \(float32\[64, 10\]"):
        graph.prepare(manager, KERNELS)
    broken = KernelGraph()
    broken.add_node(Kernel(args=["out x: int8[1]"], body="wrong"), [], "x")
    before = manager.context.allocated_bytes
    with pytest.raises(KernelCacheError, match=r"unnamed\.body:"):
        broken.prepare(manager)
    assert manager.context.allocated_bytes <= before


@given(st.lists(st.tuples(st.integers(1, 9), st.integers(0, 9), st.integers(0, 4)), min_size=1, max_size=25))
def test_buffers_that_live_together_never_overlap(drawn):
    buffers = {at: Lifetime(16 * size, first, first + length) for at, (size, first, length) in enumerate(drawn)}
    offsets = plan_offsets(buffers)
    for step in range(14):
        spans = sorted(
            (offsets[at], offsets[at] + own.size) for at, own in buffers.items() if own.first <= step <= own.last
        )
        assert all(end <= start for (_, end), (start, _) in pairwise(spans))
    assert all(offset % 16 == 0 for offset in offsets.values())
