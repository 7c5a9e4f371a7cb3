"""kcache-cc under a real FlashInfer module: two nodes with one Redis, then one source beside ccache and sccache.

FLASHINFER_PYTHON names a Python that has FlashInfer, which needs no GPU to compile. Contenders take turns, and the
best round counts.
"""

import argparse
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from machine import describe_machine

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.servers import free_port, redis_server

BIN = Path(sys.executable).parent
BUILD = "from flashinfer.jit.quantization import gen_quantization_module as module; module().build()"


def real_nvcc():
    """Return nvcc itself, even where PATH has a script for it."""
    plan = subprocess.run(["nvcc", "--dryrun", "none.cu"], capture_output=True, text=True).stderr
    return next(line.partition("=")[2] for line in plan.splitlines() if line.startswith("#$ _HERE_=")) + "/nvcc"


def timed(command, folder, variables):
    started = time.perf_counter()
    result = subprocess.run(command, cwd=folder, env=os.environ | variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return time.perf_counter() - started, result.stderr


def two_nodes(python, scratch):
    """Build the module on two empty nodes. Return the second one's build folder, and its command for one source."""
    home = str(Path(real_nvcc()).parents[1])
    subprocess.run(["cc", "-shared", "-xc", os.devnull, "-o", scratch / "libcuda.so"], check=True)  # for the link
    os.environ.update(CUDA_HOME=home, FLASHINFER_CUDA_ARCH_LIST="9.0a", LIBRARY_PATH=str(scratch))
    with redis_server(shutil.which("redis-server"), scratch) as (port, _):
        for node in ("first", "second"):
            variables = {"KCACHE_DIR": f"{scratch}/{node}/kcache", "FLASHINFER_WORKSPACE_BASE": f"{scratch}/{node}"}
            variables |= {"KCACHE_REMOTE": f"redis://127.0.0.1:{port}", "POD_NAME": node}
            seconds, summary = timed([BIN / "kcache", "exec", "--", python, "-c", BUILD], scratch, variables)
            print(f"the module, on the {node} node".ljust(34) + f"{seconds:8.1f} s   {summary.splitlines()[-1]}")
    (ninja_file,) = (scratch / "second").rglob("build.ninja")
    commands = subprocess.check_output(["ninja", "-f", ninja_file, "-t", "commands"], text=True).splitlines()
    words = shlex.split(next(command for command in commands if "/quantization.cu " in command))
    return ninja_file.parent, words[next(index for index, word in enumerate(words) if word.endswith("nvcc")) :]


@contextmanager
def sccache_server(variables):
    if shutil.which("sccache") is None:
        print("sccache: not run, as it is not installed")
        yield []
        return
    subprocess.run(["sccache", "--start-server"], env=os.environ | variables, check=True, capture_output=True)
    try:
        yield ["sccache"]
    finally:
        subprocess.run(["sccache", "--stop-server"], env=os.environ | variables, capture_output=True)


def one_source(folder, command, scratch, rounds):
    plain, missed = [], []
    for number in range(rounds):
        variables = {"KCACHE_DIR": f"{scratch}/{number}"}
        plain.append(timed(command, folder, {})[0])
        missed.append(timed([BIN / "kcache-cc", *command], folder, variables)[0])
    print(f"{'quantization.cu, nvcc alone':<34}{min(plain):8.2f} s")
    print(f"{'watched and stored':<34}{min(missed):8.2f} s   {min(missed) / min(plain):.3f}x the time")
    variables |= {"CCACHE_DIR": f"{scratch}/ccache", "SCCACHE_DIR": f"{scratch}/sccache"}
    variables["SCCACHE_SERVER_PORT"] = str(free_port())
    # ccache does not know nvcc's long flags for a depfile.
    short = {"--generate-dependencies-with-compile": "-MD", "--dependency-output": "-MF"}
    peers_command = [short.get(word, word) for word in command]
    with sccache_server(variables) as sccache:
        launchers = {"kcache-cc": [BIN / "kcache-cc", *command]}
        launchers |= {peer: [peer, *peers_command] for peer in ("ccache", *sccache)}
        seconds = [[timed(each, folder, variables)[0] for each in launchers.values()] for _ in range(2 + rounds)]
    for name, hit in zip(launchers, map(min, zip(*seconds[1:], strict=True)), strict=True):
        print(f"{'a hit in ' + name:<34}{hit * 1000:8.0f} ms  {hit / min(plain):.1%} of the compile", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(f"The launcher ({describe_machine()})")
    python = os.environ.get("FLASHINFER_PYTHON")
    if not python or not all(map(shutil.which, ("nvcc", "ninja", "ccache", "redis-server"))):
        print("not run, as it needs FLASHINFER_PYTHON, nvcc, Ninja, ccache and redis-server")
        return
    with tempfile.TemporaryDirectory(prefix="kcache-bench-") as scratch:
        one_source(*two_nodes(python, Path(scratch)), scratch, options.rounds)


if __name__ == "__main__":
    main()
