"""`kcache verify` on 1 GB, as a whole process, beside all cores hashing as many bytes that are already in memory."""

import hashlib
import os
import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

from machine import describe_machine, run_kcache

from kernel_cache import KernelCache, KernelPack

TOTAL = 10**9
CORES = len(os.sched_getaffinity(0))


def fill(folder):
    """Sizes from 2 KiB to 16 MiB, even on a logarithmic scale, as in the published wheels' range."""
    generator, total, count = random.Random(0), 0, 0
    payload = generator.randbytes(16 << 20)
    with KernelCache(folder, max_size=0) as cache:
        while total < TOTAL:
            size = min(int(2 ** generator.uniform(11, 24)), TOTAL - total)
            cache.insert(f"k{count}", KernelPack.create("k", payload[:size]))
            total, count = total + size, count + 1
    os.sync()
    return count


def hash_in_memory():
    block = bytes(10**6)
    started = time.perf_counter()
    with ThreadPoolExecutor(CORES) as threads:
        list(threads.map(lambda _: [hashlib.sha256(block) for _ in range(TOTAL // len(block) // CORES)], range(CORES)))
    return time.perf_counter() - started


if __name__ == "__main__":
    print(f"Verify ({describe_machine()})")
    with tempfile.TemporaryDirectory(prefix="kcache-bench-") as scratch, tempfile.TemporaryDirectory() as empty:
        entries = fill(scratch)
        rounds = [(*run_kcache("verify", scratch), hash_in_memory()) for _ in range(9)]
        ours, memory, floor = map(min, zip(*rounds, strict=True))
        KernelCache(empty).insert("k", KernelPack.create("k", b""))
        start_up = min(run_kcache("verify", empty)[0] for _ in range(9))
    print(
        f"{entries:,} entries: {ours * 1e3:.0f} ms in {memory:.0f} MiB, sha256 alone {floor * 1e3:.0f} ms: "
        f"{floor / ours:.0%} of the rate; {floor / (ours - start_up):.0%} without {start_up * 1e3:.0f} ms of start-up"
    )
