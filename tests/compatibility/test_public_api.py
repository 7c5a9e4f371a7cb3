"""What has been released keeps working: the public names, and the files of format 1."""

import ast
import ctypes
import enum
import inspect
import os
import pickle
import shutil

import click
import pytest
from kernel_cache.cli.main import COMMANDS, main

import kernel_cache
from kernel_cache import KernelCache, KernelKey, KernelMeta, RuntimeCache
from kernel_cache.compiler.dependencies.facts import facts_in
from kernel_cache.compiler.toolchains.cc import CcToolchain
from kernel_cache.compiler.toolchains.command import CommandToolchain
from kernel_cache.compiler.toolchains.nvcc import NvccToolchain
from kernel_cache.compiler.toolchains.nvrtc import NvrtcToolchain
from kernel_cache.compiler.toolchains.opencl import OpenClToolchain
from kernel_cache.hardware import opencl
from kernel_cache.source.kernel import KernelOptions
from kernel_cache.store.formats.job_list import parse_uses
from kernel_cache.store.settings import PARSERS
from kernel_cache.store.trees.open import open_tree

from support.samples import FIXTURES, REPOSITORY, never_build
from support.servers import web_server

FORMAT_1 = FIXTURES / "format1"
KEY, BASE = KernelKey("matmul", {"source": "void f() {}", "arch": "sm_90"}), KernelKey("matmul", {"base": 1})
ADAPTERS = {"triton": "CacheManager", "cuda_core": "ProgramCache", "pyopencl": "build_program", "torch": "as_op"}
# The manual gives no constructor for these.
MADE_BY_KCACHE = {"DeviceArray", "KernelJsonInfo", "KernelMod", "KernelPack", "Reservation", "Stub"}
# Shared between our own modules, and left out of the manual, so not promised.
INTERNAL = {
    *(f"LaunchOptions.{name}" for name in ("of", "changed", "names", "resolved")),
    *(
        f"{kind}Operand.{name}"
        for kind in ("Scalar", "Tensor")
        for name in ("bytes_for", "component", "free_axes", "has_offset", "is_packed", "shape_for", "takes_layout")
    ),
    *(f"DeviceContext.{name}" for name in ("allocate_for", "owns_stream", "release_with")),
    *(
        f"Kernel.{name}"
        for name in (
            "companions",
            "compile_settings",
            "describe_operator",
            "for_architecture",
            "is_language_stated",
            "more_sources",
        )
    ),
    *(f"KernelPack.{name}" for name in ("raw", "source", "used_at", "member", "is_sealed", "key_digest", "build_ms")),
    *(f"KernelPack.{name}" for name in ("is_imported", "total_size", "read_info", "sealed", "with_files", "with_only")),
    "Address.is_freed",
    "KernelKey.info_bytes",
    "KernelMeta.index",
    "KernelMeta.select_by",
    "GraphSteps.updated_by",
    "KernelJsonInfo.launch_sizes",
    "KernelMeta.resolve",
    "KernelMod.load_elsewhere",
    "KernelMod.sizes_for",
    "RemoteUrl.with_password",
    "Reservation.store_shared",
}


def parameters(name, function):
    """Each with its place, unless it can only be passed by name."""
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        if each.name not in ("self", "cls") and not each.name.startswith("_"):
            is_by_name = each.kind in (each.KEYWORD_ONLY, each.VAR_KEYWORD)
            yield f"{name}({each.name}{'' if is_by_name else f' at {place}'})"


def adapters():
    """Users name these in their programs and their environments."""
    for module, name in ADAPTERS.items():
        path = f"kernel_cache.integrations.{module}"
        file = f"{path.replace('.', '/')}.py"
        if module == "triton":  # which only imports the class
            file = "kernel_cache/integrations/adapters/triton/manager.py"
        yield f"{path}:{name}", ast.parse((REPOSITORY / file).read_text()), name


def adapter_api():
    """Read from the source, so that no runtime need be installed."""
    for path, module, name in adapters():
        (found,) = [node for node in module.body if getattr(node, "name", None) == name]
        yield path
        methods = [node for node in found.body if getattr(node, "name", None) == "__init__"]
        arguments = (methods or [found])[0].args
        yield from (f"{path}({each.arg} at {at})" for at, each in enumerate(arguments.args) if each.arg != "self")
        yield from (f"{path}({each.arg})" for each in arguments.kwonlyargs)


def public_api():
    yield from adapter_api()
    yield from (f"{opencl.__name__}:{name}" for name in opencl.__all__)
    for name in kernel_cache.__all__:
        yield name
        value = getattr(kernel_cache, name)
        if isinstance(value, enum.EnumType):
            yield from (f"{name}.{member.name} = {member.value}" for member in value)
            continue
        is_made_by_us = name in MADE_BY_KCACHE or (inspect.isclass(value) and issubclass(value, Exception))
        if not is_made_by_us:
            yield from parameters(name, value)
        for member in [each for each in dir(value) if not each.startswith("_") and not hasattr(Exception, each)]:
            is_listed_under_remote = name.endswith("Remote") and member not in vars(value)
            if f"{name}.{member}" in INTERNAL or is_listed_under_remote:
                continue
            yield f"{name}.{member}"
            if inspect.isroutine(method := getattr(value, member)) and not inspect.ismethoddescriptor(method):
                yield from parameters(f"{name}.{member}", method)
    for name, command in [("", main), *((name, main.get_command(click.Context(main), name)) for name in COMMANDS)]:
        shown = [each for each in command.params if not getattr(each, "hidden", False)]
        yield from (" ".join(f"kcache {name} {flag}".split()) for each in shown for flag in each.opts)
    yield from (f"KCACHE_{name.upper()}" for name in PARSERS)
    yield from (f"manifest {name}" for name in KernelOptions.__annotations__)


def test_public_names_and_flags_are_pinned():
    pinned, present = set((REPOSITORY / "tests/public_api.txt").read_text().splitlines()), set(public_api())
    assert not pinned - present, "these were released, and must stay"
    assert not present - pinned, "add these to public_api.txt, which promises to keep them"


def check_contents(cache):
    pack = cache.get_or_build(KEY, never_build)
    assert (pack.binary, dict(pack.files), pack.json_info.block_dim) == (b"keyed binary", {"ir": b"text\r\n"}, 32)
    assert pack.json_info.args == ("in a: float32[n]", "out b: float32[n]", "n: int64")


@pytest.mark.parametrize("name", ["directory", "bundle.zip"])
def test_format_1_opens_whole(name, tmp_path):
    copy = (shutil.copytree if name == "directory" else shutil.copy)(FORMAT_1 / name, tmp_path / name)
    assert [(each.name, each.ok) for each in KernelMeta(copy).scan()] == [("chip/plain", True), (KEY.name, True)]
    assert KernelMeta(copy)["plain"].metadata["tilingKey"] == 2**64 - 1
    assert [digest for digest, _ in open_tree(str(copy)).read_record(BASE.name + ".deps").results] == [KEY.digest]
    keys = FORMAT_1 / "key.pub"
    settings = {"path": copy} if name == "directory" else {"layers": [copy], "trusted_keys": [keys]}
    check_contents(KernelCache(**settings, strict=True))
    assert KernelCache(tmp_path / "imported").import_bundle(copy).copied == 2


def test_format_1_remote_is_read(tmp_path):
    with web_server(FORMAT_1 / "remote") as server:
        cache = KernelCache(tmp_path, remote=server.url, trusted_keys=[FORMAT_1 / "key.pub"], strict=True)
        check_contents(cache)
        assert [digest for digest, _ in cache.tiers.remote.fetch_results(BASE)] == [KEY.digest]


def test_pickles_name_the_function_that_stored_pickles_do():
    pack = KernelCache(FORMAT_1 / "directory", readonly=True).search(KEY)
    pickled = pickle.dumps(pack, protocol=0)
    assert pickled.startswith(b"ckernel_cache.pack.wire\nrestore\n")
    assert pack.__reduce__()[1] == (pack.serialize(), False)
    assert pickle.loads(pickled) == pack


def test_each_toolchain_keeps_its_name_in_keys():
    toolchains = (CcToolchain, CommandToolchain, NvccToolchain, NvrtcToolchain, OpenClToolchain)
    assert [each.name_in_keys for each in toolchains] == ["cc", "command", "nvcc", "nvrtc", "opencl"]


@pytest.mark.parametrize("source", ["directory", "bundle.zip"])
def test_real_build_of_release_1_opens_whole_with_its_record(source, tmp_path):
    copy = shutil.copytree(FORMAT_1 / "release1", tmp_path / "copy")
    cache = KernelCache(tmp_path / "cache", strict=True)
    cache.import_bundle(copy / source)
    ((digest, groups),) = open_tree(cache.path).read_record("answer_fbe2ab704e5d824c0885849fcc6f0e35.deps").results
    pack = cache.search(f"answer_{digest[:32]}")
    assert pack.key_digest == digest and any("include/n.h" in group["files"] for group in groups.values())
    if os.uname().machine == "x86_64":
        answer = ctypes.c_int()
        ctypes.CDLL(pack.path.removesuffix(".json") + pack.suffix).answer(ctypes.byref(answer))
        assert answer.value == 42


@pytest.mark.parametrize(("release", "source"), [("release1", "bundle.zip"), ("release2", "remote")])
def test_signature_over_an_entrys_history_survives_another_export(release, source, tmp_path):
    """One has signed `built` with the rest, and the other has signed twice: with it and without."""
    copy = shutil.copytree(FORMAT_1 / release, tmp_path / "copy")
    settings = {"trusted_keys": [copy / "key.pub"], "strict": True}
    first = KernelCache(tmp_path / "first", remote=f"file://{copy}/remote" if source == "remote" else None, **settings)
    copied = (first.pull() if source == "remote" else first.import_bundle(copy / source)).copied
    assert "built" in first.search("add_8638e3145d724419d06c868b8911c5d0").member
    first.export(tmp_path / "again.zip")
    assert KernelCache(tmp_path / "second", **settings).import_bundle(tmp_path / "again.zip").copied == copied


@pytest.mark.parametrize("source", ["directory", "bundle.zip", "remote"])
def test_what_release_2_added_opens_whole(source, tmp_path, manager):
    """Kernels that share a binary and take a struct, a launcher's entry, a runtime's, and records with facts."""
    copy = shutil.copytree(FORMAT_1 / "release2", tmp_path / "copy")
    settings = {"trusted_keys": [copy / "key.pub"], "strict": True}
    cache = KernelCache(tmp_path / "cache", remote=f"file://{copy}/remote", **settings)
    if source == "directory":
        cache = KernelCache(copy / source, strict=True)
    else:
        assert (cache.pull() if source == "remote" else cache.import_bundle(copy / source)).copied == 4
    uses = parse_uses((copy / "remote/serve.job").read_bytes())
    first, second, launched, of_runtime = (cache.search(use.entry) for use in uses)
    assert first.member["requires"] == ["arithmetic", "by_value"] and first.binary == second.binary
    assert first.member["contents"]["symbols"][second.json_info.source_name] == second.json_info.kernel_name
    if os.uname().machine == "x86_64":
        assert manager.load(second, "ops::fill<2>")((1.5, 1), 1).tolist() == [4, 4]
    assert [each["name"] for each in launched.metadata["outputs"]] == ["one.o", "one.d"]
    assert RuntimeCache("toy", cache).files(of_runtime) == {"add.bin": b"binary", "add.ir": b"text"}
    ((digest, groups),) = open_tree(cache.path).read_record(uses[0].record).results
    assert digest == first.key_digest and "watched" in {fact.kind for fact in facts_in(groups.values())}


@pytest.mark.parametrize("source", ["directory", "bundle.zip", "remote"])
def test_what_release_3_added_opens_whole(source, tmp_path, manager):
    """A bundle with links to a shared binary, and a compressed remote, which alone has an entry in two pieces."""
    copy = shutil.copytree(FORMAT_1 / "release3", tmp_path / "copy")
    settings = {"trusted_keys": [copy / "key.pub"], "strict": True}
    cache = KernelCache(tmp_path / "cache", remote=f"file://{copy}/remote", **settings)
    uses = {use.entry.rpartition("_")[0]: use for use in parse_uses((copy / "remote/serve.job").read_bytes())}
    if source == "directory":
        cache = KernelCache(copy / source, strict=True)
    elif source == "remote":
        assert cache.pull().copied == 5
        assert cache.search(uses["large"].entry).binary == b"a line of code\n" * 70_000
    else:
        assert cache.import_bundle(copy / source).copied == 4
        assert [each.ok for each in KernelMeta(copy / source).scan()] == [True] * 4
    first, total, launched, of_runtime = (cache.search(uses[name].entry) for name in ("first", "sum", "one_c", "add"))
    assert first.binary == total.binary
    if os.uname().machine == "x86_64":
        assert [manager.load(pack)().item() for pack in (first, total)] == [40, 42]
    assert [each["name"] for each in launched.metadata["outputs"]] == ["$OUTPUT", "$DEPFILE"]
    assert RuntimeCache("toy", cache).files(of_runtime) == {"add.cubin": b"binary", "add.ir": b"text"}
    for use, pack in ((uses["sum"], total), (uses["one_c"], launched)):
        ((digest, groups),) = open_tree(cache.path).read_record(use.record).results
        assert digest == pack.key_digest and "watched" in {fact.kind for fact in facts_in(groups.values())}
