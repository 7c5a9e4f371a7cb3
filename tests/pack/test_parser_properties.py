"""Seeded property tests of the parsers: any input gives the right value or one of our errors."""

import json
import os
import struct
from contextlib import suppress

import pytest
import tomlkit
from hypothesis import given, settings, strategies as st

from kernel_cache import (
    ArgumentError,
    DamagedError,
    KernelCacheError,
    KernelJsonInfo,
    KernelKey,
    KernelMeta,
    KernelPack,
    units,
)
from kernel_cache.compiler.manifest import read_manifest
from kernel_cache.errors import printable
from kernel_cache.pack.binary import elf
from kernel_cache.pack.canonical import encode
from kernel_cache.pack.dtypes import ITEM_SIZES
from kernel_cache.pack.jsonio import parse_json
from kernel_cache.pack.member import check_seal, seal
from kernel_cache.pack.names import check_name
from kernel_cache.pack.signature import Signature
from kernel_cache.pack.tensors import akg_args, tensors_of

from support.samples import ASCEND_BINARY, akg_cuda, answer_source, ascendc, compile_c, make_pack, tbe, write_pair

any_text = st.text(st.characters(exclude_categories=()), max_size=12)
leaves = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=8)


def nested(leaf, keys):
    return st.recursive(
        leaf, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3), max_leaves=10
    )


json_values = nested(leaves, st.text(max_size=4))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("properties")


@given(json_values, st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]), st.sampled_from([None, 2]))
def test_json_reads_back_exactly_in_any_encoding(value, encoding, indent):
    raw = json.dumps([value], indent=indent, ensure_ascii=False).encode(encoding)
    assert repr(parse_json(raw, "x")) == repr([value])


@given(st.binary(max_size=40) | st.text('[]{}",:\\u0de-. ', max_size=20).map(str.encode))
def test_any_bytes_parse_as_the_standard_library_does_or_are_damage(raw):
    try:
        expected = repr(json.loads(raw))
    except ValueError:
        with pytest.raises(DamagedError):
            parse_json(raw, "x")
    else:
        assert repr(parse_json(raw, "x")) == expected


def decode(data):
    """A second reading of the canonical encoding, from its description. Returns a value and the rest."""
    tag, rest = data[:1], data[1:]
    if tag in b"ntf":
        return {b"n": None, b"t": True, b"f": False}[tag], rest
    if tag == b"d":
        return struct.unpack(">d", rest[:8])[0], rest[8:]
    count, rest = int.from_bytes(rest[:8]), rest[8:]
    if tag in b"isb":
        return {b"i": int, b"s": bytes.decode, b"b": bytes}[tag](rest[:count]), rest[count:]
    items = []
    for _ in range(count * (1 + (tag == b"m"))):
        item, rest = decode(rest)
        items.append(item)
    if tag == b"m":
        assert items[::2] == sorted(items[::2], key=str.encode)
    return (items if tag == b"l" else dict(zip(items[::2], items[1::2], strict=True))), rest


@given(nested(leaves | st.binary(max_size=4), st.text(max_size=4)))
def test_canonical_bytes_lose_nothing(value):
    decoded, rest = decode(encode(value))
    assert (decoded, rest) == (value, b"")
    assert KernelKey("k", {"x": decoded}) == KernelKey("k", {"x": value})


@given(st.dictionaries(st.text(max_size=4), json_values, max_size=4), st.booleans())
def test_sealed_json_survives_reformatting(document, ascii_only):
    raw, _ = seal(document, {})
    for text in (raw, json.dumps(json.loads(raw), indent=1, sort_keys=True, ensure_ascii=ascii_only).encode()):
        parsed = parse_json(text, "x")
        check_seal(text, parsed, "x")
        assert {key: parsed[key] for key in document} == document


DIALECTS = [tbe(), ascendc(), akg_cuda()]
KEYS = sorted({key for each in DIALECTS for key in each} | {"kcache", "objSha256", "globalworkspace_spec_workspace"})
INNER_KEYS = ["size", "kernelName", "tilingKey", "dtype", "init_value", "covers", "format", "files", "args", "suffix"]
hostile_values = nested(leaves | st.floats() | any_text, st.sampled_from(INNER_KEYS))


@settings(max_examples=400)
@given(st.sampled_from(DIALECTS), st.dictionaries(st.sampled_from(KEYS), hostile_values, max_size=2), st.booleans())
def test_any_value_under_any_key_gets_a_verdict(folder, base, changes, sealed):
    document = base | changes
    path = write_pair(folder / "pair", metadata=document)
    if sealed and isinstance(member := document.pop("kcache", {}), dict):
        with suppress(TypeError):  # a `covers` that no writer could have used
            path.write_bytes(seal(document, {"suffix": ".o", "size": len(ASCEND_BINARY), **member})[0])
    verdict = KernelMeta(path.parent).scan()[0]
    if verdict.ok:
        pack = KernelPack.load(path)
        assert pack.binary == ASCEND_BINARY
        assert KernelPack.deserialize(pack.serialize()) == pack
    else:
        assert verdict.reason == printable(verdict.reason)
        with pytest.raises(KernelCacheError):
            KernelPack.load(path).json_info  # noqa: B018


@given(st.integers(-1, 2**64 - 1), st.sampled_from(["{}", " {} ", "{}.0"]))
def test_number_written_as_text_reads_the_same(number, spelling):
    assert KernelJsonInfo.parse(tbe(blockDim=spelling.format(number))).block_dim == number


INFO_KEYS = "job_content op_list op_info inputs input_desc output_desc op_desc name type dtype shape op".split()  # noqa: SIM905


@given(st.dictionaries(st.sampled_from(INFO_KEYS), nested(leaves | st.just("float32"), st.sampled_from(INFO_KEYS))))
def test_any_info_gives_tensors_or_none(info):
    assert all(isinstance(tensor.dtype, str) for tensor in tensors_of(info, {}))
    args = akg_args(info | {"op": "k"}, "k_kernel", ())
    assert args is None or Signature(args).texts == list(args)


@given(st.binary(max_size=30), st.integers(0, 400))
def test_spliced_serialized_pack_is_itself_or_damage(noise, offset):
    pack = make_pack(files={"ir": b"text"})
    data = pack.serialize()
    with suppress(DamagedError):
        assert KernelPack.deserialize(data[:offset] + noise + data[offset + len(noise) :]) == pack


@pytest.fixture(scope="module")
def library():
    return compile_c(answer_source(1))


@settings(max_examples=300)
@given(st.lists(st.tuples(st.integers(-2000, 1200), st.integers(0, 255)), max_size=6))
def test_any_change_to_elf_tables_is_read_or_refused(library, changes):
    data = bytearray(library)
    for offset, value in changes:
        data[offset] = value
    with suppress(ValueError):
        contents = elf.read_contents(bytes(data))
        assert changes or "answer" in contents.functions


symbols = st.sampled_from(["n", "m", "0", "17"])
tensors = st.tuples(
    st.sampled_from(["in", "inout"]), st.sampled_from(sorted(ITEM_SIZES)), st.lists(symbols, max_size=3)
)


@given(st.lists(tensors, max_size=4), st.sampled_from(["", " ", "\t "]))
def test_args_read_the_same_however_they_are_spaced(described, gap):
    spaced = [
        f"{gap}{way} {gap}t{i}{gap}:{gap}{dtype}{gap}[{f'{gap},'.join(shape)}]"
        for i, (way, dtype, shape) in enumerate(described)
    ]
    clean = [f"{way} t{i}: {dtype}[{', '.join(shape)}]" for i, (way, dtype, shape) in enumerate(described)]
    assert Signature(spaced).texts == clean


@given(
    st.lists(
        st.lists(st.sampled_from(["in ", "out ", "a", "n", ":", "int8", "[", "]", ",", "1", "٣", "\n"])).map("".join),
        max_size=2,
    )
)
def test_any_args_parse_or_are_refused(args):
    with suppress(ArgumentError):
        texts = Signature(args).texts
        assert Signature(texts).texts == texts


@given(st.lists(st.sampled_from(["/", ".", "..", "a", "\\", "\0", "é", "\udcff", "\ud800"]), max_size=6).map("".join))
def test_accepted_name_stays_inside(name):
    with suppress(ArgumentError):
        path = os.path.join("/cache", check_name(name))
        assert os.fsencode(os.path.normpath(path)) == os.fsencode(f"/cache/{name}")


@given(st.integers(1, 10**5), st.sampled_from(["k", "M", " GiB", "gb", "T"]))
def test_sizes(number, unit):
    assert units.parse_size(f"{number}{unit}") == number << 10 * (1 + "kmgt".index(unit.strip().lower()[0]))


@given(any_text | st.text("0123456789._ kGdh-e", max_size=8) | st.floats())
def test_any_setting_is_a_sane_number_or_refused(value):
    for parse in (units.parse_size, units.parse_count, units.parse_duration, units.parse_switch):
        with suppress(ArgumentError):
            assert 0 <= parse(value) < float("inf")


MANIFEST_KEYS = ["name", "source", "entry", "args", "flags", "defines", "include_dirs", "compiler"]
toml_values = nested(st.booleans() | st.integers(-9, 9) | st.text(max_size=5), st.text(max_size=3))


@given(st.dictionaries(st.sampled_from(MANIFEST_KEYS), toml_values, max_size=2))
def test_any_manifest_is_read_or_refused_by_name(folder, table):
    path = folder / "kernels.toml"
    path.write_text(tomlkit.dumps({"kernel": [{"source": "a.c"} | table]}))
    try:
        assert len(read_manifest(str(path))) == 1
    except ArgumentError as error:
        assert str(error).startswith(f"{path}: ")
