"""The real CuPy. Without a GPU it compiles, and cannot load a kernel, so the tests read the compiled code."""

import pytest

from support.changes import check_each_change, check_recache
from support.cuda_programs import KNOBS, write_headers, write_kernel
from support.differential import check_seed, seeds
from support.samples import write_all

COMPILING = """
import hashlib, json, os
from cupy.cuda import compiler

HERE = os.path.dirname(__file__)
os.chdir(HERE)

class Module:
    def load(self, cubin):
        self.cubin = cubin

    def _set_mapping(self, mapping):
        self.mapping = mapping

# Each of these would ask the device.
compiler.function = type("function", (), {"Module": Module})
compiler._get_arch_for_options_for_nvrtc = lambda arch: ("-arch=sm_80", "cubin")

def compiled(source, options=(), **more):
    return compiler._compile_module_with_cache(source, tuple(options), arch="80", **more)

def stored(prelude, options=(), **more):
    '''Return which of the tests' numbers a kernel stores.'''
    cubin = compiled(prelude + '\\nextern "C" __global__ void fill(int *x) { *x = N; }', options, **more).cubin
    return [number for number in (70017001, 70027002) if number.to_bytes(4, "little") in cubin]
"""
NUMBERS = (70017001, 70027002)


def programs_with(main, headers):
    """Return the program for each of the two numbers, which NUMBER stands for in the headers."""
    files = {"compiling.py": COMPILING, "main.py": f"from compiling import *\n{main}"}
    return [files | {name: text.replace("NUMBER", str(each)) for name, text in headers.items()} for each in NUMBERS]


def test_header_is_in_the_key_however_it_is_spelt_and_wherever_it_lies(tmp_path, need):
    need("nvcc")
    main = r"""
from cupy._core.core import assemble_cupy_compiler_options as with_cupys_folders
folder = f"{HERE}/include"
ways = [
    *(("#include <n.h>", [option]) for option in (f"-I{folder}", f"-I={folder}", f"-I {folder}", "-Iinclude")),
    *(("#include <n.h>", [option, folder]) for option in ("-I", "--include-path")),
    ("#include <n.h>", [f"--include-path={folder}"]),
    ("", [f"--pre-include={folder}/n.h"]),
    ("", ["-include", "n.h", "-Iinclude"]),
    (f'#  include "{folder}/n.h"', []),
    (f"#include <{folder}/n.h>", []),
    ("#inc\\\nlude <n.h>", ["-Iinclude"]),
    ("# /* first */ include <n.h>", ["-Iinclude"]),
    ("#include <deeper/outer.h>", ["-Iinclude"]),
    *(("#include <n.h>", [f"-I{HERE}/{name}/include"]) for name in ("cuda", "targets", "site-packages/nvidia")),
    # The second program has two headers more.
    ("#include <shadowed.h>", ["-Iearlier", "-Iinclude"]),
    ("#if __has_include(<extra.h>)\n#define N 70027002\n#else\n#define N 70017001\n#endif", ["-Iearlier"]),
]
results = {repr(way): stored(*way) for way in ways}

# From 14.3, it is the compile that adds CuPy's folders and the toolkit's.
switches = ["use_bundled_headers", "use_toolkit_headers"] if hasattr(compiler, "_header_cache_keys") else []
prelude = "#include <cupy/complex.cuh>\n#include <cuda_fp16.h>\n#include <n.h>"
results["installed"] = stored(prelude, with_cupys_folders(("-Icuda/include",)), **dict.fromkeys(switches, True))

template = "#include <n.h>\ntemplate <int n> __global__ void named() {}"
results["name expression"] = compiled(template, ["-Iinclude"], name_expressions=["named<N>"]).mapping

# Only the host's compiler knows of this folder, and only nvcc's pass for the device includes the header.
os.environ["CPATH"] = folder
results["nvcc"] = stored("#ifdef __CUDA_ARCH__\n#include <n.h>\n#endif", backend="nvcc")
print(json.dumps(results))
"""
    folders = ("include", "cuda/include", "targets/include", "site-packages/nvidia/include")
    headers = {f"{folder}/n.h": "#define N NUMBER" for folder in folders}
    headers |= {"include/deeper/outer.h": '#include "../n.h"', "include/shadowed.h": "#define N 70017001"}
    before, after = programs_with(main, headers)
    check_each_change(tmp_path, before, after | {"earlier/shadowed.h": "#define N 70027002", "earlier/extra.h": ""})


def test_header_that_a_macro_names_is_compiled_every_time(node, tmp_path):
    one, main = node(), """print(stored("#include HEADER", ["-I.", "-DHEADER=<n.h>"]))"""
    for number, files in zip(NUMBERS, programs_with(main, {"n.h": "#define N NUMBER"}), strict=True):
        write_all(tmp_path / "job", files)
        one.run(tmp_path / "job/main.py")
        assert one.stdout == f"[{number}]\n"
        assert "fill: is not cached, because <source> includes a file through a macro" in one.stderr


def test_newer_cupy_whose_key_has_lost_the_options_gives_no_wrong_hit(tmp_path):
    main = """import cupy, conf
cupy.__version__, compiler._hash_hexdigest = "99.0", lambda *parts: "the same"
print(json.dumps({"option": stored("", [f"-DN={conf.N}"])}))
"""
    check_each_change(tmp_path, *programs_with(main, {"conf.py": "N = NUMBER"}))


def test_recache_builds_a_kernel_again(tmp_path):
    files, _ = programs_with('stored("#include <n.h>", ["-I."])', {"n.h": "#define N NUMBER"})
    check_recache(tmp_path, files, "cupy", entries=1)


def write_program(choice, chance):
    folder = chance.choice(["include", "cuda/include", "src/targets"])
    option = chance.choice([[f"-I{folder}"], ["-I", folder], [f"-I={folder}"], [f"--include-path={folder}"]])
    directive = chance.choice(["#include <callee.h>", '#include "callee.h"', "  #  include<callee.h>"])
    main = f"""from compiling import *
cubin = compiled({write_kernel(choice, directive)!r}, {[*option, f"-DOPTION={choice['option']}"]}).cubin
print(hashlib.sha256(cubin).hexdigest())
"""
    return {"compiling.py": COMPILING, "main.py": main} | write_headers(choice, folder)


@pytest.mark.parametrize("seed", seeds(in_ci=2))
def test_differential(tmp_path, seed):
    check_seed(tmp_path, seed, KNOBS, write_program)
