"""The code around a kernel's body, in C, OpenCL C or CUDA.

The body becomes a function of the operands and the work-item's index, so that `return` ends one item. The kernel
calls it in a loop on the CPU, and once per thread elsewhere.
"""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from kernel_cache.errors import ArgumentError
from kernel_cache.pack.argument import Argument, Component
from kernel_cache.pack.signature import Signature
from kernel_cache.pack.sizes import Size, name_given_by, names_in, product, start_and_step
from kernel_cache.source.operands import Operand, TileOperand

_INTEGERS = {"int8": "char", "int16": "short", "int32": "int", "int64": "long"}
_TYPES = {
    **{name: spelt.replace("char", "signed char") for name, spelt in _INTEGERS.items()},
    **{f"u{name}": f"unsigned {spelt}" for name, spelt in _INTEGERS.items()},
    "float32": "float",
    "float64": "double",
    "bool": "unsigned char",
}
_HALF = {"c": "_Float16", "opencl": "half", "cuda": "__half"}
# Only CUDA has the type, so a body computes in float. Narrowing rounds to the nearest even, and keeps a NaN one.
_BFLOAT16 = """typedef union { unsigned kc_bits; float kc_number; } kc_float;
FUNCTION float kc_widen(unsigned short kc_x) {
    kc_float kc_y; kc_y.kc_bits = (unsigned)kc_x << 16; return kc_y.kc_number;
}
FUNCTION unsigned short kc_narrow(float kc_x) {
    kc_float kc_y; kc_y.kc_number = kc_x;
    return kc_x != kc_x ? 0x7fc0 : (kc_y.kc_bits + 0x7fff + (kc_y.kc_bits >> 16 & 1)) >> 16;
}"""
_IMAGE_KINDS = {"float32": "f", "float16": "f", "int32": "i", "uint32": "ui"}
_GROUP_SIZES = {"opencl": 64, "cuda": 256}
_RESERVED = re.compile(
    r"_[_A-Z].*|kc_.*|gid\d+|(?:u?(?:char|short|int|long)|half|float|double)(?:2|3|4|8|16)?|image\w+_t|size_t"
    r"|auto|bool|break|case|const|continue|default|do|else|enum|extern|false|for|goto|if|inline|register|restrict"
    r"|return|signed|sizeof|static|struct|switch|true|typedef|typeof|union|unsigned|void|volatile|while|asm"
    r"|constant|generic|global|kernel|local|pipe|private|read_only|read_write|uniform|write_only"
    r"|and|catch|class|delete|friend|namespace|new|not|operator|or|protected|public|template|this|throw|try|using"
    r"|virtual|xor|blockDim|blockIdx|gridDim|threadIdx|main"
)
# A kernel may have such a name, but its function cannot.
_LIBRARY_FUNCTIONS = re.compile(
    "abs|min|max|round|rint|fmax|fmin|rsqrt|sign|clamp|mix|step|dot|cross|select|shuffle|normalize|length|distance"
    "|any|all|mad|fma|tgamma|y0|y1|j0|j1|div|index|conj|norm|norm3d|rand|free|" + "|".join(dir(math))
)
_COMMENT_OR_STRING = re.compile(r"//[^\n]*|/\*.*?\*/|\"(?:\\.|[^\"\\\n])*\"", re.DOTALL)


@dataclass(frozen=True, slots=True)
class Written:
    """The source that was written around a body, and how to launch it."""

    text: str
    entry: str
    args: tuple[str, ...]
    global_size: tuple[int | str, ...]
    local_size: tuple[int | str, ...]


def check_names(operands: Sequence[Operand]) -> None:
    """Every name that the body can see must mean one thing."""
    scalars = {each.name for each in operands if isinstance(each, Argument) and not each.direction}
    tensors = [each for each in operands if isinstance(each, Argument) and each.direction]
    meanings = [(each.name, f"the operand {each.name!r}") for each in operands]
    for tensor in tensors:
        derived = [*(part.name for part in _components(tensor)), f"{tensor.name}_type", f"{tensor.name}_write"]
        meanings += [(name, f"a part of {tensor.name!r}") for name in derived]
    symbols = {name for tensor in tensors for size in tensor.shape for name in names_in(size)}
    meanings += [(symbol, "a size") for symbol in sorted(symbols - scalars)]
    seen: dict[str, str] = {}
    for name, meaning in meanings:
        if _RESERVED.fullmatch(name) or name in ("min", "max", "abs"):
            owner = meaning.removesuffix(f" {name!r}")
            raise ArgumentError(f"{name!r} cannot name {owner}: C, OpenCL, CUDA or kcache reserves it")
        if name in seen:
            cause = "is registered twice" if seen[name] == meaning else f"names both {seen[name]} and {meaning}"
            raise ArgumentError(f"{name!r} {cause}")
        seen[name] = meaning


def write_kernel(
    name: str, language: str, operands: Sequence[Operand], body: str, items: Sequence[int | str], macros: str = ""
) -> Written:
    """`items` is the shape of the index, by default the first output's. The body also sees what `macros` names."""
    check_names(operands)
    if _RESERVED.fullmatch(name) or name in {each.name for each in operands}:
        raise ArgumentError(f"{name!r} cannot name the kernel: it is reserved, or an operand's name")
    return _Writer(name, language, operands, body, items, macros).write()


class _Writer:
    """Writes one kernel's source, in C, OpenCL C or CUDA."""

    def __init__(
        self, name: str, language: str, operands: Sequence[Operand], body: str, items: Sequence[int | str], macros: str
    ) -> None:
        self._name = name
        self._entry_name = f"{name}_kernel" if _LIBRARY_FUNCTIONS.fullmatch(name) else name
        self._language = language
        self._body = re.sub(r"\r\n?", "\n", body.removeprefix("\ufeff"))
        self._tiles = [each for each in operands if isinstance(each, TileOperand)]
        self._operands = [each for each in operands if isinstance(each, Argument)]
        self._tensors = [each for each in self._operands if each.direction]
        written = [each for each in self._tensors if each.direction in ("out", "inout")]
        if not items and not written:
            raise ArgumentError("has no 'out' or 'inout' tensor, whose shape gives the work-items; set global_size")
        self._items = tuple(items or written[0].shape)
        code = _COMMENT_OR_STRING.sub(" ", f"{self._body}\n{macros}")
        self._words = {*re.findall(r"\w+", code), *re.findall(r"\w+", " ".join(map(str, self._items)))}
        called = set(re.findall(r"(\w+)\s*\(", code))
        self._indexed = called | {word.removesuffix("_write") for word in called}
        for name in (each.name for each in self._tensors if each.name in self._indexed):
            if re.search(rf"(?<![\w.]){name}\s*[\[+]", code) and f"{name}_offset" not in self._words:
                raise ArgumentError(
                    f"its body has {name}(…), which takes any view, and {name}[…] with no {name}_offset"
                )
        # Each size that is used, and is no scalar, is read from the first tensor that has it.
        self._sizes: dict[str, tuple[Argument, Size]] = {}
        for tensor in self._tensors:
            for size, dimension in zip(tensor.shape, _components(tensor)[1 + len(tensor.shape) :], strict=True):
                symbol = name_given_by(size)
                if symbol is not None and symbol in self._words - {each.name for each in self._operands}:
                    self._sizes.setdefault(symbol, (dimension, size))

    def write(self) -> Written:
        arguments = list(self._arguments())
        signature = Signature(map(str, arguments))
        parameters = [self._parameter(each) for each in arguments]
        indices = [f"gid{axis}" for axis in range(len(self._items))]
        sizes = [f"const long {name} = {_solved(name, *each)}; (void){name};" for name, each in self._sizes.items()]
        call = f"kc_body({', '.join([*(each.name for each in arguments), *indices])});"
        inline = "static inline __device__" if self._language == "cuda" else "static inline"
        inner = ", ".join([*parameters, *(f"const long {each}" for each in indices)])
        lines = [
            *self._prelude(),
            *(line for tensor in self._tensors for line in self._accessors(tensor)),
            f"{inline} void kc_body({inner or 'void'}) {{",
            *sizes,
            *map(self._tile, self._tiles),
            f'#line 1 "{self._name}.body"',
            self._body,
            "",
            '#line 1 "after the body"',
            "}",
            *self._entry(", ".join(parameters), sizes, call),
        ]
        text = "\n".join(lines) + "\n"
        if self._language == "c":
            return Written(text, self._entry_name, tuple(signature.texts), (), ())
        count = math.prod(size for size in self._items if isinstance(size, int))
        factors = [size for size in self._items if isinstance(size, str)]
        total = product(factors if count == 1 else [*factors, count]) if factors else count
        return Written(text, self._entry_name, tuple(signature.texts), (total,), (_GROUP_SIZES[self._language],))

    def _arguments(self) -> Iterator[Argument]:
        for operand in self._operands:
            yield operand
            for part in _components(operand) if operand.direction else ():
                is_place = part.component is not None and part.component.kind != "dim"
                is_needed = any(part == each for each, _ in self._sizes.values()) or (
                    is_place and operand.name in self._indexed
                )
                if (is_needed or part.name in self._words) and not (is_place and operand.storage == "image"):
                    yield part

    def _type(self, dtype: str, owner: str) -> str:
        if dtype != "float16" and dtype not in _TYPES:
            raise ArgumentError(f"{owner}: a body cannot use {dtype}, which C, OpenCL and CUDA spell differently")
        spelt = _TYPES.get(dtype, _HALF[self._language])
        return spelt.removeprefix("signed ") if self._language == "opencl" else spelt

    def _parameter(self, argument: Argument) -> str:
        if argument.storage == "image":
            if self._language != "opencl":
                raise ArgumentError(f"{argument.name}: only an OpenCL kernel takes an image")
            return f"{'read' if argument.direction == 'in' else 'write'}_only image2d_t {argument.name}"
        if not argument.direction:
            return f"const {self._type(argument.dtype, argument.name)} {argument.name}"
        start = ("global " if self._language == "opencl" else "") + ("const " if argument.direction == "in" else "")
        item = "unsigned short" if argument.dtype == "bfloat16" else f"{argument.name}_type"
        return f"{start}{item} *{argument.name}"

    def _prelude(self) -> Iterator[str]:
        has_half = any(each.dtype == "float16" and each.storage == "buffer" for each in self._operands)
        if self._language == "c":
            yield from ("#include <stdbool.h>", "#include <tgmath.h>", "#undef I", "#undef complex")
            yield '#pragma GCC diagnostic error "-Wimplicit-function-declaration"'
        elif self._language == "cuda":
            if has_half:
                yield "#include <cuda_fp16.h>"
            yield from ("#ifndef INFINITY", "#define INFINITY __int_as_float(0x7f800000)", "#endif")
        elif has_half:
            yield "#pragma OPENCL EXTENSION cl_khr_fp16 : enable"
        if any(each.dtype == "bfloat16" for each in self._tensors):
            yield _BFLOAT16.replace("FUNCTION", "static __device__" if self._language == "cuda" else "static")
        names = (each.name for each in (*self._operands, *self._tiles))
        yield from (f"#undef {name}" for name in ("min", "max", "abs", *names))
        # The languages' own differ in which types they take, and in what they do with a mix.
        yield from ("#define min(x, y) ((x) < (y) ? (x) : (y))", "#define max(x, y) ((x) > (y) ? (x) : (y))")
        yield "#define abs(x) ((x) < 0 ? -(x) : (x) + 0)"

    def _accessors(self, tensor: Argument) -> Iterator[str]:
        name, indices = tensor.name, [f"kc_{axis}" for axis in range(len(tensor.shape))]
        if tensor.storage == "image":
            kind, is_vector = _IMAGE_KINDS[tensor.dtype], len(tensor.shape) == 3
            item, place = {"f": "float", "i": "int", "ui": "uint"}[kind], "(int2)((int)(kc_1), (int)(kc_0))"
            yield f"typedef {item}{'4' if is_vector else ''} {name}_type;"
            yield f"#define {name}(kc_0, kc_1) (read_image{kind}({name}, {place}){'' if is_vector else '.x'})"
            yield f"#define {name}_write(kc_0, kc_1, kc_value) write_image{kind}({name}, {place}, ({item}4)(kc_value))"
            return
        steps = (f"({each}) * {name}_stride{axis}" for axis, each in enumerate(indices))
        place = " + ".join([f"{name}_offset", *steps])
        if tensor.dtype == "bfloat16":
            yield f"typedef float {name}_type;"
            yield f"#define {name}({', '.join(indices)}) kc_widen({name}[{place}])"
            yield f"#define {name}_write({', '.join([*indices, 'kc_value'])}) ({name}[{place}] = kc_narrow(kc_value))"
            return
        yield f"typedef {self._type(tensor.dtype, name)} {name}_type;"
        yield f"#define {name}({', '.join(indices)}) {name}[{place}]"
        yield f"#define {name}_write({', '.join([*indices, 'kc_value'])}) ({name}[{place}] = (kc_value))"

    def _tile(self, tile: TileOperand) -> str:
        declared = f"{self._type(tile.dtype, tile.name)} {tile.name}{''.join(f'[{size}]' for size in tile.shape)}"
        if tile.values is None:
            return f"{declared} = {'{' * len(tile.shape)}0{'}' * len(tile.shape)};"
        texts = [_literal(value, tile.dtype) for value in tile.values]
        for size in reversed(tile.shape):
            texts = ["{" + ", ".join(texts[at : at + size]) + "}" for at in range(0, len(texts), size)]
        return f"const {declared} = {texts[0]};"

    def _entry(self, parameters: str, sizes: Iterable[str], call: str) -> Iterator[str]:
        start = {"c": "void", "opencl": "kernel void", "cuda": 'extern "C" __global__ void'}[self._language]
        yield from (f"#undef {self._entry_name}", f"{start} {self._entry_name}({parameters or 'void'}) {{", *sizes)
        extents = [f"((long){size})" for size in self._items]  # the cast widens the first name, and so the arithmetic
        if self._language == "c":
            yield from (f"for (long gid{at} = 0; gid{at} < {size}; gid{at}++)" for at, size in enumerate(extents))
        else:
            # One dimension, since CUDA's others stop at 65,535 blocks.
            item = {"opencl": "get_global_id(0)", "cuda": "(long)blockIdx.x * blockDim.x + threadIdx.x"}
            yield f"long kc_item = {item[self._language]};"
            yield f"if (kc_item >= {' * '.join(extents) or 1}) return;"
            for axis, size in reversed(list(enumerate(extents))):
                yield f"const long gid{axis} = kc_item" + (f" % {size}; kc_item /= {size};" if axis else ";")
        yield from (call, "}")


def _components(tensor: Argument) -> list[Argument]:
    """Its offset, its strides, then its dimensions."""
    axes = range(len(tensor.shape))
    parts = [Component(tensor.name, "offset", None)]
    parts += [Component(tensor.name, kind, axis) for kind in ("stride", "dim") for axis in axes]
    return [replace(Argument(str(part).replace(".", "_"), None, "int64"), component=part) for part in parts]


def _solved(name: str, dimension: Argument, size: Size) -> str:
    """Return C for a name's value, from a dimension whose size is written in that name."""
    start, step = start_and_step(size, name)
    return dimension.name if size == name else f"({dimension.name} - {start}) / {step}"


def _literal(value: int | float, dtype: str) -> str:
    if isinstance(value, float):
        return f"{value!r}f" if dtype == "float32" else repr(value)
    if dtype.startswith("uint"):
        return f"{value}ul" if dtype == "uint64" else f"{value}u"
    return f"({value + 1}l - 1)" if value == -(1 << 63) else str(value)
