"""Whoever starts `kcache exec` sees the program: its signals, its status, its death and its descriptors."""

import json
import os
import pty
import resource
import select
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from support.nodes import BIN
from support.processes import PATIENCE

EXEC = [BIN / "kcache", "exec"]
# It prints the number of each signal that it gets, until its stdin ends.
LISTENER = """
import os, signal, sys, threading
signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
threading.Thread(target=lambda: (sys.stdin.read(), os._exit(0))).start()
print(os.getpid(), flush=True)
while True:
    print(signal.sigwait(signal.valid_signals()), flush=True)
"""
CATCHABLE = [
    *(each for each in signal.Signals if each not in (signal.SIGKILL, signal.SIGSTOP, signal.SIGRTMIN)),
    signal.SIGRTMIN + 3,
]
# Signals are passed on in order, so when this one has come, no second copy of an earlier one is still on its way.
LAST = signal.SIGRTMAX - 1


def heed_ctrl_c():
    """A shell has its background jobs ignore SIGINT, and the tests may be such a job."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


@contextmanager
def started(*command, options=(), **more):
    """Yield kcache's process, and the id of the program, which prints that first."""
    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    placing = {"process_group": 0, "preexec_fn": heed_ctrl_c}
    with subprocess.Popen([*EXEC, *options, "--", *command], **streams | placing | more) as job:
        try:
            yield job, int(job.stdout.readline())
        finally:
            job.kill()


def children_of(process):
    return list(map(int, Path(f"/proc/{process}/task/{process}/children").read_text().split()))


def state_of(process):
    with suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[0]
    return "Z"


def wait_for_state(process, states):
    deadline = time.monotonic() + PATIENCE
    while state_of(process) not in states:
        assert time.monotonic() < deadline, state_of(process)
        time.sleep(0.01)


def to_each_process(job, number):
    """As systemd does, and Slurm if it is asked to."""
    for process in [job, *children_of(job)]:
        os.kill(process, number)


def heard(job, send, number):
    """Send one signal, and return all that the program gets of it."""
    send(job.pid, number)
    got = [int(job.stdout.readline())]
    os.kill(job.pid, LAST)
    return got + list(iter(lambda: int(job.stdout.readline()), LAST))


@pytest.mark.parametrize("send", [os.kill, os.killpg, to_each_process], ids=["kcache", "group", "each process"])
def test_every_signal_reaches_the_program_once(send):
    with started(sys.executable, "-c", LISTENER) as (job, _):
        assert {number: heard(job, send, number) for number in CATCHABLE} == {number: [number] for number in CATCHABLE}
        assert job.communicate()[1] == "kcache: 0 hits, 0 builds, 0 s saved\n"
        assert job.returncode == 0


def test_signal_to_kcache_is_passed_on_after_the_same_one_to_the_group():
    with started(sys.executable, "-c", LISTENER) as (job, _):
        for send in (os.killpg, os.kill, os.killpg, os.kill):
            assert heard(job, send, signal.SIGTERM) == [signal.SIGTERM]


def test_signals_that_come_close_together_all_arrive():
    with started(sys.executable, "-c", LISTENER) as (job, _):
        for send in (os.kill, os.killpg, os.kill, os.kill, os.killpg):
            send(job.pid, signal.SIGRTMIN)  # Linux does not merge these, however late the program runs
        os.kill(job.pid, LAST)
        assert list(iter(lambda: int(job.stdout.readline()), LAST)) == [signal.SIGRTMIN] * 5


def test_program_that_has_left_the_group_still_gets_its_signals_and_so_do_its_workers():
    with started(sys.executable, "-c", "import os; os.setsid(); os.system('sleep 1000 & echo $!')" + LISTENER) as (
        job,
        worker,
    ):
        job.stdout.readline()
        assert heard(job, os.killpg, signal.SIGTERM) == [signal.SIGTERM]
        wait_for_state(worker, "ZX")


def test_signal_is_passed_on_when_the_witness_has_gone():
    with started(sys.executable, "-c", LISTENER) as (job, program):
        (witness,) = set(children_of(job.pid)) - {program}
        os.kill(witness, signal.SIGKILL)
        assert heard(job, os.kill, signal.SIGTERM) == [signal.SIGTERM]


def test_ctrl_c_of_a_terminal_arrives_once():
    ours, theirs = pty.openpty()
    terminal = {"stdin": theirs, "process_group": None, "preexec_fn": lambda: os.login_tty(os.dup(0))}
    command = [*EXEC, "--", sys.executable, "-c", LISTENER]
    with subprocess.Popen(command, **terminal) as job, open(ours, "r+b", buffering=0) as screen:
        os.close(theirs)
        screen.readline()
        screen.write(b"\x03")
        assert screen.readline().removeprefix(b"^C").strip() == b"%d" % signal.SIGINT
        job.send_signal(LAST)
        assert screen.readline().removeprefix(b"^C").strip() == b"%d" % LAST
        screen.write(b"\x04")
        assert job.wait(PATIENCE) == 0


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_job_stops_and_goes_on_as_a_whole(send):
    with started("sh", "-c", "echo $$; exec cat") as (job, program):
        send(job.pid, signal.SIGTSTP)
        assert os.WSTOPSIG(os.waitpid(job.pid, os.WUNTRACED)[1]) == signal.SIGTSTP
        assert state_of(program) == "T"
        send(job.pid, signal.SIGCONT)
        assert job.communicate("still here", PATIENCE)[0] == "still here"


def test_nothing_outlives_a_killed_kcache():
    with started("sh", "-c", "echo $$; exec sleep 1000") as (job, _):
        children = children_of(job.pid)
        job.kill()
        for child in children:
            wait_for_state(child, "ZX")
        assert len(children) == 2


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL, signal.SIGSEGV, signal.SIGPIPE])
def test_death_by_a_signal_is_seen_as_one(tmp_path, number):
    options = ["--fail-on-miss", "--report", tmp_path / "report.json"]
    with started("sh", "-c", "echo $$; exec sleep 1000", options=options, cwd=tmp_path) as (job, program):
        os.kill(program, number)
        assert job.communicate(timeout=PATIENCE)[1].splitlines()[-1].startswith("kcache: 0 hits, 0 builds")
    assert job.returncode == -number
    assert json.loads((tmp_path / "report.json").read_text())["status"] == 128 + number


def test_program_inherits_what_kcache_was_given():
    def set_up():
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])

    def printed(*command):
        bare = {"PATH": os.environ["PATH"], "XDG_CACHE_HOME": os.environ["XDG_CACHE_HOME"]}
        return subprocess.run(command, preexec_fn=set_up, env=bare, capture_output=True).stdout

    for command in (["grep", "-E", "Sig(Blk|Ign)", "/proc/self/status"], ["printenv", "LC_CTYPE", "PATH"]):
        assert printed(*EXEC, "--", *command) == printed(*command) != b""


def test_pipe_closes_when_the_program_closes_it():
    """That is how a server tells some supervisors that it is ready."""
    reading, writing = os.pipe()
    program = f"import os; print(os.getpid(), flush=True); os.close({writing}); os.close(1); input()"
    with started(sys.executable, "-c", program, pass_fds=[writing]) as (job, _), open(reading, "rb") as ready:
        os.close(writing)
        assert select.select([ready], [], [], PATIENCE)[0] and ready.read() == b""
        assert job.stdout.read() == "" and job.poll() is None


@pytest.mark.parametrize("status", [0, 5])
@pytest.mark.parametrize("stderr", ["2>/dev/full", "2>&-", "2>&{broken}"])
def test_trouble_with_stderr_changes_nothing(tmp_path, stderr, status):
    reading, broken = os.pipe()
    os.close(reading)
    script = f'exec "$@" {stderr.format(broken=broken)}'
    command = ["bash", "-c", script, "bash", *EXEC, "--report", "report.json", "sh", "-c", f"exit {status}"]
    assert subprocess.run(command, cwd=tmp_path, pass_fds=[broken]).returncode == status
    os.close(broken)
    assert json.loads((tmp_path / "report.json").read_text())["status"] == status


def test_stderr_that_nobody_reads_does_not_hold_the_job():
    fill = "import os; os.set_blocking(2, False); os.write(2, bytes(1 << 22)); os.set_blocking(2, True); exit(3)"
    with subprocess.Popen([*EXEC, sys.executable, "-c", fill], stderr=subprocess.PIPE) as job:
        assert job.wait(PATIENCE) == 3


def test_program_runs_where_nothing_can_be_written(tmp_path):
    def run(*options):
        command = [*EXEC, *options, "--", "sh", "-c", "echo ${FLASHINFER_NVCC_LAUNCHER:+ran}"]
        return subprocess.run(command, capture_output=True, text=True, preexec_fn=no_room)

    def no_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))

    plain, gated = run(), run("--fail-on-miss")
    assert (plain.returncode, plain.stdout) == (0, "ran\n")
    assert plain.stderr.endswith("the counts are incomplete\n")
    assert (gated.returncode, gated.stdout) == (1, "ran\n")
    assert "cannot tell what was compiled: it has nowhere for its notes" in gated.stderr


def test_script_with_no_first_line_runs_as_in_a_shell(kcache, tmp_path):
    (tmp_path / "job").write_text('exit "$1"')
    (tmp_path / "job").chmod(0o755)
    kcache("exec", "./job", 4, status=4)


def test_report_is_written_whatever_becomes_of_the_program(kcache, tmp_path, monkeypatch):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    for status, command in {0: ["rm", "report.json"], 127: ["no-such-program"]}.items():
        kcache("exec", "--report", "report.json", *command, status=status)
        assert json.loads((tmp_path / "report.json").read_text())["status"] == status
    assert not list((tmp_path / "tmp").iterdir())


def test_report_that_cannot_be_written_is_an_error_unless_the_program_has_one(kcache):
    assert "/dev/full: No space left" in kcache("exec", "--report", "/dev/full", "true", status=1).stderr
    kcache("exec", "--report", "/dev/full", "sh", "-c", "exit 5", status=5)
    assert json.loads(kcache("exec", "--report", "-", "true").stdout)["status"] == 0
