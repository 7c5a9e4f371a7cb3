import pytest

from kernel_cache import ArgumentError
from kernel_cache.compiler.manifest import read_manifest

MANIFEST = """# Ядра
[defaults]
flags = ["-O3"]
arch = ["sm_90", "sm_80"]

[[kernel]]
source = 'src\\add.c'
include_dirs = ["include"]
defines = { SCALE = 2, FAST = true }

[[kernel]]
name = "gpu"
entry = "add"
source = "src/add.cu"
flags = []
args = ["in a: float32[n]"]
global_size = ["n"]
local_size = ["256"]
"""


def read(folder, text):
    (folder / "kernels.toml").write_text(text)
    return read_manifest(str(folder))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_manifest_with_defaults_as_windows_saves_it(tmp_path, encoding):
    (tmp_path / "kernels.toml").write_bytes(MANIFEST.replace("\n", "\r\n").encode(encoding))
    cpu, gpu = read_manifest(str(tmp_path))
    assert (cpu.name, cpu.source, cpu.flags, cpu.include_dirs) == ("add", "src/add.c", ("-O3",), ("include",))
    assert (cpu.defines, cpu.arch) == ((("FAST", "1"), ("SCALE", "2")), ())
    assert (gpu.name, gpu.entry, gpu.flags, gpu.root) == ("gpu", "add", (), str(tmp_path))
    assert (gpu.arch, gpu.output, gpu.global_size, gpu.local_size) == (("sm_80", "sm_90"), "fatbin", ("n",), (256,))


def test_variants_give_one_kernel_per_combination(tmp_path):
    text = """[[kernel]]
    source = "add.c"
    args = ["in T: T[TILE, n]"]
    local_size = ["TILE"]
    defines = { X = 1 }
    variants = { T = ["float", "long long"], TILE = [8, 16] }"""
    kernels = read(tmp_path, text)
    assert [kernel.name for kernel in kernels] == ["add_float_8", "add_float_16", "add_long_long_8", "add_long_long_16"]
    last = kernels[-1]
    assert (last.entry, last.args, last.local_size) == ("add", ("in T: int64[16, n]",), (16,))
    assert dict(last.defines) == {"T": "long long", "TILE": "16", "X": "1"}


C, CUDA = "[[kernel]]\nsource = 'a.c'\n", "[[kernel]]\nsource = 'a.cu'\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[[kernel]\n", "not valid TOML: .*line 1"),
        ("", "lists no kernel"),
        ("[kernel]\nsource = 'a.c'", "in double brackets"),
        ("[[kernels]]", "unknown key 'kernels'; did you mean 'kernel'"),
        ("[defaults]\nflag = []\n" + C, r"\[defaults\]: unknown key 'flag'; did you mean 'flags'"),
        ("[[kernel]]\nname = 'a'\nsorce = 'a.c'", "kernel 'a': unknown key 'sorce'; did you mean 'source'"),
        ("[[kernel]]\nname = 'a'", "kernel 'a': has no source"),
        ("[[kernel]]\nsource = 'a.rs'", "kernel 1: a.rs: cannot tell its language"),
        (C + "flags = '-O3'", "flags: expected a list"),
        (C + "defines = {X = [1]}", "defines: X is"),
        (C + "name = '../a'", "is not an entry's name"),
        (C + C, "kernel 2: an earlier kernel is named 'a' too"),
        (C + "variants = {T = 'float'}", "variants: expected lists"),
        (C + "variants = {T = ['a b', 'a-b']}", "an earlier kernel is named 'a_a_b' too"),
        (C + f"variants = {{A = {list(range(101))}, B = {list(range(100))}}}", "past the limit of 10,000"),
        (C + "args = ['in x: int8[rows]']\nglobal_size = ['row']", "global_size: 'row' .* did you mean 'rows'"),
        (C + "local_size = [1, 1, 1, 1]", "local_size: has 4 dimensions"),
        (C + "outputs = ['a.o']", "outputs: only a kernel with a 'command'"),
        (C + "command = ['cc', '{sorce}']", "unknown placeholder {sorce}; did you mean 'source'"),
        (C + "command = ['cc', '{output}']", "there are none"),
        (C + "command = ['cc']\noutputs = ['../a.o']", "outputs: '../a.o' must be a plain relative path"),
        (C + "compiler = 'nvrtc'", "NVRTC compiles .cu files only"),
        (CUDA + "arch = 'ampere'", "arch: 'ampere' is not an architecture"),
        (CUDA + "arch = ['sm_80', 'sm_90']\noutput = 'ptx'", "output: sm_80, sm_90 cannot be built as one ptx"),
        (CUDA + "arch = ['sm_80', 'sm_90']\ncompiler = 'nvrtc'", "use nvcc for a fatbin"),
        ("x = " + "[" * 5000, "nests too deeply|not valid TOML"),
    ],
    ids=lambda value: value[-30:],
)
def test_mistake_in_a_manifest(tmp_path, text, message):
    with pytest.raises(ArgumentError, match=f"kernels.toml: .*({message})"):
        read(tmp_path, text)
