"""The headers that cuda.core's own key leaves out are in kcache's. Kernels are compiled and read, never launched."""

import importlib.util

import pytest

from support.changes import check_each_change, check_recache
from support.cuda_programs import KNOBS, write_headers, write_kernel
from support.differential import check_seed, seeds


@pytest.fixture(autouse=True)
def cuda_core_is_installed(unavailable):
    if not importlib.util.find_spec("cuda") or not importlib.util.find_spec("cuda.core"):
        unavailable("cuda.core is not installed")


COMPILING = """
import hashlib, json, os
from cuda.core import Program, ProgramOptions
from kernel_cache.integrations.cuda_core import ProgramCache

HERE = os.path.dirname(__file__)
os.chdir(HERE)

def compiled(source, **options):
    program = Program(source, "c++", ProgramOptions(arch="sm_90", **options))
    return bytes(program.compile("cubin", cache=ProgramCache()).code)

def stored(prelude, **options):
    '''Return which of the tests' numbers a kernel stores.'''
    cubin = compiled(prelude + '\\nextern "C" __global__ void fill(int *x) { *x = N; }', **options)
    return [number for number in (70017001, 70027002) if number.to_bytes(4, "little") in cubin]
"""


def test_header_is_in_the_key_however_it_is_spelt(tmp_path):
    main = r"""from compiling import *
preludes = [
    *(f'#include "{name}"' for name in ("n.h", "./n.h", "../job/n.h", "cuda/include/outer.h", f"{HERE}/n.h")),
    f"#include <{HERE}/n.h>",
    '# /* first */ include \\\n "n.h"',
    '#if __has_include("extra.h")\n#define N 70027002\n#else\n#define N 70017001\n#endif',
]
results = {prelude: stored(prelude) for prelude in preludes}
results["named"] = stored('#include "n.h"', name="fill.cu")
print(json.dumps(results))
"""
    files = {"compiling.py": COMPILING, "main.py": main, "cuda/include/outer.h": '#include "../../n.h"'}
    before, after = ({"n.h": "#define N 70017001"}, {"n.h": "#define N 70027002", "extra.h": ""})
    check_each_change(tmp_path, files | before, files | after)


def test_recache_builds_kernels_with_common_options_again(tmp_path):
    main = """from compiling import *
stored("#define N 1", std="c++20", lineinfo=True, max_register_count=32, ptxas_options=["-v"], diag_suppress=[177])
options = ProgramOptions(arch="sm_90", link_time_optimization=True)
Program("__global__ void nothing() {}", "c++", options).compile("ltoir", cache=ProgramCache())
"""
    check_recache(tmp_path, {"compiling.py": COMPILING, "main.py": main}, "cuda_core", entries=2)


def write_program(choice, chance):
    folder = chance.choice([".", "include", "cuda/include"])
    directive = chance.choice(['#include "{}/callee.h"', '  #  include"./{}/callee.h"']).format(folder)
    main = f"""from compiling import *
cubin = compiled({write_kernel(choice, directive)!r}, define_macro=("OPTION", "{choice["option"]}"))
print(hashlib.sha256(cubin).hexdigest())
"""
    return {"compiling.py": COMPILING, "main.py": main} | write_headers(choice, folder)


@pytest.mark.parametrize("seed", seeds(in_ci=2))
def test_differential(tmp_path, seed):
    check_seed(tmp_path, seed, KNOBS, write_program)
