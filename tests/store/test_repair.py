import itertools
import os
import shutil
import signal
from pathlib import Path

import pytest
from xxhash import xxh3_64_hexdigest

from kernel_cache import DamagedError, KernelCache, KernelKey, KernelManager, KernelMeta, KernelPack, LoadError
from kernel_cache.store.local import leftovers as sweep

from support.clocks import JumpingClock
from support.processes import FORK, Child, at_each_file_call, kill_self, tag_of, tagged_pack, together
from support.samples import answer_source, compile_c, edit_json, files_in, make_pack, never_build, script, source_kernel

KEY = KernelKey("k", {})


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 3] ^= 1
    path.write_bytes(data)


HARMS = {
    "flipped": flip,
    "cut": lambda path: os.truncate(path, path.stat().st_size // 2),
    "emptied": lambda path: os.truncate(path, 0),
    "zero-filled": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "grown": lambda path: path.write_bytes(path.read_bytes() + b"x"),
    "deleted": Path.unlink,
    "a FIFO": lambda path: (path.unlink(), os.mkfifo(path)),
}


def assert_one_rebuild(root, key):
    assert tag_of(KernelCache(root, clock=JumpingClock()).get_or_build(key, lambda: tagged_pack("new"))) == "new"
    assert tag_of(KernelCache(root, strict=True).get_or_build(key, never_build)) == "new"
    assert {verdict.status for verdict in KernelMeta(root).scan()} == {"ok"}


@pytest.mark.parametrize("key", [KEY, "plain"])
@pytest.mark.parametrize("part", [".o", ".json", ".files/b"])
@pytest.mark.parametrize("harm", HARMS)
def test_damage_costs_one_rebuild(root, key, part, harm, warnings):
    root.mkdir()
    name = KernelCache(root).insert(key, tagged_pack("old")).name
    HARMS[harm](root / (name + part))
    assert_one_rebuild(root, key)
    assert len(warnings()) == (0 if (harm, part) == ("deleted", ".json") else 1)
    assert KernelCache(root).stats()["repairs"] == 1


def test_changed_metadata_costs_one_rebuild(cache, root):
    edit_json(cache.insert(KEY, tagged_pack("old")).path, lambda document: document.update(tag="forged"))
    with pytest.raises(DamagedError):
        KernelCache(root, strict=True).search(KEY)
    assert_one_rebuild(root, KEY)


@pytest.mark.parametrize("copied", [[".json"], [".json", ".o", ".info"]])
def test_valid_pair_copied_over_another_keys_name(cache, root, copied):
    other = KernelKey("k", {"other": True})
    for key in (KEY, other):
        cache.insert(key, make_pack(key.name.encode()))
    for suffix in copied:
        shutil.copy(root / (other.name + suffix), root / (KEY.name + suffix))
    assert_one_rebuild(root, KEY)
    assert cache.search(other).binary == other.name.encode()


def test_binary_with_an_unusual_suffix_heals_too(cache, root):
    for key in (KEY, "plain"):
        Path(cache.insert(key, make_pack(b"old", suffix=".spv")).path).write_bytes(b"")
        assert cache.get_or_build(key, lambda: make_pack(b"new", suffix=".spv")).path
        assert cache.search(key).binary == b"new"


def test_reader_never_deletes(cache, root):
    flip(Path(cache.insert(KEY, make_pack()).path).with_suffix(".o"))
    before = files_in(root)
    assert (cache.search(KEY), files_in(root)) == (None, before)


def test_racing_repairs_build_once(cache, root):
    flip(Path(cache.insert(KEY, tagged_pack("old")).path).with_suffix(".o"))
    tags = together(8, lambda worker: tag_of(KernelCache(root).get_or_build(KEY, lambda: tagged_pack(worker))))
    stats = cache.stats()
    assert (len(set(tags)), stats["builds"], stats["repairs"]) == (1, 1, 1)


def test_entry_replaced_at_any_step_of_a_read_is_not_called_damage(root):
    """Nor does a repair that was about to start remove the newcomer."""
    for step in itertools.count():
        other = KernelCache(root)
        other.insert(KEY, tagged_pack("old"), replace=True)

        def replace(index, _name, step=step, other=other):
            if index == step:
                other.insert(KEY, tagged_pack("new"), replace=True)

        reader = KernelCache(root, strict=True)
        with at_each_file_call(root, replace) as calls:
            assert tag_of(reader.get_or_build(KEY, never_build)) in ("old", "new")
        if step >= len(calls):
            break
    assert step > 10


def test_readers_see_no_damage_while_an_entry_is_replaced_and_removed(root):
    done = FORK.Event()

    def work(worker):
        cache = KernelCache(root, strict=True)
        if worker:
            tags = set()
            while not done.is_set():
                tags.add((pack := cache.search("plain")) and tag_of(pack))
            return len(tags)
        try:
            for number in range(400):
                cache.insert("plain", tagged_pack(number % 3), replace=True)
                if number % 5 == 0:
                    cache.remove("plain")
        finally:
            done.set()
        return None

    assert all(count > 1 for count in together(3, work)[1:])


@pytest.fixture
def needs_helper(monkeypatch, tmp_path):
    """A kernel that is cached, and whose library needs a helper that has since moved."""
    for folder in ("linked", "run/old"):
        (tmp_path / folder).mkdir(parents=True)
    # A name of its own, since a helper that one test has loaded stays loaded.
    name = f"libhelper.so.{tmp_path.name}"
    library = compile_c("int helper(void) { return 3; }", f"-Wl,-soname,{name}")
    for path in ("linked/libhelper.so", f"run/old/{name}"):
        (tmp_path / path).write_bytes(library)
    # No key can see the helper's place at run time, since this wrapper keeps it from whoever asks for its plan.
    monkeypatch.setenv("PLACE", "old")
    link = f'echo >> {tmp_path}/log; exec cc "$@" -Wl,-rpath,{tmp_path}/run/$PLACE'
    body = f'case "$*" in *-###*) ;; *-shared*) {link};; esac\nexec cc "$@"'
    options = {"compiler": script(tmp_path / "mycc", body), "flags": ["-Llinked", "-lhelper"]}
    return source_kernel(tmp_path, answer_source("helper()", "int helper(void);"), **options)


@pytest.mark.parametrize("in_layer", [False, True])
def test_entry_that_the_loader_rejects_is_rebuilt_once(needs_helper, tmp_path, root, warnings, in_layer, monkeypatch):
    first = tmp_path / "layer" if in_layer else root
    assert Child(lambda: int(KernelManager("cpu", KernelCache(first)).load(needs_helper)()[0])).result() == 3
    (tmp_path / "run/old").rename(tmp_path / "run/new")
    monkeypatch.setenv("PLACE", "new")
    for _ in range(2):
        cache = KernelCache(root, layers=[first] * in_layer)
        assert KernelManager("cpu", cache).load(needs_helper)()[0] == 3
    assert (tmp_path / "log").read_text() == "\n" * 2
    (warning,) = warnings()
    assert "cannot open shared object file" in warning


def test_kernel_that_never_loads_is_not_rebuilt_in_a_loop(manager, cache, tmp_path):
    kernel = source_kernel(tmp_path, answer_source("gone()", "int gone(void);"), flags=["-Wl,-z,undefs"])
    for each, builds in [(manager, 1), (manager, 1), (KernelManager("cpu", cache), 2)]:
        for _ in range(2):
            with pytest.raises(LoadError, match="undefined symbol: gone"):
                each.load(kernel)
        assert cache.stats()["builds"] == builds


OTHER = KernelKey("other", {})
# What is there first, what the victim does, and the tags that each name may have afterwards.
CHANGES = {
    "insert": ({}, lambda cache: cache.insert("a/plain", tagged_pack("new")), {"a/plain": (None, "new")}),
    "build": ({}, lambda cache: cache.get_or_build(KEY, lambda: tagged_pack("new")), {KEY: (None, "new")}),
    "replace": (
        {"plain": "old"},
        lambda cache: cache.insert("plain", tagged_pack("new"), replace=True),
        {"plain": ("old", None, "new")},
    ),
    "evict": (
        {OTHER: "old", "plain": "old"},
        lambda cache: cache.insert(KEY, tagged_pack("new")),
        {OTHER: ("old", None), "plain": ("old", None), KEY: (None, "new")},
    ),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("then", ["sweep", "insert"])
def test_sigkill_at_any_step_leaves_old_new_or_a_miss(tmp_path, change, then):
    """The directory is a user's own, where kcache may delete only what it can show to be its own."""
    present, act, allowed = CHANGES[change]
    seen = {name: set() for name in allowed}
    for step in itertools.count():
        (root := tmp_path / str(step)).mkdir()
        cache = KernelCache(root, strict=True, lock_timeout=0)
        for name, tag in present.items():
            cache.insert(name, tagged_pack(tag))

        def victim(root=root, step=step):
            with at_each_file_call(root, lambda index, _: index == step and kill_self()):
                act(KernelCache(root, max_entries=2))

        child = Child(victim)
        child.result()
        for name in allowed:
            seen[name].add((pack := cache.search(name)) and tag_of(pack))
        if then == "sweep":
            sweep.sweep(cache.tiers.local.directory, grace=0)
            assert {verdict.status for verdict in KernelMeta(root).scan()} <= {"ok"}
            assert not [name for name in files_in(root) if name.startswith(".kcache")]
            assert all(folder.with_suffix(".json").exists() for folder in root.rglob("*.files"))
        for name in allowed:
            if cache.search(name) is None:
                cache.insert(name, tagged_pack("later"))
                assert tag_of(cache.search(name)) == "later"
        if child.process.exitcode != -signal.SIGKILL:
            break
    assert seen == {name: set(tags) for name, tags in allowed.items()}


def test_first_store_of_a_process_sweeps_old_leftovers_only(root):
    def victim():
        with at_each_file_call(root, lambda _, name: name == "link" and kill_self()):
            KernelCache(root).get_or_build(KEY, lambda: tagged_pack("lost"))

    Child(victim).result()
    assert any(name.endswith(".lock") for name in files_in(root))
    KernelCache(root).insert("first", make_pack())
    assert {name.rpartition("/")[0] for name in files_in(root)} == {"", ".kcache/tmp"}
    KernelCache(root, clock=JumpingClock(2 * sweep.GRACE_SECONDS)).insert("second", make_pack())
    assert files_in(root) == ["first.json", "first.o", "second.json", "second.o"]


def test_sweep_spares_a_live_writer(cache, root):
    def sweep_from_another_process(_index, name):
        if name == "rename":
            Child(lambda: KernelCache(root).prune().removed).result()

    cache.insert("first", make_pack())
    parent = os.getpid()
    with at_each_file_call(root, lambda *call: os.getpid() == parent and sweep_from_another_process(*call)):
        KernelCache(root, strict=True).insert(KEY, tagged_pack("whole"))
    assert tag_of(cache.search(KEY)) == "whole"


def resealed(raw):
    """With a file checksum that holds, as another writer could make it."""
    return raw[:-20] + xxh3_64_hexdigest(raw[:-20]).encode() + raw[-4:]


@pytest.mark.parametrize(
    "change",
    [
        lambda raw: resealed(raw.replace(b"{", b"{" + b" " * (8192 - len(raw)), 1)) + b"garbage",
        lambda raw: resealed(raw.replace(b'"covers"', b'"other"')),
        lambda raw: resealed(raw.replace(b'"covers":[', b'"covers":["absent",')),
        lambda raw: resealed(raw.replace(b'"blockDim":8', b'"blockDim":"many"')),
    ],
    ids=["a tail after 8 KiB", "no covers", "a covered key is missing", "bad launch metadata"],
)
def test_file_checksum_that_holds_does_not_pass_bad_metadata(cache, change):
    path = Path(cache.insert("k", KernelPack.create("k", b"x", metadata={"blockDim": 8})).path)
    path.write_bytes(change(path.read_bytes()))
    assert [each.status for each in KernelMeta(cache.path).scan()] == ["damaged"]
    with pytest.raises(DamagedError):
        KernelPack.load(path).json_info  # noqa: B018
    assert cache.prune(damaged=True).removed == ["k"]
