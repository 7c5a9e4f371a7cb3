"""Whole processes, beside the imports that they cannot do without. They take turns, and the best round counts."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from machine import describe_machine

from kernel_cache import KernelCache, KernelKey, KernelPack

HIT = "from kernel_cache import KernelCache, KernelKey; assert KernelCache({!r}).search(KernelKey('k', {{'n': 1}}))"


def seconds(command):
    started = time.perf_counter()
    subprocess.run(command, stdout=subprocess.DEVNULL, cwd="/", check=True)
    return time.perf_counter() - started


def compare(label, command, imports):
    rounds = [(seconds(command), seconds([sys.executable, "-c", imports])) for _ in range(60)]
    ours, theirs = map(min, zip(*rounds, strict=True))
    print(f"{label}: {ours * 1e3:.1f} ms, `{imports}` {theirs * 1e3:.1f} ms: {ours / theirs:.2f}x")


if __name__ == "__main__":
    print(f"Start-up ({describe_machine()})")
    with tempfile.TemporaryDirectory(prefix="kcache-bench-") as folder:
        KernelCache(folder).insert(KernelKey("k", {"n": 1}), KernelPack.create("k", bytes(16 << 10)))
        compare("import and one hit", [sys.executable, "-c", HIT.format(folder)], "import orjson, hashlib")
    compare("kcache --help", [Path(sys.executable).with_name("kcache"), "--help"], "import click")
