"""The real cuda.core, which compiles without a GPU, and the real PyOpenCL."""

import importlib.util
import os
import subprocess
import sys

import numpy as np
import pytest

from kernel_cache import KernelCache, MissError

from support.samples import KCACHE, make_pack, write_all

# In processes of their own: cuda.core looks for the driver, and other tests load a double of it.
CUDA_CORE = """
from cuda.core import Program, ProgramOptions
from cuda.core.utils import FileStreamProgramCache
from kernel_cache.integrations.cuda_core import ProgramCache

def build(cache, body="*x = 1;"):
    source = 'extern "C" __global__ void one(int *x) { %s }' % body
    return bytes(Program(source, "c++", ProgramOptions(arch="sm_90")).compile("cubin", cache=cache).code)
"""


@pytest.fixture
def cuda_core(kcache, unavailable):
    if not importlib.util.find_spec("cuda") or not importlib.util.find_spec("cuda.core"):
        unavailable("cuda.core is not installed")

    def run(program):
        command = [KCACHE, "exec", sys.executable, "-c", f"{CUDA_CORE}\nif True:{program}"]
        result = subprocess.run(command, capture_output=True, text=True, timeout=100)
        assert result.returncode == 0, result.stderr
        return result.stderr.splitlines()[-1]

    return run


def test_cubin_that_is_cut_short_is_rebuilt_where_stock_returns_it(cuda_core, kcache):
    summary = cuda_core("""
        import os, pathlib
        lengths = []
        for cache, folder in ((FileStreamProgramCache("stock"), "stock"), (ProgramCache(), "cache")):
            whole = build(cache)
            files = filter(os.path.isfile, pathlib.Path(folder).rglob("*"))
            os.truncate(max(files, key=os.path.getsize), 100)
            lengths += [len(build(cache)), len(build(cache))]
        assert lengths == [100, 100, len(whole), len(whole)], lengths
    """)
    assert summary.startswith("kcache: 1 hit, 2 builds")
    assert kcache("ls").stdout.splitlines()[1].split()[1:4:2] == ["cuda_core", "sm_90"]


def test_processes_compile_once_and_a_failure_holds_nobody_up(cuda_core, monkeypatch):
    monkeypatch.setenv("KCACHE_STRICT", "1")
    monkeypatch.setenv("KCACHE_LOCK_TIMEOUT", "60")
    summary = cuda_core("""
        import multiprocessing
        slow = "float t = *x;" + "t = sinf(t) + cosf(t);" * 40 + "*x = t;"
        start = multiprocessing.Barrier(4)

        def work():
            start.wait()
            build(ProgramCache(), slow)
            try:
                Program("wrong", "c++", ProgramOptions(arch="sm_90")).compile("cubin", cache=ProgramCache())
            except Exception as error:
                assert "NVRTC" in str(error), error
                start.wait(80)

        workers = [multiprocessing.get_context("fork").Process(target=work) for _ in range(4)]
        [worker.start() for worker in workers]
        assert [worker.join() or worker.exitcode for worker in workers] == [0] * 4
    """)
    assert summary.startswith("kcache: 3 hits, 1 build,")


def test_program_cache_is_a_mapping_of_its_own_entries(cuda_core, cache):
    cache.insert("other", make_pack())
    cuda_core("""
        import pytest
        with ProgramCache() as cache:
            assert cache.get("k") is None and len(cache) == 0
            cache["k"] = b"first"
            cache.update({b"k": bytearray(b"second"), "empty": b""})
            assert (cache[b"k"], cache["empty"], len(cache)) == (b"second", b"", 2)
            del cache["k"]
            for wrong, error in ((lambda: cache["k"], KeyError), (lambda: cache.__delitem__("k"), KeyError),
                                 (lambda: cache[1], TypeError), (lambda: cache.update({"k": "text"}), TypeError)):
                with pytest.raises(error):
                    wrong()
            cache.clear()
            assert len(cache) == 0
    """)
    assert cache.search("other")


@pytest.fixture
def answer(opencl, kcache):
    """Build with the default cache, and run as a PyOpenCL user would."""
    import pyopencl as cl

    from kernel_cache.integrations.pyopencl import build_program

    def run(expression, prelude="", options=None):
        program = build_program(
            opencl.context, f"{prelude}\nkernel void k(global int *x) {{ *x = {expression}; }}", options
        )
        assert type(program) is cl.Program
        result = opencl.empty([1], np.int32)
        program.k(result.queue, (1,), None, result.data)
        return result.get()[0]

    return run


def test_program_is_built_once_and_follows_its_headers(answer, root, tmp_path, monkeypatch):
    write_all(tmp_path, {"a/v.h": '#include "w.h"\n#define V W', "a/w.h": "#define W 1", "first/other.h": ""})

    def value(*folders):
        return answer("V + X", "#include <v.h>", [*(f"-I{tmp_path / each}" for each in folders), "-D", "X=10"])

    assert [value("first", "a"), value("first", "a")] == [11, 11]
    os.rename("a", "moved")
    assert value("first", "moved") == 11 and KernelCache(root).stats()["builds"] == 1
    os.truncate(next(root.glob("k_*.clbin")), 100)
    assert value("first", "moved") == 11
    write_all(tmp_path, {"first/v.h": "#define V 2"})
    assert value("first", "moved") == 12
    monkeypatch.setenv("KCACHE_NO_COMPILE", "1")
    monkeypatch.setenv("PYOPENCL_BUILD_OPTIONS", "-cl-opt-disable")
    with pytest.raises(MissError, match=r"^k_"):
        value("first", "moved")


def test_errors_are_pyopencls_own_and_what_cannot_be_keyed_is_not_cached(answer, root, tmp_path, warnings):
    import pyopencl as cl

    with pytest.raises(cl.RuntimeError, match="undeclared identifier 'missing'"):
        answer("missing")
    write_all(tmp_path, {"v.h": "#define V 5"})
    assert answer("V", '#define NAME "v.h"\n#include NAME', f"-I {tmp_path}") == 5
    assert warnings() == ["kcache: k: is not cached, because <source> includes a file through a macro"]
    assert not list(root.glob("*.json"))


def test_header_is_followed_in_the_working_folder_and_by_its_whole_path(answer, tmp_path):
    def values(number):
        write_all(tmp_path, {"here.h": f"#define HERE {number}", "far/away.h": f"#define AWAY {number}"})
        return answer("HERE", '#include "here.h"', "-I ."), answer("AWAY", f"#include <{tmp_path}/far/away.h>")

    assert [values(1), values(2)] == [(1, 1), (2, 2)]


def test_question_to_cuda_cores_cache_is_no_compile(root):
    from kernel_cache.integrations.cuda_core import ProgramCache

    programs = ProgramCache(KernelCache(root, no_compile=True))
    assert programs.get("the program's own key") is None and programs.cache.stats()["builds"] == 0
    programs["the program's own key"] = b"what it has compiled"
    assert programs.cache.stats()["builds"] == 1
