"""What has been released keeps working: the public names, and the files of format 1."""

import enum
import inspect
import shutil
from pathlib import Path

import click
import pytest
from kernel_cache.cli.main import COMMANDS, main
from servers import web_server
from support import FIXTURES, never_build

import kernel_cache
from kernel_cache import KernelCache, KernelKey, KernelMeta
from kernel_cache.source.kernel import KernelOptions
from kernel_cache.store.records import read_results
from kernel_cache.store.settings import PARSERS
from kernel_cache.store.tree import open_tree

FORMAT_1 = FIXTURES / "format1"
KEY, BASE = KernelKey("matmul", {"source": "void f() {}", "arch": "sm_90"}), KernelKey("matmul", {"base": 1})
# Shared between our own modules, and left out of the manual, so not promised.
INTERNAL = {
    *(f"LaunchOptions.{name}" for name in ("of", "changed", "resolved")),
    *(
        f"{kind}Operand.{name}"
        for kind in ("Scalar", "Tensor")
        for name in ("bytes_for", "component", "free_axes", "has_offset", "shape_for", "takes_layout")
    ),
    "Address.is_freed",
    "GraphSteps.updated_by",
    "KernelJsonInfo.launch_sizes",
    "KernelMeta.resolve",
    "KernelMod.sizes_for",
}


def parameters(name, function):
    """Each with its place, unless it can only be passed by name."""
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        if each.name not in ("self", "cls") and not each.name.startswith("_"):
            yield f"{name}({each.name}{'' if each.kind is each.KEYWORD_ONLY else f' at {place}'})"


def public_api():
    for name in kernel_cache.__all__:
        yield name
        value = getattr(kernel_cache, name)
        if isinstance(value, enum.EnumType):
            yield from (f"{name}.{member.name} = {member.value}" for member in value)
            continue
        if not inspect.isclass(value) or not issubclass(value, Exception):
            yield from parameters(name, value)
        for member in [each for each in dir(value) if not each.startswith("_") and not hasattr(Exception, each)]:
            if f"{name}.{member}" in INTERNAL:
                continue
            yield f"{name}.{member}"
            if inspect.isroutine(method := getattr(value, member)) and not inspect.ismethoddescriptor(method):
                yield from parameters(f"{name}.{member}", method)
    for name, command in [("", main), *((name, main.get_command(click.Context(main), name)) for name in COMMANDS)]:
        yield from (" ".join(f"kcache {name} {flag}".split()) for each in command.params for flag in each.opts)
    yield from (f"KCACHE_{name.upper()}" for name in PARSERS)
    yield from (f"manifest {name}" for name in KernelOptions.__annotations__)


def test_public_names_and_flags_are_pinned():
    pinned, present = set(Path(__file__).with_name("public_api.txt").read_text().splitlines()), set(public_api())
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
    assert [digest for digest, _ in read_results(open_tree(str(copy)), BASE, {})] == [KEY.digest]
    keys = FORMAT_1 / "key.pub"
    settings = {"path": copy} if name == "directory" else {"layers": [copy], "trusted_keys": [keys]}
    check_contents(KernelCache(**settings, strict=True))
    assert KernelCache(tmp_path / "imported").import_bundle(copy).copied == 2


def test_format_1_remote_is_read(tmp_path):
    with web_server(FORMAT_1 / "remote") as server:
        cache = KernelCache(tmp_path, remote=server.url, trusted_keys=[FORMAT_1 / "key.pub"], strict=True)
        check_contents(cache)
        assert [digest for digest, _ in cache._fleet.results(BASE)] == [KEY.digest]
