"""The parts that adapters share: hashes of compilers, versions, one whole compile, and files in a runtime's folder."""

import os
import signal
import sys
import time
from types import ModuleType

import pytest

from kernel_cache import RuntimeCache, RuntimeHook, UncacheableError
from kernel_cache.integrations.kit.compile_once import compile_once
from kernel_cache.integrations.kit.host_compilers import describe_nvcc, headers_of_nvcc
from kernel_cache.integrations.kit.own_folder import files_in, place_folder
from kernel_cache.integrations.kit.versions import is_above, is_below, version_in

from support.samples import write_all

LARGE = 2 << 20


@pytest.fixture
def runtime(cache):
    return RuntimeCache("toy", cache)


def test_package_counts_by_its_contents_and_not_by_its_place(runtime, tmp_path):
    files = {"a.py": "one", "sub/b.py": "two", "docs/c": "three"}
    changes = {"same": {}, "moved": {}, "other docs": {"docs/c": ""}, "edited": {"sub/b.py": "owt"}, "more": {"d": ""}}
    for name, change in changes.items():
        write_all(tmp_path / name, files | change)
    hashes = [runtime.hash_of(tmp_path / name, left_out=("docs",)) for name in changes]
    assert len(set(hashes[:3])) == 1 and len(set(hashes)) == 3
    with pytest.raises(UncacheableError, match="cannot be read"):
        runtime.hash_of(tmp_path / "absent.so")


@pytest.mark.parametrize(("size", "later", "is_believed"), [(LARGE, 0, True), (LARGE + 1, 0, False), (LARGE, 9, False)])
def test_wheels_hash_serves_only_for_a_library_that_is_as_installed(runtime, tmp_path, size, later, is_believed):
    site = tmp_path / "site-packages"
    write_all(site, {"toy/lib.so": "x" * size})
    write_all(site, {"toy_gpu-1.2.dist-info/RECORD": f"toy/__init__.py,,\ntoy/lib.so,sha256=recorded,{LARGE}\n"})
    os.utime(site / "toy/lib.so", (0, time.time() - 5 + later))
    assert (runtime.hash_of(site / "toy/lib.so") == "sha256=recorded") == is_believed
    assert version_in(str(site / "toy")) == "1.2"


def test_nvcc_behind_a_script_counts_by_its_own_parts(runtime, tmp_path, need):
    write_all(tmp_path, {"bin/nvcc": f'#!/bin/sh\nexec {need("nvcc")} "$@"'})
    (tmp_path / "bin/nvcc").chmod(0o755)
    assert len(describe_nvcc(runtime, f"{tmp_path}/bin/nvcc")["programs"]) == 6
    assert any(os.path.exists(f"{folder}/cuda_runtime.h") for folder in headers_of_nvcc(f"{tmp_path}/bin/nvcc"))


def test_bound_counts_as_many_numbers_as_it_has():
    assert (
        not is_above("2.13.1+cpu", "2.13") and is_above("0.1.17", "0.1.16") and not is_above("0.1.16.post1", "0.1.16")
    )
    assert is_below("0.1.9", "0.1.12") and not is_below("2.11.0", "2.11")


def test_build_whose_input_changes_meanwhile_is_not_stored(runtime):
    header = ["old"]

    def compile_with(build):
        options = {"describe": lambda _: {"header": header[0]}, "save": bytes, "load": lambda pack: pack.binary}
        return compile_once(runtime, "k", build, **options)

    def edit_and_build():
        header[0] = "new"
        return b"of the new header"

    assert compile_with(edit_and_build) == b"of the new header"
    header[0] = "old"
    assert compile_with(lambda: b"of the old header") == b"of the old header"
    assert compile_with(pytest.fail) == b"of the old header"


def test_folder_is_replaced_whole(tmp_path):
    write_all(tmp_path / "own/k", {"kernel.so": "damaged", "stale": ""})
    place_folder(tmp_path / "own/k", {"kernel.so": b"code"})
    assert files_in(tmp_path / "own/k") == {"kernel.so": b"code"} and os.listdir(tmp_path / "own") == ["k"]


def test_programs_timeout_that_lands_in_a_patch_is_the_programs_to_see(monkeypatch):
    toy, hook = ModuleType("toy"), RuntimeHook("toy", builds_in=[])
    toy.compile = lambda: "compiled"
    monkeypatch.setitem(sys.modules, "toy", toy)
    hook.around("toy:compile")(lambda _original: signal.raise_signal(signal.SIGUSR1))
    hook.apply()

    def time_out(*_):
        raise TimeoutError

    before = signal.signal(signal.SIGUSR1, time_out)
    try:
        with pytest.raises(TimeoutError):
            toy.compile()
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert hook.why_off is None
