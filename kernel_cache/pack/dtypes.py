"""The types of a tensor's items and of plain numbers."""

from kernel_cache.errors import suggestion

INTEGER_RANGES = {
    **{f"int{bits}": range(-(1 << bits - 1), 1 << bits - 1) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": range(1 << bits) for bits in (8, 16, 32, 64)},
}
SCALAR_DTYPES = (*INTEGER_RANGES, "bool", "float32", "float64")
# In the order of DLPack's codes.
FLOAT8_DTYPES = tuple(
    f"float8_{kind}" for kind in ("e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
)
ITEM_SIZES = {
    "bool": 1,
    **{f"{kind}{bits}": bits // 8 for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{f"float{bits}": bits // 8 for bits in (16, 32, 64)},
    "bfloat16": 2,
    **dict.fromkeys(FLOAT8_DTYPES, 1),
    "complex64": 8,
    "complex128": 16,
}
C_DTYPES = {"float": "float32", "double": "float64", "half": "float16", "int": "int32", "size_t": "uint64"}


def describe_unknown(dtype: str) -> str:
    hint = f"; write {C_DTYPES[dtype]}" if dtype in C_DTYPES else suggestion(dtype, ITEM_SIZES)
    return f"unknown dtype {dtype!r}{hint}"
