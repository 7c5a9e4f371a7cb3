"""This tree beside release 1, which comes from the repository's history.

Each round is a new process. The two take turns on caches of their own, and the best round of each counts.
"""

import argparse
import shutil
import sys
import tempfile
import time
from pathlib import Path

from builds import write_project
from machine import describe_machine

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.releases import RELEASE_1, Release, real_nvcc

PRELUDE = """
import os, time
from kernel_cache import KernelCache, KernelKey, KernelMeta, KernelPack
keys = [KernelKey("bench", {"index": index}) for index in range(1000)]

def pack(size):
    return KernelPack.create("bench", os.urandom(size), metadata={"blockDim": 32, "parameters": [0, 0, 0]})

def each(call, items=keys):
    started = time.perf_counter()
    for item in items:
        assert call(item)
    print((time.perf_counter() - started) / len(items))
"""
FILL = """
for name, size in (("large", 16 << 10), ("small", 2 << 10)):
    with KernelCache(name) as cache:
        each(lambda key: cache.insert(key, pack(size)))
cache.export("small.zip")
"""
INSERT = """
one, cache = pack(16 << 10), KernelCache(f"insert{os.getpid()}", max_entries=%d)
each(lambda key: cache.insert(key, one))
"""
IN_PROCESS = {
    "directory hit, 16 KiB": "each(KernelCache('large').search)",
    "directory hit, get_or_build": "cache = KernelCache('large'); each(lambda key: cache.get_or_build(key, None))",
    "bundle hit, 2 KiB": "each(KernelMeta('small.zip').get, [key.name for key in keys])",
    "bundle hit, as a layer": "each(KernelCache('empty', layers=['small.zip']).search)",
    "insert with room": INSERT % 10_000,
    "insert when full": INSERT % 200,
}
ONE_HIT = """
from kernel_cache import KernelCache, KernelKey
assert KernelCache("large").search(KernelKey("bench", {"index": 1}))
"""


def compare(label, releases, rounds, measure):
    turns = [[measure(release) for release in releases] for _ in range(rounds)]
    theirs, ours = map(min, zip(*turns, strict=True))
    scale, unit = (1e6, "µs") if theirs < 0.005 else (1e3, "ms")
    print(
        f"{label:<32}{ours * scale:>8.1f} {unit}   release 1 {theirs * scale:>8.1f} {unit}   {ours / theirs:.2f}x",
        flush=True,
    )


def seconds(run, *arguments, **options):
    started = time.perf_counter()
    run(*arguments, **options)
    return time.perf_counter() - started


def main(scratch, rounds, kernels):
    releases = [Release(scratch / "old", RELEASE_1), Release(scratch / "new")]
    for each in releases:
        each.python("-c", PRELUDE + FILL, cwd=each.folder)
    for label, script in IN_PROCESS.items():
        compare(label, releases, rounds, lambda each, s=script: float(each.python("-c", PRELUDE + s, cwd=each.folder)))
    compare(
        "import and one hit", releases, 3 * rounds, lambda each: seconds(each.python, "-c", ONE_HIT, cwd=each.folder)
    )
    if kernels and shutil.which("nvcc"):
        # Release 1 builds them, so this also shows that its cache hits.
        project = {"cwd": write_project(scratch / "project", ".cu", kernels), "KCACHE_DIR": scratch / "built"}
        project["CUDACXX"] = real_nvcc()
        releases[0].kcache("build", **project)

        def rebuild(each):
            return seconds(each.kcache, "build", "--out", tempfile.mkdtemp(dir=scratch), KCACHE_NO_COMPILE=1, **project)

        compare(f"warm build, {kernels} CUDA kernels", releases, rounds, rebuild)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--kernels", type=int, default=200)
    options = parser.parse_args()
    print(f"Beside release 1 ({describe_machine()})")
    with tempfile.TemporaryDirectory(prefix="kcache-bench-") as folder:
        main(Path(folder), options.rounds, options.kernels)
