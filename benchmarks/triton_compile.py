"""A warm `triton.compile`, and a whole warm process, beside stock Triton's. They take turns; the best round counts."""

import os
import runpy
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from machine import describe_machine

from kernel_cache.integrations.adapters.triton import kernels

PROGRAM = str(Path(__file__).parents[1] / "fixtures/triton/kernels.py")
MANAGERS = {"stock": "triton.runtime.cache:FileCacheManager", "kcache": "kernel_cache.integrations.triton:CacheManager"}


def compare(label, unit, scale, rounds, run):
    best = dict.fromkeys(MANAGERS, float("inf"))
    for _ in range(1 + rounds):  # the first fills the cache
        for name, manager in MANAGERS.items():
            os.environ["TRITON_CACHE_MANAGER"] = manager
            os.environ["KCACHE_RUNTIMES"] = "triton" if name == "kcache" else ""
            kernels.HOOK.undo()  # so that the stock cache pays for no patch
            if name == "kcache":
                kernels.HOOK.apply()
            started = time.perf_counter()
            run()
            best[name] = min(best[name], (time.perf_counter() - started) * scale)
    stock, ours = best.values()
    print(f"{label}: {ours:,.0f} {unit}, stock {stock:,.0f} {unit}: {ours / stock:.2f}x")


def first_hit(compile_kernel, kernel):
    folder = os.path.dirname(next(iter(compile_kernel(kernel).metadata_group.values())))
    if os.environ["KCACHE_RUNTIMES"]:  # so that the next hit is as in a process that has not had this entry yet
        os.rename(folder, f"{folder}-{time.perf_counter_ns()}")


if __name__ == "__main__":
    print(f"Warm Triton ({describe_machine()})")
    with tempfile.TemporaryDirectory(prefix="kcache-bench-") as folder:
        os.environ.update(TRITON_CACHE_DIR=f"{folder}/stock", KCACHE_DIR=f"{folder}/kcache")
        os.environ["TRITON_DEFAULT_FP_FUSION"] = "1"  # its default, of which each process would warn
        compile_kernel = runpy.run_path(PROGRAM)["compile_kernel"]
        for kernel in ("add", "matmul"):
            size = sum(map(len, compile_kernel(kernel).asm.values())) >> 10
            compare(
                f"{kernel}, {size} KiB",
                "µs",
                1e6 / 20,
                25,
                lambda kernel=kernel: [first_hit(compile_kernel, kernel) for _ in range(20)],
            )
        compare(
            "a process with three kernels",
            "ms",
            1e3,
            15,
            lambda: subprocess.run([sys.executable, PROGRAM], stdout=-3, check=True),
        )
