"""What a build's many processes share: the counters, an outage, and a job's fetching."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from kernel_cache.cc.main import START
from kernel_cache.store.local.directory import Directory
from kernel_cache.store.outages import OutageNote
from kernel_cache.store.remotes.url import RemoteUrl

from support.cc import LAUNCHER, run, stats
from support.clocks import JumpingClock
from support.samples import REPOSITORY, script
from support.servers import redis_server

COMMAND = ["gcc", "-Iinclude", "-c", "src/main.c"]


def test_commands_that_pass_through_are_counted():
    for flags in (["-v"], ["-E"], ["-o", os.devnull]):
        run(LAUNCHER, *COMMAND, *flags)
    run(LAUNCHER, *COMMAND, "-v", KCACHE_READONLY="1")
    assert (stats()["passed_through"], stats()["builds"]) == (3, 0)


@pytest.mark.parametrize("has_receipt", [True, False])
def test_time_saved_is_net_of_what_the_hit_took(root, tmp_path, has_receipt):
    run(LAUNCHER, *COMMAND)
    (entry,) = root.glob("*.json")
    compile_ms = json.loads(entry.read_text())["kcache"]["build_ms"]
    assert 0 < compile_ms < stats()["build_seconds"] * 1000  # which has the watching and the recording too
    variables = {} if has_receipt else {"KCACHE_LOCK_TIMEOUT": "5m"}
    run("kcache", "exec", "--report", tmp_path / "report.json", "--", LAUNCHER, *COMMAND, **variables)
    reported = json.loads((tmp_path / "report.json").read_text())["runtimes"]["kcache-cc"]
    assert reported["hits"] == {"directory": 1}
    assert reported["seconds_saved"] == pytest.approx(stats()["saved_seconds"], abs=0.002)
    assert reported["seconds_saved"] < compile_ms / 1000


@pytest.mark.parametrize("before", [[], ["kcache", "exec", "--"]], ids=["alone", "as a job"])
def test_silent_remote_costs_a_build_one_wait_and_one_warning(builds, before):
    with socket.create_server(("127.0.0.1", 0)) as server:  # it never answers
        remote = {"KCACHE_REMOTE": f"redis://127.0.0.1:{server.getsockname()[1]}", "KCACHE_REMOTE_TIMEOUT": "1s"}
        compile_ = f"{LAUNCHER} {' '.join(COMMAND)}"
        build = f"{compile_} -DA & {compile_} -DB & wait; for n in C D E; do {compile_} -D$n; done"
        printed = run(*before, "sh", "-c", build, **remote, KCACHE_JOB="job" if before else "").stderr
        server.setblocking(False)
        connections = 0
        with pytest.raises(BlockingIOError):
            while True:
                server.accept()[0].close()
                connections += 1
    assert printed.count("no answer") == 1 and builds() == 5
    assert 1 <= connections <= (1 if before else 2)


def test_mended_password_gets_a_new_try(tmp_path, need):
    with redis_server(need("redis-server"), tmp_path, "--requirepass", "good") as (port, _):
        for password, uploads in (("bad", 0), ("good", 1)):
            run(LAUNCHER, *COMMAND, f"-D{password}", KCACHE_REMOTE=f"redis://:{password}@127.0.0.1:{port}")
            assert stats()["uploads"] == uploads


def test_pause_grows_while_the_outage_lasts_and_is_then_forgotten(root):
    clock = JumpingClock()
    note = OutageNote(Directory(str(root), clock=clock), RemoteUrl("redis://127.0.0.1:1"))
    assert note.read() is None and note.add_failure(stops_reads=False)
    assert not note.add_failure(stops_reads=True) and note.read()[1:] == (60, True)
    clock.sleep(70)
    assert note.read().left < 0 and not note.add_failure(stops_reads=True) and note.read().seconds == 120
    clock.sleep(200)
    assert note.read() is None and note.add_failure(stops_reads=True)


def test_exec_fetches_for_a_new_machines_commands_which_import_no_client(tmp_path, redis_url):
    start = script(tmp_path / "cc", f"exec {sys.executable} -X importtime -ISc '{START}' {REPOSITORY} kcache-cc \"$@\"")
    build = f"for n in 1 2 3; do {start} {' '.join(COMMAND)} -DV=$n; done"
    job = {"KCACHE_REMOTE": redis_url, "KCACHE_JOB": "example"}
    for node, summary in (("first", "0 hits, 3 builds"), ("second", "3 hits, 0 builds")):
        Path("main.o").unlink(missing_ok=True)
        printed = run("kcache", "exec", "--", "sh", "-ec", build, KCACHE_DIR=str(tmp_path / node), **job).stderr
        assert summary in printed and os.path.exists("main.o")
        assert ("redis.client" in printed) == (node == "first")


def test_compile_goes_on_if_kcaches_libraries_are_out_of_reach(tmp_path):
    """They may be installed only on PYTHONPATH, which kcache-cc does not heed."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    printed = run(tmp_path / "bare/bin/python", "-ISc", START, REPOSITORY, "kcache-cc", *COMMAND).stderr
    assert "nothing is cached, because No module named 'xxhash'" in printed and os.path.exists("main.o")
