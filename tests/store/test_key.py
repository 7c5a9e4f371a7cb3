from hashlib import sha256
from pathlib import Path

import pytest

from kernel_cache import ArgumentError, KernelKey


def test_digest_follows_the_documented_encoding():
    """Spelt out byte by byte, as a reader in another language would from the format's page."""

    def head(tag, number):
        return tag + number.to_bytes(8)

    def text(value):
        return head(b"s", len(value)) + value

    items = b"n" + b"t" + b"f" + head(b"i", 2) + b"-7" + b"d\x3f\xf8" + bytes(6) + head(b"b", 1) + b"\xff"
    fields = head(b"m", 2) + text(b"a") + head(b"l", 6) + items + text("é".encode()) + text(b"x")
    expected = sha256(b"kcache key 1\0" + head(b"l", 2) + text(b"matmul") + fields).hexdigest()
    key = KernelKey("matmul", {"é": "x", "a": [None, True, False, -7, 1.5, b"\xff"]})
    assert (key.digest, key.name) == (expected, f"matmul_{expected[:32]}")


def test_pinned_vector():
    key = KernelKey("matmul", {"source": "void f() {}", "arch": "sm_90"})
    assert key.digest == "f4e7ae5fa6d992db5d11b89066cd7e9b51870c212459f38d974f404ac167607a"


def test_values_that_look_alike_give_different_keys():
    values = [1, 1.0, True, "1", b"1", [1], {"1": None}, None, "", [], {}, 0.0, -0.0, ["a", "b"], ["ab"], [["a"], "b"]]
    assert len({KernelKey("k", {"x": value}) for value in values}) == len(values)


def test_order_of_fields_and_kind_of_sequence_do_not_matter():
    assert KernelKey("k", {"a": (1, 2), "b": 2}) == KernelKey("k", {"b": 2, "a": [1, 2]})
    assert KernelKey("k", {}) != KernelKey("l", {})


@pytest.mark.parametrize(
    ("value", "message"),
    [(Path("a.c"), "is a path"), ([{1, 2}], "a set has no order"), (object(), "object is not"), ({1: 2}, "be text")],
)
def test_refused_field_is_named(value, message):
    with pytest.raises(ArgumentError, match=f"key 'k': field 'bad': .*{message}"):
        KernelKey("k", {"good": 1, "bad": value})


def test_cycle_is_refused():
    cycle = []
    cycle.append(cycle)
    with pytest.raises(ArgumentError, match="nests deeper"):
        KernelKey("k", {"x": cycle})


@pytest.mark.parametrize("label", ["", "../k", "a/b", ".k", "k" * 161, None])
def test_label_must_be_a_file_name(label):
    with pytest.raises(ArgumentError):
        KernelKey(label, {})


def test_key_keeps_the_fields_that_it_hashed():
    flags = ["-O2"]
    key = KernelKey("k", {"flags": flags})
    flags.append("-g")
    assert key.fields == {"flags": ["-O2"]}
