"""A binary that many kernels have is stored, sent and counted once: in the directory, in a bundle and on a remote."""

import json
import os
import random
import shutil
import subprocess
import time
import zipfile
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest
import redis
import zstandard

from kernel_cache import DamagedError, KernelCache, KernelKey, KernelMeta, KernelPack
from kernel_cache.store.formats.kpack import encode_object
from kernel_cache.store.formats.pieces import LargeFile, decode_piece, encode_piece
from kernel_cache.store.formats.portable import portable_files
from kernel_cache.store.remotes.entries import Download

from support.samples import make_pack, never_build
from support.sites import PASSWORD, on_a_server, writable

SIZE = 1_500_000  # two pieces
BINARY, OTHER_BINARY = (random.Random(seed).randbytes(SIZE) for seed in (1, 2))
KEYS = [KernelKey("k", {"n": number}) for number in range(12)]


def kernel(number, binary=BINARY):
    return make_pack(binary, metadata={"blockDim": number + 1})


def fill(cache):
    for number, key in enumerate(KEYS):
        cache.insert(key, kernel(number))


def has_all(cache):
    return [cache.get_or_build(key, never_build) for key in KEYS] == list(map(kernel, range(len(KEYS))))


def is_one_copy(size):
    return SIZE <= size < 1.1 * SIZE


def on_disk(folder):
    return sum({path.stat().st_ino: path.stat().st_size for path in Path(folder).rglob("*") if path.is_file()}.values())


def test_directory_counts_it_once_until_its_last_kernel_goes(root):
    cache = KernelCache(root, max_size=int(2.6 * SIZE))
    fill(cache)
    assert has_all(cache) and is_one_copy(cache.stats()["bytes"]) and is_one_copy(on_disk(root))
    assert cache.stats()["evictions"] == 0 and cache.prune().removed == []
    assert cache.prune(max_entries=1).bytes < SIZE / 10
    assert is_one_copy(cache.prune(max_entries=0).bytes)


def test_eviction_goes_on_until_the_binary_is_really_freed(root):
    cache = KernelCache(root, max_size=int(1.8 * SIZE))
    fill(cache)
    cache.insert("other", make_pack(OTHER_BINARY))
    assert list(KernelMeta(root)) == ["other"] and is_one_copy(on_disk(root))


def test_links_from_outside_do_not_make_the_cache_seem_smaller(cache, root, tmp_path):
    fill(cache)
    subprocess.run(["cp", "-al", root, tmp_path / "backup"], check=True)
    assert is_one_copy(cache.stats()["bytes"])


def test_binary_is_found_again_after_its_newest_kernel_has_gone(cache):
    fill(cache)
    cache.remove(KEYS[-1])
    cache.insert("later", kernel(0))
    assert is_one_copy(cache.stats()["bytes"])


def test_damaged_copy_is_not_linked_to(cache):
    Path(cache.insert(KEYS[0], kernel(0)).path).with_suffix(".o").write_bytes(OTHER_BINARY)
    cache.insert(KEYS[1], kernel(1))
    assert cache.search(KEYS[1]) == kernel(1)


def test_plain_names_in_a_users_folder_keep_a_copy_each(tmp_path):
    """A compiler may overwrite one of them in place."""
    cache = KernelCache(tmp_path)
    for name in "ab":
        cache.insert(name, kernel(0))
    (tmp_path / "a.o").write_bytes(b"compiled again")
    assert cache.search("b") == kernel(0)


@pytest.mark.parametrize("compress", [False, True])
def test_bundle(cache, kcache, tmp_path, compress, need):
    fill(cache)
    cache.insert("chip/deep/plain", kernel(0))
    key = kcache("keygen").stdout.strip()
    exported = kcache("export", "k.zip", "--sign", "kcache.key", "--json", *["--compress"] * compress)
    assert is_one_copy(os.path.getsize("k.zip")) and is_one_copy(json.loads(exported.stdout)["bytes"])
    subprocess.run([need("unzip"), "-q", "k.zip", "-d", "unzipped"], check=True)
    shutil.copy("k.zip", "no index.zip")
    with zipfile.ZipFile("no index.zip", "a") as archive:
        archive.comment = b""
    for layer in ("k.zip", "no index.zip", "unzipped"):
        node = KernelCache(tmp_path / f"{layer}.node", layers=[layer], trusted_keys=key, strict=True)
        assert has_all(node) and node.search("chip/deep/plain") == kernel(0)
        assert "13 ok" in kcache("verify", layer).stdout and is_one_copy(node.stats()["layers"][0]["bytes"])
        assert is_one_copy(node.import_bundle(layer).bytes) and is_one_copy(on_disk(node.path))
    assert KernelMeta("k.zip/chip")["deep/plain"] == kernel(0)
    assert KernelCache("unzipped").remove(min(key.name for key in KEYS))
    assert "12 ok" in kcache("verify", "unzipped").stdout


def test_bundle_that_was_unpacked_without_links_says_so(cache, kcache):
    fill(cache)
    cache.export("k.zip")
    shutil.unpack_archive("k.zip", "unpacked")
    assert "use 'unzip' or 'kcache import'" in kcache("verify", "unpacked", status=1).output


@writable
@pytest.mark.parametrize("way", ["job", "push"])
def test_remote_holds_it_once_until_its_last_kernel_goes(site, kcache, cache, way):
    def ask(*words):
        return json.loads(kcache(*words, "--remote", site.url, "--json").stdout)

    fill(site.host(strict=True) if way == "job" else cache)
    assert way == "job" or is_one_copy(ask("push")["bytes"])
    assert is_one_copy(sum(each.size for each in site.remote.list_objects().values()))
    assert has_all(site.host(strict=True)) and ask("verify")["ok"] == len(KEYS)
    assert is_one_copy(ask("stats")["bytes"]) and {row["size"] for row in ask("ls")} == {SIZE}
    assert is_one_copy(ask("--dir", "new", "pull", "--dry-run")["bytes"])
    assert ask("prune", "--max-size", "2M")["removed"] == []
    ask("rm", *(key.name for key in KEYS[2:]))
    assert ask("prune", "--max-entries", "1")["bytes"] < SIZE / 10 and ask("verify")["ok"] == 1
    ask("rm", "k")
    assert site.remote.list_objects() == {}


@on_a_server
def test_it_crosses_the_link_once(site, cache, root):
    fill(cache)

    def moved(action, open_cache=site.host, **settings):
        with site.behind() as network, open_cache(remote=network.url, strict=True, **settings) as node:
            action(node)
            return round((network.downloaded + network.uploaded) / SIZE)

    def uses_all(node):
        assert has_all(node)

    assert [moved(fill, job="serve"), moved(fill), moved(fill, recache=True)] == [1, 0, 1]
    pushes = [partial(KernelCache.push, replace=replace) for replace in (False, True)]
    assert [moved(push, partial(KernelCache, root)) for push in pushes] == [0, 1]
    assert [moved(uses_all), moved(uses_all, job="serve"), moved(KernelCache.pull)] == [1, 1, 1]


@writable
def test_lost_piece_is_a_quiet_miss_and_a_damaged_one_a_warning_and_both_are_mended(site, kcache, cache, warnings):
    site.seed(KEYS[0], kernel(0))
    first, second = sorted(site.pieces())
    site.remote.delete([first])
    assert "is missing" in kcache("verify", "--remote", site.url, status=1).output
    assert site.host(strict=True).search(KEYS[0]) is None
    cache.insert(KEYS[0], kernel(0))
    assert kcache("push", "--remote", site.url).stdout.startswith("1 pushed")
    for count, harm in enumerate(
        [lambda: site.remote.delete([first]), lambda: site.put(second, site.remote.get(first))]
    ):
        assert site.host(strict=True).search(KEYS[0]) == kernel(0)
        harm()
        assert site.host().get_or_build(KEYS[0], lambda: kernel(0)) == kernel(0) and len(warnings()) == count
    assert site.host(strict=True).search(KEYS[0]) == kernel(0)


@writable
def test_prune_takes_old_pieces_of_no_entry_unless_a_later_format_may_use_them(site, kcache):
    site.seed(KEYS[0], kernel(0))
    for name in site.pieces():
        site.put(name, site.remote.get(name)[:15] + bytes(8) + site.remote.get(name)[23:])  # uploaded in 1970
    in_use = set(site.pieces())
    old, new = LargeFile("a" * 64, SIZE).pieces()
    site.put(old.name, encode_piece(old, BINARY, time.time() - 2 * 86400))
    site.put(new.name, encode_piece(new, BINARY, time.time()))
    site.put(foreign := "b" * 64 + "-0.piece", b"somebody else's, and long enough for a header")
    site.put("later.kpack", b"kcache pack 3\n")
    kcache("prune", "--remote", site.url, "--max-entries", "9")
    assert old.name in site.pieces()
    site.remote.delete(["later.kpack"])
    kcache("prune", "--remote", site.url, "--max-entries", "9")
    assert set(site.pieces()) == in_use | {new.name, foreign}


@pytest.mark.parametrize("site", ["cluster"], indirect=True)
def test_user_who_may_not_ask_about_the_cluster_still_sees_who_else_has_the_binary(site, cluster_ports, kcache):
    rules = ["on", ">limited", "~*", "+@read", "+@write", "+@connection", "+info", "+cluster|slots"]
    for port in cluster_ports:
        redis.Redis("127.0.0.1", port, password=PASSWORD).execute_command("ACL", "SETUSER", "limited", *rules)
    fill(site.host())
    limited = site.url.replace(f":{PASSWORD}@", "limited:limited@")
    kcache("rm", *(key.name for key in KEYS[1:]), "--remote", limited)
    assert "1 ok" in kcache("verify", "--remote", limited).stdout


@pytest.mark.parametrize("site", ["redis"], indirect=True)
def test_pieces_last_as_long_as_the_kernels_that_use_them(site):
    url, server = site.url + "&expire=1h", site.remote._client._server
    site.host(remote=url).insert(KEYS[0], kernel(0))
    for use in (lambda node: node.search(KEYS[0]), lambda node: node.insert(KEYS[1], kernel(1))):
        keys = [site.remote._prefix + name for name in site.pieces()]
        assert [server.expire(key, 100) for key in keys] == [True, True]
        use(site.host(remote=url))
        assert min(map(server.ttl, keys)) > 3000


def test_text_is_compressed_on_a_remote_and_plain_in_the_directory(tmp_path):
    text = b"".join(b"add.f32 %%r%d, %%r1, %%r2;\n" % number for number in range(60_000))
    pack = KernelPack.create("k", text, ".ptx", files={"ir": text[:200_000], "empty": b""})
    KernelCache(tmp_path / "a", remote=f"file://{tmp_path}/remote").insert(KEYS[0], pack)
    found = KernelCache(tmp_path / "b", remote=f"file://{tmp_path}/remote").search(KEYS[0])
    assert found == pack and Path(found.path).with_suffix(".ptx").read_bytes() == text
    assert on_disk(tmp_path / "remote") < len(text) / 5


@pytest.mark.parametrize("states_size", [True, False])
def test_piece_is_not_inflated_past_its_size(states_size):
    piece = LargeFile("a" * 64, 10).pieces()[0]
    bomb = zstandard.ZstdCompressor(write_content_size=states_size).compress(bytes(50 << 20))
    with pytest.raises(DamagedError, match="would inflate past the 10 bytes"):
        decode_piece("k", piece, encode_piece(piece, bytes(10), 0)[:23] + bomb)


def test_no_change_to_an_object_passes_unnoticed_or_crashes(cache):
    pack = cache.insert(KEYS[0], make_pack(BINARY, files={"ir": b"text" * 50}))
    (data, large_files), dice = encode_object(portable_files(pack.name, pack, None)), random.Random(0)
    changes = [data[:length] for length in range(14, len(data))]
    changes += [data[:at] + bytes([data[at] ^ 1 << dice.randrange(8)]) + data[at + 1 :] for at in range(14, len(data))]
    for changed in changes:
        with suppress(DamagedError):
            download = Download("remote", pack.name, changed)
            assert download.large_files == list(large_files)
            download.give(*download.large_files, BINARY)
            assert download.take_pack() == pack
