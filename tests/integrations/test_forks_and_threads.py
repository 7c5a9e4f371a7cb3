"""kcache as a guest of a program that forks at any moment, or whose threads outlive the main one."""

import subprocess
import sys

import pytest

from support.processes import PATIENCE
from support.samples import FIXTURES, answer_source, write_all

MANIFEST = '[[kernel]]\nsource = "answer.c"\nargs = ["out answer: int32[1]"]'
# Each step imports more of kcache, and takes more of its locks.
WORK = """
import os, sys, threading
import kernel_cache

def miss(name):
    key = kernel_cache.KernelKey(name, {})
    cache = shared("cache", kernel_cache.KernelCache)
    assert cache.get_or_build(key, lambda: kernel_cache.KernelPack.create(name, b"x")).binary == b"x"

def build_and_launch(name):
    manager = shared("manager", lambda: kernel_cache.KernelManager("cpu", shared("cache", kernel_cache.KernelCache)))
    assert manager.load(kernel_cache.read_manifest(".")[0])()[0] == 42

def shared(name, make, made={}):
    return made.get(name) or made.setdefault(name, make())
"""
# The thread stops at some of its calls, and the main thread forks a child that does the same work.
FORKING = """
import faulthandler, itertools, queue, signal
work, every = globals()[sys.argv[1]], int(sys.argv[2])
parent, calls, stopped, go_on = os.getpid(), itertools.count(1), queue.Queue(), queue.Queue()

def stop_now_and_then(frame, event, _argument):
    if event == "call" and "kernel_cache" in frame.f_code.co_filename and next(calls) % every == 0:
        stopped.put(True)
        go_on.get()

def in_thread():
    sys.setprofile(stop_now_and_then)
    try:
        work("first")
    finally:
        sys.setprofile(None)
        stopped.put(False)

threading.Thread(target=in_thread).start()
children = []
while stopped.get():
    if (child := os.fork()) == 0:
        faulthandler.register(signal.SIGALRM, chain=True), signal.alarm(PATIENCE)
        work(f"child{len(children)}")
        os._exit(0)
    children.append(child)
    go_on.put(None)
print(len(children), sum(os.waitpid(child, 0)[1] != 0 for child in children))
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    write_all(tmp_path, {"kernels.toml": MANIFEST, "answer.c": answer_source(42)})
    monkeypatch.setenv("KCACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("KCACHE_REMOTE", f"file://{tmp_path}/remote")

    def run(program, *arguments):
        command = [
            sys.executable,
            "-W",
            "ignore",
            "-c",
            f"PATIENCE = {PATIENCE}\n{WORK}{program}",
            *map(str, arguments),
        ]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert (result.returncode, result.stderr) == (0, "")
        return result.stdout

    return run


@pytest.mark.parametrize(("work", "every"), [("miss", 23), ("build_and_launch", 53)])
def test_child_works_whenever_it_is_forked(run, monkeypatch, work, every):
    monkeypatch.setenv("KCACHE_JOB", "train")
    forked, failed = map(int, run(FORKING, work, every).split())
    assert forked > 10 and failed == 0


def test_child_finishes_a_package_whose_import_a_fork_has_interrupted(run, tmp_path):
    package = "from .part import ONE\nimport __main__\n__main__.pause()\nTWO = part.ONE + 1"
    write_all(tmp_path, {"slow/__init__.py": package, "slow/part.py": "ONE = 1"})
    program = """
kernel_cache.KernelCache
parent, importing, forked = os.getpid(), threading.Event(), threading.Event()
pause = lambda: os.getpid() == parent and (importing.set(), forked.wait())
threading.Thread(target=__import__, args=["slow"]).start()
importing.wait()
if os.fork() == 0:
    print(hasattr(sys.modules["slow"], "TWO"), __import__("slow").TWO, flush=True)
    os._exit(0)
os.wait(), forked.set()
"""
    assert run(program) == "False 2\n"


@pytest.mark.parametrize("before", ["", "import concurrent.futures.thread"])
def test_thread_that_outlives_the_main_one_can_do_everything(run, before):
    program = f"""{before}
def serve():
    threading.main_thread().join()
    miss("late"), build_and_launch("late")
    kernel_cache.KernelManager("cpu").load(kernel_cache.read_manifest({str(FIXTURES / "cpu")!r})[0])
    assert all(verdict.ok for verdict in kernel_cache.KernelMeta("cache").scan())
    print(kernel_cache.KernelCache("other").pull().copied > 2)
threading.Thread(target=serve).start()
"""
    assert run(program) == "True\n"
