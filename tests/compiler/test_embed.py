"""`--embed`, and C and C++ programs that use its table with no Python."""

import json
import os
import shutil
import struct
import zipfile
from functools import partial
from pathlib import Path

import pytest

from kernel_cache import KernelMeta, KernelPack, LoadError
from kernel_cache.hardware.cpu import missing_features

from support.processes import run_with_kcache
from support.samples import (
    ASCEND_BINARY,
    FIXTURES,
    KCACHE,
    PTX,
    akg_cpu,
    akg_cuda,
    ascendc,
    compile_c,
    digest,
    files_in,
    write_all,
    write_pair,
)

STRICT = ["-Wall", "-Wextra", "-pedantic", "-Wshadow", "-Wconversion", "-Werror"]
ANSWER = "void answer(int *x) { *x = %d; }"
# Loads each kernel that it is given, and prints its answer or the reason for refusing it.
ASK = """
#include <stdio.h>
#include "ops.h"
int main(int count, char **names) {
    for (int i = 1; i < count; i++) {
        char reason[200];
        int answer = 0, can_run = ops_stub_can_run(ops_find(names[i]), NULL, 0);
        kcache_function function = ops_stub_load(ops_find(names[i]), reason, sizeof reason);
        if (function) ((void (*)(int *))function)(&answer);
        function ? printf("%d\\n", answer) : printf("%s: %s\\n", can_run ? "fails" : "refused", reason);
    }
    return 0;
}"""


run = partial(run_with_kcache, timeout=60)


def program(source, *more, compiler="cc"):
    Path("main.c").write_text(source)
    run(compiler, "-std=c99", *STRICT, "main.c", "ops.c", *more, "-o", "main")
    return "./main"


def put(name, binary, entry="answer", suffix=".so", metadata=None, **options):
    """Write a pack in the folder `tree`, and return it."""
    pack = KernelPack.create(Path(name).name, binary, suffix, {"kernelName": entry, **(metadata or {})}, **options)
    write_pair("tree", name, binary, suffix=suffix).write_bytes(pack.raw)
    return pack


@pytest.mark.parametrize("compiler", ["gcc -std=c99", "clang -std=c99", "g++ -x c++ -O2", "clang++ -x c++ -std=c++20"])
def test_example_finds_checks_loads_and_calls_a_kernel(kcache, need, compiler):
    put("add", compile_c((FIXTURES / "cpu/add.c").read_text()), "add")
    assert kcache("build", "tree", "--embed", "ops").stdout == "1 embedded, in 1 binary\n"
    name, *flags = compiler.split()
    run(need(name), *flags, *STRICT, "-I.", FIXTURES / "c_runtime/main.c", "ops.c")
    shutil.rmtree("tree")
    assert run("env", "-i", "./a.out") == "11 22 33\n"


def test_every_kind_of_input_gives_the_same_table(kcache):
    kcache("build", FIXTURES / "cpu", "--link", "lib", "--out", "tree", "--embed", "manifest/ops")
    kcache("--dir", "tree", "export", "bundle.zip")
    with zipfile.ZipFile("ops.whl", "w") as wheel:
        for file in ("lib.json", "lib.so"):
            wheel.write(f"tree/{file}", f"package/kernel_meta/{file}")
    for path in ("tree", "bundle.zip", "ops.whl/package/kernel_meta"):
        kcache("build", path, "--embed", "ops")
        assert Path("ops.c").read_text() == Path("manifest/ops.c").read_text()
    kcache("build", "ops.whl", "--embed", "ops")
    assert '"package/kernel_meta/softmax", "softmax"' in Path("ops.c").read_text()


def test_refusals_are_the_python_loaders_and_run_no_code(kcache, manager):
    trap = compile_c("__attribute__((constructor)) static void start(void) { __builtin_trap(); }" + ANSWER % 1)
    good = compile_c(ANSWER % 7)
    absent = missing_features(["xop", "sme", "avx512", "sse4"])  # the last two are only the starts of features
    present = [each for each in ("sse2", "fpu", "asimd") if not missing_features([each])]
    refused = [
        put("features", trap, needs={"cpu_features": [*present, *absent]}),
        put("machine", trap[:18] + struct.pack("<H", 243) + trap[20:]),
        put("unheard_of", trap[:18] + struct.pack("<H", 0x777) + trap[20:]),
        put("words", trap[:4] + b"\1" + trap[5:]),
        put("text", b"text"),
        put("short", trap[:2000]),
        put("data", compile_c("int answer; void other(void) {}")),
        put("ascend", ASCEND_BINARY, suffix=".o"),
    ]
    unresolved = put("unresolved", compile_c("void gone(void); void answer(int *x) { gone(); }"))
    put("good", good, needs={"cpu_features": present})
    kcache("build", "tree", "--embed", "ops")

    def reason(pack):
        with pytest.raises(LoadError) as caught:
            manager.load(pack)
        return str(caught.value).removeprefix(f"{pack.name}: ")

    lines = run(program(ASK), *(pack.name for pack in refused), "unresolved", "good").splitlines()
    assert lines == [*(f"refused: {reason(pack)}" for pack in refused), f"fails: {reason(unresolved)}", "7"]
    assert "avx512, sse4, which this processor lacks" in lines[0]


def test_what_only_python_loads_is_refused_with_the_cause(kcache):
    object_file = compile_c("void fused_kernel(void **x) {}", "-c")
    write_pair("tree", "fused", object_file, akg_cpu("fused", b"", object_file))
    write_pair("tree", "gpu", PTX, akg_cuda(), ".ptx")
    kcache("build", "tree", "--embed", "ops")
    assert run(program(ASK), "fused", "gpu", "absent").splitlines() == [
        "refused: the binary is an object file, which must be linked into a shared library before it is embedded",
        "refused: is a kernel for cuda, and only CPU kernels are loaded here",
        "refused: the table ops has no such kernel",
    ]


def test_each_binary_is_hashed_and_is_its_own_library(kcache):
    # The lengths end at each edge of SHA-256's padding, and every load gets the same descriptor.
    for rest in (0, 55, 56, 63):
        binary = compile_c(ANSWER % rest)
        put(f"k{rest}", binary + bytes((rest - len(binary)) % 64))
    kcache("build", "tree", "--embed", "ops")
    assert run(program(ASK), "k0", "k55", "k56", "k63", "k0").split() == ["0", "55", "56", "63", "0"]
    Path("ops.c").write_text(Path("ops.c").read_text().replace(",0,0,0,0,0,0,0,0,\n", ",0,0,0,0,0,0,0,1,\n", 1))
    damaged, whole = run(program(ASK), "k0", "k55").splitlines()
    assert damaged.startswith("fails: the binary is damaged: sha256 is ") and whole == "55"
    assert damaged.endswith(KernelMeta("tree")["k0"].sha256[:8])


THREADS = """
#include <pthread.h>
#include <stdio.h>
#include "ops.h"
static void *call(void *name) {
    int count;
    ((void (*)(int *))ops_stub_load(ops_find((const char *)name), NULL, 0))(&count);
    return NULL;
}
int main(void) {
    pthread_t threads[16];
    volatile double tiny = 1e-310;
    int count;
    char reason[8];
    for (int i = 0; i < 16; i++) pthread_create(&threads[i], NULL, call, i % 2 ? "first" : "second");
    for (int i = 0; i < 16; i++) pthread_join(threads[i], NULL);
    ((void (*)(int *))ops_stub_load(ops_find("first"), NULL, 0))(&count);
    ops_stub_load(ops_find("fast"), NULL, 0);
    ops_stub_load(NULL, reason, sizeof reason);
    printf("%d %d %d %s", count, ops_find("first")->bytes == ops_find("second")->bytes, tiny * 2 > 0, reason);
    return 0;
}"""


def test_shared_binary_is_stored_once_and_loaded_once_by_racing_threads(kcache):
    source = """
    #include <unistd.h>
    static int calls;
    __attribute__((constructor)) static void start() { usleep(50000); }
    void count(int *x) { *x = __atomic_add_fetch(&calls, 1, __ATOMIC_SEQ_CST); }
    extern "C" void other(int *x) { count(x); }"""
    binary = compile_c(source, compiler="c++", suffix=".cpp")
    put("first", binary, "_Z5countPi"), put("second", binary, "other")
    put("fast", compile_c(ANSWER % 1, "-Ofast"))
    assert kcache("build", "tree", "--embed", "ops").stdout == "3 embedded, in 2 binaries\n"
    assert run(program(THREADS, "-pthread")) == "17 1 1 the tab"


DESCRIBE = """
#include <inttypes.h>
#include <stdio.h>
#include "ops.h"
static void size(const char *label, kcache_size s) {
    s.symbol ? printf("|%s %s", label, s.symbol) : printf("|%s %" PRId64, label, s.value);
}
int main(void) {
    for (size_t n = 0, i; n < ops_stub_count; n++) {
        const kcache_details *d = ops_stub_details(ops_find(ops_stubs[n].name));
        printf("%s|%s %s %s|on %s", ops_stubs[n].name, d->pack, d->processor, d->dialect, d->needs.machine);
        for (i = 0; i < d->needs.gpu_arch_count; i++) printf(" %s", d->needs.gpu_archs[i]);
        if (d->needs.device) printf(" %s", d->needs.device);
        for (i = 0; i < d->arg_count; i++) printf("|%s", d->args[i]);
        if (d->has_args) size("shared", d->shared_memory);
        for (i = 0; i < d->workspace_count; i++) size("workspace", d->workspaces[i]);
        for (i = 0; i < d->fill_count; i++) {
            printf("|fill %zu ", d->fills[i].index);
            for (size_t b = 0; b < d->fills[i].pattern_size; b++) printf("%02x", d->fills[i].pattern[b] & 255);
        }
        if (d->has_tiling_key) printf("|%s key %" PRIu64 " of %" PRIu64, d->magic, d->tiling_key, d->tiling_size);
        puts("");
    }
    return 0;
}"""


def test_details_are_kept_and_a_program_that_never_loads_needs_no_library(kcache):
    args = ["n: int64", "work t: float64[n, 2]", "in x: float32[n]", "out y: float32[n]", "work u: int32[4]"]
    needs = {"machine": "GPU", "gpu_archs": ["sm_80", "sm_90"], "device": 'STEM "??/ */\\'}
    pack = put("gpu", PTX, "k", ".ptx", {"parameters": [0, 1, 1, 0]}, args=args, needs=needs)
    Path("tree/gpu.json").write_bytes(pack.sealed(shared_memory="4*n").raw)
    write_pair("tree", "chip/add", metadata=ascendc())
    kcache("build", "tree", "--embed", "ops")
    chip = "|chip/add aicore ascendc|on Ascend|workspace -1|fill 1 0000c03f|RT_DEV_BINARY_MAGIC_ELF key"
    assert run(program(DESCRIBE, "-static", "-Wl,--fatal-warnings")).splitlines() == [
        f"chip/add_7{chip} 7 of 104",
        f"chip/add_x{chip} {2**64 - 1} of 104",
        f"gpu|gpu cuda generic|on GPU sm_80 sm_90 {needs['device']}|{'|'.join(args)}|shared 4*n"
        "|workspace 8*n*2|workspace 16|fill 3 00|fill 1 00",
    ]
    run("cc", "-c", "main.c", "ops.c")
    imported = set(run("nm", "-u", "main.o", "ops.o").split())
    assert "bsearch" in imported and not imported & {"dlopen", "dlsym", "dlerror", "fegetenv", "pthread_mutex_lock"}


def test_linked_kernels_keep_their_own_details_and_names_that_repeat_are_told_apart(kcache):
    kernels = '[[kernel]]\nsource = "a.c"\nargs = ["out x: int32[1]"]\nclear = ["x"]\n[[kernel]]\nsource = "b.c"'
    write_all(Path(), {"kernels.toml": kernels, "a.c": "void a(int *x) { *x = 1; }", "b.c": "void b(int *x) {}"})
    kcache("build", "--link", "one", "--out", "tree")
    put("two", compile_c("void b(int *x) { *x = 2; }"), metadata={"kernelList": [{"kernelName": "b"}]})
    kcache("build", "tree", "--embed", "ops")
    described = [line.split("|") for line in run(program(DESCRIBE)).splitlines()]
    assert [[line[0], *line[3:]] for line in described] == [
        ["a", "out x: int32[1]", "shared 0", "fill 0 00"],
        ["one/b"],
        ["two/b"],
    ]
    assert run(program(ASK), "a", "one/b", "two/b").split() == ["1", "0", "2"]


@pytest.mark.parametrize("headers", [("old", "ops", "more"), ("more", "ops", "old")])
def test_tables_of_two_releases_share_a_program(kcache, headers):
    put("a", compile_c(ANSWER % 1)), put("b", compile_c(ANSWER % 2))
    kcache("build", "tree", "--embed", "ops"), kcache("build", "tree", "--embed", "more")
    body = """
    #include <stdio.h>
    int main(void) {
        int answer;
        ((void (*)(int *))more_stub_load(&more_stubs[1], NULL, 0))(&answer);
        printf("%s %s %d %d", old_stubs[1].name, ops_stubs[1].name, answer, !ops_stub_details(&old_stubs[1]));
        return 0;
    }\n"""
    source = "".join(f'#include "{name}.h"\n' for name in headers) + body
    old = FIXTURES / "format1/table"
    assert run(program(source, f"-I{old}", old / "old.c", "more.c")) == "second b 2 1"


def test_one_bad_kernel_stops_the_table(kcache, monkeypatch):
    write_pair("tree", "good"), write_pair("tree", "chip/bad")
    kcache("--dir", "tree", "export", "unsigned.zip")
    assert kcache("build", "tree", "--embed", "ops", "--check").stdout == "2 verified, 0 failed\n"
    Path("tree/chip/bad.o").write_bytes(b"other")
    result = kcache("build", "tree", "--embed", "ops", "--out", "out", "--depfile", "reads.d", "--json", status=1)
    assert f"bad.o: sha256 is {digest(b'other')[:8]}" in result.stderr
    assert [each["status"] for each in json.loads(result.stdout)["kernels"]] == ["failed", "cached"]
    monkeypatch.setenv("KCACHE_TRUSTED_KEYS", str(FIXTURES / "format1/key.pub"))
    assert "is not signed" in kcache("build", "unsigned.zip", "--embed", "ops", status=1).stderr
    assert not {"ops.c", "ops.h", "out", "reads.d"} & set(os.listdir())


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("tree", "has no kernels.toml; kernels that are built already need --embed"),
        ("tree --embed ops --link lib", "--link needs a manifest"),
        ("tree --embed ops --out tree/sub", "overlaps tree"),
        ("empty --embed ops", "has no kernels.toml to build, and no kernels"),
        ("absent.zip --embed ops", "absent.zip: no such file"),
        ("huge --embed ops", "add.json: the size 2147483648 does not fit"),
    ],
)
def test_wrong_call_names_its_cause(kcache, words, message):
    write_pair("tree"), write_pair("huge", metadata=ascendc() | {"blockDim": 2**31}), os.mkdir("empty")
    assert message in kcache("build", *words.split(), status=2).stderr


@pytest.mark.parametrize("generator", ["Ninja", "Unix Makefiles"])
def test_cmake_embeds_a_tree_and_follows_its_changes(kcache, need, generator):
    need("ninja" if generator == "Ninja" else "make")
    lists = """cmake_minimum_required(VERSION 3.20)
    project(example C)
    find_package(kcache REQUIRED)
    kcache_add_kernels(table MANIFEST tree EMBED ops)
    add_executable(main main.c)
    target_link_libraries(main table)"""
    write_all(Path(), {"CMakeLists.txt": lists, "main.c": ASK, "tree/chip/a.info": "{}"})
    put("chip/a", compile_c(ANSWER % 1))
    found = [f"-Dkcache_DIR={kcache('--cmake-dir').stdout.strip()}", f"-DKCACHE_EXECUTABLE={KCACHE}"]
    run(need("cmake"), "-B", "build", "-G", generator, *found)

    def answers():
        run("cmake", "--build", "build")
        assert "Building" not in run("cmake", "--build", "build")
        return run("build/main", "chip/a", "chip/b").splitlines()

    assert answers() == ["1", "refused: the table ops has no such kernel"]
    assert {"chip/a.info", "chip/a.json", "chip/a.so"} <= set(files_in("build/kernel_meta"))
    put("chip/b", compile_c(ANSWER % 2))
    assert answers() == ["1", "2"]
    put("chip/a", compile_c(ANSWER % 3))
    os.unlink("tree/chip/b.json")
    assert answers() == ["3", "refused: the table ops has no such kernel"]
    assert list(KernelMeta("build/kernel_meta")) == ["chip/a"]
