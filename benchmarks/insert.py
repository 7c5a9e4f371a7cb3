"""The average cost of an insert with a size limit in force, in a cache with room and in a full one.

"With room" times the last inserts that fill the cache. "Full" then times whole cycles of eviction, so every
scan and every deletion is counted. diskcache gets the same values under a limit of the same number of them.
"""

import argparse
import os
import random
import tempfile
import time

import diskcache
from machine import describe_machine

from kernel_cache import KernelCache, KernelKey, KernelPack

SIZE = 16 << 10
PAYLOAD = random.Random(0).randbytes(SIZE)


def average(insert, keys):
    os.sync()
    started = time.perf_counter()
    for key in keys:
        insert(key)
    return (time.perf_counter() - started) / len(keys) * 1e6


def measure(entries):
    # Eviction frees a fifth of the cache at a time, so this many inserts are a whole number of cycles.
    overflow = entries // 5 * max(1, 20_000 // entries)
    keys = [KernelKey("bench", {"index": f"{index:07}"}) for index in range(entries + overflow)]
    timed = min(entries, 5000) - 1
    phases = keys[: entries - timed], keys[entries - timed : entries], keys[entries:]
    pack = KernelPack.create("bench", PAYLOAD)
    with tempfile.TemporaryDirectory(prefix="kcache-bench-") as folder:
        with KernelCache(f"{folder}/probe") as probe:
            probe.insert(keys[0], pack)
            entry_size = probe.stats()["bytes"]
        with KernelCache(f"{folder}/kcache", max_size=entries * entry_size, strict=True) as cache:
            ours = [average(lambda key: cache.insert(key, pack), phase) for phase in phases]
            assert cache.stats()["evictions"] >= overflow
        with diskcache.Cache(f"{folder}/diskcache", size_limit=entries * (SIZE + 1024)) as peer:
            theirs = [average(lambda key: peer.set(key.name, PAYLOAD), phase) for phase in phases]
    return zip(("with room", "full"), ours[1:], theirs[1:], strict=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--entries", type=int, nargs="+", default=[1000, 100_000])
    print(f"Insert of 16 KiB, µs ({describe_machine()})")
    print(f"{'entries':>9}{'cache':>11}{'kcache':>9}{'diskcache':>11}{'ratio':>8}")
    for entries in parser.parse_args().entries:
        for state, ours, theirs in measure(entries):
            print(f"{entries:>9,}{state:>11}{ours:>9.0f}{theirs:>11.0f}{ours / theirs:>7.2f}x", flush=True)


if __name__ == "__main__":
    main()
