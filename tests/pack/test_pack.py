import copy
import json
import os
import pickle
import struct

import pytest

from kernel_cache import ArgumentError, DamagedError, Dialect, KernelCacheError, KernelPack, KernelType, Processor
from kernel_cache.pack.json_info import EntryPoint, InitialValue

from support.samples import (
    ASCEND_BINARY,
    PTX,
    akg_cpu,
    akg_cuda,
    ascendc,
    digest,
    make_pack,
    tbe,
    write_pair,
)


def test_tbe_pair(tmp_path):
    """A TBE pair gives its bytes, its JSON and its launch metadata."""
    metadata = tbe(workspace={"num": 1, "size": [4096]}, globalworkspace_spec_workspace={"size": 32, "type": 0})
    pack = KernelPack.load(write_pair(tmp_path, metadata=metadata))
    info = pack.json_info
    assert (pack.name, pack.binary, pack.metadata, pack.files) == ("add", ASCEND_BINARY, metadata, {})
    assert (info.dialect, info.processor, info.kernel_type) == (Dialect.TBE, Processor.AICORE, KernelType.TBE)
    assert (info.block_dim, info.workspaces, info.overflow_size) == (32, (4096,), 32)
    assert info.entries == (EntryPoint("add__kernel0"),)
    assert info.parameters == (None, None, InitialValue(0))


def test_ascendc_pair(tmp_path):
    """-1 stays -1, and a tiling key keeps all 64 bits."""
    info = KernelPack.load(write_pair(tmp_path, metadata=ascendc())).json_info
    assert (info.dialect, info.block_dim, info.workspaces) == (Dialect.ASCENDC, -1, (-1,))
    assert (info.op_para_size, info.intercore_sync, info.core_type) == (104, True, "MIX")
    assert info.entries == (EntryPoint("add_7", 7), EntryPoint("add_x", 2**64 - 1))
    assert info.parameters == (None, InitialValue(1.5, "float32"), None)


def test_akg_cuda_pair(tmp_path):
    info = KernelPack.load(write_pair(tmp_path, binary=PTX, metadata=akg_cuda(), suffix=".ptx")).json_info
    assert (info.dialect, info.processor, info.grid, info.block) == ("akg-cuda", "cuda", (4, 2, 1), (256, 1, 1))


def test_akg_cpu_binary_is_the_library_else_the_object(tmp_path):
    path = write_pair(tmp_path, binary=b"object", metadata=akg_cpu("add", b"library", b"object"))
    pack = KernelPack.load(path)
    assert (pack.binary, pack.suffix, pack.sha256) == (b"object", ".o", digest(b"object"))
    (tmp_path / "add.so").write_bytes(b"library")
    pack = KernelPack.load(path)
    assert (pack.binary, pack.suffix, pack.json_info.processor) == (b"library", ".so", Processor.CPU)


@pytest.mark.parametrize("bad", ["add.o", "add.so"])
def test_either_akg_binary_being_bad_is_damage(tmp_path, bad):
    path = write_pair(tmp_path, binary=b"object", metadata=akg_cpu("add", b"library", b"object"))
    (tmp_path / "add.so").write_bytes(b"library")
    (tmp_path / bad).write_bytes(b"other")
    with pytest.raises(DamagedError, match=f"{bad}: sha256 is"):
        KernelPack.load(path)


def test_ascend_library_has_lib_in_front(tmp_path):
    path = write_pair(tmp_path, metadata=tbe(binFileSuffix=".so", magic="RT_DEV_BINARY_MAGIC_ELF_AICPU"), suffix=".so")
    (tmp_path / "add.so").rename(tmp_path / "libadd.so")
    assert KernelPack.load(path, processor=Processor.AICPU).binary == ASCEND_BINARY


def test_load_refuses_another_processor(tmp_path):
    with pytest.raises(KernelCacheError, match="is a kernel for aicore, not cuda"):
        KernelPack.load(write_pair(tmp_path), processor="cuda")


SAVED_AS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-be without a mark": lambda text: text.encode("utf-16-be"),
    "upper-case hex": lambda text: text.replace(digest(ASCEND_BINARY), digest(ASCEND_BINARY).upper()).encode(),
    "infinity": lambda text: text.replace("{", '{"range": [-Infinity, Infinity, NaN],', 1).encode(),
    "numbers as text": lambda text: text.replace("-1", '"-1"').replace(": 104", ': "104"').encode(),
    "tiling key as text": lambda text: text.replace(str(2**64 - 1), f'"{2**64 - 1}"').encode(),
    "whole floats": lambda text: text.replace(": 104", ": 104.0").encode(),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_json_reads_the_same_however_it_was_saved(tmp_path, form):
    path = write_pair(tmp_path, metadata=ascendc())
    clean, text = KernelPack.load(path), path.read_text()
    assert SAVED_AS[form](text) != text.encode()
    path.write_bytes(SAVED_AS[form](text))
    pack = KernelPack.load(path)
    assert (pack.json_info, pack.binary) == (clean.json_info, clean.binary)
    assert pack == clean or form == "infinity"


@pytest.mark.parametrize("renamed", [[".json"], [".json", ".o"]])
def test_renamed_pair(tmp_path, renamed):
    """The binary is found by the JSON's stem, or by binFileName."""
    write_pair(tmp_path)
    for suffix in renamed:
        (tmp_path / f"add{suffix}").rename(tmp_path / f"new{suffix}")
    pack = KernelPack.load(tmp_path / "new.json")
    assert (pack.name, pack.binary, pack.json_info.kernel_name) == ("new", ASCEND_BINARY, "add__kernel0")


@pytest.mark.parametrize("linked", [[".json"], [".json", ".o"]])
def test_symlinked_files_in_a_folder_of_any_script(tmp_path, linked):
    write_pair(tmp_path / "real")
    (folder := tmp_path / "算子 ядра").mkdir()
    for suffix in linked:
        (folder / f"add{suffix}").symlink_to(tmp_path / "real" / f"add{suffix}")
    assert KernelPack.load(folder / "add.json").binary == ASCEND_BINARY


def test_integers_past_64_bits_are_not_rounded(tmp_path):
    assert KernelPack.load(write_pair(tmp_path, metadata=tbe(seed=2**70 + 1))).metadata["seed"] == 2**70 + 1


def replace_with(path, make):
    path.unlink()
    make(path)


def rewrite(path, **changes):
    path.write_text(json.dumps({key: value for key, value in tbe(**changes).items() if value is not None}))


LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"
FAULTS = {
    "add.json: the JSON is cut short after 100 bytes": lambda j, o: j.write_bytes(j.read_bytes()[:100]),
    "add.json: not valid JSON: Expecting ',' delimiter at line 1": lambda j, o: j.write_text('{"magic": 1 "b": 2}'),
    "add.json: not valid JSON: byte 11 is not UTF-8": lambda j, o: j.write_bytes(b'{"magic": "\xe9t\xe9"}'),
    "add.json: the file is empty": lambda j, o: j.write_bytes(b""),
    "add.json: the file holds only zeros": lambda j, o: j.write_bytes(bytes(300)),
    "add.json: the file is a Git LFS pointer": lambda j, o: j.write_bytes(LFS_POINTER),
    "add.json: has no sha256": lambda j, o: rewrite(j, sha256=None),
    "add.json: sha256 is 'abc', not 64 hex digits": lambda j, o: rewrite(j, sha256="abc"),
    "add.json: has no kernelName": lambda j, o: rewrite(j, kernelName=None),
    "add.json: blockDim is 'many', not a whole number": lambda j, o: rewrite(j, blockDim="many"),
    "add.json: parameters is 3, not a list": lambda j, o: rewrite(j, parameters=3),
    "add.json: its binary is missing: there is no add.o": lambda j, o: o.unlink(),
    "add.json: its binary is missing: add.o is a broken": lambda j, o: replace_with(o, lambda p: p.symlink_to("x")),
    "add.o: sha256 is 2d711642…, add.json says ": lambda j, o: o.write_bytes(b"x"),
    "add.o: .*; the file is a Git LFS pointer, run 'git lfs pull'": lambda j, o: o.write_bytes(LFS_POINTER),
    "add.o: .*converted from LF to CRLF": lambda j, o: o.write_bytes(ASCEND_BINARY.replace(b"\n", b"\r\n")),
    "add.o: .*converted from CRLF to LF": lambda j, o: rewrite(j, binary=ASCEND_BINARY.replace(b"\n", b"\r\n")),
    "add.o: is a FIFO": lambda j, o: replace_with(o, os.mkfifo),
    "add.json: is a FIFO": lambda j, o: replace_with(j, os.mkfifo),
    "add.o: is a device": lambda j, o: replace_with(o, lambda p: p.symlink_to("/dev/zero")),
    "add.json: is a device": lambda j, o: replace_with(j, lambda p: p.symlink_to("/dev/zero")),
    "add.o: is a directory": lambda j, o: replace_with(o, os.mkdir),
    "add.o: is 1,073,741,825 bytes, past the limit of 1,024 MiB": lambda j, o: os.truncate(o, (1 << 30) + 1),
    "add.json: is 4,194,305 bytes, past the limit of 4 MiB": lambda j, o: os.truncate(j, (4 << 20) + 1),
    "add.json: the JSON nests deeper than the limit of 64": lambda j, o: j.write_text("[" * 65 + "]" * 65),
    "add.json: the JSON nests deeper": lambda j, o: j.write_text("[" * 200_000),
    "add.json: binFileSuffix is '/../../x'": lambda j, o: rewrite(j, binFileSuffix="/../../x"),
}


@pytest.mark.parametrize("message", FAULTS)
def test_each_fault_names_its_file_and_cause(tmp_path, message):
    path = write_pair(tmp_path)
    FAULTS[message](path, tmp_path / "add.o")
    with pytest.raises(DamagedError, match=message):
        KernelPack.load(path)


def test_json_cut_at_any_byte_is_called_cut_short(tmp_path):
    path = write_pair(tmp_path, metadata=ascendc() | {"note": "naïve", "on": True})
    whole = json.dumps(json.loads(path.read_text()), ensure_ascii=False).encode()
    for length in range(1, len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(DamagedError, match="cut short"):
            KernelPack.load(path)


def test_bin_file_name_cannot_leave_the_directory(tmp_path):
    (tmp_path / "outside.o").write_bytes(ASCEND_BINARY)
    path = write_pair(tmp_path / "inner", metadata=tbe(binFileName="../outside"))
    (tmp_path / "inner/add.o").unlink()
    with pytest.raises(DamagedError, match="is not a plain file name"):
        KernelPack.load(path)


def test_absent_file_and_other_json_are_not_damage(tmp_path):
    (tmp_path / "config.json").write_text('{"Add": {}}')
    for name, message in [("config.json", "not a kernel's"), ("absent.json", "No such file")]:
        with pytest.raises(KernelCacheError, match=message) as caught:
            KernelPack.load(tmp_path / name)
        assert not isinstance(caught.value, DamagedError)


def test_errors_hold_no_control_characters(tmp_path):
    with pytest.raises(KernelCacheError) as caught:
        KernelPack.load(tmp_path / "a\x1b[2J\n\u202e.json")
    assert r"a\x1b[2J\n\u202e.json" in str(caught.value)


def test_create_fills_in_names_and_hashes():
    pack = KernelPack.create("add", ASCEND_BINARY, suffix=".o", metadata={"blockDim": 32}, files={"ir": b"text"})
    assert pack.metadata["sha256"] == pack.sha256 == digest(ASCEND_BINARY)
    assert (pack.metadata["binFileName"], pack.metadata["kernelName"]) == ("add", "add")
    assert (pack.json_info.block_dim, pack.json_info.processor, pack.files) == (32, "aicore", {"ir": b"text"})


@pytest.mark.parametrize(
    "options",
    [
        {"name": "../up"},
        {"name": "a/b"},
        {"name": ".hidden"},
        {"name": "nul\0"},
        {"name": "n" * 201},
        {"suffix": "/../x"},
        {"suffix": ".json"},
        {"files": {"../up": b""}},
        {"files": {"label": "text"}},
        {"binary": "text"},
        {"metadata": {"blockDim": "many"}},
        {"metadata": {"raw": b"bytes"}},
        {"metadata": {1: 2}},
        {"args": ["a float"]},
    ],
    ids=lambda options: repr(options)[:40],
)
def test_create_refuses_what_could_not_be_stored(options):
    with pytest.raises(ArgumentError):
        KernelPack.create(**{"name": "add", "binary": b"", **options})


def test_pack_is_immutable():
    given = {"parameters": [0, 1], "compileInfo": {"a": 1}}
    pack = make_pack(metadata=given, files={"ir": b""})
    given["parameters"].append(1)
    with pytest.raises(AttributeError):
        pack.binary = b""
    for mapping in (pack.metadata, pack.metadata["compileInfo"], pack.files):
        with pytest.raises(TypeError):
            mapping["a"] = 2
    with pytest.raises(TypeError):
        pack.metadata["parameters"].append(1)
    assert json.loads(json.dumps(pack.metadata))["parameters"] == [0, 1]
    changed = copy.deepcopy(pack.metadata)
    changed["parameters"].append(1)
    assert (changed["parameters"], pack.metadata["parameters"]) == ([0, 1, 1], [0, 1])


def test_serialize_is_mindspores_layout(tmp_path):
    path = write_pair(tmp_path)
    parts = [path.read_bytes(), ASCEND_BINARY]
    data = KernelPack.load(path).serialize()
    assert data == b"".join(struct.pack("N", len(part)) + part for part in parts)
    assert KernelPack.deserialize(data) == KernelPack.load(path)


def test_serialize_keeps_extra_files_and_args():
    pack = make_pack(files={"b": b"2", "a": b"1"}, args=["out x: int8[1]"])
    for again in (KernelPack.deserialize(pack.serialize()), pickle.loads(pickle.dumps(pack))):
        assert (again, again.name, again.files) == (pack, "kernel", {"a": b"1", "b": b"2"})
        assert again.json_info.args == ("out x: int8[1]",)


def test_deserialize_never_returns_other_content():
    pack = make_pack(files={"ir": b"text"}, metadata={"blockDim": 32})
    data = pack.serialize()
    for index in range(len(data)):
        with pytest.raises(DamagedError):
            KernelPack.deserialize(data[:index])
        flipped = data[:index] + bytes([data[index] ^ 1]) + data[index + 1 :]
        try:
            assert KernelPack.deserialize(flipped) == pack
        except DamagedError:
            continue
    with pytest.raises(DamagedError, match="1 bytes after its end"):
        KernelPack.deserialize(data + b"x")


def test_pack_cannot_be_changed():
    pack = KernelPack.create("k", b"binary", metadata={"list": [1]}, files={"ir": b"text"})
    for name in ("name", "binary", "source", "_contents", "new"):
        with pytest.raises(AttributeError, match="immutable"):
            setattr(pack, name, None)
    with pytest.raises(AttributeError):
        pack.source.is_from_elsewhere = True
    for mapping in (pack.files, pack.metadata, pack.member):
        with pytest.raises(TypeError):
            mapping["new"] = b""


def test_create_records_what_a_binary_needs():
    pack = KernelPack.create("k", b"binary", needs={"gpu_archs": ["sm_90"], "cpu_features": ("avx2",)})
    needs = KernelPack.deserialize(pack.serialize()).json_info.needs
    assert (needs.gpu_archs, needs.cpu_features, needs.device) == (("sm_90",), ("avx2",), None)
    assert KernelPack.create("k", b"binary", needs=needs) == pack != KernelPack.create("k", b"binary")
    for wrong, message in (({"arch": "sm_90"}, "needs has no 'arch'"), ({"gpu_archs": "sm_90"}, "gpu_archs")):
        with pytest.raises(ArgumentError, match=message):
            KernelPack.create("k", b"binary", needs=wrong)
