"""Whatever environment, signal state and descriptors a build hands down, kcache-cc does as the compiler does."""

import os
import pty
import resource
import select
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from kernel_cache.cc.streams import run_in_the_open

from support.cc import LAUNCHER, behaviour, run
from support.processes import eventually
from support.samples import script, write_all

COMMAND = ["gcc", "-Wall", "-Iinclude", "-c", "src/main.c", "-o", "build/m.o"]
LIBRARY = """from kernel_cache import CompileError, Kernel, KernelManager
try:
    KernelManager("cpu").load(Kernel.from_file("k.c", args=["out o: int32[1]"]))
except CompileError as error:
    print(str(error).splitlines()[0])
"""
SIGNAL_STATES = {
    "blocked": lambda: signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD]),
    "ignored": lambda: signal.signal(signal.SIGCHLD, signal.SIG_IGN),
}


@pytest.mark.parametrize("variable", ["PYTHONPATH", "PYTHONHOME", "PYTHONINSPECT", "PYTHONVERBOSE"])
def test_python_variables_reach_the_compiler_and_not_kcache_cc(tmp_path, builds, variable):
    write_all(tmp_path, {f"tools/{name}.py": "raise SystemExit(9)" for name in ("re", "os", "sitecustomize")})
    wrapper = script(tmp_path / "wrap", f'echo "${{#{variable}}}"; exec "$@"')
    variables = {variable: str(tmp_path / "tools")}
    expected = behaviour(wrapper, *COMMAND, **variables)
    assert [behaviour(LAUNCHER, wrapper, *COMMAND, **variables) for _ in range(2)] == [expected] * 2
    assert builds() == 1


@pytest.mark.parametrize("state", SIGNAL_STATES)
def test_failure_is_seen_whatever_is_done_with_sigchld(either_way, state):
    def result(*command):
        return subprocess.run(command, preexec_fn=SIGNAL_STATES[state], capture_output=True, text=True, timeout=60)

    assert result(LAUNCHER, *COMMAND).returncode == 0
    write_all(Path(), {"include/n.h": "#error no", "k.c": "#error no"})
    assert result(LAUNCHER, *COMMAND).returncode == result(LAUNCHER, *COMMAND).returncode == 1
    assert result("kcache", "exec", "--", "sh", "-c", "exit 7").returncode == 7
    assert result(sys.executable, "-c", LIBRARY).stdout.endswith("failed with status 1\n")


def test_a_thousand_descriptors(builds):
    def open_many():
        resource.setrlimit(resource.RLIMIT_NOFILE, (2048, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
        for number in range(30, 1130):
            os.dup2(0, number)
        for number in range(3, 30):
            os.dup2(0, number)

    for _ in range(2):
        subprocess.run([LAUNCHER, *COMMAND], preexec_fn=open_many, close_fds=False, check=True, capture_output=True)
    assert builds() == 1


USES = {
    "a file on stdin": ("read n", "<input"),
    "a pipe on stdin": ("n=$(cat)", "< <(cat input)"),
    "a copy of stdin": ("exec 7<&0; n=$(head -n 1 <&7)", "<input"),
    "another descriptor": ("read n <&5", "5<input"),
    "a descriptor for writing": ("n=1; echo note >&5", "5>build/notes"),
    "a descriptor by its path": ("n=1; echo note >/dev/fd/5", "5>build/notes"),
    "a folder opened as a file": (
        f"n=$({sys.executable} -ISc 'import os; print(len(os.listdir(os.open(\"in\", 0))))')",
        "",
    ),
}


@pytest.mark.parametrize("use", USES)
def test_what_a_wrapper_does_through_a_descriptor_is_not_lost(use):
    script(Path("wrap"), f'{USES[use][0]}; exec gcc -DVALUE="$n" "$@"')
    for value in (1, 2):
        write_all(Path(), {"input": f"{value}\n", f"in/{value}": "", "v.c": "int value = VALUE;"})
        command = f"./wrap -c v.c -o build/v.o {USES[use][1]}"
        assert behaviour("bash", "-c", f"{LAUNCHER} {command}") == behaviour("bash", "-c", command)


def test_wrapper_that_read_an_empty_stdin_hits_only_with_another(builds):
    script(Path("wrap"), 'read n; exec gcc -DVALUE="${n:-0}" "$@"')
    write_all(Path(), {"input": "5\n", "v.c": "int value = VALUE;"})
    for stdin, compiles in (("/dev/null", 1), ("/dev/null", 0), ("input", 1)):
        command = f"./wrap -c v.c -o build/v.o <{stdin}"
        assert behaviour("sh", "-c", f"{LAUNCHER} {command}") == behaviour("sh", "-c", command)
        assert builds() == compiles


@pytest.mark.parametrize("redirection", ["-MD -MF /dev/fd/3 3>build/m.d", "<&-", ">&-", "2>&-", "2>&1"])
def test_redirections(redirection):
    command = f"{' '.join(COMMAND)} {redirection}"
    expected = behaviour("sh", "-c", command)
    assert [behaviour("sh", "-c", f"{LAUNCHER} {command}") for _ in range(2)] == [expected] * 2


def test_lines_of_both_streams_keep_their_order(builds):
    script(Path("wrap"), 'for n in 1 2 3; do echo out; echo err >&2; done; exec "$@"')
    command = f"./wrap {' '.join(COMMAND)}"
    for redirection, compiles in (("2>&1", 1), ("2>&1", 0), ("", 1)):
        cached = behaviour("sh", "-c", f"{LAUNCHER} {command} {redirection}")
        assert (cached, builds()) == (behaviour("sh", "-c", f"{command} {redirection}"), compiles)


def test_a_terminal_gets_its_colours_and_a_pipe_none(builds):
    def on_a_terminal(*command):
        reading, writing = pty.openpty()
        with open(reading, "rb", buffering=0) as terminal, open(writing, "wb"):
            subprocess.run(command, stderr=writing, env=os.environ | {"TERM": "xterm"}, check=True)
            return terminal.read(4096)

    coloured = on_a_terminal(*COMMAND)
    assert b"\x1b[" in coloured
    for compiles in (2, 0):
        assert on_a_terminal(LAUNCHER, *COMMAND) == coloured
        assert (behaviour(LAUNCHER, *COMMAND), builds()) == (behaviour(*COMMAND), compiles)


def test_what_a_compiler_prints_just_after_a_wait_has_timed_out_is_kept(tmp_path, monkeypatch):
    real = select.poll()

    def time_out_and_then_fall_behind(_):
        late.poll = real.poll
        os.waitid(os.P_PID, int((tmp_path / "pid").read_text()), os.WEXITED | os.WNOWAIT)
        return []

    late = SimpleNamespace(poll=time_out_and_then_fall_behind, register=real.register, unregister=real.unregister)
    os.mkfifo(tmp_path / "pid")  # so the compiler waits until its id is read
    monkeypatch.setattr(select, "poll", lambda: late)
    compiler = script(tmp_path / "talks", f"echo $$ >{tmp_path}/pid; echo warning >&2")
    assert run_in_the_open([compiler], os.environ)[:3] == (0, b"", b"warning\n")


def test_signal_never_makes_a_tools_call_fail(need):
    """dash's handler for SIGCHLD lets a held call fail with EINTR, and then `[ -f FILE ]` is false."""
    tests = "for try in 1 2 3 4 5 6 7 8 9; do [ -f src/main.c ] || wrong=$((wrong + 1)); done"
    body = f'echo once; wrong=0; for round in $(seq 400); do : & {tests}; done; wait; exec gcc -DWRONG=$wrong "$@"'
    write_all(Path(), {"wrap": f"#!{need('dash')}\n{body}", "v.c": "int wrong = WRONG;"})
    os.chmod("wrap", 0o755)
    command = ["./wrap", "-c", "v.c", "-o", "build/v.o"]
    assert [behaviour(LAUNCHER, *command) for _ in range(2)] == [behaviour(*command)] * 2


def test_killed_compile_ends_and_leaves_no_secret(tmp_path):
    (tmp_path / "tmp").mkdir()
    wrapper = script(tmp_path / "wrap", "echo $$; exec sleep 600")
    variables = os.environ | {"TMPDIR": str(tmp_path / "tmp"), "TOKEN": "made-up-secret"}
    command = [LAUNCHER, wrapper, "-DKEY=made-up-secret", "-c", "src/main.c"]
    with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE) as process:
        pid = int(process.stdout.readline())
        process.kill()
    eventually(lambda: not os.path.exists(f"/proc/{pid}"))
    left = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert not [path for path in left if b"made-up-secret" in path.read_bytes()]


def test_response_file_that_names_itself_is_left_to_the_compiler():
    Path("flags").write_text("@flags " * 12)
    assert "too many @-files" in run(LAUNCHER, *COMMAND, "@flags", status=1).stderr


@pytest.mark.parametrize("limit", ["-f 4", "-s 1000000000"])
def test_limit_that_only_the_watcher_meets(limit):
    """With the first it cannot write its report, and with the second a thread would want all that stack."""
    command = f"ulimit {limit} 2>/dev/null; $LAUNCHER gcc -Iinclude -c src/main.c -o build/m.o"
    status, _, printed, files = behaviour("bash", "-c", command, LAUNCHER=LAUNCHER)
    assert (status, files) == behaviour("bash", "-c", command)[::3] and b"Traceback" not in printed


def test_compiler_that_is_asked_a_question_has_the_name_that_it_was_given():
    assert behaviour(LAUNCHER, "gcc", "-v") == behaviour("gcc", "-v")
