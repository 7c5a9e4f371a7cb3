"""Several remotes at once, and what an operator does to one."""

import json
import os
import re
import time

import pytest

from kernel_cache import KernelCache, KernelKey, KernelPack, MissError

from support.clocks import JumpingClock
from support.processes import tag_of, tagged_pack
from support.samples import FIXTURES, ascendc, files_in, make_pack, never_build, write_all, write_pair
from support.servers import free_port
from support.sites import on_a_server, writable

KEY, OTHER = KernelKey("matmul", {"n": 1}), KernelKey("matmul", {"n": 2})


@pytest.fixture
def ask(kcache, site):
    """Run a command on the remote, and return its JSON."""
    return lambda *words, status=0: json.loads(kcache(*words, "--remote", site.url, "--json", status=status).stdout)


def names(rows):
    return [row["name"] for row in rows]


def test_remotes_are_asked_in_order_and_a_readonly_one_is_never_changed(tmp_path, kcache, warnings):
    company, team = (f"file://{tmp_path}/{name}" for name in ("company", "team"))
    for url in (company, team):
        KernelCache(tmp_path / url[-4:] / ".own", remote=url).insert(KEY, tagged_pack(url))
    before = files_in(tmp_path / "company")
    chain = f"redis://127.0.0.1:{free_port()}  {company}?readonly=1\n{team}"
    with KernelCache("node", remote=chain) as node:
        assert tag_of(node.get_or_build(KEY, never_build)) == company
        node.get_or_build(OTHER, make_pack)
    assert len(warnings()) == 1 and KernelCache("second", remote=[company, team]).search(OTHER) == make_pack()
    both = ["--remote", f"{company}?readonly=1 {team}"]
    assert kcache("pull", *both).stdout.startswith("2 pulled") and tag_of(KernelCache().search(KEY)) == company
    removal = kcache("rm", "matmul", *both)
    assert removal.stdout.count("removed") == 2 and "company may still have a copy" in removal.stderr
    assert kcache("push", *both).stdout.startswith("2 pushed")
    assert "as its URL says readonly" in kcache("rm", "*", "--remote", f"{company}?readonly=1", status=2).stderr
    assert files_in(tmp_path / "company") == before


@writable
def test_a_kernel_is_listed_shown_verified_and_revoked(site, ask, kcache, monkeypatch):
    monkeypatch.setenv("KCACHE_REMOTE", site.url)
    kcache("build", FIXTURES / "cpu")
    here, there = json.loads(kcache("ls", "--json").stdout), ask("ls")
    same = ("name", "runtime", "version", "target", "built_at", "built_on", "size", "sha256")
    assert [[row[fact] for fact in same] for row in here] == [[row[fact] for fact in same] for row in there]
    assert names(ask("ls", "--op", "softmax", "--dtype", "float32")) == names(ask("ls", "soft*")) == names(here[1:])
    assert ask("show", "add")["sha256"] == here[0]["sha256"]
    assert (ask("verify")["ok"], ask("stats")["entries"]) == (2, 2)
    assert ask("rm", "add", "--dry-run")["removed"] == names(here[:1]) and len(ask("ls")) == 2
    assert "--remote -" in kcache("rm", "add").stderr
    kcache("rm", "add", "--remote", "-")
    assert sorted(name.partition("_")[0] for name in site.remote.list_objects()) == ["softmax", "softmax"]
    assert "1 built, 1 cached" in kcache("build", FIXTURES / "cpu", "--dir", "next").stdout


@writable
def test_damage_is_found_and_pruned_and_nothing_foreign_is_touched(site, ask):
    for key in (KEY, OTHER):
        site.seed(key, tagged_pack(1))
    site.rewrite(KEY.name, b"1" * 20, b"2" * 20)
    for name, data in {
        "cut.kpack": site.remote.get(OTHER.name + ".kpack")[:300],
        "empty.kpack": b"",
        "notes": b"x",
    }.items():
        site.put(name, data)
    site.put("later.kpack", b"kcache pack 3\n")
    assert {row["name"] for row in ask("ls", status=1) if row["problem"]} >= {"cut", "later"}
    report = ask("verify", status=1)
    assert (report["ok"], report["damaged"], report["newer"]) == (1, 3, 1)
    assert KEY.name in ask("prune", "--damaged")["removed"]
    assert set(site.remote.list_objects()) - {"empty.kpack"} == {OTHER.name + ".kpack", "later.kpack", "notes"}


@writable
def test_prune_takes_the_oldest(site, ask, kcache):
    site.seed(KEY, make_pack(), clock=JumpingClock(-3600))
    time.sleep(1.1 if site.url.startswith(("s3", "az")) else 0.02)  # these keep whole seconds
    site.seed(OTHER, make_pack())
    assert "give a rule" in kcache("prune", "--remote", site.url, status=2).stderr
    assert ask("prune", "--max-age", "2h")["removed"] == []
    assert ask("prune", "--max-age", "0", "--dry-run")["removed"] == [KEY.name, OTHER.name]
    assert ask("prune", "--max-entries", "1")["removed"] == [KEY.name] and names(ask("ls")) == [OTHER.name]


@writable
def test_dry_runs_name_what_would_move_and_move_nothing(site, ask, cache):
    site.seed(KEY, make_pack())
    cache.insert(OTHER, make_pack())
    assert (ask("push", "--dry-run")["names"], ask("pull", "-n")["names"]) == ([OTHER.name], [KEY.name])
    assert names(ask("ls")) == [KEY.name] and cache.search(KEY) is None


@on_a_server
def test_listing_and_pushing_again_download_no_binary(site, kcache, cache, tmp_path):
    for number in range(8):
        pack = KernelPack.create("k", os.urandom(1 << 19), files={"ir": os.urandom(1 << 19)})
        cache.insert(KernelKey("k", {"n": number}), pack)
    kcache("add", write_pair(tmp_path / "meta", "mul", metadata=ascendc("mul")))
    kcache("push", "--remote", site.url)
    with site.behind() as network:

        def run(*words):
            return kcache(*words, "--remote", network.url).stdout

        assert run("ls").count("MiB") == 8 and "mul" in run("ls", "--dtype", "float16")
        assert json.loads(run("stats", "--json"))["entries"] == 9
        assert "9 already there" in run("push") and "8 entries" in run("prune", "k", "--dry-run")
        assert network.downloaded < 1 << 18


@writable
def test_a_remote_under_a_longer_prefix_is_another_remote(site, ask, cache, kcache):
    inner = re.sub(r"(prefix=\w+)", r"\1:sub", site.url) if "prefix" in site.url else site.url.replace("?", "/sub?")
    cache.insert("chip/a:b", make_pack())
    for url in (site.url, inner):
        kcache("push", "--remote", url)
    assert names(ask("ls")) == ["chip/a:b"] and ask("pull", "--replace")["pulled"] == 1
    assert ask("prune", "--damaged", "--max-entries", "0")["removed"] == ["chip/a:b"]
    assert "1 ok" in kcache("verify", "--remote", inner).stdout


@writable
def test_explain_and_a_refusal_look_at_the_remote(site, kcache, monkeypatch, tmp_path):
    site.seed(KEY, tagged_pack(1))
    node = site.host(no_compile=True)
    assert node.explain(KEY).hit and node.explain(OTHER).reasons == ["n: 1 -> 2"] and not os.path.exists(node.path)
    with pytest.raises(MissError, match=f"forbids compiling it; against {KEY.name}, n: 1 -> 2"):
        node.get_or_build(OTHER, never_build)
    monkeypatch.setenv("KCACHE_REMOTE", site.url)
    (tmp_path / "k.c").write_text('#include "k.h"\nvoid k(void) {}')
    (tmp_path / "k.h").write_text("")
    (tmp_path / "kernels.toml").write_text('[[kernel]]\nsource = "k.c"')
    kcache("build")
    monkeypatch.setenv("KCACHE_NO_COMPILE", "1")
    (tmp_path / "k.h").write_text("// new")
    assert "k.h changed" in kcache("explain", "--dir", "new").stdout
    assert "k.h changed" in kcache("build", "--dir", "new", status=1).stderr
    (tmp_path / "kernels.toml").write_text('[[kernel]]\nsource = "k.c"\nflags = ["-O1"]')
    assert "-O1" in kcache("build", "--dir", "new", status=1).stderr


def test_prune_deletes_leftovers_and_old_lists_but_nobody_elses_files(tmp_path, kcache):
    url, mine = f"file://{tmp_path}/shared", ["car.lease", "docs/paper.draft", "train.job"]
    write_all(tmp_path / "shared", dict.fromkeys([*mine, KEY.name + ".lease", "0123456789abcdef.draft"], "mine"))
    with KernelCache(remote=url, job="serve") as cache:
        cache.insert(KEY, make_pack())
    assert "jobs     serve\n" in kcache("stats", "--remote", url).stdout
    for name in files_in(tmp_path / "shared"):
        os.utime(tmp_path / "shared" / name, (1000, 1000))
    kcache("prune", "--remote", url, "--max-age", "30d")
    assert files_in(tmp_path / "shared") == mine


def test_slips_delete_and_write_nothing(cache, kcache, tmp_path):
    cache.insert(KEY, make_pack())
    kcache("prune", "matmul", "--max-entries", "", status=2)
    kcache("prune", "--max-age", "1.2.3", status=2)
    kcache("push", "--remote", f"file://{tmp_path}/shared?readonly", status=2)
    assert "No such file" in kcache("pull", "--remote", f"file://{tmp_path}/unmounted/shared", status=1).stderr
    assert cache.search(KEY) and not (tmp_path / "shared").exists()
