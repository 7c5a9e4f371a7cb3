import copy
import json
import os
import pickle
from collections import Counter

import numpy as np
import pytest

from kernel_cache import ArgumentError, FusionType, KernelManager, KernelMeta, KernelPack, OpPattern, SelectionError
from kernel_cache.store.trees import selection

from support.samples import ASCEND_BINARY, FIXTURES, ascendc, tbe, write_pair

HALF, FLOAT = ("float16", "ND"), ("float32", "ND")


def write_ascendc(folder, name, inputs, agnostic=True, **more):
    def tensor(dtype, layout, kind="required"):
        mode = "FormatAgnostic" if agnostic else "FormatDefault"
        return {"dtype": dtype, "format": layout, "paramType": kind, "shape": [-2], "format_match_mode": mode}

    support = {
        "simplifiedKey": ["ScaleMask/d=0"],
        "inputs": [tensor(*each) for each in inputs],
        "outputs": [tensor(*inputs[0])],
    }
    binary = ASCEND_BINARY + name.encode()
    write_pair(folder, name, binary, ascendc(os.path.basename(name), binary) | {"supportInfo": support | more})


def write_tbe(folder, name, shape, *operators):
    """As MindSpore describes a fused kernel: a `Data` node per input, then each operator."""
    edges = [{"name": f"t{at}", "data_type": "float16", "format": "NC1HWC0", "shape": shape} for at in range(9)]
    nodes = [{"type": "Data", "output_desc": edges[:1]}]
    for at, (kind, pattern, attrs) in enumerate(operators):
        listed = [{"name": key, "value": value} for key, value in attrs.items()]
        nodes += [
            {
                "type": kind,
                "pattern": pattern,
                "attrs": listed,
                "input_desc": [edges[at]],
                "output_desc": [edges[at + 1]],
            }
        ]
    binary = ASCEND_BINARY + name.encode()
    info = {"job_content": {"SocInfo": {"socVersion": "Ascend910A"}, "op_list": nodes}}
    write_pair(folder, name, binary, tbe(name, binary)).with_suffix(".info").write_text(json.dumps(info))


@pytest.fixture
def meta(tmp_path):
    folder = tmp_path / "meta"
    write_ascendc(folder, "ascend910b/half", [HALF, ("int32", "ND", "optional")], implMode="high_performance")
    write_ascendc(folder, "ascend910b/half_relocatable", [HALF, ("int32", "ND", "optional")])
    write_ascendc(folder, "ascend910b/nz", [("float16", "FRACTAL_NZ")], agnostic=False)
    write_ascendc(folder, "ascend910b/fast", [("double", "ND")], implMode="high_performance")
    write_ascendc(folder, "ascend910b/exact", [("double", "ND")], implMode="high_precision")
    write_ascendc(folder, "ascend950/half", [HALF, ("int32", "ND", "optional")])
    write_tbe(folder, "conv_1", [1, 4], ("Conv2D", "Convolution", {"stride": [1, 1]}))
    write_tbe(folder, "conv_2", [1, 4], ("Conv2D", "Convolution", {"stride": [2, 2]}))
    write_tbe(folder, "conv_3", [8, 4], ("Conv2D", "Convolution", {"stride": [1, 1]}))
    write_tbe(folder, "fused", [8, 4], ("Cast", "ElemWise", {}), ("ReduceSum", "CommReduce", {"axis": 0}))
    return KernelMeta(folder)


def test_exact_format_wins_and_an_agnostic_kernel_fits_any(meta):
    def chosen(*inputs, **more):
        return meta.select("scale_mask", inputs, soc="Ascend910B3", **more).name

    assert chosen(HALF) == chosen(HALF, None) == chosen(HALF, ("int32", "ND")) == chosen(("half", "NCHW")) == "half"
    assert chosen(np.zeros(3, np.float16), outputs=["float16"]) == "half"
    assert chosen(("float16", "FRACTAL_NZ")) == "nz"
    assert chosen(HALF, relocatable=True) == "half_relocatable"
    assert chosen((np.float64, "ND"), impl_mode="high_precision") == "exact"
    assert meta["nz"].operators[0].pattern is OpPattern.COMMON
    assert meta["fast"].operators[0].pattern is OpPattern.FORMAT_AGNOSTIC


def test_tbe_kernels_are_told_apart_by_shapes_and_attributes(meta):
    assert meta.select("conv2d", [("float16", "NC1HWC0", (8, 4))]).name == "conv_3"
    assert meta.select("Conv2D", [("float16", "NC1HWC0", (1, 4))], attrs={"stride": (2, 2)}).name == "conv_2"
    assert meta.select("Cast+ReduceSum", fusion_type="CommReduce").operators[0].fusion_type is FusionType.COMM_REDUCE


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["Conv3D"], "has no operator 'Conv3D'; did you mean 'Conv2D'?"),
        (
            ["Conv2D", [FLOAT]],
            "Conv2D: no kernel fits (float32 ND). It supports:\n  (float16 NC1HWC0) -> (float16 NC1HWC0) on Ascend910A",
        ),
        (["ScaleMask", [HALF], None, "ascend310p"], "\n  (float16 any, int32 any?) -> (float16 any) on ascend950\n"),
        (["ScaleMask", [HALF]], "ScaleMask: 2 kernels fit (float16 ND). Choose by soc, impl_mode:\n  soc ascend910b;"),
        (["ScaleMask", ["float64"]], "Choose by impl_mode:\n  impl_mode high_performance\n  impl_mode high_precision"),
        (["Conv2D", ["float16"]], "Choose by inputs, outputs, attrs['stride']:\n  inputs (float16[1, 4] NC1HWC0);"),
    ],
)
def test_error_says_what_there_is_or_what_tells_them_apart(meta, arguments, message):
    with pytest.raises(SelectionError) as raised:
        meta.select(*arguments)
    assert message in str(raised.value)


@pytest.mark.parametrize("inputs", ["float16", ("float16", "ND"), [("float16", 4)], [("float16", "ND", "n")], [()]])
def test_wrong_tensor_is_named(meta, inputs):
    with pytest.raises(ArgumentError, match=r"dtype, format|expected a list"):
        meta.select("Conv2D", inputs)


def test_only_the_first_selection_scans_unless_its_answer_has_changed(meta, monkeypatch):
    scans, real = [], selection.Index.of_tree
    monkeypatch.setattr(selection.Index, "of_tree", lambda tree: scans.append(1) or real(tree))
    wanted = ["Conv2D", [("float16", "NC1HWC0", (8, 4))]]
    assert [meta.select(*wanted).name, meta.select("cast_reduce_sum").name, len(scans)] == ["conv_3", "fused", 1]
    write_tbe(meta.path, "conv_3", [9, 4], ("Conv2D", "Convolution", {}))
    write_tbe(meta.path, "conv_4", [8, 4], ("Conv2D", "Convolution", {}))
    assert meta.select(*wanted).name == "conv_4"


def test_copies_of_one_kernel_are_no_ambiguity(tmp_path):
    for rank in ("rank_0", "rank_1"):
        write_tbe(tmp_path / rank, "relu", [4], ("ReLU", "ElemWise", {}))
    assert KernelMeta(tmp_path).select("relu").path.endswith("rank_0/relu.json")


@pytest.mark.parametrize("link", [[], ["--link", "ops"]])
def test_own_kernels_are_selected_by_their_args_and_variants(kcache, link):
    kcache("build", FIXTURES / "graph", "--out", "out", *link)
    meta, a = KernelMeta("out"), np.eye(3)
    np.testing.assert_array_equal(KernelManager().load(meta.select("matmul", [a, a]))(a, 2 * a), 2 * a)
    assert meta.select("matmul", attrs={"T": "float"}).json_info.entry().name == "matmul_float"
    assert meta.select("relu", [("float32", "NCHW")], pattern="format_agnostic")
    for wrong in ([a, np.eye(4)], [("float32", "NCHW")] * 2):
        with pytest.raises(SelectionError, match="no kernel fits"):
            meta.select("matmul", wrong)


def test_ls_filters_the_same_way(kcache, meta):
    def names(*words):
        return [row["name"] for row in json.loads(kcache("ls", "meta", "--json", *words).stdout)]

    assert names("--op", "scale_mask", "--dtype", "float64") == ["ascend910b/exact", "ascend910b/fast"]
    assert names("--soc", "ascend950") == ["ascend950/half"]
    assert names("--soc", "ascend910a", "--fusion-type", "comm_reduce") == ["fused"]
    assert kcache("ls", "meta", "--op", "cast+reducesum").stdout == (
        "fused\n  Cast+ReduceSum(float16[8, 4] NC1HWC0) -> (float16[8, 4] NC1HWC0) on Ascend910A\n"
    )
    assert "no such kernels" in kcache("ls", "meta", "--op", "absent").stderr


def test_every_ordinary_kernel_of_the_real_wheels_is_found_by_its_signature_and_chip(wheels):
    found = Counter()
    for wheel in wheels.values():
        meta = KernelMeta(wheel)
        for name in meta:
            support = meta[name].metadata["supportInfo"]
            flat = (
                [each[0] if isinstance(each, (list, tuple)) else each for each in support[side]]
                for side in ("inputs", "outputs")
            )
            sides = ([(each["dtype"], each["format"]) for each in side] for side in flat)
            op, is_twin = support["simplifiedKey"][0].partition("/")[0], name.endswith("_relocatable")
            assert meta.select(op, *sides, name.split("/")[-3], relocatable=is_twin).path == f"{wheel}/{name}.json"
            found[is_twin] += 1
    assert found == {False: 765, True: 40}


def test_kernel_selected_from_a_linked_library_is_a_value_of_its_own(kcache, cache):
    kcache("build", FIXTURES / "graph", "--out", "out", "--link", "ops")
    meta = KernelMeta("out")
    relu, bias_add = meta.select("relu", [FLOAT]), meta.select("bias_add")
    assert relu != bias_add and len({relu, bias_add, meta.select("bias_add")}) == 2
    copies = [copy.copy(relu), pickle.loads(pickle.dumps(relu)), KernelPack.deserialize(relu.serialize())]
    assert relu.key_digest is None
    cache.insert("chosen", relu)
    for each in [*copies, cache.search("chosen")]:
        assert each == relu and KernelManager(cache=cache).load(each).name == relu.json_info.entry().name


def test_selected_kernel_does_not_answer_for_its_whole_library(kcache, cache, root):
    build = ("build", FIXTURES / "graph", "--link", "ops", "--out", "out")
    kcache(*build)
    (name,) = [each.stem for each in root.glob("ops_*.json")]
    whole = cache.search(name)
    cache.insert(name, whole.with_only("relu"), replace=True)
    kcache(*build)
    assert KernelMeta("out")["ops"].json_info.entries == whole.json_info.entries
