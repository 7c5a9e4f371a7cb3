"""`kcache build` beside Ninja and ccache, a linked library beside separate ones, and growth with size.

Builds are whole processes on all cores, each into an empty output folder. They take turns with their peer. Of three
cold CUDA builds the middle ratio counts, and of warm ones the best round.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from machine import describe_machine

KCACHE = str(Path(sys.executable).with_name("kcache"))
CORES = str(len(os.sched_getaffinity(0)))
ARGS = ["in a: float32[n]", "out b: float32[n]", "n: int32"]
SOURCES = {
    ".cu": 'extern "C" __global__ void {name}(const float *a, float *b, int n) {{\n'
    "    int i = blockIdx.x * TILE + threadIdx.x;\n    if (i < n) b[i] = a[i] * {number};\n}}\n",
    ".c": "#include <math.h>\nvoid {name}(const float *a, float *b, int n) {{\n"
    "    for (int i = 0; i < n; i++) b[i] = a[i] * {number} + TILE;\n}}\n",
}
LOAD_LINKED = """
from kernel_cache import KernelManager, KernelPack
manager = KernelManager("cpu")
gc.collect()
started = time.perf_counter()
functions = manager.load_all(KernelPack.load("linked/all.json"))
"""
LOAD_SEPARATE = """
import ctypes
gc.collect()
started = time.perf_counter()
functions = [getattr(ctypes.CDLL(f"out/k{number}.so"), f"k{number}") for number in range(count)]
"""


def write_project(folder, suffix, count):
    (folder / "include").mkdir(parents=True)
    (folder / "include/tile.h").write_text("#define TILE 256\n")
    manifest = [f'[defaults]\ninclude_dirs = ["include"]\narch = "sm_80"\nargs = {json.dumps(ARGS)}']
    for number in range(count):
        source = SOURCES[suffix].format(name=f"k{number}", number=number)
        (folder / f"k{number}{suffix}").write_text(f'#include "tile.h"\n{source}')
        manifest.append(f'[[kernel]]\nsource = "k{number}{suffix}"')
    (folder / "kernels.toml").write_text("\n".join(manifest))
    time.sleep(2.1)  # ccache does not trust a younger header
    return folder


def timed(folder, *command):
    """The seconds and the peak MiB of one build. Old outputs are set aside, as deleting slows what follows."""
    if (folder / "out").exists():
        (folder / "out").rename(tempfile.mkdtemp(dir=folder.parent))
    environment = os.environ | {
        "KCACHE_DIR": str(folder.parent / "kcache"),
        "CCACHE_DIR": str(folder.parent / "ccache"),
    }
    started = time.perf_counter()
    process = subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = status
    assert status == 0, command
    return time.perf_counter() - started, usage.ru_maxrss / 1024


def row(title, ours, theirs, peer, unit="s"):
    scale = 1000 if unit == "ms" else 1
    ratio = f"{theirs / ours:.1f}x faster" if theirs > 2 * ours else f"{ours / theirs:.2f}x the time"
    print(f"{title:<32}{ours * scale:>8.1f} {unit:<4}{peer:<16}{theirs * scale:>8.1f} {unit:<4}{ratio}", flush=True)


def cuda(scratch, count, rounds):
    if missing := [program for program in ("nvcc", "ninja", "ccache") if not shutil.which(program)]:
        print(f"CUDA builds: not run, as they need {' and '.join(missing)}")
        return
    folder = write_project(scratch / "project", ".cu", count)
    edges = "".join(f"build out/k{number}.cubin: nvcc k{number}.cu\n" for number in range(count))
    for name, launcher in (("plain", ""), ("ccache", "ccache")):
        command = f"{launcher} nvcc -c --cubin -arch=sm_80 -Iinclude -MD -MF $out.d $in -o $out"
        rule = f"builddir = out\nrule nvcc\n  command = {command}\n  depfile = $out.d\n  deps = gcc\n"
        (folder / f"{name}.ninja").write_text(rule + edges)
    ours = (KCACHE, "build", "--out", "out")
    plain, cached = (("ninja", "-j", CORES, "-f", f"{name}.ninja") for name in ("plain", "ccache"))
    cold = []
    for _ in range(3):
        shutil.rmtree(scratch / "kcache", ignore_errors=True)
        cold.append((timed(folder, *ours)[0], timed(folder, *plain)[0]))
    row(f"{count} CUDA kernels, cold", *sorted(cold, key=lambda pair: pair[0] / pair[1])[1], "Ninja")
    timed(folder, *cached)
    warm = [(timed(folder, *ours)[0], timed(folder, *cached)[0]) for _ in range(rounds)]
    row(f"{count} CUDA kernels, warm", *map(min, zip(*warm, strict=True)), "Ninja + ccache", "ms")


def linked(scratch, count, rounds):
    folder = write_project(scratch / "project", ".c", count)
    timed(folder, KCACHE, "build", "--out", "linked", "--link", "all")
    timed(folder, KCACHE, "build", "--out", "out")

    def load(body):
        """In a new process, after its imports, and after collecting their garbage."""
        report = "assert len(functions) == count\nprint(time.perf_counter() - started)"
        script = f"import gc, time, kernel_cache.pack.read_fast\ncount = {count}\n{body}\n{report}"
        return float(subprocess.check_output([sys.executable, "-c", script], cwd=folder))

    loads = [(load(LOAD_LINKED), load(LOAD_SEPARATE)) for _ in range(rounds)]
    row(f"{count:,} linked kernels, loaded", *map(min, zip(*loads, strict=True)), "ctypes.CDLL", "ms")


def growth(scratch, count, rounds):
    for size in (count, 10 * count):
        folder = write_project(scratch / str(size) / "project", ".c", size)
        cold, cold_memory = timed(folder, KCACHE, "build", "--out", "out")
        warm, memory = min(timed(folder, KCACHE, "build", "--out", "out") for _ in range(rounds))
        title = f"{size:,} C kernels"
        print(f"{title:<32}cold {cold:5.1f} s, {cold_memory:3.0f} MiB   warm {warm * 1000:5.0f} ms, {memory:3.0f} MiB")


def main():
    parts = {"cuda": (cuda, 200), "linked": (linked, 1000), "growth": (growth, 200)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    print(f"Builds ({describe_machine()})")
    for name in options.parts:
        measure, count = parts[name]
        with tempfile.TemporaryDirectory(prefix="kcache-bench-") as scratch:
            measure(Path(scratch), count, options.rounds)


if __name__ == "__main__":
    main()
