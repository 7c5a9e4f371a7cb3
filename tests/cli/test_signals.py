"""SIGTERM to a command alone leaves as little behind as Ctrl-C, which its children get too."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from kernel_cache import KernelKey
from kernel_cache.compiler.scratch import open_scratch
from kernel_cache.stop_signals import stopping_on_signals

from support.processes import PATIENCE, eventually
from support.samples import KCACHE, make_pack, script, write_all

# A shell has its background jobs ignore SIGINT, and the tests may be such a job.
HEED_CTRL_C = "signal.signal(signal.SIGINT, signal.default_int_handler)"


def members_of(session):
    def is_member(process):
        try:
            state, _, _, its_session, *_ = (process / "stat").read_text().rpartition(") ")[2].split()
        except OSError:
            return False
        return int(its_session) == session and state != "Z"

    return [int(process.name) for process in Path("/proc").glob("[0-9]*") if is_member(process)]


def terminate(command, is_ready, folder):
    """Return its status, once nothing of it is left."""
    (folder / "tmp").mkdir()
    variables = os.environ | {"TMPDIR": str(folder / "tmp"), "KCACHE_DIR": str(folder / "cache")}
    process = subprocess.Popen(command, cwd=folder, env=variables, start_new_session=True, stderr=subprocess.PIPE)

    def has_started():
        ready = is_ready(process)
        assert ready or process.poll() is None, process.stderr.read()
        return ready

    try:
        eventually(has_started, pause=0)
        process.terminate(), process.terminate()
        assert b"Traceback" not in process.communicate(timeout=PATIENCE)[1]
        eventually(lambda: not members_of(process.pid))
    finally:
        for pid in members_of(process.pid):
            os.kill(pid, signal.SIGKILL)
    assert [*folder.glob("tmp/*"), *folder.glob("cache/.kcache/*/*.lock"), *folder.glob("cache/.kcache/tmp/*")] == []
    return process.returncode


@pytest.mark.parametrize("is_launcher", [False, True])
def test_compilers_end_with_their_children(tmp_path, either_way, is_launcher):
    # gcc waits for ever for a header that is a FIFO, and does not pass a signal on to cc1.
    os.mkfifo(tmp_path / "never.h")
    manifest = "".join(f'[[kernel]]\nname = "k{number}"\nsource = "k.c"\n' for number in range(4))
    write_all(tmp_path, {"k.c": '#include "never.h"', "kernels.toml": manifest})

    def has_cc1(process):
        """Whether cc1 has the source. Before that, it only answers kcache's questions and ends by itself."""
        with suppress(OSError):  # a process may end while it is looked at, and the caller asks again
            commands = [Path(f"/proc/{pid}/cmdline").read_bytes() for pid in members_of(process.pid)]
            return any(b"/cc1\0" in command and b"k.c\0" in command for command in commands)

    command = [KCACHE + "-cc", "gcc", "-c", "k.c"] if is_launcher else [KCACHE, "build", "-j2"]
    assert terminate(command, has_cc1, tmp_path) == (-signal.SIGTERM if is_launcher else 143)


def test_compiler_that_ignores_the_signal(tmp_path):
    script(tmp_path / "stubborn", f'trap "" TERM; touch {tmp_path}/started; sleep 1000')
    write_all(tmp_path, {"k.c": "", "kernels.toml": '[[kernel]]\nsource = "k.c"\ncompiler = "./stubborn"'})
    assert terminate([KCACHE, "build"], lambda _: (tmp_path / "started").exists(), tmp_path) == 143


@pytest.mark.parametrize("command", ["verify", "export", "push"])
def test_workers_and_drafts(cache, tmp_path, command):
    for number in range(3000):
        cache.insert(KernelKey("k", {"n": number}), make_pack())
    cache.close()
    words, is_ready = {
        "verify": (["-j2"], lambda process: Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text()),
        "export": (["out/k.zip"], lambda _: any(tmp_path.glob("out/.*"))),
        "push": (["--remote", f"file://{tmp_path}/out"], lambda _: any(tmp_path.glob("out/*.kpack"))),
    }[command]
    assert terminate([KCACHE, command, *words], is_ready, tmp_path) in (143, 0)
    assert {path.suffix for path in tmp_path.glob("out/*")} <= {".kpack", ".zip"}


def test_signal_that_is_repeated_until_the_exit_leaves_the_status_alone(tmp_path):
    os.mkfifo(tmp_path / "never.h")
    write_all(tmp_path, {"k.c": '#include "never.h"', "kernels.toml": '[[kernel]]\nsource = "k.c"'})
    process = subprocess.Popen([KCACHE, "--dir", "cache", "build"], cwd=tmp_path)
    eventually(lambda: any(tmp_path.glob("cache/.kcache/*/*.lock")))
    eventually(lambda: process.terminate() or process.poll() is not None, pause=0.001)
    assert process.returncode == 143


@pytest.mark.parametrize(("name", "interrupt"), [("SIGTERM", "Terminated"), ("SIGINT", "KeyboardInterrupt")])
@pytest.mark.parametrize(
    "awkward_place",
    [
        "Signalling(); time.sleep(PATIENCE); print('went on')",
        "Signalling()",
        "type('Owner', (), {'field': Signalling()})",
    ],
    ids=["finalizer, which drops it", "finalizer at the very end", "class statement, which wraps it"],
)
def test_signal_counts_wherever_python_happens_to_be(awkward_place, name, interrupt):
    program = f"""import signal, time
from kernel_cache.stop_signals import stopping_on_signals
{HEED_CTRL_C}
PATIENCE = {PATIENCE}
class Signalling:
    def __del__(self, *_):
        if Signalling.__dict__.get("has_sent") is None:
            Signalling.has_sent = True
            signal.raise_signal(signal.{name})
    __set_name__ = __del__
try:
    with stopping_on_signals():
        {awkward_place}
except KeyboardInterrupt as interrupt:
    print(type(interrupt).__name__)
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, interrupt + "\n", "")


@pytest.mark.parametrize(("name", "status"), [("SIGTERM", 143), ("SIGINT", 130)])
@pytest.mark.parametrize("function", ["ZipFile.__init__", "ZipFile._open_to_write"])
def test_signal_that_leaves_an_archive_half_made_is_quiet(cache, tmp_path, function, name, status):
    cache.insert(KernelKey("k", {}), make_pack())
    program = f"""import signal, sys, zipfile
from kernel_cache.cli import main
{HEED_CTRL_C}
def signal_at_return(frame, event, _):
    if event == "return" and frame.f_code is zipfile.{function}.__code__:
        signal.raise_signal(signal.{name})
sys.setprofile(signal_at_return)
main(["--dir", "cache", "export", "out/k.zip"])
"""
    result = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stderr, os.listdir(tmp_path / "out")) == (status, "", [])


def test_without_a_signal_errors_are_shown_and_handlers_put_back(monkeypatch):
    class Broken:
        def __del__(self):
            raise ValueError("a real fault")

    def handlers():
        return signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM), sys.unraisablehook

    shown = []
    monkeypatch.setattr(sys, "unraisablehook", lambda dropped: shown.append(str(dropped.exc_value)))
    before = handlers()
    with stopping_on_signals():
        Broken()
    assert (shown, handlers()) == (["a real fault"], before)


@pytest.mark.parametrize("call", ["mkdir", "unlink"])
def test_interrupt_while_scratch_is_made_or_removed_leaves_none(tmp_path, monkeypatch, call):
    real = getattr(os, call)

    def interrupted(*arguments, **options):
        monkeypatch.setattr(os, call, real)
        real(*arguments, **options)
        raise KeyboardInterrupt

    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(os, call, interrupted)
    with pytest.raises(KeyboardInterrupt), open_scratch("k", None) as scratch:
        scratch.write("k.o", b"")
    assert os.listdir(tmp_path) == []
