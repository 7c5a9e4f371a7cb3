import ctypes
import gc
import os
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier

import pytest

from kernel_cache import ArgumentError, KernelCacheError, KernelManager, KernelPack, LoadError, get_device

from support.samples import PTX, akg_cuda, answer_source, compile_c, source_kernel, write_pair

ARGS = ["out x: int32[1]"]
COUNTER = "static int calls; void answer(int *x) { x[0] = ++calls; }"


def pack_of(library, args=ARGS, **metadata):
    return KernelPack.create("answer", library, ".so", metadata, args=args)


def mapped_libraries():
    lines = Path("/proc/self/maps").read_text().splitlines()
    return len({line.split()[4] for line in lines if "memfd:kcache" in line})


@pytest.fixture(scope="module")
def numbered():
    """A function that gives a different library per number, by patching a constant."""
    library = compile_c(answer_source("number", "static volatile int number = 0x12345678;"))
    marker = struct.pack("i", 0x12345678)
    assert library.count(marker) == 1
    return lambda number: pack_of(library.replace(marker, struct.pack("i", number)))


def test_stub_ids_count_from_one_and_registering_again_is_free(manager, numbered):
    first, second = manager.register(numbered(1)), manager.register(numbered(2))
    assert (first.id, first.name, first.block_dim, second.id) == (1, "answer", 1, 2)
    assert manager.register(numbered(1)) is first
    result = ctypes.c_int()
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(second.handle)(ctypes.byref(result))
    assert result.value == 2


def test_launch_metadata_makes_another_stub_of_the_same_module(manager, numbered):
    library = numbered(3).binary
    first, second = (manager.register(pack_of(library, blockDim=blocks)) for blocks in (1, 8))
    assert (first.block_dim, second.block_dim) == (1, 8)
    assert first.module is second.module is KernelManager("cpu").register(pack_of(library)).module


def test_thousands_of_libraries_of_one_name_each_run_their_own_code(manager, numbered):
    gc.collect()  # a file that an earlier test left to the collector must not close in between
    descriptors = len(os.listdir("/proc/self/fd"))
    mods = [manager.load(numbered(number)) for number in range(2500)]
    assert [int(mod()[0]) for mod in mods] == list(range(2500))
    assert len(os.listdir("/proc/self/fd")) == descriptors


def test_library_loaded_after_an_unload_is_not_the_old_one(manager, numbered):
    for number in range(50):
        assert manager.load(numbered(number))()[0] == number
        assert manager.unload_unused() == 1


def test_what_runs_is_what_was_hashed(manager, cache, numbered):
    pack = KernelPack.load(cache.insert("answer", numbered(1)).path)
    Path(cache.path, "answer.so").write_bytes(numbered(2).binary)
    assert manager.load(pack)()[0] == 1


def test_loading_without_memfd(manager, numbered, monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)  # conda-forge's Python has none to begin with
    assert [manager.load(numbered(number))()[0] for number in (7001, 7002)] == [7001, 7002]


def test_cpp_kernels_do_not_share_their_statics(manager, tmp_path, need):
    need("c++")
    source = 'inline int &slot() { static int value = N; return value; }\nextern "C" ' + answer_source("slot()")
    mods = [manager.load(source_kernel(tmp_path, source, "answer.cpp", defines={"N": n})) for n in (1, 2)]
    assert [mod()[0] for mod in mods] == [1, 2]


def test_kernels_own_helper_beats_the_c_librarys(manager, tmp_path):
    helper = "__attribute__((noinline)) int getpid(void) { return -5; }"
    assert manager.load(source_kernel(tmp_path, answer_source("getpid()", helper)))()[0] == -5


def test_threads_register_once(manager, numbered):
    pack, barrier = numbered(4), Barrier(16)

    def register(_):
        barrier.wait()
        return manager.register(pack)

    with ThreadPoolExecutor(16) as pool:
        assert {stub.id for stub in pool.map(register, range(16))} == {1}


def test_threads_may_call_while_others_reload_and_unload(manager, numbered):
    def work(worker):
        results = set()
        for step in range(150):
            number = step % 3
            if step % 7 == worker:
                manager.register(numbered(number), force_reload=True)
            results.add(manager.load(numbered(number))()[0] == number)
            if step % 5 == worker:
                manager.unload_unused()
        return results

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(work, range(6))) == [{True}] * 6


def test_force_reload_gives_fresh_state_and_leaks_nothing(manager):
    pack = pack_of(compile_c(COUNTER))
    old = manager.load(pack)
    assert [old()[0], old()[0]] == [1, 2]
    loaded = mapped_libraries()
    for _ in range(5):
        manager.register(pack, force_reload=True)
    assert (manager.load(pack)()[0], old()[0]) == (1, 3)
    old.close()
    assert mapped_libraries() <= loaded
    assert [stub.id for stub in manager.stubs] == [6]


def test_kernel_mod_keeps_its_module_loaded(manager, tmp_path):
    flag = tmp_path / "unloaded"
    farewell = f'#include <stdio.h>\n__attribute__((destructor)) void bye(void) {{ fclose(fopen("{flag}", "w")); }}'
    pack = pack_of(compile_c(answer_source(5, farewell)))
    mod = manager.load(pack)
    assert (manager.unload_unused(), manager.unload(pack)) == (0, 1)
    assert (mod()[0], flag.exists()) == (5, False)
    mod.close()
    assert flag.exists()
    with pytest.raises(KernelCacheError, match="is closed"):
        mod()


def test_unloading_an_openmp_kernel_does_not_crash(tmp_path):
    source = 'void answer(int *x) { x[0] = 0; _Pragma("omp parallel num_threads(2)") _Pragma("omp atomic") x[0]++; }'
    (tmp_path / "answer.c").write_text(source)
    script = f"""
import time
from kernel_cache import Kernel, KernelManager
with KernelManager() as manager:
    print(manager.load(Kernel.from_file("answer.c", args={ARGS}, flags=["-fopenmp"]))())
time.sleep(0.2)
"""
    environment = os.environ | {"OMP_WAIT_POLICY": "active"}
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment) == b"[2]\n"


def test_fast_math_kernel_leaves_other_arithmetic_alone(manager, tmp_path):
    assert manager.load(source_kernel(tmp_path, answer_source(1), flags=["-Ofast"]))()[0] == 1
    assert struct.pack("d", sys.float_info.min / 2) != bytes(8)


def test_kernel_list(manager):
    library = compile_c("void k_1(int *x) { *x = 1; } void k_2(int *x) { *x = 2; }")
    pack = pack_of(library, kernelList=[{"kernelName": "k_1"}, {"kernelName": "k_2"}])
    mods = manager.load_all(pack)
    assert {name: mod()[0] for name, mod in mods.items()} == {"k_1": 1, "k_2": 2}
    assert manager.load(pack, entry="k_2").stub is mods["k_2"].stub
    with pytest.raises(ArgumentError, match="choose one of: k_1, k_2"):
        manager.load(pack)


@pytest.mark.parametrize(
    ("entry", "hint"), [("answre", "did you mean 'answer'"), ("table", "it exports answer"), ("puts", "it exports")]
)
def test_only_the_librarys_own_functions_are_entries(manager, entry, hint):
    library = compile_c(answer_source('puts("")', "#include <stdio.h>\nint table[4];"))
    with pytest.raises(LoadError, match=f"answer: the binary has no function '{entry}'; {hint}"):
        manager.load(pack_of(library), entry)


def test_binary_for_another_machine_is_refused(manager, numbered, tmp_path):
    library = numbered(1).binary
    riscv = pack_of(library[:18] + struct.pack("<H", 243) + library[20:])
    ascend = KernelPack.load(write_pair(tmp_path))
    cuda = KernelPack.load(write_pair(tmp_path, "gpu", PTX, akg_cuda(), ".ptx"))
    for pack, message in [
        (riscv, "the binary is for RISC-V, and this host is"),
        (ascend, "add.json: the binary is for Ascend"),
        (cuda, "gpu.json: is a kernel for cuda, and this device is cpu:0"),
        (pack_of(b"text"), "is not an ELF library"),
    ]:
        with pytest.raises(LoadError, match=message):
            manager.load(pack)


def test_library_cut_before_it_was_hashed_is_refused_without_a_crash(manager, numbered):
    library = numbered(1).binary
    for length in range(20, len(library), 499):
        with pytest.raises(LoadError, match="cut short"):
            manager.load(pack_of(library[:length]))


def test_undefined_symbol_is_named(manager):
    with pytest.raises(LoadError, match="refused it: undefined symbol: elsewhere"):
        manager.load(pack_of(compile_c(answer_source("elsewhere()", "int elsewhere(void);"))))


def test_one_context_per_device():
    assert get_device("cpu") is get_device("CPU:0") is KernelManager(get_device()).context
    with pytest.raises(ArgumentError, match="there is no kind of device 'tpu'"):
        get_device("tpu")


@pytest.mark.parametrize("name", ["rand", "abs", "atoi", "labs", "getpid"])
def test_old_version_of_a_function_that_libc_has_too_does_not_move_the_others(manager, tmp_path, name):
    (tmp_path / "versions").write_text(f"V1 {{ global: answer; {name}; local: *; }};")
    source = f"""int puts(const char *); int old(void) {{ return puts("x"); }} __asm__(".symver old,{name}@V1");
        void answer(int *x) {{ *x = 7; }}"""
    assert manager.load(pack_of(compile_c(source, f"-Wl,--version-script={tmp_path}/versions")))()[0] == 7
