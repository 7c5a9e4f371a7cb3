"""The CUDA kernel that the differential tests of CuPy and cuda.core generate."""

KNOBS = {
    "header": [3, 5, 7],
    "callee": ["x * x", "x + 11", "-x"],
    "type": ["int", "float", "double"],
    "option": [13, 17, 19],
    "constant": [23, 29],
}


def write_kernel(choice, directive):
    """Return the source. The `directive` must include `callee.h`, and the compile must define OPTION."""
    body = f"*x = callee(*x) * HEADER + OPTION * {choice['constant']};"
    return f'{directive}\nextern "C" __global__ void kernel(T *x) {{ {body} }}'


def write_headers(choice, folder):
    """Return `callee.h` and the header that it includes, by their paths."""
    return {
        f"{folder}/callee.h": f'#include "parts/values.h"\n__device__ T callee(T x) {{ return {choice["callee"]}; }}',
        f"{folder}/parts/values.h": f"#define HEADER {choice['header']}\ntypedef {choice['type']} T;",
    }
