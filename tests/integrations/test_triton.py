"""The real Triton, which compiles without a GPU."""

import importlib.util
import json
import os
import re
import runpy
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from kernel_cache import KernelCache, MissError
from kernel_cache.integrations.kit.runtime_cache import default_cache

from support.nodes import Node
from support.processes import PATIENCE, Child
from support.samples import FIXTURES, KCACHE, write_all

PROGRAM = str(FIXTURES / "triton/kernels.py")
SETTING = "kernel_cache.integrations.triton:CacheManager"


@pytest.fixture(scope="module")
def triton_kernels(unavailable):
    if not importlib.util.find_spec("triton"):
        unavailable("triton is not installed")
    return runpy.run_path(PROGRAM)


@pytest.fixture
def compile_kernel(triton_kernels, kcache, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "stock"))
    monkeypatch.setenv("TRITON_CACHE_MANAGER", SETTING)
    return triton_kernels["compile_kernel"]


@pytest.fixture
def manager_class(compile_kernel):
    from kernel_cache.integrations.triton import CacheManager

    return CacheManager


def builds(root):
    default_cache().flush()
    return KernelCache(root).stats()["builds"]


def run(*command, status=0, **variables):
    result = subprocess.run(
        [KCACHE, "exec", "--", *command], env=os.environ | variables, capture_output=True, text=True
    )
    assert result.returncode == status, result.stderr
    result.stderr = result.stderr.splitlines(keepends=True)[-1]  # Triton has warnings of its own
    return result


def test_four_processes_compile_three_kernels_once_and_the_cache_moves(compile_kernel, kcache, root, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    four = f"for i in 1 2 3 4; do {sys.executable} {PROGRAM} > out$i & done; wait"
    assert run("sh", "-c", four, TRITON_CACHE_MANAGER="", TMPDIR=str(scratch)).stderr.startswith(
        "kcache: 9 hits, 3 builds, "
    )
    (printed,) = {path.read_text() for path in tmp_path.glob("out?")}
    assert not os.listdir(scratch) and not os.path.exists("stock")
    rows = [line.split() for line in kcache("ls").stdout.splitlines()[1:]]
    kernels = [(name, "triton", "sm_90") for name in ("add", "matmul", "row_max")]
    own_hash = (f"triton_key_{sys.modules['triton'].__version__}", "triton", "unknown")
    assert [(row[0][:-33], row[1], row[3]) for row in rows] == [*kernels, own_hash]
    assert [row["processor"] for row in json.loads(kcache("ls", "--json").stdout)[:3]] == ["cuda"] * 3
    kcache("export", "warm.zip")
    shutil.move(root, "moved")
    for variables in ({"KCACHE_DIR": "moved"}, {"KCACHE_LAYERS": "warm.zip", "KCACHE_READONLY": "1"}):
        result = run(sys.executable, PROGRAM, KCACHE_NO_COMPILE="1", **variables)
        assert (result.stdout, result.stderr[:26]) == (printed, "kcache: 3 hits, 0 builds, ")


def test_new_node_takes_tritons_own_hash_from_a_bundle(kcache):
    program = """
import hashlib, triton.compiler.compiler as compiler, triton.runtime.cache as cache
sha256, calls = hashlib.sha256, []
hashlib.sha256 = lambda *data: calls.append(data) or sha256(*data)
print((getattr(cache, "triton_key", None) or compiler.triton_key)(), () in calls)
"""
    stock = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert run(sys.executable, "-c", program).stdout == stock and stock.endswith(" True\n")
    kcache("export", "warm.zip")
    on_a_new_node = run(sys.executable, "-c", program, KCACHE_DIR="new", KCACHE_LAYERS="warm.zip").stdout
    assert on_a_new_node == stock.replace(" True", " False"), "the hash is the same, and the library was not hashed"


@pytest.mark.parametrize(
    "change",
    [
        "own = home.triton_key; home.triton_key = functools.wraps(own)(lambda: own() + 'salt')",
        "own = home.triton_key; home.triton_key = functools.cache(lambda: own() + 'salt')",
        "home.__version__ += 'salt'",
    ],
)
def test_hash_that_a_program_has_changed_is_neither_shared_nor_replaced(change):
    program = """
import functools, sys, triton.compiler.compiler as compiler, triton.runtime.cache as cache
home = cache if hasattr(cache, "triton_key") else compiler
exec(sys.argv[1])
import kernel_cache
kernel_cache.activate("triton")
print("salt" in home.triton_key())
"""
    printed = [subprocess.check_output([sys.executable, "-c", program, each]) for each in (change, "", change)]
    assert printed == [b"True\n", b"False\n", b"True\n"]


def test_strict_job_whose_kernels_are_in_a_layer_does_without_tritons_hash_and_the_remote(kcache):
    run(sys.executable, PROGRAM, "add")
    kcache("export", "warm.zip", "add")
    with socket.create_server(("127.0.0.1", 0)) as closed:
        remote = f"http://127.0.0.1:{closed.getsockname()[1]}/kernels"
    variables = {"KCACHE_DIR": "new", "KCACHE_LAYERS": "warm.zip", "KCACHE_REMOTE": remote, "KCACHE_STRICT": "1"}
    assert "1 hit, 0 builds" in run(sys.executable, PROGRAM, "add", **variables).stderr


@pytest.mark.parametrize("pattern", ["*.cubin", "*.files/add.ptx", "*.files/add.json"])
def test_file_that_is_cut_short_is_rebuilt(compile_kernel, root, pattern):
    whole = dict(compile_kernel("add").asm)
    os.truncate(next(root.glob(pattern)), 100)
    assert dict(compile_kernel("add").asm) == whole == dict(compile_kernel("add").asm)
    assert builds(root) == 2


def test_stock_triton_returns_a_cubin_that_is_cut_short(compile_kernel, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_MANAGER", "triton.runtime.cache:FileCacheManager")
    compile_kernel("add")
    os.truncate(next(tmp_path.glob("stock/*/add.cubin")), 100)
    assert len(compile_kernel("add").asm["cubin"]) == 100


@pytest.mark.parametrize("source", ["directory", "bundle"])
def test_paths_outlive_the_entry(compile_kernel, kcache, root, monkeypatch, source):
    compile_kernel("add")
    if source == "bundle":
        kcache("export", "warm.zip")
        kcache("clear")
        monkeypatch.setenv("KCACHE_LAYERS", "warm.zip")
    kernel = compile_kernel("add")
    assert builds(root) == 1
    shutil.rmtree(root)
    Path("warm.zip").unlink(missing_ok=True)
    assert Path(kernel.metadata_group["add.cubin"]).read_bytes() == kernel.asm["cubin"]
    assert all(path.endswith(name) and os.path.getsize(path) for name, path in kernel.metadata_group.items())


def test_hsaco_is_the_binary_for_amd(compile_kernel, kcache):
    kernel = compile_kernel("add", target=("hip", "gfx942", 64))
    shown = json.loads(kcache("show", "add", "--json").stdout)
    assert (shown["suffix"], shown["size"], shown["processor"]) == (".hsaco", len(kernel.asm["hsaco"]), "rocm")
    assert " gfx942 " in kcache("ls").stdout


def test_failed_compile_lets_go_though_its_exception_is_kept(compile_kernel, root, monkeypatch):
    monkeypatch.setenv("KCACHE_STRICT", "1")
    monkeypatch.setenv("KCACHE_LOCK_TIMEOUT", str(PATIENCE // 2))
    with pytest.raises(Exception, match="power of 2") as kept:
        compile_kernel("add", block=3)

    def other_process():
        with pytest.raises(Exception, match="power of 2"):
            compile_kernel("add", block=3)
        return True

    assert Child(other_process).result() and kept.value
    assert KernelCache(root).stats()["lock_timeouts"] == 0


def test_miss_that_may_not_compile_names_the_kernel(compile_kernel, monkeypatch):
    monkeypatch.setenv("KCACHE_NO_COMPILE", "1")
    with pytest.raises(MissError, match=r"^add_[0-9a-f]{32}: is not in the cache"):
        compile_kernel("add")


def test_dump_and_override_are_stock_and_an_override_is_not_stored(compile_kernel, root, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_DUMP_DIR", str(tmp_path / "edit"))
    monkeypatch.setenv("TRITON_OVERRIDE_DIR", str(tmp_path / "edit"))
    with monkeypatch.context() as dumping:
        dumping.setenv("TRITON_KERNEL_DUMP", "1")
        plain = compile_kernel("add").asm["cubin"]
    (dumped,) = tmp_path.glob("edit/*/add.ttir")
    dumped.write_text(dumped.read_text().replace("arith.addf", "arith.mulf"))
    for other in set(dumped.parent.iterdir()) - {dumped}:
        other.unlink()
    with monkeypatch.context() as overriding:
        overriding.setenv("TRITON_KERNEL_OVERRIDE", "1")
        overriding.setenv("TRITON_ALWAYS_COMPILE", "1")
        assert "mul.f16" in compile_kernel("add").asm["ptx"].replace(".rn", "")
    assert compile_kernel("add").asm["cubin"] == plain and builds(root) == 2
    assert len(list(root.glob("*.json"))) == 1


def test_ir_override_is_not_stored_and_always_compile_is_a_build(compile_kernel, root, monkeypatch):
    import triton

    kernel = compile_kernel("add")
    for operation in ("sub.", "mul."):
        Path("edited.ptx").write_text(re.sub(r"add\.(?=(rn\.)?f16)", operation, kernel.asm["ptx"]))
        edited = triton.compile(kernel.src, kernel.metadata.target, {"ir_override": "edited.ptx"})
        assert edited.asm["ptx"] == Path("edited.ptx").read_text()
    assert compile_kernel("add").metadata_group == compile_kernel("add").metadata_group
    monkeypatch.setenv("TRITON_ALWAYS_COMPILE", "1")
    compile_kernel("add")
    assert builds(root) == 4


def test_lone_files_are_cached(manager_class, root, tmp_path, need):
    from triton.runtime.build import compile_module_from_src

    assert manager_class("KEY").get_file("add.notes.json") is None
    for text in ('{"best": 1}', '{"best": "é"}'):
        assert Path(manager_class("KEY").put(text, "add.notes.json", binary=False)).read_text() == text
        assert Path(manager_class("KEY").get_file("add.notes.json")).read_text() == text
    assert manager_class("OTHER").get_file("add.notes.json") is None
    source = """#include <Python.h>
    static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "launcher", "made by Triton", -1};
    PyMODINIT_FUNC PyInit_launcher(void) { return PyModule_Create(&module); }"""
    assert [compile_module_from_src(source, "launcher").__doc__ for _ in range(2)] == ["made by Triton"] * 2
    assert len(list(root.glob("launcher_*.so"))) == 1


def test_question_to_the_manager_is_no_compile_and_gets_a_true_answer(compile_kernel, root, monkeypatch):
    from triton.runtime.cache import get_cache_manager

    kernel = compile_kernel("add")
    monkeypatch.setenv("KCACHE_NO_COMPILE", "1")
    assert get_cache_manager(kernel.hash).get_group("add.json") == kernel.metadata_group
    assert get_cache_manager("ab" * 32).get_group("add.json") is None
    assert not list(root.glob(".kcache/locks/*")) and builds(root) == 1


def test_setting_alone_serves_the_very_compile_that_imports_kcache(compile_kernel, tmp_path):
    """Its source has an equal twin among others of that name, and `compile` was taken before any patch."""
    program = f"""
import os, triton, triton.language as tl
from triton import compile
from triton.backends.compiler import GPUTarget
os.environ["TRITON_CACHE_MANAGER"] = "{SETTING}"
@triton.jit
def fill(x):
    tl.store(x, 1)
sources = [triton.compiler.ASTSource(fill, dict(x=pointer)) for pointer in ("*i8", "*i32", "*i64", "*i32")]
print([len(compile(source, GPUTarget("cuda", 90, 32)).asm["ptx"]) for source in sources[1:]])
"""
    write_all(tmp_path, {"program.py": program})
    first = Node(tmp_path / "first")
    printed = first.run_alone(tmp_path / "program.py")
    second = Node(tmp_path / "second", KCACHE_LAYERS=first.export(), KCACHE_NO_COMPILE=1)
    assert second.run_alone(tmp_path / "program.py") == printed
    assert Node(tmp_path / "third", KCACHE_LAYERS=first.export()).run(tmp_path / "program.py")["triton"]["builds"] == 0


@pytest.mark.parametrize("choice", ["variable", "knob"])
def test_programs_own_manager_is_kept_and_the_gate_says_so(compile_kernel, tmp_path, choice):
    choosing = {
        "variable": "os.environ['TRITON_CACHE_MANAGER'] = 'triton.runtime.cache:FileCacheManager'",
        "knob": "triton.knobs.cache.manager_class = triton.runtime.cache.FileCacheManager",
    }
    node = Node(tmp_path / "node")
    job = f"import os, runpy, triton\n{choosing[choice]}\nrunpy.run_path({PROGRAM!r})['compile_kernel']('add')"
    (reason,) = node.run("-c", job, status=1, options=["--fail-on-miss"])["triton"]["unhooked"]
    assert "a manager of its own" in reason and list(node.folder.glob("home/.triton/cache/*/add.cubin"))


def test_child_python_that_lacks_kcache_compiles_as_in_stock(compile_kernel, tmp_path):
    """Under -S, Python reads no `.pth` file, and so an editable kcache is not there."""
    node = Node(tmp_path / "node", PYTHONPATH=Path(importlib.util.find_spec("triton").origin).parents[1])
    assert node.run("-S", PROGRAM, "add") == {} and list(node.folder.glob("home/.triton/cache/*/add.cubin"))


def test_killed_process_leaves_its_pinned_files_to_the_next(compile_kernel, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    lend = "import kernel_cache, os; kernel_cache.RuntimeCache('any').write({'a': b''})"
    variables = os.environ | {"TMPDIR": str(scratch)}
    subprocess.run([sys.executable, "-c", lend + "; os.kill(os.getpid(), 9)"], env=variables)
    with subprocess.Popen(
        [sys.executable, "-uc", lend + "; print(); input()"], env=variables, stdin=-1, stdout=-1
    ) as live:
        live.stdout.readline()
        for folder in scratch.iterdir():
            os.utime(folder, (0, 0))
        assert len(os.listdir(scratch)) == 2
        subprocess.run([sys.executable, "-c", lend], env=variables, check=True)
        assert len(os.listdir(scratch)) == 1
        live.communicate(b"\n")
    assert not os.listdir(scratch)


def test_exec_passes_on_arguments_and_status(kcache, tmp_path):
    shown = run("sh", "-c", 'echo "$KCACHE_RUNTIMES" "$1"; exit 3', "sh", "--help $x", status=3)
    assert (shown.stdout, shown.stderr) == ("all --help $x\n", "kcache: 0 hits, 0 builds, 0 s saved\n")
    assert kcache("exec", "absent", status=127).stderr.startswith("kcache: absent: No such file or directory\n")


@pytest.mark.parametrize(
    ("change", "reason"),
    [({"block": 64}, "constants.BLOCK: 128 -> 64"), ({"target": ("cuda", 80, 32)}, "architecture: cuda 90 -> cuda 80")],
)
def test_explain_names_what_differs(compile_kernel, kcache, root, change, reason):
    compile_kernel("add")
    (first,) = root.glob("add_*.info")
    compile_kernel("add", **change)
    (second,) = set(root.glob("add_*.info")) - {first}
    assert kcache("explain", second.stem).stdout.splitlines()[1] == f"  {reason}"


def test_files_of_one_key_keep_their_names_and_share_a_folder(manager_class, tmp_path, need):
    """These are triton-ascend's calls for its launcher's precompiled header."""
    manager_class("KEY").put("#define N 1", "precompiled.h", binary=False)
    manager_class("KEY").put(b"library", "utils.so")
    manager = manager_class("KEY")
    header, library = manager.get_file("precompiled.h"), manager.get_file("utils.so")
    assert (header, library) == (f"{manager.cache_dir}/precompiled.h", f"{manager.cache_dir}/utils.so")
    subprocess.run([need("cc"), "-xc-header", header, "-o", f"{header}.gch"], check=True)
    source = b'#include "precompiled.h"\nint n = N;'
    subprocess.run(["cc", "-xc", "-fsyntax-only", f"-I{os.path.dirname(header)}", "-"], input=source, check=True)


def test_scratch_files_stay_bounded_and_those_in_use_stay(manager_class):
    compiling = manager_class("SLOW")
    in_use = compiling.put(b"stage", "k.ttir")
    for number in range(300):
        manager_class(f"KEY{number}").put(b"result", "k.json")
    assert os.path.exists(in_use)
    assert len(os.listdir(os.path.dirname(os.path.dirname(in_use)))) < 140
