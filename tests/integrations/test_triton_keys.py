"""What Triton's own hash leaves out is in kcache's key. Kernels are compiled and read, and never launched."""

import importlib.util

import pytest

from support.changes import check_each_change, check_recache
from support.differential import check_seed, seeds
from support.nodes import Node
from support.samples import write_all


@pytest.fixture(autouse=True)
def triton_is_installed(unavailable):
    if not importlib.util.find_spec("triton"):
        unavailable("triton is not installed")


COMPILING = r"""
import hashlib, json, re, types
import triton, triton.language as tl
from triton.backends.compiler import GPUTarget

def compiled(kernel, constants={}, pointer="*fp32", **options):
    signature = {"x": pointer} | dict.fromkeys(constants, "constexpr")
    source = triton.compiler.ASTSource(kernel, signature, constants)
    return triton.compile(source, GPUTarget("cuda", 90, 32), options)

def code_of(*arguments, **options):
    # The rest of the PTX names the folder of the program.
    ptx = compiled(*arguments, **options).asm["ptx"].partition(".file")[0]
    return hashlib.sha256(re.sub(r"//.*", "", ptx).encode()).hexdigest()[:12]

def pretend_gpu(arch=90, name="NVIDIA H100", multiprocessors=132):
    triton.runtime.driver.set_active(types.SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", arch, 32),
        get_current_device=lambda: 0,
        get_device_interface=lambda: types.SimpleNamespace(get_device_name=lambda _: name),
        utils=types.SimpleNamespace(get_device_properties=lambda _: {"multiprocessor_count": multiprocessors}),
    ))
"""

HELPERS = """
import collections, os
import triton, triton.language as tl
import conf
from conf import DTYPE

class Settings:
    value = tl.constexpr(conf.NUMBER)

    def __repr__(self):
        return "Settings()"

PAIR = collections.namedtuple("Pair", "first second")(0, conf.NUMBER)
os.environ["NUMBER"] = str(conf.NUMBER)

@triton.jit
def rounded(value):
    return value.to(DTYPE).to(tl.float32)

tl.tensor.rounded = rounded

@triton.jit
def with_default(value=conf.VALUE):
    return value

@triton.constexpr_function
def from_module():
    return conf.TABLE["number"]

@triton.constexpr_function
def from_environment():
    return int(os.environ["NUMBER"])

def storing(dtype):
    @triton.jit
    def closure(x):
        tl.store(x, tl.load(x).to(dtype).to(tl.float32))
    return closure
"""

# Each is the body of a kernel, whose text is the same in both programs.
WAYS_TO_READ = {
    "global_dtype": "tl.store(x, tl.load(x).to(DTYPE).to(tl.float32))",
    "through_a_module": "tl.store(x, conf.VALUE)",
    "through_a_class": "tl.store(x, helpers.Settings.value)",
    "through_a_local_name": "m: tl.constexpr = conf; tl.store(x, m.VALUE)",
    "through_getattr": "tl.store(x, getattr(conf, 'VALUE'))",
    "named_tuple": "tl.store(x, helpers.PAIR.second)",
    "global_of_a_callee": "tl.store(x, helpers.rounded(tl.load(x)))",
    "added_method": "tl.store(x, tl.load(x).rounded())",
    "default_of_a_callee": "tl.store(x, helpers.with_default())",
    "chosen_builtin": "tl.store(x, conf.OPERATION(tl.load(x)))",
    "constexpr_function": "tl.store(x, helpers.from_module())",
    "environment": "tl.store(x, helpers.from_environment())",
    "gpu_of_the_host": "tl.store(x, 1 + tl.target_info.cuda_capability_geq(9))",
}


def program_that_reads(number, dtype, operation, arch):
    conf = f"""import triton.language as tl
NUMBER, DTYPE, OPERATION, ARCH = {number}, tl.{dtype}, tl.{operation}, {arch}
VALUE, TABLE = tl.constexpr(NUMBER), {{"number": NUMBER}}
"""
    kernels = "".join(f"@triton.jit\ndef {name}(x):\n    {body}\n" for name, body in WAYS_TO_READ.items())
    main = f"""from compiling import *
import conf, helpers
from conf import DTYPE
pretend_gpu(conf.ARCH)
{kernels}
@triton.jit
def takes_an_object(x, SETTINGS: tl.constexpr):
    tl.store(x, SETTINGS.value.value)

@triton.jit
def takes_a_function(x, FUNCTION: tl.constexpr):
    tl.store(x, FUNCTION(tl.load(x)))

results = {{name: code_of(globals()[name]) for name in {list(WAYS_TO_READ)}}}
results["closure"] = code_of(helpers.storing(DTYPE))
results["object"] = code_of(takes_an_object, {{"SETTINGS": helpers.Settings()}})
results["function"] = code_of(takes_a_function, {{"FUNCTION": helpers.rounded}})
print(json.dumps(results))
"""
    return {"compiling.py": COMPILING, "conf.py": conf, "helpers.py": HELPERS, "main.py": main}


def test_values_are_in_the_key_however_they_are_reached(tmp_path):
    before, after = program_that_reads(1, "float16", "floor", 80), program_that_reads(2, "bfloat16", "ceil", 90)
    check_each_change(tmp_path, before, after)


SETTINGS = """
from compiling import *
import os, conf

@triton.jit
def product(x):
    at = x + tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    tl.store(at, tl.dot(tl.load(at), tl.load(at)))

@triton.jit
def double(x):
    tl.store(x, 2 * tl.load(x))

def under(group, name, value, read):
    with group.scope():
        setattr(group, name, value)
        return read()

def is_for_a_debugger():
    return b".nv_debug_info_reg" in compiled(double).asm["cubin"]

# A knob is then set in this process alone, and not in a variable, where Triton's hash might see it.
knobs = triton.knobs
knobs.propagate_env = False
print(json.dumps({
    "precision": under(knobs.language, "fp32_default", "ieee" if conf.ON else "tf32", lambda: code_of(product)),
    "optimiser": under(knobs.nvidia, "disable_ptxas_opt", conf.ON, is_for_a_debugger),
    "stages": under(knobs.compilation, "store_binary_only", conf.ON, lambda: sorted(compiled(double, num_warps=1).asm)),
}))
"""


def test_settings_are_in_the_key(tmp_path):
    files = {"compiling.py": COMPILING, "main.py": SETTINGS}
    check_each_change(tmp_path, files | {"conf.py": "ON = False"}, files | {"conf.py": "ON = True"})


PATCHED = """
from compiling import *
import conf

def with_patch(owner, name, patch):
    @triton.jit
    def kernel(x):
        tl.store(x, tl.load(x) * 3)
    stock = vars(owner)[name]
    setattr(owner, name, patch(getattr(owner, name)))
    try:
        return code_of(kernel)
    finally:
        setattr(owner, name, stock)

def of_operator(multiply):
    return lambda a, b, _semantic=None: multiply(a, conf.FACTOR, _semantic=_semantic)
def of_back_end(make_ptx):
    return lambda *arguments: make_ptx(*arguments).replace("0f40400000", conf.BITS)
print(json.dumps({
    "operator": with_patch(tl.tensor, "__mul__", of_operator),
    "back end": with_patch(triton.backends.backends["nvidia"].compiler, "make_ptx", of_back_end),
}))
"""


def test_patches_to_triton_are_in_the_key(tmp_path):
    files = {"compiling.py": COMPILING, "main.py": PATCHED}
    before, after = "FACTOR, BITS = 5, '0f40A00000'", "FACTOR, BITS = 7, '0f40E00000'"
    check_each_change(tmp_path, files | {"conf.py": before}, files | {"conf.py": after})


# Nothing can be timed without a GPU, so each case says which configuration is the fastest.
TUNING = """
from compiling import *
import sys
conf = types.ModuleType("conf")

def tuned(name, multiprocessors, value, fastest):
    pretend_gpu(90, name, multiprocessors)
    conf.VALUE = tl.constexpr(value)

    @triton.autotune([triton.Config({"BLOCK": 2**n}) for n in range(8)], key=["n"], cache_results=True)
    @triton.jit
    def kernel(n, BLOCK: tl.constexpr):
        tl.static_assert(conf.VALUE)

    kernel._bench = lambda *_, config, **__: [abs(config.kwargs["BLOCK"] - fastest)] * 3
    kernel.fn.run = lambda *_, **__: None
    kernel[(1,)](1000)
    return kernel.best_config.kwargs["BLOCK"]

print([tuned(*case) for case in json.loads(sys.argv[1])])
"""


def test_tuning_results_hit_only_for_the_same_model_and_values(tmp_path):
    write_all(tmp_path, {"compiling.py": COMPILING, "main.py": TUNING})
    remote = {"KCACHE_REMOTE": f"file://{tmp_path}/remote"}
    Node(tmp_path / "first", **remote).run(tmp_path / "main.py", '[["H100", 132, 1, 2]]')

    # The first case would choose 4 if it were tuned again. The third is a partition of the same card.
    cases = '[["H100", 132, 1, 4], ["H200", 132, 1, 8], ["H100", 16, 1, 16], ["H100", 132, 2, 32]]'
    second = Node(tmp_path / "second", **remote)
    second.run(tmp_path / "main.py", cases)
    assert second.stdout == "[2, 8, 16, 32]\n"

    manager = {"TRITON_CACHE_MANAGER": "kernel_cache.integrations.triton:CacheManager"}
    with_setting_alone = Node(tmp_path / "third", **remote, **manager)
    assert with_setting_alone.run_alone(tmp_path / "main.py", '[["H200", 132, 1, 64]]') == "[8]\n"


MODULES = """
import json, os
from triton.runtime.build import compile_module_from_src
source = '''#include <Python.h>
#include "doc.h"
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "own", DOC, -1};
PyMODINIT_FUNC PyInit_own(void) { return PyModule_Create(&module); }'''
print(compile_module_from_src(source, "own", include_dirs=[os.path.dirname(__file__)]).__doc__)
"""


def test_module_with_a_header_of_the_program_is_not_shared(tmp_path, need):
    need("cc")
    node = Node(tmp_path / "node")
    for text in ("old", "new"):
        write_all(tmp_path / "job", {"main.py": MODULES, "doc.h": f'#define DOC "{text}"'})
        node.run(tmp_path / "job/main.py")
        assert node.stdout == f"{text}\n"
        assert "own: is not cached, because it is built with headers that are not Triton's" in node.stderr


def test_recache_builds_a_kernel_and_a_tuning_result_again(tmp_path):
    main = """from compiling import *
import sys
sys.argv[1:] = ['[["H100", 132, 1, 2]]']
import tuning

@triton.jit
def one(x):
    tl.store(x, 1)
compiled(one)
"""
    check_recache(tmp_path, {"compiling.py": COMPILING, "tuning.py": TUNING, "main.py": main}, "triton", entries=2)


def test_newer_triton_whose_hash_has_lost_the_options_gives_no_wrong_hit(tmp_path):
    main = """
import triton, conf
from compiling import *
triton.__version__ = "99.0"
triton.compiler.compiler.get_cache_key = eval("lambda *given, **more: 'the same'", vars(triton.compiler.compiler))

@triton.jit
def one(x):
    tl.store(x, 1)
print(json.dumps({"warps": compiled(one, num_warps=conf.WARPS).metadata.num_warps}))
"""
    files = {"compiling.py": COMPILING, "main.py": main}
    check_each_change(tmp_path, files | {"conf.py": "WARPS = 1"}, files | {"conf.py": "WARPS = 2"})


KNOBS = {
    "constant": [3, 5, 7],
    "type": ["float16", "bfloat16", "int16"],
    "callee": ["value * value", "tl.abs(value)", "tl.floor(value)"],
    "option": [1, 2, 4],
    "argument": ["*fp32", "*fp64"],
    "function": ["tl.maximum", "tl.minimum"],
}
WAYS_TO_NAME = ["conf.CONSTANT", "CONSTANT", "conf.Holder.constant", "helpers.constant()", "getattr(conf, 'CONSTANT')"]


def write_program(choice, chance):
    conf = f"""import triton.language as tl
CONSTANT, DTYPE, FUNCTION = tl.constexpr({choice["constant"]}), tl.{choice["type"]}, {choice["function"]}
class Holder:
    constant = CONSTANT
"""
    helpers = f"""import triton, triton.language as tl
import conf
from conf import DTYPE

@getattr(triton, "constexpr_function", triton.jit)
def constant():
    return conf.CONSTANT

@triton.jit
def callee(value):
    return ({choice["callee"]}).to(tl.float32).to({chance.choice(["DTYPE", "conf.DTYPE"])}).to(tl.float32)
"""
    main = f"""from compiling import *
import conf, helpers
from conf import CONSTANT
from helpers import callee

@triton.jit
def kernel(x):
    at = x + tl.arange(0, {chance.choice([128, 256])})
    value = {chance.choice(["callee", "helpers.callee"])}(tl.load(at))
    tl.store(at, conf.FUNCTION(value {chance.choice("+-*")} {chance.choice(WAYS_TO_NAME)}, 9.0))

print(code_of(kernel, pointer="{choice["argument"]}", num_warps={choice["option"]}))
"""
    return {"compiling.py": COMPILING, "conf.py": conf, "helpers.py": helpers, "main.py": main}


@pytest.mark.parametrize("seed", seeds(in_ci=2))
def test_differential(tmp_path, seed):
    # Without this variable, the oldest versions refuse a global dtype.
    check_seed(tmp_path, seed, KNOBS, write_program, TRITON_ALLOW_NON_CONSTEXPR_GLOBALS=1)
