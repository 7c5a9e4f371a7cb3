"""Structs, vectors, halves, complex numbers, local memory and arithmetic in `args`."""

import json
import re
import subprocess
from collections import namedtuple

import numpy as np
import pytest
from hypothesis import given, strategies as st

from kernel_cache import Address, ArgumentError, CompileError, Kernel, KernelManager
from kernel_cache.pack.enums import Processor
from kernel_cache.pack.signature import Signature
from kernel_cache.pack.sizes import evaluate, parse_size
from kernel_cache.pack.value_types import lay_out, parse_value_type

from support.samples import source_kernel

PARAMETERS = "p: struct{scale: float32, shift: int32}"
# Each type, its fields in C, the numbers in it, and a value. Between them they use every way of passing a struct.
STRUCTS = [
    ("struct{a: float32, b: int32}", "float a; int b;", "a b", (1.5, -2)),
    ("struct{a: int8, b: float64}", "signed char a; double b;", "a b", (-3, 0.25)),
    ("struct{a: float32[3]}", "float a[3];", "a[0] a[1] a[2]", ([1, 2, 3],)),
    ("struct{a: float16, b: float16, c: int64}", "_Float16 a, b; long c;", "a b c", (0.5, 2, 1 << 40)),
    (
        "struct{a: bool, b: struct{c: uint16, d: float64}}",
        "_Bool a; struct {unsigned short c; double d;} b;",
        "a b.c b.d",
        (True, (9, 8.5)),
    ),
    ("float4", "float x, y, z, w;", "x y z w", (1, 2, 3, 4)),
    ("uchar3", "unsigned char x, y, z;", "x y z", (1, 2, 255)),
]


def flat(value):
    return [each for part in value for each in flat(part)] if isinstance(value, (tuple, list)) else [value]


@pytest.mark.parametrize(("dtype", "fields", "numbers", "value"), STRUCTS, ids=[each[0] for each in STRUCTS])
def test_cpu_kernel_gets_each_field(manager, tmp_path, dtype, fields, numbers, value):
    reads = ["before", *(f"v.{number}" for number in numbers.split()), "after", "last"]
    body = "".join(f"x[{at}] = {read};" for at, read in enumerate(reads))
    source = f"""typedef struct {{ {fields} }} V;
    void answer(double *x, float before, V v, double after, int last) {{ {body} }}"""
    args = [f"out x: float64[{len(reads)}]", "before: float32", f"v: {dtype}", "after: float64", "last: int32"]
    mod = manager.load(source_kernel(tmp_path, source, args=args))
    bound = mod.bind(7, value, 8, 9)
    bound()
    for result in (mod(7, value, 8, 9), mod.enqueue(7, value, 8, 9), bound.outputs):
        assert result.tolist() == [7, *flat(value), 8, 9]


@pytest.mark.parametrize("integers", range(3, 7))
@pytest.mark.parametrize("floats", [1, 7, 8])
def test_struct_at_the_last_registers_leaves_other_arguments_alone(manager, tmp_path, integers, floats):
    numbers = {f"i{at}": ("long", "int64") for at in range(integers)} | {
        f"f{at}": ("double", "float64") for at in range(floats)
    }
    reads = [*numbers, "q.n", "q.x", "r.x", "r.n"]
    parameters = "".join(f"{spelt} {name}, " for name, (spelt, _) in numbers.items())
    source = f"""typedef struct {{ long n; double x; }} Q; typedef struct {{ double x; int n; }} R;
    void answer(double *x, {parameters} Q q, R r) {{ {"".join(f"*x++ = {read};" for read in reads)} }}"""
    args = [f"out x: float64[{len(reads)}]", *(f"{name}: {dtype}" for name, (_, dtype) in numbers.items())]
    args += ["q: struct{n: int64, x: float64}", "r: struct{x: float64, n: int32}"]
    result = manager.load(source_kernel(tmp_path, source, args=args))(*range(1, len(numbers) + 1), (50, 51), (52, 53))
    assert result.tolist() == [*range(1, len(numbers) + 1), 50, 51, 52, 53]


def test_halves_and_complex_numbers(manager, tmp_path, kcache):
    source = """void answer(double *x, _Float16 h, float _Complex c, double _Complex d, __bf16 b) {
        x[0] = h, x[1] = __real__ c, x[2] = __imag__ c, x[3] = __real__ d, x[4] = __imag__ d;
        x[5] = *(unsigned short *)&b; }"""
    args = ["out x: float64[6]", "h: float16", "c: complex64", "d: complex128", "b: bfloat16"]
    mod = manager.load(source_kernel(tmp_path, source, args=args, flags=["-D__bf16=_Float16", "-fno-strict-aliasing"]))
    assert mod(np.float16(1.5), 2 + 3j, np.complex128(4), 1.01).tolist() == [1.5, 2, 3, 4, 0, 0x3F81]
    with pytest.raises(ArgumentError, match="'h' does not fit float16"):
        mod(1e6, 0, 0, 0)
    shown = json.loads(kcache("run", "answer", "0.5", "1+2j", "3", "0", "--json").stdout)
    assert shown["outputs"][0]["first"] == [0.5, 1, 2, 3]


def test_struct_is_a_tuple_a_mapping_or_a_record(manager, tmp_path):
    source = "struct P { float scale; int shift; }; void answer(float *x, struct P p) { *x = p.scale * 10 + p.shift; }"
    mod = manager.load(source_kernel(tmp_path, source, args=["out x: float32[1]", PARAMETERS]))
    record = np.array([(3, 2)], [("shift", ">i8"), ("scale", "f8")])
    backwards = namedtuple("Backwards", "shift scale")(3, 2)
    for value in ((2, 3), {"shift": 3, "scale": 2}, record[0], record.reshape(()), backwards):
        assert mod(value)[0] == 23
    out = np.zeros(1, "float32")
    mod.launch([], [], [Address(out.ctypes.data, 4)], scalars={"p": (4, 5)})
    assert out[0] == 45
    for value, cause in (
        ((2,), "pass a tuple, a mapping or a NumPy record of 2"),
        ({"scale": 2}, r"has the fields \['scale'\]"),
        ((2, 0.5), "'p.shift' must be an integer"),
        ((2, 1 << 40), "does not fit int32"),
        (record, "NumPy record of 2"),
    ):
        with pytest.raises(ArgumentError, match=cause):
            mod(value)


def test_opencl_takes_vectors_structs_and_local_memory_anywhere(cache, tmp_path, opencl):
    from pyopencl import cltypes

    source = """typedef struct { char c; float3 v; float after; } P;
    kernel void answer(local float *tile, global const float *a, P p, local int *other,
                       float3 w, global float *x, int n) {
        int at = get_local_id(0);
        tile[at] = a[at], other[at] = 1;
        barrier(CLK_LOCAL_MEM_FENCE);
        x[at] = tile[n - 1 - at] + other[0] + p.c + p.v.z + p.after + w.z; }"""
    args = ["local tile: float32[n]", "in a: float32[n]", "p: struct{c: int8, v: float3, after: float32}"]
    args += ["local other: int32[n + 1]", "w: float3", "out x: float32[n]", "n: int32"]
    kernel = source_kernel(tmp_path, source, "answer.cl", args, global_size=["n"], local_size=["(2*n) / 2"])
    mod = KernelManager(opencl, cache).load(kernel)
    result = mod(np.arange(4, dtype="float32"), (10, (0, 0, 100), 1000), cltypes.make_float3(0, 0, 10000))
    assert result.tolist() == [11114, 11113, 11112, 11111]
    with pytest.raises(ArgumentError, match="its local memory is"):
        mod(np.zeros(1 << 23, "float32"), (0, (0, 0, 0), 0), (0, 0, 0))
    with pytest.raises(CompileError, match="where the kernel has a pointer to local memory"):
        KernelManager(opencl, cache).load(source_kernel(tmp_path, source, "answer.cl", ["tile: int64", *args[1:]]))


def test_layouts_are_nvccs(tmp_path, need):
    types = {"float2": "float2", "float3": "float3", "float4": "float4", "uchar4": "uchar4", "half2": "__half2"}
    types |= {"short3": "short3", "longlong2": "longlong2", "complex64": "cuComplex", "complex128": "cuDoubleComplex"}
    lines = ["#include <cuda_fp16.h>", "#include <cuComplex.h>"]
    for dtype, spelt in types.items():
        layout = lay_out(parse_value_type(f"struct{{a: int8, b: {dtype}, c: int8}}"), Processor.CUDA)
        lines.append(f"struct S_{dtype} {{ char a; {spelt} b; char c; }};")
        lines.append(
            f"static_assert(sizeof(S_{dtype}) == {layout.size} && offsetof(S_{dtype}, c) == {layout.numbers[-1][0]});"
        )
    (tmp_path / "k.cu").write_text("\n".join(lines))
    checked = subprocess.run([need("nvcc"), "--ptx", "k.cu"], cwd=tmp_path, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stderr


def test_shapes_take_arithmetic(manager, tmp_path):
    source = """void answer(const int *starts, int *sizes, char *bits, long n) {
        for (long i = 0; i < n; i++) sizes[i] = starts[i + 1] - starts[i]; }"""
    args = ["in starts: int32[n+1]", "out sizes: int32[n]", "out bits: uint8[(n + 7) / 8]", "n: int64"]
    mod = manager.load(source_kernel(tmp_path, source, args=args))
    starts = np.arange(10, dtype="int32") ** 2
    for call in (mod, mod.enqueue, mod.enqueue):
        sizes, bits = call(starts)
        assert (sizes.tolist(), bits.shape) == (list(range(1, 18, 2)), (2,))
    assert mod.sizes_for([Address(starts.ctypes.data, 40)]) == ([36, 2], [])
    with pytest.raises(ArgumentError, match=r"has shape \[0\], expected \[n \+ 1=1\]"):
        mod(starts[:0])


def test_input_is_checked_against_a_size_that_comes_later(manager, tmp_path):
    args = ["in packed: uint8[n / 8]", "out x: int32[n - 9]", "n: int64"]
    mod = manager.load(source_kernel(tmp_path, "void answer(void) {}", args=args))
    assert mod(np.zeros(2, "uint8"), 16).shape == (7,)
    for length, n, cause in ((3, 16, r"expected \[n / 8=2\]"), (1, 8, "would have a size of -1, from n - 9")):
        with pytest.raises(ArgumentError, match=cause):
            mod(np.zeros(length, "uint8"), n)


@pytest.mark.parametrize("device", ["cpu", "opencl"])
def test_body_sees_a_size_that_is_solved_for(cache, opencl, device):
    args = ["in a: float32[2*n + 1]", "out b: float32[n + 1]"]
    mod = KernelManager(device, cache).load(Kernel(name="evens", body="b(gid0) = a(2 * gid0) + n;", args=args))
    assert mod(np.arange(5, dtype="float32")).tolist() == [2, 4, 6]


NUMBERS = st.integers(1, 50).map(str)
SUMS = st.recursive(NUMBERS, lambda inner: st.builds("({} {} {})".format, inner, st.sampled_from("+*"), inner))


@given(st.lists(st.tuples(st.sampled_from("+*/%"), SUMS), max_size=6))
def test_arithmetic_agrees_with_pythons(steps):
    text = "n" + "".join(operator + operand for operator, operand in steps)
    assert evaluate(parse_size(text), {"n": 1000}) == eval(text.replace("/", "//"), {"n": 1000})


@pytest.mark.parametrize(
    ("argument", "cause"),
    [
        ("in a: float32[n +]", "arithmetic with"),
        ("in a: float32[n ** 2]", "arithmetic with"),
        ("in a: float32[n) + (1]", "arithmetic with"),
        ("in a: float32[__import__('os')]", "arithmetic with"),
        ("in a: float32[1 / 0]", "divides by zero"),
        ("in a: float32[n / 2]", "nothing gives the size 'n'"),
        ("in a: float3[n]", "3 items in CUDA and 4 in OpenCL"),
        ("p: struct{}", "expected a field's name"),
        ("p: struct{a: float}", "write float32"),
        ("p: struct{a: int8, a: int8}", "declared twice"),
        ("p: struct{a: float64[600]}", "at most 4,096 bytes"),
        ("p: " + "struct{a: " * 9 + "int8" + "}" * 9, "at most 8 deep"),
        ("v: float8", "write a vector of 8 as float32x8"),
    ],
)
def test_wrong_argument_is_refused_with_its_cause(argument, cause):
    with pytest.raises(ArgumentError, match=re.escape(cause)):
        Signature([argument])
