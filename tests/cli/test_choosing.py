"""What an entry records of itself, and the one way in which commands choose among entries."""

import json
import os
import sys
import time
import types
import zipfile
from pathlib import Path

import pytest

from kernel_cache import KernelCache, KernelMeta, RuntimeCache

from support.clocks import JumpingClock
from support.samples import ascendc, make_pack, write_pair


@pytest.fixture
def filled(cache, kcache, tmp_path, monkeypatch):
    """Five entries, by their labels."""
    for label, runtime, version, arch in [
        ("attn_fwd", "tri", "3.2.1", "sm_90a"),
        ("attn_bwd", "tri", "3.20.0", "sm_80"),
        ("graph", "tor", "2.0", None),
    ]:
        monkeypatch.setitem(sys.modules, runtime, types.SimpleNamespace(__version__=version))
        adapter = RuntimeCache(runtime, cache)
        pack = adapter.pack(label, {"k.cubin": b"code", "ir": bytes(5000)}, needs={"gpu_archs": [arch] if arch else []})
        adapter.put(adapter.key(label, {}), pack, target=None if arch else "sm_90")
    write_pair(tmp_path / "meta", "ascend910b/mul", metadata=ascendc("mul"))
    kcache("add", "meta")
    os.utime(cache.insert("old", make_pack()).path, (time.time() - 7200,) * 2)


def labels(names):
    return " ".join(sorted(name.removesuffix(".json").removesuffix(name[-33:] * ("_" in name)) for name in names))


CHOICES = [
    (["attn_*"], "attn_bwd attn_fwd"),
    (["graph", "ascend910b"], "ascend910b/mul graph"),
    (["mul"], "ascend910b/mul"),
    (["--runtime", "tri"], "attn_bwd attn_fwd"),
    (["--runtime", "tri=3.2"], "attn_fwd"),
    (["--soc", "sm_90"], "attn_fwd graph"),
    (["attn*", "--soc", "sm_90"], "attn_fwd"),
    (["--soc", "Ascend910B3"], "ascend910b/mul"),
    (["--op", "mul"], "ascend910b/mul"),
    (["--used-since", "1h", "--runtime", "tor"], "graph"),
    (["--older-than", "1h"], "old"),
]


@pytest.mark.parametrize(("words", "expected"), CHOICES, ids=[" ".join(words) for words, _ in CHOICES])
def test_every_command_chooses_alike(filled, kcache, tmp_path, words, expected):
    def ask(*command):
        return json.loads(kcache(*command, *words, "--json").stdout)

    remote = ["--remote", f"file://{tmp_path}/remote"]
    ask("export", "k.zip")
    chosen = [KernelMeta("k.zip"), [row["name"] for row in ask("ls")], ask("push", "-n", *remote)["names"]]
    kcache("push", *remote)
    os.utime("remote/old.kpack", (time.time() - 7200,) * 2)
    chosen += [ask("pull", "-n", "--dir", "new", *remote)["names"], [row["name"] for row in ask("ls", *remote)]]
    for place in (remote, []):
        chosen += [ask("prune", "-n", *place)["removed"], ask("rm", *place)["removed"]]
    assert set(map(labels, chosen)) == {expected}
    assert len(list(KernelMeta("cache"))) == len(list(Path("remote").rglob("*.kpack"))) == 5 - len(expected.split())


def test_deleting_takes_the_first_meaning_and_never_everything_by_mistake(cache, kcache):
    adapter = RuntimeCache("any", cache)
    adapter.put(key := adapter.key("conv", {}), b"code")
    cache.insert("conv/other", make_pack())
    assert kcache("rm", "conv").stdout == f"removed {key.name}\n"
    for words in ([], ["--runtime", ""], ["--older-than", "30"], ["*", "--remote", ""]):
        kcache("rm", *words, status=2)
    assert cache.search("conv/other")


def test_ls_says_what_built_an_entry_and_includes_the_layers(filled, kcache, root, monkeypatch):
    kcache("export", "k.zip", "attn_fwd")
    monkeypatch.setenv("KCACHE_LAYERS", f"k.zip{os.pathsep}absent")
    here, layer = json.loads(kcache("ls", "attn_fwd", "--json").stdout)
    files = [path for path in root.rglob("*") if "attn_fwd" in str(path) and path.is_file()]
    assert here["total_size"] == sum(path.stat().st_size for path in files) > 5000
    assert here["built_on"] == os.uname().nodename and here["built_at"] <= here["used_at"]
    assert [(row["runtime"], row["version"], row["target"]) for row in (here, layer)] == [
        ("tri", "3.2.1", "sm_90a")
    ] * 2
    assert (layer["place"], layer["built_on"], layer["used_at"]) == (os.path.abspath("k.zip"), None, None)
    assert kcache("ls").stdout.count("tri 3.2.1") == 2


def test_bundles_are_the_same_whenever_built_and_however_signed(kcache, tmp_path, monkeypatch):
    public = kcache("keygen").stdout.strip()
    remote = f"file://{tmp_path}/remote"
    for name, ahead in (("a", 0), ("b", 9999)):
        adapter = RuntimeCache(
            "any", KernelCache(name, clock=JumpingClock(ahead), remote=remote, signing_key="kcache.key")
        )
        adapter.cache.insert(adapter.key("k", {}), make_pack())
        kcache("--dir", name, "export", f"{name}.zip", "--sign", "kcache.key")
    assert "1 already there" in kcache("--dir", "b", "push", "--remote", remote, "--sign", "kcache.key").stdout
    monkeypatch.setenv("KCACHE_TRUSTED_KEYS", public)
    kcache("--dir", "c", "pull", "--remote", remote)
    assert json.loads(kcache("--dir", "c", "show", "k", "--json").stdout)["built_on"]
    kcache("--dir", "c", "export", "c.zip")
    assert len({Path(f"{name}.zip").read_bytes() for name in "abc"}) == 1 and zipfile.is_zipfile("c.zip")
    assert kcache("verify", "c.zip").stdout.startswith("1 ok")


def test_doctor_notes_no_limit_and_a_misspelt_variable(kcache, monkeypatch):
    assert "no size limit" not in kcache("doctor").stdout
    os.mkdir("volume")
    monkeypatch.setenv("KCACHE_MAXSIZE", "1G")
    notes = kcache("doctor", "--dir", "volume").stdout
    assert (
        "no size limit" in notes
        and "KCACHE_MAXSIZE is set, but kcache has no such variable; did you mean 'KCACHE_MAX_SIZE'" in notes
    )


@pytest.mark.parametrize("url", ["https://me:hunter2@host/k.zip", "redis://:hun/ter2" + "x" * 70 + "@host"])
def test_password_is_not_printed_wherever_it_was_typed(kcache, url, monkeypatch, warnings):
    from click.testing import CliRunner
    from kernel_cache.cli.main import COMMANDS, main

    def printed(*words):
        return CliRunner().invoke(main, words, catch_exceptions=False).output

    texts = [printed(url), printed("--dir", url, "doctor"), printed("config", f"layers={url}")]
    texts.append(kcache("exec", url, status=127).output)
    for command in COMMANDS.keys() - {"keygen", "exec"}:
        texts += [printed(command, url), printed(command, url, "--json"), printed(command, "a", url, url)]
    for name in ("DIR", "LAYERS", "MAX_SIZE", "TRUSTED_KEYS", "SIGNING_KEY", "REMOT"):
        with monkeypatch.context() as patch:
            patch.setenv(f"KCACHE_{name}", url)
            texts += [printed("doctor"), printed("config", "--json"), printed("ls")]
    texts += [*warnings(), *(str(path) for path in Path().rglob("*")), *map(Path.read_text, Path().rglob("*.toml"))]
    assert not [text for text in texts if "ter2" in text]


def test_each_name_is_looked_at_a_fixed_number_of_times_however_many_are_chosen(monkeypatch):
    from kernel_cache.store.catalog import name_index

    looks = []
    monkeypatch.setattr(name_index, "label_of", lambda name: looks.append(name) or name[:-33])
    monkeypatch.setattr(name_index, "fnmatchcase", lambda name, _pattern: looks.append(name))
    names = [f"chip{number}/k_{number:06x}{'0' * 26}" for number in range(300)]
    index = name_index.NameIndex(names)
    for name in names:
        for pattern in (name[:-33], name[:-26], name.partition("/")[0], name.partition("/")[2]):
            assert index.matches(pattern, is_narrow=True) == [name]
    assert len(looks) == len(names)
